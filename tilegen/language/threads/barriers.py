"""Explicit synchronisation and asynchrony: one thread-level operation for each function."""

from __future__ import annotations

from math import prod
from typing import Any

from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import as_box, one_barrier, region_in
from tilegen.language.threads.extern import Pointer
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import cooperative, current_kernel, on_device, refuse
from tilegen.language.tracing.values import Value, expression

#: PTX ISA, "bar" and "setmaxnreg".
_NAMED_BARRIERS = 16
_REGISTER_BUDGETS = range(24, 257, 8)
#: PTX ISA, "tcgen05.cp": the shape 32x128b moves this many 32-bit words.
_SCALE_WORDS = 128


def _emit(name: str, *arguments: Any, result: str | None = None) -> Any:
    """Emit an intrinsic. With `result`, give its value of that type."""
    tracer = on_device(name.replace("_", " "))
    operands = tuple(a if isinstance(a, ir.Region | str) else expression(a) for a in arguments)
    var = ex.variable(tracer.target_name(name), result) if result else None
    tracer.emit(ir.Intrinsic(name, operands, var))
    return Value(var, tracer.frames[-1]) if result else None


def _named_barrier(barrier_id: Any, count: Any) -> list[Any]:
    number = integer(barrier_id, "a barrier's number")
    if isinstance(number, int) and not 0 <= number < _NAMED_BARRIERS:
        refuse(f"there is no barrier {number}", f"Use one from 0 to {_NAMED_BARRIERS - 1}.")
    if count is None:
        return [number]
    threads, most = integer(count, "a barrier's count"), prod(current_kernel("a barrier").threads)
    if isinstance(threads, int) and (threads % WARP_THREADS or not 0 < threads <= most):
        refuse(
            f"a barrier for {threads} threads", f"Count whole warps of the block's {most} threads."
        )
    return [number, threads]


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Wait for the block's threads, or for those of the enclosing thread range."""
    cooperative("T.sync_threads")
    if barrier_id is None and arrive_count is not None:
        refuse("T.sync_threads with `arrive_count` needs a `barrier_id`")
    _emit("sync_threads", *([] if barrier_id is None else _named_barrier(barrier_id, arrive_count)))


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    _emit("named_arrive", *_named_barrier(barrier_id, integer(thread_count, "thread_count")))


def sync_warp() -> None:
    _emit("sync_warp")


def sync_grid() -> None:
    """Wait for every thread of the launch, whose blocks must all be resident."""
    cooperative("T.sync_grid")
    _emit("sync_grid")


def cluster_sync() -> None:
    cooperative("T.cluster_sync")
    _emit("sync_cluster")


def block_rank_in_cluster() -> Any:
    """The block's place in its cluster, x first."""
    kernel = current_kernel("T.block_rank_in_cluster")
    places = [
        Value(var, kernel.frame) % n for var, n in zip(kernel.blocks, kernel.cluster, strict=True)
    ]
    return sum(place * prod(kernel.cluster[:dim]) for dim, place in enumerate(places))


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Each thread that runs this arrives once, on the copy of block `cta_id` if that is given."""
    rank = [] if cta_id is None else [integer(cta_id, "cta_id")]
    blocks = prod(current_kernel("T.mbarrier_arrive").cluster)
    if rank and isinstance(rank[0], int) and not 0 <= rank[0] < blocks:
        refuse(f"cta_id is {rank[0]}, but the cluster has {blocks} blocks", "Set cluster_dims.")
    _emit("mbarrier_arrive", one_barrier(mbarrier, "an arrival"), *rank)


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Arrive, and make the phase also wait for `tx` bytes."""
    _emit("mbarrier_arrive_expect", one_barrier(mbarrier, "an arrival"), integer(tx, "`tx`"))


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    _emit("mbarrier_expect", one_barrier(mbarrier, "T.mbarrier_expect_tx"), integer(tx, "`tx`"))


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Wait until the phase of that parity is over. On a new barrier, 1 passes at once."""
    phase = integer(parity, "a parity")
    if isinstance(phase, int) and phase not in (0, 1):
        refuse(f"a parity is 0 or 1, not {phase}", "Pass the phase's number % 2.")
    _emit("mbarrier_wait", one_barrier(mbarrier, "a wait"), phase)


def fence_proxy_async() -> None:
    """Order ordinary shared accesses before those of bulk copies and tensor cores."""
    _emit("fence_proxy_async")


def ptx_cp_async(
    dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None
) -> None:
    """Start copying 4, 8 or 16 bytes from global to shared memory; zeros if `predicate` fails."""
    dst, src = (
        pointer if isinstance(pointer, Pointer) else Pointer(as_box(pointer, "an address"))
        for pointer in (dst_access_ptr, src_access_ptr)
    )
    count = static(num_elems, "num_elems", 1)
    size = count * dst.box.dtype.bits // 8
    spaces = src.box.buffer.scope(), dst.box.buffer.scope()
    if size not in (4, 8, 16) or spaces != ("global", "shared") or src.box.dtype != dst.box.dtype:
        refuse(
            f"T.ptx_cp_async of {size} bytes from {spaces[0]} {src.box.dtype} "
            f"to {spaces[1]} {dst.box.dtype}",
            "It moves 4, 8 or 16 bytes of one type from global to shared memory.",
        )
    test = expression(True if predicate is None else predicate, "bool")
    arguments = (dst.region(count), src.region(count), ex.const(size), test)
    on_device("T.ptx_cp_async").emit(ir.Intrinsic("cp_async", arguments))


def ptx_commit_group() -> None:
    _emit("cp_async_commit")


def ptx_wait_group(num: Any) -> None:
    _emit("cp_async_wait", static(num, "the number of groups left in flight"))


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Arrive when this thread's `T.ptx_cp_async` copies have landed."""
    _emit("cp_async_arrive", one_barrier(barrier, "T.cp_async_barrier_noinc"))


