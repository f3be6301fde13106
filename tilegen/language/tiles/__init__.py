"""Operations on whole tiles, which the compiler spreads over a block's threads.

| Module | Holds |
|---|---|
| `copies` | `T.copy`, `T.tma_copy`, `T.fill`, `T.transpose`, `T.im2col` |
| `gemm` | `T.gemm` and its explicit and block-scaled forms |
| `reductions` | `T.reduce_*`, `T.cumsum`, `T.cummax` |
| `sorting` | `T.argmax`, `T.argmin`, `T.topk`, `T.sort` |
| `reducers` | `T.alloc_reducer`, and `T.tvm_thread_allreduce` |
| `atomics` | `T.atomic_*`, on a tile or on one element |
| `debugging` | `T.print`, `T.device_assert`, `T.assume` |
"""
