"""How well plain kernels move their data, by the timing model's estimates. Needs no GPU.

    python -m benchmarks.movement [PART ...] [--target TARGET] [--only PATTERN]

| Part | What it shows |
|---|---|
| shares | Each kernel's estimated time, and its shares of the peak and of DRAM, beside its goal |
| check | Each agrees with NumPy in the checking simulator, at small ragged sizes |

Each family of kernels is a module of `kernels` that lists its `CASES`, and a line of `cases`.
`goals` says what a case is, and what can be asked of it. The modules `gpu_*` put one kernel of each
family into `make bench`, beside its peers in PyTorch.
"""
