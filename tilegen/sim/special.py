"""The special registers (PTX ISA 10)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegen.sim.lanes import LANE

if TYPE_CHECKING:
    from tilegen.sim.machine import Warp

_MULTIPROCESSORS = 132


def _thread(warp: Warp) -> Any:
    x, y, _ = warp.grid.launch.block
    linear = 32 * warp.index + LANE
    return linear % x, linear // x % y, linear // (x * y)


_VECTORS: dict[str, Callable[[Warp], Any]] = {
    "tid": _thread,
    "ntid": lambda w: w.grid.launch.block,
    "ctaid": lambda w: w.block.position,
    "nctaid": lambda w: w.grid.launch.grid,
    "clusterid": lambda w: np.floor_divide(w.block.position, w.grid.cluster_shape),
    "nclusterid": lambda w: np.floor_divide(w.grid.launch.grid, w.grid.cluster_shape),
    "cluster_ctaid": lambda w: np.mod(w.block.position, w.grid.cluster_shape),
    "cluster_nctaid": lambda w: w.grid.cluster_shape,
}
_SCALARS: dict[str, Callable[[Warp], Any]] = {
    "laneid": lambda w: LANE,
    "warpid": lambda w: w.index,
    "nwarpid": lambda w: 64,
    "smid": lambda w: (w.cluster.index * w.grid.cluster_size + w.block.rank) % _MULTIPROCESSORS,
    "nsmid": lambda w: _MULTIPROCESSORS,
    "gridid": lambda w: 1,
    "cluster_ctarank": lambda w: w.block.rank,
    "cluster_nctarank": lambda w: w.grid.cluster_size,
    "is_explicit_cluster": lambda w: w.grid.cluster_size > 1,
    "lanemask_eq": lambda w: 1 << LANE,
    "lanemask_lt": lambda w: (1 << LANE) - 1,
    "lanemask_le": lambda w: (2 << LANE) - 1,
    "lanemask_gt": lambda w: -(2 << LANE),
    "lanemask_ge": lambda w: -(1 << LANE),
    "dynamic_smem_size": lambda w: w.grid.launch.shared_bytes,
    "total_smem_size": lambda w: w.grid.shared_bytes,
    # The driver passes the address of a cooperative grid's barrier in these two.
    "envreg1": lambda w: w.grid.workspace >> 32,
    "envreg2": lambda w: w.grid.workspace,
}
CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
SPECIAL_NAMES = frozenset(
    [*(f"%{name}.{axis}" for name in _VECTORS for axis in "xyz"), *(f"%{n}" for n in _SCALARS)]
)


def special_value(name: str, warp: Warp) -> Any:
    stem, _, axis = name[1:].partition(".")
    return _VECTORS[stem](warp)["xyz".index(axis)] if axis else _SCALARS[stem](warp)
