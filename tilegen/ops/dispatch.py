"""`gemm` and the serving products, for every library: PyTorch's tensors go by way of its operators.

`torch.compile` traces these functions, so they ask only what it can answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.ops import matmul
from tilegen.ops.routing import are_numbers, is_for_pytorch, refuse_gradients
from tilegen.ops.serving import grouped, mla, quantized


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    bias: Any = None,
    activation: str | Callable[[Any], Any] | None = None,
    out_dtype: Any = None,
    tune: bool = False,
) -> Any:
    """A new array that holds `activation(alpha * a @ b + beta * c + bias)`.

    Leading axes are batches, and broadcast as in NumPy; `c` and `bias` broadcast to the result.
    With `beta=0`, `c` is not read.
    """
    tensors = [a, b, *(term for term in (c, bias) if term is not None)]
    if (
        is_for_pytorch(tensors)
        and activation in (None, "relu", "gelu")
        and are_numbers(alpha, beta)
    ):
        from tilegen.ops import pytorch

        dtype = pytorch.dtype_of(out_dtype)
        return pytorch.gemm(a, b, c, bias, alpha, beta, activation, dtype, bool(tune))
    result = matmul.gemm(a, b, c, bias, alpha, beta, activation, out_dtype, tune)
    refuse_gradients("gemm", tensors, ', Python numbers, and "relu", "gelu" or no activation')
    return result


def grouped_gemm(
    a: Any,
    b: Any,
    sizes: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    gather: Any = None,
    scatter: Any = None,
    out_dtype: Any = None,
    tune: bool = False,
) -> Any:
    """The first `sizes[0]` rows of `a` times `b[0]`, the next `sizes[1]` times `b[1]`, and so on.

    `a` is [rows, K], `b` is [groups, K, N], and `sizes` is int32 [groups]. A negative size counts
    as 0, groups stop at the last row, and rows after the last group give zeros.

    `scale_a` multiplies a's rows or each 128 of them, and `scale_b` b's matrices, their columns or
    their blocks of 128 x 128. With `gather`, `a[gather]` stands for `a`. With `scatter`, a
    permutation, row i of the product becomes row `scatter[i]` of the result.
    """
    arguments = a, b, sizes, scale_a, scale_b, gather, scatter
    tensors = [each for each in arguments if each is not None]
    if scale_a is not None or scale_b is not None:
        _has_no_gradient("grouped_gemm with scales", tensors)
    if is_for_pytorch(tensors):
        from tilegen.ops import pytorch

        return pytorch.serving.grouped_gemm(*arguments, pytorch.dtype_of(out_dtype), bool(tune))
    result = grouped.grouped_gemm(*arguments, out_dtype, tune)
    refuse_gradients("grouped_gemm", tensors, "")
    return result


def quantized_gemm(
    a: Any,
    codes: Any,
    scales: Any,
    zeros: Any = None,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    tune: bool = False,
) -> Any:
    """`a @ weights.T + bias`, where each weight is `(code - zero) * scale`.

    `a` is [..., K]. `codes` is int8 [N, K], or uint8 [N, K / 2] with two 4-bit codes in a byte, the
    first in its low half. `scales` and `zeros` are [N, groups], for equal runs of a row. Without
    `zeros`, the zero point is 8 for 4 bits and 0 for 8. `quantize_weights` makes all three.
    """
    arguments = a, codes, scales, zeros, bias
    tensors = [each for each in arguments if each is not None]
    _has_no_gradient("quantized_gemm", tensors)
    if is_for_pytorch(tensors):
        from tilegen.ops import pytorch

        return pytorch.serving.quantized_gemm(*arguments, pytorch.dtype_of(out_dtype), bool(tune))
    return quantized.quantized_gemm(*arguments, out_dtype, tune)


def mla_decode(
    q: Any,
    cache: Any,
    *,
    key_lengths: Any = None,
    block_table: Any = None,
    value_dim: int = 512,
    causal: bool = False,
    scale: float | None = None,
) -> Any:
    """Multi-head latent attention: `softmax(scale * q @ cache.T) @ cache[..., :value_dim]`.

    `q` is [batch, heads, queries, dim], and all its heads share `cache`, which is
    [batch, tokens, dim]; or with `block_table`, [pages, tokens in a page, dim]. The other keywords
    are those of `attention`.
    """
    arguments = q, cache, key_lengths, block_table
    tensors = [each for each in arguments if each is not None]
    _has_no_gradient("mla_decode", tensors)
    if (
        is_for_pytorch(tensors)
        and isinstance(value_dim, int)
        and (scale is None or are_numbers(scale))
    ):
        from tilegen.ops import pytorch

        return pytorch.serving.mla_decode(*arguments, value_dim, bool(causal), scale)
    return mla.mla_decode(*arguments, value_dim, causal, scale)


def _has_no_gradient(name: str, tensors: Sequence[Any]) -> None:
    if any(getattr(tensor, "requires_grad", False) for tensor in tensors):
        import torch

        if torch.is_grad_enabled():
            raise ArgumentError(
                f"an argument requires a gradient, but {name} has none\n"
                "Use torch.no_grad(), or detach the argument."
            )
