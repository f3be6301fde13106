"""Tiles in tensor memory, and moving them to and from registers or from shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from tilegen.emitters.asm import Address, Out
from tilegen.emitters.builder import Builder
from tilegen.emitters.storage import Fragment
from tilegen.hardware.descriptors import Tcgen05Descriptor
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.expr import Expr, as_expr, cast, const
from tilegen.ir.nodes import Size
from tilegen.layout.core import LANE, REG, TMEM_COLUMN, TMEM_LANE, WARP, Digit, Layout

#: Registers in one transfer. More would tie up registers that the next could already be freeing.
_MOST_WORDS = 32


class TensorTile:
    def __init__(self, base: Expr, dtype: str, layout: Layout) -> None:
        self.base, self.layout, self.bits = base, layout, packed_bits(dtype)

    def column(self, indices: Sequence[Size]) -> Size:
        return self.layout.locate(*indices).get(TMEM_COLUMN, 0) * self.bits // 32

    def address(self, indices: Sequence[Expr]) -> Expr:
        """`lane << 16 | column` (PTX ISA 9.7.16.1.1)."""
        indices = [cast(index, "int32") for index in indices]
        lane = self.layout.locate(*indices).get(TMEM_LANE, 0)
        return self.base + lane * (1 << 16) + self.column(indices)


def copy_chunk(out: Builder, address: Expr, source_units: Expr) -> None:
    """Copy 512 bytes of scales to four columns. The source's address counts units of 16 bytes."""
    high = const(Tcgen05Descriptor(0, 0, 128).encode() >> 32, "uint32")
    descriptor = out.value("mov.b64", "uint64", [source_units, high])
    out.ptx(f"tcgen05.cp.cta_group::{out.cta_group}.32x128b.warpx4", Address(address), descriptor)


def register_layout(layout: Layout, dtype: str, warps: int) -> Layout:
    """The register layout that `tcgen05.ld` gives a tile, with one thread for each TMEM lane.

    Several warpgroups divide the columns among them, and so do the halves of a warp if the tile
    fills only 16 of its lanes. Warps whose lanes the tile leaves empty hold padding.
    """

    def convert(digit: Digit) -> list[Digit]:
        extent, stride, axis = digit
        if axis == TMEM_COLUMN:
            return [Digit(extent, stride, REG)]
        inside = max(min(extent, WARP_THREADS // stride), 1)
        outside = Digit(extent // inside, stride * inside // WARP_THREADS, WARP)
        return [outside, Digit(inside, stride, LANE)]

    dims = [[new for digit in dim for new in convert(digit)] for dim in layout.dims]
    replicas = [new for digit in layout.replicas for new in convert(digit)]
    partial = Layout(dims, replicas)
    rows = next((d for d, _, digit in layout.digits() if digit.axis == TMEM_LANE), 0)
    quarters = partial.extent(WARP)
    dims[rows].insert(0, Digit(4 // quarters, quarters, WARP))
    lanes = partial.extent(LANE)
    for threads in (Digit(warps // 4, 4, WARP), Digit(WARP_THREADS // lanes, lanes, LANE)):
        if not _share_columns(dims, threads, 32 // packed_bits(dtype)):
            replicas.append(threads)
    return Layout(dims, replicas, shape=layout.shape).compact()


def _share_columns(dims: list[list[Digit]], threads: Digit, per_word: int) -> bool:
    """Give the highest part of the registers' digits to `threads`, if whole words are left."""
    places = [(dim, i) for dim in dims for i, x in enumerate(dim) if x.axis == REG and x.extent > 1]
    if not places:
        return False
    dim, place = max(places, key=lambda at: at[0][at[1]].stride)
    extent, stride, _ = dim[place]
    left, uneven = divmod(extent, threads.extent)
    if uneven or (stride < per_word * 2 and left % per_word):
        return False
    dim[place : place + 1] = threads, Digit(left, stride, REG)
    return True


def transfer(
    out: Builder, tile: TensorTile, starts: Sequence[Expr], fragment: Fragment, *, load: bool
) -> None:
    """Move a region to or from a fragment that has its `register_layout`, and wait for that."""
    spans = (d.extent * d.stride for *_, d in fragment.layout.digits() if d.axis == WARP)
    # Of warpgroups that hold the same elements, one stores them.
    repeated = not load and out.team.warps > 4 and max(spans, default=1) <= 4
    with out.when(out.warp < 4) if repeated else nullcontext():
        _move(out, tile, starts, fragment, load=load)
        out.ptx(f"tcgen05.wait::{'ld' if load else 'st'}.sync.aligned")


def _move(
    out: Builder, tile: TensorTile, starts: Sequence[Expr], fragment: Fragment, *, load: bool
) -> None:
    layout, words = fragment.layout, fragment.words()
    columns = [tile.column(layout.element(reg=i * fragment.per_word)) for i in range(len(words))]
    # A 16-bit accumulator has one element to a column, which the transfer packs in pairs.
    sparse = fragment.per_word == 2 and tile.column(layout.element(reg=1)) == 1
    step, packing = (2, ".pack::16b" if load else ".unpack::16b") if sparse else (1, "")
    own = tile.column([as_expr(index) for index in layout.element(warp=out.warp // 4 * 4)])
    quarter = out.warp % 4 * (WARP_THREADS << 16)
    base = out.let(tile.address(starts) + own + quarter, "tmem")
    # With 16 lanes to a warp, an operand says how many columns on its upper half starts.
    halves = tile.layout.locate(*layout.element(lane=16)).get(TMEM_LANE, 0) == 0
    split = [tile.column(layout.element(lane=16))] if halves else []
    first = 0
    while first < len(words):
        count = _MOST_WORDS
        while columns[first : first + count] != [columns[first] + i * step for i in range(count)]:
            count //= 2
        shape = f"sync.aligned.{'16x32bx2' if halves else '32x32b'}.x{count}{packing}.b32"
        part, address = words[first : first + count], Address(base + columns[first])
        if load:
            out.ptx(f"tcgen05.ld.{shape}", Out(part), address, *split)
        else:
            out.ptx(f"tcgen05.st.{shape}", address, *split, part)
        first += count
