"""Instructions on mbarriers, fences and clusters, which copies, MMAs and pipelines all use."""

from __future__ import annotations

from tvm import tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.builder import Builder
from tilegen.ir.expr import Expr, cast, const


def cluster_rank(out: Builder) -> Expr:
    return out.value("mov.u32", "int32", "%%cluster_ctarank")


def in_block(out: Builder, address: Expr, rank: Expr) -> Expr:
    """The same shared address in another block of the cluster."""
    return out.value("mapa.shared::cluster.u32", "int32", address, cast(rank, "int32"))


def sync_cluster(out: Builder) -> None:
    out.ptx("barrier.cluster.arrive")
    out.ptx("barrier.cluster.wait")


def fence_proxy(out: Builder) -> None:
    out.ptx("fence.proxy.async.shared::cta")


def end_basic_block(out: Builder) -> None:
    """ptxas moves a wait or an arrival past the work around it, but not across a branch.

    This one costs 4 instructions. It is never taken in a kernel with shared memory, but ptxas
    cannot know that.
    """
    never = tirx.EQ(out.value("mov.u32", "int32", "%%dynamic_smem_size"), const(0))
    out.ptx("{{ idle: @!{0} bra.uni on; nanosleep.u32 0; bra.uni idle; on: }}", never)


def expect_bytes(out: Builder, barrier: Expr, size: Expr | int) -> None:
    out.ptx("mbarrier.expect_tx.shared::cta.b64", Address(barrier), size)


def commit_mmas(out: Builder, barrier: Expr, *, both_blocks: bool) -> None:
    """One arrival when this thread's tcgen05 operations so far are done."""
    opcode = f"tcgen05.commit.cta_group::{out.cta_group}.mbarrier::arrive::one.shared::cluster"
    if both_blocks:
        mask = cast(const(3) << cluster_rank(out) // 2 * 2, "uint16")
        out.ptx(f"{opcode}.multicast::cluster.b64", Address(barrier), mask)
    else:
        out.ptx(f"{opcode}.b64", Address(barrier))
