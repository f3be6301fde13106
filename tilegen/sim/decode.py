"""Turns one parsed statement into a closure, by the decoder registered for its opcode."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tilegen.sim.lanes import Array, Registers, storage
from tilegen.sim.parser import TYPE_BITS, Address, Operand, Position, Statement, integer

if TYPE_CHECKING:
    from tilegen.sim.linker import Names
    from tilegen.sim.machine import Warp
    from tilegen.sim.straight_line import Straight

Run: TypeAlias = Callable[["Warp", Registers], Any]
"""Executes an instruction for the lanes in `warp.mask`. It may write all lanes of its results."""

INTEGERS = frozenset(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))
_UNSIGNED = frozenset(["pred", *(kind for kind in INTEGERS if kind[0] != "s")])
BLOCK, CLUSTER, GRID = range(3)
"""How far a scope reaches, and how far apart two threads are."""
SCOPES = {"cta": BLOCK, "cluster": CLUSTER, "gpu": GRID, "sys": GRID, "gl": GRID}
ORDERS = ("weak", "relaxed", "acquire", "release", "acq_rel", "volatile", "sc")
_SPACES = {
    **{name: name for name in ("global", "local", "param", "shared")},
    "const": "global",
    "shared::cta": "shared",
    "shared::cluster": "cluster",
    "param::entry": "param",
    "param::func": "param",
}
VIEWS: dict[str, np.dtype[Any]] = {
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    "f32": np.dtype("f4"),
    "f32x2": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "s16x2": np.dtype("i2"),
    "u16x2": np.dtype("u2"),
}
"""How arithmetic sees a register, for the types that are not plain unsigned integers."""


def dtype_of(kind: str) -> np.dtype[Any]:
    """The NumPy type in which to compute on a register of PTX type `kind`."""
    return VIEWS.get(kind, storage(TYPE_BITS[kind]))


class UnsupportedError(Exception):
    """An instruction, or a form of one, that the simulator does not have."""


class Wide(NamedTuple):
    """How to run several independent instructions of one kind as a single NumPy call.

    Pure instructions with the same `key` are run together. `function` takes one array for each of
    `operands`, which holds that register of every instruction, end to end. It gives a row of the
    same length for each result. `note` is called once for each instruction.
    """

    key: Hashable
    function: Callable[..., Array]
    operands: Sequence[int]
    note: Callable[[Warp], None] | None = None


class Semantics(NamedTuple):
    """An operation's memory order and scope (PTX ISA 8.4 and 8.5)."""

    order: str = "weak"
    scope: int = GRID

    @property
    def strong(self) -> bool:
        return self.order != "weak"

    @property
    def releases(self) -> bool:
        return self.order in ("release", "acq_rel", "sc")

    @property
    def acquires(self) -> bool:
        return self.order in ("acquire", "acq_rel", "sc")


class Instruction:
    """A decoded statement, or *site*: its closure `run`, and what the scheduler must know of it."""

    __slots__ = (
        *("fixed", "flip", "guard", "index", "line", "members", "plain", "position", "pure"),
        *("reads", "run", "semantics", "straight", "target", "text", "wide", "writes"),
    )
    run: Run

    def __init__(self, index: int, text: str, line: int, position: Position | None) -> None:
        self.index, self.text, self.line, self.position = index, text, line, position
        self.guard: int | None = None
        self.flip = 0
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.pure = False
        """Whether it does nothing but compute `writes` from `reads`."""
        self.fixed = False
        """Whether it may touch registers beyond `reads` and `writes`, so nothing moves past it."""
        self.semantics = Semantics()
        self.wide: Wide | None = None
        self.target: int | None = None
        """Where a branch goes."""
        self.plain = True
        """False for a branch, and if `run` may return a `Wait` or new pcs to the scheduler."""
        self.members: Callable[[Warp], int] | None = None
        """The lanes that must arrive before it runs."""
        self.straight: Straight | None = None
        """The run of plain, unguarded instructions that starts here; found on first use."""

    def __str__(self) -> str:
        text = " ".join(self.text.split())
        return text if len(text) <= 110 else f"{text[:70]} ... {text[-35:]}"


class Pointer(NamedTuple):
    """An address operand: a register, a constant to add, and the state space."""

    slot: int
    offset: int
    space: str


