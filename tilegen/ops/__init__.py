"""Ready-made GEMM and attention, written in the public language."""

from tilegen.ops.backward import attention_backward
from tilegen.ops.dispatch import attention, gemm
from tilegen.ops.forward import attention_forward
from tilegen.ops.matmul import gemm_kernel
from tilegen.ops.scaled import scaled_gemm

__all__ = [
    "attention",
    "attention_backward",
    "attention_forward",
    "gemm",
    "gemm_kernel",
    "scaled_gemm",
]
