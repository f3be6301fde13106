"""The special registers (PTX ISA 10)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from tilegen.sim.lanes import LANE

if TYPE_CHECKING:
    from tilegen.sim.machine import Warp

_MULTIPROCESSORS = 132


_VECTORS = (
    "tid",
    "ntid",
    "ctaid",
    "nctaid",
    "clusterid",
    "nclusterid",
    "cluster_ctaid",
    "cluster_nctaid",
)
_CONSTANTS = {
    "laneid": LANE,
    "nwarpid": 64,
    "nsmid": _MULTIPROCESSORS,
    "gridid": 1,
    "lanemask_eq": 1 << LANE,
    "lanemask_lt": (1 << LANE) - 1,
    "lanemask_le": (2 << LANE) - 1,
    "lanemask_gt": -(2 << LANE),
    "lanemask_ge": -(1 << LANE),
}
_SCALARS = (
    *("warpid", "smid", "cluster_ctarank", "cluster_nctarank", "is_explicit_cluster"),
    *("dynamic_smem_size", "total_smem_size", "envreg1", "envreg2"),
)
CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
SPECIAL_NAMES = frozenset(
    [f"%{name}.{axis}" for name in _VECTORS for axis in "xyz"]
    + [f"%{name}" for name in (*_CONSTANTS, *_SCALARS)]
)


def special_value(name: str, warp: Warp) -> Any:
    """An integer, a row with one for each lane, or a column with one for each cluster."""
    (stem, _, axis), grid, rank = name[1:].partition("."), warp.grid, warp.block.rank
    if axis:
        n = "xyz".index(axis)
        threads, blocks, cluster = grid.launch.block, grid.launch.grid[n], grid.cluster_shape[n]
        position = warp.block.positions[n]
        return {
            "tid": (32 * warp.index + LANE) // math.prod(threads[:n]) % threads[n],
            "ntid": threads[n],
            "ctaid": position,
            "nctaid": blocks,
            "clusterid": position // cluster,
            "nclusterid": blocks // cluster,
            "cluster_ctaid": position % cluster,
            "cluster_nctaid": cluster,
        }[stem]
    return {
        **_CONSTANTS,
        "warpid": warp.index,
        "smid": (warp.cluster.members[:, None] * grid.cluster_size + rank) % _MULTIPROCESSORS,
        "cluster_ctarank": rank,
        "cluster_nctarank": grid.cluster_size,
        "is_explicit_cluster": grid.cluster_size > 1,
        "dynamic_smem_size": grid.launch.shared_bytes,
        "total_smem_size": grid.shared_bytes,
        # The driver passes the address of a cooperative grid's barrier in these two.
        "envreg1": grid.workspace >> 32,
        "envreg2": grid.workspace,
    }[stem]
