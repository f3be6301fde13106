"""How well plain loops are scheduled, by the timing model's estimates. Needs no GPU.

    python -m benchmarks.schedules [PART ...] [--target TARGET] [--only PATTERN]
                                   [--orders N] [--save FILE] [--compare FILE]

| Part | What it shows |
|---|---|
| shares | Each loop's estimated share of the tensor cores, beside its goal |
| check | Each loop agrees with NumPy in the checking simulator, at small ragged sizes |
| shuffle | The order of a loop's independent statements does not change its estimated time |
| examples | No example, operator or benchmark kernel is slower than in an earlier run |

Each part is a module. `kernels` has the loops, `cases` their sizes, tiles and goals, `signs` what
can be seen of a schedule from outside the compiler, and `shuffler` the random orders.
"""