class Decoder:
    """Hands one statement's modifiers and operands to the function that decodes it.

    `take`, `choose`, `type` and `space` each remove a modifier. One that is left at the end makes
    the instruction unsupported, so that no modifier is ever ignored by accident.
    """

    def __init__(self, statement: Statement, site: Instruction, names: Names) -> None:
        self.name, *self.modifiers = statement.opcode.split(".")
        self.opcode, self.operands = statement.opcode, statement.operands
        self.site, self.names = site, names

    def take(self, modifier: str) -> bool:
        if modifier in self.modifiers:
            self.modifiers.remove(modifier)
            return True
        return False

    def choose(self, options: Container[str], default: str | None = None) -> str:
        """Takes the first modifier among `options`; without a default there must be one."""
        for modifier in self.modifiers:
            if modifier in options:
                self.modifiers.remove(modifier)
                return modifier
        if default is None:
            raise UnsupportedError("a type or modifier is missing or unknown")
        return default

    def ignore(self, *prefixes: str) -> None:
        self.modifiers = [m for m in self.modifiers if not m.startswith(prefixes)]

    def type(self) -> str:
        return self.choose(TYPE_BITS)

    def space(self) -> str:
        """One of global, local, param, shared (the block's own), cluster and generic."""
        return _SPACES.get(self.choose(_SPACES, ""), "generic")

    def semantics(self, order: str, scope: int = GRID) -> Semantics:
        """Takes the memory order and the scope, which default to these."""
        reach = SCOPES.get(self.choose(SCOPES, ""), scope)
        self.site.semantics = Semantics(self.choose(ORDERS, order), reach)
        return self.site.semantics

    def alone(self) -> None:
        """Declares that the instruction cannot run for a batch of clusters, or be undone."""
        self.names.program.lockstep = False

    def _operand(self, operand: int | Operand) -> Operand:
        if not isinstance(operand, int):
            return operand
        if operand >= len(self.operands):
            raise ValueError("an operand is missing")
        return self.operands[operand]

    def scalar(self, operand: int | Operand) -> str:
        value = self._operand(operand)
        if isinstance(value, str):
            return value
        (name,) = self.vector(value, 1)
        return name

    def vector(self, operand: int | Operand, count: int | None = None) -> tuple[str, ...]:
        value = self._operand(operand)
        if isinstance(value, Address):
            raise ValueError("an address stands where a value should")
        names = (value,) if isinstance(value, str) else value
        if count is not None and len(names) != count:
            raise ValueError(f"an operand has {len(names)} registers instead of {count}")
        return names

    def source(self, operand: int | Operand, kind: str = "b32", wider: bool = False) -> int:
        """The slot of a register, literal or symbol that is read as type `kind`."""
        slot = self.names.source(self.scalar(operand), kind, wider)
        self.site.reads.append(slot)
        return slot

    def result(self, operand: int | Operand, kind: str = "b32", wider: bool = False) -> int:
        slot = self.names.result(self.scalar(operand), kind, wider)
        self.site.writes.append(slot)
        return slot

    def sources(self, operand: int, count: int | None = None, kind: str = "b32") -> list[int]:
        return [self.source(name, kind) for name in self.vector(operand, count)]

    def results(self, operand: int, count: int | None = None, kind: str = "b32") -> list[int]:
        return [self.result(name, kind) for name in self.vector(operand, count)]

    def result_pair(self, operand: int, kind: str) -> tuple[int, int]:
        """The two slots of `d|p`; the predicate is optional."""
        first, _, second = self.scalar(operand).partition("|")
        return self.result(first, kind), self.result(second or "_", "pred")

    def predicate(self, operand: int) -> Callable[[Registers], Any]:
        """A reader of `p` or `!p`."""
        name = self.scalar(operand)
        slot = self.source(name.lstrip("!"), "pred")
        return (lambda r: ~r[slot]) if name.startswith("!") else (lambda r: r[slot])

    def literal(self, operand: int) -> int:
        return integer(self.scalar(operand))

    def bits(self, slot: int) -> int:
        return self.names.program.bits[slot]

    def address(self, operand: int) -> Address:
        address = self._operand(operand)
        if not isinstance(address, Address):
            raise ValueError("an address in square brackets is missing")
        return address

    def pointer(self, operand: int, space: str) -> Pointer:
        pointer = self.names.pointer(self.address(operand), space)
        self.site.reads.append(pointer.slot)
        return pointer

    def widen(self, function: Callable[..., Array], slots: Sequence[int]) -> None:
        """Declares a pure instruction whose function takes registers of any length."""
        key = self.opcode, *map(self.bits, (*slots, *self.site.writes))
        self.site.pure, self.site.wide = True, Wide(key, function, slots)

    def aligned(self) -> None:
        """Takes `.sync.aligned`: all of the warp's lanes run the instruction together."""
        self.take("sync")
        self.take("aligned")
        self.site.members = _whole_warp

    def lanewise(self, function: Callable[..., Any], result: str, *kinds: str) -> Run:
        """The instruction `d = function(a, b, ...)`, with operands viewed as their types.

        `function` must take any number of whole warps.
        """
        if len(self.operands) != 1 + len(kinds):
            raise ValueError(f"it takes {1 + len(kinds)} operands")
        slots = [self.source(n, kind) for n, kind in enumerate(kinds, 1)]
        d, self.site.pure = self.result(0, result), True
        if all(kind in _UNSIGNED for kind in (result, *kinds)):
            return _unviewed(function, d, slots)
        dtypes = [dtype_of(kind) for kind in kinds]
        unsigned = storage(TYPE_BITS[result])
        self.widen(lambda *raw: function(*map(np.ndarray.view, raw, dtypes)).view(unsigned), slots)
        return _viewed(function, d, slots, dtypes, unsigned)


