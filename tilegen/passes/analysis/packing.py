"""Packs a kernel's tiles and mbarriers into shared and tensor memory.

Tiles whose lifetimes do not meet may share memory. The grid stage packs on trial, to see how many
blocks fit a multiprocessor, and `memory.allocate` packs for good.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tilegen.emitters.mma.warp_grid import round_up
from tilegen.errors import CompileError, Span
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import TMEM_COLUMNS
from tilegen.ir.effects import touched
from tilegen.ir.nodes import Buffer, Copy
from tilegen.ir.walk import walk
from tilegen.layout.core import OFFSET
from tilegen.layout.tmem import tmem_columns
from tilegen.passes.analysis.lifetimes import around_handover, lifetimes
from tilegen.passes.analysis.statements import (
    end_of_signals,
    mbarriers_in,
    rings_in,
    signals,
    split_roles,
)
from tilegen.passes.plans import Arena
from tilegen.passes.program import TileProgram

#: Sharing the memory of a smaller tile saves little, and costs a barrier.
_SMALL_BYTES = 2048
_BARRIER_BYTES = 8
_LEAST_TMEM_COLUMNS, _TMEM_ALIGNMENT = 32, 4
#: A line of banks, which is also where TMA may write; and where the block's memory starts.
_LINE_BYTES, _BASE_ALIGNMENT = 128, 1024


class OutOfSharedMemory(CompileError):
    """The kernel might fit with a more frugal schedule."""

    #: If the author's own tiles and stages fit, the depth of rings that may leave room for what
    #: the compiler adds; 0 if none would.
    stages: int | None = None
    #: The options that have not yet had any effect, so that turning them off cannot help.
    untouched: tuple[str, ...] = ()


def pack_tiles(program: TileProgram) -> Arena:
    body, packer = program.body, _Packer(program)
    tensor, shared = packer.tiles("tmem"), packer.tiles("shared")
    if (needed := packer.pack(tensor)) > TMEM_COLUMNS:
        headline = (
            f"this kernel needs {needed} columns of tensor memory, and there are {TMEM_COLUMNS}"
        )
        remedy = "Use narrower accumulators, or fewer at a time."
        raise CompileError(*packer.complaint(headline, tensor, "columns", remedy))
    columns = max(1 << (needed - 1).bit_length(), _LEAST_TMEM_COLUMNS) if needed else 0
    most, handover = program.target.shared_bytes, 0
    for small, apart in ((_SMALL_BYTES, True), (_SMALL_BYTES, False), (0, False)):
        if not small and end_of_signals(body) and not split_roles(body)[0]:
            packer.lives, handover = around_handover(body), end_of_signals(body)
        end = round_up(packer.pack(shared, small, apart), _BARRIER_BYTES)
        for barrier in mbarriers_in(body):
            packer.starts[barrier], end = end, end + barrier.size * _BARRIER_BYTES
        if (size := end + 2 * _BARRIER_BYTES * bool(tensor)) <= most:
            return Arena(packer.starts, packer.strides, packer.sizes, size, columns, end, handover)
    headline = f"this kernel needs {size} bytes of shared memory, and {program.target} has {most}"
    remedy = "Use smaller tiles or fewer stages."
    error = OutOfSharedMemory(*packer.complaint(headline, shared, "bytes", remedy))
    if packer.bytes_of(touched(*program.source.body)) <= most:
        error.stages = packer.depth_without(size - most)
    raise error


class _Packer:
    def __init__(self, program: TileProgram) -> None:
        body = program.body
        self.lives = lifetimes(body)
        self.starts: dict[Buffer, int] = {}
        self.strides: dict[Buffer, int] = {}
        self.sizes: dict[Buffer, int] = {}
        self._depths = {t: r.depth for r in rings_in(body) for t in r.tiles if r.depth > 1}
        self._origin = program.origin
        authors = () if program.options.shared_reuse else touched(*program.source.body)
        self._unshared = {tile for tile in authors if tile.scope == "shared"}
        self._alignments: dict[Buffer, int] = {}
        copied = {
            *self._depths,
            *touched(*(s for s in walk(body) if isinstance(s, Copy) or signals(s))),
        }
        for tile in self.lives:
            bits, layout = packed_bits(tile.dtype), program.layouts[tile]
            if tile.scope == "tmem":
                size, alignment = tmem_columns(layout, bits), _TMEM_ALIGNMENT
            else:
                size = -(-layout.extent(OFFSET) * bits // 8)
                alignment = _LINE_BYTES if size >= _LINE_BYTES or tile in copied else 16
            if swizzle := layout.swizzle:
                # The hardware swizzles addresses, so the pattern must start with the tile.
                period = (bits << swizzle.base + swizzle.shift + swizzle.bits) // 8
                alignment = min(max(period, _LINE_BYTES), _BASE_ALIGNMENT)
            self._alignments[tile] = alignment
            self.strides[tile] = round_up(size, alignment)
        self._aliases = {
            tile: first for tile, first in program.aliases.items() if tile in self.lives
        }
        for tile, first in self._aliases.items():
            self._alignments[first] = max(self._alignments[first], self._alignments[tile])
            stride = max(self.strides[first], self.strides[tile])
            self.strides[first] = round_up(stride, self._alignments[first])
            self.lives[first] = self.lives[first].including(*self.lives[tile])
        for tile in self.lives:
            self.strides[tile] = self.strides[self._aliases.get(tile, tile)]
            self.sizes[tile] = self.strides[tile] * self._depths.get(tile, 1)
        for ring in (ring for ring in rings_in(body) if ring.shift):
            self.sizes[ring.tiles[0]] += ring.shift
            self.strides[ring.tiles[0]] = ring.shift

    def tiles(self, scope: str) -> list[Buffer]:
        return [tile for tile in self.lives if tile.scope == scope]

    def bytes_of(self, authors: Collection[Buffer]) -> int:
        """What the author would reckon: each shared tile once, in all its stages."""
        depths: dict[Buffer, int] = {}
        for tile in self.tiles("shared"):
            if (origin := self._origin(tile)) in authors and origin.scope == "shared":
                depths[origin] = max(depths.get(origin, 1), self._depths.get(tile, 1))
        return sum(t.size * packed_bits(t.dtype) // 8 * depth for t, depth in depths.items())

    def depth_without(self, excess: int) -> int:
        """A depth of rings that saves that many bytes; 1 if none does, and 0 if they have none."""
        rings = {tile: depth for tile, depth in self._depths.items() if tile.scope == "shared"}
        stage_bytes = sum(self.strides[tile] for tile in rings)
        return max(max(rings.values()) - -(-excess // stage_bytes), 1) if rings else 0

    def pack(self, tiles: list[Buffer], small: int = 0, apart: bool = False) -> int:
        """First fit, the largest first. Returns the end.

        Tiles under `small` share memory only with each other, and if they are `apart` not at all.
        """
        starts, sizes = self.starts, self.sizes
        aliases = {t: self._aliases[t] for t in tiles if self._aliases.get(t, t) is not t}
        tiles = [tile for tile in tiles if tile not in aliases]
        tiles = sorted(tiles, key=lambda tile: (-self._alignments[tile], -sizes[tile]))
        # An unrolled loop can make thousands of tiles, so each meets all the others in NumPy.
        numbers = {tile: number for number, tile in enumerate(self._unshared, 1)}
        rows = [(*self.lives[t], sizes[t], numbers.get(self._origin(t), 0), 0) for t in tiles]
        first, last, size, unshared, start = np.array(rows, np.int64).reshape(-1, 5).T
        for n, tile in enumerate(tiles):
            clash = (first[:n] <= last[n]) & (first[n] <= last[:n])
            is_mixed = apart | (np.maximum(size[:n], size[n]) >= small)
            clash |= is_mixed & (np.minimum(size[:n], size[n]) < small)
            clash |= (unshared[:n] * unshared[n] > 0) & (unshared[:n] != unshared[n])
            others = np.flatnonzero(clash)
            others, step = others[np.argsort(start[others])], self._alignments[tile]
            ends = -(-(start[others] + size[others]) // step) * step
            free = np.maximum.accumulate(np.append(0, ends))
            fits = np.append(free[:-1] + size[n] <= start[others], True)
            start[n] = starts[tile] = int(free[fits.argmax()])
        starts.update((tile, starts[first]) for tile, first in aliases.items())
        return max((starts[tile] + sizes[tile] for tile in tiles), default=0)

    def complaint(
        self, headline: str, tiles: list[Buffer], units: str, remedy: str
    ) -> tuple[str, Span | None]:
        """A message that lists the tiles, and the line of the largest."""
        sizes = self.sizes
        lines = [
            f"{t.name:<15} {t.dtype}{list(t.shape)} x {self._depths.get(t, 1)}  {sizes[t]} {units}"
            for t in tiles
        ]
        return "\n".join([headline, *lines, remedy]), max(tiles, key=sizes.__getitem__).span
