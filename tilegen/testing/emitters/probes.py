"""Inputs for a case, and the results that NumPy expects of them.

Random inputs from a type's whole range would need a tolerance, and small faults hide under one. So
each probe keeps every partial sum exact, in whatever order it is formed: one operand takes the
whole range, and the other has so few ones that no sum rounds. Results must then be equal.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np

from tilegen.emitters import Target
from tilegen.hardware.atoms import E4M3, F8F6F4, F32
from tilegen.testing.emitters.cases import Case
from tilegen.testing.emitters.values import Array, Values, random_codes

#: The significant bits of tf32, and those that Ada's and Hopper's FP8 sums are sure to keep.
_TF32_DIGITS, FP8_SUM_DIGITS = 11, 13
#: No tensor-core instruction has fewer rows or columns. An element need meet only one of so many.
LEAST_SIDE = 8
#: The most blocks that one operand's values are spread over.
_MOST_BLOCKS = 16
#: The ways to keep two elements of four.
_PATTERNS = 6
_PARTNER = {"A": "B", "B": "A"}


@dataclass(frozen=True)
class Probes:
    """Inputs for one launch. Each operand is [probe, row, column], with K last in A and B."""

    case: Case
    #: What each probe tries.
    purposes: list[str]
    operands: dict[str, Array]
    #: How many times the kernel runs the product. With two, a run-time clear holds for the first.
    trips: int = 1

    @classmethod
    def of(cls, case: Case, purpose: str, **given: Array) -> Self:
        """The operands that are not given are zeros, but scales and extras are ones."""
        count = max(len(values) for values in given.values())
        operands = {
            name: np.broadcast_to(
                given.get(name, float(name not in ("A", "B", "C"))), (count, *shape)
            )
            for name, shape in shapes_of(case).items()
        }
        return cls(case, [purpose] * count, operands)

    @classmethod
    def joined(cls, parts: list[Probes]) -> Probes:
        names = parts[0].operands
        operands = {name: np.concatenate([x.operands[name] for x in parts]) for name in names}
        purposes = [purpose for part in parts for purpose in part.purposes]
        return replace(parts[0], purposes=purposes, operands=operands)

    @property
    def clears(self) -> bool:
        return self.case.clear == "always" or (self.case.clear, self.trips) == ("run time", 2)

    @cached_property
    def factors(self) -> tuple[Array, Array]:
        """The matrices that A and B stand for, with their scales or extras."""
        a, b = self.operands["A"], self.operands["B"]
        if scaling := self.case.scaling:
            a = a * self.operands["scale_A"].repeat(scaling.block, -1)
            b = b * self.operands["scale_B"].repeat(scaling.block, -1)
        return a, b

    @cached_property
    def expected(self) -> Array:
        case, (a, b), c = self.case, self.factors, self.operands["C"]
        times = (-1) ** len(case.negate) * (1 if case.clear == "always" else self.trips)
        total = times * (a @ b.swapaxes(1, 2)) + (0 if self.clears else c)
        result = Values(case.dtypes[2])
        return np.asarray(total if result.is_float else result.rounded(total))

    def wrong(self, results: Array) -> Array:
        expected = self.expected
        return np.asarray((results != expected) & ~(np.isnan(results) & np.isnan(expected)))


def shapes_of(case: Case) -> dict[str, tuple[int, int]]:
    """A pair's operands are those of both its blocks, and a sparse A is whole."""
    shapes = {name: operand.shape for name, operand in case.operands.items()}
    if case.pair:
        shapes = {x: (rows * (2 - (x == "scale_B")), cols) for x, (rows, cols) in shapes.items()}
    if case.is_sparse:
        shapes["A"] = shapes.pop("metadata")[0], case.shape[2]
    return shapes


def dtypes_of(case: Case) -> dict[str, str]:
    return {name: case.operands[name].dtype for name in shapes_of(case)}


def has_short_sums(case: Case, target: Target) -> bool:
    return target.has_short_fp8_sums and case.dtypes[0] in F8F6F4


def types_of(case: Case, target: Target) -> dict[str, Values]:
    """The values of each operand that a correct emitter must carry to the result unchanged."""
    types = {name: Values(dtype) for name, dtype in dtypes_of(case).items()}
    total = types["C"].with_digits(FP8_SUM_DIGITS if has_short_sums(case, target) else 53)
    most = _TF32_DIGITS if case.tf32 and case.dtypes[0] == F32 else total.digits
    return {n: x.with_digits(most if x.is_float else 53) for n, x in types.items()} | {"C": total}


