"""Probes for an emitter with operands of its own, such as zero points or a lookup table.

Only the emitter's `reference` knows what they mean, so no probe can be made exact beforehand. Each
result is judged afterwards: one of integers, or of a single term, must be equal, and any other may
be off by what its additions could round away.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from tilegen.emitters import Target
from tilegen.emitters.mma.protocol import extras_of
from tilegen.errors import ArgumentError
from tilegen.hardware.atoms import F8F6F4
from tilegen.hardware.dtypes import DTYPES
from tilegen.testing.emitters.cases import Case
from tilegen.testing.emitters.probes import (
    FP8_SUM_DIGITS,
    LEAST_SIDE,
    Probes,
    dtypes_of,
    shapes_of,
    types_of,
)
from tilegen.testing.emitters.values import Array, Values, random_codes


class ExtrasProbes(Probes):
    @cached_property
    def factors(self) -> tuple[Array, Array]:
        (m, n, k), emitter = self.case.shape, self.case.describer
        typed = {
            name: self.operands[name].astype(DTYPES[dtype].numpy)
            for name, dtype in dtypes_of(self.case).items()
            if name != "C"
        }
        a, b = typed.pop("A"), typed.pop("B")
        pairs = [
            emitter.reference(a[i], b[i], **{name: each[i] for name, each in typed.items()})
            for i in range(len(a))
        ]
        if [np.shape(matrix) for matrix in pairs[0]] != [(m, k), (n, k)]:
            raise ArgumentError(
                f"the reference of {emitter.name} does not give two matrices of the right shapes\n"
                f"Return what A and B stand for, as [{m}, {k}] and [{n}, {k}]."
            )
        left, right = (np.stack(side).astype(np.float64) for side in zip(*pairs, strict=True))
        return left, right

    def wrong(self, results: Array) -> Array:
        total, (a, b) = Values(self.case.dtypes[2]), self.factors
        old = self.operands["C"] * (not self.clears)
        size = self.trips * abs(a) @ abs(b).swapaxes(1, 2) + abs(old)
        if not total.is_float:
            return np.asarray((results != self.expected) & (size < min(total.info.max, 2**53)))
        terms = self.trips * (a != 0) @ (1.0 * (b != 0)).swapaxes(1, 2) + (old != 0)
        digits = min(total.digits, FP8_SUM_DIGITS if self.case.dtypes[0] in F8F6F4 else 53)
        is_exact = (terms <= 1) & total.holds(self.expected)
        is_exact &= np.frexp(self.expected)[0] * 2.0**digits % 1 == 0
        slack = terms * (size * 2.0 ** (2 - digits) + float(total.info.smallest_subnormal))
        agrees = abs(results - self.expected) <= np.where(is_exact, 0, slack)
        return np.asarray(~agrees & (size < float(total.info.max) / 2))


class ExtrasProber:
    def __init__(self, case: Case, target: Target, seed: int) -> None:
        self._case, self._shapes = case, shapes_of(case)
        self._types, self._random = types_of(case, target), np.random.default_rng(seed)

    def once(self, *, is_first: bool) -> Probes:
        parts = [self._dense()]
        for name in (name for name in self._shapes if name != "C"):
            parts += self._each_bit(name)
        return Probes.joined(parts)

    def twice(self) -> Probes:
        return replace(self._dense(), trips=2)

    def _plain(self, name: str) -> Array:
        """Any integers, but only floats that nothing rounds when it is multiplied by them."""
        values, shape = self._types[name], (1, *self._shapes[name])
        if not values.is_float and name != "C":
            return values.decode(random_codes(self._random, shape))
        choices = np.array([1.0, 2, 4, -1, -2, -4])
        return np.asarray(self._random.choice(choices[values.holds(choices)], shape))

    def _dense(self) -> Probes:
        given = {name: self._plain(name) for name in self._shapes}
        return ExtrasProbes.of(self._case, "every term at once", **given)

    def _each_bit(self, name: str) -> Iterator[Probes]:
        """An operand has each bit both ways, while the other side picks single terms."""
        values = self._types[name]
        codes = random_codes(self._random, (1, *self._shapes[name]))
        if values.is_float and name not in ("A", "B"):
            # Near 1, so that the emitter's own arithmetic stays in range. Each bit still flips.
            shift = np.uint64(values.info.nmant)
            field = np.uint64(2**values.info.nexp - 1) << shift
            codes = codes & ~field | field >> np.uint64(1) & field
        axes = extras_of(self._case.describer).get(name, "")
        picker = "B" if name == "A" or "m" in axes else "A"
        rows, k = self._shapes[picker]
        turn, row, column = np.ogrid[0 : k : min(LEAST_SIDE, rows), :rows, :k]
        given = {other: self._plain(other) for other in self._shapes if other != "C"}
        given[picker] = 1.0 * (column == (row % LEAST_SIDE + turn) % k)
        for each in (codes, ~codes):
            given[name] = np.nan_to_num(values.decode(each), nan=1, posinf=1, neginf=1)
            yield ExtrasProbes.of(self._case, f"each bit of {name}", **given)
