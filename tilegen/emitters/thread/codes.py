"""Finds which bits of a loaded word a quantised value is, and what number they stand for.

Authors unpack a weight in many ways: by shifts and masks, by `//` and `%`, by a choice between the
halves of a byte, with the sign extended by a shift or by a comparison. So nothing here looks at the
spelling. Following each bit through the expression shows which bits of the word matter. If those
are few, NumPy works the expression out for all their values, and the results name the format.

    cast((word[j // 8] >> j % 8 * 4) & 15, float16) - 8     4 bits from j % 8 * 4 on, less 8
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from tvm import ir, tirx

from tilegen.hardware.atoms import BF16, E2M1, E4M3, E5M2, F16, F32
from tilegen.hardware.dtypes import DTYPES
from tilegen.ir.evaluate import BINARY, NotStaticError
from tilegen.ir.expr import DIVISIONS, Expr, Load, Var, called, dtype_of, loads_in, same

Table = np.ndarray[Any, Any]

#: The floats that a code may be, and those in which arithmetic on a code is followed.
MINIFLOATS, _FLOATS = (E2M1, E4M3, E5M2), (F16, BF16, F32)
_WIDEST_CODE, _LARGEST_OFFSET = 8, 128
#: A word has no more places for a code than it has bits.
_MOST_CASES = 32
_SHIFTS = (tirx.LShift, tirx.RShift)


@dataclass(frozen=True, eq=False)
class Code:
    """A value that is a few neighbouring bits of what one load gives."""

    load: Expr
    #: The lowest of those bits, in each iteration of the loop.
    starts: Table
    width: int
    #: One of `MINIFLOATS`; or None for the integer `(bits ^ flip) + offset`. A signed integer of
    #: four bits has the flip 8 and the offset -8.
    minifloat: str | None = None
    flip: int = 0
    offset: int = 0


def children(node: Expr) -> list[Expr]:
    """The operands of a node. Those of a load only say where it reads, and are left out."""
    if isinstance(node, Load | tirx.Var | tirx.IntImm | tirx.FloatImm):
        return []
    if isinstance(node, tirx.Cast):
        return [node.value]
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    if isinstance(node, ir.Call):
        return called(node)[1]
    return [node.a] if isinstance(node, tirx.Not | tirx.BitwiseNot) else [node.a, node.b]


def with_children(node: Expr, new: list[Expr]) -> Expr:
    if isinstance(node, tirx.Cast):
        return tirx.Cast(dtype_of(node), *new)
    if isinstance(node, ir.Call):
        return tirx.call_pure_extern(dtype_of(node), called(node)[0], *new)
    return type(node)(*new) if new else node


def may_hold_codes(dtype: str) -> bool:
    return dtype in MINIFLOATS or (
        DTYPES[dtype].kind in ("int", "uint") and DTYPES[dtype].bits <= 32
    )


def code_of(expr: Expr, values: Mapping[Var, Table]) -> Code | None:
    """`expr` as a code, if it is one. `values` has the loop's variables in every iteration."""
    load, *others = loads_in(expr) or [None]
    if load is None or not may_hold_codes(dtype_of(load)):
        return None
    if not all(same(load, other) for other in others):
        return None
    shape = np.broadcast_shapes(*(table.shape for table in values.values()))
    try:
        with np.errstate(all="ignore"):
            # Iterations that shift, mask and choose alike are one case.
            steering = [_Case(values).value(part) for part in _without_loads(expr)]
            rows = np.stack([np.broadcast_to(x, shape).ravel() for x in [0, *steering]], -1)
            _, firsts, cases = np.unique(rows, axis=0, return_index=True, return_inverse=True)
            if len(firsts) > _MOST_CASES:
                return None
            flat = {var: np.broadcast_to(table, shape).ravel() for var, table in values.items()}
            fields = [_Case({v: t[n] for v, t in flat.items()}).field(expr) for n in firsts]
    except NotStaticError:
        return None
    starts, (results, *rest) = zip(*fields, strict=True)
    if not all(_is_same_table(results, other) for other in rest):
        return None
    return _named(load, np.array(starts)[cases].reshape(shape), results)


