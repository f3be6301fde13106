"""Matrix products: one emitter for each family of instructions, and what plug-ins build on.

`protocol` says what an emitter is asked and what it answers, `operands` what it is handed, and
`registry` which emitters exist. `warp_grid` divides a tile among warps. `mma_sync`, `wgmma`,
`tcgen05` and `fma` are the built-in emitters; they use only names that a plug-in can use too.
"""
