"""Integer arithmetic for the host."""

from __future__ import annotations

import operator
from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """Division rounded up, for a positive divisor."""
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(operator.index(x) - 1, 0).bit_length()
