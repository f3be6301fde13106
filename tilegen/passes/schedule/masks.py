"""Finds the trips of a loop in which its masks hide nothing, and the body for those trips.

A mask is a comparison that is linear in the loop's counter and in the variables of a parallel
loop, and that chooses between a value and a constant which hides it, or guards a store of one. A
branch around loops that do so is a mask too, whatever their own comparisons are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import islice

import tvm_ffi
from tvm import tirx

from tilegen.hardware.targets import Threads
from tilegen.ir.expr import (
    FALSE,
    SIGNED,
    TRUE,
    Expr,
    Terms,
    Var,
    cast,
    conjunction,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    same,
    signed_terms,
    size_of,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Block, For, If, Let, Parallel, Stmt, Store
from tilegen.ir.walk import blocks, bound_by, find, map_operands, rewrite, walk
from tilegen.passes.analysis.sites import rewrite_sites
from tilegen.passes.analysis.statements import FEWEST_TRIPS, jumps_out
from tilegen.passes.analysis.taint import divergence
from tilegen.passes.nodes import AsyncLoop, Mma, Producer
from tilegen.passes.options import wanted
from tilegen.passes.program import Draft, TileProgram
from tilegen.schedule import MMA

#: A constant this large hides a score as well as infinity does.
_HUGE = 1e4
#: Spelling out larger names could make an exponentially long condition.
_MOST_NODES = 128
#: Any further masks are tested on every trip.
_MOST_MASKS = 32
#: No term of a comparison may exceed this, so that 64 bits hold the sum of them all.
_LARGEST_TERM = 2**54


def split_at_masks(program: TileProgram) -> TileProgram:
    """Give the trips that no mask touches a loop of their own.

    Needs `schedule_loops` and `pipeline_loads`. Rings keep their own places, so the other roles
    need not know that the compute role's loop has changed.
    Guarantees the same arithmetic in the same order.

        for k < n                                for k < edge
          s = q @ k                        =>      s = q @ k
          s[i, j] = s[i, j] if seen else -inf    for edge <= k < n: the whole body
    """
    draft, taint = Draft.of(program), cache(lambda: divergence(program, program.body))

    def visit(stmt: Stmt, threads: Threads) -> Iterable[Stmt] | None:
        if isinstance(stmt, Producer | Parallel):
            return [stmt]
        if not isinstance(stmt, For) or stmt.kind != "serial" or jumps_out(stmt.body):
            return None
        if not (any(isinstance(inner, Mma) for inner in stmt.body) or _has_issuer(stmt)):
            return None
        # The prologue of a loop in stages has taken one trip.
        is_long = draft.facts.bounds(stmt.extent)[1] >= FEWEST_TRIPS - bool(stmt.schedule)
        if not wanted(draft.options.split_masks, is_long):
            return [stmt]
        return _split(draft, stmt, unmasked(stmt, draft.facts, lambda expr: taint().of(expr)))

    return draft.finish(rewrite_sites(program.body, program.block, visit))


def _has_issuer(loop: For) -> bool:
    return bool(loop.schedule and any(op.role == MMA for op in loop.schedule.operations))


def _split(draft: Draft, loop: For, steady: Unmasked) -> Block:
    if not steady.starts + steady.stops:
        return (loop,)
    facts, dtype, result = draft.facts, dtype_of(loop.var), list[Stmt]()

    def name(value: Expr, text: str) -> Expr:
        if (known := facts.value(value)) is not None:
            return const(known, dtype)
        result.append(let := Let(variable(text, dtype), value, span=loop.span))
        facts.learn_from(let)
        return let.var

    trips, zero = name(cast(loop.extent, dtype), "trips"), const(0, dtype)
    start = name(
        tirx.Max(tirx.Min(reduce(tirx.Max, [*steady.starts, zero]), trips), zero), "steady"
    )
    stop = name(tirx.Max(reduce(tirx.Min, [*steady.stops, trips]), start), "edge")
    pieces = [(zero, start, loop.body), (start, stop, steady.body), (stop, trips, loop.body)]
    for first, end, body in pieces[0 if steady.starts else 1 : 3 if steady.stops else 2]:
        if facts.bounds(end - first)[1] > 0:
            trip = variable(loop.var.name, dtype)
            work = tuple(stmt for stmt in body if not isinstance(stmt, Parallel) or stmt.body)
            body = Let(loop.var, trip + first), *work
            result.append(replace(loop, var=trip, extent=end - first, body=body))
    draft.applied.add("split_masks")
    draft.note("schedule", "the trips that no mask touches have a loop of their own", loop.span)
    return tuple(result)


@dataclass(frozen=True)
class Unmasked:
    """`body` serves the trips from the greatest of `starts` to the least of `stops`."""

    body: Block
    starts: list[Expr]
    stops: list[Expr]


def unmasked(loop: For, facts: Facts, diverges: Callable[[Expr], bool]) -> Unmasked:
    """`diverges` says whether a value may differ between threads, which a loop's trips must not."""
    finder = _Finder(loop, facts, diverges)

    def change(stmt: Stmt) -> list[Stmt]:
        # In a load that runs ahead, the counter stands for a later trip.
        ahead = isinstance(stmt, AsyncLoop) and stmt.ring
        return [finder.parallel(stmt) if isinstance(stmt, Parallel) and not ahead else stmt]

    body = rewrite(rewrite(loop.body, finder.branch), change)
    starts, stops, dtype = finder.starts, finder.stops, dtype_of(loop.var)
    if finder.invariants:  # All trips or none, said so that the body needs no third copy.
        holds, ends = conjunction(finder.invariants), (const(0, dtype), const(_last(dtype), dtype))
        if starts and not stops:
            starts.append(tirx.Select(holds, *ends))
        else:
            stops.append(tirx.Select(holds, *ends[::-1]))
    return Unmasked(body, starts, stops)


