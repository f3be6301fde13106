"""FlashAttention-3's ping-pong: warpgroups take turns to issue a loop's MMAs.

One's softmax then runs under the next one's MMAs, instead of all wanting the tensor cores at once.
"""

from __future__ import annotations

from dataclasses import replace

from tilegen.hardware.targets import WARPGROUP_THREADS, Threads
from tilegen.ir.expr import Expr, const
from tilegen.ir.nodes import For, Intrinsic, Parallel, Stmt
from tilegen.ir.walk import blocks, map_blocks
from tilegen.passes.analysis.statements import is_wgmma, jumps_out, split_roles
from tilegen.passes.nodes import Barrier, Mma, MmaWait, Producer, ThreadGroup, TileLoop
from tilegen.passes.program import Draft, TileProgram

_FIRST_BARRIER = 1


def wait_turn(group: Expr) -> Stmt:
    return Intrinsic("sync_threads", (group + _FIRST_BARRIER, const(2 * WARPGROUP_THREADS)))


def pass_turn(group: Expr) -> Stmt:
    return Intrinsic("named_arrive", (group + _FIRST_BARRIER, const(2 * WARPGROUP_THREADS)))


def _span(loop: For) -> range:
    """From the first MMA to the last that is issued before anything is waited for."""
    issued: list[int] = []
    for position, stmt in enumerate(loop.body):
        stops = isinstance(stmt, Barrier | MmaWait) or (
            blocks(stmt) and not isinstance(stmt, Parallel)
        )
        if stops and issued:
            break
        if is_wgmma(stmt):
            issued.append(position)
    return range(issued[0], issued[-1] + 1) if issued else range(0)


def ping_pong_warpgroups(program: TileProgram) -> TileProgram:
    """Make each warpgroup wait at a named barrier of its own, and arrive at the next one's.

    Needs `insert_barriers`, since a turn must hold no block barrier.
    Guarantees that every wait has its arrival: the last group passes the first turn at once.

        for k < n                 for k < n
          mma s = q @ k     =>      sync_threads(1 + group, 256)
          mma o += p @ v            mma s = q @ k; mma o += p @ v
          softmax                   named_arrive(1 + next group, 256)
                                    softmax
    """
    draft, body = Draft.of(program), program.body
    roles, consumer = split_roles(body)
    groups, choice = draft.block.count // WARPGROUP_THREADS, draft.options.ping_pong
    if choice is False or not roles or groups < 2:
        return program
    mine = draft.kernel.thread // WARPGROUP_THREADS

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Parallel | ThreadGroup | Producer):
            return stmt
        turn = _span(stmt) if isinstance(stmt, For) and not jumps_out(stmt.body) else range(0)
        if not isinstance(stmt, For) or not turn or isinstance(stmt, TileLoop):
            return map_blocks(stmt, lambda block: map(visit, block))
        inside = stmt.body[turn.start : turn.stop]
        waits = any(isinstance(s, MmaWait) and s.settled for s in stmt.body)
        if not waits or not (choice or sum(isinstance(s, Mma) for s in inside) > 1):
            return stmt
        draft.note("schedule", f"{groups} warpgroups ping-pong at the tensor cores", stmt.span)
        inside = wait_turn(mine), *inside, pass_turn((mine + 1) % groups)
        return replace(stmt, body=(*stmt.body[: turn.start], *inside, *stmt.body[turn.stop :]))

    changed = tuple(map(visit, consumer))
    if changed == consumer:
        return program
    first, last = (Threads(n * WARPGROUP_THREADS, WARPGROUP_THREADS) for n in (0, groups - 1))
    opening = ThreadGroup(last, (pass_turn(const(0)),))
    closing = ThreadGroup(first, (wait_turn(const(0)),))
    return draft.finish((*roles, opening, *changed, closing))
