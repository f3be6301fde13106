"""Checks a copy plug-in. It moves random bits in a pipelined loop, and every byte of the
destination is compared, so that a stray write shows as well as a missing one."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

import tilegen.language as T
from tilegen.compiler import api
from tilegen.emitters import BulkPlan, CopyRequest, Declined, Layout, Target
from tilegen.emitters.mma.registry import copy_plug_ins
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import DTYPES
from tilegen.layout.shared import swizzled_tile
from tilegen.runtime import Kernel
from tilegen.testing.emitters.kernels import launch, registered
from tilegen.testing.emitters.pictures import Home, Index
from tilegen.testing.emitters.values import Array, random_codes

#: More trips than stages, so that a slot is used again.
_TRIPS, _STAGES = 3, 2
_SITUATIONS = (
    "plain",
    "whole rows",
    "a swizzled tile",
    "over the last rows",
    "over the last columns",
    "an unaligned corner",
    "a run-time row length",
)
#: In place of the number of an element's source: it becomes zero, or is left as it was.
_ZERO, _KEPT = -1, -2


@dataclass(frozen=True)
class _Case:
    tile: Index
    dtype: str
    is_load: bool
    situation: str

    def __str__(self) -> str:
        way = "load" if self.is_load else "store"
        return f"a {way} of {self.tile[0]} x {self.tile[1]} {self.dtype}, {self.situation}"

    @property
    def geometry(self) -> tuple[Index, Index]:
        """The tensor's shape, and the first box's corner. The other boxes lie below that one."""
        (rows, columns), margin = self.tile, 16 // DTYPES[self.dtype].bytes
        height = _TRIPS * rows + (1 if self.situation == "over the last rows" else 4)
        if self.situation == "whole rows":
            return (height, columns), (2, 0)
        width = columns + margin * (1 if self.situation == "over the last columns" else 5)
        return (height, width), (2, 1 if self.situation == "an unaligned corner" else 2 * margin)

    def sources(self) -> Array:
        """For each element of the destination, the number of the one that belongs there."""
        (height, width), (top, left) = self.geometry
        row, column = np.indices((_TRIPS * self.tile[0], self.tile[1]))
        inside = (row + top < height) & (column + left < width)
        if self.is_load:
            return np.where(inside, (row + top) * width + column + left, _ZERO)
        numbers = np.full((height, width), _KEPT)
        numbers[row[inside] + top, column[inside] + left] = np.flatnonzero(inside)
        return numbers

    @property
    def source_shape(self) -> Index:
        return self.geometry[0] if self.is_load else (_TRIPS * self.tile[0], self.tile[1])

    @property
    def layout(self) -> Layout:
        (rows, columns), held = self.tile, DTYPES[self.dtype]
        for mode in (SwizzleMode.B128, SwizzleMode.B64, SwizzleMode.B32):
            fits = rows % 8 == 0 and columns * held.bytes % mode.width_bytes == 0
            if fits and self.situation == "a swizzled tile":
                return swizzled_tile(self.tile, held.bits, mode)
        return Layout.dense(self.tile)

    def function(self) -> Any:
        (rows, columns), ((height, width), (top, left)) = self.tile, self.geometry
        length = T.dynamic("width") if self.situation == "a run-time row length" else width
        tensor, tiles = (
            T.Tensor(x, self.dtype) for x in ((height, length), (_TRIPS * rows, columns))
        )

        def check(tensor: Any, tiles: Any) -> None:
            with T.Kernel(1):
                tile = T.alloc_shared((rows, columns), self.dtype)
                T.annotate_layout({tile: self.layout})
                for trip in T.Pipelined(_TRIPS, num_stages=_STAGES if self.is_load else 0):
                    if self.is_load:
                        T.copy(tensor[top + trip * rows, left], tile)
                        T.copy(tile, tiles[trip * rows, 0], disable_tma=True)
                    else:
                        T.copy(tiles[trip * rows, 0], tile, disable_tma=True)
                        T.copy(tile, tensor[top + trip * rows, left])

        check.__annotations__ = {"tensor": tensor, "tiles": tiles}
        return T.prim_func(check)

    def run(self, kernel: Kernel, source: Array, old: Array) -> Array:
        """The codes that the destination holds afterwards."""
        held = DTYPES[self.dtype]
        arrays = [x.astype(f"u{held.bytes}") for x in (source, old)]
        launch(kernel, [x.view(held.numpy) for x in arrays[:: 1 if self.is_load else -1]])
        return arrays[1]


class _Forced:
    """The plug-in at no cost, for one direction. Its key is new, so that `emit` really runs."""

    completion = "bulk"

    def __init__(self, emitter: Any, is_load: bool) -> None:
        self.name, self._emitter, self._is_load = emitter.name, emitter, is_load
        self.key, self.reason = uuid.uuid4().hex, "the compiler has no bulk copies here"
        self.has_run = False

    def plan(self, copy: CopyRequest, target: Target) -> BulkPlan | Declined:
        if copy.is_load != self._is_load:
            return Declined("is being checked the other way")
        plan = self._emitter.plan(copy, target)
        if isinstance(plan, Declined):
            self.reason = plan.reason
        return replace(plan, cost=0) if isinstance(plan, BulkPlan) else plan

    def emit(self, *arguments: Any) -> None:
        self.has_run = True
        self._emitter.emit(*arguments)


def check_copies(
    emitter: Any, target: Target, shapes: Sequence[Sequence[int]], dtypes: Sequence[Sequence[str]]
) -> list[str]:
    """The tiles are those that A would have."""
    others = [each.name for each in copy_plug_ins() if each.name != emitter.name]
    passed, reason = [], "no case was given"
    for case in _cases([(m, k) for m, _, k in shapes], [a for a, _, _ in dtypes]):
        forced = _Forced(emitter, case.is_load)
        try:
            with registered(forced):
                configs = {"tilegen.disabled_emitters": others, "tilegen.staged_stores": False}
                kernel = api.compile(case.function(), None, target, configs)
            if forced.has_run:
                _check(case, kernel)
                passed.append(str(case))
        except Exception as error:
            error.add_note(f"The emitter {emitter.name} was checked with {case}.")
            raise
        reason = forced.reason
    if not passed:
        raise AssertionError(f"the emitter {emitter.name} declined every case; the last: {reason}")
    return passed


def _cases(tiles: list[Index], dtypes: list[str]) -> Iterator[_Case]:
    """One type of each width, with every tile in every situation."""
    widths: dict[int, str] = {}
    for name in dtypes:
        widths.setdefault(DTYPES[name].bits, name)
    kept = [name for bits, name in widths.items() if bits >= 8]
    for dtype, is_load, situation, tile in product(kept, (True, False), _SITUATIONS, tiles):
        case = _Case(tile, dtype, is_load, situation)
        if situation != "a swizzled tile" or case.layout.swizzle:
            yield case


def _check(case: _Case, kernel: Kernel) -> None:
    random, numbers = np.random.default_rng(0), case.sources()
    codes, old = random_codes(random, case.source_shape), random_codes(random, numbers.shape)
    for source in (codes, ~codes):
        result = case.run(kernel, source, old)
        moved = np.where(numbers >= 0, source.ravel()[numbers], old * (numbers == _KEPT))
        if (wrong := result != (expected := moved.astype(result.dtype))).any():
            at = tuple(np.argwhere(wrong)[0])
            first = f"Mismatched elements: {wrong.sum()} of {wrong.size}."
            bits = f"It has the bits {result[at]:#x}, and should have {expected[at]:#x}."
            sentence, *picture = _diagnosis(case, kernel, wrong, Home(case.layout))
            raise AssertionError("\n".join([first, sentence, bits, *picture]))


def _diagnosis(case: _Case, kernel: Kernel, wrong: Array, home: Home) -> list[str]:
    """Copies each element's number, a byte at a time, and reads where it arrives."""
    numbers, shape = case.sources(), case.source_shape
    labels, blank = np.arange(1, shape[0] * shape[1] + 1).reshape(shape), np.zeros(numbers.shape)
    parts = (case.run(kernel, labels >> at & 255, blank).astype(int) << at for at in (0, 8, 16))
    found = np.sum(list(parts), 0) - 1
    source, destination = ("tensor", "tiles")[:: 1 if case.is_load else -1]

    def named(number: int) -> str:
        is_element = 0 <= number < labels.size
        return f"{source}{list(divmod(int(number), shape[1]))}" if is_element else "no element"

    at = tuple(map(int, np.argwhere(wrong)[0]))
    sentence = f"{destination}{list(at)} gets {named(found[at])}, and should get "
    sentence += f"{named(numbers[at])}. The tiles of all trips are counted as one, row after row."
    top, left = (0, 0) if case.is_load else case.geometry[1]
    first = max(at[0] - top, 0) // case.tile[0] * case.tile[0] + top
    marks = {(int(i) - first, int(j) - left): " *" for i, j in np.argwhere(wrong)}
    near = max(at[0] - first, 0), min(max(at[1] - left, 0), case.tile[1] - 1)
    return [sentence, *home.picture("the tile", case.tile, near, marks), "* marks a wrong element."]
