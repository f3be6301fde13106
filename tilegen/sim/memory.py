"""The address spaces, and the translation of a warp's addresses into places within them.

A generic address is a window number above 40 bits of offset. Each array has a window of its own
and sits in the middle of it, so an access that strays either way still names its array. A shared
address is `rank << 24 | offset`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from types import SimpleNamespace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilegen.sim import host_arrays
from tilegen.sim.lanes import FULL, UNIT, Array, common, first_lane, lanes_of, select, split

if TYPE_CHECKING:
    from tilegen.sim.decode import Instruction, Pointer
    from tilegen.sim.machine import Warp

WINDOW_BITS = 40
WINDOWS = {"shared": 1, "cluster": 1, "local": 2, "param": 3}
#: The windows below the first argument's cover the addresses of this process.
FIRST_ARGUMENT, FIRST_VARIABLE = 256, 8192
RANK_SHIFT = 24
SHARED_START = 1024  # CUDA reserves a block's first KiB.
_MIDDLE = 1 << WINDOW_BITS - 1
_SPACE_NAMES = {1: "cluster", 2: "local", 3: "param"}
#: A host address that is in no array is taken to have strayed from one that is this near.
_STRAY_BYTES = 1 << 16
_CACHED_PLACES = 50_000
_POISON = {size: np.full(size, 0xFF, np.uint8).view(UNIT[size]) for size in UNIT}
Journal: TypeAlias = list[tuple[Array, Array, Array]]
"""For each write: a view, an index into it, and the values that were there."""


def undo(journal: Journal, since: int = 0) -> None:
    """Takes back the writes after the first `since`."""
    while len(journal) > since:
        view, index, old = journal.pop()
        view[index] = old


def origin(window: int) -> int:
    """The address of a global region's byte 0."""
    return (window << WINDOW_BITS) + _MIDDLE


