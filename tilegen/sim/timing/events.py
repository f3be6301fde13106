"""The PTX instructions by which warps and engines wait for each other, and what each one needs.

An *event* is such an instruction. The tracer works out its operands each time that a warp runs it,
which makes a `Signal`. Events are also what ties a warp's way through the PTX to the SASS.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilegen.sim.decode import Decoder, Instruction
from tilegen.sim.isa.load_store import vector_shape
from tilegen.sim.memory import WINDOW_BITS, WINDOWS
from tilegen.sim.parser import TYPE_BITS
from tilegen.sim.timing.flow import Flow

#: A register's slot, or None for zero, and a number to add to it.
Operand = tuple[int | None, int]
#: As a mask of ranks: only the block that the barrier's address names.
OWN_BLOCK = 0


class Event(NamedTuple):
    """By `kind`, the operands are:

    - init: barrier, count
    - arrive: barrier, arrivals and expected bytes, both for each lane
    - wait: barrier, parity (-1 for the phase of the warp's last arrival)
    - arrive after copies: barrier, arrivals
    - sync, signal: a named barrier's number, its threads (0 for all), and any vote (0 for no)
    - load, store: barrier, mask of ranks, bytes, the tensor map's address (0 for a bulk copy)
    - send, cancel: barrier, mask of ranks, bytes
    - commit: barrier, mask of ranks
    - multiply, cluster arrive, cluster wait: none
    """

    site: Instruction
    kind: str
    operands: tuple[Operand, ...]
    #: How the SASS opcodes that do it begin.
    opcodes: tuple[str, ...]
    #: Whether it works for a pair of blocks.
    paired: bool = False


class Signal(NamedTuple):
    """One warp's run of an event: each distinct tuple of operands, with its number of lanes."""

    event: Event
    values: tuple[tuple[tuple[int, ...], int], ...]


def find_events(flow: Flow) -> dict[Instruction, Event]:
    events = {}
    for site, opcode in zip(flow.program.code, flow.opcodes, strict=True):
        for prefix, read in _READERS.items():
            if opcode.startswith(prefix):
                if found := read(flow.decoder(site)):
                    events[site] = Event(site, *found, paired="cta_group::2" in opcode)
                break
    return events


_Found = tuple[str, tuple[Operand, ...], tuple[str, ...]] | None


def _address(d: Decoder, operand: int) -> Operand:
    slot, offset, space = d.pointer(operand, "generic")
    return slot, offset + (WINDOWS["param"] << WINDOW_BITS if space == "param" else 0)


def _number(d: Decoder, operand: int) -> Operand:
    return d.source(operand), 0


def _ranks(d: Decoder, operand: int) -> Operand:
    if "multicast::cluster" in d.modifiers:
        return d.source(operand, "b16", wider=True), 0
    return None, OWN_BLOCK


def _mbarrier(d: Decoder) -> _Found:
    action, modifiers = d.modifiers[0], d.modifiers
    if action == "init":
        return "init", (_address(d, 0), _number(d, 1)), ("SYNCS.EXCH", "STS")
    if action.endswith("_wait"):
        parity = _number(d, 2) if "parity" in modifiers else (None, -1)
        return "wait", (_address(d, 1), parity), ("SYNCS.PHASECHK", "LDS")
    if action == "expect_tx":
        return "arrive", (_address(d, 0), (None, 0), _number(d, 1)), ("SYNCS.ARRIVE",)
    if action == "complete_tx":
        return "send", (_address(d, 0), (None, OWN_BLOCK), _number(d, 1)), ("SYNCS.ARRIVE",)
    if not action.startswith("arrive"):
        return None
    amount = _number(d, 2) if len(d.operands) > 2 else (None, 1)
    counts = ((None, 1), amount) if "expect_tx" in modifiers else (amount, (None, 0))
    return "arrive", (_address(d, 1), *counts), ("SYNCS.ARRIVE", "ATOMS")


def _copies_arrive(d: Decoder) -> _Found:
    return (
        "arrive after copies",
        (_address(d, 0), (None, int("noinc" in d.modifiers))),
        ("ARRIVES",),
    )


def _barrier(d: Decoder) -> _Found:
    if "cluster" in d.modifiers:
        arrives = "arrive" in d.modifiers
        return (
            ("cluster arrive", (), ("UCGABAR_ARV",))
            if arrives
            else ("cluster wait", (), ("UCGABAR_WAIT",))
        )
    if "warp" in d.modifiers:
        return None
    votes = int("red" in d.modifiers)
    threads = _number(d, 1 + votes) if len(d.operands) == 2 + 2 * votes else (None, 0)
    operands = [_number(d, votes), threads]
    if votes:
        name = d.scalar(len(d.operands) - 1)
        operands.append((d.source(name.lstrip("!"), "pred"), -name.startswith("!")))
    return "signal" if "arrive" in d.modifiers else "sync", tuple(operands), ("BAR",)


def _bulk_copy(d: Decoder) -> _Found:
    if {"prefetch", "commit_group", "wait_group"} & set(d.modifiers):
        return None
    tensor, stores = "tensor" in d.modifiers, "bulk_group" in d.modifiers
    what = ((None, 0), _address(d, 1 - stores)) if tensor else (_number(d, 2), (None, 0))
    if stores:
        return "store", ((None, 0), (None, 0), *what), ("UTMASTG", "UTMAREDG", "UBLK")
    at = 2 if tensor else 3
    ranks = _ranks(d, at + 1 + ("im2col" in d.modifiers))
    return "load", (_address(d, at), ranks, *what), ("UTMALDG", "UBLK")


def _remote_store(d: Decoder) -> _Found:
    kind, count = vector_shape(d)
    size = count * TYPE_BITS[kind] // 8
    return "send", (_address(d, 2), (None, OWN_BLOCK), (None, size)), ("STAS", "REDAS")


def _cancel(d: Decoder) -> _Found:
    ranks = 0xFFFF if "multicast::cluster::all" in d.modifiers else OWN_BLOCK
    return "cancel", (_address(d, 1), (None, ranks), (None, 16)), ("UGETNEXTWORKID",)


_READERS: dict[str, Callable[[Decoder], _Found]] = {
    "mbarrier": _mbarrier,
    "cp.async.mbarrier": _copies_arrive,
    "bar": _barrier,
    "cp.async.bulk": _bulk_copy,
    "cp.reduce.async.bulk": _bulk_copy,
    "st.async": _remote_store,
    "red.async": _remote_store,
    "clusterlaunchcontrol.try_cancel": _cancel,
    "tcgen05.mma": lambda d: ("multiply", (), ("UTCHMMA", "UTCQMMA", "UTCOMMA", "UTCIMMA")),
    "tcgen05.cp": lambda d: ("multiply", (), ("UTCCP",)),
    "tcgen05.commit": lambda d: ("commit", (_address(d, 0), _ranks(d, 1)), ("UTCBAR",)),
}
