"""Ready-made GEMM and attention, written in the public language. docs/ops.md describes them.

| Module | Holds |
|---|---|
| `dispatch`, `pytorch` | `gemm` and `attention`; the PyTorch operators and gradients behind them |
| `matmul`, `gemm_tiles`, `epilogue` | The GEMM kernel, its tile shapes and its activations |
| `scaled` | The block-scaled GEMM |
| `attention_fwd`, `attention_bwd`, `attention_common` | The attention kernels |
| `arrays`, `choice` | Views and copies of arguments; the tiles chosen for each problem |
"""

from tilegen.ops.attention_bwd import attention_backward
from tilegen.ops.attention_fwd import attention_forward
from tilegen.ops.dispatch import attention, gemm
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
