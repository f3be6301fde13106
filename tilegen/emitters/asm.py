"""Inline PTX: the kinds of operand, and the CUDA function that wraps one instruction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tvm import tirx

from tilegen.hardware.dtypes import DTYPES, NIBBLE_INTEGERS
from tilegen.ir.expr import Expr, constant, dtype_of

#: This many consecutive registers are passed as one pointer. With a reference for each register
#: of a wgmma's accumulator, NVRTC's optimiser takes about a tenth longer to make the same PTX.
_LONG_RUN = 16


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
    """Floats narrower than 32 bits travel as their bits, so that CUDA needs no header for them.

    A 4-bit integer travels as a byte of the same value.
    """
    info = DTYPES[dtype]
    if info.kind == "float" and info.bits < 32:
        return f"uint{8 * info.bytes}"
    return NIBBLE_INTEGERS.get(dtype, dtype)


def c_type(dtype: str) -> str:
    dtype = storage_dtype(dtype)
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(dtype, f"{dtype}_t")


def _constraint(dtype: str) -> str:
    dtype = storage_dtype(dtype)
    by_size = {1: "h", 2: "h", 4: "r", 8: "l"}[DTYPES[dtype].bytes]
    return {"float32": "f", "float64": "d"}.get(dtype, by_size)


def _runs(places: list[Expr]) -> Iterator[list[Expr]]:
    """Split registers wherever the next is not known to follow the last in the same array."""

    def origin(position: int) -> tuple[int, int] | int:
        array, index = places[position].source, constant(places[position].indices[-1])
        return position if index is None else (array.__chandle__(), index - position)

    return ([places[i] for i in run] for _, run in groupby(range(len(places)), origin))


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

    def _parameter(self, value: Expr, declared: str) -> str:
        name = f"a{len(self.arguments)}"
        self.arguments.append(value)
        self._parameters.append(f"{declared} {name}")
        return name

    def _written(self, places: list[Expr], mode: str) -> Iterator[str]:
        for run in _runs(places):
            dtype = dtype_of(run[0])
            if len(run) >= _LONG_RUN:
                pointer = self._parameter(tirx.address_of(run[0]), f"{c_type(dtype)}*")
                names = [f"{pointer}[{index}]" for index in range(len(run))]
            else:
                names = [self._parameter(place, f"{c_type(dtype)}&") for place in run]
            for name in names:
                self._outputs.append(f'"{mode}{_constraint(dtype)}"({name})')
                yield f"%{len(self._outputs) - 1}"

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
                return f"{{{', '.join(self._written(operand.places, mode))}}}"
            return next(self._written([operand.places], mode))
        dtype, number = dtype_of(operand), self._next_input
        name = self._parameter(operand, c_type(dtype))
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
