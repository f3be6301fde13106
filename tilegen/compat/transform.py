"""What kernels use of TileLang's `transform`."""

from __future__ import annotations

from typing import TypeVar

from tilegen._moved import tilelang_names

__all__ = ["simplify_prim_func"]

Maker = TypeVar("Maker")


def simplify_prim_func(func: Maker) -> Maker:
    """A decorator that changes nothing, since every kernel is simplified as it is compiled."""
    return func


__getattr__ = tilelang_names("transform", __name__)
