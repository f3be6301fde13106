"""How the tracer holds registers and masks, and runs the simulator's arithmetic on them.

A value has the axes (cluster, warp of the cluster, lane), and an axis along which it does not vary
has length one. So a loop's counter is one number however many blocks are traced at once. A mask has
the axes (cluster, warp), and a bit for each lane. While the tracer looks ahead in a loop, a value
may have one more axis in front; see `lookahead`.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import FULL, Array, storage
from tilegen.sim.timing.flow import Flow

Values: TypeAlias = dict[int, Array]
"""By slot."""
Compute: TypeAlias = Callable[[Values, Array], None]
"""Runs an instruction on some registers, for the lanes of a mask. It may write all lanes."""

#: The simulator's code for these works on arrays of any shape, if their types are scalars.
_BROADCASTS = {"add", "sub", "mul", "mad", "and", "or", "xor", "not", "shl", "shr", "min", "max"}
_BROADCASTS |= {"setp", "selp", "mov", "div", "rem", "neg", "abs", "cvta", "mapa"}
#: These work on whole warps. The results of the others, such as a clock's, count as zero.
_WARP_WIDE = {"shfl", "vote", "match", "redux", "elect", "activemask", "addc", "subc", "madc"}
_NOT_SCALAR = ("f16", "f32", "f64", "x2", "b128", ".hi.s64", ".hi.u64", ".cc")
_ALL = np.uint32(FULL)


def zero(bits: int) -> Array:
    return np.zeros((1, 1, 1), storage(bits))


def pack(flags: Array) -> Any:
    if flags.shape[-1] == 1:
        return flags[..., 0] * _ALL
    return np.ascontiguousarray(np.packbits(flags, -1, "little")).view(np.uint32)[..., 0]


def unpack(mask: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(mask)[..., None].view(np.uint8), 2, bitorder="little")
    return bits.view(bool)


def squeeze(value: Array) -> Array:
    """The same value, with a length of one along each axis where it does not vary."""
    for axis in range(value.ndim):
        if value.shape[axis] > 1 and (value == (first := value.take([0], axis))).all():
            value = first
    return value


def selector(mine: Array, theirs: Array) -> Any:
    """The smallest value that is true for the lanes of one mask and false for those of another."""
    mine, theirs = np.broadcast_arrays(mine, theirs)
    for axes in ((0,), (1,), ()):
        a, b = (np.bitwise_or.reduce(mask, axes, keepdims=True) for mask in (mine, theirs))
        if not (np.logical_and(a, b)).any():
            return (a != 0)[..., None]
        if not (a & b).any():
            return unpack(a)
    raise AssertionError("a lane is in two places at once")


class _Warps:
    """Stands in for the simulator's warp, as a batch of whole and converged ones."""

    mask = live = FULL
    steps = 0

    def __init__(self, batch: int, registers: dict[int, Array]) -> None:
        self.batch, self.registers = batch, registers

    def converge(self) -> None:
        pass

    def groups(self, slot: int) -> list[tuple[int, int]]:
        return [(FULL, FULL)]

    def filled(self, value: int, dtype: Any) -> Array:
        return np.full(32 * self.batch, value, dtype)

    def write(self, slot: int, values: Array) -> None:
        self.registers[slot] = values


def arithmetic(flow: Flow, site: Instruction) -> Compute:
    """Runs an instruction that does not touch memory."""
    opcode, run = flow.opcodes[site.index], site.run
    name, bits = opcode.partition(".")[0], flow.program.bits
    scalar = not any(part in opcode for part in _NOT_SCALAR) and "{" not in site.text
    if site.pure and scalar and name in _BROADCASTS:
        return _remembering(site, lambda values, mask: run(None, values))  # type: ignore[arg-type]

    def constant(values: Values, mask: Array) -> None:
        for slot in site.writes:
            passed = opcode.startswith("mbarrier") and bits[slot] == 1
            values[slot] = ~zero(1) if passed else zero(bits[slot])

    def by_warps(values: Values, mask: Array) -> None:
        shape = np.broadcast_shapes((1, 1, 32), *(values[slot].shape for slot in site.reads))
        flat: Any = defaultdict(lambda: np.zeros(np.prod(shape), bool))
        flat.update((slot, np.broadcast_to(values[slot], shape).ravel()) for slot in site.reads)
        run(_Warps(math.prod(shape[:-1]), flat), flat)  # type: ignore[arg-type]
        for slot in site.writes:
            values[slot] = squeeze(flat[slot].reshape(shape))

    compute = by_warps if site.pure or name in _WARP_WIDE or ".cc" in opcode else constant
    return _remembering(site, compute)


def _remembering(site: Instruction, compute: Compute) -> Compute:
    """Values are never changed, so the same inputs as last time give the same results."""
    inputs: list[Array] | None = None
    results: Values = {}

    def run(values: Values, mask: Array) -> None:
        nonlocal inputs, results
        now = [values[slot] for slot in site.reads]
        if inputs is not None and all(map(operator.is_, now, inputs)):
            values.update(results)
        else:
            compute(values, mask)
            inputs, results = now, {slot: values[slot] for slot in site.writes}

    return run
