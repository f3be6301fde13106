"""Where an emitter holds each operand, and pictures of that in plain text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilegen.compiler.configs import options_from
from tilegen.compiler.variants import LaunchCompiler
from tilegen.emitters import Builder, MmaEmitter, MmaPlan, Operands, SharedOperand, constant
from tilegen.emitters.storage import Fragment
from tilegen.layout.core import LANE, OFFSET, REG, TMEM_COLUMN, TMEM_LANE, WARP, Layout
from tilegen.layout.picture import formula
from tilegen.testing.emitters.kernels import Harness, configs, function, registered

#: The rows and the columns of a picture.
ROWS, COLUMNS = 8, 8
#: Each axis's letter in a picture, and its name in a sentence.
_AXES = {
    WARP: ("w", "warp"),
    LANE: ("t", "lane"),
    REG: ("e", "element"),
    TMEM_LANE: ("L", "tensor-memory lane"),
    TMEM_COLUMN: ("c", "column"),
    OFFSET: ("@", "shared offset"),
}
Index = tuple[int, int]


@dataclass(frozen=True)
class Home:
    """The layout of an operand, of each piece of it that is fetched, or of the tile around it."""

    layout: Layout
    corner: Index = (0, 0)
    #: The columns of the matrix for each that is stored: two, for a sparse A.
    spread: int = 1

    def _locate(self, index: Index) -> dict[str, int]:
        sizes = zip(
            (index[0], index[1] // self.spread), self.corner, self.layout.shape, strict=True
        )
        found = self.layout.locate(*((i + first) % size for i, first, size in sizes))
        return {axis: int(found[axis]) for axis in _AXES if axis in found}

    def where(self, index: Index) -> str:
        return ", ".join(f"{_AXES[axis][1]} {at}" for axis, at in self._locate(index).items())

    def picture(
        self, name: str, shape: Index, near: Index, marks: Mapping[Index, str]
    ) -> list[str]:
        """The elements around one. A cell says where its element lives, and then has its mark."""
        rows, columns = window(near[0], shape[0], ROWS), window(near[1], shape[1], COLUMNS)

        def cell(index: Index) -> str:
            place = " ".join(f"{_AXES[axis][0]}{at}" for axis, at in self._locate(index).items())
            return place + marks.get(index, "")

        table = [["", *map(str, columns)]]
        table += [[str(row), *(cell((row, column)) for column in columns)] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        key = ", ".join(": ".join(_AXES[axis]) for axis in self._locate(near))
        return [
            f"The layout of {name} ({key}):",
            *(f"  {line}" for line in formula(self.layout, ("row", "column"))),
            *("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in table),
        ]


def window(near: int, size: int, most: int) -> range:
    return range(near // most * most, min(near // most * most + most, size))


class _Watcher:
    """Stands in for an emitter, and notes the layouts that it plans or fetches its operands in."""

    name = "watched"

    def __init__(self, emitter: MmaEmitter) -> None:
        self._emitter, self.homes = emitter, dict[str, Home]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._emitter, name)

    def emit(self, plan: MmaPlan, operands: Operands, out: Builder) -> None:
        before = set(out.storage)
        self._emitter.emit(plan, operands, out)
        fetched = {
            buffer.name: held.layout
            for buffer, held in out.storage.items()
            if buffer not in before and isinstance(held, Fragment)
        }
        names = "A", "B", "C", "scale_A", "scale_B"
        pairs = {x: (getattr(operands, x.lower()), getattr(plan, x.lower())) for x in names}
        pairs |= {name: (operands.extras[name], place) for name, place in plan.extras.items()}
        for name, (operand, place) in pairs.items():
            if not isinstance(operand, SharedOperand):
                self.homes |= {name: Home(place.layout)} if place else {}
            elif layout := fetched.get(f"{operand.region.buffer.name}_part"):
                self.homes[name] = Home(layout)
            else:
                row, column = (constant(operand.region.starts[dim]) or 0 for dim in operand.dims)
                self.homes[name] = Home(operand.tile.layout.select(operand.dims), (row, column))


def homes_of(harness: Harness, emitter: MmaEmitter) -> dict[str, Home]:
    """Lowers the case again, since a kernel from the cache never meets its emitter."""
    watcher = _Watcher(emitter)
    with registered(watcher) as name:
        watched = function(harness.case, name)
        options = options_from(configs(harness.case), None)
        LaunchCompiler(watched, harness.target, options).compile(watched.kernels[0])
    if harness.case.is_sparse:
        watcher.homes["A"] = replace(watcher.homes["A"], spread=2)
    return watcher.homes