def _last(dtype: str) -> int:
    return (1 << int(dtype[3:]) - 1) - 1


def _literal(expr: Expr) -> float | None:
    while isinstance(expr, tirx.Cast):
        expr = expr.value
    return float(expr.value) if isinstance(expr, tirx.FloatImm | tirx.IntImm) else None


def _hides(value: Expr, other: Expr) -> bool:
    known, kept = _literal(value), _literal(other)
    if known is None or "float" not in dtype_of(value):
        return False
    return kept is None or (abs(known) >= _HUGE > abs(kept))


def _stored_constant(block: Block) -> Expr | None:
    """The literal, if all that the block does is to store one."""
    store = block[0] if len(block) == 1 else None
    return store.value if isinstance(store, Store) and _literal(store.value) is not None else None


def only_masks(block: Block) -> bool:
    """Whether the block is element-wise work that hides something."""
    found: list[bool] = []

    def select(node: Expr) -> Expr:
        sides = node.true_value, node.false_value
        found.append(_hides(*sides) or _hides(*sides[::-1]))
        return node

    for stmt in walk(block):
        map_operands(stmt, lambda e: tvm_ffi.structural_map(e, (tirx.Select, select)))
        found += [_stored_constant(b) is not None for b in blocks(stmt) if isinstance(stmt, If)]
    return any(found) and all(type(stmt) in (Parallel, Let) for stmt in block)


def _meanings(loop: For) -> dict[Var, Expr]:
    """What the loop's names for arithmetic stand for. A load that runs ahead rebinds a counter."""
    values: dict[Var, Expr | None] = {loop.var: None}
    for stmt in walk(loop.body):
        for var in bound_by(stmt):
            value = stmt.value if isinstance(stmt, Let) and not loads_in(stmt.value) else None
            values[var] = value if same(values.get(var, value), value) else None
    meanings: dict[Var, Expr] = {}
    for var, value in values.items():
        if value is not None and size_of(spelled := substitute(value, meanings)) <= _MOST_NODES:
            meanings[var] = spelled
    return meanings


