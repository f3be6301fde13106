"""What one warp's run of an instruction asks of shared memory, L2, DRAM and the tensor cores.

Addresses are worked out for the card's first wave of blocks, on each instruction's first runs. That
gives its bank conflicts, its sectors, and how many of those the wave's other blocks also read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilegen.hardware.machine import LINE_BYTES, SECTOR_BYTES
from tilegen.sim.decode import Decoder, Instruction, Pointer
from tilegen.sim.grid import Grid
from tilegen.sim.isa.copies import as_coordinate, coordinates_of
from tilegen.sim.isa.load_store import vector_shape
from tilegen.sim.lanes import LANE, Array
from tilegen.sim.memory import FIRST_ARGUMENT, WINDOW_BITS, WINDOWS, FaultError, Region
from tilegen.sim.parser import TYPE_BITS
from tilegen.sim.tensor_map import RowList, TiledTensor
from tilegen.sim.timing.flow import Flow
from tilegen.sim.timing.spaces import generic, tensor_at
from tilegen.sim.timing.values import Values, unpack

#: The bits of an operand, by a modifier of an MMA.
_OPERAND_BITS = {"f64": 64, "tf32": 32, "f16": 16, "bf16": 16, "s4": 4, "u4": 4, "b1": 1}
_OPERAND_BITS |= {"mxf4": 4, "mxf4nvf4": 4}
#: Make one number of a tensor map's address and a box's coordinates.
_MIXERS = np.array([pow(0x9E3779B97F4A7C15, n, 1 << 63) for n in range(6)])


@dataclass
class Traffic:
    """Sums over `runs`, which are warps, or for TMA, lanes."""

    runs: float = 0
    #: Cycles of the port that shared memory and L1 share.
    wavefronts: float = 0
    #: Sectors that the block has not read just before, and so come from L2 or go there.
    l2_bytes: float = 0
    #: Those of them that the block touches for the first time.
    new_bytes: float = 0
    #: The runs in which some warp of the block touches a sector for the first time, so all wait.
    missing_runs: float = 0
    #: A sample of the places that the wave's blocks ask for, each once for each block and run.
    places: list[Array] = field(default_factory=list)
    #: For loads and stores, the same, each mixed with its block's number.
    requests: list[Array] = field(default_factory=list)
    region: Region | None = None
    writes: bool = False
    #: Of each lane.
    width: int = 0

    def each(self, total: float) -> float:
        return total / self.runs if self.runs else 0

    @cached_property
    def first_bytes(self) -> float:
        """The new bytes that no other block of the wave has asked for."""
        places = np.concatenate([*self.places, np.zeros(0, np.int64)])
        # `new_bytes` already leaves out what one block asks for again.
        asked = np.unique(np.concatenate(self.requests)) if self.requests else places
        return self.new_bytes * len(np.unique(places)) / max(len(asked), 1)


class Product(NamedTuple):
    """An MMA, for one warp that runs it."""

    rows: int
    columns: int
    depth: int
    bits: int
    #: Whether a tcgen05.mma reads A from shared memory, and the blocks that it spans.
    shared_a: bool = False
    blocks: int = 1
    #: `depth` counts what is stored of A, and a tcgen05.mma reads twice as much of B.
    sparse: bool = False


class Meter:
    """Fills in `traffic` and `products` as the tracer calls the probes, with masks of full size."""

    def __init__(self, flow: Flow, grid: Grid) -> None:
        self.flow, self.grid = flow, grid
        self.traffic: dict[Instruction, Traffic] = defaultdict(Traffic)
        self.products: dict[Instruction, Product] = {}
        #: For each instruction: the registers that its probe reads, and the probe.
        self.probes: dict[Instruction, tuple[list[int], Callable[[Values, Array], None]]] = {}
        #: The lanes that run the block whose probes are being called, before any guard.
        self.running: Array = np.zeros((1, 1), np.uint32)
        self._touched: dict[tuple[int, bool], set[int]] = defaultdict(set)
        for site, opcode in zip(flow.program.code, flow.opcodes, strict=True):
            if opcode.startswith(
                ("ld", "st", "atom", "red.", "cp.", "mma", "wgmma.mma", "tcgen05.mma")
            ):
                d = flow.decoder(site)
                if probe := self._probe(site, d):
                    self.probes[site] = d.site.reads, probe

    def _probe(self, site: Instruction, d: Decoder) -> Callable[[Values, Array], None] | None:
        if "mma" in d.opcode:
            return self._product(site, d)
        if d.name in ("ldmatrix", "stmatrix"):
            lanes = 8 * int(d.choose(("x1", "x2", "x4"))[1]) * (1 + ("m16n16" in d.modifiers))
            pointer = d.pointer(int(d.name == "ldmatrix"), d.space())
            return lambda v, mask: self._access(
                site, [generic(v, pointer)], 16, mask & (1 << lanes) - 1
            )
        if d.name == "cp":
            return self._copy(site, d)
        if "async" in d.modifiers or "bulk" in d.modifiers:
            return None
        pointer, (kind, count) = (
            d.pointer(int(d.name in ("ld", "ldu", "atom")), d.space()),
            vector_shape(d),
        )
        if pointer.space in ("param", "local") or "const" in d.opcode:
            return None
        width, writes = count * TYPE_BITS[kind] // 8, not d.name.startswith("ld")
        return lambda v, mask: self._access(site, [generic(v, pointer)], width, mask, writes)

    def _product(self, site: Instruction, d: Decoder) -> Callable[[Values, Array], None] | None:
        if d.name != "tcgen05":
            rows, columns, depth = map(int, re.findall(r"\.m(\d+)n(\d+)k(\d+)", d.opcode)[0])
            kinds = [m for m in d.modifiers if re.fullmatch(r"(b?f|tf|[sub])\d+|e\dm\d", m)]
            packed = any(modifier.startswith("kind::mxf4") for modifier in d.modifiers)
            bits = 4 if packed else _OPERAND_BITS.get(kinds[1], 8)
            sparse = any(modifier.startswith("sp") for modifier in d.modifiers)
            self.products[site] = Product(
                rows // (1 + 3 * (d.name == "wgmma")), columns, depth // (1 + sparse), bits
            )
            return None
        kind = next(modifier[6:] for modifier in d.modifiers if modifier.startswith("kind::"))
        bits, descriptor = _OPERAND_BITS.get(kind, 8), d.source(3 + ("sp" in d.modifiers))
        shared_a, blocks = isinstance(d.operands[1], str), 1 + ("cta_group::2" in d.modifiers)

        def probe(values: Values, mask: Array) -> None:
            found, chosen = np.broadcast_arrays(values[descriptor], unpack(mask))
            word = int(found[chosen].max(initial=0) or found.max())
            # Block scales take the low bits of M's field.
            rows = (
                (word >> 27 & 3) * 128 if "block_scale" in d.modifiers else (word >> 24 & 31) * 16
            )
            self.products[site] = Product(
                rows,
                (word >> 17 & 63) * 8,
                256 // bits,
                bits,
                shared_a,
                blocks,
                "sp" in d.modifiers,
            )

        return probe

    def _copy(self, site: Instruction, d: Decoder) -> Callable[[Values, Array], None] | None:
        if {"commit_group", "wait_group", "wait_all", "mbarrier", "prefetch"} & set(d.modifiers):
            return None
        spaces = d.space(), d.space()
        if "bulk" not in d.modifiers:
            pointers, width = [d.pointer(n, spaces[n]) for n in (0, 1)], d.literal(2)
            limited = len(d.operands) - ("L2::cache_hint" in d.modifiers) > 3
            found = d.names.find(d.scalar(3)) if limited else None
            skips = isinstance(found, int) and d.bits(found) == 1
            size = d.source(3, "pred" if skips else "b32") if limited else None

            def probe(v: Values, mask: Array) -> None:
                target, source = (generic(v, pointer) for pointer in pointers)
                reads = True if size is None else (v[size] != 0) ^ skips
                self._access(
                    site,
                    [target, np.where(reads, source, 0)],
                    width,
                    mask,
                    cached="ca" in d.modifiers,
                )

            return probe
        if "global" not in spaces:
            return None
        writes = spaces[0] == "global"
        pointer = d.pointer(1 - writes, "generic")
        tiled = "tensor" in d.modifiers
        extras = coordinates_of(d, 1 - writes) if tiled else [d.source(2)]
        return lambda v, mask: self._bulk(site, v, mask, pointer, extras, tiled, writes)

    def _bulk(
        self,
        site: Instruction,
        values: Values,
        mask: Array,
        pointer: Pointer,
        extras: list[int],
        tiled: bool,
        writes: bool,
    ) -> None:
        parts = [generic(values, pointer), *(as_coordinate(values[slot]) for slot in extras)]
        chosen, *parts = np.broadcast_arrays(unpack(mask), *parts)
        copies = np.stack([part[chosen] for part in parts], 1)
        if not len(copies):
            return
        traffic, opcode = self.traffic[site], self.flow.opcodes[site.index]
        tensor = tensor_at(self.grid, int(copies[0, 0]), opcode) if tiled else None
        sizes, places = copies[:, 1] * (not tiled), copies[:, :2] @ _MIXERS[:2]
        if tensor and f".{tensor.rank}d" in opcode:
            with suppress(FaultError):  # A stray copy is the simulator's to report.
                sizes, places = _boxes(tensor, copies)
        traffic.region = (
            tensor.region if tensor else self.grid.regions.get(int(copies[0, 0]) >> WINDOW_BITS)
        )
        traffic.writes = writes
        traffic.runs += len(copies)
        traffic.l2_bytes += float(sizes.sum())
        traffic.new_bytes, traffic.missing_runs = traffic.l2_bytes, traffic.runs
        traffic.places.append(places)

    def _access(
        self,
        site: Instruction,
        addresses: list[Array],
        width: int,
        mask: Array,
        writes: bool = False,
        cached: bool = True,
    ) -> None:
        """Looks at every lane of one cluster, and at one lane of each warp in the others."""
        shape, traffic = (*mask.shape, 32), self.traffic[site]
        if traffic.wavefronts and not traffic.region and traffic.runs > mask.shape[1]:
            return  # The conflicts of shared memory repeat.
        cluster = int(np.argmax(mask.any(1)))
        active, wavefronts = unpack(mask[cluster][None])[0], 0.0
        traffic.width = width
        traffic.runs += np.count_nonzero(self.running[cluster])
        for address in addresses:
            everywhere = np.broadcast_to(address, shape)
            lanes = everywhere[cluster]
            window = int(lanes[active].max(initial=0)) >> WINDOW_BITS
            if window == WINDOWS["shared"]:
                wavefronts += _wavefronts(lanes, active, width)
            elif window >= FIRST_ARGUMENT:
                traffic.region, traffic.writes = self.grid.regions.get(window), writes
                reading = active & (lanes != 0)
                wavefronts += _distinct(lanes // LINE_BYTES, reading).sum() * (len(addresses) == 1)
                requested = _distinct(lanes // SECTOR_BYTES, reading).sum()
                new = self._new_sectors((cluster, writes), lanes // SECTOR_BYTES, reading)
                traffic.l2_bytes += SECTOR_BYTES * float(
                    new if cached and not writes else requested
                )
                traffic.new_bytes += SECTOR_BYTES * new
                traffic.missing_runs += np.count_nonzero(self.running[cluster]) * bool(
                    new or not cached
                )
                places, blocks = _sample(everywhere, mask, self.grid.cluster_size)
                traffic.places.append(places)
                traffic.requests.append(places + blocks * _MIXERS[1])
        traffic.wavefronts += float(wavefronts)

    def _new_sectors(self, key: tuple[int, bool], sectors: Array, active: Array) -> int:
        rank = np.arange(len(sectors))[:, None] // self.grid.warps_per_block
        seen = self._touched[key]
        before = len(seen)
        seen.update((sectors * 16 + rank)[active].tolist())
        return len(seen) - before


def _boxes(tensor: TiledTensor, copies: Array) -> tuple[Array, Array]:
    """The bytes that each tensor copy moves, and numbers that tell apart what they cover."""
    columns = copies[:, 1] * min(tensor.bits / 8, 1)
    ends = np.minimum(columns + tensor.counts[0] * tensor.steps[0], tensor.extents[0])
    inside = np.clip(ends - np.maximum(columns, 0), 0, None)
    row_bytes = np.ceil(inside * tensor.element_bytes / SECTOR_BYTES) * SECTOR_BYTES
    if isinstance(tensor, RowList):
        offsets, present = tensor.locate_rows(copies[:, 1:])
        places = offsets + (copies[:, :2] @ _MIXERS[1:3])[:, None]
        return row_bytes * present.sum(1), places[present]
    starts, reach = copies[:, 2:], np.multiply(tensor.counts, tensor.steps)[1:]
    rows = np.clip(np.minimum(starts + reach, tensor.extents[1:]) - np.maximum(starts, 0), 0, None)
    return row_bytes * (rows / tensor.steps[1:]).prod(1), copies @ _MIXERS[: copies.shape[1]]


def _distinct(keys: Array, active: Array) -> Any:
    """How many different keys the active lanes of each row have."""
    return _firsts(np.sort(np.where(active, keys, -1), -1)).sum(-1)


def _firsts(ordered: Array) -> Any:
    return np.diff(ordered, axis=-1, prepend=-1) != 0


def _wavefronts(addresses: Array, active: Array, width: int) -> int:
    """Summed over the warps. Lanes that fill a row of banks go together, and may conflict."""
    unit = max(width, 4)
    together = min(32, LINE_BYTES // unit)
    words = np.sort(np.where(active, addresses // unit, -1).reshape(-1, together), -1)
    banks = (words % together)[..., None] == LANE[:together]
    rounds = (banks & _firsts(words)[..., None]).sum(1).max(1).reshape(len(addresses), -1).sum(1)
    # Wide reads of a few addresses are broadcast across those groups too.
    few = _distinct(addresses // unit, active) * unit <= LINE_BYTES // 2
    return int(np.where(few, np.ceil(rounds / 2), rounds).sum())


def _sample(addresses: Array, mask: Array, cluster_size: int) -> Any:
    """The sector of each warp's first lane, with none twice for one block; and their blocks."""
    first_lane = np.bitwise_count((mask & -mask) - np.uint32(1)) % 32
    sectors = np.take_along_axis(addresses, first_lane[..., None], 2)[..., 0] // SECTOR_BYTES
    by_block = np.sort(np.where(mask != 0, sectors, -1).reshape(len(mask) * cluster_size, -1))
    firsts = _firsts(by_block)
    return by_block[firsts], np.nonzero(firsts)[0]
