"""The trace in progress, and the run-time scalars that a traced function computes with.

| Module | Holds |
|---|---|
| `tracer` | The open blocks of statements, and how errors find the author's line |
| `dtypes` | Type names and promotion; Python numbers as typed constants |
| `values` | `Value`, a run-time scalar with Python's operators, and `T.dtype` |
| `indices` | Checks for arguments that must be integers, or known at compile time |
| `vectors` | Short vectors such as `float32x4`, as a scalar for each lane |
| `bits` | `T.reinterpret`, and stochastic rounding |
| `scalars` | `T.exp`, `T.max`, `T.cast` and the other functions of scalars |
| `ranges` | Trip counts and slice lengths that cannot overflow |
| `host_sizes` | Arithmetic on sizes outside a launch |
| `formatting` | What a run-time value becomes in an f-string |
| `habits` | Mistakes that are only warned of in a file for TileLang |
"""
