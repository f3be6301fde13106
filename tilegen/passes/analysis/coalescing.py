"""The layout for a loop or a fragment that nothing else decides: wide and coalesced accesses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tilegen.emitters.storage import VECTOR_BITS, global_run, power_dividing
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import SECTOR_BYTES
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.effects import accesses, touched, writes
from tilegen.ir.expr import variables_in
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Parallel
from tilegen.layout.core import LANE, REG, WARP, Layout
from tilegen.layout.shared import PADDED_RUN

#: The most elements that a thread transposes at once.
_LARGEST_BOX = 64
#: Another loop over the same elements, and for each of its dimensions, that of the first loop.
Link = tuple[Parallel, Sequence[int]]


class _Stream(NamedTuple):
    """An access whose neighbouring elements belong to neighbouring iterations."""

    weight: tuple[int, bool, int]
    #: The loop's dimension that it runs along, the widest vector, and the size of an element.
    dim: int
    width: int
    bits: int


def _streams(loop: Parallel, facts: Facts) -> Iterator[_Stream]:
    for access in accesses(loop):
        buffer = access.region.buffer
        if buffer.scope not in ("global", "shared"):
            continue
        bits = packed_bits(buffer.dtype)
        dim, run = len(buffer.shape) - 1, 1 if access.atomic else VECTOR_BITS // bits
        if buffer.scope == "global":
            dim, run = global_run(buffer, facts, trusted=True)
        # An iteration may move a vector by itself, as cp.async does.
        run = max(run // access.region.extents[dim], 1)
        bits = min(bits * access.region.extents[dim], VECTOR_BITS)
        used = set().union(*map(variables_in, access.region.starts))
        moving = [d for d, var in enumerate(loop.vars) if loop.extents[d] > 1 and var in used]
        along = [d for d in moving if loop.vars[d] in variables_in(access.region.starts[dim])]
        weight = prod(loop.extents[d] for d in moving), buffer.scope == "global", -bits
        if along:
            yield _Stream(weight, along[-1], run, bits)


def coalesced(loop: Parallel, warps: int, facts: Facts, linked: Iterable[Link] = ()) -> Layout:
    """Neighbouring lanes take neighbouring vectors of the access that moves the most memory.

    `linked` are loops that will take this one's layout. They count only if they transpose.
    """
    if any(tile.packed and tile.scope == "shared" for tile in writes(loop)):
        # Whole runs, however few threads that leaves work for, since their elements share bytes.
        return spread(loop.extents, warps, len(loop.vars) - 1, PADDED_RUN, 1)
    streams = sorted(_streams(loop, facts), key=lambda stream: stream.weight, reverse=True)
    if not streams:
        return spread(loop.extents, warps, len(loop.vars) - 1, 4, 32)
    main = streams[0]
    further = (s._replace(dim=dims[s.dim]) for each, dims in linked for s in _streams(each, facts))
    # Idle warps would load a fragment again, and take registers from a tile's other loops.
    scopes = {buffer.scope for buffer in touched(loop)}
    busy = warps if "fragment" in scopes else max(warps // 2, 1) if "shared" in scopes else 1
    for other in (*streams, *further):
        transposed = other.dim != main.dim and other.weight[0] == main.weight[0]
        if transposed and (layout := _crossed(loop.extents, warps, busy, main, other)):
            return layout
    return spread(loop.extents, warps, main.dim, main.width, main.bits)


def in_turns(loop: Parallel, warps: int, facts: Facts) -> Layout | None:
    """Threads take vectors in turn, in row-major order; None if that is not made of digits.

    An author who does without barriers counts on this order, to read only what the thread wrote.
    """
    if not loop.vars or any(tile.packed for tile in writes(loop)):
        return None
    last = len(loop.vars) - 1
    widths = [stream.width if stream.dim == last else 1 for stream in _streams(loop, facts)]
    width = power_dividing(min(widths, default=1), loop.extents[last])
    while width > 1 and prod(loop.extents) % (width * WARP_THREADS * warps):
        width //= 2
    left, strides = {REG: width, LANE: WARP_THREADS, WARP: warps}, {REG: 1, LANE: 1, WARP: 1}
    dims: list[list[tuple[int, int, str]]] = []
    for size in reversed(loop.extents):
        dims.insert(0, [])
        for axis in (REG, LANE, WARP, None):
            count = min(size, left[axis]) if axis else size
            if size % count or (axis and left[axis] % count):
                return None
            dims[0].insert(0, (count, strides[axis or REG], axis or REG))
            size, strides[axis or REG] = size // count, strides[axis or REG] * count
            if axis:
                left[axis] //= count
    return Layout(dims) if left[LANE] == left[WARP] == 1 else None


def _crossed(
    shape: tuple[int, ...], warps: int, busy: int, main: _Stream, other: _Stream
) -> Layout | None:
    """For a transposition: each thread takes a box, which is vectors to both accesses.

    The eight lanes that shared memory serves together lie side by side for `other`, so they meet
    no bank twice. The four groups of eight lie side by side for `main`, and fill its sectors.
    Vectors are narrowed only to have work for `busy` warps: fewer warps have as much in flight.
    """
    if shape[main.dim] % (4 * main.width) and main.width * main.bits == VECTOR_BITS:
        main = main._replace(width=max(main.width // 2, 1))
    if shape[main.dim] % (4 * main.width) or shape[other.dim] % 8:
        return None
    depth = power_dividing(min(other.width, _LARGEST_BOX // main.width), shape[other.dim] // 8)
    while depth * other.bits > 32 and prod(shape) < main.width * depth * WARP_THREADS * busy:
        depth //= 2
    dims: list[list[tuple[int, int, str]]] = [[] for _ in shape]
    dims[main.dim] = [(4, 8, LANE), (main.width, 1, REG)]
    dims[other.dim] = [(8, 1, LANE), (depth, main.width, REG)]
    one = Layout(dims)
    counts = [size // part for size, part in zip(shape, one.shape, strict=True)]
    exact = (
        (*across, idle)
        for *across, idle in _factorings(warps, counts)
        if all(count % n == 0 for count, n in zip(counts, across, strict=True))
    )
    *across, idle = min(exact, key=lambda choice: choice[-1])
    repeats = [count // n for count, n in zip(counts, across, strict=True)]
    return Layout(one.tile(WARP, across).tile(REG, repeats).dims, [(idle, prod(across), WARP)])


@lru_cache(maxsize=1024)
def spread(shape: tuple[int, ...], warps: int, inner: int, width: int, bits: int) -> Layout:
    """Vectors of up to `width` elements along `inner`, over threads with the least padding."""
    if not shape:
        return Layout([], [(WARP_THREADS, 1, LANE), (warps, 1, WARP)])
    width = power_dividing(width, shape[inner])
    while width > 1 and prod(shape) < width * WARP_THREADS * warps and width * bits > 32:
        width //= 2
    order = [inner, *(dim for dim in reversed(range(len(shape))) if dim != inner)]
    sizes = [shape[dim] // (width if dim == inner else 1) for dim in order]

    # Of very many dimensions, the inner ones already have work for every thread.
    enough = (n for n in range(4, len(sizes)) if prod(sizes[:n]) >= 4 * WARP_THREADS * warps)
    count = next(enough, len(sizes))
    dealt = [size if place < count else 1 for place, size in enumerate(sizes)]

    def cost(choice: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[object, ...]:
        lanes, across = choice
        threads = [a * b for a, b in zip(lanes, across, strict=True)]
        repeats = [-(-size // count) for size, count in zip(sizes, threads, strict=False)]
        wasteful = lanes[0] < sizes[0] and lanes[0] * width * bits < 8 * SECTOR_BYTES
        padded = prod(repeats) * prod(threads[:-1])
        return prod(repeats) * (4 if wasteful else 1), padded, [-n for n in lanes], across

    choices = [
        (lanes, across)
        for lanes in _factorings(WARP_THREADS, dealt)
        for across in _factorings(warps, [-(-s // n) for s, n in zip(dealt, lanes, strict=False)])
    ]
    lanes, across = min(choices, key=cost)
    dims: list[list[tuple[int, int, str]]] = [[] for _ in shape]
    registers = width
    for place, (dim, size) in enumerate(zip(order, sizes, strict=True)):
        repeats = -(-size // (lanes[place] * across[place]))
        dims[dim] = [
            (repeats, registers, REG),
            (across[place], prod(across[:place]), WARP),
            (lanes[place], prod(lanes[:place]), LANE),
            (width if dim == inner else 1, 1, REG),
        ]
        registers *= repeats
    replicas = [(lanes[-1], prod(lanes[:-1]), LANE), (across[-1], prod(across[:-1]), WARP)]
    return Layout(dims, replicas, shape=shape)


def _factorings(count: int, sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Ways to deal `count` threads to the sizes; the last factor is what is left as replicas."""
    if not sizes:
        yield (count,)
        return
    for factor in range(1, min(count, 2 * sizes[0] - 1) + 1):
        if count % factor == 0:
            yield from ((factor, *rest) for rest in _factorings(count // factor, sizes[1:]))
