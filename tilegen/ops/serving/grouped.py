"""Checks a call of `grouped_gemm`, and chooses its tiles."""

from __future__ import annotations

from typing import Any

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import Target
from tilegen.integers import cdiv, next_power_of_2
from tilegen.ops import choice
from tilegen.ops.arrays import Tensor
from tilegen.ops.epilogue import dtype_named
from tilegen.ops.matmul import as_matrix, call_types
from tilegen.ops.serving.arguments import by_rows, integers, refusal, tiling
from tilegen.ops.serving.grouped_kernels import (
    MOST_GROUPS,
    SCALE_BLOCK,
    Problem,
    outer_products,
    product,
)
from tilegen.runtime import default_target

#: The tiles that have work come first and are equally long, which the compiler cannot know. So they
#: need no queue, and blocks can go in clusters.
_IN_PAIRS = {"tilegen.cluster": 2, "tilegen.persistent": True}


def grouped_gemm(
    a: Any,
    b: Any,
    sizes: Any,
    scale_a: Any,
    scale_b: Any,
    gather: Any,
    scatter: Any,
    out_dtype: Any,
    tune: bool,
) -> Any:
    """`ops.grouped_gemm` without gradients. The arguments are in the PyTorch operator's order."""
    left, right = Tensor.of("a", a), Tensor.of("b", b)
    check_shapes(left.shape, right.shape)
    (groups, K, N), rows = right.shape, left.shape[0]
    accum, default = types(left.dtype, right.dtype, scale_a is not None or scale_b is not None)
    left, (right, b_form) = by_rows(left), as_matrix(right)
    tensors = [left, right, integers("sizes", sizes, groups)]
    out_dtype = dtype_named("out_dtype", out_dtype, default)
    p = Problem(groups, N, K, left.dtype, left.strides[0], b_form, accum, out_dtype)
    if scale_a is not None:
        tensors.append(scales := _scale_a(Tensor.of("scale_a", scale_a), rows, K))
        p = p._replace(a_scales=scales.shape[1])
    if scale_b is not None:
        scales, form = as_matrix(_scale_b(Tensor.of("scale_b", scale_b), groups, K, N))
        tensors.append(scales)
        p = p._replace(scale_b=form)
    if gather is not None:
        tensors.append(integers("gather", gather, "rows"))
        p, rows = p._replace(gathers=True), tensors[-1].shape[0]
    if scatter is not None:
        tensors.append(integers("scatter", scatter, rows))
        p = p._replace(scatters=True)
    return _run(p, [tensor.value for tensor in tensors], rows, tune)


def _run(p: Problem, inputs: list[Any], rows: int, tune: bool) -> Any:
    # Beyond this average, a second short tile for many groups would cost more than one tall one.
    has_few_rows = 8 * rows <= 3 * p.groups * _usual(p, default_target(*inputs))["block_M"]
    if tune:
        sizes = dict.fromkeys(("rows", "sources", "n"), next_power_of_2(max(rows, 1)))
        p = p._replace(has_few_rows=has_few_rows)
        return choice.run(product, p, _space, inputs, tune=True, sizes=sizes)
    # The first call compiles both, so that no later number of rows stalls a server.
    problems = [p._replace(has_few_rows=few) for few in (False, True)]
    kernels = [choice.kernel(product, each, _untuned, inputs, tune=False) for each in problems]
    return kernels[has_few_rows](*inputs)


def weight_gradient(a: Any, gradient: Any, starts: Any) -> Any:
    """`a[s:e].T @ gradient[s:e]` for each two neighbours in `starts`."""
    left, right = Tensor.of("a", a).dense(), Tensor.of("gradient", gradient).dense()
    problem = starts.shape[0] - 1, left.shape[1], right.shape[1], left.dtype

    def space(problem: object, target: Target) -> list[dict[str, Any]]:
        if DTYPES[left.dtype].bits > 16:
            return [tiling(64, 64, 16, 3, 128)]
        return [tiling(128, 128, 64 if target.has_wgmma or target.has_tcgen05 else 32, 4, 256)]

    return choice.run(outer_products, problem, space, [left.value, right.value, starts], tune=False)


