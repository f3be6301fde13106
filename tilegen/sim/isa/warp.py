"""Shuffles, votes and other exchanges between the lanes of a warp (PTX ISA 9.7.9.6, 9.7.13)."""

from __future__ import annotations

from functools import lru_cache, reduce
from operator import or_
from typing import Any

import numpy as np

from tilegen.sim.decode import VIEWS, Decoder, Run, decodes
from tilegen.sim.isa.atomics import REDUCTIONS
from tilegen.sim.isa.floating import extremum
from tilegen.sim.lanes import FULL, LANE, Array, Registers, flags_of, lanes_of
from tilegen.sim.machine import Warp

_POISON = np.uint32(FULL)


def _members(d: Decoder) -> int:
    """Takes `.sync` and the member mask, which is the last operand."""
    d.take("sync")
    slot = d.source(len(d.operands) - 1)
    d.site.members = lambda w: reduce(or_, (members for members, _ in w.groups(slot)))
    return slot


@lru_cache(maxsize=64)
def _shuffle_lanes(mode: str, operand: bytes, control: bytes) -> tuple[Array, Array]:
    b, c = (
        np.frombuffer(x, np.uint32).astype(np.int64).reshape(-1, 32) for x in (operand, control)
    )
    segment = c >> 8 & 31
    first = LANE & segment
    bound, b = first | c & 31 & ~segment, b & 31
    source = {"up": LANE - b, "down": LANE + b, "bfly": LANE ^ b, "idx": first | b & ~segment}[mode]
    valid = source >= bound if mode == "up" else source <= bound
    return (np.where(valid, source, LANE) + 32 * np.arange(len(b))[:, None]).ravel(), valid.ravel()


def _ballot(flags: Array) -> Array:
    """The mask that each row of 32 flags makes."""
    return np.packbits(flags.ravel(), bitorder="little").view(np.uint32)


@decodes("shfl.sync")
def _shuffle(d: Decoder) -> Run:
    mode, kind = d.choose(("up", "down", "bfly", "idx")), d.type()
    a, b, c = (d.source(n) for n in (1, 2, 3))
    _members(d)
    result, flag = d.result_pair(0, kind)

    def run(warp: Warp, r: Registers) -> None:
        warp.converge()
        source, r[flag] = _shuffle_lanes(mode, r[b].tobytes(), r[c].tobytes())
        active = flags_of(warp.mask, warp.batch)
        values = r[a] if warp.mask == FULL else np.where(active, r[a], _POISON)
        r[result] = values.take(source)

    return run


@decodes("vote.sync")
def _vote(d: Decoder) -> Run:
    mode, read, members = d.choose(("all", "any", "uni", "ballot")), d.predicate(1), _members(d)
    result = d.result(0, d.type())

    def run(warp: Warp, r: Registers) -> None:
        warp.converge()
        voters = r[members] & warp.mask
        ayes = voters & _ballot(read(r)).repeat(32)
        every, some = ayes == voters, ayes != 0
        r[result] = {"all": every, "any": some, "uni": every | ~some, "ballot": ayes}[mode]

    return run


@decodes("match.sync")
def _match(d: Decoder) -> Run:
    every, value, members = d.choose(("any", "all")) == "all", d.source(1, d.type()), _members(d)
    result, flag = d.result_pair(0, "b32")

    def run(warp: Warp, r: Registers) -> None:
        warp.converge()
        voters, values = r[members] & warp.mask, r[value].reshape(-1, 32)
        equal = _ballot(values[:, :, None] == values[:, None]) & voters
        r[flag] = equal == voters
        r[result] = equal * r[flag] if every else equal

    return run


@decodes("redux.sync")
def _reduce(d: Decoder) -> Run:
    name, kind, magnitudes, keeps_nan = d.choose(REDUCTIONS), d.type(), d.take("abs"), d.take("NaN")
    value, members, result = d.source(1, kind), _members(d), d.result(0, kind)
    dtype = VIEWS.get(kind, np.dtype(np.uint32))

    def combine(a: Array, b: Array) -> Any:
        return extremum(a, b, name == "max", keeps_nan) if kind == "f32" else REDUCTIONS[name](a, b)

    def run(warp: Warp, r: Registers) -> None:
        warp.converge()
        values = r[value].view(dtype).reshape(-1, 32).T
        totals = np.zeros((warp.batch, 32), dtype)
        for _, mask in warp.groups(members):
            group = values.take(lanes_of(mask), 0)
            total = reduce(combine, np.abs(group) if magnitudes else group)
            totals[:, lanes_of(mask)] = total[:, None]
        r[result] = totals.ravel().view(np.uint32)

    return run


@decodes("elect.sync")
def _elect(d: Decoder) -> Run:
    members = _members(d)
    result, flag = d.result_pair(0, "b32")

    def run(warp: Warp, r: Registers) -> None:
        warp.converge()
        voters = r[members] & warp.mask
        r[result] = leader = np.bitwise_count((voters & -voters) - 1).astype(np.uint32)
        r[flag] = (leader.reshape(-1, 32) == LANE).ravel()

    return run


@decodes("activemask")
def _active_mask(d: Decoder) -> Run:
    result = d.result(0, d.type())
    return lambda warp, r: warp.write(result, warp.filled(warp.mask, np.uint32))
