"""TileLang's ready-made shared layouts. Those that name no swizzle leave it to the compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegen.hardware.descriptors import SwizzleMode
from tilegen.layout.core import Layout
from tilegen.layout.shared import swizzled_tile


class Automatic:
    """Whatever layout suits the instructions that use the tile."""


class Dictated(Layout, Automatic):
    """The layout that an instruction gives a tile, annotated or not. It is there to be read."""

    @classmethod
    def of(cls, layout: Layout) -> Dictated:
        return cls(layout.dims, layout.replicas, layout.swizzle, layout.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and vars(self) == vars(other)

    __hash__ = Layout.__hash__


def make_swizzled_layout(buffer: object, *options: object, **keywords: object) -> Automatic:
    """A layout free of bank conflicts, which is what a shared tile gets anyway."""
    return Automatic()


def with_swizzle(mode: SwizzleMode) -> Callable[..., Layout | Automatic]:
    def make(buffer: Any, *options: object, **keywords: object) -> Layout | Automatic:
        """That very swizzle, on which code that is given the tile's address may rely."""
        if not hasattr(buffer, "scope") or buffer.scope() != "shared" or len(buffer.shape) < 2:
            return Automatic()
        shape, bits = tuple(map(int, buffer.shape)), buffer.dtype.bits
        whole_rows = bits >= 8 and shape[-1] * bits % (8 * mode.width_bytes) == 0
        return swizzled_tile(shape, bits, mode) if whole_rows else Automatic()

    return make
