"""Refuses collective work that only some of its threads would do, or would do differently."""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.errors import CompileError
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import reads, writes
from tilegen.ir.nodes import Block, Copy, Gemm, If, Intrinsic, Parallel, Stmt
from tilegen.ir.walk import blocks, expressions, free_variables, walk
from tilegen.passes.analysis.sites import sites
from tilegen.passes.analysis.statements import has_signals, is_intrinsic
from tilegen.passes.analysis.taint import Taint, barriers_after_return, divergence
from tilegen.passes.nodes import TILE_OPERATIONS
from tilegen.passes.program import TileProgram

_COLLECTIVES = ("sync_threads", "sync_grid", "sync_cluster", "wgmma_wait", "set_max_nreg")
#: What a warp does together, or has one elected lane issue.
_FOR_WARPS, _ELECTED = ("transpose_scales",), ("tcgen05_commit", "tcgen05_copy_scales")


def check_convergence(program: TileProgram) -> TileProgram:
    """Refuse a barrier or a tile operation that not all of its threads reach alike.

    Needs `form_thread_groups`, since a range of whole warps may have operations of its own.
    Guarantees that all the threads of a group run each such statement, on the same region.

        if tx % 2 == 0    =>    refused: a tile operation is under a condition that differs
          copy A -> a           between threads
    """
    taint = divergence(program, program.body)
    reached = set(_reached_after_returns(program.body, taint))
    for stmt, threads, _ in sites(program.body, program.block):
        if stmt not in reached:
            _check_collective(stmt, threads, taint)
    _check_unfitted(program, program.body)
    return program


def _reached_after_returns(block: Block, taint: Taint) -> Iterator[Stmt]:
    """The barriers that all threads can be made to reach, though some of them have returned."""
    for stmt in block:
        if isinstance(stmt, If) and stmt.after_return and stmt not in taint.controlled:
            yield from barriers_after_return(stmt, taint)
        for inner in blocks(stmt):
            yield from _reached_after_returns(inner, taint)


def _check_collective(stmt: Stmt, threads: Threads, taint: Taint) -> None:
    # A barrier with a count of its own says which threads meet.
    is_barrier = is_intrinsic(stmt, *_COLLECTIVES) and len(stmt.args) < 2
    name = stmt.name if isinstance(stmt, Intrinsic) else ""
    if not (isinstance(stmt, TILE_OPERATIONS) or is_barrier or name in (*_FOR_WARPS, *_ELECTED)):
        return
    issued_by_one = isinstance(stmt, Copy | Gemm) and stmt.asynchronous
    issued_by_one &= not isinstance(stmt, Gemm) or stmt.c.buffer.scope == "tmem"
    what = "a barrier" if is_barrier else "a tile operation"
    if stmt in taint.controlled or (
        threads.count == 1 and not issued_by_one and name not in _ELECTED
    ):
        raise CompileError(
            f"{what} is under a condition that differs between threads\n"
            "All the threads that share it must reach it. A condition on the thread index must\n"
            "select consecutive whole warps; any other must be the same in every thread.\n"
            "Move it out of the branch or loop, or mask single elements inside T.Parallel.",
            stmt.span,
        )
    own_corners = isinstance(stmt, Copy) and stmt.leaders
    if not name and not own_corners and any(map(taint.of, expressions(stmt))) and threads.count > 1:
        raise CompileError(
            "the corner or a flag of a tile operation differs between threads\n"
            "The threads share one operation on one region. To let each move its own elements,\n"
            "write a loop over them.",
            stmt.span,
        )


def _check_unfitted(program: TileProgram, body: Block) -> None:
    """A loop may be given another layout than the author's only if nothing could tell."""
    loops = [stmt for stmt in walk(body) if isinstance(stmt, Parallel) and stmt.unfitted]
    by_hand = loops and (not program.options.barriers or has_signals(*body))
    for loop in loops:
        private = any(buffer.scope == "local" for buffer in reads(loop) - writes(loop))
        if by_hand or private or program.kernel.thread in free_variables([loop]):
            raise CompileError(
                "this loop's layout is not made of digits, and it matters here which thread runs "
                "which iteration\n"
                "Use sums of multiples of `i // a % b`, or index with T.get_thread_binding().",
                loop.span,
            )
