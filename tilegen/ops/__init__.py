"""Ready-made GEMM and attention, written in the public language. docs/ops.md describes them.

| Module | Holds |
|---|---|
| `dispatch`, `pytorch` | The products' public functions; `gemm`'s PyTorch operator and gradients |
| `routing` | Whether a call goes by way of PyTorch's operators |
| `matmul`, `gemm_tiles`, `epilogue` | The GEMM kernel, its tile shapes and its activations |
| `scaled` | The block-scaled GEMM |
| `flash` | Attention |
| `serving` | The grouped GEMM, the GEMM with quantised weights, and latent attention |
| `arrays`, `choice` | Views and copies of arguments; the tiles chosen for each problem |
"""

from tilegen.ops.dispatch import gemm, grouped_gemm, mla_decode, quantized_gemm
from tilegen.ops.flash.api import attention, attention_backward, attention_forward
from tilegen.ops.matmul import gemm_kernel
from tilegen.ops.scaled import scaled_gemm
from tilegen.ops.serving.weights import quantize_weights

__all__ = [
    "attention",
    "attention_backward",
    "attention_forward",
    "gemm",
    "gemm_kernel",
    "grouped_gemm",
    "mla_decode",
    "quantize_weights",
    "quantized_gemm",
    "scaled_gemm",
]
