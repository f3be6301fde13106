"""The one name of TileLang's `transform` that kernels use."""

from __future__ import annotations

from typing import TypeVar

__all__ = ["simplify_prim_func"]

Maker = TypeVar("Maker")


def simplify_prim_func(func: Maker) -> Maker:
    """A decorator that changes nothing, since every kernel is simplified as it is compiled."""
    return func
