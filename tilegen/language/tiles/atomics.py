"""Atomic updates of elements and tiles in global or shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.annotations import annotated
from tilegen.language.constructs.buffers import Box, Buffer, Element, as_box
from tilegen.language.constructs.loops import counted
from tilegen.language.tiles.copies import each_element, each_pair, is_plain, paired
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.indices import Index, evaluated
from tilegen.language.tracing.tracer import cooperative, guarded, on_device, refuse
from tilegen.language.tracing.values import Value, expression

_ORDERS = ("relaxed", "acquire", "release", "acq_rel", "seq_cst")
#: An annotation gives C++'s `std::memory_order`.
_NUMBERED_ORDERS = dict(enumerate((_ORDERS[0], "consume", *_ORDERS[1:])))
#: The integer types that PTX has atomic operations on, with its names for them.
INTEGER_TYPES = {"int32": "s32", "uint32": "u32", "int64": "s64", "uint64": "u64"}
_ARITHMETIC_TYPES = (*INTEGER_TYPES, "float16", "bfloat16", "float32", "float64")


def _order(memory_order: str | None, *illegal: str) -> str:
    order = {None: "relaxed", "consume": "acquire"}.get(memory_order, memory_order)
    legal = [each for each in _ORDERS if each not in illegal]
    if order is None or order not in legal:
        refuse(f"{memory_order!r} is no memory order of this access", f"Use {', '.join(legal)}.")
    return order


def _check_space(buffer: Buffer) -> None:
    if buffer.scope() not in ("global", "shared"):
        refuse(
            f"an atomic access needs global or shared memory, but {buffer} is {buffer.scope()}",
            "No other thread can reach it, so use a plain assignment.",
        )


def _access(
    name: str,
    texts: Sequence[str],
    buffer: Buffer,
    indices: Sequence[Index],
    *value: Any,
    keep: bool,
) -> Value | None:
    """One atomic access. With `keep`, its result."""
    tracer = on_device("an atomic access")
    _check_space(buffer)
    node, stored, inside = buffer.place(indices)
    if keep and inside is not None:
        refuse(f"{buffer.name} has a layout, so an atomic access to it cannot return a value")
    place = ir.Region(node, tuple(map(expression, stored)), (1,) * len(stored))
    result = ex.variable(tracer.target_name("previous"), node.dtype) if keep else None
    operands = (*texts, place, *(expression(each, node.dtype) for each in value))
    with nullcontext() if inside is None else guarded(inside.use()):
        tracer.emit(ir.Intrinsic(name, operands, result))
    return Value(result, tracer.frames[-1]) if keep else None


def update(
    operation: str, dst: Any, value: Any, order: str = "relaxed", keep: bool = False
) -> Value | None:
    what = f"T.atomic_{operation}"
    box = as_box(dst, f"the target of {what}")
    _check_space(buffer := box.buffer)
    bitwise = operation in ("and", "or", "xor")
    if buffer.dtype not in _ARITHMETIC_TYPES or (bitwise and is_float(buffer.dtype)):
        legal = [name for name in _ARITHMETIC_TYPES if not (bitwise and is_float(name))]
        refuse(f"{what} cannot update {buffer}", f"Use one of {', '.join(legal)}.")
    texts = (operation, order)
    from_tile = isinstance(value, Buffer | Box)
    if not from_tile and not box.dims:
        return _access("atomic", texts, buffer, box.starts, value, keep=keep)
    if keep:
        refuse(f"{what} of a tile cannot return the old values", "Update each element in a loop.")
    if not from_tile and not (isinstance(value, Element) and value.buffer.shape != (1,)):
        with each_element(what, box.sizes, box) as offsets:
            _access("atomic", texts, buffer, box.indices(offsets), value, keep=False)
        return None
    source, target = paired(value, dst, what)
    if texts == ("add", "relaxed") and is_plain(source, target):
        regions = source.as_region(what), target.as_region(what)
        cooperative(what).emit(ir.Copy(*regions, add=True))
        return None
    with each_pair(what, source, target, pad=False) as (element, indices):
        _access("atomic", texts, buffer, indices, element, keep=False)
    return None


def _atomic(operation: str) -> Callable[..., Any]:
    def function(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: Any = None,
    ) -> Any:
        """Update an element atomically, or each element of a tile if either side is one."""
        (number,) = annotated(annotations, f"T.atomic_{operation}", memory_order=None)
        order = memory_order or _NUMBERED_ORDERS.get(number, number)
        return update(operation, dst, value, _order(order), return_prev)

    function.__name__ = function.__qualname__ = f"atomic_{operation}"
    return function


atomic_add, atomic_max, atomic_min = map(_atomic, ("add", "max", "min"))
atomic_and, atomic_or, atomic_xor = map(_atomic, ("and", "or", "xor"))


def _add_run(count: int, dst: Any, value: Any, return_prev: bool) -> None:
    what = f"T.atomic_addx{count}"
    if return_prev:
        refuse(f"{what} cannot return the old values", "Use T.atomic_add for each element.")
    target, source = as_box(dst, f"the target of {what}"), as_box(value, f"the source of {what}")
    # The first update may change what the indices are read from.
    corners = evaluated(target.starts), evaluated(source.starts)
    with counted("step", count, kind="vectorized") as step:
        to, of = ([*corner[:-1], corner[-1] + step] for corner in corners)
        update("add", Element(target.buffer, to), source.buffer.load(of))


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> None:
    """Add the two neighbouring elements that start at `value` to those that start at `dst`."""
    _add_run(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> None:
    """Add the four neighbouring elements that start at `value` to those that start at `dst`."""
    _add_run(4, dst, value, return_prev)


def _element(operand: Any, what: str) -> Box:
    box = as_box(operand, f"the place of {what}")
    if box.dims:
        refuse(f"{what} accesses one element, not {box}", "Index the buffer.")
    return box


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Any:
    box, order = _element(src, "T.atomic_load"), _order(memory_order, "release", "acq_rel")
    return _access("atomic_load", [order], box.buffer, box.starts, keep=True)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    box, order = _element(dst, "T.atomic_store"), _order(memory_order, "acquire", "acq_rel")
    _access("atomic_store", [order], box.buffer, box.starts, src, keep=False)
