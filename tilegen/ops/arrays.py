"""Views and copies of any library's arrays, for arguments that a kernel cannot take as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.runtime.backend import gpu_at, on_host
from tilegen.runtime.call.arrays import Array, hand_over, host_empty, row_major, view_of
from tilegen.runtime.kernel import recorder

#: What vector loads and TMA need of an address and of a row's stride.
ALIGNMENT_BYTES = 16


class Tensor(NamedTuple):
    """An argument, and what the kernel must know of it. Strides count elements."""

    value: Any
    array: Array

    @classmethod
    def of(cls, name: str, value: Any) -> Tensor:
        try:
            return cls(value, view_of(value))
        except ArgumentError as error:
            raise ArgumentError(f"argument {name}: {error.message}") from None

    @property
    def dtype(self) -> str:
        return self.array.format.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.format.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """An axis that is never stepped along gets a dense tensor's stride."""
        shape, dense = self.shape, row_major(self.shape)
        axes = zip(shape, self.array.format.strides, dense, strict=True)
        return dense if 0 in shape else tuple(s if size > 1 else d for size, s, d in axes)

    @property
    def is_addressable(self) -> bool:
        return self.array.address % ALIGNMENT_BYTES == 0 and min(self.strides, default=0) >= 0

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """A view with another shape and other strides, from the same first element."""
        array, shape, strides = self.array, tuple(shape), tuple(strides)
        if (shape, strides) == (self.shape, self.strides):
            return self
        form = array.format._replace(shape=shape, strides=strides)
        if array.library == "torch":
            return Tensor.of("", array.owner.as_strided(shape, strides))
        if array.library == "numpy":
            raw = replace(array, format=form, writable=False).raw()
            return Tensor.of("", raw.view(array.owner.dtype))
        return Tensor(*[replace(array, format=form)] * 2)

    def folded(self) -> Tensor | None:
        """A view as one tall matrix, if the rows of all the batches are evenly spaced."""
        *leading, (columns, across) = zip(self.shape, self.strides, strict=True)
        axes = [axis for axis in leading if axis[0] > 1] or leading[-1:]
        even = all(outer[1] == inner[0] * inner[1] for outer, inner in pairwise(axes))
        if not even or not self.is_addressable or 0 in self.shape:
            return None
        return self.view((prod(self.shape[:-1]), columns), (axes[-1][1], across))

    def reshaped(self, shape: tuple[int, ...], like: Tensor) -> Any:
        """A dense tensor's elements in another shape, as an array of the library of `like`."""
        if hasattr(self.value, "reshape"):
            return self.value.reshape(shape)
        return hand_over(self.view(shape, row_major(shape)).array, like.array)

    def dense(self) -> Tensor:
        """The same elements, aligned and row-major: a copy unless they are so already."""
        array, strides = self.array, row_major(self.shape)
        if self.is_addressable and self.strides == strides:
            return self
        if array.library == "torch":
            return Tensor.of("", array.owner.new_empty(self.shape).copy_(array.owner))
        if recorder.get():
            raise ArgumentError(
                f"an array with the strides {self.strides} must be copied, which a graph would do "
                "only once\nPass a dense, aligned array."
            )
        copy = host_empty(array.format._replace(strides=strides))
        if array.device is None:
            np.copyto(copy.raw(), array.raw())
        elif min(self.strides, default=0) < 0:
            raise ArgumentError(
                f"a device array has the strides {self.strides}\nPass a dense copy."
            )
        else:
            np.copyto(copy.raw(), on_host(array).raw())
            copy = gpu_at(array.device).copy_of(copy)
        return Tensor.of("", hand_over(copy, array))

    def broadcast(self, name: str, shape: tuple[int, ...]) -> Tensor:
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(
            n not in (1, m) for n, m in zip(self.shape, shape[extra:], strict=True)
        ):
            raise ArgumentError(
                f"{name} has shape {self.shape}, which does not broadcast to {shape}\n"
                "Each of its sizes, from the last, must be the result's or 1."
            )
        usable = self if self.is_addressable else self.dense()
        steps = (s * (size > 1) for size, s in zip(usable.shape, usable.strides, strict=True))
        return usable.view(shape, (0,) * extra + tuple(steps))
