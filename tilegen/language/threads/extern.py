"""Addresses, and calls of the author's own CUDA functions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import Box, Buffer, Element, as_box
from tilegen.language.tracing.dtypes import name_of
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.scalars import index_to_coordinates
from tilegen.language.tracing.tracer import Frame, on_device, refuse, tracing
from tilegen.language.tracing.values import Value, apply, convert, expression


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of a box's first element."""

    box: Box


def pointed_at(operand: Any, what: str) -> Box:
    """`as_box`, for an operand that may also be a `Pointer`."""
    return operand.box if isinstance(operand, Pointer) else as_box(operand, what)


def access_ptr(
    base: Any,
    access_type: str = "r",
    *extents: Any,
    offset: Any = 0,
    extent: Any = None,
    ignore_last_ndim: int = 0,
) -> Pointer:
    """The address of an element, or of the first one of a buffer or slice."""
    box = as_box(base, "the argument of T.access_ptr")
    if ignored := min(static(ignore_last_ndim, "ignore_last_ndim"), len(box.starts)):
        starts = (*box.starts[:-ignored], *(0,) * ignored)
        box = Box(box.buffer, starts, (1,) * len(starts), ())
    offset = integer(offset, "`offset`")
    if isinstance(offset, Value) or offset:
        terms = zip(box.starts, box.buffer.strides, strict=True)
        flat = sum(start * stride for start, stride in terms) + offset
        if box.buffer.node.strides is not None:
            refuse(f"`offset` needs a dense buffer, but {box.buffer.name} has strides")
        starts = tuple(index_to_coordinates(flat, box.buffer.shape))
        box = Box(box.buffer, starts, (1,) * len(starts), ())
    return Pointer(box)


def address_of(element: Any) -> Pointer:
    return access_ptr(element)


def call_extern(*arguments: Any, dtype: object = None) -> Any:
    """`(dtype, name, *args)`: call a CUDA function from `T.import_source` or a kernel's prelude.

    The call is made where it stands. A result that nobody uses is not asked for.
    """
    tracer = on_device("T.call_extern")
    if dtype is None and arguments:
        dtype, arguments = arguments[0], arguments[1:]
    if not arguments or not isinstance(arguments[0], str):
        refuse("T.call_extern takes the result's dtype, the function's name and its arguments")
    operands: list[Any] = [arguments[0]]
    for argument in arguments[1:]:
        if isinstance(argument, Buffer | Box | Pointer):
            operands.append(pointed_at(argument, "an address").row(1).region("an address"))
        else:
            operands.append(expression(argument))
    tracer.emit(ir.Intrinsic("extern", tuple(operands)))
    return None if dtype in ("handle", "void", "") else _Result(tracer.frames[-1], name_of(dtype))


class _Result(Value):
    """The result of an extern call, which the call asks for only if the value is used.

    TileLang's programs give a dtype to void functions too.
    """

    def __init__(self, frame: Frame, dtype: str) -> None:
        super().__init__(ex.variable("returned", dtype), frame)
        self.position = len(frame.body) - 1

    def use(self) -> ex.Expr:
        var = super().use()
        assert self.frame is not None
        call: Any = self.frame.body[self.position]
        self.frame.body[self.position] = replace(call, result=var)
        return var


def import_source(source: str | None = None) -> None:
    """Put CUDA text before the kernel."""
    tracer = tracing("T.import_source")
    if source is not None and not isinstance(source, str):
        refuse(f"T.import_source takes CUDA text, not {source!r}")
    if source:
        (tracer.kernel.prelude if tracer.kernel else tracer.sources).append(source)


def evaluate(value: Any) -> None:
    """Nothing: operations with effects are emitted where they are called."""


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Add to the int32 `C` the dot product of the four int8 that start at `A` and at `B`."""
    boxes = [as_box(operand, "an operand of T.dp4a") for operand in (A, B, C)]
    if [box.dtype for box in boxes] != ["int8", "int8", "int32"]:
        refuse(f"T.dp4a takes int8, int8 and int32, not {', '.join(b.dtype for b in boxes)}")
    words = []
    for box in boxes[:2]:
        *row, first = box.starts
        lanes = [convert(box.buffer.load([*row, first + i]), "uint8") for i in range(4)]
        words.append(reduce(or_, (convert(lane, "int32") << 8 * i for i, lane in enumerate(lanes))))
    total = Element(boxes[2].buffer, boxes[2].starts)
    total.buffer.store(total.indices, apply("dp4a", "int32", *words, total))
