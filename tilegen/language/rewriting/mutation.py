"""Refuses Python objects that change under a run-time branch or loop.

Such a block is traced once, so `counts.append(1)` in it happens once, whatever the device does.
That is refused if the loop's next trip, or any code after the block, could see the change. Each
object is snapshotted when a block first uses it and compared when the block ends, so it does not
matter which helper or alias changes it.
"""

from __future__ import annotations

import array
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from tilegen.errors import Span
from tilegen.language.inspection import objects
from tilegen.language.inspection.name_uses import Path
from tilegen.language.inspection.syntax import RUNTIME
from tilegen.language.inspection.watch import ABSENT, Place, Watch, module_of
from tilegen.language.tracing.tracer import Frame, Tracer, forbid, here

#: The paths of a container that is only indexed, and of a name that is only compared with None.
INDEXED: Path = ("[]",)
GIVEN: Path = ("is",)
_PLAIN = (list, tuple, dict, np.ndarray)
_RANDOM = ("Random", "RandomState", "Generator")
_REMEDY = "Keep its state in a T.alloc_var or a T.alloc_local, or loop over a list, which unrolls."


def is_inert(value: Any) -> bool:
    """Whether the object cannot change, or is one that the language itself looks after."""
    kind = type(value)
    if kind is ModuleType:
        return bool(value.__name__ == "tilegen.language")
    return kind in objects.ATOMS or kind.__module__.startswith("tilegen.")


def _progress(source: Any) -> object:
    """What shows that an iterator or a source of random numbers has advanced."""
    if isinstance(source, GeneratorType):
        frame = source.gi_frame
        return frame and (frame.f_lasti, [id(item) for item in frame.f_locals.values()])
    if type(source).__name__ in _RANDOM:
        return pickle.dumps(source)
    left = operator.length_hint(source, -1)
    return (left, repr(source)) if left >= 0 or type(source).__name__ == "count" else object()


class _Reach(Watch):
    """A snapshot of all that one use of a name can reach. Rewritten code reports its own uses."""

    most_objects = 2000

    def __init__(self, value: object, path: Path) -> None:
        super().__init__()
        self._writes: list[tuple[Place, Callable[[], Any], Any]] = []
        #: The class of each object that was reached, by the address of its `__dict__`.
        self._classes: dict[int, type] = {}
        self._push(value, [path])
        self._run()
        self.reads = [*self._places, *(place for place, *_ in self._snapshots)]
        for name in path:
            value = (objects.attributes(value) or {}).get(name, value)
        #: The object that the kernel's own text names.
        self.direct = id(value)

    def _goes_on(self) -> bool:
        return True

    def _visit(self, value: Any, path: Path) -> None:
        while type(value) is np.ndarray and type(value.base) is np.ndarray:
            value = value.base
        if isinstance(value, ModuleType) or not is_inert(value):
            if not isinstance(value, type | ModuleType | FunctionType):
                self._classes[id(objects.attributes(value))] = type(value)
            super()._visit(value, path)

    def _function(self, function: FunctionType) -> None:
        is_rewritten = any(name.startswith(RUNTIME) for name in function.__code__.co_freevars)
        if not is_rewritten and not module_of(function).startswith("tilegen."):
            super()._function(function)
        else:
            # It would take its own parameters for new objects.
            for owner in (function, getattr(function, "__wrapped__", function)):
                self._push(getattr(owner, "__defaults__", None))
                self._push(getattr(owner, "__kwdefaults__", None))

    def _give_up(self, value: object) -> None:
        kind = type(value)
        is_random = kind.__name__ in _RANDOM and "random" in kind.__module__
        if is_random or (hasattr(kind, "__next__") and not hasattr(kind, "write")):
            self._snapshot(value, partial(_progress, value))
        elif isinstance(value, bytearray | array.array):
            self._snapshot(value, partial(bytes, value))

    def _written(self, owner: object, name: str | None, reader: Callable[[], Any]) -> None:
        self._writes.append(((id(owner), name), reader, reader()))

    def _is_cache(self, address: int, added: Iterable[Any]) -> bool:
        """New attributes may hide those of the class, so only a `cached_property` counts."""
        kind = self._classes.get(address)
        return not kind or all(type(getattr(kind, n, None)) is cached_property for n in added)

    def changes(self) -> Iterator[tuple[Place, bool]]:
        """Each changed place, and whether it has only been filled in, as a helper's cache is."""
        spaces = {id(function.__globals__) for function in self.functions}
        for place, read, before in zip(self._places, self._readers, self._held, strict=True):
            if read() is before:
                continue
            address, name = place
            if name is None:
                table = self.reached.get(address)
                yield place, type(table) is dict and self._is_cache(address, table)
            elif address in spaces:
                yield place, before is None or before is ABSENT
            else:
                yield place, address in self._classes and self._is_cache(address, [name])
        for place, read, before, same in self._snapshots:
            if not same(read(), before):
                added = _added(self.reached.get(place[0]), before)
                yield place, added is not None and self._is_cache(place[0], added)
        for place, read, before in self._writes:
            if (now := read()) is not before and (place[1] is not None or now != before):
                yield place, False

    def is_current(self) -> bool:
        return not self._writes and self.holds()


