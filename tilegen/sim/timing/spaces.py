"""The memory that the tracer reads, so that trip counts and addresses can follow the data.

Global memory is the launch's own arrays, which are never written: an atomic works on a copy.
Shared and local memory start as zeros, and only the values that the tracer knows are stored there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tilegen.sim import memory
from tilegen.sim.decode import Decoder, Instruction, Pointer
from tilegen.sim.grid import Grid
from tilegen.sim.isa import atomics, launch_control
from tilegen.sim.isa.copies import as_coordinate, coordinates_of
from tilegen.sim.isa.load_store import packer, unpacker, vector_shape
from tilegen.sim.lanes import UNIT, Array
from tilegen.sim.memory import RANK_SHIFT, WINDOW_BITS, WINDOWS, FaultError, Place, Region
from tilegen.sim.parser import TYPE_BITS, Address
from tilegen.sim.tensor_map import TiledTensor, mode_of
from tilegen.sim.timing.flow import Flow
from tilegen.sim.timing.values import Compute, Values, squeeze, unpack

CANCEL = "clusterlaunchcontrol.try_cancel"
_OFFSET = (1 << RANK_SHIFT) - 1
#: Atomics on a larger array find what it holds, and leave it so.
_MOST_COPIED_BYTES = 1 << 26
#: The arrays from which a copy to shared memory may bring counts or indices.
_TABLES = ("int32", "uint32", "int64", "uint64", "int16", "uint16", "bool")


def space_of(flow: Flow, site: Instruction) -> str:
    """Which of the tracer's own memories an instruction reads or writes, if any."""
    opcode = flow.opcodes[site.index]
    if opcode.startswith(CANCEL):
        return "shared"
    if not opcode.startswith(("ld.", "st.", "atom.", "red.", "cp.async.")):
        return ""
    for operand in flow.program.statements[site.index][0].operands:
        if isinstance(operand, Address):
            d = flow.decoder(site)
            space = d.names.pointer(operand, d.space()).space
            return {"cluster": "shared", "generic": "shared", "global": "", "param": ""}.get(
                space, space
            )
    return ""


def stores(flow: Flow, grid: Grid, space: str) -> list[Instruction]:
    """The instructions that may put known values into shared or local memory."""
    maps_tables = any(_is_table(tensor.region) for tensor in grid.tensors.values())
    return [
        site
        for site, opcode in zip(flow.program.code, flow.opcodes, strict=True)
        if not opcode.startswith(("ld.", "cp.async.mbarrier"))
        and (maps_tables or ".tensor" not in opcode)
        and space_of(flow, site) == space
        and site not in flow.unknown
    ]


def generic(values: Values, pointer: Pointer) -> Array:
    """A pointer's value as a generic address."""
    address = values[pointer.slot].astype(np.int64) + pointer.offset
    if pointer.space in WINDOWS:
        return (address & 0xFFFFFFFF) + (WINDOWS[pointer.space] << WINDOW_BITS)
    return address


def tensor_at(grid: Grid, address: int, opcode: str) -> TiledTensor | None:
    """The tensor map at an address, as this instruction sees it."""
    window = address >> WINDOW_BITS
    if window == WINDOWS["param"]:
        region, at = grid.parameters, address - (window << WINDOW_BITS)
    elif window in grid.regions:
        region, at = grid.regions[window], address - memory.origin(window)
    else:
        return None
    tensor = grid.tensors.get(region.data[max(at, 0) : at + 128].tobytes())
    try:
        return tensor and tensor.in_mode(mode_of(opcode.split(".")))
    except FaultError:
        return None  # A map of the wrong kind is the simulator's to report.


