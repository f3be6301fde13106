"""Checks the timing model against times that others measured on real cards. Needs no GPU.

    python -m benchmarks.timing [PART ...] [--every N] [--only PATTERN] [--held-out]
                                [--peers-python PATH]

Each part prints its rows as it goes, and then a summary beside its target.

| Part | What it estimates |
|---|---|
| one-block | CUTLASS's GEMM of one tile on a B200, at many tiles and depths |
| units | A B200's tcgen05.mma and TMA, each by itself |
| fa3 | FlashAttention-3 on an H100 |
| steps | Published ladders of ever faster GEMMs, for their order |
| limits | Kernels of all kinds, none of which may beat its card |
| cost | Large kernels, for the time and memory that an estimate takes |
| peers | TileLang's and Triton's kernels beside ours |

Each part is a module. The measurements are others' files: they are read from ../shared/measured,
and a part that needs them is skipped where they are absent. `harness` has what the parts share,
and `programs` and `streams` have tile programs for them.
"""
