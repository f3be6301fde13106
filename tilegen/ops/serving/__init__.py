"""The products of a model server: experts' GEMMs, quantised weights, and latent attention.

| Module | Holds |
|---|---|
| `pytorch` | The PyTorch operators and gradients behind the functions of `ops.dispatch` |
| `grouped`, `quantized`, `mla` | Each checks a call's arguments, and chooses its tiles |
| `grouped_kernels`, `quantized_kernel`, `mla_kernel` | The kernels |
| `weights` | Quantises and packs a matrix on the host |
| `arguments` | What the checks share |
"""
