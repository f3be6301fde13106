"""Matrix products: one emitter for each family of instructions, and what plug-ins build on.

`protocol` says what an emitter is asked and what it answers, `operands` what it is handed, and
`registry` which emitters exist. `warp_grid` divides a tile among warps. `mma_sync`, `wgmma`,
`tcgen05`, `fma` and `sparse` are the built-in emitters. Like plug-ins, they import only
`tilegen.emitters`, and the registry loads them by name.
"""
