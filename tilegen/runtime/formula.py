"""Integer formulas over a kernel's dynamic sizes, as plain data that JSON can hold.

A formula is an int, the name of a symbol, or a tuple `(operator, *operands)`. Arithmetic is
Python's: exact, with `//` and `%` rounding down. Comparisons and logic give 0 or 1.

    ("//", ("+", "n", 127), 128)        # n / 128, rounded up
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

Formula: TypeAlias = int | str | tuple[Any, ...]
Values: TypeAlias = Mapping[str, int]

#: The symbol for the number of multiprocessors of the device that runs the kernel.
SM_COUNT = "#sms"


def _shift_left(value: int, count: int) -> int:
    if count > 128:
        raise OverflowError(f"a shift by {count} bits")
    return value << count


#: These take two or more operands and fold from the left.
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "<<": _shift_left,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "~": operator.invert,
    "not": operator.not_,
}


@lru_cache(maxsize=4096)
def compiled(formula: Formula) -> Callable[[Values], int]:
    """A function from symbol values to the formula's. `and`, `or` and `select` are lazy.

    Raises ValueError if the formula is malformed.
    """
    match formula:
        case int():
            return lambda values: int(formula)
        case str():
            return operator.itemgetter(formula)
        case (str(name), *operands):
            return _apply(name, [compiled(operand) for operand in operands])
    raise ValueError(f"{formula!r} is not a formula")


def _apply(name: str, parts: list[Callable[[Values], int]]) -> Callable[[Values], int]:
    match parts:
        case [a] if name in _UNARY:
            return lambda values: int(_UNARY[name](a(values)))
        case [a, b] if name in _COMPARISONS:
            return lambda values: int(_COMPARISONS[name](a(values), b(values)))
        case [_, *_] if name in _FOLDS:
            return lambda values: reduce(_FOLDS[name], [part(values) for part in parts])
        case [condition, a, b] if name == "select":
            return lambda values: a(values) if condition(values) else b(values)
        case _ if name in ("and", "or"):
            combine = all if name == "and" else any
            return lambda values: int(combine(part(values) for part in parts))
    raise ValueError(f"no operator {name!r} takes {len(parts)} operands")


def symbols(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return set().union(*map(symbols, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def solve(formula: Formula, result: int, values: Values) -> dict[str, int]:
    """The one unknown symbol of a formula such as `n + 1` or `2 * n`, or nothing.

    Division rounds down, so the caller must check the formula afterwards.
    """
    match formula:
        case str() if formula not in values:
            return {formula: result}
        case ("+" | "-" | "*" as name, a, b):
            if name != "-" and symbols(a) <= values.keys():
                a, b = b, a
            if symbols(b) <= values.keys():
                known = compiled(b)(values)
                if name != "*":
                    return solve(a, result - known if name == "+" else result + known, values)
                if known:
                    return solve(a, result // known, values)
    return {}


def show(formula: Formula, nested: bool = False) -> str:
    """The formula as Python would spell it."""
    if not isinstance(formula, tuple):
        return str(formula)
    name, *operands = formula
    if name in ("min", "max", "select"):
        return f"{name}({', '.join(map(show, operands))})"
    parts = [show(operand, nested=True) for operand in operands]
    if name in _UNARY and len(parts) == 1:
        text = f"not {parts[0]}" if name == "not" else f"{name}{parts[0]}"
    else:
        text = f" {name} ".join(parts) or str(int(name == "and"))
    return f"({text})" if nested else text


def show_all(formulas: Sequence[Formula]) -> str:
    return f"({', '.join(map(show, formulas))}{',' * (len(formulas) == 1)})"