class Prober:
    def __init__(self, case: Case, target: Target, seed: int) -> None:
        self._case, self._shapes, self._k = case, shapes_of(case), case.shape[2]
        self._random = np.random.default_rng(seed)
        self._types, self._is_short = types_of(case, target), has_short_sums(case, target)
        self._sum = self._types["C"]
        #: Sums below 2 to this power are exact. Tensor cores cut, where they should round.
        self._room = self._sum.digits - (self._sum.bits >= 32)

    def once(self, *, is_first: bool) -> Probes:
        """The first case with some types tries all their values. Later ones take a sample."""
        parts = [self._dense(_PATTERNS if self._case.is_sparse else 1), self._old_sums()]
        for name in "AB":
            parts += [self._each_value(name, _MOST_BLOCKS if is_first else 1)]
            parts += [*self._each_bit(name), *self._non_finite(name)]
            parts += [self._each_scale(name)] if self._case.scaling else []
        return Probes.joined(parts)

    def twice(self) -> Probes:
        """A second trip shows an operand that the first has damaged, and a clear that sticks."""
        again = replace(self._dense(1), trips=2)
        if again.clears:
            junk = self._sum.decode(random_codes(self._random, again.operands["C"].shape))
            junk[..., ::3] = np.nan if self._sum.is_float else 1
            again = replace(again, operands=again.operands | {"C": junk})
        return again

    def _signs(self, name: str, shape: tuple[int, ...]) -> Array:
        low = -1 if self._types[name].info.min < 0 else 1
        return np.asarray(self._random.choice([low, 1.0], shape))

    def _selector(self, name: str, groups: int) -> Array:
        """Operands whose rows each pick every `groups`th element along K, times 1 or -1.

        Among them, each element is picked by one of any `LEAST_SIDE` neighbouring rows. If there
        are few groups, it is picked by every row.
        """
        rows, k = self._shapes[name]
        groups = max(groups, 2) if name == "A" and self._case.is_sparse else groups
        side = min(LEAST_SIDE, rows) if groups > 4 else 1
        turn, row, column = np.ogrid[0:groups:side, :rows, :k]
        picked = column % groups == (row % LEAST_SIDE + turn) % groups
        return np.asarray(picked * self._signs(name, picked.shape))

    def _stored(self, count: int) -> Array:
        """Where A may be other than zero. Each sparse group takes each pattern in turn."""
        (rows, k), size = self._shapes["A"], self._case.group
        if not self._case.is_sparse:
            return np.ones((1, rows, k), bool)
        patterns = np.array([np.isin(range(size), x) for x in combinations(range(size), size // 2)])
        turns = self._random.integers(0, _PATTERNS, (rows, k // size)) + np.c_[:count][:, None]
        return np.asarray(patterns[turns % len(patterns)].reshape(count, rows, k))

    def _fitting(self, values: Array) -> Array:
        """Those that the sum cannot hold become ones."""
        return np.where(self._sum.holds(values), values, 1.0)

    def _dense(self, count: int) -> Probes:
        """Every term at once, in whole numbers as large as the sum has room for."""
        spare = self._room - 2 - 4 * bool(self._case.scaling)
        groups = -(-self._k // 2**spare)
        spare -= (-(-self._k // groups) - 1).bit_length()
        given = {}
        for name, bits in (("A", spare // 2), ("B", spare - spare // 2), ("C", self._room - 1)):
            values, shape = self._types[name], (1, *self._shapes[name])
            largest = int(min(2.0**bits, float(values.info.max)))
            sizes = self._random.integers(1, largest + 1, shape).astype(np.float64)
            step = 2.0 ** np.maximum(np.frexp(sizes)[1] - values.digits, 0)
            given[name] = sizes // step * step * self._signs(name, shape)
        given["A"] = given["A"] * self._stored(count)
        if groups > 1:
            given["B"] = given["B"] * abs(self._selector("B", groups)[:1])
        for name in sorted(self._shapes.keys() - set("ABC")):
            given[name] = 2.0 ** self._random.integers(0, 3, (1, *self._shapes[name]))
        return Probes.of(self._case, "every term at once", **given)

    def _old_sums(self) -> Probes:
        codes = random_codes(self._random, self._shapes["C"])
        every = np.resize(self._sum.every(self._random), codes.shape)
        values = np.stack([every, self._sum.decode(codes), self._sum.decode(~codes)])
        if self._is_short:
            # These cards align a sum to the least exponent that a product could have.
            values = np.where(abs(values) < 2.0**-28, 1.0, values)
        return Probes.of(self._case, "the old sum alone", C=self._fitting(values))

    def _each_value(self, name: str, most_blocks: int) -> Probes:
        """Each result is one element, and the elements are all of the type's values."""
        (rows, k), partner = self._shapes[name], _PARTNER[name]
        usable = np.arange(0, k, 1 + self._case.is_sparse)
        width = min(self._shapes[partner][0], len(usable))
        columns = np.sort(self._random.permutation(usable)[:width])
        every = self._fitting(self._types[name].every(self._random))
        count = min(-(-len(every) // (rows * width)), most_blocks)
        values, picks = np.zeros((count, rows, k)), np.zeros((1, *self._shapes[partner]))
        values[..., columns] = np.resize(every, (count, rows, width))
        others = np.arange(picks.shape[1])
        picks[0, others, columns[others % width]] = 1
        return Probes.of(self._case, f"each value of {name}", **{name: values, partner: picks})

    def _each_bit(self, name: str) -> Iterator[Probes]:
        """Each bit of each element is set in one probe and clear in another."""
        values, (rows, k), partner = self._types[name], self._shapes[name], _PARTNER[name]
        terms = min(2 ** max(self._room - values.digits, 0), k)
        codes = random_codes(self._random, (rows, k))
        if values.is_float:
            # A row's elements share an exponent, so that they add exactly.
            shift = np.uint64(values.info.nmant)
            exponents = np.arange(2**values.info.nexp, dtype=np.uint64) << shift
            largest = values.decode(exponents | exponents[1] - 1)
            safe = self._sum.holds(largest) & (largest * terms <= float(self._sum.info.max))
            chosen = self._random.choice(exponents[safe & safe[::-1]], (rows, 1))
            codes = codes & ~exponents[-1] | chosen
        picks = self._selector(partner, -(-k // terms))
        stored = self._stored(1) if name == "A" else np.ones((1, 1, 1))
        for each in (codes, ~codes):
            given = {name: self._fitting(values.decode(each)) * stored, partner: picks}
            yield Probes.of(self._case, f"each bit of {name}", **given)

    def _non_finite(self, name: str) -> Iterator[Probes]:
        """One infinity or NaN in each row."""
        if len(special := self._types[name].non_finite()):
            (rows, k), partner = self._shapes[name], _PARTNER[name]
            values = np.zeros((1, rows, k))
            # A sparse product skips what NumPy would multiply by zero, so those terms are finite.
            usable = np.arange(k) % (1 + self._case.is_sparse) == 0
            columns = self._random.choice(np.flatnonzero(usable), rows)
            values[0, np.arange(rows), columns] = np.resize(special, rows)
            signs = self._signs(partner, (1, *self._shapes[partner]))
            given = {name: values, partner: signs * usable}
            yield Probes.of(self._case, f"infinities and NaNs in {name}", **given)

    def _each_scale(self, name: str) -> Probes:
        """Each result is one scale. They take every value, and every bit both ways."""
        scale, partner = f"scale_{name}", _PARTNER[name]
        values, (rows, blocks) = self._types[scale], self._shapes[scale]
        every = self._random.permutation(2**values.bits).astype(np.uint64)
        codes = np.resize(every, (min(-(-len(every) // (rows * blocks)), 4), rows, blocks))
        scales = self._fitting(values.decode(np.concatenate([codes, ~codes])))
        scales = abs(scales) if values.dtype == E4M3 else scales  # The hardware's has no sign.
        block, others = self._k // blocks, self._shapes[partner][0]
        turn, row, column = np.ogrid[0 : blocks : min(LEAST_SIDE, others), :others, : self._k]
        within = self._random.integers(0, block, (1, others, 1))
        picks = 1.0 * (column == (row % LEAST_SIDE + turn) % blocks * block + within)
        given = {
            name: self._signs(name, (1, *self._shapes[name])),
            scale: scales.repeat(len(picks), 0),
            partner: np.tile(picks, (len(scales), 1, 1)),
        }
        return Probes.of(self._case, f"each scale of {name}", **given)
