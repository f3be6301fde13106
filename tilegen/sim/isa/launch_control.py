"""Waiting for earlier grids, and taking over clusters that have not started (PTX ISA 9.7.13)."""

from __future__ import annotations

import numpy as np

from tilegen.sim.decode import Decoder, Instruction, Run, decodes
from tilegen.sim.grid import Grid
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


class _Refusal:
    """Where a block has seen a request fail, if it has."""

    site: Instruction | None = None


def response(grid: Grid, cluster: int | None) -> Array:
    """The opaque response: here the first block's position, and whether there is one."""
    words = (2**32 - 1,) * 3 + (0,) if cluster is None else (*grid.block_position(cluster, 0), 1)
    return np.array(words, np.uint32).view(UNIT[16])


def query_operands(d: Decoder) -> tuple[dict[int, int], type, int]:
    """Of a `query_cancel`: the word that each result is, the results' type, and the response."""
    parts = {"is_canceled": [3], "get_first_ctaid": [0, 1, 2, 3]}
    parts |= {f"get_first_ctaid::{axis}": [n] for n, axis in enumerate("xyz")}
    columns = parts[d.choose(parts)]
    d.take("v4")
    results = dict(zip(d.results(0, len(columns), kind := d.type()), columns, strict=True))
    return results, bool if kind == "pred" else np.uint32, d.source(1, d.type())


def _cancel(warp: Warp) -> Array:
    grid, requests = warp.grid, warp.cluster.state(_Requests)
    if seen := warp.block.state(_Refusal).site:
        raise FaultError(
            f"this block asks to cancel a cluster after it saw a request fail, at {grid.cite(seen)}"
            "\nThat is undefined. Stop asking after the first failure."
        )
    requests.count += 1
    index = next(grid.unstarted, None) if requests.count <= _MOST_CANCELLED else None
    grid.finished += index is not None
    return response(grid, index)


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
    (results, dtype, answer), site = query_operands(d), d.site

    def run(warp: Warp, r: Registers) -> None:
        words = r[answer].view(np.uint32).reshape(32, 4)
        if any(words[lane, 3] > 1 for lane in warp.each_lane()):
            raise FaultError("this is no response to try_cancel\nWait on its mbarrier first.")
        if dtype is bool and not all(words[lane, 3] for lane in warp.each_lane()):
            warp.block.state(_Refusal).site = site
        for slot, column in results.items():
            r[slot] = words[:, column].astype(dtype)

    return run
