"""Why a loop cannot have some role, or be cut in slices. Each answer is a reason, or nothing."""

from __future__ import annotations

from itertools import combinations

from tvm import tirx

from tilegen.hardware.targets import MAX_BLOCK_THREADS, WARPGROUP_THREADS
from tilegen.ir.effects import access_counts, touched
from tilegen.ir.expr import const, dtype_of, same
from tilegen.ir.nodes import Buffer
from tilegen.ir.walk import contains, find
from tilegen.layout.core import TMEM_COLUMN, WARP
from tilegen.passes.analysis.occupancy import compute_registers
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.mma.plans import replanned
from tilegen.passes.nodes import Mma, ThreadGroup, Transfer
from tilegen.passes.schedule.graph import Graph
from tilegen.passes.schedule.mma_waits import are_alike
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.sweeps import as_relay, why_not_for_others

_HIDDEN = "only the block's own threads can tell whether it runs, and on what"


def why_no_issuer(graph: Graph) -> str:
    """An issuer is a single thread that knows only sizes, block numbers and constant tensors."""
    program, ops = graph.program, [op for op in graph.ops if op.mmas]
    mmas = [mma for op in ops for mma in op.mmas]
    if other := next((mma for mma in mmas if mma.plan.completion != "barrier"), None):
        return f"{other.span} is {other.by.name}, which all its threads issue"
    if not any(load.role == "producer" for load in program.loads):
        return "the kernel has no producer role"
    if graph.threads != program.block or program.block.count % WARPGROUP_THREADS:
        return f"it is not run by a whole block of a multiple of {WARPGROUP_THREADS} threads"
    if mixed := next((op for op in ops if op.kind != "mma"), None):
        return f"{mixed.span} holds other work beside an MMA, and cannot be taken apart"
    if any(map(graph.hidden.reaches, [graph.loop, *mmas])):
        return _HIDDEN
    for first, second in combinations(mmas, 2):
        if first.c.buffer.root is not second.c.buffer.root:
            shared = {first.c.buffer.root, second.c.buffer.root} & touched(first).keys()
            if shared & touched(second).keys():
                return f"{first.span} or {second.span} multiplies by the other's result"
        elif not are_alike(first, second):
            return f"{first.span} and {second.span} add to one sum by different instructions"
    for total in (mma.c.buffer.root for mma in mmas):
        if total in graph.trip_tiles and graph.users[total][-1].mmas:
            return f"nothing uses the last value of {total.name}"
    return next(filter(None, (_why_not_shared(graph, op) for op in ops)), "")


def _why_not_shared(graph: Graph, op: Op) -> str:
    """Why another role cannot reach the loaded tiles that an operation uses."""
    for load in (load for load in graph.program.loads if load.tile in op.touched):
        if load.role != "producer":
            return f"{load.tile.name} is not loaded by the producer"
        users = graph.users[load.tile]
        if users[0].load and (
            writer := next((u for u in users[1:] if load.tile in u.writes), None)
        ):
            return f"{writer.span} changes {load.tile.name} where it was loaded"
    return ""


def why_no_assist(graph: Graph, op: Op) -> str:
    program = graph.program
    if op.kind != "sweep" and not as_relay(op):
        return "it is no element-wise pass over a tile of tensor memory, or between shared tiles"
    threads = program.block.count + 2 * WARPGROUP_THREADS
    if threads > MAX_BLOCK_THREADS or not compute_registers(program, assist=True):
        return "the block has no room, or no registers, for one more warpgroup"
    conditions = [branch.condition for branch, _ in op.guards]
    if any(map(graph.hidden.of, [*op.uses, *conditions])):
        return _HIDDEN
    own = access_counts(*op.stmts)
    if program.shared_sum and not program.written.isdisjoint(own):
        return "only one of the blocks that share a sum may store"
    if tensor := next((b for b in own if b in program.written and own[b] != graph.uses[b]), None):
        return f"other statements use {tensor.name} too"
    if fence := next((other for other in graph.ops if other.is_fence), None):
        return f"{fence.span} orders the block's accesses"
    why = why_not_for_others(program, op) if op.kind == "sweep" else ""
    return why or _why_not_shared(graph, op)


def why_no_slices(graph: Graph, *, has_issuer: bool) -> str:
    """Slices run out of step. They can meet between turns at wgmma, but not under an issuer."""
    program = graph.program
    count, odd = divmod(program.block.count, WARPGROUP_THREADS)
    if graph.threads != program.block or odd or count < 2:
        return "it is not run by a whole block of two warpgroups or more"
    if not any(load.role == "producer" for load in program.loads):
        return "the kernel has no producer role"
    for op in (op for op in graph.ops if not (op.load and op.load.role == "producer")):
        shares = any(buffer.scope in ("shared", "global") for buffer in op.writes)
        meets = shares or op.is_fence or op.flags or contains(op.stmts, ThreadGroup)
        if op.load or (meets and has_issuer):
            return f"its warpgroups meet at {op.span}"
        if op.mmas and not has_issuer and (op.completion != "group" or op.guards):
            return f"{op.span} is no wgmma that every trip runs"
        if has_issuer and (why := _why_not_by_rows(graph, op, count)):
            return why
    return ""


def _why_not_by_rows(graph: Graph, op: Op, count: int) -> str:
    """Each warpgroup must own 128 rows of every tile in tensor memory."""
    layouts, rows = graph.program.layouts, WARPGROUP_THREADS
    for tile in (buffer for buffer in op.touched if buffer.scope == "tmem"):
        top = layouts[tile].dims[0][0]
        if tile.shape[:-1] != (count * rows,) or (top.extent, top.axis) != (count, TMEM_COLUMN):
            return f"{tile.name} does not have {rows} rows for each warpgroup"
    for move in find(op.stmts, Transfer):
        top = layouts[move.fragment].dims[0][0]
        if (
            not move.tile.is_whole
            or move.tile.buffer.base
            or (top.extent, top.axis) != (4 * count, WARP)
        ):
            return f"{move.span} does not give each warpgroup rows of its own"
    for mma in op.mmas:
        whole = mma.c.is_whole and not mma.c.buffer.base and not mma.a.buffer.base
        if not (whole and op.completion == "barrier" and replanned(graph.program, mma, m=rows)):
            return f"{mma.span} cannot be cut into products of {rows} rows"
    return ""


def fresh_sums(graph: Graph) -> list[Buffer]:
    """The accumulators that the loop's MMAs start afresh, and that are used only right after it.

    An issuer can fill the next version of one while the epilogue still reads the last.
    """
    loop, found = graph.loop, []
    for tile, users in graph.users.items():
        first = users[0].stmts[0]
        if tile.scope != "tmem" or not isinstance(first, Mma) or users[0].guards:
            continue
        starts = first.c.buffer is tile and first.c.is_whole
        starts = starts and same(first.clear, tirx.EQ(loop.var, const(0, dtype_of(loop.var))))
        readers = [stmt for stmt in graph.rest if tile in touched(stmt)]
        is_plain = readers and not contains(readers, Mma) and not jumps_out(graph.rest)
        is_all = access_counts(loop, *readers)[tile] == graph.uses[tile]
        if starts and is_plain and is_all and all(op.kind == "mma" for op in users):
            found.append(tile)
    return found
