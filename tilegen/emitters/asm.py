"""Inline PTX: the kinds of operand, and the CUDA function that wraps one instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilegen.hardware.dtypes import DTYPES
from tilegen.ir.expr import Expr, dtype_of


@dataclass(frozen=True)
class Out:
    """Registers that the instruction writes: one element of an array, or a list of them."""

    places: Expr | list[Expr]


@dataclass(frozen=True)
class InOut(Out):
    """Registers that the instruction reads and writes."""


@dataclass(frozen=True)
class Address:
    """`[base]`, or `[base, {coordinates}]`."""

    base: Expr
    coordinates: Sequence[Expr] = ()


def storage_dtype(dtype: str) -> str:
    """Floats narrower than 32 bits travel as their bits, so that CUDA needs no header for them."""
    info = DTYPES[dtype]
    return f"uint{8 * info.bytes}" if info.kind == "float" and info.bits < 32 else dtype


def c_type(dtype: str) -> str:
    dtype = storage_dtype(dtype)
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(dtype, f"{dtype}_t")


def _constraint(dtype: str) -> str:
    dtype = storage_dtype(dtype)
    by_size = {1: "h", 2: "h", 4: "r", 8: "l"}[DTYPES[dtype].bytes]
    return {"float32": "f", "float64": "d"}.get(dtype, by_size)


class Wrapper:
    """The text of a function around one `asm` statement, and the arguments to call it with."""

    def __init__(
        self, opcode: str, operands: Sequence[Any], guard: Expr | None, result: str | None
    ) -> None:
        self.arguments: list[Expr] = []
        self._result = result
        self._parameters: list[str] = []
        self._outputs: list[str] = []
        self._inputs: list[str] = []
        self._setup: list[str] = []
        self._guarded = guard is not None
        texts = []
        if result:
            self._outputs.append(f'"{"+" if self._guarded else "="}{_constraint(result)}"(result)')
            texts.append("%0")
        # Outputs are numbered before inputs, wherever they stand.
        self._next_input = len(self._outputs) + sum(
            len(op.places) if isinstance(op.places, list) else 1
            for op in operands
            if isinstance(op, Out)
        )
        texts += [self._operand(operand) for operand in operands]
        # An opcode with `{0}`, `{1}`... is a whole template.
        text = opcode.format(*texts) if "{0}" in opcode else f"{opcode} {', '.join(texts)}"
        prefix = "" if guard is None else f"@{self._operand(guard)} "
        ending = "" if text.startswith("{") else ";"
        self._code = f"{prefix}{text.strip()}{ending}" if opcode else ""
        if self._setup:
            self._code = f"{{ {' '.join(self._setup)} {self._code} }}"

    def _parameter(self, value: Expr, suffix: str) -> str:
        name = f"a{len(self.arguments)}"
        self.arguments.append(value)
        self._parameters.append(f"{c_type(dtype_of(value))}{suffix} {name}")
        return name

    def _output(self, place: Expr, mode: str) -> str:
        name = self._parameter(place, "&")
        self._outputs.append(f'"{mode}{_constraint(dtype_of(place))}"({name})')
        return f"%{len(self._outputs) - 1}"

    def _operand(self, operand: Any) -> str:
        if isinstance(operand, int | str):
            return str(int(operand) if isinstance(operand, bool) else operand)
        if isinstance(operand, list | tuple):
            return f"{{{', '.join(map(self._operand, operand))}}}"
        if isinstance(operand, Address):
            parts = [operand.base, *([list(operand.coordinates)] if operand.coordinates else [])]
            return f"[{', '.join(map(self._operand, parts))}]"
        if isinstance(operand, Out):
            mode = "+" if isinstance(operand, InOut) or self._guarded else "="
            if isinstance(operand.places, list):
                return f"{{{', '.join(self._output(place, mode) for place in operand.places)}}}"
            return self._output(operand.places, mode)
        name, dtype, number = self._parameter(operand, ""), dtype_of(operand), self._next_input
        self._next_input += 1
        if dtype == "bool":
            self._inputs.append(f'"r"((int){name})')
            self._setup.append(f".reg .pred p{number}; setp.ne.b32 p{number}, %{number}, 0;")
            return f"p{number}"
        widened = f"(uint16_t){name}" if DTYPES[dtype].bytes == 1 else name
        self._inputs.append(f'"{_constraint(dtype)}"({widened})')
        return f"%{number}"

    def source(self, *, pure: bool) -> str:
        """The function's text, with NAME for its name."""
        constraints = f"{', '.join(self._outputs)} : {', '.join(self._inputs)}"
        asm = (
            f'asm("{self._code}" : {constraints});'
            if pure
            else f'asm volatile("{self._code}" : {constraints} : "memory");'
        )
        if self._result:
            held = "uint16_t" if DTYPES[self._result].bytes == 1 else c_type(self._result)
            asm = f"{held} result = 0; {asm} return result;"
        returns = c_type(self._result) if self._result else "void"
        parameters = ", ".join(self._parameters)
        return f"__device__ __forceinline__ {returns} NAME({parameters}) {{\n  {asm}\n}}"
