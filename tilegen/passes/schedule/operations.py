"""Cuts a loop's body into the operations that a schedule places.

An operation is one statement, or the few of a sweep (see `sweeps`). A branch that holds products or
loads is opened up, and its condition becomes a guard of each operation inside. So is one that
uses an MMA's result. A name for a value
that no trip can change is no operation: each role and stage that needs it computes it again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal, TypeAlias

from tilegen.emitters.thread.two_wide import expands_codes
from tilegen.errors import Span
from tilegen.ir.effects import own_accesses, replaces, touched, writes
from tilegen.ir.expr import Var, const, same, variables_in
from tilegen.ir.nodes import Block, Buffer, Copy, For, If, Intrinsic, Let, Parallel, Stmt, Store
from tilegen.ir.walk import blocks, bound_by, expressions, find, free_variables, walk
from tilegen.passes.analysis.periods import Period, period_of
from tilegen.passes.analysis.statements import is_intrinsic, is_thread_level, orders_memory
from tilegen.passes.analysis.taint import Taint
from tilegen.passes.nodes import Barrier, Fold, Mma, ThreadGroup, Transfer
from tilegen.passes.plans import PlannedLoad
from tilegen.passes.program import Draft

#: About how many codes a multiprocessor expands in a cycle.
_CODES_PER_CYCLE = 32
#: A branch, and whether the operation is on the side that is taken when its condition holds.
Guard: TypeAlias = tuple[If, bool]
#: "scalar": every thread works out the same private values, so that any role can repeat it.
Kind: TypeAlias = Literal["load", "mma", "sweep", "scalar", "work"]


@dataclass(eq=False)
class Op:
    stmts: Block
    kind: Kind
    guards: tuple[Guard, ...] = ()
    load: PlannedLoad | None = None
    name: str = ""
    #: Of a load whose tile is kept for several trips. Its guard passes only the first of those.
    period: Period | None = None

    @property
    def span(self) -> Span | None:
        own = [stmt for stmt in self.stmts if not isinstance(stmt, Transfer)]
        return (own or self.stmts)[0].span

    @cached_property
    def flags(self) -> list[Buffer]:
        """The variables that hold the conditions of its guards, where a trip works those out."""
        tested = (access.buffer for branch, _ in self.guards for access in own_accesses(branch))
        return [buffer for buffer in tested if buffer.scope == "local"]

    @cached_property
    def writes(self) -> set[Buffer]:
        return writes(*self.stmts)

    @cached_property
    def touched(self) -> dict[Buffer, None]:
        return touched(*self.stmts) | dict.fromkeys(self.flags)

    @cached_property
    def replaces(self) -> set[Buffer]:
        """The buffers whose old values it overwrites, and does not need."""
        found: set[Buffer] = set()
        for position, stmt in enumerate(self.stmts):
            found |= replaces(stmt) - touched(*self.stmts[:position]).keys()
        return found

    @cached_property
    def binds(self) -> set[Var]:
        return {var for stmt in self.stmts if not blocks(stmt) for var in bound_by(stmt)}

    @cached_property
    def uses(self) -> set[Var]:
        return free_variables(self.stmts)

    @cached_property
    def mmas(self) -> list[Mma]:
        return [stmt for stmt in walk(self.stmts) if isinstance(stmt, Mma)]

    @cached_property
    def is_fence(self) -> bool:
        """Whether it may order, or do, more than its accesses show. Nothing moves past it."""
        return any(map(_is_fence, walk(self.stmts)))

    @cached_property
    def completion(self) -> str:
        """How it ends; see `MmaPlan`. An inner loop of MMAs is waited for at its own end."""
        first = self.stmts[0]
        return first.plan.completion if isinstance(first, Mma) else "none"


def _is_fence(stmt: Stmt) -> bool:
    if isinstance(stmt, Intrinsic):
        return orders_memory(stmt) or not is_intrinsic(stmt, "atomic", "shuffle", "assume")
    return isinstance(stmt, Barrier)


@dataclass
class Body:
    """A loop's operations in the order in which the author wrote them."""

    ops: list[Op] = field(default_factory=list)
    #: The names that can be computed at any time, under the guards where the author defined them.
    names: dict[Let, tuple[Guard, ...]] = field(default_factory=dict)


