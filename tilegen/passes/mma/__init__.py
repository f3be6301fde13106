"""Passes that give each GEMM an emitter, and put its operands where that emitter wants them."""