class FaultError(Exception):
    """A fault of the running instruction, or of `site`; the scheduler adds where it happened."""

    def __init__(
        self,
        message: str,
        lane: int | None = None,
        site: Instruction | None = None,
        warp: Warp | None = None,
        other: Instruction | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.lane, self.site, self.warp = message, lane, site, warp
        self.other = other
        """A second instruction that is involved."""


class Place:
    """The bytes that one access touches in a region: `width` aligned bytes at each of `offsets`.

    `lanes` names the lane behind each offset, and is None for an access by TMA or a tensor core.
    In shared and tensor memory, the clusters of a batch use the same offsets. Elsewhere `offsets`
    has those of each cluster in turn. Values always come cluster after cluster.
    """

    __slots__ = ("conflicts", "index", "lanes", "offsets", "ranks", "repeats", "width")

    def __init__(self, offsets: Array, width: int, lanes: Array | None = None) -> None:
        self.offsets, self.width, self.lanes = offsets, width, lanes
        self.index = offsets >> width.bit_length() - 1
        self.ranks: Sequence[int] = ()
        """The other blocks whose shared memory it lies in."""
        self.conflicts: int | None = None
        self.repeats: tuple[Array, Array] | None = None

    def repeated(self) -> tuple[Array, Array]:
        """Pairs of positions in `offsets`, an earlier and the next later, that name one run."""
        if self.repeats is None:
            ordered = np.sort(self.index)
            same = (ordered[1:] == ordered[:-1]).nonzero()[0]
            order = self.index.argsort(kind="stable") if len(same) else same
            self.repeats = order[same], order[same + 1]
        return self.repeats


class Region:
    """Bytes of one state space, of which `start` to `end` may be accessed."""

    def __init__(self, space: str, name: str, data: Array, start: int, end: int) -> None:
        self.space, self.name, self.data, self.start, self.end = space, name, data, start, end
        self.writable = space != "param"
        self.array: Array | None = None
        self.first_element = start
        self.journal: Journal | None = None
        self._units: dict[int, Array] = {}

    @classmethod
    def blank(cls, space: str, name: str, size: int, fill: int = 0) -> Region:
        data = np.zeros(size + -size % 32, np.uint8)
        if fill:
            data.fill(fill)
        return cls(space, name, data, 0, size)

    @classmethod
    def of_array(cls, name: str, array: Array) -> Region:
        """The bytes that a view spans, not copied, keeping their alignment modulo 256."""
        pointer = array.ctypes.data
        reach = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        low = pointer + sum(min(r, 0) for r in reach) if array.size else pointer
        high = pointer + sum(max(r, 0) for r in reach) + array.itemsize if array.size else pointer
        base = low - (low - _alignment_origin(array)) % 256
        size = high - base + (base - high) % 32
        data = _bytes_at(base, size) if array.size else np.zeros(size, np.uint8)
        region = cls("global", name, data, low - base, high - base)
        region.array, region.first_element = array, pointer - base
        region.writable = bool(array.flags.writeable)
        return region

    def units(self, width: int) -> Array:
        if width not in self._units:
            self._units[width] = self.data.view(UNIT[width])
        return self._units[width]

    def flat(self, place: Place) -> Array:
        """Where each value of `place` is in `units`."""
        return place.index

    def read(self, place: Place) -> Array:
        return self.units(place.width).take(place.index)

    def write(self, place: Place, values: Array) -> None:
        self.assign(self.units(place.width), place.index, values)

    def assign(self, view: Array, index: Array, values: Array) -> None:
        """`view[index] = values`, for a view of this region."""
        if not self.writable:
            raise FaultError(f"write to {self.name}, which is read-only\nPass a writable array.")
        if self.journal is not None:
            self.journal.append((view, index, view.take(index)))
        view[index] = values

    def require(self, low: int, high: int, lane: int | None = None) -> None:
        """Faults unless the bytes from `low` up to `high` may be accessed."""
        if low < self.start or high > self.end:
            offset = low if low < self.start else max(low, self.end)
            raise FaultError(
                f"stray access to {self.describe(offset)}\n{self._extent()} "
                "Check the index, or guard the access.",
                lane,
            )

    def _extent(self) -> str:
        array = self.array
        if array is None:
            return f"It has {self.end - self.start} bytes."
        return f"It is {array.dtype}{list(array.shape)}, spanning {self.end - self.start} bytes."

    def describe(self, offset: int) -> str:
        offset -= self.first_element
        array = self.array
        if array is None:
            return f"byte {offset} of {self.name}"
        element = offset // array.itemsize
        if array.flags.c_contiguous and array.ndim > 1 and 0 <= element < array.size:
            index = [int(i) for i in np.unravel_index(element, array.shape)]
            return f"element {index} of {self.name}"
        return f"element {element} of {self.name}"


def _alignment_origin(array: Array) -> int:
    """The host address from which the array's alignment is counted.

    NumPy aligns an allocation to 16 bytes where CUDA gives 256, so the allocation's start counts
    as aligned, unless the array's true address is the better aligned.
    """
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    start, pointer = owner.ctypes.data, array.ctypes.data
    if start % 16 or math.gcd(pointer, 256) >= math.gcd(pointer - start, 256):
        return 0
    return start


def _bytes_at(address: int, size: int) -> Array:
    """Shows raw memory to NumPy. The region keeps its owner alive."""
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class SharedRegion(Region):
    """The shared memory of each cluster of a batch: rank r's address a is at `r * pitch + a`."""

    def __init__(
        self, batch: int, ranks: int, end: int, names: Mapping[str, range], fill: int
    ) -> None:
        self.pitch, self.names = end + -end % 1024, names
        """`names` has the addresses of each variable or buffer; buffers may overlap."""
        self.batch, self.size = batch, ranks * self.pitch
        data = np.full(batch * self.size, fill, np.uint8)
        super().__init__("shared", "shared memory", data, SHARED_START, end)
        self._rows = {width: self.units(width).reshape(batch, -1) for width in UNIT}

    def flat(self, place: Place) -> Array:
        starts = np.arange(self.batch) * (self.size // place.width)
        return np.ravel(starts[:, None] + place.index)

    def read(self, place: Place) -> Array:
        return self._rows[place.width].take(place.index, 1).ravel()

    def write(self, place: Place, values: Array) -> None:
        if self.batch == 1:
            self.units(place.width)[place.index] = values
        else:
            self.units(place.width).put(self.flat(place), values)

    def poison(self, place: Place) -> None:
        self.write(place, _POISON[place.width])

    def describe(self, offset: int) -> str:
        several = self.size > self.pitch and 0 <= offset < self.size
        rank, address = divmod(offset, self.pitch) if several else (0, offset)
        places = [
            f"byte {address - at.start} of {n}" for n, at in self.names.items() if address in at
        ]
        where = f"{' or '.join(places)} in" if places else f"byte {address - self.start} of"
        return f"{where} shared memory" + f" of cluster rank {rank}" * several


def shared_offset(warp: Warp, address: int, space: str, size: int, align: int) -> tuple[int, int]:
    """The rank and the offset in the cluster's region of one shared address."""
    if space == "generic":
        if address >> WINDOW_BITS != WINDOWS["shared"]:
            raise FaultError(f"the generic address {address:#x} is not in shared memory")
    elif space not in ("shared", "cluster"):
        raise FaultError(f"the address is in {space} memory, not in shared memory")
    rank, offset = divmod(address & FULL, 1 << RANK_SHIFT)
    region = warp.cluster.shared
    if space == "shared" and rank == 0:
        rank = warp.block.rank
    if rank >= warp.grid.cluster_size or (space == "shared" and rank != warp.block.rank):
        raise FaultError(
            f"stray access to shared address {address & FULL:#x}\nIt is outside this "
            f"{'block' if space == 'shared' else 'cluster'}. Check the index."
        )
    if offset < region.start or offset + size > region.end:
        raise FaultError(
            f"stray access to byte {offset - region.start} of shared memory, with {size} bytes\n"
            f"The block has {region.end - region.start} bytes. Check the index, or guard it."
        )
    if offset % align:
        raise _misaligned(region, rank * region.pitch + offset, align, None)
    return rank, rank * region.pitch + offset


def _is_hosts(address: int) -> bool:
    window = address >> WINDOW_BITS
    return address >= _STRAY_BYTES and window < FIRST_ARGUMENT and window not in _SPACE_NAMES


def _from_host(warp: Warp, addresses: Array) -> Array:
    """Addresses of this process as the simulator's. Any others stay as they are."""
    grid = warp.grid
    for is_last_try in (False, True):
        arrays = {w: r for w, r in grid.regions.items() if r.array is not None}
        bases = np.array([region.data.ctypes.data for region in arrays.values()], np.int64)
        starts, ends = np.array([[r.start, r.end - 1] for r in arrays.values()]).reshape(-1, 2).T
        offsets = addresses.astype(np.int64)[:, None] - bases
        gaps = np.maximum(starts - offsets, offsets - ends).clip(0)
        if is_last_try or (arrays and not gaps.min(1).any()):
            break
        _map_host_arrays(warp, list(arrays.values()))
    if not arrays:
        return addresses
    nearest = gaps.argmin(1)
    origins = np.array([origin(window) for window in arrays])[nearest]
    moved = (origins + offsets[np.arange(len(offsets)), nearest]).astype(np.uint64)
    return np.where(gaps.min(1) < _STRAY_BYTES, moved, addresses)


def _map_host_arrays(warp: Warp, mapped: list[Region]) -> None:
    grid = warp.grid
    scalars = [np.array(value) for value in grid.launch.args if isinstance(value, np.generic)]
    arrays = [region.array for region in mapped if region.array is not None]
    known = {byte_bounds(array) for array in arrays}
    for array in host_arrays.pointed_at(arrays + scalars):
        if byte_bounds(array) not in known:
            region = Region.of_array(f"the array at {array.ctypes.data:#x}", array)
            region.journal = grid.journal if grid.undoable else None
            grid.regions[FIRST_ARGUMENT + len(grid.regions)] = region
            if grid.record:
                grid.record.watch([region])


def global_offset(warp: Warp, address: int, lane: int | None = None) -> tuple[Region, int]:
    """The region that a global or generic address points into, and the offset there."""
    if _is_hosts(address):
        address = int(_from_host(warp, np.array([address], np.uint64))[0])
    window = address >> WINDOW_BITS
    if window == WINDOWS["param"]:
        return warp.grid.parameters, address - (window << WINDOW_BITS)
    region = warp.grid.regions.get(window)
    if region is None:
        what = "a null pointer" if address < 1 << 32 else "an address in no array"
        raise FaultError(
            f"stray access through {what} ({address:#x})\n"
            "Check the arguments, and that the index was initialised and did not overflow.\n"
            "An address in a table must be that of a NumPy array or a CPU tensor that is alive.",
            lane,
        )
    return region, address - origin(window)


def global_offsets(warp: Warp, pointer: Pointer, lane: int) -> tuple[Region, Array]:
    """The region that one lane points into, and its offset there in each cluster."""
    addresses = warp.registers[pointer.slot][lane::32] + np.uint64(pointer.offset % (1 << 64))
    if _is_hosts(int(addresses.min())):
        addresses = _from_host(warp, addresses)
    common(addresses >> WINDOW_BITS, warp.batch)
    region, first = global_offset(warp, int(addresses[0]), lane)
    return region, (addresses - addresses[0]).view(np.int64) + first


def _misaligned(region: Region, offset: int, align: int, lane: int | None) -> FaultError:
    return FaultError(
        f"misaligned access to {region.describe(offset)}\nThe address must be a multiple of "
        f"{align} bytes, but is {offset % align} beyond one. Align the data or narrow the access.",
        lane,
    )


def locate(
    warp: Warp, pointer: Pointer, width: int, mask: int, size: int | None = None
) -> list[tuple[Region, Place]]:
    """Where the lanes of `mask` point. Each needs alignment `width`, and `size` valid bytes."""
    slot, offset, space = pointer
    addresses = warp.registers[slot]
    if space in ("shared", "cluster"):
        return [(warp.cluster.shared, _shared_place(warp, addresses, offset, space, width, mask))]
    if space in ("local", "param"):
        return [_private_place(warp, addresses, offset, space, width, mask)]
    if offset:
        addresses = addresses + np.uint64(offset % (1 << 64))
    lanes = lanes_of(mask)
    active = select(addresses, lanes)
    low, high = _extremes(active)
    if low >> WINDOW_BITS == high >> WINDOW_BITS and _is_hosts(low):
        active, addresses = _from_host(warp, active), np.zeros((warp.batch, 32), np.uint64)
        addresses[:, lanes] = active.reshape(warp.batch, -1)
        addresses, (low, high) = addresses.ravel(), _extremes(active)
    if low >> WINDOW_BITS != high >> WINDOW_BITS:
        parts = split(warp.control(addresses >> np.uint64(WINDOW_BITS), mask), mask)
        return [found for _, part in parts for found in locate(warp, pointer, width, part, size)]
    inner = _SPACE_NAMES.get(low >> WINDOW_BITS) if space == "generic" else None
    if inner == "cluster":
        return [(warp.cluster.shared, _shared_place(warp, addresses, 0, inner, width, mask))]
    if inner:
        return [_private_place(warp, addresses, 0, inner, width, mask)]
    region, first = global_offset(warp, low, first_lane(mask))
    offsets = active.astype(np.int64, copy=False) + (first - low)
    size = size or width
    if first < region.start or first + high - low + size > region.end or _ragged(offsets, width):
        _verify(region, offsets, lanes, width, size)
    return [(region, Place(offsets, width, lanes))]


def _extremes(values: Array) -> tuple[int, int]:
    """For one warp, Python finds them faster than NumPy does."""
    if len(values) > 32:
        return int(values.min()), int(values.max())
    few = values.tolist()
    return min(few), max(few)


def _ragged(offsets: Array, width: int) -> bool:
    return width > 1 and bool(np.count_nonzero(offsets & width - 1))


def _verify(region: Region, offsets: Array, lanes: Array, width: int, size: int) -> None:
    for lane, offset in zip(cycle(lanes.tolist()), offsets.tolist()):
        region.require(offset, offset + size, lane)
        if offset % width:
            raise _misaligned(region, offset, width, lane)


def _private_place(
    warp: Warp, addresses: Array, offset: int, space: str, width: int, mask: int
) -> tuple[Region, Place]:
    region, lanes = warp.local if space == "local" else warp.grid.parameters, lanes_of(mask)
    offsets = (select(addresses, lanes).astype(np.int64) + (offset & FULL)) & FULL
    if _extremes(offsets)[1] + width > region.end or _ragged(offsets, width):
        _verify(region, offsets, lanes, width, width)
    if space == "local":
        threads = 32 * warp.batch
        offsets += select(np.arange(threads), lanes) * (len(region.data) // threads)
    return region, Place(offsets, width, lanes)


def _shared_place(
    warp: Warp, addresses: Array, offset: int, space: str, width: int, mask: int
) -> Place:
    """Cached, since loops and blocks repeat the same few patterns."""
    rank, cache, addresses = warp.block.rank, warp.grid.places, warp.control(addresses, mask)
    key = addresses.tobytes(), offset, space, width, mask, rank
    place = cache.get(key)
    if place is not None:
        return place
    lanes, region = lanes_of(mask), warp.cluster.shared
    active = (addresses[lanes].astype(np.int64) + (offset & FULL)) & FULL
    offsets, values, ranks = active - (rank << RANK_SHIFT), active.tolist(), {rank}
    low, high = (value - (rank << RANK_SHIFT) for value in (min(values), max(values)))
    if low >= region.start and high + width <= region.end and not _ragged(offsets, width):
        offsets += rank * region.pitch
    else:
        for n, address in enumerate(values):
            try:
                owner, offsets[n] = shared_offset(warp, address, space, width, width)
            except FaultError as fault:
                fault.lane = int(lanes[n])
                raise
            ranks.add(owner)
    if len(cache) > _CACHED_PLACES:
        cache.clear()
    place = cache[key] = Place(offsets, width, lanes)
    place.ranks = sorted(ranks - {rank})
    return place


def read(warp: Warp, site: Instruction, region: Region, place: Place) -> Array:
    """The values at a place, as a read by the lanes that the checker hears of."""
    if warp.check:
        warp.check.load(warp, site, region, place)
    return region.read(place)


def write(warp: Warp, site: Instruction, region: Region, place: Place, values: Array) -> None:
    """Stores values at a place, as a write by the lanes that the checker hears of."""
    if warp.check:
        warp.check.store(warp, site, region, place, values)
    region.write(place, values)


def load(warp: Warp, site: Instruction, pointer: Pointer, width: int, mask: int) -> Array:
    """`width` bytes for each lane; lanes outside `mask` get zeros."""
    result = None
    for region, place in locate(warp, pointer, width, mask):
        values = read(warp, site, region, place)
        if len(values) == 32 * warp.batch:
            return values
        if result is None:
            result = np.zeros((warp.batch, 32), UNIT[width])
        result[:, place.lanes] = values.reshape(warp.batch, -1)
    assert result is not None
    return result.ravel()


def store(warp: Warp, site: Instruction, pointer: Pointer, values: Array, mask: int) -> None:
    """Writes one element of `values` for each lane of `mask`."""
    warp.grid.progress += 1
    for region, place in locate(warp, pointer, values.itemsize, mask):
        assert place.lanes is not None
        write(warp, site, region, place, select(values, place.lanes))
