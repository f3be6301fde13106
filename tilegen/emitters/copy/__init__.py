"""The instructions that exist to move tiles.

`protocol` says what a copy emitter answers, and `registry` lists the emitters: `tma`, `padded`,
`im2col`, `picked_rows` and `loops`. The first four build on `tensor_maps`, and `bulk` issues their
plans. A loop is emitted by `tilegen.emitters.thread`, which calls `cp_async` for its vectors.
`tmem` moves tiles of tensor memory.
"""
