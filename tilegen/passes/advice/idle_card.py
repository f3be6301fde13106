"""Finds launches that leave much of the card idle: few blocks, a thin last wave, or few warps."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from tilegen.hardware.machine import SCHEDULERS
from tilegen.passes.advice.profile import NOTICEABLE, Loop, Profile, Work
from tilegen.passes.advice.survey import profile_of
from tilegen.passes.advice.wording import Finding, counted, rounded, with_findings
from tilegen.passes.program import TileProgram


def report_idle_card(program: TileProgram) -> TileProgram:
    """Note a grid that fills few multiprocessors or ends raggedly, and latency that nothing hides.

    Needs `allocate`, for the blocks that fit a multiprocessor.
    Guarantees that no statement changes. A grid of run-time size is taken to be large, and a kernel
    that is over in about the time of its launch gets no note.

        kernel grid=(4, 1, 1)              =>    slow path: the grid's 4 blocks leave 128 of the
          for j < 65536: s += A[row, j]          H100's 132 multiprocessors idle ...
    """
    profile = profile_of(program)
    waits = _waits(profile)
    findings = list(_thin_grid(program, profile, waits))
    if not findings and not profile.tensor_cycles:
        findings = list(_few_warps(program, profile, waits))
    return with_findings(program, findings)


class _Waits(NamedTuple):
    """The cycles for which one block waits for global loads."""

    cycles: float
    #: Of those, the ones in which its warps can do nothing else.
    blocking: float
    #: The load that it waits for longest.
    slowest: Work | None


def _waits(profile: Profile) -> _Waits:
    """The loads of one trip of one loop are in flight together."""
    longest: dict[Loop | None, tuple[float, Work]] = {}
    for work in (work for work in profile.works if work.loads):
        ring = getattr(work.stmt, "ring", None)
        cycles = max(map(profile.latency, work.loads)) * work.round_trips(None)
        cycles /= ring.depth if ring else 1
        loop = work.loop
        while loop and loop.is_unrolled:
            loop = loop.parent
        if cycles > longest.get(loop, (0, None))[0]:
            longest[loop] = cycles, work
    waits = longest.values()
    blocking = sum(c for c, work in waits if not any(r.is_asynchronous for r in work.loads))
    _, slowest = max(waits, key=lambda wait: wait[0], default=(0, None))
    return _Waits(sum(cycles for cycles, _ in waits), blocking, slowest)


def _thin_grid(program: TileProgram, profile: Profile, waits: _Waits) -> Iterator[Finding]:
    machine, tiles = profile.machine, int(profile.tiles)
    count, used = machine.multiprocessors, tiles / (profile.rounds * machine.multiprocessors)
    is_streamed = program.shared_sum and program.shared_sum.stream
    if not profile.has_fixed_grid or used > 1 - NOTICEABLE or is_streamed:
        return
    now = profile.rounds * profile.unit_cycles(ideal=False)
    if tiles < count:
        now = max(now + waits.blocking * (not profile.tensor_cycles), waits.cycles)
    lost = now - max(now * used, profile.dram_bound)
    if not profile.matters(lost):
        return
    card = f"the {machine.name}'s {count} multiprocessors"
    if tiles < count:
        text = (
            f"the grid has {counted(tiles, 'block')}, which leaves {count - tiles} of {card} idle"
        )
        remedy = "Use smaller tiles, or split the longest loop among blocks"
        yield Finding(program.kernel.span, "grid", lost, f"{text}. {remedy}")
    elif not profile.is_uneven:
        text = (
            f"the grid's {tiles} blocks take {profile.rounds} waves of {card}, and the last has "
            f"only {tiles % count}, so an estimated {1 - used:.0%} of the card's time is idle. "
            "Choose tiles that fill whole waves, or smaller ones"
        )
        if why := program.obstacles.get(("stream-K", program.kernel.span)):
            text += f". There is no stream-K, since {why}"
        yield Finding(program.kernel.span, "grid", lost, text)


def _few_warps(program: TileProgram, profile: Profile, waits: _Waits) -> Iterator[Finding]:
    """By Little's law: blocks that each wait this long must be many to keep any unit busy."""
    machine, together, slowest = profile.machine, profile.together, waits.slowest
    # A block of fewer warps than there are schedulers has only a part of each pipe.
    working = sum(
        work.pipe_cycles * work.count * max(SCHEDULERS / work.warps, 1) for work in profile.works
    )
    lifetime = machine.block_launch_cycles * (program.workers is None) + waits.cycles + working
    needed = max(
        profile.rounds * profile.unit_cycles(ideal=False),
        profile.dram_cycles(sum(profile.dram_bytes.values())),
    )
    now = ceil(profile.rounds / together) * lifetime
    if now * (1 - NOTICEABLE) < needed or not profile.matters(now - needed):
        return
    if together < profile.resident:
        cause, remedy = "the grid has no more", "Launch more blocks or more threads"
    else:
        cause, remedy = f"its {profile.resident_limit} allow no more", "Use more threads"
        if profile.resident_limit in ("warps", "blocks", "persistent blocks"):
            cause = f"it holds no more {profile.resident_limit}"
            remedy = "Give each block more to do, in 16-byte accesses"
        elif "memory" in profile.resident_limit:
            cause, remedy = f"its {profile.resident_limit} holds no more", f"{remedy} or less of it"
    resident = f"{counted(together, 'block')} of {counted(program.block.warps, 'warp')}"
    span, what = program.kernel.span, "to keep its schedulers busy"
    if slowest and waits.cycles > working:
        span = slowest.stmt.span
        what = f"to hide the latency of the loads from {slowest.loads[0].buffer.name}"
        if slowest.warps <= program.block.warps / 2:
            cause += f"; and the load runs in only {counted(ceil(slowest.warps), 'warp')}"
            remedy = "Share the loads among all the threads, as T.Parallel does"
    text = (
        f"too few warps or bytes are in flight {what}: a multiprocessor runs {resident}, since "
        f"{cause}. The launch takes an estimated {rounded(now)} cycles, where its work needs "
        f"{rounded(needed)}. {remedy}"
    )
    yield Finding(span, "latency", now - needed, text)
