"""`torch.ops.tilegen.gemm`: its shapes for tracing, and its gradients."""

from __future__ import annotations

from typing import Any

import torch

from tilegen.errors import ArgumentError
from tilegen.ops import matmul
from tilegen.ops.epilogue import dtype_named
from tilegen.ops.flash import pytorch  # noqa: F401 (this module registers attention too)
from tilegen.ops.serving import pytorch as serving_operators

#: Importing that module has registered them.
serving = serving_operators


def _operator(name: str, schema: str, run: Any, trace: Any) -> Any:
    operator = torch.library.custom_op(f"tilegen::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(trace)
    return operator


def dtype_of(given: Any) -> Any:
    if given is None or isinstance(given, torch.dtype):
        return given
    return getattr(torch, dtype_named("out_dtype", given))


def _gemm_like(a: Any, b: Any, c: Any, bias: Any, *options: Any) -> Any:
    alpha, beta, activation, dtype, _ = options
    if min(a.dim(), b.dim()) < 2:
        raise ArgumentError(
            f"a has rank {a.dim()} and b has rank {b.dim()}\nPass [..., M, K] and [..., K, N]."
        )
    if dtype is None:
        terms = [term for term in (c if beta else None, bias) if term is not None]
        left, right, *added = (str(x.dtype).removeprefix("torch.") for x in (a, b, *terms))
        dtype = getattr(torch, matmul.call_types(left, right, added, alpha, beta, activation)[2])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=dtype)


gemm = _operator(
    "gemm",
    "(Tensor a, Tensor b, Tensor? c, Tensor? bias, Scalar alpha, Scalar beta, str? activation, "
    "ScalarType? out_dtype, bool tune) -> Tensor",
    matmul.gemm,
    _gemm_like,
)


def _save_gemm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, c, bias, ctx.alpha, ctx.beta, ctx.activation, _, ctx.tune = inputs
    ctx.terms = [None if term is None else (term.shape, term.dtype) for term in (c, bias)]
    # Only what the gradient needs, so that the rest may be freed or changed in place.
    extra = {None: (), "relu": (output,), "gelu": (c, bias)}[ctx.activation]
    ctx.save_for_backward(a, b, *extra)


def _gemm_gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    a, b, *extra = ctx.saved_tensors
    wide = torch.float64 if a.dtype == torch.float64 else torch.float32
    if gradient.element_size() == 1:
        gradient = gradient.to(wide)
    if ctx.activation == "relu":
        gradient = gradient.masked_fill(extra[0].to(gradient.dtype) == 0, 0)
    elif ctx.activation == "gelu":
        # Computed again, which spares the forward pass a second result to write and keep.
        before = gemm(a, b, *extra, ctx.alpha, ctx.beta, None, wide, ctx.tune)
        gradient = torch.ops.aten.gelu_backward(gradient.to(wide), before)
    # Eight bits are too few for a gradient.
    narrow = torch.bfloat16 if a.element_size() == 1 else a.dtype

    def product(left: Any, right: Any, like: Any) -> Any:
        summed = any(x.shape[:-2] not in ((), like.shape[:-2]) for x in (left, right))
        dtype = wide if summed or like.dtype != narrow else narrow
        operands = (left.to(narrow), right.to(narrow), None, None)
        result = gemm(*operands, ctx.alpha, 0, None, dtype, ctx.tune)
        return result.sum_to_size(like.shape).to(like.dtype)

    results = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        results[0] = product(gradient, b.mT, a)
    if ctx.needs_input_grad[1] and b.dim() == 2:
        # A weight that all batches share: one long product, rather than a sum of many.
        results[1] = product(a.flatten(0, -2).mT, gradient.flatten(0, -2), b)
    elif ctx.needs_input_grad[1]:
        results[1] = product(a.mT, gradient, b)
    for position, term, factor in zip((2, 3), ctx.terms, (ctx.beta, 1), strict=True):
        if ctx.needs_input_grad[position]:
            results[position] = (factor * gradient.to(wide).sum_to_size(term[0])).to(term[1])
    return tuple(results)


gemm.register_autograd(_gemm_gradients, setup_context=_save_gemm)
