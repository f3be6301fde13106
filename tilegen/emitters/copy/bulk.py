"""Issues a planned bulk copy, with what the compiler adds: expected bytes, commits and masks."""

from __future__ import annotations

from tvm import tirx

from tilegen.emitters.barriers import cluster_rank, expect_bytes, in_block
from tilegen.emitters.builder import Builder
from tilegen.emitters.copy.protocol import (
    BulkOperands,
    BulkPlan,
)
from tilegen.emitters.storage import address_of
from tilegen.errors import CompileError
from tilegen.ir.expr import Expr, cast, const
from tilegen.ir.nodes import Copy, Region


def emit_load(
    out: Builder,
    plan: BulkPlan,
    tensor: Region,
    tile: Region,
    barrier: Expr,
    *,
    multicast: Expr | None = None,
    pair: bool = False,
    rows: Region | None = None,
) -> None:
    """Issue the load from one thread. Its bytes count on `barrier`, which must expect them."""
    plan.by.emit(plan, BulkOperands(tensor, tile, barrier, multicast, pair, rows=rows), out)


def emit_store(out: Builder, plan: BulkPlan, store: Copy) -> None:
    """Issue the store or the reduction from one thread, as one bulk group."""
    plan.by.emit(plan, BulkOperands(store.dst, store.src, add=store.add, rows=store.rows), out)
    out.ptx("cp.async.bulk.commit_group")


def emit_explicit_copy(out: Builder, copy: Copy, plan: BulkPlan) -> None:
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


def _multicast(out: Builder, copy: Copy, plan: BulkPlan, barrier: Expr) -> None:
    """The lowest block in the mask loads for all in it; a block outside loads for itself."""
    mask, own = out.let(cast(copy.multicast, "int32"), "mask"), const(1) << cluster_rank(out)
    expect_bytes(out, barrier, plan.size_bytes)
    with out.when(tirx.EQ(mask & -mask, own)):
        emit_load(out, plan, copy.src, copy.dst, barrier, multicast=mask)
    with out.when(tirx.EQ(mask & own, const(0))):
        emit_load(out, plan, copy.src, copy.dst, barrier)


def _for_the_leader(out: Builder, copy: Copy, plan: BulkPlan, barrier: Expr) -> None:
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
