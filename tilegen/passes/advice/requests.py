"""What one instruction of a warp asks of global or shared memory: sectors, lines and banks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from tilegen.emitters.storage import VECTOR_BITS
from tilegen.emitters.thread.packed import best_vector
from tilegen.errors import Span
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import BANK_BYTES, LINE_BYTES, SECTOR_BYTES, Machine
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Buffer, Region
from tilegen.layout.core import OFFSET, Layout
from tilegen.passes.analysis.sampling import LANES, Array

#: An address that is aligned at so many points is taken to be aligned everywhere.
_POINTS = 3


@dataclass(frozen=True)
class Request:
    """One access in the text, and the cost of each instruction that a warp runs for it."""

    buffer: Buffer
    span: Span | None
    writes: bool
    #: How many such instructions one run of the enclosing statement takes, in all its warps.
    count: float
    #: The bytes that the lanes want, and those of the sectors or rows of banks that serve them.
    useful_bytes: float
    moved_bytes: float
    #: The lines of the cache that a global access touches. L1 looks up one in each cycle.
    lines: float = 0
    #: From one lane's address to the next one's, if that is the same throughout.
    step_bytes: float | None = None
    #: What its address depends on; see `Sample`.
    sources: frozenset[object] = frozenset()
    #: Whether data gives each lane a place of its own.
    is_gather: bool = False
    #: By TMA, and so not through L1.
    is_bulk: bool = False
    #: By TMA or cp.async, so that the warp goes on without the data.
    is_asynchronous: bool = False

    def cycles(self, machine: Machine, *, ideal: bool = False) -> float:
        """What all `count` take of their path, as they are or if they wasted nothing."""
        size = self.useful_bytes if ideal else self.moved_bytes
        if self.buffer.scope == "shared":
            return self.count * max(size, LINE_BYTES) / machine.shared_bytes_per_cycle
        if self.writes or self.is_bulk:
            # A store sends each line that it touches to L2 by itself.
            sent = size if ideal else max(size, self.lines * LINE_BYTES)
            return self.count * sent / machine.port_bytes
        # L1 keeps the rest of a sector for the loads that follow.
        return self.count * max(self.useful_bytes / machine.port_bytes, 1 if ideal else self.lines)


@dataclass(frozen=True)
class Pattern:
    """The first element of each active lane's vector, in one instruction of one warp."""

    lanes: Array
    offsets: Array
    width: int
    bits: int
    #: Instructions for each iteration of a thread. Iterations that share an element share its load.
    share: float = 1
    #: Lanes that read the same vector each keep their own part of it.
    is_parted: bool = False

    @property
    def step_bytes(self) -> float | None:
        steps = set(np.diff(self.offsets).tolist())
        return abs(steps.pop()) * self.bits / 8 if len(steps) == 1 else None

    @property
    def useful_bytes(self) -> float:
        vectors = self.offsets if self.is_parted else set(self.offsets.tolist())
        return len(vectors) * self.width * self.bits / 8

    def blocks(self, size_bytes: int) -> int:
        """How many aligned blocks of that size it touches. No vector straddles two."""
        return len(set((self.offsets * self.bits // (8 * size_bytes)).tolist()))

    def bank_passes(self) -> int:
        """Vectors wider than a bank are served a half or a quarter of the warp at a time."""
        words = max(self.width * self.bits // (8 * BANK_BYTES), 1)
        vectors = self.offsets * self.bits // (8 * BANK_BYTES * words)
        banks: dict[tuple[int, int], set[int]] = {}
        for lane, vector in zip(self.lanes.tolist(), vectors.tolist(), strict=True):
            bank = vector % (LINE_BYTES // BANK_BYTES // words)
            banks.setdefault((lane * words // WARP_THREADS, bank), set()).add(vector)
        worst: dict[int, int] = {}
        for (phase, _), wanted in banks.items():
            worst[phase] = max(worst.get(phase, 0), len(wanted))
        return sum(worst.values())


def first_active(active: Array, indices: Sequence[Array]) -> list[Array]:
    """These arrays at only the first few points where some lane is active."""
    if not np.ndim(active) or len(active) == 1:
        points = np.arange(_POINTS)
    else:
        points = np.flatnonzero(active.any(axis=(1, 2)))[:_POINTS]
    return [x[points] if np.ndim(x) and len(x) > 1 else x for x in (active, *indices)]


def find_pattern(offsets: Array, active: Array, bits: int, widest: int) -> Pattern:
    """`offsets` and `active` are by point, lane and iteration, and some element is active.

    A thread's iterations make a vector where they cover an aligned run at every point.
    """
    offsets, active = np.broadcast_arrays(offsets + 0 * LANES, active)
    point, _, first = np.unravel_index(active.argmax(), active.shape)
    lanes = np.flatnonzero(active[point, :, first])
    starts, own = offsets[point, lanes, first], offsets[point, lanes[0]].tolist()
    width, distinct = max(widest, 1), set(own)
    while width > 1 and (
        not distinct.issuperset(range(own[first], own[first] + width))
        or (offsets[:, :, first] % width).any()
    ):
        width //= 2
    return Pattern(lanes, starts, width, bits, len(distinct) / len(own) / width)


def find_code_pattern(offsets: Array, bits: int) -> Pattern | None:
    """A loop that expands codes reads whole vectors, even if a thread keeps only some bytes."""
    offsets = offsets + 0 * LANES
    if bits > 32 or not (width := best_vector(offsets[:, None], bits, VECTOR_BITS // bits)):
        return None
    starts = offsets[0] // width * width
    share = np.unique(starts, axis=1).shape[1] / starts.shape[1]
    return Pattern(np.arange(WARP_THREADS), starts[:, 0], width, bits, share, is_parted=True)


def shared_offsets(layout: Layout, indices: Sequence[Array]) -> Array:
    return layout.locate(*indices).get(OFFSET, 0)


def matrix_pattern(region: Region, layout: Layout, dims: tuple[int, int]) -> Pattern:
    """How ldmatrix reads a tile: each quarter of the warp takes 16 bytes of eight rows."""
    bits, lanes = packed_bits(region.buffer.dtype), np.arange(WARP_THREADS)
    indices: list[Array] = [0 * lanes] * len(region.extents)
    indices[min(dims)] = lanes % region.extents[min(dims)]
    return Pattern(lanes, shared_offsets(layout, indices) + 0 * lanes, VECTOR_BITS // bits, bits)


def box_bytes(region: Region) -> tuple[float, float]:
    """The bytes of a box of a tensor, and those of the sectors that hold its rows."""
    rows, row_bytes = prod(region.shape[:-1]), prod(region.shape[-1:])
    row_bytes = row_bytes * packed_bits(region.buffer.dtype) // 8
    whole = region.extents[-1] == constant(region.buffer.shape[-1])
    return rows * row_bytes, rows * (row_bytes if whole else max(row_bytes, SECTOR_BYTES))