def tma_store_wait(count: Any = 0, read: bool = True) -> None:
    """Leave at most `count` bulk stores pending; with `read`, wait only for their reads."""
    _emit("bulk_wait", static(count, "the number of stores left in flight"), bool(read))


def wait_wgmma(id: Any) -> None:
    """Leave at most `id` of the `T.wgmma_gemm`s in flight."""
    _emit("wgmma_wait", static(id, "the number of groups left in flight"))


def set_max_nreg(reg_count: Any, is_inc: Any) -> None:
    """Raise or lower the register budget of this warpgroup's threads."""
    if static(reg_count, "reg_count") not in _REGISTER_BUDGETS:
        refuse(f"a budget of {reg_count} registers", "Use a multiple of 8 from 24 to 256.")
    _emit("set_max_nreg", int(reg_count), bool(is_inc))


def inc_max_nreg(reg_count: Any) -> None:
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: Any) -> None:
    set_max_nreg(reg_count, False)


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """One arrival when the MMAs issued so far are complete; in both blocks with `arrive_2cta`."""
    _emit("tcgen05_commit", one_barrier(mbar, "T.tcgen05_mma_arrive"), bool(arrive_2cta))


def _scale_words(operand: Any, what: str) -> ir.Region:
    region = region_in(operand, f"the source of {what}", "shared")
    box = as_box(operand, what)
    if prod(region.extents) * box.dtype.bits % (_SCALE_WORDS * 32):
        refuse(f"{what} works on runs of {_SCALE_WORDS} 32-bit words, but is given {box}")
    return region


def tcgen05_sf_warp_transpose(smem_src: Any) -> None:
    """One warp reorders each 128 scale words in place, for `T.tcgen05_cp_warpx4`."""
    _emit("transpose_scales", _scale_words(smem_src, "T.tcgen05_sf_warp_transpose"))


def tcgen05_cp_warpx4(
    smem_src: Any, tmem_dst: Any, tmem_col_offset: Any = 0, *, use_2cta: bool = False
) -> None:
    """Copy each 128 scale words to four columns of tensor memory."""
    source = _scale_words(smem_src, "T.tcgen05_cp_warpx4")
    target = region_in(tmem_dst, "the target of T.tcgen05_cp_warpx4", "tmem")
    column = integer(tmem_col_offset, "tmem_col_offset")
    _emit("tcgen05_copy_scales", source, target, column, bool(use_2cta))


def _answer(result: Any) -> ir.Region:
    region = region_in(result, "the answer of cluster launch control", "shared")
    box = as_box(result, "the answer")
    if prod(region.extents) * box.dtype.bits != 128:
        refuse(f"the answer of cluster launch control takes 16 bytes, not {box}", "Use 4 uint32.")
    return region


def clc_try_cancel_multicast(result: Any, mbarrier: Any) -> None:
    """Try to take over a cluster that has not started. Every block gets the answer's 16 bytes."""
    _emit("clc_try_cancel", _answer(result), one_barrier(mbarrier, "T.clc_try_cancel_multicast"))


def clc_is_canceled(result: Any) -> Any:
    """1 if the cluster was taken over, else 0."""
    return _emit("clc_is_canceled", _answer(result), result="int32")


def clc_get_first_ctaid_x(result: Any) -> Any:
    """The x index of the first block of the cluster that was taken over."""
    return _emit("clc_first_block", _answer(result), result="int32")
