"""Makes a mask cost one comparison with an immediate for each element.

An index is a part of the thread's own plus a step that each register has in all threads. Left to
itself, the CUDA compiler adds up every index, and keeps many of them in registers between trips.

    key + j <= query + i    =>    bound = key - query + own_j - own_i
                                  step_i - step_j >= bound

A distance that is converted to a float, as in a bias by position, is split in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.ir.expr import (
    SIGNED,
    Expr,
    Terms,
    Var,
    cast,
    const,
    constant,
    divisors_in,
    dtype_of,
    loads_in,
    nodes_in,
    same,
    signed_terms,
    size_of,
    substitute,
    variable,
    variables_in,
)
from tilegen.ir.nodes import Block, Let, Parallel, Stmt, Store, buffer_of
from tilegen.ir.walk import bound_by, rewrite, walk

#: What each becomes, once its terms are all on one side.
_COMPARISONS = dict.fromkeys((tirx.LT, tirx.LE, tirx.GT, tirx.GE), tirx.GE)
_COMPARISONS |= {tirx.EQ: tirx.EQ, tirx.NE: tirx.NE}
#: No sum of steps reaches this, so a bound that is clamped to it decides the same.
_FAR = 2**30
#: Spelling out larger names could make an exponentially long condition.
_MOST_NODES = 64


class Comparisons:
    """Of one loop. `own` has each of its variables in the thread's first register."""

    def __init__(self, loop: Parallel, own: Sequence[Expr], out: Builder) -> None:
        assert loop.layout
        self._out, self._own = out, dict(zip(loop.vars, own, strict=True))
        self._spans = dict(zip(loop.vars, loop.layout.padded_shape, strict=True))
        self._inner = {var for stmt in walk([loop]) for var in bound_by(stmt)}
        self._meanings: dict[Var, Expr] = {}
        for let in (stmt for stmt in loop.body if isinstance(stmt, Let)):
            if size_of(spelled := substitute(let.value, self._meanings)) <= _MOST_NODES:
                self._meanings[let.var] = spelled
        #: The conditions of selects that read memory, and so keep their names.
        self._named: set[Var] = set()
        #: For each of the loop's variables, the name of what a register adds to the thread's own.
        self.steps = [variable("step") for _ in loop.vars]

    def with_bounds(self, body: Block) -> Block:
        """The body in terms of `steps`, and of bounds that are emitted now."""

        def change(stmt: Stmt) -> list[Stmt]:
            if isinstance(stmt, Let | Store):
                value = tvm_ffi.structural_map(stmt.value, (tirx.Select, self._select))
                value = tvm_ffi.structural_map(value, (tirx.Cast, self._conversion))
                return [replace(stmt, value=value)]
            return [stmt]

        def name(stmt: Stmt) -> list[Stmt]:
            if isinstance(stmt, Let) and stmt.var in self._named:
                return [replace(stmt, value=self._condition(stmt.value))]
            return [stmt]

        return rewrite(rewrite(body, change), name)

    def _select(self, node: Expr) -> Expr:
        # Of an index, or of the guard of a load, the analyzer needs to know all that it can.
        scopes = {buffer_of(load).scope for load in loads_in(node)}
        if "float" not in dtype_of(node) or "global" in scopes:
            return node
        return tirx.Select(self._condition(node.condition), node.true_value, node.false_value)

    def _conversion(self, node: Expr) -> Expr:
        if "float" not in dtype_of(node) or dtype_of(node.value) != "int32":
            return node
        value = substitute(node.value, self._meanings)
        sums = [each for each in nodes_in(value) if isinstance(each, tirx.Add | tirx.Sub)]
        for part in sorted(sums, key=size_of, reverse=True) if not loads_in(value) else ():
            if dtype_of(part) == "int32" and (simple := self._from_first(part)) is not None:
                swap = type(part), lambda each, a=part, b=simple: b if same(each, a) else each
                return cast(tvm_ffi.structural_map(value, swap), dtype_of(node))
        return node

    def _from_first(self, total: Expr) -> Expr | None:
        """A sum as its value in the thread's first register, plus steps."""
        if not (parts := self._linear(signed_terms(total, 1))) or not any(parts[0].values()):
            return None
        first = self._out.let(self._out.opaque(substitute(total, self._own)), "first")
        return first + self._steps(parts[0])

    def _linear(self, terms: Terms) -> tuple[dict[Var, int], Terms] | None:
        """The factor of each of the loop's variables, and the terms that all iterations share."""
        factors, fixed = dict.fromkeys(self._own, 0), []
        for factor, term in terms:
            if term in factors:
                factors[term] += factor
            elif variables_in(term) & self._inner or loads_in(term) or divisors_in(term):
                return None
            elif factor:
                fixed.append((factor, term))
        return factors, fixed

    def _steps(self, factors: dict[Var, int]) -> Expr:
        pairs = zip(self.steps, factors.values(), strict=True)
        return sum((step * factor for step, factor in pairs if factor), const(0))

    def _condition(self, node: Expr) -> Expr:
        if isinstance(node, tirx.Var) and not loads_in(self._meanings.get(node, node)):
            node = self._meanings.get(node, node)
        if isinstance(node, tirx.Var):
            self._named.add(node)
        if isinstance(node, tirx.And | tirx.Or):
            return type(node)(self._condition(node.a), self._condition(node.b))
        if isinstance(node, tirx.Not):
            return tirx.Not(self._condition(node.a))
        if type(node) not in _COMPARISONS or dtype_of(node.a) not in SIGNED:
            return node
        a, b = (substitute(side, self._meanings) for side in (node.a, node.b))
        high, low = (a, b) if isinstance(node, tirx.GT | tirx.GE) else (b, a)
        strict = isinstance(node, tirx.LT | tirx.GT)
        slack = [*signed_terms(high, 1), *signed_terms(low, -1), (-strict, const(1))]
        simple = self._against_zero(slack, _COMPARISONS[type(node)])
        return node if simple is None else simple

    def _against_zero(self, slack: Terms, test: Callable[[Expr, Expr], Expr]) -> Expr | None:
        if not (parts := self._linear(slack)):
            return None
        factors, fixed = parts
        reach = sum(abs(factor) * self._spans[var] for var, factor in factors.items())
        if not 0 < reach < _FAR or all(constant(term) is not None for _, term in fixed):
            return None
        bound = self._negated([*fixed, *((f, self._own[var]) for var, f in factors.items() if f)])
        return None if bound is None else test(self._steps(factors), bound)

    def _negated(self, parts: Terms) -> Expr | None:
        """Minus the sum. The author only compares its terms, so any may be INT_MAX."""
        reach = 0
        for factor, term in parts:
            low, high = self._out.facts.bounds(term)
            reach += abs(factor) * min(max(-low, high, 1), 2 ** (int(dtype_of(term)[3:]) - 1))
        if reach >= 2**63:
            return None
        wide = "int32" if reach < 2**31 else "int64"
        total = const(0, wide)
        for factor, term in parts:
            total -= cast(term, wide) * const(factor, wide)
        if wide == "int64":
            total = tirx.Max(tirx.Min(total, const(_FAR, wide)), const(-_FAR, wide))
        return self._out.let(self._out.opaque(cast(total, "int32")), "bound")
