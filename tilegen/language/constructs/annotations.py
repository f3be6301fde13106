"""The `annotations=` dict that many of TileLang's functions accept.

A key that names an argument sets that argument. One that asks for a different operation is refused.
All others are hints that change no result, and are ignored.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilegen.language.tracing.tracer import refuse

#: The keys that change what a statement computes, or who signals whom, with what to write instead.
_MEANINGFUL = {
    "barrier": "Use T.tma_copy(..., barrier=).",
    "cluster_mask": "Use T.tma_copy(..., cluster_mask=).",
    "dst_block": "Use T.bulk_copy(..., rank=) or T.cluster_store.",
    "emit_arrive": "Call T.mbarrier_arrive after the copy.",
    "is_gather4": "Gather the rows in a T.Parallel loop.",
    "is_scatter4": "Scatter the rows in a T.Parallel loop.",
    "use_2cta": "Use T.tcgen05_gemm(..., use_2cta=True), and T.alloc_cluster_barrier for loads.",
    "sf_a_granularity_k": "Use T.gemm_scaled.",
    "sf_b_granularity_k": "Use T.gemm_scaled.",
}


def annotated(annotations: Any, what: str, **arguments: Any) -> list[Any]:
    """The values of `arguments`, each replaced by the annotation of its name if there is one."""
    if annotations is None:
        return list(arguments.values())
    if not isinstance(annotations, Mapping):
        refuse(f"the annotations of {what} are {annotations!r}", "Pass a dict, or leave them out.")
    for key, value in annotations.items():
        is_off = value is None or (isinstance(value, int) and not value and key != "dst_block")
        if key in _MEANINGFUL and key not in arguments and not is_off:
            refuse(f"{what} does not support the annotation {key!r}", _MEANINGFUL[key])
    return [annotations.get(name, value) for name, value in arguments.items()]
