"""Checks a call of `mla_decode`, and chooses its tiles."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target
from tilegen.ops import choice
from tilegen.ops.arrays import Tensor
from tilegen.ops.serving.arguments import by_rows, integers, refusal
from tilegen.ops.serving.mla_kernel import Problem, decode
from tilegen.runtime.backend import default_target, gpu_for, sm_count

#: 64 rows of so many values fill half of a multiprocessor's registers.
_WIDEST_VALUE = 512
_WIDEST_KEY = 1024
#: A sequence's keys, and the tiles of a whole batch's, are numbered in 32 bits.
_MOST_KEYS, _MOST_IN_ALL = 1 << 30, 1 << 34
#: For a tile of weights, barriers and the reductions.
_SPARE_BYTES = 2048


def mla_decode(
    q: Any,
    cache: Any,
    key_lengths: Any,
    block_table: Any,
    value_dim: int,
    causal: bool,
    scale: float | None,
) -> Any:
    """`ops.mla_decode`. The arguments are in the PyTorch operator's order."""
    query = Tensor.of("q", q)
    if query.dtype not in ("float16", "bfloat16") or len(query.shape) not in (3, 4):
        forms = "[batch, heads, queries, dim], or [batch, heads, dim] for one query"
        raise refusal("q", query, f"Pass float16 or bfloat16 of the shape {forms}.")
    batch, heads, *queries, dim = query.shape
    if not heads * math.prod(queries) or not 0 < dim <= _WIDEST_KEY:
        raise refusal("q", query, f"Give it a head, a query, and a dim of 1 to {_WIDEST_KEY}.")
    if not isinstance(value_dim, Integral) or not 0 < value_dim <= min(dim, _WIDEST_VALUE):
        raise ArgumentError(
            f"value_dim is {value_dim!r}, and the cache's rows have {dim} elements\n"
            f"Pass how many of those are the value: 1 to {min(dim, _WIDEST_VALUE)}."
        )
    scale = dim**-0.5 if scale is None else scale
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ArgumentError(f"scale is {scale!r}\nPass a finite number, or None for 1 / sqrt(dim).")
    keys = _cache(Tensor.of("cache", cache), query, is_paged=block_table is not None)
    p = Problem(
        *(heads, math.prod(queries), dim, int(value_dim), query.dtype, float(scale)),
        causal=bool(causal) and math.prod(queries) > 1,
        has_lengths=key_lengths is not None,
        page=None if block_table is None else keys.shape[1],
        token_stride=keys.strides[1],
        multiprocessors=_multiprocessors(query),
    )
    rows = query.dense().view((batch, p.rows, dim), (p.rows * dim, dim, 1))
    inputs = [rows.value, keys.value]
    if p.has_lengths:
        inputs.append(integers("key_lengths", key_lengths, batch).value)
    if p.page:
        inputs += _flat_table(block_table, batch, p.page)
    out = choice.run(decode, p, _space, inputs, tune=False)
    return Tensor.of("out", out).reshaped((*query.shape[:-1], p.v_dim), like=query)


def _multiprocessors(query: Tensor) -> int:
    """Of the GPU; or without one, of the card that an estimate is for."""
    target = default_target(query.value)
    return sm_count(query.array.device or 0) if gpu_for(target) else target.multiprocessors


def _cache(given: Tensor, query: Tensor, *, is_paged: bool) -> Tensor:
    """Without the axis of its one head."""
    batch, dim, shape = query.shape[0], query.shape[-1], given.shape
    fits = len(shape) == 3 or (len(shape) == 4 and shape[1] == 1)
    fits = fits and given.dtype == query.dtype and shape[-1] == dim
    if not fits or not (shape[-2] > 0 if is_paged else shape[0] == batch):
        outer, inner = ("pages", "tokens in a page") if is_paged else (batch, "tokens")
        raise refusal(
            "cache",
            given,
            f"Pass {query.dtype} of the shape [{outer}, {inner}, {dim}] or [{outer}, 1, {inner}, "
            f"{dim}]. "
            + ("The page size must be positive." if is_paged else "Pages need a block_table."),
        )
    usable = by_rows(given)
    if usable.strides[0] % math.gcd(usable.strides[-2], 8):
        usable = usable.dense()
    return usable.view((shape[0], *shape[-2:]), (usable.strides[0], *usable.strides[-2:]))


def _flat_table(given: Any, batch: int, page: int) -> list[Any]:
    """Its entries, how many each sequence has, and how far apart the sequences are."""
    table = integers("block_table", given, batch, "pages for each sequence")
    pages, pitch = table.shape[1], table.strides[0]
    if max(pages * page, batch * pitch) > _MOST_KEYS or batch * pages * page > _MOST_IN_ALL:
        raise refusal(
            "block_table",
            table,
            f"With pages of {page}, give a sequence at most {_MOST_KEYS:,} tokens, and the batch "
            f"at most {_MOST_IN_ALL:,}.",
        )
    entries = (batch - 1) * pitch + pages if batch and pages else 0
    return [table.view((entries,), (1,)).value, pages, pitch]


def _space(p: Problem, target: Target) -> list[dict[str, int]]:
    """The largest tiles that fit, in the order in which the timing model ranks them."""
    few = p.rows <= 16
    shapes = [(16 if few else 32, 32, 3 if few else 2), (16, 32, 2), (16, 16, 2)]
    if target.has_wgmma or target.has_tcgen05:
        # Padding few rows to 64 costs Hopper nothing, since DRAM is slower still.
        blackwell = (16, 64, 2) if few else (64, 32, 4)
        shapes.insert(0, blackwell if target.has_tcgen05 else (64, 64, 2))

    def size(rows: int, keys: int, stages: int) -> int:
        return 2 * ((rows + stages * keys) * sum(p.widths) + rows * keys) + _SPARE_BYTES

    m, n, stages = next((s for s in shapes if size(*s) <= target.shared_bytes), shapes[-1])
    threads = 256 if m == 64 else 4 * n if n < 32 else 128
    tiling = {"block_M": m, "block_N": n, "stages": stages, "threads": threads}
    return [tiling | {"masks_loads": target.has_tcgen05 and m == 64}]
