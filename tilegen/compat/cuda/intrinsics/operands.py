"""Checks the arguments of a macro, and traces the moves between memory and private arrays."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir import nodes as ir
from tilegen.ir.macros import WarpCopy
from tilegen.language.constructs.allocation import allocate, reshape
from tilegen.language.constructs.buffers import Box, Buffer, as_box, dense_strides, describe
from tilegen.language.constructs.loops import parallel
from tilegen.language.threads.inline_ptx import intrinsic
from tilegen.language.tracing.indices import Index, integer, unrolled
from tilegen.language.tracing.tracer import cooperative, current_kernel, refuse
from tilegen.layout.algebra import split
from tilegen.layout.core import LANE, REG, WARP, Layout

_MAKERS = {"global": "a tensor", "tmem": "T.alloc_tmem"}


def checked(operand: Any, what: str, dtype: str | None, *scopes: str) -> Box:
    """An operand in one of these memory spaces, and of this dtype if one is given."""
    box = as_box(operand, what)
    if box.buffer.scope() not in scopes:
        makers = " or ".join(_MAKERS.get(scope, f"T.alloc_{scope}") for scope in scopes)
        refuse(
            f"{what} must be in {' or '.join(scopes)} memory, "
            f"but {box} is in {box.buffer.scope()} memory",
            f"Use {makers}.",
        )
    if dtype not in (None, box.dtype):
        refuse(
            f"{what} must be {dtype}, but is {box}",
            "Give the buffer and the emitter the same dtype.",
        )
    return box


def is_in(operand: Any, scope: str) -> bool:
    return isinstance(operand, Buffer | Box) and as_box(operand, "").buffer.scope() == scope


def spanning(box: Box, what: str, sizes: Sequence[int], *, exactly: bool = False) -> Box:
    """Check that the last dimensions have at least these sizes, and any others the size 1.

    One element stands for the corner of a box that runs to the end of its buffer.
    """
    lead = len(box.extents) - len(sizes)
    if not box.sliced and lead >= 0:
        box = Box(
            box.buffer, box.starts, (*(1,) * lead, *sizes), tuple(range(lead, len(box.starts)))
        )
    known = [
        (x, size) for x, size in zip(box.extents[lead:], sizes, strict=False) if type(x) is int
    ]
    misfit = any(x != size if exactly else x < size for x, size in known)
    if lead < 0 or misfit or any(dim < lead for dim in box.dims):
        refuse(
            f"{what} must be {'' if exactly else 'at least '}{describe(box.dtype, sizes)}, "
            f"but is {box}",
            "Check the emitter's warps, tiles, chunk and transposes against the allocation.",
        )
    return box


def part(box: Box, offsets: Sequence[Index], sizes: Sequence[int]) -> Box:
    """A box inside the last dimensions of another."""
    lead = len(box.starts) - len(sizes)
    dims = tuple(range(lead, len(box.starts)))
    if box.buffer.scope() != "global":
        for offset, size, extent in zip(offsets, sizes, box.extents[lead:], strict=True):
            if isinstance(offset, int) and not 0 <= offset <= extent - size:
                refuse(
                    f"the part from {offset} to {offset + size} is outside {box}",
                    "Check the number of the step or of the atom.",
                )
    starts = (integer(start, "an index") for start in box.indices(offsets, dims))
    return Box(box.buffer, tuple(starts), (*(1,) * lead, *sizes), dims)


def private_run(operand: Any, what: str, dtype: str | None, count: int) -> Box:
    """The first `count` elements of a private array or of a slice, in row-major order."""
    box = checked(operand, what, dtype, "local")
    buffer, dims = box.buffer, box.dims
    inner = range(dims[0] + 1 if dims else len(box.extents), len(box.extents))
    if not box.is_static or any(box.extents[dim] != buffer.shape[dim] for dim in inner):
        refuse(f"{what} must be consecutive elements, but {box} has gaps")
    if prod(box.extents) < count:
        refuse(
            f"{what} needs {count} elements in each thread, but {box} has {prod(box.extents)}",
            "Allocate warp_rows * local_size_a for A, warp_cols * local_size_b for B,",
            "and warp_rows * warp_cols * local_size_out for C.",
        )
    steps = zip(box.starts, dense_strides(buffer.shape), strict=True)
    first = unrolled(sum(start * stride for start, stride in steps), "an index")
    flat = buffer if len(buffer.shape) == 1 else reshape(buffer, [-1])
    return Box(flat, (first,), (count,), (0,))


def warp_copy(dst: Box, src: Box, layout: Layout, what: str) -> None:
    """`layout` is over the last dimensions of the side that is in memory."""
    box = src if dst.buffer.scope() == "local" else dst
    rank = len(layout.dims)
    layout = layout.select([*(None,) * (len(box.starts) - rank), *range(rank)])
    regions: tuple[ir.Region, ...] = dst.as_region(what), src.as_region(what)
    cooperative(what).emit(WarpCopy("warp_copy", regions, layout=layout))


def whole_fragment(operand: Any, what: str, dtype: str | None) -> Buffer:
    box = checked(operand, what, dtype, "fragment")
    if not box.as_region(what).is_whole or len(box.extents) != 2:
        refuse(f"{what} must be a whole fragment of two dimensions, but is {box}")
    return box.buffer


def move_registers(operand: Any, layout: Layout, array: Buffer | None = None) -> Buffer:
    """Copy each thread's share of a fragment to a new private array, or back from `array`."""
    fragment = as_box(operand, "a fragment").buffer
    current_kernel("a macro").layouts.setdefault(fragment.node, layout)
    shape = layout.extent(WARP), WARP_THREADS, layout.extent(REG)
    own = array if array is not None else allocate(shape[2], fragment.dtype, "local", fragment.name)
    loop = Layout([[(size, 1, axis)] for size, axis in zip(shape, (WARP, LANE, REG), strict=True)])
    with parallel(shape, ("warp", "lane", "reg"), loop) as (warp, lane, reg):
        place = layout.element(warp=warp, lane=lane, reg=reg)
        if array is None:
            intrinsic(
                "set_private", as_box(own[reg], "a macro").as_region("a macro"), fragment[place]
            )
        else:
            fragment.store(place, own.load([reg]))
    return own


def in_pairs(layout: Layout) -> Layout:
    """Each two neighbours along K as one element."""
    rows, columns = layout.dims
    halves = split(columns, 2)
    assert halves
    return Layout([rows, halves[0]], layout.replicas).compact()