def cut_body(loop: For, loads: Mapping[Stmt, PlannedLoad], draft: Draft, hidden: Taint) -> Body:
    """`hidden` has what no added role can run."""
    body, changing = Body(), set[Var]()
    sums = {mma.c.buffer for mma in find(loop.body, Mma) if mma.plan.completion != "none"}

    def is_fixed(stmt: Stmt) -> bool:
        used = (var for expr in expressions(stmt) for var in variables_in(expr))
        sources = (access.buffer for access in own_accesses(stmt))
        is_constant = all(b.scope == "global" and b not in draft.written for b in sources)
        return is_constant and changing.isdisjoint(used)

    def can_open(branch: If) -> bool:
        """A value that only one statement can compute would not reach the others' guards."""
        named = (stmt for block in blocks(branch) for stmt in block if not blocks(stmt))
        matters = any(isinstance(stmt, Mma) or stmt in loads for stmt in walk([branch]))
        fixed = all(isinstance(s, Let) and is_fixed(s) for s in named if bound_by(s))
        return matters and fixed and is_fixed(branch)

    def holds_up_mmas(branch: If) -> bool:
        """Whether the branch has several statements, and some need an MMA to end."""
        inside = [stmt for block in blocks(branch) for stmt in block]
        needs = any(not sums.isdisjoint(touched(stmt)) for stmt in inside)
        is_plain = not any(s in loads or isinstance(s, Mma) for s in walk(inside))
        is_plain = is_plain and not any(bound_by(stmt) for stmt in inside if not blocks(stmt))
        return needs and len(inside) > 1 and is_plain and not is_thread_level(branch)

    def visit(block: Block, guards: tuple[Guard, ...]) -> Iterator[Op]:
        for stmt in block:
            if isinstance(stmt, Let) and is_fixed(stmt):
                body.names[stmt] = guards
            elif isinstance(stmt, If) and can_open(stmt):
                yield from visit(stmt.then, (*guards, (stmt, True)))
                yield from visit(stmt.otherwise, (*guards, (stmt, False)))
            elif isinstance(stmt, If) and holds_up_mmas(stmt):
                flag = draft.keep(Buffer("condition", (1,), "bool", "local", stmt.span))
                yield Op(
                    (Store(flag, (const(0),), stmt.condition, span=stmt.span),), "work", guards
                )
                branch = If(flag.load([0]), (), span=stmt.span)
                yield from visit(stmt.then, (*guards, (branch, True)))
                yield from visit(stmt.otherwise, (*guards, (branch, False)))
            else:
                changing.update(() if blocks(stmt) else bound_by(stmt))
                kind = "load" if stmt in loads else _kind(stmt, hidden)
                is_flagged = any(own_accesses(b) and not is_fixed(b) for b, _ in guards)
                kind = "work" if kind == "scalar" and is_flagged else kind
                yield Op((stmt,), kind, guards, loads.get(stmt))

    body.ops = list(visit(loop.body, ()))
    for op in body.ops:
        _skip_repeats(op, body, loop, draft)
    return body


def _skip_repeats(op: Op, body: Body, loop: For, draft: Draft) -> None:
    """A box that stays the same for several trips is loaded once, and so needs fewer slots."""
    load, (copy,) = op.load, op.stmts
    if not (load and load.role == "producer" and isinstance(copy, Copy)) or op.guards:
        return
    readers = [other for other in body.ops if other is not op and load.tile in other.touched]
    if len(readers) != 1 or load.tile in readers[0].writes or load.depth < 2:
        return
    if not _is_worth_a_ring(readers[0], body):
        return
    if period := period_of(copy.src, loop, draft.facts):
        # Loads that move together have one guard, and so can have one ring.
        alike = (x for x in body.ops if x.period and same(list(x.period[1:]), list(period[1:])))
        guards = ((If(period.begins, (), span=copy.span), True),)
        op.guards, op.period = next((other.guards for other in alike), guards), period
        op.load = replace(load, depth=max(-(-load.depth // period.trips), 2))


def _is_worth_a_ring(reader: Op, body: Body) -> bool:
    """A loop that expands codes is short of issue slots, and one more ring would take some. That
    pays only where TMA, which moves a row in a cycle, would otherwise be the slower."""
    loops = find(reader.stmts, Parallel)
    loops = [loop for loop in loops if any(expands_codes(s.value) for s in find([loop], Store))]
    if not loops:
        return True
    rows = sum(prod(op.load.tile.shape[:-1]) for op in body.ops if op.load)
    multiplying = sum(mma.plan.cost for op in body.ops for mma in op.mmas)
    return rows > max(prod(loops[0].extents) / _CODES_PER_CYCLE, multiplying)


def _kind(stmt: Stmt, hidden: Taint) -> Kind:
    inside = list(walk([stmt]))
    multiplies = any(isinstance(each, Mma) for each in inside)
    if multiplies and all(isinstance(each, Mma | Let | If | For) for each in inside):
        return "mma"
    is_private = all(buffer.scope == "local" for buffer in writes(stmt))
    is_plain = is_thread_level(stmt) and not any(isinstance(s, Intrinsic) for s in inside)
    return "scalar" if is_private and is_plain and not all(map(hidden.reaches, inside)) else "work"


def name_operations(ops: list[Op]) -> None:
    """Name each after what it writes. Those that write the same are numbered in their order."""
    seen: Counter[str] = Counter()
    for op in ops:
        seen[name := _name(op)] += 1
        op.name = name if seen[name] == 1 else f"{name} #{seen[name]}"


def _name(op: Op) -> str:
    first = op.stmts[0]
    while isinstance(first, ThreadGroup) and len(first.body) == 1:
        first = first.body[0]
    results = [b for b in op.writes if op.kind != "sweep" or b.scope != "fragment"]
    copies = {region.buffer for mma in op.mmas for region in mma.scale_copies}
    results = [buffer for buffer in results if buffer not in copies]
    names = sorted({buffer.name for buffer in results} | {str(var.name) for var in op.binds})
    verb: str
    if op.kind in ("load", "mma"):
        verb = op.kind
    elif any(buffer.scope == "global" for buffer in results):
        verb = "store"
    elif op.kind == "sweep":
        verb = "update"
    elif isinstance(first, Transfer):
        verb = "read" if first.load else "write"
    else:
        verb = "reduce" if isinstance(first, Fold) else "compute" if names else "run"
    return f"{verb} {', '.join(names) or getattr(first, 'name', type(first).__name__.lower())}"
