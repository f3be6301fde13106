"""Addresses, and calls of the author's own CUDA functions."""

from __future__ import annotations

import zlib
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import Box, Buffer, Element, Pointer, as_box
from tilegen.language.tracing.bits import reinterpret
from tilegen.language.tracing.indices import static
from tilegen.language.tracing.tracer import Frame, on_device, refuse, tracing
from tilegen.language.tracing.values import DType, Value, apply, convert, expression
from tilegen.language.tracing.vectors import Vector

#: What CUDA code calls the vectors of up to 64 bits.
_CUDA_VECTORS = {
    "float16x2": "half2",
    "bfloat16x2": "nv_bfloat162",
    "float32x2": "float2",
    "int32x2": "int2",
    "uint32x2": "uint2",
    "int8x4": "char4",
    "uint8x4": "uchar4",
    "float8_e4m3fnx2": "uint16_t",
    "float8_e5m2x2": "uint16_t",
}
_AS = """\
#ifndef TG_AS
#define TG_AS
template <class To, class From> __device__ __forceinline__ To tg_as(From from) {
  static_assert(sizeof(To) == sizeof(From), "the dtype of T.call_extern has another size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
#endif"""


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
    return Pointer(box.moved(offset))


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
    name, arguments = arguments[0], arguments[1:]
    returned = None if dtype in ("handle", "void", "") else DType(dtype)
    kinds = [_CUDA_VECTORS.get(x.dtype) if isinstance(x, Vector) else None for x in arguments]
    is_vector = returned is not None and returned.lanes > 1
    if name.startswith("__nv_cvt_") and "fp8" in name:  # Integers do not convert to enumerators.
        kinds[1:] = ["__nv_saturation_t", "__nv_fp8_interpretation_t"][1 - len(kinds) :]
    if is_vector or any(kinds):
        name = _adapted(name, kinds, returned if is_vector else None)
    operands: list[Any] = [name]
    for argument in arguments:
        if isinstance(argument, Vector):
            operands.append(expression(reinterpret(argument, _word(argument.dtype))))
        elif isinstance(argument, Buffer | Box | Pointer):
            operands.append(pointed_at(argument, "an address").row(1).as_region("an address"))
        else:
            operands.append(expression(argument))
    tracer.emit(ir.Intrinsic("extern", tuple(operands)))
    if returned and is_vector:
        return reinterpret(_Result(tracer.frames[-1], _word(returned)), returned)
    return returned and _Result(tracer.frames[-1], str(returned))


def _word(vector: DType) -> str:
    """The integer type in which a vector passes to or from a CUDA function."""
    if vector not in _CUDA_VECTORS:
        refuse(
            f"a {vector} cannot pass to or from a CUDA function",
            f"Use one of {', '.join(_CUDA_VECTORS)}, or pass a private array.",
        )
    return f"uint{8 * vector.bytes}"


def _adapted(name: str, kinds: list[str | None], returned: DType | None) -> str:
    """Define a macro that calls the function, with words in place of these CUDA types."""
    parameters = [f"a{position}" for position in range(len(kinds))]
    given = (
        f"tg_as<{kind}>({each})" if kind else each
        for each, kind in zip(parameters, kinds, strict=True)
    )
    call = f"{name}({', '.join(given)})"
    call = f"tg_as<{_word(returned)}_t>({call})" if returned else call
    macro = f"tg_call_{zlib.crc32(call.encode()):08x}"
    import_source(_AS)
    import_source(f"#define {macro}({', '.join(parameters)}) {call}")
    return macro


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
