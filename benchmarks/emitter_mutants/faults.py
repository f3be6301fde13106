"""Faults, and the emitter that is a built-in one but for one of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

from tvm import tirx

from tilegen.emitters import (
    Address,
    Builder,
    Declined,
    GemmRequest,
    MmaPlan,
    Operands,
    Out,
    SharedOperand,
    Target,
    as_expr,
    cast,
    const,
    constant,
    emitters,
)
from tilegen.emitters.scalars import reinterpret
from tilegen.ir.expr import dtype_of
from tilegen.layout import Layout

#: The fields of a shared-memory descriptor: start, the two strides, base offset and swizzle.
_DESCRIPTOR_BITS = (0, 1, 3, 6, 16, 19, 22, 32, 35, 37, 49, 61, 62, 63)
#: The ends of the elements, and of their fields, in a register.
_REGISTER_BITS = (0, 3, 7, 10, 13, 14, 15, 16, 22, 24, 30, 31)
_OTHER_TYPES = {"s8": "u8", "u8": "s8", "s4": "u4", "u4": "s4", "e4m3": "e5m2", "bf16": "f16"}
_PLACES = ("first", "last", "every")


class Subject(NamedTuple):
    """One instruction of a built-in emitter."""

    emitter: str
    target: str
    dtypes: tuple[str, str, str]
    #: The type of the block scales, and the elements that share one.
    scaling: tuple[str, int] | None = None


@dataclass(frozen=True)
class Fault:
    name: str
    #: What it changes: the "plan", the "operands", a "fetch", or an "instruction".
    stage: str
    change: Callable[..., Any] = field(repr=False, compare=False)
    #: Which of a product's instructions.
    place: str = "every"

    def __str__(self) -> str:
        return self.name + f", in {self.place} instruction" * (self.stage == "instruction")


class Mutant:
    """Without a fault it is the built-in emitter, and notes the faults that it could have."""

    name = "mutant"

    def __init__(self, subject: Subject, fault: Fault | None = None) -> None:
        self.subject, self.fault, self.possible = subject, fault, dict[Fault, None]()
        self.extras = getattr(emitters()[subject.emitter], "extras", {})

    def _changed(self, stage: str, value: Any) -> Any:
        return self.fault.change(value) if self.fault and self.fault.stage == stage else value

    def plan(self, gemm: GemmRequest, target: Target) -> MmaPlan | Declined:
        scaling = self.subject.scaling
        other_scales = gemm.scale_a and gemm.scale_a.dtype not in ("uint32", scaling and scaling[0])
        if other_scales or gemm.scale_blocks[0] != (scaling[1] if scaling else 0):
            return Declined("is for other scales")
        plan = emitters()[self.subject.emitter].plan(gemm, target)
        return plan if isinstance(plan, Declined) else self._changed("plan", plan)

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        emit = partial(emitters()[self.subject.emitter].emit, plan)
        fault, count = self.fault, 0
        if not fault:
            self.possible |= dict.fromkeys(_faults_of_product(plan, operands))
        elif fault.place == "last":
            with out.when(as_expr(False)):
                emit(operands, rehearsal := _Tap(out, lambda *_: []))
            count = rehearsal.count
        elif fault.stage == "fetch":
            operands = _misfetching(operands, fault.change)

        def issue(tap: _Tap, instruction: list[Any]) -> list[list[Any]]:
            if not fault:
                self.possible |= dict.fromkeys(_faults_of_instruction(instruction))
            if not fault or fault.stage != "instruction":
                return [instruction]
            if fault.place == "every":
                return fault.change(out, instruction)
            if tap.count != (count if fault.place == "last" else 1):
                return [instruction]
            ends = (tirx.EQ(i, const(n - 1 if fault.place == "last" else 0)) for i, n in tap.loops)
            with out.when(reduce(tirx.And, ends, as_expr(True))):
                for each in fault.change(out, instruction):
                    out.ptx(*each)
            with out.otherwise():
                out.ptx(*instruction)
            return []

        emit(self._changed("operands", operands), _Tap(out, issue))


class _Tap:
    """A `Builder` that hands each instruction to a function, and issues those that come back."""

    def __init__(self, out: Builder, issue: Callable[[_Tap, list[Any]], list[list[Any]]]) -> None:
        self._out, self._issue, self.count = out, issue, 0
        self.loops: list[tuple[Any, int]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._out, name)

    @contextmanager
    def loop(self, extent: int, **options: Any) -> Iterator[Any]:
        with self._out.loop(extent, **options) as counter:
            self.loops.append((counter, extent))
            yield counter
            self.loops.pop()

    def ptx(self, *instruction: Any) -> None:
        # A loop of no trips issues nothing.
        if all(extent for _, extent in self.loops):
            self.count += 1
            for each in self._issue(self, list(instruction)):
                self._out.ptx(*each)


def _misfetching(operands: Operands, change: Callable[..., Any]) -> Operands:
    class Misfetching(SharedOperand):
        def fetch(self, layout: Layout, column: Any = 0) -> Any:
            fetched = super().fetch(*change(layout, column))
            return replace(fetched, layout=layout)

    a = operands.a
    return replace(operands, a=Misfetching(**vars(a))) if isinstance(a, SharedOperand) else operands


def _exchanged(layout: Layout, dim: int) -> Layout:
    """The two lowest bits of an index change places."""
    bits = []
    for extent, stride, axis in reversed(layout.dims[dim]):
        while extent % 2 == 0 and len(bits) < 2:
            bits.append((2, stride, axis))
            extent, stride = extent // 2, stride * 2
        bits += [(extent, stride, axis)] * (extent > 1)
    dims = list(layout.dims)
    dims[dim] = tuple(reversed(bits[:2][::-1] + bits[2:]))
    return Layout(dims, layout.replicas, shape=layout.shape)


def _faults_of_product(plan: MmaPlan, operands: Operands) -> Iterator[Fault]:
    def ignoring(name: str, **changes: Any) -> Fault:
        return Fault(name, "operands", lambda operands: replace(operands, **changes))

    def misplacing(plan: MmaPlan) -> MmaPlan:
        return replace(plan, c=replace(plan.c, layout=_exchanged(plan.c.layout, 0)))

    yield Fault("two bits of C's row are exchanged in its layout", "plan", misplacing)
    if plan.clears:
        yield ignoring("the clear is ignored", clear=as_expr(False))
        only_known = lambda x: replace(x, clear=as_expr(constant(x.clear) == 1))  # noqa: E731
        yield Fault("a run-time clear is ignored", "operands", only_known)
    else:
        yield Fault("it claims to clear", "plan", partial(replace, clears=True))
    if plan.negates:
        yield ignoring("the negation of A is ignored", negate_a=False)
        yield ignoring("the negation of B is ignored", negate_b=False)
    else:
        yield Fault("it claims to negate", "plan", partial(replace, negates=True))
    if isinstance(operands.a, SharedOperand) and not plan.a.swizzles:
        for dim, name in enumerate(("row", "column")):
            yield Fault(
                f"two bits of A's {name} are exchanged in a fetch",
                "fetch",
                lambda layout, column, dim=dim: (_exchanged(layout, dim), column),
            )
        for k in (32, 64):
            yield Fault(f"A is fetched at K % {k}", "fetch", lambda x, at, k=k: (x, at % k))


def _kind_of(operand: Any) -> str:
    if isinstance(operand, Out):
        return "accumulator"
    if isinstance(operand, Address):
        return "address"
    if isinstance(operand, list):
        return "selector" if isinstance(operand[0], int) else "vector"
    if isinstance(operand, int):
        return "literal"
    return {"bool": "predicate", "uint64": "descriptor"}.get(dtype_of(operand), "word")


def _in_bits(value: Any, change: Callable[[Any, str], Any]) -> Any:
    dtype = dtype_of(value)
    word = "uint64" if dtype.endswith("64") else "uint32"
    if "float" not in dtype:
        return cast(change(cast(value, word), word), dtype)
    return reinterpret(change(reinterpret(value, word), word), dtype)


def _flipped(bit: int, _: Builder, value: Any) -> Any:
    return _in_bits(value, lambda x, word: x ^ const(1, word) << const(bit, word))


def _dropped(bit: int, lane: int | None, out: Builder, vector: list[Any]) -> list[Any]:
    """The last register loses a bit, in one lane or in all."""

    def drop(x: Any, word: str) -> Any:
        lost = x & const(1, word) << const(bit, word)
        return x ^ lost if lane is None else tirx.Select(tirx.EQ(out.lane, lane), x ^ lost, x)

    return [*vector[:-1], _in_bits(vector[-1], drop)]


def _swapped(first: int, _: Builder, operand: Any) -> Any:
    if isinstance(operand, Out):
        return type(operand)(_swapped(first, _, operand.places))
    registers, at = list(operand), min(first, max(len(operand) - 2, 0))
    registers[at : at + 2] = registers[at : at + 2][::-1]
    return registers


def _changes(kind: str) -> Iterator[tuple[str, Callable[[Builder, Any], Any]]]:
    if kind in ("accumulator", "vector"):
        yield "has its first two registers swapped", partial(_swapped, 0)
        yield "has its last two registers swapped", partial(_swapped, 1000)
    if kind == "vector":
        for bit in _REGISTER_BITS:
            lane = 19 if bit % 2 else None
            yield f"loses bit {bit}" + " in one lane" * bool(lane), partial(_dropped, bit, lane)
    if kind in ("descriptor", "word"):
        for bit in _DESCRIPTOR_BITS if kind == "descriptor" else range(32):
            yield f"has bit {bit} flipped", partial(_flipped, bit)
    if kind == "address":
        for step in (1, 4):
            yield f"is {step} too high", lambda _, x, step=step: Address(x.base + step)
    if kind == "selector":
        yield "picks other bytes", lambda _, x: [x[0] ^ 2, x[1]]
        yield "picks the first bytes", lambda _, x: [0, x[1]]
        yield "picks other lanes", lambda _, x: [x[0], x[1] ^ 1]
    if kind == "literal":
        yield "is negated", lambda _, x: -x
        yield "has its lowest bit flipped", lambda _, x: x ^ 1
    if kind == "predicate":
        yield "is always true", lambda *_: as_expr(True)
        yield "is always false", lambda *_: as_expr(False)


def _at(position: int, kind: str, change: Any, out: Builder, old: list[Any]) -> list[list[Any]]:
    """Operands differ from one plan to another, and only one of this kind is changed."""
    if position >= len(old) or _kind_of(old[position]) != kind:
        return [old]
    return [[*old[:position], change(out, old[position]), *old[position + 1 :]]]


def _retyped(old: str, new: str, _: Builder, instruction: list[Any]) -> list[list[Any]]:
    return [[instruction[0].replace(f".{old}", f".{new}"), *instruction[1:]]]


def _faults_of_instruction(instruction: list[Any]) -> Iterator[Fault]:
    opcode, *operands = instruction
    for old in _OTHER_TYPES.keys() & set(opcode.split()[0].split(".")):
        new = _OTHER_TYPES[old]
        yield Fault(f"{old} is taken for {new}", "instruction", partial(_retyped, old, new))
    for place in _PLACES[:2]:
        yield Fault("it is skipped", "instruction", lambda *_: [], place)
        yield Fault("it is issued twice", "instruction", lambda _, x: [x, x], place)
    for position, operand in enumerate(operands, 1):
        kind = _kind_of(operand)
        for turn, (words, change) in enumerate(_changes(kind), position):
            name, place = f"operand {position}, the {kind}, {words}", _PLACES[turn % 3]
            yield Fault(name, "instruction", partial(_at, position, kind, change), place)
