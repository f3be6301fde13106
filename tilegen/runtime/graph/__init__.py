"""Graphs of kernel calls, copies and host functions.

`api` has `Graph` and `Executable`. `nodes` says what each kind of node does, and runs them one by
one for the simulator; `cuda_graph` hands them to the driver instead.
"""