def check_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if len(a) != 2 or len(b) != 3 or a[1] != b[1]:
        raise ArgumentError(
            f"a has shape {a} and b has shape {b}, which cannot be multiplied\n"
            "Pass [rows, K] and [groups, K, N]. For weights [groups, N, K], pass b.mT."
        )
    if not 0 < b[0] <= MOST_GROUPS:
        raise ArgumentError(f"b has {b[0]} groups\nPass 1 to {MOST_GROUPS}.")


def types(a: str, b: str, is_scaled: bool) -> tuple[str, str]:
    """The types of the accumulator, and by default of the result."""
    accum, _, result = call_types(a, b, ["float32"] * is_scaled, 1, 0, None)
    return accum, result


def _scale_a(given: Tensor, rows: int, K: int) -> Tensor:
    shape, blocks = (*given.shape, 1, 1)[: max(len(given.shape), 2)], max(cdiv(K, SCALE_BLOCK), 1)
    if given.dtype != "float32" or shape not in ((rows, 1), (rows, blocks), (1, 1)):
        raise refusal(
            "scale_a",
            given,
            f"Pass float32: [{rows}] for each row of a, [{rows}, {blocks}] for each "
            f"{SCALE_BLOCK} of a row, or one element.",
        )
    return given.dense().view(shape, (shape[1], 1))


def _scale_b(given: Tensor, groups: int, K: int, N: int) -> Tensor:
    """With an axis for the groups, for K and for N."""
    down, across, shape = cdiv(K, SCALE_BLOCK), cdiv(N, SCALE_BLOCK), given.shape
    if shape in ((groups,), (groups, 1), (groups, N)):
        shape = groups, 1, (*shape, 1)[1]
    shapes = [(groups, k, n) for k in (1, down or 1) for n in (1, N, across)]
    if given.dtype != "float32" or shape not in shapes:
        raise refusal(
            "scale_b",
            given,
            f"Pass float32: [{groups}] for each matrix, [{groups}, {N}] for each column, or "
            f"[{groups}, {down}, {across}] for each {SCALE_BLOCK} x {SCALE_BLOCK}.",
        )
    if shape == given.shape:
        return given
    return given.dense().view(shape, (shape[2], shape[2], 1))


def _usual(p: Problem, target: Target) -> dict[str, Any]:
    """What the timing model ranks first at production sizes."""
    bits, is_recent = DTYPES[p.a_dtype].bits, target.has_wgmma or target.has_tcgen05
    # 128 bytes fill a row of the widest swizzle.
    depth = 1024 // bits
    if bits > 16:
        return tiling(16 if p.has_few_rows else 64, 64, 16, 3, 128)
    if not is_recent:
        if p.has_few_rows:
            return tiling(32, 128, depth, 4 if p.b.transposed or bits == 16 else 3, 128)
        return tiling(128, 128, depth // 2, 4, 256 if p.scales_each_trip or bits == 8 else 128)
    if p.has_few_rows:
        return tiling(64, 128, depth, 4, 128)
    if bits == 8 and not p.b.transposed:
        return tiling(128, 128, depth, 4, 256)  # Hopper needs room to transpose b.
    if p.scales_each_trip and target.has_tcgen05 and p.b_scales[1] < p.N:
        return tiling(256, 128, depth, 5, 256) | {"blocks": 2} | _IN_PAIRS
    # Scales for each trip need a second accumulator.
    is_narrow = p.scales_each_trip or p.N <= 128
    config = tiling(128, 128, depth, 5, 256) if is_narrow else tiling(128, 256, depth, 4, 256)
    shares_a = target.has_wgmma and not p.gathers and cdiv(p.N, config["block_N"]) % 2 == 0
    return config | _IN_PAIRS if shares_a else config


def _untuned(p: Problem, target: Target) -> list[dict[str, Any]]:
    return [_usual(p, target)]


def _space(p: Problem, target: Target) -> list[dict[str, Any]]:
    usual = _usual(p, target)
    few, many = [(32, 128), (64, 64), (64, 128), (64, 256)], [(64, 128), (128, 128), (128, 256)]
    others = [
        tiling(m, n, usual["block_K"], stages, 256 if m > 64 else 128)
        for m, n in (few if p.has_few_rows else many)
        for stages in (4, 3, 6)
    ]
    return [usual, *(config for config in others if config != usual)]
