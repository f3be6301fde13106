"""The ops that serve a model, beside the plain kernels that they correspond to. Needs no GPU.

| Command | For |
|---|---|
| `python -m benchmarks.serving.attention` | `ops.attention` over pages, packed batches and masks |
| `python -m benchmarks.serving.products` | `ops.grouped_gemm`, `quantized_gemm` and `mla_decode` |
"""
