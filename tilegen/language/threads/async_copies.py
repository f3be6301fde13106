"""Asynchronous copies that each thread issues for itself, and that the author must wait for."""

from __future__ import annotations

from math import prod
from typing import Any

from tilegen.hardware.descriptors import SwizzleMode
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import as_box, one_barrier
from tilegen.language.threads.cluster import cluster_rank
from tilegen.language.threads.descriptors import Descriptor, described
from tilegen.language.threads.extern import pointed_at
from tilegen.language.threads.inline_ptx import (
    Place,
    barrier,
    instruction,
    intrinsic,
    one_of,
    place,
    s32,
    since,
)
from tilegen.language.tiles.atomics import INTEGER_TYPES
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import current_kernel, on_device, refuse
from tilegen.language.tracing.values import convert, expression
from tilegen.layout import Layout
from tilegen.layout.shared import element_swizzle

_HALVES = {"float16": "noftz.f16", "bfloat16": "noftz.bf16"}
_EXTREMA = INTEGER_TYPES | {"float16": "f16", "bfloat16": "bf16"}
#: PTX ISA, "cp.reduce.async.bulk": each operation's suffix for each type in global memory.
_REDUCTIONS = {
    "add": INTEGER_TYPES | _HALVES | {"int64": "u64", "float32": "f32", "float64": "f64"},
    **dict.fromkeys(("min", "max"), _EXTREMA),
    **dict.fromkeys(("inc", "dec"), {"uint32": "u32"}),  # noqa: RUF024
    **{op: {name: f"b{name[-2:]}" for name in INTEGER_TYPES} for op in ("and", "or", "xor")},
}
_COMPLETES = "mbarrier::complete_tx::bytes"


# cp.async


def ptx_cp_async(
    dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None
) -> None:
    """Start copying 4, 8 or 16 bytes from global to shared memory; zeros if `predicate` fails."""
    dst, src = pointed_at(dst_access_ptr, "an address"), pointed_at(src_access_ptr, "an address")
    count = static(num_elems, "num_elems", 1)
    size = count * dst.dtype.bits // 8
    spaces = src.buffer.scope(), dst.buffer.scope()
    if size not in (4, 8, 16) or spaces != ("global", "shared") or src.dtype != dst.dtype:
        refuse(
            f"T.ptx_cp_async of {size} bytes from {spaces[0]} {src.dtype} "
            f"to {spaces[1]} {dst.dtype}",
            "It moves 4, 8 or 16 bytes of one type from global to shared memory.",
        )
    test = expression(True if predicate is None else predicate, "bool")
    regions = (box.row(count).as_region("an address") for box in (dst, src))
    on_device("T.ptx_cp_async").emit(ir.Intrinsic("cp_async", (*regions, ex.const(size), test)))


def ptx_commit_group() -> None:
    intrinsic("cp_async_commit")


def ptx_wait_group(num: Any) -> None:
    intrinsic("cp_async_wait", static(num, "the number of groups left in flight"))


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Arrive when this thread's `T.ptx_cp_async` copies have landed."""
    intrinsic("cp_async_arrive", one_barrier(barrier, "T.cp_async_barrier_noinc"))


# Bulk copies and TMA


def _issue(what: str, code: str, *operands: Any) -> None:
    instruction(what, code, *operands, kind="bulk", targets=since(90))


def _reduction(what: str, operation: str, dtype: str) -> str:
    suffixes = _REDUCTIONS[one_of(operation, _REDUCTIONS, f"the reduction of {what}")]
    return suffixes[one_of(str(dtype), suffixes, f"the type of {what} with {operation}")]


def _run(operand: Any, role: str, what: str) -> tuple[Place, int]:
    """An operand that must be contiguous, and its size in bytes."""
    box, found = as_box(operand, what), place(operand, role, what, "global", "shared")
    node, extents = found.region.buffer, found.region.extents
    first = next((dim for dim, extent in enumerate(extents) if extent > 1), len(extents) - 1)
    steps = zip(box.buffer.strides[first:], range(first + 1, len(extents) + 1), strict=True)
    dense = all(isinstance(step, int) and step == prod(extents[dim:]) for step, dim in steps)
    size, spare_bits = divmod(prod(extents) * box.dtype.bits, 8)
    if not dense or size % 16 or spare_bits:
        refuse(
            f"{what} is {size} bytes of {node.name}" + ", with gaps" * (not dense),
            "It must be one run of a multiple of 16 bytes. Slice only the first dimension that",
            "moves, or use a tensor map.",
        )
    return found, size


def _require_row_major(tile: Place, what: str) -> None:
    node = tile.region.buffer.root
    if current_kernel(what).layouts.get(node) not in (None, Layout.dense(node.whole().extents)):
        refuse(f"{what} moves bytes in order, but {node.name} has a layout", "Use a tensor map.")


def _multicast(mask: Any, position: int) -> tuple[str, str, list[Any]]:
    """The destination's state space, the text for the mask operand, and that operand if any."""
    if mask is None:
        return "shared::cta", "", []
    return "shared::cluster", f", ${position}", [convert(integer(mask, "`multicast`"), "uint16")]


