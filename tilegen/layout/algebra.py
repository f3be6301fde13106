"""Cutting layouts apart and putting them together, digit by digit."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from tilegen.layout.core import LANE, REG, TMEM_COLUMN, WARP, Digit, Layout
from tilegen.layout.tmem import tmem_columns


def split(digits: Sequence[Digit], weight: int) -> tuple[list[Digit], list[Digit]] | None:
    """The digits of `index // weight` and of `index % weight`, if `weight` divides them so."""
    high = list(digits)
    low: list[Digit] = []
    while weight > 1:
        if not high:
            return None
        extent, stride, axis = digit = high.pop()
        if weight % extent == 0:
            weight //= extent
        elif extent % weight == 0:
            high.append(Digit(extent // weight, stride * weight, axis))
            digit, weight = Digit(weight, stride, axis), 1
        else:
            return None
        low.insert(0, digit)
    return high, low


def lowest(digits: Sequence[Digit], count: int) -> tuple[list[Digit], list[Digit]]:
    """The digits left over, and the fewest that span the indices below `count`."""
    for place in reversed(range(len(digits))):
        extent, stride, axis = digits[place]
        needed = -(-count // prod(digit.extent for digit in digits[place + 1 :]))
        if needed <= extent:
            if axis in (LANE, WARP):  # Every thread must keep a part, if only as a replica.
                needed = next(d for d in range(needed, extent + 1) if extent % d == 0)
            rest = Digit(extent // needed, stride * needed, axis)
            return [*digits[:place], rest], [Digit(needed, stride, axis), *digits[place + 1 :]]
    return [], list(digits)


def corner(layout: Layout, extents: Sequence[int]) -> Layout:
    """The layout of the box at the origin. Threads that hold none of it become replicas."""
    cuts = [lowest(dim, extent) for dim, extent in zip(layout.dims, extents, strict=True)]
    idle = [digit for rest, _ in cuts for digit in rest if digit.axis in (LANE, WARP)]
    kept = [digits for _, digits in cuts]
    return Layout(kept, [*layout.replicas, *idle], layout.swizzle, extents).compact()


def for_fewer_warps(layout: Layout, warps: int) -> Layout | None:
    """The same loop, with the work of any further warps done in turn by the first so many."""
    registers = layout.extent(REG)

    def folded(digit: Digit) -> list[Digit] | None:
        nonlocal registers
        extent, stride, axis = digit
        kept = min(extent, max(warps // stride, 1))
        if axis != WARP or kept == extent:
            return [digit]
        if extent % kept or (kept > 1 and warps % stride):
            return None
        turns, registers = Digit(extent // kept, registers, REG), registers * (extent // kept)
        return [turns, Digit(kept, stride, WARP)]

    dims = [[folded(digit) for digit in dim] for dim in (*layout.dims, layout.replicas)]
    if any(None in dim for dim in dims):
        return None
    *flat, replicas = ([new for digits in dim for new in digits or ()] for dim in dims)
    result = Layout(flat, [d for d in replicas if d.axis != REG], shape=layout.shape).compact()
    return result if covers_threads(result, warps) else None


def side_by_side(layout: Layout, counts: Sequence[int], bits: int) -> Layout:
    """Repeat a tile of `bits`-bit elements along the columns of tensor memory."""
    step = tmem_columns(layout, bits) * 32 // bits
    dims = [
        [(count, step * prod(counts[i + 1 :]), TMEM_COLUMN), *dim]
        for i, (count, dim) in enumerate(zip(counts, layout.dims, strict=True))
    ]
    shape = [size * count for size, count in zip(layout.shape, counts, strict=True)]
    return Layout(dims, layout.replicas, shape=shape)


def replica_count(layout: Layout) -> int:
    return prod(digit.extent for digit in layout.replicas)


def everywhere(shape: Sequence[int], warps: int) -> Layout:
    """The layout in which every thread holds every element."""
    return Layout(Layout.dense(shape, REG).dims, [(32, 1, LANE), (warps, 1, WARP)])


def covers_threads(layout: Layout, warps: int) -> bool:
    """Whether the digits number the lanes, `warps` warps and the registers without gaps."""
    digits = [*(digit for *_, digit in layout.digits()), *layout.replicas]
    for axis, count in ((LANE, 32), (WARP, warps), (REG, layout.extent(REG))):
        reached = 1
        for extent, stride, _ in sorted(
            (d for d in digits if d.axis == axis), key=lambda d: d.stride
        ):
            reached = reached * extent if stride == reached else 0
        if reached != count:
            return False
    return all(digit.axis in (LANE, WARP, REG) for digit in digits)
