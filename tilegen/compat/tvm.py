"""What `from tilegen import tvm` gives: TVM, with our own scalars in `tirx` and our test marks."""

from __future__ import annotations

from typing import Any

import tvm

from tilegen import language, testing

__all__ = ["testing", "tirx"]


class _Scalars:
    """TVM's functions cannot take a kernel's values, so the language's stand before them."""

    def __getattr__(self, name: str) -> Any:
        return getattr(language if name in language.__all__ else tvm.tirx, name)


tirx = _Scalars()


def __getattr__(name: str) -> Any:
    # With TVM's path, Python would load a second copy of its modules under this one's name.
    if name == "__path__":
        raise AttributeError(name)
    return getattr(tvm, name)
