"""The bulk loads that an author issues with `T.tma_copy`."""

from __future__ import annotations

from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.intrinsics import address_of, cluster_rank, expect_bytes, in_block
from tilegen.emitters.tma import TmaPlan, emit_load
from tilegen.errors import CompileError
from tilegen.ir.expr import Expr, cast, const
from tilegen.ir.nodes import Copy


def emit_explicit_copy(out: Builder, copy: Copy, plan: TmaPlan) -> None:
    """Issue the load from the current thread, and make its barrier expect the bytes."""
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
