"""Holds the author's `setmaxnreg` to the rules of PTX ISA 9.7.19.5.

A block's warpgroups share the registers that it was launched with. An increase waits until others
have released enough, so one that exceeds that budget hangs the card. This pass plays the requests
of all warpgroups against each other, for each way through the branches that hold some.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from tilegen.errors import CompileError
from tilegen.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    WARPGROUP_THREADS,
    Threads,
)
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, Var, constant, loads_in, same
from tilegen.ir.nodes import Block, For, If, Intrinsic, Stmt, While
from tilegen.ir.walk import blocks, map_blocks, walk
from tilegen.passes.analysis.occupancy import Roles, budgets, is_warpgroups, warpgroups
from tilegen.passes.analysis.sites import sites, threads_inside
from tilegen.passes.analysis.statements import is_intrinsic
from tilegen.passes.analysis.taint import divergence
from tilegen.passes.nodes import Barrier, ThreadGroup
from tilegen.passes.program import TileProgram

#: Beyond this many branches, or states of the pool, the rest is left to the simulator.
_MOST_BRANCHES, _MOST_STATES = 6, 4096


class _Step(NamedTuple):
    """A request for that many registers; or with none, a barrier of `threads`."""

    stmt: Stmt
    threads: Threads
    registers: int = 0
    more: bool = False


def _is_request(stmt: Stmt) -> bool:
    return is_intrinsic(stmt, "set_max_nreg")


def _groups(threads: Threads) -> range:
    return range(threads.start // WARPGROUP_THREADS, threads.stop // WARPGROUP_THREADS)


def check_register_budgets(program: TileProgram) -> TileProgram:
    """Refuse requests that would hang, and make a warpgroup meet between two of its own.

    Needs `insert_barriers`, since a barrier can keep one warpgroup's release from another.
    Guarantees that whole warpgroups make each request, and that some order lets them all finish.

        set_max_nreg(40, False)           set_max_nreg(40, False)
        set_max_nreg(168, True)     =>    threads 0-127: barrier
                                          set_max_nreg(168, True)
    """
    body = program.body
    requests = [site for site in sites(body, program.block) if _is_request(site.stmt)]
    if not requests:
        return program
    for stmt, threads, _ in requests:
        if not is_warpgroups(threads):
            raise _not_whole(f"{threads} cannot change their register budget alone", stmt)
    # ptxas launches with all that a thread can have, but no more than the largest increase.
    most = Roles(program.block.count).entry_registers
    entry = min(most + (most == MAX_THREAD_REGISTERS), max(budgets(body, more=True), default=256))
    by_group = tuple(_by_warpgroup(program, body, program.block, _holding(body)))
    holding, taint = _holding(by_group), divergence(program, by_group)
    if not any(stmt in taint.controlled for stmt in walk(by_group) if _is_request(stmt)):
        _check_paths(program, by_group, holding, entry)
    return program.with_body(_with_barriers(body, program.block, set(), _holding(body)))


def _holding(body: Block) -> set[Stmt]:
    return {stmt for stmt in walk(body) if blocks(stmt) and any(map(_is_request, walk([stmt])))}


def _by_warpgroup(
    program: TileProgram, block: Block, threads: Threads, holding: set[Stmt]
) -> Iterator[Stmt]:
    """Branches on the thread index that are no range, such as `T.ws(0, 2)`, group by group."""
    thread = program.kernel.thread
    for stmt in block:
        if stmt not in holding:
            yield stmt
        elif isinstance(stmt, If) and _is_of_thread(stmt.condition, thread):
            for group in warpgroups(threads):
                taken = evaluate(stmt.condition, {thread: np.arange(group.start, group.stop)})
                sides = {stmt.then if outcome else stmt.otherwise for outcome in np.unique(taken)}
                requests = [s for side in sides for s in walk(side) if _is_request(s)]
                if len(sides) > 1 and requests:
                    raise _not_whole(f"only some of {group} reach this", requests[0])
                yield ThreadGroup(group, tuple(_by_warpgroup(program, sides.pop(), group, holding)))
        else:
            inner = threads_inside(stmt, threads)
            yield map_blocks(stmt, partial(_by_warpgroup, program, threads=inner, holding=holding))


def _is_of_thread(condition: Expr, thread: Var) -> bool:
    try:
        return np.ndim(evaluate(condition, {thread: np.arange(1)})) > 0
    except NotStaticError:
        return False


def _not_whole(headline: str, request: Stmt) -> CompileError:
    remedy = "setmaxnreg takes whole warpgroups. Move it to the top of a T.ws block."
    return CompileError(f"{headline}\n{remedy}", request.span)


def _check_paths(program: TileProgram, body: Block, holding: set[Stmt], entry: int) -> None:
    """Conditions may depend on each other, so only an outcome that always fails is refused."""
    numbers: dict[If, int] = {}
    for branch in (s for s in walk(body) if isinstance(s, If) and s in holding):
        alike = (n for s, n in numbers.items() if same(s.condition, branch.condition))
        fresh = len(set(numbers.values()))
        numbers[branch] = fresh if loads_in(branch.condition) else next(alike, fresh)
        if numbers[branch] >= _MOST_BRANCHES:
            return
    faults: dict[tuple[int, bool], list[CompileError | None]] = defaultdict(list)
    for outcomes in product((True, False), repeat=len(set(numbers.values()))):
        taken = {branch: outcomes[number] for branch, number in numbers.items()}
        reached: set[If] = set()
        steps = list(_steps(program, body, program.block, holding, taken, reached))
        fault = _wrong_direction(steps, entry) or _hang(steps, entry, program.block.count)
        for key in {(-1, True), *((numbers[branch], taken[branch]) for branch in reached)}:
            faults[key].append(fault)
    for found in faults.values():
        if found[0] and all(found):
            raise found[0]


def _steps(
    program: TileProgram,
    block: Block,
    threads: Threads,
    holding: set[Stmt],
    taken: dict[If, bool],
    reached: set[If],
    *,
    looping: bool = False,
) -> Iterator[_Step]:
    for stmt in block:
        inner: Block = ()
        if isinstance(stmt, Intrinsic) and _is_request(stmt):
            yield _Step(stmt, threads, constant(stmt.args[0]) or 0, bool(constant(stmt.args[1])))
        elif isinstance(stmt, Barrier):
            yield _Step(stmt, threads)
        elif isinstance(stmt, If) and stmt in holding:
            reached.add(stmt)
            inner = stmt.then if taken[stmt] else stmt.otherwise
        elif isinstance(stmt, For | While | ThreadGroup) and stmt in holding:
            # A second trip starts from the counts that every later one does.
            again = isinstance(stmt, For) and program.facts.bounds(stmt.extent)[1] > 1
            again = not looping and (again or isinstance(stmt, While))
            inner = stmt.body * (1 + (again and not any(s in taken for s in walk(stmt.body))))
        if inner:
            inside = threads_inside(stmt, threads)
            loops = looping or isinstance(stmt, For | While)
            yield from _steps(program, inner, inside, holding, taken, reached, looping=loops)


def _wrong_direction(steps: list[_Step], entry: int) -> CompileError | None:
    held: dict[int, int] = {}
    for step in (step for step in steps if step.registers):
        for group in _groups(step.threads):
            now = held.get(group, entry)
            if step.registers < now if step.more else step.registers > now:
                verb, other = ("raises", "dec") if step.more else ("lowers", "inc")
                return CompileError(
                    f"this {verb} the budget to {step.registers} registers, but warpgroup {group} "
                    f"has {now}{' from its launch' * (group not in held)}\n"
                    "An increase may not lower the count, nor a decrease raise it.\n"
                    f"Change the count, or use T.{other}_max_nreg.",
                    step.stmt.span,
                )
            held[group] = step.registers
    return None


def _hang(steps: list[_Step], entry: int, threads: int) -> CompileError | None:
    """The error if no order of the warpgroups' steps lets them all finish."""
    groups = _groups(Threads(0, threads))
    queues = [[step for step in steps if group in _groups(step.threads)] for group in groups]
    states = [((0,) * len(groups), (entry,) * len(groups))]
    seen, stuck = set(states), states[0]
    while states and len(seen) < _MOST_STATES:
        places, held = states.pop()
        heads = {g: queues[g][places[g]] for g in groups if places[g] < len(queues[g])}
        if not heads:
            return None
        moves = list(_moves(heads, places, held, entry * len(groups) - sum(held)))
        stuck = stuck if moves else (places, held)
        states += [state for state in moves if state not in seen]
        seen.update(moves)
    if states:
        return None
    waiting = {g: queues[g][stuck[0][g]] for g in groups if stuck[0][g] < len(queues[g])}
    wanted = [waiting[g].registers or n if g in waiting else n for g, n in enumerate(stuck[1])]
    step = next(step for step in waiting.values() if step.registers)
    return CompileError(
        f"this increase to {step.registers} registers would wait for ever\n"
        f"The warpgroups then want {WARPGROUP_THREADS} x ({' + '.join(map(str, wanted))}) = "
        f"{WARPGROUP_THREADS * sum(wanted)} registers. They were launched with {entry} in each "
        f"thread,\nor {WARPGROUP_THREADS * entry * len(groups)} of the multiprocessor's "
        f"{REGISTERS_PER_SM}.\nLower the counts until they add up to {entry * len(groups)} at "
        "most, and release registers before any barrier.",
        step.stmt.span,
    )