def _added(table: object, before: Any) -> list[Any] | None:
    """The new keys of a dict that has changed in no other way."""
    if type(table) is not dict:
        return None
    half = len(before) // 2
    pairs = zip(before[:half], before[half:], strict=True)
    return list(table)[half:] if all(table.get(k, ABSENT) is item for k, item in pairs) else None


@dataclass
class _Mention:
    name: str
    reach: _Reach
    span: Span | None
    #: How many mentions came before it.
    number: int

    def changes(self) -> list[tuple[Place, bool]]:
        return [] if self.reach.is_current() else list(self.reach.changes())


@dataclass
class _Block:
    """The objects, older than a block, that it mentions."""

    mentions: dict[tuple[int, Path], _Mention] = field(default_factory=dict)
    #: Those made in a `with` that has ended, and what had changed by then.
    settled: list[tuple[_Mention, list[tuple[Place, bool]]]] = field(default_factory=list)
    #: The containers that it indexes.
    indexed: dict[int, object] = field(default_factory=dict)


@dataclass
class _Change:
    name: str | None
    is_cache: bool
    mention: _Mention
    block: Frame


def _overlap(a: str | None, b: str | None) -> bool:
    return a is None or b is None or a == b


class Mutations:
    """For one trace: which objects each open block uses, and which were changed by ended ones."""

    def __init__(self, tracer: Tracer) -> None:
        self._frames = tracer.frames
        self._blocks: dict[Frame, _Block] = {}
        self._reaches: dict[tuple[int, Path], tuple[object, _Reach]] = {}
        #: By the address of an object, what blocks that have ended did to it.
        self._changed: dict[int, list[_Change]] = {}
        #: The mentions that are known to reach none of those.
        self._cleared: set[tuple[int, Path]] = set()
        self.count = 0

    def mention(self, name: str, value: object, path: Path, born: Frame | None) -> None:
        """The code is about to use `path` of `value`, which was bound in the block `born`."""
        if path == INDEXED and type(value) not in _PLAIN:
            path = ()
        if self._changed and (id(value), path) not in self._cleared:
            self._check_seen(name, self._reach(value, () if path == INDEXED else path))
            self._cleared.add((id(value), path))
        later = [f for f in self._frames[born.depth + 1 if born else 0 :] if f.kind != "kernel"]
        key, mention = (id(value), path), None
        for frame in later:
            if frame is not later[0] and frame.kind == "branch":
                continue
            if frame not in self._blocks:
                self._blocks[frame] = _Block()
                frame.on_close = self._close
            block = self._blocks[frame]
            if path == INDEXED:
                block.indexed[id(value)] = value
            elif key not in block.mentions:
                mention = mention or _Mention(name, self._reach(value, path), here(), self.count)
                block.mentions[key] = mention
        self.count += 1

    def settle(self, since: int) -> None:
        """A `with` is about to undo what it set up, which is no change made by its body."""
        for block in self._blocks.values():
            for key in [key for key, each in block.mentions.items() if each.number >= since]:
                mention = block.mentions.pop(key)
                block.settled.append((mention, mention.changes()))

    def _reach(self, value: object, path: Path) -> _Reach:
        known = self._reaches.get(key := (id(value), path))
        if known is None or not known[1].is_current():
            known = self._reaches[key] = value, _Reach(value, path)
        return known[1]

    def _check_seen(self, name: str, reach: _Reach) -> None:
        for address, part in reach.reads:
            for change in self._changed.get(address, ()):
                if _overlap(part, change.name) and (not change.is_cache or address == reach.direct):
                    forbid(
                        f"a Python object is changed through `{change.mention.name}` in the "
                        f"run-time block of {change.block.span}, and read through `{name}` at "
                        f"{here()}",
                        "It would change once, while tracing, whatever the device does.",
                        _REMEDY,
                        span=change.mention.span,
                    )

    def _close(self, frame: Frame) -> None:
        block = self._blocks.pop(frame)
        # Of two mentions that reach an object, the later one more often made the change.
        found = [*((each, each.changes()) for each in block.mentions.values()), *block.settled]
        for mention, changes in sorted(found, key=lambda pair: -pair[0].number):
            for (address, part), is_cache in changes:
                change = _Change(part, is_cache, mention, frame)
                if frame.kind != "branch" and _is_read(block, address, change):
                    forbid(
                        f"a Python object is read, and changed through `{mention.name}`, in the "
                        f"run-time loop of {frame.span}",
                        "The loop is traced once, so its next trip would not see the change.",
                        _REMEDY,
                        span=mention.span,
                    )
                known = self._changed.setdefault(address, [])
                if all((part, is_cache) != (old.name, old.is_cache) for old in known):
                    known.append(change)
                    self._cleared.clear()


def _is_read(block: _Block, address: int, change: _Change) -> bool:
    mentions = (*block.mentions.values(), *(mention for mention, _ in block.settled))
    reaches: Iterable[_Reach] = (mention.reach for mention in mentions)
    return address in block.indexed or any(
        at == address and _overlap(part, change.name)
        for reach in reaches
        if not change.is_cache or reach.direct == address
        for at, part in reach.reads
    )