def _without_loads(node: Expr) -> Iterator[Expr]:
    if loads_in(node):
        yield from (part for child in children(node) for part in _without_loads(child))
    elif not isinstance(node, tirx.IntImm | tirx.FloatImm):
        yield node


def _is_same_table(a: Table, b: Table) -> bool:
    if a.shape != b.shape:
        return False
    return bool((((a == b) & (np.signbit(a) == np.signbit(b))) | ((a != a) & (b != b))).all())


def _named(load: Expr, starts: Table, results: Table) -> Code | None:
    """The format in which the bit pattern n stands for `results[n]`."""
    patterns, width = np.arange(len(results)), len(results).bit_length() - 1
    flip = int(results.argmin())
    if abs(results[flip]) <= _LARGEST_OFFSET:
        offset = int(results[flip])
        if _is_same_table(results, ((patterns ^ flip) + offset).astype(np.float64)):
            return Code(load, starts, width, None, flip, offset)
    for dtype in MINIFLOATS:
        if DTYPES[dtype].bits == width and _is_same_table(results, _from_bits(patterns, dtype)):
            return Code(load, starts, width, dtype)
    return None


def _from_bits(bits: Any, dtype: str) -> Any:
    info = DTYPES[dtype]
    unsigned = np.asarray(bits & (1 << info.bits) - 1).astype(f"u{info.bytes}")
    return unsigned.view(info.numpy).astype(np.float64 if info.kind == "float" else np.int64)


def _rounded(value: Any, dtype: str) -> Any:
    """As `dtype` holds it. Integers are kept as int64, and floats as float64."""
    if dtype in _FLOATS:
        return np.asarray(value, np.float32).astype(DTYPES[dtype].numpy).astype(np.float64)
    if DTYPES[dtype].kind == "float" or dtype == "uint64" or np.asarray(value).dtype.kind == "f":
        raise NotStaticError
    return np.asarray(value).astype(dtype).astype(np.int64)


