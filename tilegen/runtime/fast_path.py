"""Repeats a call on device arrays in a few microseconds, with no check made twice.

Each check of a call depends either on the arguments' formats (dtypes, shapes, strides and integers)
or on their addresses and floats. So a call takes two look-ups: the formats find a `Shortcut`, and
within it the addresses find the driver calls, ready to send. A miss goes through `Runner`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilegen.runtime.call.arrays import ABSENT, Array, torch_allocator, torch_stream
from tilegen.runtime.call.signature import Signature
from tilegen.runtime.cuda.launcher import Launcher, Packet
from tilegen.runtime.memo import Memo
from tilegen.runtime.pools import DeviceArray

#: What `Shortcuts.call` returns when the call must go the long way.
MISS = object()
#: PyTorch's tensor class and its subclasses, as far as calls have met them.
_TENSOR_TYPES: set[type] = set()
# `os.environ.get` takes over a microsecond for a name that is not set, so ask the dict beneath it.
_environment: dict[object, object] = os.environ._data  # type: ignore[attr-defined]
_BACKEND = os.environ.encodekey("TILEGEN_BACKEND")
_ON_GPU = (None, *map(os.environ.encodevalue, ("", "cuda")))


def _read(args: Sequence[Any]) -> tuple[tuple[Any, ...] | None, list[Any]]:
    """The arguments' formats, or None if one is of a slow kind; and their addresses and floats."""
    formats: list[Any] = []
    places = []
    for value in args:
        kind = type(value)
        if kind in _TENSOR_TYPES:
            try:
                device = value.get_device() if value.is_cuda else None
                formats += value.dtype, value.shape, value.stride(), device, value.is_neg()
                places.append(value.data_ptr())
            except RuntimeError:
                return None, places
        elif kind is DeviceArray:
            formats += value.format, value.device, value.stream
            places.append(value.address)
        elif value is None:
            formats.append(None)
            places.append(0)
        elif kind is int or kind is bool:
            formats.append(value)
        elif kind is float:
            # As numbers, 0.0 would equal -0.0, and NaN nothing.
            formats.append(kind)
            places.append(value.hex())
        else:
            return None, places
    return tuple(formats), places


class Shortcut:
    """All that calls with one set of formats share. It keeps none of their arrays alive."""

    __slots__ = ("allocators", "first", "launcher", "packets", "stream")

    def __init__(self, launcher: Launcher, like: Array, first: int) -> None:
        self.launcher = launcher
        #: The position among the arguments of the first tensor, whose kind new tensors take.
        self.first = first
        self.packets: Memo[list[Packet]] = Memo()
        self.stream: Callable[[], int]
        self.allocators: list[Callable[[Any], Any]]
        formats, device = launcher.plan.formats[launcher.plan.passed :], launcher.gpu.ordinal
        if isinstance(like, DeviceArray):
            self.stream = partial(int, like.stream or 0)
            self.allocators = [partial(DeviceArray.sibling, form=form) for form in formats]
        else:
            self.stream = torch_stream(device)
            self.allocators = [torch_allocator(form) for form in formats]


class Shortcuts:
    """One kernel's shortcuts, by the formats of the arguments."""

    def __init__(self, signature: Signature, outputs: int) -> None:
        self._signature, self._outputs = signature, outputs
        self._known: Memo[Shortcut] = Memo()

    def learn(self, args: Sequence[Any], arrays: Sequence[Array], launcher: Launcher) -> None:
        """Remember a call that has passed every check and run on its arrays' own stream."""
        passed = arrays[: launcher.plan.passed]
        given = [array for array in passed if array.format is not ABSENT]
        if not given:
            return
        if all(array.library == "torch" for array in given):
            _TENSOR_TYPES.update(type(array.owner) for array in given)
        elif not all(type(array) is DeviceArray for array in given):
            return
        formats, places = _read(args)
        # A tensor may also stand for a scalar, and then its address says nothing of its value.
        if formats is not None and sum(type(place) is int for place in places) == len(passed):
            first = self._signature.passed.index(self._signature.tensors[passed.index(given[0])])
            self._known.keep(formats, Shortcut(launcher, given[0], first))

    def call(self, args: Sequence[Any]) -> Any:
        formats, places = _read(args)
        shortcut = self._known.get(formats)
        if shortcut is None or _environment.get(_BACKEND) not in _ON_GPU:
            return MISS
        made = []
        for allocate in shortcut.allocators:
            made.append(tensor := allocate(args[shortcut.first]))
            places.append(tensor.data_ptr())
        key = (shortcut.stream(), *places)
        packets = shortcut.packets.get(key)
        if packets is None:
            if (packets := self._pack(shortcut.launcher, args, key)) is None:
                return MISS
            shortcut.packets.keep(key, packets)
        shortcut.launcher.send(packets)
        if self._outputs == 1:
            return made[0]
        return made[: self._outputs] or None

    def _pack(
        self, launcher: Launcher, args: Sequence[Any], key: Sequence[Any]
    ) -> list[Packet] | None:
        """None for a call in place, which must copy an input."""
        plan = launcher.plan
        stream, *addresses = [item for item in key if type(item) is int]
        floats = self._signature.read_floats(args)
        passed = zip(addresses, plan.formats[: plan.passed], strict=False)
        arrays = [Array(None, "dlpack", *pair) for pair in passed]
        if self._signature.overwritten(arrays):
            return None
        self._signature.check_memory(arrays, plan.spans)
        return launcher.pack(addresses, floats, stream)
