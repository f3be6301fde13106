"""Copies between a tensor and a shared tile by TMA (`cp.async.bulk.tensor`).

`plan_tma` finds the tensor map and cuts the tile into boxes, one for each instruction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from tvm import ir, tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.barriers import cluster_rank, expect_bytes, in_block
from tilegen.emitters.builder import Builder, TensorMapRecipe, c_name
from tilegen.emitters.storage import address_of, memory_of, strides_of
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.expr import Expr, as_expr, cast, conjunction, const, constant, widened
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Copy, Region
from tilegen.layout.core import Layout
from tilegen.layout.shared import swizzle_mode

#: The limits of cuTensorMapEncodeTiled.
_MOST_DIMS, _LONGEST_BOX, _GRAIN_BITS = 5, 256, 128
#: Where an unswizzled box may start in shared memory (PTX ISA 9.7.9.25.5.2).
_SHARED_ALIGNMENT_BYTES = 128
#: More instructions than this for one tile would be slower than cp.async.
_MOST_BOXES = 32


@dataclass(frozen=True)
class TmaPlan:
    recipe: TensorMapRecipe
    #: For each instruction, what it adds to the corner in the tensor and in the tile.
    boxes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
    size_bytes: int
    #: What must hold of the run-time sizes.
    condition: Expr

    def __str__(self) -> str:
        return f"by TMA, {len(self.boxes)} x {self.recipe.box}"


def plan_tma(tensor: Region, tile: Region, layout: Layout, facts: Facts) -> TmaPlan | str:
    """How TMA moves a region to or from a tile with that layout; or why it cannot."""
    buffer, bits = tensor.buffer, packed_bits(tensor.buffer.dtype)
    if (buffer.base or buffer).address is not None:
        return f"the address of {buffer.name} is computed on the device"
    pairs = list(zip(_moving_dims(tensor), _moving_dims(tile), strict=True))[::-1]
    dims = [
        d
        for d, size in enumerate(buffer.shape)
        if constant(size) != 1 or constant(tensor.starts[d]) != 0 or tensor.extents[d] != 1
    ][::-1]
    if not pairs or not dims or dims[0] != pairs[0][0] or len(dims) > _MOST_DIMS:
        return f"TMA takes up to {_MOST_DIMS} dimensions, and the tile must span the last"
    condition = _addressable(tensor, dims, facts)
    if isinstance(condition, str):
        return condition
    mode = swizzle_mode(layout, bits)
    box = _largest_box(tile, layout, [dim for _, dim in pairs], 8 // min(bits, 8), facts)
    row_bits = box[pairs[0][1]] * bits
    if (
        mode is None
        or row_bits % _GRAIN_BITS
        or (layout.swizzle and row_bits != 8 * mode.width_bytes)
    ):
        return f"the rows of {tile.buffer.name} are not whole pieces of 16 bytes or of its swizzle"
    corners = list(product(*(range(0, extent, box[d]) for d, extent in enumerate(tile.extents))))
    alignment = mode.alignment_bytes if layout.swizzle else _SHARED_ALIGNMENT_BYTES
    plain = Layout(layout.dims)
    for steps in corners[:_MOST_BOXES]:
        at = [cast(start, "int32") + step for start, step in zip(tile.starts, steps, strict=True)]
        if not facts.divides(8 * alignment // bits, plain.locate(*at).get("offset", 0)):
            return f"its boxes in {tile.buffer.name} do not start at multiples of {alignment} bytes"
    if len(corners) > _MOST_BOXES:
        return f"{tile.buffer.name} would take {len(corners)} boxes"
    partner = dict(pairs)
    extents = tuple(box[partner[dim]] if dim in partner else 1 for dim in dims)
    ranks = range(len(buffer.shape))
    boxes = tuple((tuple(c[partner[d]] if d in partner else 0 for d in ranks), c) for c in corners)
    size_bytes = len(boxes) * bits * prod(extents) // 8
    return TmaPlan(
        TensorMapRecipe(buffer, tuple(dims), extents, mode), boxes, size_bytes, condition
    )


def _moving_dims(region: Region) -> list[int]:
    return [dim for dim, extent in enumerate(region.extents) if extent != 1]


def _addressable(tensor: Region, dims: Sequence[int], facts: Facts) -> Expr | str:
    """The run-time condition under which a tensor map can describe this; or why none can."""
    buffer = tensor.buffer
    strides, bits = strides_of(buffer), packed_bits(buffer.dtype)
    grain = _GRAIN_BITS // bits
    if facts.value(strides[dims[0]]) != 1:
        return f"the last dimension of {buffer.name} is not contiguous"
    if not all(facts.divides(grain, strides[dim]) for dim in dims[1:]):
        return f"the rows of {buffer.name} are not known to be multiples of 16 bytes apart"
    if not facts.divides(grain, tensor.starts[dims[0]]):
        return f"the tile is not known to start at a multiple of 16 bytes in a row of {buffer.name}"
    sizes = {dim: cast(as_expr(buffer.shape[dim], "int64"), "int64") for dim in dims}
    tests = [sizes[d] < 2**31 for d in dims if facts.bounds(buffer.shape[d])[1] >= 2**31]
    if constant(condition := conjunction(tests)) == 0:
        return f"{buffer.name} has a size past 2^31"
    return condition


def _largest_box(
    tile: Region, layout: Layout, dims: Sequence[int], per_byte: int, facts: Facts
) -> list[int]:
    """The largest box that is dense in shared memory, along `dims` from the innermost out."""
    box, size = [1] * len(tile.extents), 1
    for place, dim in enumerate(dims):
        extent, stride, _ = layout.dims[dim][-1]
        if stride != size:
            break
        limit = min(extent, _LONGEST_BOX * (1 if place else per_byte))
        whole = len(layout.dims[dim]) == 1
        box[dim] = max(
            n
            for n in range(1, limit + 1)
            if tile.extents[dim] % n == 0
            and (whole or (extent % n == 0 and facts.divides(n, tile.starts[dim])))
        )
        size *= box[dim]
    return box


def map_address(out: Builder, recipe: TensorMapRecipe) -> Expr:
    """The address of the kernel parameter that holds the map."""
    parameter = tirx.Var(c_name(f"{recipe.tensor.name}_map"), ir.PointerType(tirx.TensorMapType()))
    return tirx.address_of(out.tensor_maps.setdefault(recipe, parameter))


def _instructions(
    out: Builder, plan: TmaPlan, tensor: Region, tile: Region
) -> list[tuple[Address, Address]]:
    """For each box, the tensor map with its coordinates, and the shared address."""
    recipe, storage = plan.recipe, memory_of(out, tile)
    descriptor = map_address(out, recipe)
    sides = zip(tensor.starts, tensor.extents, strict=True)
    starts = [out.let(_coordinate(start, extent, out.facts), "at") for start, extent in sides]
    pairs = []
    for in_tensor, in_tile in plan.boxes:
        coordinates = [cast(starts[dim] + in_tensor[dim], "int32") for dim in recipe.dims]
        if storage.bits == 4:
            coordinates[0] //= 2
        at = [start + step for start, step in zip(tile.starts, in_tile, strict=True)]
        pairs.append((Address(descriptor, coordinates), Address(storage.address(at))))
    return pairs


def _coordinate(start: Expr, extent: int, facts: Facts) -> Expr:
    """A 32-bit coordinate, clamped so that a start far outside cannot wrap into the tensor."""
    low, high = facts.bounds(start)
    if low >= -(2**31) and high + extent <= 2**31:
        return cast(start, "int32")
    start, limit = widened(start), as_expr(2**31 - 1, "int64")
    # What a box adds may still wrap, but only to far before the tensor.
    start = tirx.Min(start, limit) if high >= 2**31 else start
    return tirx.Max(start, -limit) if low < -(2**31) else start


def emit_load(
    out: Builder,
    plan: TmaPlan,
    tensor: Region,
    tile: Region,
    barrier: Expr,
    *,
    multicast: Expr | None = None,
    pair: bool = False,
) -> None:
    """Issue the load from one thread. Its bytes count on `barrier`, which must expect them."""
    # On sm_120a the cluster form is a call, with which ptxas drops setmaxnreg.
    space = "cluster" if pair or multicast is not None else "cta"
    opcode = (
        f"cp.async.bulk.tensor.{len(plan.recipe.dims)}d.shared::{space}.global"
        f".mbarrier::complete_tx::bytes{'.multicast::cluster' * (multicast is not None)}"
        f"{'.cta_group::2' * pair}"
    )
    mask = [] if multicast is None else [cast(multicast, "uint16")]
    for source, destination in _instructions(out, plan, tensor, tile):
        out.ptx(opcode, destination, source, Address(barrier), *mask)


def emit_store(out: Builder, plan: TmaPlan, tensor: Region, tile: Region, *, add: bool) -> None:
    """Issue the store or the reduction from one thread, as one bulk group."""
    shape = f"async.bulk.tensor.{len(plan.recipe.dims)}d.global.shared::cta"
    opcode = f"cp.reduce.{shape}.add.bulk_group" if add else f"cp.{shape}.bulk_group"
    for destination, source in _instructions(out, plan, tensor, tile):
        out.ptx(opcode, destination, source)
    out.ptx("cp.async.bulk.commit_group")


def emit_explicit_copy(out: Builder, copy: Copy, plan: TmaPlan) -> None:
    """Issue an author's `T.tma_copy` from this thread, and make its barrier expect the bytes."""
    assert copy.barrier
    barrier = out.let(address_of(out, copy.barrier), "barrier")
    if copy.multicast is not None:
        _multicast(out, copy, plan, barrier)
    elif copy.barrier.buffer.cluster:
        _for_the_leader(out, copy, plan, barrier)
    else:
        expect_bytes(out, barrier, plan.size_bytes)
        emit_load(out, plan, copy.src, copy.dst, barrier)


