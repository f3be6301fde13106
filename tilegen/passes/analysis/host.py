"""What the host can work out before a launch."""

from __future__ import annotations

from tvm import ir, tirx

from tilegen.ir.expr import SIGNED, Expr, divisors_in, dtype_of, loads_in, nodes_in, variables_in
from tilegen.passes.program import Draft, TileProgram


def surely_runs(draft: Draft, trips: Expr) -> bool:
    """Whether there is at least one trip. A variant that is chosen at launch may assume so."""
    if draft.facts.bounds(trips)[0] > 0:
        return True
    if draft.speculative and draft.has_other_variant and host_knows(draft, trips):
        draft.conditions.append(trips > 0)
        return True
    return False


def host_knows(program: TileProgram, expr: Expr) -> bool:
    """Whether the host, whose integers never wrap, finds the value that the device does."""
    nodes = nodes_in(expr)
    return (
        variables_in(expr) <= set(program.symbols)
        and not loads_in(expr)
        and not any(isinstance(n, ir.Call | tirx.Div | tirx.Mod | tirx.BitwiseNot) for n in nodes)
        and all(dtype_of(node) in (*SIGNED, "bool") for node in nodes)
        and all(program.facts.fits(n.value, dtype_of(n)) for n in nodes if _narrows(n))
        and not divisors_in(expr)
    )


def _narrows(node: Expr) -> bool:
    return isinstance(node, tirx.Cast) and dtype_of(node) != "int64"
