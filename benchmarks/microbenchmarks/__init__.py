"""Measures a card's rates and latencies, to replace the guesses in `tilegen.hardware.machine`.

Each probe is a function that is named after the table's row that it measures, and its docstring
says how. They are in `pipes`, `barriers`, `memory`, `tma`, `tensor_cores` and `launches`. `rig`
compiles and runs their kernels, which are CUDA C++ that needs NVRTC but not TVM, and `calibrate` is
the program that `make calibrate` runs.
"""
