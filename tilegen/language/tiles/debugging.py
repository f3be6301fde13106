"""Printing, asserting and assuming on the device."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from tilegen.ir import nodes as ir
from tilegen.ir.expr import constant
from tilegen.language.constructs.buffers import Box, Buffer, as_box
from tilegen.language.constructs.kernel import flat_thread, get_block_bindings
from tilegen.language.tiles.copies import each_element
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.formatting import unquoted
from tilegen.language.tracing.tracer import guarded, here, on_device, refuse, tracing
from tilegen.language.tracing.values import Value, expression, scalar, type_of


def _state(name: str, what: str, *arguments: Any) -> None:
    """Facts stated outside a launch are about sizes, and hold in every later launch."""
    tracer, statement = tracing(what), ir.Intrinsic(name, arguments, span=here())
    if tracer.frames:
        tracer.emit(statement)
    else:
        tracer.pending.append(statement)


def _visible(text: str) -> str:
    """NUL would end a C string, and half of a surrogate pair has no UTF-8."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the kernel if `condition` is false."""
    test = expression(condition, "bool")
    if constant(test) != 1:
        _state("assert", "T.device_assert", _visible(str(msg)), test)


def assume(cond: Any = None) -> None:
    """Tell the compiler a fact. If it is false, the kernel's behaviour is undefined."""
    test = expression(True if cond is None else cond, "bool")
    if constant(test) == 0:
        refuse("T.assume is given a condition that is false")
    if constant(test) is None:
        _state("assume", "T.assume", test)


def _printed(value: Any) -> tuple[str, Any]:
    """A printf conversion, and the value in the type that it takes."""
    dtype = type_of(scalar(value))
    if is_float(dtype):
        return "%g", expression(value, "float64")
    wide = {"int64": "%lld", "uint64": "%llu", "uint32": "%u"}
    return (wide[dtype], expression(value)) if dtype in wide else ("%d", expression(value, "int32"))


def _message(msg: Any) -> list[Any]:
    if isinstance(msg, Value):
        return [msg, " "]
    return unquoted(f"{msg} ") if msg else []


def device_print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Print a scalar from every thread that gets here, or each element of a tile once."""
    tracer = on_device("T.print")
    if isinstance(obj, str):
        obj, msg = (None, obj) if isinstance(msg, str) and not msg else (msg, obj)
    with ExitStack() as stack:
        parts: list[Any] = [*_message(msg), "block ("]
        x, y, z = get_block_bindings()
        parts += [x, ", ", y, ", ", z, ")"]
        box = as_box(obj, "T.print") if isinstance(obj, Buffer | Box) else None
        if box is None or box.buffer.scope() == "local":
            parts += [" thread ", flat_thread()]
        if box is not None:
            box.buffer.check_addressable()
            if not box.dims and box.buffer.scope() != "local":
                stack.enter_context(guarded((flat_thread() == 0).use()))
            loop = each_element("T.print", box.sizes, box)
            indices = box.indices(stack.enter_context(loop))
            listed = [part for index in indices for part in (", ", index)][1:]
            parts += [f": {box.buffer.name}[", *listed, "] = ", box.buffer.load(indices)]
        elif obj is not None:
            parts += [": ", *(unquoted(obj) if isinstance(obj, str) else [obj])]
        pieces = [
            (_visible(p).replace("%", "%%"), None) if isinstance(p, str) else _printed(p)
            for p in parts
        ]
        text = "".join(text for text, _ in pieces) + "\n"
        tracer.emit(ir.Intrinsic("print", (text, *(v for _, v in pieces if v is not None))))