def _moves(
    heads: dict[int, _Step], places: tuple[int, ...], held: tuple[int, ...], free: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The next states. Only the order of increases can matter, so any other step goes first."""
    for group, step in sorted(heads.items(), key=lambda pair: pair[1].more):
        movers = range(group, group + 1) if step.registers else _groups(step.threads)
        if all(heads.get(g) is step for g in movers) and step.registers - held[group] <= free:
            yield (
                tuple(place + (g in movers) for g, place in enumerate(places)),
                tuple(step.registers or n if g == group else n for g, n in enumerate(held)),
            )
            if not step.more:
                return


def _with_barriers(
    block: Block, threads: Threads, asked: set[int], holding: set[Stmt], *, looping: bool = False
) -> Iterator[Stmt]:
    for stmt in block:
        if _is_request(stmt):
            for group in (g for g in _groups(threads) if looping or g in asked):
                own = Threads(group * WARPGROUP_THREADS, WARPGROUP_THREADS)
                yield ThreadGroup(own, (Barrier(span=stmt.span),), span=stmt.span)
            asked.update(_groups(threads))
        elif stmt in holding:
            inner = threads_inside(stmt, threads)
            loops = looping or isinstance(stmt, For | While)
            visit = partial(
                _with_barriers, threads=inner, asked=asked, holding=holding, looping=loops
            )
            stmt = map_blocks(stmt, visit)
        yield stmt
