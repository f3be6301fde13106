"""The serving products against NumPy, at small ragged sizes. The tests run a few of these too.

Each function makes inputs, calls its op on the default target, and raises if an element is wrong.
Whatever the op must not depend on is NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from tilegen import ops

FP8, BLOCK, MOST = "float8_e4m3fn", 128, 2**31 - 1


def _assert_close(actual: np.ndarray, expected: np.ndarray, roundings: float) -> None:
    """Within so many roundings to the result's type, of an element or of a typical one."""
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    half_step = (
        float(ml_dtypes.finfo(actual.dtype).eps) / 2 if "int" not in actual.dtype.name else 0
    )
    typical = np.sqrt(np.mean(expected**2, -1, keepdims=True)) if expected.size else 0
    allowed = roundings * half_step * (np.abs(expected) + typical)
    wrong = ~(np.abs(actual.astype(float) - expected) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} elements are wrong, first {np.argwhere(wrong)[0]}"


def _spread(scales: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each element's scale, from those of whole axes, single elements or blocks."""
    for axis, size in enumerate(shape):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat(BLOCK, axis).take(range(size), axis)
    return scales


def grouped(
    sizes: Sequence[int],
    rows: int | None = None,
    N: int = 200,
    K: int = 328,
    dtype: str = "float16",
    *,
    transposed: bool = False,
    scales: tuple[str | None, str | None] = (None, None),
    gather: bool = False,
    scatter: bool = False,
    **options: Any,
) -> None:
    """Small integers and powers of two, so that only the result's own rounding is inexact."""
    rng, rows = np.random.default_rng(0), sum(sizes) if rows is None else rows
    groups, sources = len(sizes), rows // 2 + 1 if gather else rows
    a = rng.integers(-2, 3, (sources, K)).astype(dtype)
    b = rng.integers(-2, 3, (groups, N, K)).astype(dtype).mT
    b = b if transposed else b.copy()
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), rows)
    if "int" not in dtype:
        b[np.diff(ends, prepend=0) == 0] = np.nan
        a[sources if gather else ends[-1] :] = np.nan
    left, right, (down, across) = a.astype(float), b.astype(float), (-(-n // BLOCK) for n in (K, N))
    if scales[0]:
        shape = {"tensor": (1, 1), "rows": (sources, 1), "blocks": (sources, down)}[scales[0]]
        factors = np.exp2(rng.integers(-3, 2, shape), dtype=np.float32)
        left *= _spread(factors, left.shape)
        options["scale_a"] = factors if scales[0] == "blocks" else factors[:, 0]
    if scales[1]:
        shapes = {
            "matrices": (1, 1),
            "columns": (N, 1),
            "blocks": (across, down),
            "runs": (N, down),
        }
        factors = np.exp2(rng.integers(-3, 2, (groups, *shapes[scales[1]])), dtype=np.float32).mT
        right *= _spread(factors, right.shape)
        short = {"matrices": factors[:, 0, 0], "columns": factors[:, 0]}
        options["scale_b"] = short.get(scales[1], factors if transposed else factors.copy())
    if gather:
        index = options["gather"] = rng.integers(0, sources, rows, np.int32)
        index[:3] = [-1, sources, MOST][:rows]
        left = np.where(((index >= 0) & (index < sources))[:, None], left[index % sources], 0)
    expected = np.zeros((rows, N))
    for matrix, first, end in zip(right, [0, *ends], ends, strict=False):
        expected[first:end] = left[first:end] @ matrix
    if scatter:
        index = options["scatter"] = rng.permutation(rows).astype(np.int32)
        expected[index] = expected.copy()
    _assert_close(ops.grouped_gemm(a, b, np.int32(sizes), **options), expected, 1)


def quantized(
    rows: int | tuple[int, ...],
    N: int = 200,
    K: int = 1024,
    dtype: str = "float16",
    *,
    bits: int = 4,
    group: int = 128,
    zeros: bool = False,
    bias: bool = False,
    by_groups: bool = False,
    scale_dtype: str | None = None,
    **options: Any,
) -> None:
    """With `by_groups`, the scales and zero points are stored as [groups, N]."""
    rng, (low, high) = np.random.default_rng(0), (0, 16) if bits == 4 else (-128, 128)
    a = rng.standard_normal((*np.atleast_1d(rows), K)).astype(dtype)
    codes, stored = rng.integers(low, high, (N, K)), "uint8" if bits == 4 else "int8"
    scales = rng.uniform(0.01, 0.04, (N, K // group)).astype(scale_dtype or dtype)
    points = (
        rng.integers(low, high, scales.shape) if zeros else np.full(scales.shape, 8 * (bits == 4))
    )
    weights = ((codes - points.repeat(group, 1)) * scales.astype(float).repeat(group, 1)).astype(
        dtype
    )
    expected = a.astype(float) @ weights.astype(float).T
    if bias:
        options["bias"] = rng.standard_normal(N).astype(dtype)
        expected += options["bias"].astype(float)
    packed = (codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]).astype(stored)
    tables = [scales, *[points.astype(stored)] * zeros]
    tables = [table.T.copy().T if by_groups else table for table in tables]
    _assert_close(ops.quantized_gemm(a, packed, *tables, **options), expected, 1)


def mla(
    lengths: Sequence[int],
    heads: int = 16,
    queries: int = 1,
    page: int | None = 16,
    dims: tuple[int, int] = (576, 512),
    dtype: str = "float16",
    *,
    capacity: int | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> None:
    """The table's unused entries are wild, and so is the second of the first sequence."""
    rng, batch, (dim, value_dim) = np.random.default_rng(0), len(lengths), dims
    capacity = capacity or max(lengths) + 40
    capacity = -(-capacity // (page or 1)) * (page or 1)
    q = rng.standard_normal((batch, heads, queries, dim)).astype(dtype)
    cache = rng.standard_normal((batch, capacity, dim)).astype(dtype)
    real, table = np.clip(lengths, 0, capacity)[:, None], None
    if page:
        cache[0, page : 2 * page] = 0
    keys = cache.astype(float)
    cache[np.arange(capacity) >= real] = np.nan
    if page:
        table = rng.permutation(batch * capacity // page).astype(np.int32).reshape(batch, -1)
        cache = cache.reshape(-1, page, dim)[np.argsort(table.ravel())]
        unused = np.arange(table.shape[1]) * page >= real
        table[unused] = rng.choice([-1, MOST, -MOST, len(cache), *table[unused][:2]], unused.sum())
        table[0, 1:2] = len(cache)
    ends = real - (np.arange(queries)[::-1] if causal else np.zeros(queries))
    seen = np.arange(capacity) < ends[:, None, :, None]
    scores = q.astype(float) @ keys[:, None].mT * (dim**-0.5 if scale is None else scale)
    weights = seen * np.exp(scores - scores.max(-1, keepdims=True))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    options = {"value_dim": value_dim, "causal": causal, "scale": scale}
    out = ops.mla_decode(q, cache, key_lengths=np.int32(lengths), block_table=table, **options)
    # The weights are rounded, and then a part and the whole.
    _assert_close(out, weights @ keys[:, None, :, :value_dim], 4)


_MANY = np.random.default_rng(1).choice([0, 0, 1, 2, 9], 300).tolist()
_FP8 = partial(grouped, dtype=FP8, K=400, transposed=True)

CASES: dict[str, Callable[[], None]] = {
    "grouped": partial(grouped, [300, 0, 5, 129], 600, N=392),
    "grouped-few-rows": partial(grouped, [3, 0, 70, 1], 90, N=392),
    "grouped-wild-sizes": partial(grouped, [-5, 20, MOST, MOST], 150, N=392),
    "grouped-no-rows": partial(grouped, [0, 0, 0, 0], N=392),
    "grouped-300": partial(grouped, _MANY, 800, 72, 72, "bfloat16", transposed=True),
    "grouped-300-wild": partial(
        grouped, [-1, 9, *[MOST] * 298], 70, 72, 72, "bfloat16", transposed=True
    ),
    "grouped-odd": partial(grouped, [70, 99], 180, 45, 51, out_dtype="float32"),
    "grouped-float32": partial(grouped, [70, 99], 180, 40, 52, "float32"),
    "grouped-experts": partial(grouped, [150, 0, 31], 200, gather=True, scatter=True),
    "grouped-experts-few": partial(grouped, [5, 0, 31], 40, gather=True, scatter=True),
    "grouped-weighted": partial(grouped, [150, 9], scales=("rows", None), scatter=True),
    "grouped-fp8-rows": partial(_FP8, [150, 0, 31], 200, scales=("rows", "columns")),
    "grouped-fp8-tensors": partial(_FP8, [150, 9], scales=("tensor", "matrices"), transposed=False),
    "grouped-fp8-blocks": partial(_FP8, [300, 0, 31], 400, K=1024, scales=("blocks", "blocks")),
    "grouped-fp8-blocks-few": partial(_FP8, [70, 0, 3], 80, K=1024, scales=("blocks", "blocks")),
    "grouped-fp8-experts": partial(_FP8, [200, 31], scales=("blocks", "blocks"), gather=True),
    "grouped-fp8-runs": partial(_FP8, [200, 31], scales=("rows", "runs")),
    "grouped-int8": partial(_FP8, [200, 31], dtype="int8", scales=("rows", "columns")),
    **{f"int4-{rows}": partial(quantized, rows) for rows in (1, 30, 50, 100, 140)},
    "int4-1100": partial(quantized, 1100, 72, 256, bias=True),
    "int4-split": partial(quantized, 13, 72, 4096, "bfloat16", zeros=True, bias=True),
    "int4-group-32": partial(quantized, (2, 3), group=32, zeros=True, by_groups=True),
    "int4-odd": partial(quantized, 5, 45, 330, group=66, zeros=True, scale_dtype="float32"),
    "int8": partial(quantized, 16, dtype="bfloat16", bits=8, group=64, zeros=True),
    "int8-channels": partial(quantized, 140, K=400, bits=8, group=400, bias=True),
    "mla-16": partial(mla, [700, 0, 1, 64, 130]),
    "mla-wild-lengths": partial(mla, [-3, MOST, 65], capacity=96),
    "mla-128": partial(mla, [500, 17], 128, page=64, dtype="bfloat16"),
    "mla-queries": partial(mla, [514, 2, 65], 24, 3, page=128, dims=(192, 128), causal=True),
    "mla-many": partial(mla, [70, 0, 3, 450] * 7, 5, 2, page=1, dims=(72, 40), scale=-0.1),
    "mla-long": partial(mla, [5000], 4, page=24, dims=(64, 64)),
    "mla-dense": partial(mla, [500, 31], 32, page=None, dims=(322, 250)),
}
