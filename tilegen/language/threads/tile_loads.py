"""Whole tiles by cp.async, which the author waits for: `T.async_copy`, and "async_scope".

A copy that cp.async cannot make, since it converts or is not provably aligned, is an ordinary one.
That is complete before any wait, so the result is the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from tilegen.hardware.dtypes import DTYPES
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.walk import rewrite
from tilegen.language.constructs.annotations import annotated
from tilegen.language.constructs.layouts import thread_layout
from tilegen.language.constructs.loops import parallel
from tilegen.language.threads.async_copies import ptx_commit_group, ptx_cp_async
from tilegen.language.tiles.copies import copy, is_plain, paired
from tilegen.language.tracing.tracer import cooperative, current_kernel, on_device
from tilegen.layout.core import REG, Layout

#: What one cp.async may move, the most first.
_WIDTHS_BITS = (128, 64, 32)


def _is_aligned(buffer: ir.Buffer, first: ex.Expr, count: int) -> bool:
    """Whether so many elements from `first` in any row are an aligned vector, all in or out."""
    facts, last = on_device("cp.async").facts, buffer.shape[-1]
    *steps, unit = buffer.strides or (1,)
    layout = current_kernel("cp.async").layouts.get(buffer.root)
    if layout:
        lowest, swizzle = layout.dims[-1][-1:], layout.swizzle
        in_order = lowest and lowest[0].stride == 1 and lowest[0].extent % count == 0
        strides = (digit.stride for *_, digit in layout.digits() if digit.stride != 1)
        if not in_order or any(s % count for s in strides) or (swizzle and 2**swizzle.base < count):
            return False
    sizes = map(ex.as_expr, (first, last, *steps))
    return ex.constant(unit) == 1 and all(facts.divides(count, size) for size in sizes)


def _fits(src: ir.Buffer, dst: ir.Buffer, firsts: Sequence[ex.Expr], count: int) -> bool:
    """Whether cp.async can move that many elements, from and to these places in their rows."""
    if (src.scope, dst.scope, src.dtype) != ("global", "shared", dst.dtype) or src.packed:
        return False
    sides = zip((src, dst), firsts, strict=True)
    is_whole = count * DTYPES[src.dtype].bits in _WIDTHS_BITS
    return is_whole and all(_is_aligned(buffer, first, count) for buffer, first in sides)


def _in_chunks(layout: Layout, count: int) -> Layout | None:
    """The layout of runs of `count` elements in a row, if each run belongs to one thread."""
    *rows, columns = layout.dims
    *higher, (extent, stride, axis) = columns or [(1, 1, REG)]
    if count > 1 and (axis != REG or extent % count):
        return None
    dims = [*rows, [*higher, (extent // count, stride, axis)]]
    shape = [*layout.shape[:-1], layout.shape[-1] // count]
    return Layout(dims, layout.replicas, shape=shape).compact()


def async_copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Start `T.copy` from global to shared memory, as one group for `T.ptx_wait_group`."""
    cooperative("T.async_copy")
    (loop_layout,) = annotated(annotations, "T.async_copy", parallel_loop_layout=loop_layout)
    source, target = sides = paired(src, dst, "T.async_copy")
    counts, layout = [], None
    if loop_layout is not None and is_plain(*sides) and len(loop_layout.shape) == len(source.sizes):
        layout = thread_layout(loop_layout, source.sizes, "the loop")
    if is_plain(*sides) and (layout or loop_layout is None) and source.buffer.safe_value is None:
        a, b = (box.as_region("T.async_copy") for box in sides)
        counts = [
            count
            for count in (bits // source.dtype.bits for bits in _WIDTHS_BITS)
            if count and a.extents[-1] == b.extents[-1] and a.extents[-1] % count == 0
            if _fits(a.buffer, b.buffer, (a.starts[-1], b.starts[-1]), count)
            if not layout or _in_chunks(layout, count)
        ]
    if counts:
        extents = [*source.sizes[:-1], source.sizes[-1] // counts[0]]
        with parallel(extents, layout=layout and _in_chunks(layout, counts[0])) as (*row, chunk):
            first = [*row, chunk * counts[0]]
            ptx_cp_async(target.at(first), source.at(first), counts[0])
    else:
        copy(source, target, disable_tma=True, loop_layout=loop_layout)
    ptx_commit_group()


@contextmanager
def asynchronously() -> Iterator[None]:
    """The vectorised loops inside that only copy from global to shared memory become cp.async."""
    frame = on_device("async_scope").frames[-1]
    start = len(frame.body)
    yield
    frame.body[start:] = rewrite(frame.body[start:], lambda stmt: [_as_cp_async(stmt) or stmt])


def _as_cp_async(loop: ir.Stmt) -> ir.Stmt | None:
    if not isinstance(loop, ir.For) or loop.kind != "vectorized" or len(loop.body) != 1:
        return None
    (store,), count = loop.body, ex.constant(loop.extent)
    if not isinstance(store, ir.Store) or not count:
        return None
    load, wanted = store.value, ex.TRUE
    if isinstance(load, tirx.Select) and _is_zero(load.false_value):
        load, wanted = load.true_value, load.condition
    if not isinstance(load, ex.Load) or loop.var in ex.variables_in(wanted):
        return None
    regions = []
    for buffer, (*row, last) in ((store.buffer, store.indices), (ir.buffer_of(load), load.indices)):
        parts = ex.separate(last, [loop.var])
        moves = any(loop.var in ex.variables_in(index) for index in row)
        if moves or not parts or not parts[0].same_as(loop.var):
            return None
        regions.append(ir.Region(buffer, (*row, parts[1]), (*(1,) * len(row), count)))
    dst, src = regions
    if not _fits(src.buffer, dst.buffer, (src.starts[-1], dst.starts[-1]), count):
        return None
    size = ex.const(count * DTYPES[src.buffer.dtype].bits // 8)
    return ir.Intrinsic("cp_async", (dst, src, size, wanted), span=store.span)


def _is_zero(value: ex.Expr) -> bool:
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and repr(float(value.value)) == "0.0"
