"""TileLang's questions about buffers, which subclasses of its macro classes ask.

This is also its `utils.language`.
"""

from __future__ import annotations

from typing import Any

from tilegen.language.constructs.buffers import Box, as_box
from tilegen.language.fp8 import determine_fp8_type

__all__ = [
    "determine_fp8_type",
    "is_fragment",
    "is_local",
    "is_shared",
    "is_tensor_memory",
    "to_buffer_region",
]


def to_buffer_region(buffer: Any) -> Box:
    """A buffer as a slice of all of it. A slice stays as it is."""
    return as_box(buffer, "the argument of to_buffer_region")


def is_fragment(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "fragment"


def is_local(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "local"


def is_shared(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "shared"


def is_tensor_memory(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "tmem"
