"""Waiting for earlier grids, and taking over clusters that have not started (PTX ISA 9.7.13)."""

from __future__ import annotations

import numpy as np

from tilegen.sim.decode import Decoder, Run, decodes
from tilegen.sim.isa.copies import Delivery
from tilegen.sim.lanes import UNIT, Array, Registers
from tilegen.sim.machine import Warp
from tilegen.sim.memory import FaultError

# A request may always fail. Failing after a few lets several clusters of a small grid take work.
_MOST_CANCELLED = 3


@decodes("griddepcontrol.wait")
def _wait_for_earlier_grids(d: Decoder) -> Run:
    """Launches run one after another, so only the checker has anything to learn."""
    site = d.site

    def run(warp: Warp, r: Registers) -> None:
        if check := warp.check:
            check.learn(warp, check.tick(site) + check.column("earlier grids"))

    return run


class _Requests:
    """How many requests a cluster has made."""

    count = 0


def _cancel(warp: Warp) -> Array:
    """The opaque response: here the first block's position, and whether there is one."""
    grid, requests = warp.grid, warp.cluster.state(_Requests)
    requests.count += 1
    index = next(grid.unstarted, None) if requests.count <= _MOST_CANCELLED else None
    grid.finished += index is not None
    words = (2**32 - 1,) * 3 + (0,) if index is None else (*grid.block_position(index, 0), 1)
    return np.array(words, np.uint32).view(UNIT[16])


@decodes("clusterlaunchcontrol.try_cancel.async.mbarrier::complete_tx::bytes.b128")
def _try_cancel(d: Decoder) -> Run:
    d.alone()
    space, everyone = d.space(), d.take("multicast::cluster::all")
    pointer = d.pointer(0, space)
    delivery = Delivery(d.site, d.pointer(1, space), None, everyone=everyone)

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            delivery.send_value(warp, lane, pointer, _cancel(warp))

    return run


@decodes("clusterlaunchcontrol.query_cancel")
def _query(d: Decoder) -> Run:
    d.alone()
    parts = {"is_canceled": [3], "get_first_ctaid": [0, 1, 2, 3]}
    parts |= {f"get_first_ctaid::{axis}": [n] for n, axis in enumerate("xyz")}
    columns = parts[d.choose(parts)]
    d.take("v4")
    results = d.results(0, len(columns), kind := d.type())
    response = d.source(1, d.type())

    def run(warp: Warp, r: Registers) -> None:
        words = r[response].view(np.uint32).reshape(32, 4)
        if any(words[lane, 3] > 1 for lane in warp.each_lane()):
            raise FaultError("this is no response to try_cancel\nWait on its mbarrier first.")
        for slot, column in zip(results, columns, strict=True):
            r[slot] = words[:, column].astype(bool if kind == "pred" else np.uint32)

    return run
