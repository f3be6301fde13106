"""Flash attention, which docs/attention.md describes.

| Module | Holds |
|---|---|
| `api`, `pytorch` | The three public functions; the PyTorch operators and gradients behind them |
| `arguments` | Their checks, which give a `Problem` and the kernel's inputs |
| `problem` | What is compiled in, and the kernels' parameters |
| `forward`, `backward` | The kernels, and the tiles to choose from |
| `softmax`, `loads` | The forward pass's main loop; tiles of packed, paged and quantised tensors |
| `sequences` | Where each sequence lies, and which block works on which part of it |
| `tile_lists`, `intervals` | The tiles that a `mask_mod` leaves to be done |
| `capture`, `tracing`, `formula` | From a `score_mod` or `mask_mod` to plain data and its arrays |
"""
