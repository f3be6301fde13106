"""From thread-level TIR to CUDA by TVM, and on to PTX and a cubin by NVRTC."""
