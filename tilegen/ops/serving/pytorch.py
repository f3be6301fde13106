"""This package's operators in `torch.ops.tilegen`: their shapes for tracing, and a gradient."""

from __future__ import annotations

from typing import Any

import torch

from tilegen.ops.serving import grouped, mla, quantized


def _operator(name: str, schema: str, run: Any, trace: Any) -> Any:
    schema = f"({schema}) -> Tensor"
    operator = torch.library.custom_op(f"tilegen::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(trace)
    return operator


def _grouped_like(a: Any, b: Any, sizes: Any, *options: Any) -> Any:
    scale_a, scale_b, gather, _, dtype, _ = options
    grouped.check_shapes(tuple(a.shape), tuple(b.shape))
    if dtype is None:
        left, right = (str(each.dtype).removeprefix("torch.") for each in (a, b))
        is_scaled = scale_a is not None or scale_b is not None
        dtype = getattr(torch, grouped.types(left, right, is_scaled)[1])
    rows = a.shape[0] if gather is None else gather.numel()
    return a.new_empty((rows, b.shape[2]), dtype=dtype)


grouped_gemm = _operator(
    "grouped_gemm",
    "Tensor a, Tensor b, Tensor sizes, Tensor? scale_a, Tensor? scale_b, Tensor? gather, "
    "Tensor? scatter, ScalarType? out_dtype, bool tune",
    grouped.grouped_gemm,
    _grouped_like,
)
_weight_gradient = _operator(
    "grouped_gemm_weight_gradient",
    "Tensor a, Tensor gradient, Tensor starts",
    grouped.weight_gradient,
    lambda a, gradient, starts: a.new_empty((starts.shape[0] - 1, a.shape[1], gradient.shape[1])),
)
quantized_gemm = _operator(
    "quantized_gemm",
    "Tensor a, Tensor codes, Tensor scales, Tensor? zeros, Tensor? bias, ScalarType? out_dtype, "
    "bool tune",
    quantized.quantized_gemm,
    lambda a, codes, *rest: a.new_empty((*a.shape[:-1], *codes.shape[:1]), dtype=rest[3]),
)
mla_decode = _operator(
    "mla_decode",
    "Tensor q, Tensor cache, Tensor? key_lengths, Tensor? block_table, int value_dim, bool causal, "
    "float? scale",
    mla.mla_decode,
    lambda q, *rest: q.new_empty((*q.shape[:-1], max(rest[3], 0))),
)


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, sizes, _, _, gather, scatter, _, ctx.tune = inputs
    ctx.save_for_backward(a, b, sizes, gather, scatter)


def _inside(index: Any, count: int) -> Any:
    """The index, with `count` in place of every entry that is out of range."""
    return torch.where((index >= 0) & (index < count), index, count)


def _picked(matrix: Any, index: Any) -> Any:
    if index is None:
        return matrix
    return torch.nn.functional.pad(matrix, (0, 0, 0, 1))[_inside(index, matrix.shape[0])]


def _grouped_gradients(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    a, b, sizes, gather, scatter = ctx.saved_tensors
    # Eight bits are too few for a gradient.
    narrow = torch.bfloat16 if a.element_size() == 1 else a.dtype
    gradient, results = gradient.to(narrow), [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        operands = gradient, b.to(narrow).mT, sizes
        rows = grouped_gemm(*operands, None, None, scatter, None, None, ctx.tune)
        if gather is not None:
            wide = torch.promote_types(narrow, torch.float32)
            sums = rows.new_zeros((a.shape[0] + 1, a.shape[1]), dtype=wide)
            rows = sums.index_add(0, _inside(gather, a.shape[0]), rows.to(wide))[:-1]
        results[0] = rows.to(a.dtype)
    if ctx.needs_input_grad[1]:
        ends = sizes.clamp(min=0).cumsum(0).clamp(max=gradient.shape[0])
        starts = torch.nn.functional.pad(ends, (1, 0)).int()
        left, right = _picked(a.to(narrow), gather), _picked(gradient, scatter)
        # In the order in which b is stored, so that autograd need not copy it.
        if b.stride(2) == 1:
            results[1] = _weight_gradient(left, right, starts).to(b.dtype)
        else:
            results[1] = _weight_gradient(right, left, starts).mT.to(b.dtype)
    return tuple(results)


grouped_gemm.register_autograd(_grouped_gradients, setup_context=_save_grouped)
