"""NVIDIA's own tools: NVRTC, with the ptxas inside it, and the disassembler.

The compiler and the timing model both use them. Nothing here knows of either, or of TVM.
"""
