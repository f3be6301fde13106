"""What a kernel is built from: launches, buffers and loops.

| Module | Holds |
|---|---|
| `kernel` | `T.Kernel`, thread and block indices, `T.ws` |
| `buffers` | Tensors and tiles, with their elements and slices |
| `vector_access` | Loads and stores of vectors |
| `early_exit` | `T.thread_return` |
| `allocation` | `T.Tensor`, `T.alloc_*`, `T.view` |
| `layouts` | `T.Layout`, `T.Fragment`, `T.annotate_layout` |
| `loops` | `T.serial`, `T.Parallel`, `T.Pipelined`, `T.Persistent` |
| `pipelining` | The `schedule`, `order`, `stage` and `group` of `T.Pipelined` |
| `tile_scheduler` | `T.PersistentTileScheduler` |
| `annotations` | The `annotations=` argument that many functions accept |
"""
