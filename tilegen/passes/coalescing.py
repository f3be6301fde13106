"""The layout for a loop or a fragment that nothing else decides: wide and coalesced accesses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod

from tilegen.emitters.scalars import packed_bits
from tilegen.emitters.storage import VECTOR_BITS, global_run, power_dividing
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.effects import accesses
from tilegen.ir.expr import variables_in
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Parallel
from tilegen.layout.core import LANE, REG, WARP, Layout

#: Global memory moves in sectors of this size.
_SECTOR_BITS = 256


def coalesced(loop: Parallel, warps: int, facts: Facts) -> Layout:
    """Neighbouring lanes take neighbouring vectors of the access that moves the most memory."""
    inner, width, bits, best = len(loop.vars) - 1, 0, 32, (-1, 0, 0)
    for access in accesses(loop):
        buffer = access.region.buffer
        if buffer.scope not in ("global", "shared"):
            continue
        size = packed_bits(buffer.dtype)
        dim, run = len(buffer.shape) - 1, VECTOR_BITS // size
        if buffer.scope == "global":
            dim, run = global_run(buffer, facts)
        used = set().union(*map(variables_in, access.region.starts))
        moving = [d for d, var in enumerate(loop.vars) if loop.extents[d] > 1 and var in used]
        along = [d for d in moving if loop.vars[d] in variables_in(access.region.starts[dim])]
        weight = prod(loop.extents[d] for d in moving), buffer.scope == "global", -size
        if along and weight > best:
            inner, bits, best = along[-1], size, weight
            width = 1 if access.atomic and buffer.scope == "shared" else run
    return spread(loop.extents, warps, inner, width or 4, bits)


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

    def cost(choice: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[object, ...]:
        lanes, across = choice
        threads = [a * b for a, b in zip(lanes, across, strict=True)]
        repeats = [-(-size // count) for size, count in zip(sizes, threads, strict=False)]
        wasteful = lanes[0] < sizes[0] and lanes[0] * width * bits < _SECTOR_BITS
        padded = prod(repeats) * prod(threads[:-1])
        return prod(repeats) * (4 if wasteful else 1), padded, [-n for n in lanes], across

    choices = [
        (lanes, across)
        for lanes in _factorings(WARP_THREADS, sizes)
        for across in _factorings(warps, [-(-s // n) for s, n in zip(sizes, lanes, strict=False)])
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