def _whole_warp(warp: Warp) -> int:
    return warp.live


def _unviewed(function: Callable[..., Array], d: int, slots: Sequence[int]) -> Run:
    a, b = slots[0], slots[-1]

    def binary(warp: Warp, r: Registers) -> None:
        r[d] = function(r[a], r[b])

    def general(warp: Warp, r: Registers) -> None:
        r[d] = function(*[r[slot] for slot in slots])

    return binary if len(slots) == 2 else general


def _viewed(
    function: Callable[..., Array],
    d: int,
    slots: Sequence[int],
    dtypes: Sequence[np.dtype[Any]],
    unsigned: np.dtype[Any],
) -> Run:
    pairs = list(zip(slots, dtypes, strict=True))
    (a, a_type), (b, b_type) = pairs[0], pairs[-1]

    def binary(warp: Warp, r: Registers) -> None:
        r[d] = function(r[a].view(a_type), r[b].view(b_type)).view(unsigned)

    def general(warp: Warp, r: Registers) -> None:
        r[d] = function(*[r[slot].view(dtype) for slot, dtype in pairs]).view(unsigned)

    return binary if len(slots) == 2 else general


def nothing(warp: Warp, r: Registers) -> None:
    """The semantics of a hint."""


Decode: TypeAlias = Callable[[Decoder], Run]


class _Entry(NamedTuple):
    modifiers: tuple[str, ...]
    types: frozenset[str] | None
    decode: Decode


_REGISTRY: dict[str, list[_Entry]] = {}
_MATCHES: dict[str, _Entry] = {}


def decodes(*patterns: str, types: frozenset[str] | None = None) -> Callable[[Decode], Decode]:
    """Registers a decoder for opcodes that have a pattern's modifiers, and one of `types`.

    The pattern with the most modifiers wins, and of equals the newest.
    """

    def register(decode: Decode) -> Decode:
        for pattern in patterns:
            name, *modifiers = pattern.split(".")
            _REGISTRY.setdefault(name, []).insert(0, _Entry(tuple(modifiers), types, decode))
        _MATCHES.clear()
        return decode

    return register


def decode(statement: Statement, site: Instruction, names: Names) -> Run:
    decoder = Decoder(statement, site, names)
    entry = _MATCHES.get(statement.opcode)
    if entry is None:
        present = set(decoder.modifiers)
        candidates = [
            entry
            for entry in _REGISTRY.get(decoder.name, ())
            if present.issuperset(entry.modifiers)
            and (entry.types is None or present & entry.types)
        ]
        if not candidates:
            raise UnsupportedError("the opcode is unknown")
        entry = _MATCHES[statement.opcode] = max(candidates, key=lambda e: len(e.modifiers))
    for modifier in entry.modifiers:
        decoder.take(modifier)
    run = entry.decode(decoder)
    if decoder.modifiers:
        raise UnsupportedError(f"the modifier .{decoder.modifiers[0]} is unknown here")
    return run
