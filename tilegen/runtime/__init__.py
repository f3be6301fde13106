"""Runs compiled kernels, on a GPU or in the simulator. Never imports TVM or NVRTC."""
