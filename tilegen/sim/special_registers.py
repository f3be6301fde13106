"""The special registers (PTX ISA 10)."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tilegen.sim.lanes import LANE

if TYPE_CHECKING:
    from tilegen.sim.machine import Warp

_MULTIPROCESSORS = 132
#: These change as the kernel runs, so `mov` reads them itself.
CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def _thread_index(warp: Warp, axis: int) -> Any:
    threads = warp.grid.launch.block
    return (32 * warp.index + LANE) // math.prod(threads[:axis]) % threads[axis]


def _multiprocessor(warp: Warp) -> Any:
    blocks = warp.cluster.members[:, None] * warp.grid.cluster_size + warp.block.rank
    return blocks % _MULTIPROCESSORS


_VECTORS: dict[str, Callable[..., Any]] = {
    "%tid": _thread_index,
    "%ntid": lambda warp, axis: warp.grid.launch.block[axis],
    "%ctaid": lambda warp, axis: warp.block.positions[axis],
    "%nctaid": lambda warp, axis: warp.grid.launch.grid[axis],
    "%clusterid": lambda warp, axis: warp.block.positions[axis] // warp.grid.cluster_shape[axis],
    "%nclusterid": lambda warp, axis: warp.grid.launch.grid[axis] // warp.grid.cluster_shape[axis],
    "%cluster_ctaid": lambda warp, axis: warp.block.positions[axis] % warp.grid.cluster_shape[axis],
    "%cluster_nctaid": lambda warp, axis: warp.grid.cluster_shape[axis],
}
#: From a warp to an integer, a row with one for each lane, or a column with one for each cluster.
SPECIAL_REGISTERS: dict[str, Callable[..., Any]] = {
    **{
        f"{name}.{letter}": partial(read, axis=axis)
        for name, read in _VECTORS.items()
        for axis, letter in enumerate("xyz")
    },
    "%laneid": lambda warp: LANE,
    "%lanemask_eq": lambda warp: 1 << LANE,
    "%lanemask_lt": lambda warp: (1 << LANE) - 1,
    "%lanemask_le": lambda warp: (2 << LANE) - 1,
    "%lanemask_gt": lambda warp: -(2 << LANE),
    "%lanemask_ge": lambda warp: -(1 << LANE),
    "%warpid": lambda warp: warp.index,
    "%nwarpid": lambda warp: 64,
    "%smid": _multiprocessor,
    "%nsmid": lambda warp: _MULTIPROCESSORS,
    "%gridid": lambda warp: 1,
    "%cluster_ctarank": lambda warp: warp.block.rank,
    "%cluster_nctarank": lambda warp: warp.grid.cluster_size,
    "%is_explicit_cluster": lambda warp: warp.grid.cluster_size > 1,
    "%dynamic_smem_size": lambda warp: warp.grid.launch.shared_bytes,
    "%total_smem_size": lambda warp: warp.grid.shared_bytes,
    # The driver passes the address of a cooperative grid's barrier in these two.
    "%envreg1": lambda warp: warp.grid.workspace >> 32,
    "%envreg2": lambda warp: warp.grid.workspace,
}
