"""Writes one role's loop: a prologue, the steady trips and an epilogue, for any trip count."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from tvm import tirx

from tilegen.ir.expr import Expr, Var, cast, const, dtype_of, loads_in, substitute, variable
from tilegen.ir.nodes import Block, If, Let, Stmt
from tilegen.ir.walk import free_variables, substitute_in
from tilegen.passes.program import Draft
from tilegen.passes.schedule.graph import Graph
from tilegen.passes.schedule.operations import Guard
from tilegen.schedule import Schedule


@dataclass(frozen=True)
class Item:
    """Statements that a role runs once for each trip that passes the guards."""

    stmts: Block
    #: None: once in each round, whichever trips it has.
    stage: int | None
    guards: tuple[Guard, ...] = ()
    #: False for scalar code, which the role needs only if its own statements do.
    is_own: bool = True


class StagedLoop:
    """In round `t`, the items of stage `s` work on trip `t - s`, if the loop has such a trip."""

    def __init__(self, draft: Draft, graph: Graph, items: list[Item]) -> None:
        self._draft, self._loop, self._names = draft, graph.loop, graph.body.names
        stages = [item.stage for item in items if item.stage is not None]
        first = min(stages, default=0)
        self._items = [i if i.stage is None else replace(i, stage=i.stage - first) for i in items]
        self.last_stage = max(stages, default=0) - first
        #: The statements that were written for the items that are the role's own.
        self.own: list[Stmt] = []

    def statements(self, schedule: Schedule | None) -> Block:
        """The steady loop keeps the `schedule`, for the passes that finish its expansion."""
        loop = replace(self._loop, schedule=schedule, order=None, stage=None)
        facts, last = self._draft.facts, self.last_stage
        if not self._items:
            return ()
        if not last:
            body = self._round({0: {}}, {})
            return (replace(loop, body=body),)
        dtype, span = dtype_of(loop.var), loop.span
        trips, lets = cast(loop.extent, dtype), []
        if loads_in(trips):
            lets.append(Let(variable("trips", dtype), trips, span=span))
            facts.learn_from(*lets)
            trips = lets[0].var
        fewest, most = facts.bounds(trips)

        def edge(at: Mapping[int, Expr]) -> Block:
            """With one stage to catch up, a loop that runs at all has the trips in question."""
            limits = {s: trip < trips for s, trip in at.items() if last > max(fewest, 1)}
            return self._trips(at, limits, trips)

        whole = [
            stmt
            for t in range(last)
            for stmt in edge({stage: const(t - stage, dtype) for stage in range(t + 1)})
        ]
        if most > last:
            counter = variable(loop.var.name, dtype)
            facts.count(counter, trips - last)
            at = {stage: counter + (last - stage) for stage in range(last + 1)}
            body = self._trips(at, {}, trips)
            whole.append(replace(loop, var=counter, extent=trips - last, body=body))
        end = trips if last <= max(fewest, 1) else tirx.Max(trips, const(last, dtype))
        for t in range(last):
            whole += edge({stage: end - (stage - t) for stage in range(t + 1, last + 1)})
        return (*lets, *whole) if fewest > 0 else (*lets, If(trips > 0, tuple(whole), span=span))

    def _trips(self, at: Mapping[int, Expr], limits: Mapping[int, Expr], trips: Expr) -> Block:
        """A round in which each of some stages has a trip, which may have to be within a limit."""
        loop, lets, values = self._loop, [], {}
        for stage, trip in at.items():
            lets.append(Let(variable(loop.var.name, dtype_of(loop.var)), trip, span=loop.span))
            if limits:  # Its uses stand under the limit.
                self._draft.facts.count(lets[-1].var, trips)
            self._draft.facts.learn_from(lets[-1])
            values[stage] = {loop.var: lets[-1].var}
        return *lets, *self._round(values, limits)

    def _round(self, values: Mapping[int, dict[Var, Expr]], limits: Mapping[int, Expr]) -> Block:
        items = [item for item in self._items if item.stage is None or item.stage in values]
        result: list[Stmt] = []
        for stage in (stage for stage in values if stage not in limits):
            result += self._lets([i for i in items if i.stage == stage], (), values[stage])
        for stage, group in groupby(items, lambda item: item.stage):
            run, known = list(group), {} if stage is None else values[stage]
            if stage is None or stage not in limits:
                result += self._guarded(run, (), known)
            else:
                lets = tuple(self._lets(run, (), known := dict(known)))
                inside = *lets, *self._guarded(run, (), known)
                result.append(If(limits[stage], inside, span=self._loop.span))
        return tuple(result)

    def _lets(
        self, items: list[Item], guards: tuple[Guard, ...], values: dict[Var, Expr]
    ) -> Iterator[Stmt]:
        """The names that the items need, of those defined under these guards.

        With several stages, each trip in a round has names of its own, which go in `values`.
        """
        tests = (If(branch.condition, ()) for item in items for branch, _ in item.guards)
        needed = free_variables([*tests, *(stmt for item in items for stmt in item.stmts)])
        for let in reversed(self._names):
            needed |= free_variables([let]) if let.var in needed else set()
        for let in (let for let, at in self._names.items() if at == guards and let.var in needed):
            if values:
                own = variable(let.var.name, dtype_of(let.var))
                new = replace(let, var=own, value=substitute(let.value, values))
                self._draft.facts.learn_from(new)
                values[let.var], let = own, new
            yield let

    def _guarded(
        self, items: list[Item], guards: tuple[Guard, ...], values: dict[Var, Expr]
    ) -> Iterator[Stmt]:
        """Items of one stage, inside `guards` already. Neighbours share any further branch."""
        depth = len(guards)
        for further, group in groupby(items, lambda item: item.guards[depth : depth + 1]):
            run = list(group)
            if not further:
                for item in run:
                    stmts = substitute_in(item.stmts, values) if values else item.stmts
                    self.own += stmts if item.is_own else ()
                    yield from stmts
                continue
            (branch, side), inner, known = further[0], (*guards, *further), dict(values)
            lets = tuple(self._lets(run, inner, known))
            condition = substitute(branch.condition, values)
            body = *lets, *self._guarded(run, inner, known)
            yield If(condition if side else tirx.Not(condition), body, span=branch.span)
