"""From scheduled tile IR to CUDA.

`tir` writes each thread's code, with `mma` and `rings`. `cuda` has TVM print that, and
`tilegen.toolkit` compiles it.
"""