class _Finder:
    def __init__(self, loop: For, facts: Facts, diverges: Callable[[Expr], bool]) -> None:
        self._counter, self._facts, self._diverges = loop.var, facts, diverges
        self._changing = {loop.var, *(var for stmt in walk(loop.body) for var in bound_by(stmt))}
        self._meanings = _meanings(loop)
        #: The conditions that read memory and so keep their names, with the value that is wanted.
        self._named: dict[Var, bool] = {}
        self.starts: list[Expr] = []
        self.stops: list[Expr] = []
        #: What must hold of the branches' comparisons that are the same in every trip.
        self.invariants: list[Expr] = []

    def branch(self, stmt: Stmt) -> list[Stmt]:
        """Nothing, for a branch around masks that the steady trips do not take."""
        if not isinstance(stmt, If) or stmt.otherwise or not only_masks(stmt.then):
            return [stmt]
        condition = self._settled(stmt.condition, False, None)
        return [] if constant(condition) == 0 else [replace(stmt, condition=condition)]

    def parallel(self, loop: Parallel) -> Stmt:
        def select(node: Expr) -> Expr:
            sides = node.true_value, node.false_value
            if not (_hides(*sides) or _hides(*sides[::-1])):
                return node
            condition = self._settled(node.condition, not _hides(*sides), loop)
            known = constant(condition)
            return tirx.Select(condition, *sides) if known is None else sides[not known]

        def change(stmt: Stmt) -> Iterator[Stmt]:
            stmt = map_operands(stmt, lambda e: tvm_ffi.structural_map(e, (tirx.Select, select)))
            if isinstance(stmt, If) and any(_stored_constant(b) is not None for b in blocks(stmt)):
                sides = stmt.then, stmt.otherwise
                then, otherwise = map(_stored_constant, sides)
                wanted = then is None or (otherwise is not None and _hides(otherwise, then))
                stmt = replace(stmt, condition=self._settled(stmt.condition, wanted, loop))
                if (known := constant(stmt.condition)) is not None:
                    yield from sides[not known]
                    return
            if not _copies_itself(stmt):
                yield stmt

        def name(stmt: Stmt) -> list[Stmt]:
            if not isinstance(stmt, Let) or stmt.var not in self._named:
                return [stmt]
            return [replace(stmt, value=self._settled(stmt.value, self._named.pop(stmt.var), loop))]

        body = rewrite(loop.body, change)
        while not self._named.keys().isdisjoint(let.var for let in find(body, Let)):
            body = rewrite(body, name)
        return replace(loop, body=body)

    def _settled(self, condition: Expr, wanted: bool, loop: Parallel | None) -> Expr:
        """The condition without the comparisons that are `wanted` throughout the steady trips."""
        condition = substitute(condition, self._meanings)
        if isinstance(condition, tirx.Var):
            self._named[condition] = wanted
        if isinstance(condition, tirx.Not):
            inner = self._settled(condition.a, not wanted, loop)
            return (
                tirx.Not(inner) if constant(inner) is None else FALSE if constant(inner) else TRUE
            )
        if isinstance(condition, tirx.And if wanted else tirx.Or):
            a, b = (self._settled(part, wanted, loop) for part in (condition.a, condition.b))
            if constant(a) == wanted:
                return b
            return a if constant(b) == wanted else type(condition)(a, b)
        if not isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            return condition
        if dtype_of(condition.a) not in SIGNED or loads_in(condition):
            return condition
        # The condition has the wanted value when the slack is not negative.
        sign = 1 if isinstance(condition, tirx.GT | tirx.GE) == wanted else -1
        strict = isinstance(condition, tirx.LT | tirx.GT) == wanted
        slack = [
            *signed_terms(condition.a, sign),
            *signed_terms(condition.b, -sign),
            (-strict, const(1)),
        ]
        bounds = [self._bound(each, loop) for each in islice(self._cases(slack), _MOST_MASKS + 1)]
        count = len(self.starts + self.stops + self.invariants) + len(bounds)
        if None in bounds or count > _MOST_MASKS:
            return condition
        for kind, bound in filter(None, bounds):
            kind.append(bound)
        return TRUE if wanted else FALSE

    def _bound(self, slack: Terms, loop: Parallel | None) -> tuple[list[Expr], Expr] | None:
        """The trips in which a sum of terms is not negative in any iteration of `loop`.

        That is a start, a stop or an invariant, with the list of its kind.
        """
        extents = dict(zip(loop.vars, loop.extents, strict=True)) if loop else {}
        factors, fixed, least = dict.fromkeys([self._counter, *extents], 0), [], 0
        for factor, term in slack:
            if (known := constant(term)) is not None:
                least += factor * known
            elif term in factors:
                factors[term] += factor
            elif variables_in(term) & self._changing or self._diverges(term):
                return None
            elif factor:
                fixed.append((factor, term))
        least += sum(min(factors[var], 0) * (extent - 1) for var, extent in extents.items())
        step = factors[self._counter]
        if max(abs(n) for n in (least, step, *(f for f, _ in fixed))) > _LARGEST_TERM:
            return None
        if step < 0:
            return self.stops, self._trip(fixed, least - step, -step, never=0)
        if step > 0:
            negated, last = [(-f, term) for f, term in fixed], _last(dtype_of(self._counter))
            return self.starts, self._trip(negated, step - 1 - least, step, never=last)
        # One of single elements may fail in most tiles, which would then lose the other bounds too.
        return None if loop else (self.invariants, self._trip(fixed, least + 1, 1, never=0) > 0)

    def _cases(self, slack: Terms) -> Iterator[Terms]:
        """Sums with no changing minimum added or maximum subtracted, whose least is `slack`."""
        for place, (factor, term) in enumerate(slack):
            is_least = isinstance(term, tirx.Min if factor > 0 else tirx.Max)
            if is_least and variables_in(term) & self._changing:
                others = [*slack[:place], *slack[place + 1 :]]
                for side in (term.a, term.b):
                    yield from self._cases([*others, *signed_terms(side, factor)])
                return
        yield slack

    def _trip(self, fixed: Terms, offset: int, step: int, never: int) -> Expr:
        """`(sum of terms + offset) // step`, or `never` where it is not safe to work that out.

        The author only compares these terms, perhaps behind guards, so any may be INT_MAX.
        """
        safe = [divisor > 0 for _, term in fixed for divisor in divisors_in(term)]
        reach = abs(offset) + step
        for factor, term in fixed:
            low, high = self._facts.bounds(term)
            largest = min(max(-low, high, 1), _last(dtype_of(term)) + 1)
            if largest > (limit := _LARGEST_TERM // abs(factor)):
                safe += [term <= limit, term >= -limit]
            reach += largest * abs(factor)
        dtype = dtype_of(self._counter)
        wide = "int32" if reach < 2**31 else "int64"
        total = const(0, wide)
        for factor, term in fixed:
            total += cast(term, wide) * const(factor, wide)
        trip = (total + const(offset, wide)) // const(step, wide)
        if (wide, dtype) == ("int64", "int32"):  # A trip out of this range is out of the loop's.
            trip = tirx.max(tirx.min(trip, const(2**31 - 1, wide)), const(0, wide))
        trip = cast(trip, dtype)
        return tirx.Select(conjunction(safe), trip, const(never, dtype)) if safe else trip


def _copies_itself(stmt: Stmt) -> bool:
    return isinstance(stmt, Store) and same(stmt.value, stmt.buffer.load(stmt.indices))
