"""From a traced launch to scheduled tile IR, which `tilegen.codegen` writes as TIR.

`pipeline` lists the passes in order, and each stage has a folder. A pass takes a `TileProgram` and
returns one. docs/architecture.md follows a GEMM through them.
"""
