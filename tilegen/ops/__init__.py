"""Ready-made GEMM and attention, written in the public language. docs/ops.md describes them.

| Module | Holds |
|---|---|
| `dispatch`, `pytorch` | `gemm`; the PyTorch operator and gradients behind it |
| `matmul`, `gemm_tiles`, `epilogue` | The GEMM kernel, its tile shapes and its activations |
| `scaled` | The block-scaled GEMM |
| `flash` | Attention |
| `arrays`, `choice` | Views and copies of arguments; the tiles chosen for each problem |
"""

from tilegen.ops.dispatch import gemm
from tilegen.ops.flash.api import attention, attention_backward, attention_forward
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
