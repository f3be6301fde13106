"""The one layout type, for fragments, shared memory and tensor memory."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

#: Fragments and loops: a thread's register (counted in elements), its lane and its warp.
REG, LANE, WARP = "reg", "lane", "warp"
#: Shared memory, counted in elements; tensor memory's lanes and, in elements, its columns.
OFFSET, TMEM_LANE, TMEM_COLUMN = "offset", "tmem_lane", "tmem_column"


class Digit(NamedTuple):
    """A digit of an index with `extent` values, each step of which moves `stride` along `axis`."""

    extent: int
    stride: int
    axis: str

    def __str__(self) -> str:
        return f"{self.extent}:{self.stride}@{self.axis}"


@dataclass(frozen=True)
class Swizzle:
    """XORs the `bits` bits of an offset from `base + shift` up into those from `base` up."""

    bits: int
    base: int
    shift: int = 3

    def __call__(self, offset: Any) -> Any:
        return offset ^ ((offset >> self.shift) & (((1 << self.bits) - 1) << self.base))

    def __str__(self) -> str:
        return f"swizzle({self.bits}, {self.base}, {self.shift})"


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """Drop digits with one value, and join neighbours that continue each other."""
    result: list[Digit] = []
    for extent, stride, axis in digits:
        if result and result[-1].axis == axis and result[-1].stride == extent * stride:
            extent *= result.pop().extent
        if extent > 1:
            result.append(Digit(extent, stride, axis))
    return tuple(result)


@dataclass(frozen=True, init=False)
class Layout:
    """Where each element of a tile lives.

    Each index splits into digits, most significant first, and each digit moves along one named
    axis. The accumulator of `mma.m16n8k16` is

        row    = 2:2@reg   8:4@lane
        column = 4:1@lane  2:1@reg

    >>> rows, columns = [(2, 2, "reg"), (8, 4, "lane")], [(4, 1, "lane"), (2, 1, "reg")]
    >>> Layout([rows, columns]).locate(9, 5)
    {'reg': 3, 'lane': 6}

    `replicas` are digits of no index: the element is found at every value of theirs. Digits may
    span more than `shape`, and the rest is padding. A `swizzle` acts on the offset axis. Equal
    maps from the same digits' span compare equal and hash alike.
    """

    dims: tuple[tuple[Digit, ...], ...]
    replicas: tuple[Digit, ...]
    swizzle: Swizzle | None
    shape: tuple[int, ...]
    #: What Jupyter shows. The package sets it to `picture.draw`, which is built on this class.
    _repr_svg_: ClassVar[Callable[[Layout], str]]

    def __init__(
        self,
        dims: Iterable[Iterable[tuple[int, int, str]]],
        replicas: Iterable[tuple[int, int, str]] = (),
        swizzle: Swizzle | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        canonical = tuple(merged(Digit(*digit) for digit in dim) for dim in dims)
        copies = sorted((Digit(*digit) for digit in replicas), key=lambda d: (d.axis, -d.stride))
        object.__setattr__(self, "dims", canonical)
        object.__setattr__(self, "replicas", merged(copies))
        object.__setattr__(self, "swizzle", swizzle if swizzle and swizzle.bits else None)
        object.__setattr__(self, "shape", self.padded_shape if shape is None else tuple(shape))

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """TileLang has `Layout(shape, function)` under this class's path, which is `T.Layout`."""
        if "forward_fn" in keywords or (len(arguments) == 2 and callable(arguments[1])):
            language = importlib.import_module("tilegen.language")
            return language.Layout(*arguments, **keywords)  # type: ignore[no-any-return]
        return object.__new__(cls)

    functools.update_wrapper(__new__, __init__, assigned=())  # The class shows that signature.

    @classmethod
    def dense(cls, shape: Sequence[int], axis: str = OFFSET) -> Layout:
        """Row-major order along one axis."""
        return cls([[(extent, prod(shape[i + 1 :]), axis)] for i, extent in enumerate(shape)])

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(prod(digit.extent for digit in dim) for dim in self.dims)

    def digits(self) -> Iterator[tuple[int, int, Digit]]:
        """Each digit with its dimension and its weight: what one step adds to that index."""
        for dim, digits in enumerate(self.dims):
            weight = 1
            for digit in reversed(digits):
                yield dim, weight, digit
                weight *= digit.extent

    def extent(self, axis: str) -> int:
        """One more than the largest position along `axis`."""
        every = [*(digit for dim in self.dims for digit in dim), *self.replicas]
        return 1 + sum((d.extent - 1) * d.stride for d in every if d.axis == axis)

    def locate(self, *indices: Any) -> dict[str, Any]:
        """The position of an element's first replica. Indices are ints, arrays or expressions."""
        position: dict[str, Any] = {}
        for index, digits in zip(indices, self.dims, strict=True):
            weight = prod(digit.extent for digit in digits)
            for place, (extent, stride, axis) in enumerate(digits):
                weight //= extent
                value = index // weight if place == 0 else index // weight % extent
                position[axis] = position.get(axis, 0) + value * stride
        if self.swizzle:
            position[OFFSET] = self.swizzle(position.get(OFFSET, 0))
        return position

    def element(self, **position: Any) -> list[Any]:
        """The indices of the element at a position; axes left out are at 0."""
        if self.swizzle and OFFSET in position:
            position[OFFSET] = self.swizzle(position[OFFSET])
        indices: list[Any] = [0] * len(self.dims)
        for dim, weight, (extent, stride, axis) in self.digits():
            if axis in position:
                indices[dim] = indices[dim] + position[axis] // stride % extent * weight
        return indices

    def table(self) -> dict[str, np.ndarray[Any, Any]]:
        """`locate` for every element, as one array of the tile's shape for each axis."""
        located = self.locate(*np.indices(self.shape))
        return {axis: np.broadcast_to(where, self.shape) for axis, where in located.items()}

    def tile(self, axis: str, counts: Sequence[int]) -> Layout:
        """Repeat this layout `counts` times in each dimension, row-major along `axis`.

        Each copy starts after the padding of the one before, and the last keeps its own.
        """
        step = self.extent(axis)
        dims = [
            [(count, step * prod(counts[i + 1 :]), axis), *dim]
            for i, (count, dim) in enumerate(zip(counts, self.dims, strict=True))
        ]
        sizes = zip(counts, self.padded_shape, self.shape, strict=True)
        shape = [(count - 1) * padded + size for count, padded, size in sizes]
        return Layout(dims, self.replicas, self.swizzle, shape)

    def select(self, dims: Sequence[int | None]) -> Layout:
        """Keep these dimensions in this order, None being a new one of extent 1.

        Threads that told apart a dropped dimension become replicas, and its registers go.
        """
        dropped = [d for dim, _, d in self.digits() if dim not in dims and d.axis != REG]
        kept = [() if dim is None else self.dims[dim] for dim in dims]
        shape = [1 if dim is None else self.shape[dim] for dim in dims]
        return Layout(kept, [*self.replicas, *dropped], self.swizzle, shape).compact()

    def compact(self) -> Layout:
        """Renumber the registers without gaps, in the same order."""
        registers = sorted({d for *_, d in self.digits() if d.axis == REG}, key=lambda d: d.stride)
        strides = {d: prod(r.extent for r in registers[:i]) for i, d in enumerate(registers)}
        dims = [[d._replace(stride=strides.get(d, d.stride)) for d in dim] for dim in self.dims]
        return replace(self, dims=tuple(map(tuple, dims)))

    def __str__(self) -> str:
        parts = [" ".join(map(str, dim)) or "1" for dim in self.dims]
        extras = [f"x {' '.join(map(str, self.replicas))}"] if self.replicas else []
        return " ".join([f"[{', '.join(parts)}]", *extras, str(self.swizzle or "")]).strip()
