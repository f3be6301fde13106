"""A cursor over tiles, for persistent kernels whose roles each run their own loop."""

from __future__ import annotations

from typing import Any

from tilegen.language.constructs.allocation import allocate
from tilegen.language.constructs.loops import panel_order
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.scalars import ceildiv
from tilegen.language.tracing.tracer import current_kernel, refuse
from tilegen.language.tracing.values import Value

_FIELDS = ("linear_idx", "current_iter", "m_idx", "n_idx")


class PersistentTileScheduler:
    """Worker w takes tiles w, w + `num_workers`, and so on, in panels `swizzle_size` wide.

    A tile is `cluster_size` blocks along m. By default each cluster along the grid's x is a worker.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: Any = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        grid = current_kernel("T.PersistentTileScheduler").grid
        self.cluster_size = static(cluster_size, "cluster_size", 1)
        self.swizzle_size = static(swizzle_size, "swizzle_size", 1)
        workers = grid[0] // self.cluster_size if num_workers is None else num_workers
        self.num_workers = integer(workers, "num_workers")
        self._tiles = ceildiv(num_m_tiles, self.cluster_size), integer(num_n_tiles, "num_n_tiles")
        self._column_major = column_major
        self._state = {key: allocate(1, "int32", "local", key) for key in _FIELDS if stateful}

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(f"a tile scheduler has no attribute {name!r}")
        return self._variable(name)[0]

    def _variable(self, name: str) -> Any:
        if not self._state:
            refuse("this scheduler has no state", "Use coord(tile_id), or pass stateful=True.")
        return self._state[name]

    def coord(self, tile_id: Any) -> tuple[Any, Any]:
        """The m and n of a tile."""
        m, n = self._tiles
        if self._column_major:
            return panel_order(tile_id, m, n, self.swizzle_size)
        return panel_order(tile_id, n, m, self.swizzle_size)[::-1]

    def _move(self, tile: Any, iteration: Any) -> None:
        self._variable("linear_idx")[0] = tile
        self._variable("current_iter")[0] = iteration
        self.update_current_idx(self.linear_idx)

    def update_current_idx(self, linear_idx: Any) -> None:
        """Set `m_idx` and `n_idx` to those of a tile."""
        self._variable("m_idx")[0], self._variable("n_idx")[0] = self.coord(linear_idx)

    def init(self, worker_id: Any) -> None:
        self._move(worker_id, 0)

    def next_tile(self) -> None:
        self._move(self.linear_idx + self.num_workers, self.current_iter + 1)

    def valid(self) -> Value:
        inside: Value = self.linear_idx < self._tiles[0] * self._tiles[1]
        return inside
