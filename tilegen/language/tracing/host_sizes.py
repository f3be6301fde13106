"""Arithmetic on sizes and scalar parameters outside `T.Kernel`, where no `Let` can be emitted.

Repeating `n = n + n // 2` doubles the expression each time. So a long one is abbreviated to a
variable, which each launch defines first. The host needs grids and shapes, so those are expanded.
"""

from __future__ import annotations

from typing import NamedTuple

from tilegen.errors import Span
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.expr import Expr, Var
from tilegen.ir.facts import Facts
from tilegen.language.tracing.tracer import Tracer, here, refuse

_MOST_HOST_NODES = 20_000


class _Definition(NamedTuple):
    order: int
    value: Expr
    #: The value without abbreviations, or None if that is too large.
    spelt: Expr | None


#: Sizes outlive traces, and so must these.
_DEFINITIONS: dict[Var, _Definition] = {}


def _spelt(expr: Expr) -> Expr | None:
    parts = {var: _DEFINITIONS[var].spelt for var in ex.variables_in(expr) if var in _DEFINITIONS}
    if any(part is None for part in parts.values()):
        return None
    whole = ex.substitute(expr, parts)
    return whole if not parts or ex.size_of(whole) <= _MOST_HOST_NODES else None


def abbreviated(expr: Expr) -> Var:
    var = ex.variable("size", ex.dtype_of(expr))
    _DEFINITIONS[var] = _Definition(len(_DEFINITIONS), expr, _spelt(expr))
    return var


def spelt_out(expr: Expr, span: Span | None = None) -> Expr:
    """`expr` with its abbreviations expanded, for a grid or a shape that the host computes."""
    if (whole := _spelt(expr)) is None:
        refuse(
            f"spelt out, this extent takes more than {_MOST_HOST_NODES} operations",
            "Work it out in Python, and pass it as a scalar parameter.",
            span=span,
        )
    return whole


def require(tracer: Tracer, expr: Expr) -> None:
    """Note the sizes that `expr` needs, and have the launches define its abbreviations."""
    pending, new = [expr], []
    while pending:
        for var in ex.variables_in(pending.pop()):
            if var not in _DEFINITIONS:
                if var not in tracer.sizes:
                    tracer.sizes[var] = here()
            elif var not in tracer.abbreviations:
                tracer.abbreviations.add(var)
                new.append(var)
                pending.append(_DEFINITIONS[var].value)
    for var in sorted(new, key=lambda var: _DEFINITIONS[var].order):
        tracer.learn(Facts.define, var, _DEFINITIONS[var].value)
        tracer.begin_with(ir.Let(var, _DEFINITIONS[var].value, span=here()))
