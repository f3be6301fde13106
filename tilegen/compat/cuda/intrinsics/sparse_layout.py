"""The sizes of the metadata that `T.gemm_sp` takes, under TileLang's names."""

from __future__ import annotations

from typing import Any

from tilegen.emitters import fragments
from tilegen.errors import ArgumentError
from tilegen.language import dtype
from tilegen.layout.algebra import replica_count
from tilegen.sparse import GROUP_SIZES

__all__ = ["GROUP_CONFIG", "get_e_factor", "get_e_replicate_factor"]

#: For each type of A: how many elements are kept, of a group of how many.
GROUP_CONFIG = {dtype(name): (size // 2, size) for name, size in GROUP_SIZES.items()}


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """The elements of a row of A that one element of metadata covers."""
    if dtype(a_dtype) not in GROUP_SIZES:
        raise ArgumentError(f"{a_dtype} has no sparse form\nUse one of {', '.join(GROUP_SIZES)}.")
    return dtype(meta_dtype).bits // 4 * GROUP_SIZES[dtype(a_dtype)]


def get_e_replicate_factor(a_dtype: Any) -> int:
    """How many lanes hold each word of metadata."""
    return replica_count(fragments.mma_metadata(dtype(a_dtype).bits))
