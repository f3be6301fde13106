"""Lets other packages give the simulator the semantics of more instructions, and their rates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from tilegen.errors import ArgumentError, Error
from tilegen.sim import machine, memory
from tilegen.sim.decode import Decoder, Instruction, Pointer, Run, decodes
from tilegen.sim.lanes import UNIT, Array, Registers, flags_of, storage
from tilegen.sim.linker import link
from tilegen.sim.memory import FaultError
from tilegen.sim.parser import Address

Semantics = TypeVar("Semantics", bound=Callable[["Warp"], None])
_RATES: dict[str, float] = {}


class Warp:
    """One execution of an instruction by a warp. Operands are numbered from 0, as written.

    Values are arrays with one row for each of the 32 lanes.
    """

    def __init__(
        self,
        warp: machine.Warp,
        site: Instruction,
        modifiers: tuple[str, ...],
        operands: list[list[int] | Pointer],
    ) -> None:
        self._warp, self._site, self._operands = warp, site, operands
        self.modifiers = modifiers
        """The parts of the opcode after its name, in order and without their dots."""
        self.active: Array = flags_of(warp.mask).copy()
        """Which lanes run the instruction. Writes to the others are dropped."""

    def _slots(self, operand: int) -> list[int]:
        slots = self._operands[operand]
        if isinstance(slots, Pointer):
            raise TypeError(f"operand {operand} is an address; use load or store")
        return slots

    def _pointer(self, operand: int) -> Pointer:
        pointer = self._operands[operand]
        if not isinstance(pointer, Pointer):
            raise TypeError(f"operand {operand} is not an address; use read or write")
        return pointer

    def read(self, operand: int, dtype: npt.DTypeLike | None = None) -> Array:
        """A register, literal or `{vector}` as [lane, element], low bits and first register first.

        The bits are seen as `dtype`, by default the registers' own unsigned type. A literal has
        32 bits.
        """
        values = np.array([self._warp.registers[slot] for slot in self._slots(operand)]).T.copy()
        return values if dtype is None else values.view(dtype)

    def write(self, operand: int, values: Array) -> None:
        """The reverse of `read`: each lane's row of `values` must have the operand's size."""
        slots, warp = self._slots(operand), self._warp
        dtype = storage(warp.grid.program.bits[slots[0]])
        columns = np.ascontiguousarray(values).reshape(32, -1).view(dtype).T.copy()
        if len(columns) != len(slots):
            raise ValueError(f"operand {operand} has {len(slots)} registers, not {len(columns)}")
        for slot, column in zip(slots, columns, strict=True):
            warp.write(slot, column)

    def load(self, operand: int, dtype: npt.DTypeLike, count: int = 1) -> Array:
        """`count` elements at each lane's `[address]`, checked as a vector load of that size."""
        size, warp = count * np.dtype(dtype).itemsize, self._warp
        data = memory.load(warp, self._site, self._pointer(operand), size, warp.mask)
        return data.view(dtype).reshape(32, count)

    def store(self, operand: int, values: Array) -> None:
        """Each lane's row of `values` (1, 2, 4, 8, 16 or 32 bytes) goes to its `[address]`."""
        data, warp = np.ascontiguousarray(values).ravel(), self._warp
        rows = data.view(UNIT[data.nbytes // 32])
        memory.store(warp, self._site, self._pointer(operand), rows, warp.mask)

    def count_flops(self, flops: int) -> None:
        """Adds to the report's tensor-core work for this line."""
        if self._warp.check:
            self._warp.check.count_flops(self._site, flops)


def instruction(pattern: str) -> Callable[[Semantics], Semantics]:
    """Registers `function(warp)` for the opcodes that have the name and modifiers of `pattern`.

    Modifiers match in any order, and the pattern with the most wins: "mma.b1" takes the 1-bit
    forms away from the built-in "mma". An `.aligned` instruction waits for all of its warp.
    """

    def register(function: Semantics) -> Semantics:
        decodes(pattern)(lambda decoder: _decode(decoder, function))
        link.cache_clear()
        return function

    return register


def rate(sass: str, cycles: float | None) -> None:
    """Tells the timing model for how long an MMA keeps a tensor core busy. None takes that back.

    `sass` is the first parts of its opcode in the disassembly, as in "BMMA.168256".
    """
    is_time = cycles is None or (isinstance(cycles, int | float) and 0 < cycles < np.inf)
    if not (isinstance(sass, str) and sass and is_time):
        raise ArgumentError(
            f"{sass!r} cannot take {cycles!r} cycles\nGive a SASS opcode and a positive number."
        )
    _RATES.pop(sass, None)
    _RATES.update({sass: cycles} if cycles else {})


def stated_cycles(opcode: str) -> float | None:
    """What `rate` was told of a SASS instruction. The longest match wins."""
    matches = (known for known in _RATES if f"{opcode}.".startswith(f"{known}."))
    return _RATES.get(max(matches, key=len, default=""))


def _decode(d: Decoder, function: Callable[[Warp], None]) -> Run:
    modifiers, site, space = tuple(d.opcode.split(".")[1:]), d.site, d.space()
    if aligned := "aligned" in modifiers:
        d.aligned()
    d.ignore("")
    d.alone()
    site.fixed = True

    def slot(name: str) -> int:
        found = d.names.find(name)
        return found if isinstance(found, int) else d.source(name)

    operands: list[list[int] | Pointer] = [
        d.pointer(n, space) if isinstance(operand, Address) else [*map(slot, d.vector(n))]
        for n, operand in enumerate(d.operands)
    ]

    def run(warp: machine.Warp, r: Registers) -> None:
        if aligned:
            warp.require_all_lanes()
        try:
            function(Warp(warp, site, modifiers, operands))
        except (FaultError, Error):
            raise
        except Exception as problem:
            name = f"{function.__module__}.{function.__qualname__}"
            raise FaultError(f"the plug-in {name} raised {problem!r}") from problem

    return run
