"""Checks the timing model against times that others measured on real cards. Needs no GPU.

    python -m benchmarks.timing [PART ...] [--every N] [--only PATTERN] [--held-out]

Each part prints its rows as it goes, and then a summary beside its target.

| Part | Module | Compares |
|---|---|---|
| one-block | `one_block` | A GEMM of one tile on a B200 with CUTLASS's, at many tiles and depths |

The measurements are not ours to publish. They are read from ../shared/measured, and a part that
needs them is skipped where they are absent. `harness` has what the parts share, and `programs` the
tile programs that stand for the measured kernels.
"""
