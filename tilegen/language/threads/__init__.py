"""Thread-level primitives: each function is about one PTX instruction. See docs/primitives.md.

| Module | Holds |
|---|---|
| `inline_ptx` | `T.ptx`, and the helpers with which the other modules issue instructions |
| `extern` | Addresses, and calls of the author's own CUDA functions |
| `warp` | Shuffles, votes, warp reductions, `ldmatrix` and `stmatrix` |
| `warp_mma` | `mma.sync` and `ldmatrix` on private arrays |
| `barriers` | Block and grid barriers, mbarriers, fences, dependent launch |
| `cluster` | Cluster barriers, distributed shared memory, cluster launch control |
| `async_copies` | `cp.async`, bulk copies and TMA |
| `tile_loads` | `T.async_copy`: whole tiles by `cp.async` |
| `attributes` | `T.attr` |
| `random` | Random numbers |
| `descriptors` | Tensor maps, textures and surfaces as parameters |
| `tensor_cores` | Waits and commits for wgmma and tcgen05, scale copies, register budgets |
| `ptx_atomics` | `T.atom` and `T.red` |
"""
