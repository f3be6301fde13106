"""Finds the roles, block pairs and persistence that a kernel is large enough for, and lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tilegen.ir.effects import writes
from tilegen.passes.advice.profile import Loop, Profile, Work
from tilegen.passes.advice.survey import profile_of
from tilegen.passes.advice.trip import is_tile
from tilegen.passes.advice.wording import Finding, listed, with_findings
from tilegen.passes.analysis.occupancy import is_scheduled_by_hand
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.program import TileProgram

#: A loop with less of the kernel's time than this is not worth a role.
_MAIN_LOOP = 0.1


def report_lost_roles(program: TileProgram) -> TileProgram:
    """Note a missing producer, issuer, cluster or persistence, with what stood in its way.

    Needs the final schedule, and the earlier passes' `obstacles`.
    Guarantees that no statement changes. What the author has switched off, or schedules by hand,
    gets no note.

        for k < n stages=3
          async a[i, j] = A[rows[i], k + j]    =>    slow path: no producer role loads a ...
          mma c += a @ b by wgmma
    """
    if not program.target.has_tma:
        return program
    profile = profile_of(program)
    loops = [
        loop
        for loop in profile.loops
        if loop.tensor_cycles and profile.matters(_cycles(loop, profile), _MAIN_LOOP)
    ]
    if not loops or is_scheduled_by_hand(program.source.body):
        return program
    findings = list(_producers(program, profile, loops))
    issuers = list(_issuers(program, profile, loops))
    return with_findings(program, [*findings, *issuers, *_grid(program, profile, bool(issuers))])


def _cycles(loop: Loop, profile: Profile) -> float:
    return loop.tensor_cycles * loop.count * profile.rounds


def _has_waves(program: TileProgram, profile: Profile) -> bool:
    return profile.tiles > program.target.multiprocessors and not profile.is_uneven


def _producers(program: TileProgram, profile: Profile, loops: list[Loop]) -> Iterator[Finding]:
    if not (program.options.tma and program.options.warp_roles):
        return
    also = "" if split_roles(program.body)[0] else _lost_with_producer(program, profile, loops)
    for loop in loops:
        by_cause: dict[str, list[Work]] = defaultdict(list)
        for work in (item for item in loop.trip if isinstance(item, Work) and item.loads):
            why = program.obstacles.get(("producer", work.stmt.span), "it is more than a load")
            is_large = is_tile(work.loads, work.count / loop.count, loop, profile.machine)
            if why and is_large and _tiles(work):
                by_cause[why].append(work)
        for why, works in by_cause.items():
            tiles = listed(tile for work in works for tile in _tiles(work))
            text = f"no producer role loads {tiles}, so the warps that multiply do: {why}{also}"
            yield Finding(works[0].stmt.span, why, _cycles(loop, profile), text)
            also = ""


def _tiles(load: Work) -> list[str]:
    return sorted(tile.name for tile in writes(load.stmt) if tile.scope == "shared")


def _lost_with_producer(program: TileProgram, profile: Profile, loops: list[Loop]) -> str:
    lost = ["an issuer role"] * any("barrier" in loop.completions for loop in loops)
    if _has_waves(program, profile):
        lost += ["clusters"] * (program.target.has_wgmma or program.target.has_tcgen05)
        lost += ["persistence"]
    return f". With no producer at all, the kernel also goes without {listed(lost)}" * bool(lost)


def _issuers(program: TileProgram, profile: Profile, loops: list[Loop]) -> Iterator[Finding]:
    if not split_roles(program.body)[0]:
        return  # It comes only with a producer.
    obstacle = program.obstacles.get(("cluster", program.kernel.span))
    has_pair = obstacle and _has_waves(program, profile)
    for loop in loops:
        mmas = [item for item in loop.trip if isinstance(item, Work) and item.tensor_cycles]
        if mmas and "barrier" in loop.completions and not loop.is_added:
            nested = "its MMAs stand under a condition, or only some warps run it"
            why = program.obstacles.get(("issuer", loop.stmt.span), nested)
            what = "no issuer role" + ", and so no block pair" * bool(has_pair)
            yield Finding(loop.stmt.span, "issuer", _cycles(loop, profile), f"{what}: {why}")


def _grid(program: TileProgram, profile: Profile, lacks_issuer: bool) -> Iterator[Finding]:
    span, options = program.kernel.span, program.options
    if not _has_waves(program, profile):
        return
    if (why := program.obstacles.get(("cluster", span))) and not lacks_issuer:
        what = "no block pair shares the MMAs" if program.target.has_tcgen05 else "no multicast"
        yield Finding(span, "cluster", 0, f"{what}, so each block loads its tiles in full: {why}")
    if (why := program.obstacles.get(("persistence", span))) and options.persistent is None:
        text = "blocks are neither persistent nor in clusters, so each starts with empty rings"
        yield Finding(span, "persistence", 0, f"{text}: {why}")