class _Case:
    """An expression whose variables have known values, as a function of the word that it loads."""

    def __init__(self, values: Mapping[Var, Any]) -> None:
        self._values = values
        self._word: Any = np.int64(0)

    def field(self, expr: Expr) -> tuple[int, Table]:
        """The lowest bit that matters, and the result for each value of those that do."""
        mask = reduce(operator.or_, self._sources(expr))
        start = (mask & -mask).bit_length() - 1
        if not 0 < (width := mask.bit_length() - start) <= _WIDEST_CODE or not mask:
            raise NotStaticError
        self._word = np.arange(1 << width, dtype=np.int64) << start
        return start, np.broadcast_to(self.value(expr), 1 << width).astype(np.float64)

    def value(self, node: Expr) -> Any:
        """Exactly what the GPU computes. Raises where that is in any doubt."""
        kind, dtype = type(node), dtype_of(node)
        if kind is Load:
            return _from_bits(self._word, dtype)
        if kind in (tirx.IntImm, tirx.FloatImm):
            return _rounded(node.value, dtype)
        if kind is tirx.Var:
            if node not in self._values:
                raise NotStaticError
            return self._values[node]
        parts = [self.value(child) for child in children(node)]
        if kind is tirx.Cast:
            return _rounded(parts[0], dtype)
        if kind is tirx.Select:
            return np.where(*parts)
        if kind is ir.Call and called(node)[0] == "exp2":
            if dtype not in _FLOATS or not np.isin(parts[0], np.arange(-64, 64)).all():
                raise NotStaticError
            return _rounded(np.exp2(parts[0]), dtype)
        if kind is ir.Call:
            return self._reinterpreted(node, parts)
        if kind is tirx.Div and "float" in dtype and np.all(np.frexp(parts[1])[0] == 0.5):
            kind, parts[1] = tirx.Mul, 1 / parts[1]
        if kind in (tirx.Not, tirx.BitwiseNot):
            return _rounded(parts[0] == 0 if dtype == "bool" else ~parts[0], dtype)
        if "float" in dtype and kind not in (tirx.Add, tirx.Sub, tirx.Mul):
            raise NotStaticError
        if kind in _SHIFTS and not np.all((parts[1] >= 0) & (parts[1] < 32)):
            raise NotStaticError
        if kind in DIVISIONS and not np.all(parts[1] > 0):
            raise NotStaticError
        result = BINARY[kind](*parts)
        # A product that float32 rounds may be fused with the addition after it.
        if dtype == F32 and not np.array_equal(_rounded(result, F32), result, equal_nan=True):
            raise NotStaticError
        return _rounded(result, dtype)

    def _reinterpreted(self, node: Expr, parts: list[Any]) -> Any:
        name, (source, *_) = called(node)
        info = DTYPES[dtype_of(source)]
        if name != "reinterpret" or info.bits > 32 or np.isnan(parts[0]).any():
            raise NotStaticError
        bits = np.asarray(parts[0]).astype(info.numpy).view(f"u{info.bytes}").astype(np.int64)
        return _from_bits(bits, dtype_of(node))

    def _sources(self, node: Expr) -> list[int]:
        """For each bit of the value, a mask of the bits of the word that it may depend on."""
        kind, info = type(node), DTYPES[dtype_of(node)]
        if kind is Load:
            return [1 << bit for bit in range(info.bits)]
        if not loads_in(node):
            return [0] * info.bits
        operands = children(node)
        if kind is tirx.Select and not loads_in(node.condition):
            return self._sources(operands[1 if self.value(node.condition) else 2])
        parts = [self._sources(operand) for operand in operands]
        integers = all(DTYPES[dtype_of(x)].kind in ("int", "uint") for x in (node, *operands))
        if integers and (found := self._through_integers(node, parts)):
            return found
        return [reduce(operator.or_, (mask for part in parts for mask in part))] * info.bits

    def _through_integers(self, node: Expr, parts: list[list[int]]) -> list[int] | None:
        kind, bits, operands = type(node), DTYPES[dtype_of(node)].bits, children(node)
        sign = parts[0][-1] if DTYPES[dtype_of(operands[0])].kind == "int" else 0
        extended = [*parts[0], *[sign] * 128]
        if kind in (tirx.Cast, tirx.BitwiseNot):
            return extended[:bits]
        if kind is ir.Call:
            return parts[0] if called(node)[0] == "reinterpret" else None
        merged = list(map(operator.or_, *parts))
        a, b = (None if loads_in(x) else int(self.value(x)) for x in operands)
        known = b if a is None else a
        if kind is tirx.BitwiseAnd and known is not None:
            return [mask * (known >> bit & 1) for bit, mask in enumerate(merged)]
        if kind in (tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor):
            return merged
        if b is not None and (by := _as_shift(kind, b, is_signed=bool(sign))):
            return by(extended)[:bits]
        carries = kind in (tirx.Add, tirx.Sub, tirx.Mul)
        return list(accumulate(merged, operator.or_)) if carries else None


def _as_shift(kind: type, by: int, *, is_signed: bool) -> Callable[[list[int]], list[int]] | None:
    """What an operation with a constant does to a list of bits, if it only moves or drops some."""
    if kind not in _SHIFTS:
        if by <= 0 or by & (by - 1) or (is_signed and kind in (tirx.Div, tirx.Mod)):
            return None
        by = by.bit_length() - 1
    if not 0 <= by < 32:
        return None
    if kind in (tirx.LShift, tirx.Mul):
        return lambda bits: [0] * by + bits
    if kind in (tirx.RShift, tirx.FloorDiv, tirx.Div):
        return lambda bits: bits[by:]
    return (lambda bits: bits[:by] + [0] * 64) if kind in (tirx.FloorMod, tirx.Mod) else None
