"""TileLang's questions about buffers, which subclasses of its macro classes ask.

This is also its `utils.language`.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

from tilegen._moved import tilelang_names
from tilegen.language.constructs.buffers import Box, Variable, as_box
from tilegen.language.fp8 import determine_fp8_type
from tilegen.language.tiles.reducers import Reducer
from tilegen.language.tracing.indices import simplified

__all__ = [
    "determine_fp8_type",
    "is_fragment",
    "is_local",
    "is_shared",
    "is_tensor_memory",
    "to_buffer_region",
]


def to_buffer_region(buffer: Any, access_type: str = "rw", extents: Any = None) -> Box:
    """A buffer as a slice of all of it. A slice stays as it is."""
    box = as_box(buffer, "the argument of to_buffer_region")
    return box if extents is None else replace(box, extents=tuple(extents))


def is_fragment(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "fragment"


def is_local(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "local"


def is_shared(buffer: Any, allow_dynamic: bool = True) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "shared"


def is_tensor_memory(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "tmem"


def is_global(buffer: Any) -> bool:
    return to_buffer_region(buffer).buffer.scope() == "global"


is_shared_dynamic = is_shared


def is_reducer(buffer: Any) -> bool:
    return isinstance(buffer, Reducer)


def is_local_var(buffer: Any) -> bool:
    return isinstance(buffer, Variable)


def is_full_region(buffer_region: Any) -> bool:
    box = to_buffer_region(buffer_region)
    return all(map(prim_expr_equal, box.extents, box.buffer.shape))


def prim_expr_equal(lhs: Any, rhs: Any) -> bool:
    difference = simplified(lhs - rhs)
    return isinstance(difference, int) and not difference


def retrieve_shape(obj: Any) -> list[Any]:
    return list(to_buffer_region(obj).extents)


def retrieve_stride(obj: Any) -> list[Any]:
    return list(to_buffer_region(obj).buffer.strides)


def retrieve_dtype(obj: Any) -> Any:
    return to_buffer_region(obj).dtype


def get_buffer_elems(buffer: Any) -> Any:
    return prod(retrieve_shape(buffer))


array_reduce = prod

__getattr__ = tilelang_names("utils", __name__)
