"""TileLang's ready-made shared layouts, all of which leave the choice to the compiler."""

from __future__ import annotations


class Automatic:
    """Whatever layout suits the instructions that use the tile."""


def make_swizzled_layout(buffer: object, *options: object, **keywords: object) -> Automatic:
    """A layout free of bank conflicts, which is what a shared tile gets anyway."""
    return Automatic()
