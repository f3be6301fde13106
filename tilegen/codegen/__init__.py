"""From scheduled tile IR to a cubin.

`tir` writes each thread's code, with `mma` and `rings`. `cuda` has TVM print that, and `nvrtc`
compiles it.
"""
