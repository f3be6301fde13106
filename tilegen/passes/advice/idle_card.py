"""Finds launches that leave much of the card idle: few blocks, a thin last wave, or few warps."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil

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
    chain, slowest = _latency_chain(profile)
    findings = list(_thin_grid(program, profile, chain))
    if not findings and not profile.tensor_cycles:
        findings = list(_few_warps(program, profile, chain, slowest))
    return with_findings(program, findings)


def _latency_chain(profile: Profile) -> tuple[float, Work | None]:
    """The cycles for which a block waits for global loads, and the load that it waits for longest.

    The loads of one trip of one loop are in flight together.
    """
    waits: dict[Loop | None, tuple[float, Work]] = {}
    for work in (work for work in profile.works if work.loads):
        ring = getattr(work.stmt, "ring", None)
        cycles = max(map(profile.latency, work.loads)) * work.round_trips(None)
        cycles /= ring.depth if ring else 1
        loop = work.loop
        while loop and loop.is_unrolled:
            loop = loop.parent
        if cycles > waits.get(loop, (0, None))[0]:
            waits[loop] = cycles, work
    _, slowest = max(waits.values(), key=lambda wait: wait[0], default=(0, None))
    return sum(cycles for cycles, _ in waits.values()), slowest


def _thin_grid(program: TileProgram, profile: Profile, chain: float) -> Iterator[Finding]:
    machine, tiles = profile.machine, int(profile.tiles)
    count, used = machine.multiprocessors, tiles / (profile.rounds * machine.multiprocessors)
    if not profile.has_fixed_grid or used > 1 - NOTICEABLE:
        return
    block = profile.unit_cycles(ideal=False)
    now = max(profile.rounds * block, chain if tiles < count else 0)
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
        yield Finding(program.kernel.span, "grid", lost, text)


def _few_warps(
    program: TileProgram, profile: Profile, chain: float, slowest: Work | None
) -> Iterator[Finding]:
    """By Little's law: blocks that each wait this long must be many to keep any unit busy."""
    machine, together = profile.machine, profile.together
    # A block of fewer warps than there are schedulers has only a part of each pipe.
    working = sum(
        work.pipe_cycles * work.count * max(SCHEDULERS / work.warps, 1) for work in profile.works
    )
    lifetime = machine.block_launch_cycles * (program.workers is None) + chain + working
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
    if slowest and chain > working:
        span = slowest.stmt.span
        what = f"to hide the latency of the loads from {slowest.loads[0].buffer.name}"
    text = (
        f"too few warps or bytes are in flight {what}: a multiprocessor runs {resident}, since "
        f"{cause}. The launch takes an estimated {rounded(now)} cycles, where its work needs "
        f"{rounded(needed)}. {remedy}"
    )
    yield Finding(span, "latency", now - needed, text)