def bulk_copy(
    src: Any,
    dst: Any,
    mbarrier: Any = None,
    *,
    reduce: str | None = None,
    multicast: Any = None,
    rank: Any = None,
) -> None:
    """Start copying, or with `reduce` combining, a run of bytes. Nothing guards a tensor's edge.

    A copy to shared memory counts its bytes on `mbarrier`; with `rank`, both are that block's.
    """
    what = "T.bulk_copy"
    source, size = _run(src, "r", f"the source of {what}")
    target, room = _run(dst, "x" if reduce else "w", f"the target of {what}")
    dtype = target.region.buffer.dtype
    if (size, source.region.buffer.dtype) != (room, dtype):
        refuse(
            f"{what} from {as_box(src, what)} to {as_box(dst, what)}", "Give equal sizes and types."
        )
    for tile in (side for side in (source, target) if side.region.buffer.scope == "shared"):
        _require_row_major(tile, what)
    options = {"mbarrier": mbarrier, "reduce": reduce, "multicast": multicast, "rank": rank}
    given = {name for name, value in options.items() if value is not None}
    route = source.region.buffer.scope, target.region.buffer.scope
    if route == ("global", "shared") and given - {"multicast"} == {"mbarrier"}:
        space, last, mask = _multicast(multicast, 3)
        opcode = f"cp.async.bulk.{space}.global.{_COMPLETES}" + ".multicast::cluster" * bool(mask)
        code = f"{opcode} [$0], [$1], {size}, [$2]{last}"
        _issue(what, code, target, source, barrier(mbarrier, what), *mask)
    elif route == ("shared", "global") and given <= {"reduce"}:
        opcode = "cp.async.bulk.global.shared::cta.bulk_group"
        if reduce:
            opcode = f"cp.reduce{opcode[2:]}.{reduce}.{_reduction(what, reduce, dtype)}"
        _issue(what, f"{opcode} [$0], [$1], {size}", target, source)
    elif route == ("shared", "shared") and given == {"mbarrier", "rank"}:
        code = (
            ".reg .b32 to, done; mapa.shared::cluster.u32 to, $0, $3; "
            "mapa.shared::cluster.u32 done, $2, $3; "
            f"cp.async.bulk.shared::cluster.shared::cta.{_COMPLETES} [to], [$1], {size}, [done]"
        )
        _issue(what, code, target, source, barrier(mbarrier, what), cluster_rank(rank))
    else:
        refuse(
            f"{what} cannot go from {route[0]} to {route[1]} memory with "
            f"{', '.join(sorted(given)) or 'no options'}",
            "Global to shared takes mbarrier, and perhaps multicast. Shared to global may take",
            "reduce. Shared to shared takes mbarrier and rank.",
        )


def _tile(descriptor: Descriptor, operand: Any, role: str, what: str) -> Place:
    """The box in shared memory. Its tile gets the map's swizzle, so that indices stay logical."""
    kernel, box = current_kernel(what), as_box(operand, f"the tile of {what}")
    node, width = box.buffer.node, descriptor.facts[1]
    moving = box.sizes
    if box.dtype != descriptor.dtype or moving != [size for size in descriptor.shape if size != 1]:
        refuse(
            f"{what} moves a box of {descriptor}, not {box}", "Give a tile of that shape and type."
        )
    if node.scope == "shared":
        layout = Layout.dense(node.whole().extents)
        if width:
            swizzle = element_swizzle(SwizzleMode.from_width(width), box.dtype.bits)
            layout = Layout(layout.dims, swizzle=swizzle)
        if kernel.layouts.setdefault(node, layout) != layout or (width and node.base):
            refuse(
                f"{node.name} is a view or has another layout than {descriptor.name} gives it",
                "Give the map a tile of its own, with no T.annotate_layout.",
            )
    place(operand, role, f"the tile of {what}", "shared")
    return _run(operand, role, f"the tile of {what}")[0]


def _corner(descriptor: Descriptor, at: Any, what: str) -> list[Any]:
    return [s32(x, "a coordinate") for x in descriptor.coordinates(at, what)]


def tensor_load(
    tensor_map: Any, at: Any, dst: Any, mbarrier: Any, *, multicast: Any = None
) -> None:
    """Start loading the box whose corner is `at`. Its bytes count on `mbarrier`."""
    what = "T.tensor_load"
    source = described(tensor_map, "TensorMap", what)
    corner, (space, last, mask) = _corner(source, at, what), _multicast(multicast, 4)
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.{space}.global.tile.{_COMPLETES}"
    code = f"{opcode}{'.multicast::cluster' * bool(mask)} [$0], [$1, $2], [$3]{last}"
    tile = _tile(source, dst, "w", what)
    _issue(what, code, tile, source.operand("r"), corner, barrier(mbarrier, what), *mask)


def tensor_store(tensor_map: Any, at: Any, src: Any, *, reduce: str | None = None) -> None:
    """Start storing a box at `at`, or with `reduce` combining it with what is there."""
    what = "T.tensor_store"
    target = described(tensor_map, "TensorMap", what)
    corner = _corner(target, at, what)
    opcode = f"async.bulk.tensor.{len(corner)}d.global.shared::cta"
    if reduce:
        _reduction(what, reduce, target.dtype)
        if target.dtype == "float64" or (target.dtype, reduce) == ("int64", "add"):
            refuse(f"a tensor map cannot {reduce} {target.dtype}", "Use T.bulk_copy.")
        opcode = f"reduce.{opcode}.{reduce}"
    code = f"cp.{opcode}.tile.bulk_group [$0, $1], [$2]"
    _issue(what, code, target.operand("x"), corner, _tile(target, src, "r", what))


def bulk_commit() -> None:
    """End this thread's group of bulk stores; `T.tma_store_wait` waits for groups."""
    instruction("T.bulk_commit", "cp.async.bulk.commit_group", targets=since(90))


def tma_store_wait(count: Any = 0, read: bool = True) -> None:
    """Leave at most `count` bulk stores pending; with `read`, wait only for their reads."""
    intrinsic("bulk_wait", static(count, "the number of stores left in flight"), bool(read))


def prefetch_tensor_map(tensor_map: Any) -> None:
    what = "T.prefetch_tensor_map"
    operand = described(tensor_map, "TensorMap", what).operand("r")
    instruction(what, "prefetch.tensormap [$0]", operand, targets=since(90))