def _multicast(out: Builder, copy: Copy, plan: TmaPlan, barrier: Expr) -> None:
    """The lowest block in the mask loads for all in it; a block outside loads for itself."""
    mask, own = out.let(cast(copy.multicast, "int32"), "mask"), const(1) << cluster_rank(out)
    expect_bytes(out, barrier, plan.size_bytes)
    with out.when(tirx.EQ(mask & -mask, own)):
        emit_load(out, plan, copy.src, copy.dst, barrier, multicast=mask)
    with out.when(tirx.EQ(mask & own, const(0))):
        emit_load(out, plan, copy.src, copy.dst, barrier)


def _for_the_leader(out: Builder, copy: Copy, plan: TmaPlan, barrier: Expr) -> None:
    """Both blocks of a pair load, and the even one's barrier counts the bytes of both."""
    if not out.target.has_tcgen05:
        raise CompileError(
            f"on {out.target} a load cannot count its bytes in another block\n"
            "Give it a barrier from T.alloc_barrier, or compile for sm_100a.",
            copy.span,
        )
    rank = out.let(cluster_rank(out), "rank")
    with out.when(tirx.EQ(rank % 2, const(0))):
        expect_bytes(out, barrier, 2 * plan.size_bytes)
    emit_load(out, plan, copy.src, copy.dst, in_block(out, barrier, rank // 2 * 2), pair=True)
