"""What the asynchronous MMAs of a hand-written schedule need from the rest of their kernel."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from tilegen.errors import CompileError
from tilegen.ir.effects import reads, writes
from tilegen.ir.nodes import Block, Intrinsic, Stmt
from tilegen.ir.walk import find, map_blocks
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.nodes import Mma
from tilegen.passes.program import TileProgram


def check_cta_groups(program: TileProgram) -> TileProgram:
    """Refuse a kernel that has tcgen05 MMAs both for one block and for a pair.

    Needs `choose_emitters`.
    Guarantees one `.cta_group` for all of them, as the hardware requires (PTX ISA 9.7.16.10.9.1).

        mma c += a @ b by tcgen05 pair=True    =>    refused: this tcgen05 MMA is for one block,
        mma d += a @ b by tcgen05                    and another in the kernel is for a pair
    """
    mmas = [mma for mma in find(program.body, Mma) if mma.plan.completion == "barrier"]
    if len({mma.pair for mma in mmas}) > 1:
        raise CompileError(
            "this tcgen05 MMA is for one block, and another in the kernel is for a pair\n"
            "The hardware allows only one kind. Use T.tcgen05_gemm with use_2cta=True for all.",
            next(mma.span for mma in mmas if not mma.pair),
        )
    return program


def fence_authors_copies(program: TileProgram) -> TileProgram:
    """Add the proxy fence without which wgmma and tcgen05 may miss the author's `cp.async` data.

    Needs `choose_emitters`.
    Guarantees that a thread which waits for its own copies fences then. If they arrive on an
    mbarrier, only the reader knows when they have landed, so the fence stands before the MMA.

        cp_async_wait(0)                     cp_async_wait(0)
        mma total += a @ b by wgmma    =>    fence_proxy_async()
                                             mma total += a @ b by wgmma
    """
    body = program.body
    intrinsics = find(body, Intrinsic)
    filled = writes(*(stmt for stmt in intrinsics if stmt.name == "cp_async"))
    readers = {m for m in find(body, Mma) if m.plan.completion != "none" and reads(m) & filled}
    by_barrier = any(stmt.name == "cp_async_arrive" for stmt in intrinsics)

    def fenced(block: Block) -> Iterator[Stmt]:
        for earlier, stmt in pairwise([None, *block]):
            assert stmt
            if by_barrier and stmt in readers and earlier not in readers:
                yield Intrinsic("fence_proxy_async", span=stmt.span)
            yield map_blocks(stmt, fenced)
            if is_intrinsic(stmt, "cp_async_wait"):
                yield Intrinsic("fence_proxy_async", span=stmt.span)

    return program.with_body(tuple(fenced(body))) if readers else program
