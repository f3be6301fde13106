"""Release and acquire through a location in memory (PTX ISA 8.8 and 8.9).

Two threads synchronise only if the write, the read, and any fence that stands in for a release or
an acquire, each have a scope that takes in both.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tilegen.sim.check.clocks import (
    CLUSTER_SHIFT,
    HAPPENED,
    NOBODY,
    VISIBLE,
    Clock,
    Foreign,
    join,
    pair,
)
from tilegen.sim.decode import BLOCK, CLUSTER, GRID, Semantics

if TYPE_CHECKING:
    from tilegen.sim.check.happens_before import Order
    from tilegen.sim.machine import Warp


class Flag(NamedTuple):
    """What has been released through one location. Never changed."""

    near: dict[tuple[int, int | None], Clock]
    """By cluster: to the block of a rank, and under None to all its blocks."""
    happened: Foreign = NOBODY
    """To the grid, by the author's cluster field."""
    visible: Foreign = NOBODY


def _as_seen_by(identity: int, known: Foreign) -> Foreign:
    """The part of a batch's knowledge that is one cluster's, by the author alone."""
    first, last = pair(identity, 0), pair(identity + (1 << CLUSTER_SHIFT), 0)
    return Foreign({key - first: row for key, row in known.items() if first <= key < last})


def publish(order: Order, warp: Warp, semantics: Semantics, locations: Sequence[Hashable]) -> None:
    """A strong write. `locations` has one for each cluster of the batch."""
    block, cluster, grid = (order.released(warp, semantics, far) for far in (BLOCK, CLUSTER, GRID))
    flags, joined = order.record.flags, dict[tuple[int, int], Clock]()
    own = grid and grid.rows[[HAPPENED, VISIBLE]]
    for identity, location in zip(order.identities.tolist(), locations, strict=False):
        near, happened, visible = flags.get(location) or Flag({})
        near = near.copy()
        for rank, clock in ((warp.block.rank, block), (None, cluster)):
            if clock:
                # Clusters that have done the same must end up with the very same clock.
                earlier = near.get((identity, rank))
                key = id(earlier), id(clock)
                near[identity, rank] = joined[key] = joined.get(key) or join(earlier, clock)
        if grid and own is not None:
            happened, visible = (
                known.join(_as_seen_by(identity, grid.foreign[row])).join(Foreign({identity: mine}))
                for known, row, mine in zip(
                    (happened, visible), (HAPPENED, VISIBLE), own, strict=True
                )
            )
        flags[location] = Flag(near, happened, visible)


def observe(
    order: Order, warp: Warp, semantics: Semantics, locations: Sequence[Hashable], lanes: int
) -> None:
    """A strong read by some lanes. A batch may learn less than its clusters would alone."""
    flags = [order.record.flags.get(location) for location in locations]
    if not any(flags):
        return
    found = list(zip(order.identities.tolist(), (flag or Flag({}) for flag in flags), strict=False))
    for distance, rank in ((BLOCK, warp.block.rank), (CLUSTER, None))[: semantics.scope + 1]:
        clocks = [flag.near.get((identity, rank)) for identity, flag in found]
        if clocks[0] and all(clock is clocks[0] for clock in clocks):
            order.receive(warp, semantics, distance, clocks[0], lanes)
    if semantics.scope == GRID:
        happened, visible = Foreign(), Foreign()
        for me, flag in found:
            happened.update((pair(me, author), row) for author, row in flag.happened.items())
            visible.update((pair(me, author), row) for author, row in flag.visible.items())
        clock = Clock(order.knowledge[warp.number].clock.rows, (happened, visible, visible))
        order.receive(warp, semantics, GRID, clock, lanes)
