"""`with T.attr(node, key, value)`, TVM's way to say something of the statements inside."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tilegen.language.threads.tile_loads import asynchronously
from tilegen.language.tiles.reducers import reducing_by
from tilegen.language.tracing.tracer import refuse

#: The beginnings of the keys that are hints, and change no result.
_HINTS = ("pragma_", "tl.", "threadblock_swizzle", "coalesced_width", "software_pipeline")


def attr(node: Any, attr_key: str, value: Any) -> AbstractContextManager[None]:
    """The key "reduce_scope" says how threads are reduced, and "async_scope" asks for cp.async."""
    if attr_key == "reduce_scope":
        return reducing_by(node)
    if attr_key == "async_scope":
        return asynchronously()
    if attr_key == "pragma_import_c" or not str(attr_key).startswith(_HINTS):
        refuse(
            f"unknown attribute {attr_key!r}",
            'Use "reduce_scope" or "async_scope"; for CUDA text, T.import_source; for roles, T.ws.',
        )
    return nullcontext()
