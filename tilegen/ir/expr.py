"""Building, reading and rewriting TVM's scalar expressions.

Tile IR uses variables, constants, loads, casts, `call`, and TVM's arithmetic, bitwise, comparison
and logical nodes. Both operands of a node have one dtype. `Select`, `And` and `Or` evaluate only
what they need. `Min` and `Max` of floats skip NaN. `Div` and `Mod` of integers truncate.
Signed arithmetic of 32 or 64 bits must not overflow, except for the sum in a `ceildiv`.

TVM's operators and simplifier treat floats as reals (`x * 0.0` becomes 0), so floats are built
with the node constructors and never simplified.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import tvm_ffi
from tvm import ir, tirx

Expr: TypeAlias = Any
Var: TypeAlias = Any

Load = ir.TensorLoad

#: The integer types whose arithmetic must not overflow. All others wrap.
SIGNED = ("int32", "int64")
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
_WIDENED = (*DIVISIONS, tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, tirx.LShift, tirx.RShift)
_LONGEST_CHAIN = 16


#: TVM has one object for each scalar type, and takes a microsecond to name it.
_TYPES = {name: ir.PrimType(name) for name in ("bool", "int32", "uint32", "int64", "float32")}
_NAMES = {each.__chandle__(): name for name, each in _TYPES.items()}


def dtype_of(expr: Expr) -> str:
    return _NAMES.get((kind := expr.ty).__chandle__()) or str(kind.dtype)


def variable(name: str, dtype: str = "int32") -> Var:
    return tirx.Var(name, dtype)


def const(value: float, dtype: str = "int32") -> Expr:
    if "float" in dtype:
        return tirx.FloatImm(dtype, float(value))
    return tirx.const(int(value), dtype)


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def as_expr(value: int | Expr, dtype: str = "int32") -> Expr:
    if isinstance(value, bool):
        return TRUE if value else FALSE
    if isinstance(value, int):
        return const(value, "int64" if dtype == "int32" and abs(value) >= 2**31 else dtype)
    return value


def constant(value: int | Expr) -> int | None:
    """The value of an integer or boolean literal, else None."""
    if isinstance(value, int):
        return value
    return int(value.value) if isinstance(value, tirx.IntImm) else None


def cast(value: Expr, dtype: str) -> Expr:
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def widened(index: Expr) -> Expr:
    """`index` computed in 64 bits throughout, so that no step on the way overflows."""
    if dtype_of(index) != "int32":
        return cast(index, "int64")
    if isinstance(index, tirx.IntImm):
        return const(index.value, "int64")
    if isinstance(index, _WIDENED):
        return type(index)(widened(index.a), widened(index.b))
    if isinstance(index, tirx.Select):
        return tirx.Select(index.condition, widened(index.true_value), widened(index.false_value))
    return cast(index, "int64")


def ceildiv(dividend: Expr, divisor: int | Expr) -> Expr:
    """`(a + (b - 1)) // b`, a form that is emitted so that it cannot overflow."""
    if (a := constant(dividend)) is not None and (b := constant(divisor)) is not None:
        return const(-(-a // b), dtype_of(dividend))
    return (dividend + (divisor - 1)) // divisor


def is_ceildiv(expr: Expr) -> bool:
    if not isinstance(expr, tirx.FloorDiv) or not isinstance(expr.a, tirx.Add):
        return False
    excess, divisor = expr.a.b, expr.b
    if isinstance(excess, tirx.Cast) and isinstance(divisor, tirx.Cast):
        excess, divisor = excess.value, divisor.value
    return same(excess, divisor - 1)


def nodes_in(expr: Expr, kind: type | tuple[type, ...] = ir.Expr) -> list[Expr]:
    """The nodes of a kind, innermost first. A shared one is listed each time that it occurs."""
    found: list[Expr] = []
    tvm_ffi.structural_walk(expr, (kind, found.append))
    return found


def divisors_in(expr: Expr) -> list[Expr]:
    """What `expr` divides by and is no positive literal, innermost first.

    To divide by zero is undefined in CUDA, so such an expression must stay behind its guards.
    """
    integers = (node.b for node in nodes_in(expr, DIVISIONS) if "float" not in dtype_of(node))
    return [divisor for divisor in integers if (constant(divisor) or 0) <= 0]


def call(name: str, dtype: str, *args: Expr) -> Expr:
    """One of `tilegen.ir.intrinsics.FUNCTIONS`."""
    return tirx.call_pure_extern(dtype, name, *args)


def called(expr: Expr) -> tuple[str, list[Expr]]:
    """The name and the arguments of a `call`."""
    name, *args = expr.args
    return str(name.value), args


def equal(value: Expr, other: int | Expr) -> Expr:
    return tirx.EQ(value, as_expr(other, dtype_of(value)))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return tirx.Select(condition, if_true, if_false)


def conjunction(conditions: Iterable[Expr]) -> Expr:
    parts = [condition for condition in conditions if constant(condition) in (None, 0)]
    if any(constant(part) == 0 for part in parts):
        return FALSE
    while len(parts) > _LONGEST_CHAIN:  # Whatever walks an expression recurses into it.
        starts = range(0, len(parts), _LONGEST_CHAIN)
        parts = [reduce(tirx.And, parts[n : n + _LONGEST_CHAIN]) for n in starts]
    return reduce(tirx.And, parts) if parts else TRUE


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return [*conjuncts(condition.a), *conjuncts(condition.b)]
    return [condition]


class _Contents(NamedTuple):
    #: Keeps the address, by which this is found, from being used again.
    expr: Expr
    loads: list[Expr]
    variables: frozenset[Var]


_RECENT: dict[int, _Contents] = {}
_MOST_RECENT = 1 << 15


def _contents(expr: Expr) -> _Contents:
    """Every pass asks for these, and a walk costs far more than a look-up."""
    if (known := _RECENT.get(address := expr.__chandle__())) is None:
        found: list[Expr] = [expr]
        if type(expr) not in (tirx.IntImm, tirx.FloatImm, ir.Var):
            tvm_ffi.structural_walk(found.pop(), ((Load, ir.Var), found.append))
        variables = (n for n in found if type(n) is ir.Var and isinstance(n.ty, ir.PrimType))
        known = _Contents(expr, [n for n in found if type(n) is Load], frozenset(variables))
        if len(_RECENT) >= _MOST_RECENT:
            _RECENT.clear()
        _RECENT[address] = known
    return known


def loads_in(expr: Expr) -> list[Expr]:
    """Innermost first."""
    return list(_contents(expr).loads)


def variables_in(expr: Expr) -> set[Var]:
    return set(_contents(expr).variables)


def size_of(expr: Expr) -> int:
    return len(nodes_in(expr))


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    if not any(var in values for var in _contents(expr).variables):
        return expr
    return tvm_ffi.structural_map(expr, (ir.Var, lambda var: values.get(var, var)))


def map_loads(expr: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
    """Replace each load, innermost first."""
    return tvm_ffi.structural_map(expr, (Load, rewrite)) if _contents(expr).loads else expr


def same(a: Expr, b: Expr) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def terms(expr: Expr) -> list[tuple[int, Expr]]:
    """An integer as a sum of constant multiples of whatever cannot be taken apart further."""
    if not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul) or dtype_of(expr) not in SIGNED:
        return [(1, expr)]
    if isinstance(expr, tirx.Add | tirx.Sub):
        sign = 1 if isinstance(expr, tirx.Add) else -1
        return [*terms(expr.a), *((sign * factor, term) for factor, term in terms(expr.b))]
    for scale, rest in ((constant(expr.b), expr.a), (constant(expr.a), expr.b)):
        if scale is not None:
            return [(scale * factor, term) for factor, term in terms(rest)]
    return [(1, expr)]


#: A sum: each term with its factor.
Terms: TypeAlias = list[tuple[int, Expr]]


def signed_terms(expr: Expr, scale: int) -> Terms:
    """The terms of `scale * expr`, also those of sums that are widened to 64 bits."""
    found = []
    for factor, term in terms(expr):
        widens = isinstance(term, tirx.Cast) and (dtype_of(term.value), dtype_of(term)) == SIGNED
        found += signed_terms(term.value, scale * factor) if widens else [(scale * factor, term)]
    return found


def separate(index: Expr, moving: Iterable[Var]) -> tuple[Expr, Expr] | None:
    """`index` as a part made of `moving` variables alone plus a part free of them, if it is so."""
    moving, dtype = set(moving), dtype_of(index)
    parts, literals = [const(0, dtype)] * 2, 0
    for factor, term in terms(index):
        used = variables_in(term)
        if used & moving and (used - moving or loads_in(term)):
            return None
        literals += abs(factor * (constant(term) or 0))
        if max(literals, abs(factor)) >= 2 ** (63 if dtype.endswith("64") else 31):
            return None  # TVM's operators would fold these with wrap-around.
        side = 0 if used & moving else 1
        parts[side] = parts[side] + term * factor if factor > 0 else parts[side] - term * -factor
    return parts[0], parts[1]


def is_lazy(whole: Expr, load: Expr) -> bool:
    """Whether evaluating `whole` may skip the load."""
    lazy: list[Expr] = []

    def collect(node: Expr) -> None:
        selects = isinstance(node, tirx.Select)
        for part in (node.true_value, node.false_value) if selects else (node.b,):
            lazy.extend(loads_in(part))

    tvm_ffi.structural_walk(whole, ((tirx.Select, tirx.And, tirx.Or), collect))
    return any(load.same_as(other) for other in lazy)


def is_zero(expr: Expr) -> bool:
    """Whether `expr` is a literal whose bits are all zero."""
    while isinstance(expr, tirx.Cast):
        expr = expr.value
    literal = isinstance(expr, tirx.IntImm | tirx.FloatImm)
    return literal and expr.value == 0 and math.copysign(1, expr.value) > 0