class Spaces:
    """The memory of some clusters that are traced together."""

    def __init__(self, flow: Flow, grid: Grid, clusters: int, copies: dict[int, Region]) -> None:
        self.flow, self.grid, self.copies = flow, grid, copies
        warps = grid.cluster_size * grid.warps_per_block
        self.shape = clusters, warps, 32
        self.pitch = grid.shared_end + -grid.shared_end % 1024
        self.cluster = np.arange(clusters).reshape(-1, 1, 1)
        self.rank = np.arange(warps).reshape(1, -1, 1) // grid.warps_per_block
        self.local_pitch = grid.program.local_bytes + -grid.program.local_bytes % 32
        self.own: dict[int, Region] = {}
        #: The clusters that these can take over.
        self.unstarted: Iterator[int] = iter(())

    def shared_offsets(self, address: Array, own_block: bool = False) -> Any:
        rank = self.rank if own_block else (address >> RANK_SHIFT & 255) % self.grid.cluster_size
        return (self.cluster * self.grid.cluster_size + rank) * self.pitch + (address & _OFFSET)

    def _region(self, window: int) -> Region | None:
        if window in (WINDOWS["shared"], WINDOWS["local"]) and window not in self.own:
            size = self.shape[0] * self.grid.cluster_size * self.pitch
            if window == WINDOWS["local"]:
                size = int(np.prod(self.shape)) * self.local_pitch
            self.own[window] = Region.blank("", "", size)
        if window == WINDOWS["param"]:
            return self.grid.parameters
        return self.own.get(window) or self.copies.get(window) or self.grid.regions.get(window)

    def _places(
        self, values: Values, pointer: Pointer, width: int
    ) -> list[tuple[int, Array, Array]]:
        """For each window that the lanes point into: the offsets, and which of them are valid."""
        address = generic(values, pointer)
        windows, places = address >> WINDOW_BITS, []
        low, high = int(windows.min()), int(windows.max())
        for window in [low] if low == high else np.unique(windows).tolist():
            if (region := self._region(window)) is None:
                continue
            offsets = address - (window << WINDOW_BITS)
            if window == WINDOWS["shared"]:
                offsets = self.shared_offsets(offsets, pointer.space == "shared")
            elif window == WINDOWS["local"]:
                offsets = (
                    offsets + np.arange(np.prod(self.shape)).reshape(self.shape) * self.local_pitch
                )
            elif window != WINDOWS["param"]:
                offsets = address - memory.origin(window)
            valid = (
                (windows == window) & (offsets >= region.start) & (offsets + width <= region.end)
            )
            if valid.any():
                places.append((window, np.where(valid, offsets, region.start), valid))
        return places

    def _read(self, values: Values, pointer: Pointer, width: int, windows: set[int]) -> Array:
        """Zeros where a lane points at nothing, as the lanes outside the mask may."""
        data = np.zeros((1, 1, 1), UNIT[width])
        for window, offsets, valid in self._places(values, pointer, width):
            region = self._region(window)
            assert region
            windows.add(window)
            data = np.where(valid, region.units(width).take(offsets // width), data)
        return data

    def _write(self, values: Values, pointer: Pointer, data: Array, mask: Array) -> None:
        for window, offsets, valid in self._places(values, pointer, data.itemsize):
            if window in self.own:
                offsets, chosen, new = np.broadcast_arrays(offsets, valid & unpack(mask), data)
                self.own[window].units(data.itemsize)[offsets[chosen] // data.itemsize] = new[
                    chosen
                ]

    def access(self, site: Instruction, windows: set[int]) -> Compute | None:
        """Runs an access, and notes the `windows` that it loads. None for other instructions."""
        d = self.flow.decoder(site)
        if d.name in ("ld", "ldu"):
            return self._load(d, windows)
        if d.name == "st":
            return self._store(d)
        if d.name in ("atom", "red"):
            return self._atomic(d)
        if d.name == "clusterlaunchcontrol":
            return self._cancel(d) if d.opcode.startswith(CANCEL) else _query(d)
        if d.name == "cp" and "bulk" in d.modifiers:
            return self._bulk_copy(d)
        return self._copy(d, windows) if d.name == "cp" else None

    def _load(self, d: Decoder, windows: set[int]) -> Compute:
        pointer, (kind, count) = d.pointer(1, d.space()), vector_shape(d)
        results, width = _results(d, kind, count), count * TYPE_BITS[kind] // 8
        return lambda values, mask: results(values, self._read(values, pointer, width, windows))

    def _store(self, d: Decoder) -> Compute:
        pointer, data = d.pointer(0, d.space()), _operand(d, 1, *vector_shape(d))
        return lambda values, mask: self._write(values, pointer, data(values), mask)

    def _atomic(self, d: Decoder) -> Compute:
        name, returns = d.choose([*atomics.REDUCTIONS, "cas"]), int(d.name == "atom")
        pointer, (kind, count) = d.pointer(returns, d.space()), vector_shape(d)
        operand = _operand(d, 1 + returns, kind, count)
        results = _results(d, kind, count) if returns else None

        def run(values: Values, mask: Array) -> None:
            new = np.broadcast_to(operand(values), self.shape)
            found = np.broadcast_to(
                self._read(values, pointer, new.itemsize, set()), self.shape
            ).copy()
            for window, offsets, valid in self._places(values, pointer, new.itemsize):
                if name != "cas" and (region := self._writable(window)):
                    chosen = np.broadcast_to(valid & unpack(mask), self.shape)
                    place = Place(np.broadcast_to(offsets, self.shape)[chosen], new.itemsize)
                    combine = atomics.reduction(name, kind)
                    found[chosen] = atomics.update(region, place, combine, [new[chosen]])
            if results:
                results(values, found)

        return run

    def _cancel(self, d: Decoder) -> Compute:
        pointer, everyone = d.pointer(0, d.space()), "multicast::cluster::all" in d.modifiers

        def run(values: Values, mask: Array) -> None:
            shared, size = self._region(WINDOWS["shared"]), self.grid.cluster_size
            assert shared
            offsets = self.shared_offsets(generic(values, pointer), own_block=True)
            chosen = np.broadcast_to(unpack(mask), self.shape)
            for offset in np.broadcast_to(offsets, self.shape)[chosen].tolist():
                block, within = divmod(offset, self.pitch)
                blocks = block // size * size + np.arange(size) if everyone else block
                answer = launch_control.response(self.grid, next(self.unstarted, None))
                shared.units(16)[(blocks * self.pitch + within) // 16] = answer[0]

        return run

    def _writable(self, window: int) -> Region | None:
        original = self.grid.regions.get(window)
        if original and window not in self.copies and len(original.data) <= _MOST_COPIED_BYTES:
            self.copies[window] = Region("", "", original.data.copy(), original.start, original.end)
        return self.own.get(window) or self.copies.get(window)

    def _copy(self, d: Decoder, windows: set[int]) -> Compute:
        target, source, width = d.pointer(0, d.space()), d.pointer(1, d.space()), d.literal(2)

        def run(values: Values, mask: Array) -> None:
            if _is_table(self._region(int(generic(values, source).flat[0]) >> WINDOW_BITS)):
                self._write(values, target, self._read(values, source, width, windows), mask)

        return run

    def _bulk_copy(self, d: Decoder) -> Compute:
        target, source = d.pointer(0, "shared"), d.pointer(1, "generic")
        tiled = "tensor" in d.modifiers
        extras = coordinates_of(d, 1) if tiled else [d.source(2)]

        def run(values: Values, mask: Array) -> None:
            first = int(generic(values, source).flat[0])
            tensor, shared = (
                tensor_at(self.grid, first, d.opcode) if tiled else None,
                self._region(WINDOWS["shared"]),
            )
            region = tensor.region if tensor else self._region(first >> WINDOW_BITS)
            if not (shared and region and _is_table(region)):
                return
            chosen = np.broadcast_to(unpack(mask), self.shape)
            columns = [self.shared_offsets(generic(values, target), True), generic(values, source)]
            columns += [as_coordinate(values[slot]) for slot in extras]
            for to, address, *rest in zip(
                *(np.broadcast_to(c, self.shape)[chosen].tolist() for c in columns), strict=True
            ):
                try:
                    if tensor:
                        box = tensor.gather(tensor.window(np.array([rest]), False), 1)
                        shared.write(tensor.shared_place(to), box)
                    else:
                        at = address - memory.origin(address >> WINDOW_BITS)
                        shared.data[to : to + rest[0]] = region.data[at : at + rest[0]]
                except (FaultError, ValueError, IndexError):
                    continue  # A stray copy is the simulator's to report.

        return run


def _query(d: Decoder) -> Compute:
    results, dtype, answer = launch_control.query_operands(d)

    def run(values: Values, mask: Array) -> None:
        words = np.ascontiguousarray(values[answer])[..., None].view(np.uint32)
        values.update((slot, squeeze(words[..., n].astype(dtype))) for slot, n in results.items())

    return run


def _is_table(region: Region | None) -> bool:
    return region is not None and region.array is not None and region.array.dtype.name in _TABLES


def _operand(d: Decoder, operand: int, kind: str, count: int) -> Callable[[Values], Array]:
    first = len(d.site.reads)
    pack, slots = packer(d, operand, kind, count), d.site.reads[first:]

    def read(values: Values) -> Array:
        parts = np.broadcast_arrays(*(values[slot] for slot in slots))
        flat: Any = {slot: part.ravel() for slot, part in zip(slots, parts, strict=True)}
        return pack(flat).reshape(parts[0].shape)

    return read


def _results(d: Decoder, kind: str, count: int) -> Callable[[Values, Array], None]:
    unpack_into = unpacker(d, kind, count)

    def write(values: Values, data: Array) -> None:
        flat: Any = {}
        unpack_into(flat, data.ravel())
        values.update((slot, squeeze(part.reshape(data.shape))) for slot, part in flat.items())

    return write
