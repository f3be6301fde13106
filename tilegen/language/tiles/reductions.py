"""Reductions and running totals along one dimension of a tile."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, get_args

from tilegen.ir import nodes as ir
from tilegen.language.constructs.allocation import allocate
from tilegen.language.constructs.annotations import annotated
from tilegen.language.constructs.buffers import Box, as_box, region_in
from tilegen.language.constructs.loops import parallel
from tilegen.language.tiles.copies import copy
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.indices import static
from tilegen.language.tracing.scalars import maximum, minimum
from tilegen.language.tracing.tracer import cooperative, refuse
from tilegen.language.tracing.values import select

COMBINERS: dict[ir.ReduceKind, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "max": maximum,
    "min": minimum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def reduce_kind(name: str, dtype: str) -> ir.ReduceKind:
    kinds: tuple[ir.ReduceKind, ...] = get_args(ir.ReduceKind)
    for kind in kinds:
        if kind == str(name).removeprefix("bit"):
            if kind in ("and", "or", "xor") and is_float(dtype):
                refuse(f"a bitwise reduction needs integers, not {dtype}")
            return kind
    refuse(f"unknown reduction {name!r}", f"Use one of {', '.join(kinds)}.")


def dimension(box: Box, dim: Any) -> int:
    """The buffer's dimension that is the box's `dim`."""
    rank = len(box.sliced)
    index = static(dim, "`dim`", -(2**31))
    if not -rank <= index < rank:
        refuse(f"{box} has no dimension {index}", f"Use one from {-rank} to {rank - 1}.")
    return box.sliced[index]


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int,
    clear: bool,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """Reduce one dimension into `out`, whose old value takes part unless `clear`."""
    tracer = cooperative("a reduction")
    (nan_propagate,) = annotated(annotations, "a reduction", nan_propagate=nan_propagate)
    source, target = as_box(buffer, "a reduction's source"), as_box(out, "a reduction's result")
    src = region_in(source, "a reduction's source", "fragment", "shared")
    dst = region_in(target, "a reduction's result", "fragment", "shared")
    axis = dimension(source, dim)
    left = [src.extents[d] for d in source.sliced if d != axis]
    if dst.shape != tuple(extent for extent in left if extent != 1):
        refuse(
            f"reducing dimension {dim} of {source} leaves {left or [1]}, not {target}",
            "Change `dim`, or the shape of the result.",
        )
    absolute = str(reduce_type).startswith("abs")
    kind = reduce_kind(str(reduce_type).removeprefix("abs"), target.dtype)
    tracer.emit(ir.Reduce(src, dst, axis, kind, bool(clear), absolute, bool(nan_propagate)))


def _reduction(kind: str) -> Callable[..., None]:
    def function(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate, annotations)

    function.__name__ = function.__qualname__ = f"reduce_{kind}"
    function.__doc__ = reduce.__doc__
    return function


reduce_sum, reduce_max, reduce_min = map(_reduction, ("sum", "max", "min"))
reduce_abssum, reduce_absmax = map(_reduction, ("abssum", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def _scan(kind: ir.ReduceKind, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    """Hillis and Steele's scan: each step combines elements twice as far apart as the last."""
    cooperative("a scan")
    source = as_box(src, "a scan's source")
    target = source if dst is None else as_box(dst, "a scan's result")
    axis = source.sliced.index(dimension(source, dim))
    shape = [static(extent, "an extent of a scan") for extent in source.shape]
    name = f"{source.buffer.name}_scan"
    current, following = (allocate(shape, target.dtype, "local.fragment", name) for _ in range(2))
    copy(source, current)
    for step in range((shape[axis] - 1).bit_length()):
        with parallel(shape) as indices:
            other: list[Any] = list(indices)
            at = indices[axis] + ((1 << step) if reverse else -(1 << step))
            inside = at < shape[axis] if reverse else at >= 0
            other[axis] = minimum(at, shape[axis] - 1) if reverse else maximum(at, 0)
            own = current.load(indices)
            following.store(indices, select(inside, COMBINERS[kind](current.load(other), own), own))
        current, following = following, current
    copy(current, target)


def cumsum(
    src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None
) -> None:
    """The inclusive running sum, in place without `dst`."""
    _scan("sum", src, dst, dim, reverse)


def cummax(
    src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None
) -> None:
    """The inclusive running maximum, in place without `dst`."""
    _scan("max", src, dst, dim, reverse)
