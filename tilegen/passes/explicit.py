"""What the asynchronous MMAs of a hand-written schedule need from the rest of their kernel."""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.errors import CompileError
from tilegen.ir.effects import reads, writes
from tilegen.ir.nodes import Block, Intrinsic, Stmt
from tilegen.ir.walk import rewrite, walk
from tilegen.passes.nodes import Mma


def check_pairs(body: Block) -> None:
    """A kernel's tcgen05 instructions all have one `.cta_group` (PTX ISA 9.7.16.10.9.1)."""
    mmas = [s for s in walk(body) if isinstance(s, Mma) and s.plan.completion == "barrier"]
    if len({mma.pair for mma in mmas}) > 1:
        raise CompileError(
            "this tcgen05 MMA is for one block, and another in the kernel is for a pair\n"
            "The hardware allows only one kind. Use T.tcgen05_gemm with use_2cta=True for all.",
            next(mma.span for mma in mmas if not mma.pair),
        )


def fence_authors_copies(body: Block) -> Block:
    """wgmma and tcgen05 see what the author's `cp.async` wrote only after a proxy fence.

    A thread that waits for its own copies fences then. If they arrive on an mbarrier instead, only
    the reader knows when they have landed.
    """
    intrinsics = [stmt for stmt in walk(body) if isinstance(stmt, Intrinsic)]
    filled = writes(*(stmt for stmt in intrinsics if stmt.name == "cp_async"))
    readers = {
        stmt
        for stmt in walk(body)
        if isinstance(stmt, Mma) and stmt.plan.completion != "none" and reads(stmt) & filled
    }
    by_barrier = any(stmt.name == "cp_async_arrive" for stmt in intrinsics)

    def fenced(stmt: Stmt) -> Iterator[Stmt]:
        if by_barrier and stmt in readers:
            yield Intrinsic("fence_proxy_async", span=stmt.span)
        yield stmt
        if isinstance(stmt, Intrinsic) and stmt.name == "cp_async_wait":
            yield Intrinsic("fence_proxy_async", span=stmt.span)

    return rewrite(body, fenced) if readers else body
