"""Emits an author's inline PTX, and declares the kernel parameters that it may name."""

from __future__ import annotations

import re
from contextlib import nullcontext
from math import prod
from typing import Any

from tvm import ir, tirx

from tilegen.emitters.asm import InOut
from tilegen.emitters.builder import Builder, c_name
from tilegen.emitters.scalars import reinterpret
from tilegen.emitters.storage import VECTOR_BITS, memory_of, power_dividing
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import DTYPES
from tilegen.ir.expr import Expr, Var, cast, conjunction, const, constant, dtype_of, variable
from tilegen.ir.inline import InlinePtx
from tilegen.ir.nodes import Buffer, Region


def parameter_for(tensor: Buffer) -> Var:
    """The kernel parameter: a pointer, a texture's or a surface's handle, or a tensor map."""
    if _is_map(tensor):
        return tirx.Var(c_name(tensor.name), ir.PointerType(tirx.TensorMapType()))
    return variable(c_name(tensor.name), "int64")


def _is_map(tensor: Buffer) -> bool:
    return tensor.descriptor is not None and tensor.descriptor[0] == "TensorMap"


def _address(out: Builder, region: Region) -> Expr:
    memory = memory_of(out, region)
    if region.buffer.descriptor:
        return tirx.address_of(memory.base) if _is_map(region.buffer) else memory.base
    memory.rely_on_alignment(
        power_dividing(VECTOR_BITS // 8, prod(region.extents) * memory.bits // 8)
    )
    return memory.address(region.starts)


def _held_as(dtype: str) -> str:
    """`asm` has no operands of one byte."""
    return "uint16" if DTYPES[dtype].bytes == 1 else dtype


def _to_register(value: Expr) -> Expr:
    dtype = dtype_of(value)
    if DTYPES[dtype].bytes == 1 and DTYPES[dtype].kind == "float":
        value = reinterpret(value, "uint8")
    return cast(value, _held_as(dtype))


def _from_register(register: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return tirx.NE(register, const(0, "uint16"))
    return register if _held_as(dtype) == dtype else reinterpret(cast(register, "uint8"), dtype)


def _template(code: str, predicates: list[int]) -> str:
    """The text as `Builder.ptx` takes it. Its operand 0 is empty, and ours count from 1."""
    text = code.replace("{", "{{").replace("}", "}}").replace("%", "%%")
    text = re.sub(
        r"\$(\d+)",
        lambda n: f"tg_p{n[1]}" if int(n[1]) in predicates else f"{{{int(n[1]) + 1}}}",
        text,
    )
    if not predicates and re.fullmatch(r"\w[^;]*", text):
        return text + "{0}"
    before = (f".reg .pred tg_p{n}; setp.ne.b16 tg_p{n}, {{{n + 1}}}, 0; " for n in predicates)
    after = (f" selp.b16 {{{n + 1}}}, 1, 0, tg_p{n};" for n in predicates)
    ending = "" if text.endswith("}}") and re.search(r";[\s}]*$", text) else ";"
    return "{{ " + "".join([*before, text, ending, *after]) + " }}{0}"


def emit_inline(out: Builder, stmt: InlinePtx) -> None:
    if out.target.name not in stmt.targets:
        raise CompileError(
            f"{stmt.what} needs {stmt.targets[0]}, not {out.target}\n"
            f"Compile for one of {', '.join(stmt.targets)}.",
            stmt.span,
        )
    operands: list[Any] = []
    guards, results = [], {}
    for number, (arg, role) in enumerate(zip(stmt.args, stmt.roles, strict=True)):
        if not isinstance(arg, Region):
            operands.append(arg)
        elif arg.buffer.scope == "local":
            (register,) = out.array("operand", 1, held := _held_as(arg.buffer.dtype))
            old = _to_register(arg.buffer.load(arg.starts)) if role == "x" else const(0, held)
            out.assign(register, old)
            results[number] = arg, register
            operands.append(InOut(register))
        else:
            operands.append(_address(out, arg))
            guards += [out.storage[arg.buffer].guard(arg.starts)] if role == "a" else []
    predicates = [n for n, (place, _) in results.items() if place.buffer.dtype == "bool"]
    inside = conjunction(guards)
    with nullcontext() if constant(inside) == 1 else out.when(inside):
        out.ptx(_template(stmt.code, predicates), "", *operands)
    for place, register in results.values():
        out.store(place.buffer, place.starts, _from_register(register, place.buffer.dtype))
