"""Finds global accesses that waste sectors or repeat, and shared ones with bank conflicts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import LINE_BYTES, SECTOR_BYTES
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir.effects import touched
from tilegen.ir.nodes import Buffer
from tilegen.ir.walk import find
from tilegen.passes.advice.profile import Profile
from tilegen.passes.advice.requests import Request
from tilegen.passes.advice.survey import profile_of
from tilegen.passes.advice.wording import Finding, rounded, with_findings
from tilegen.passes.nodes import BulkCopy
from tilegen.passes.program import TileProgram

#: A request is wasteful if it moves this many times the sectors, or takes this many times the
#: passes through the banks, that its bytes need. A misaligned run of bytes stays below the first.
_WASTEFUL, _CONFLICTED = 1.9, 4
#: Loads are too many if they take this many times as long as DRAM and the arithmetic.
_REPEATED = 2


def report_wasted_sectors(program: TileProgram) -> TileProgram:
    """Note each global access of which a warp uses half of each sector or less, if that costs.

    Needs the layout of every loop. Thread-level code is followed through its thread index.
    Guarantees that no statement changes.

        for j < 65536                 =>    slow path: the load from A is not coalesced: a warp
          total += A[thread, j]             uses 4 bytes of each 32-byte sector ...
    """
    profile = profile_of(program)
    findings: list[Finding] = []
    # Wasted requests hide behind DRAM while L1 keeps up, but they hold up warps that multiply.
    beyond = profile.rounds * profile.units(ideal=False)["global"] - profile.bound
    most = inf if any(x.tensor_cycles and not x.is_added for x in profile.loops) else beyond
    workspaces = {buffer for buffer, _ in program.workspaces}
    for tensor, wasteful in _wasteful(profile, "global").items():
        # Sectors of which no block wants the rest cost DRAM's time too.
        unwanted = profile.dram_bytes[tensor] - profile.needed_bytes[tensor]
        lost = max(min(sum(wasteful.values()), most), profile.dram_cycles(unwanted))
        if profile.matters(lost) and tensor not in workspaces:
            findings += (
                Finding(request.span, f"sectors {tensor.name}", cycles, _sectors(request))
                for request, cycles in _the_worst(wasteful)
            )
    return with_findings(program, findings)


def report_repeated_loads(program: TileProgram) -> TileProgram:
    """Note loads that ask for the same bytes so often that L1 is the kernel's limit.

    Needs the layout of every loop. The tiles of MMAs are left to `report_stalls`.
    Guarantees that no statement changes.

        for k < 2048                          =>    slow path: the load from B takes 2,000 times
          total += A[row, k] * B[k, column]         the instructions that its bytes need ...
    """
    profile, findings = profile_of(program), list[Finding]()
    loads = {load: load.count * work.count for work in profile.works for load in work.loads}
    # L1 serves one instruction in a cycle, however few its bytes.
    now = profile.rounds * sum(loads.values())
    pipes = sum(work.pipe_cycles * work.count for work in profile.works)
    needed = max(profile.rounds * pipes, profile.dram_bound)
    if profile.tensor_cycles or now < _REPEATED * needed or not profile.matters(now - needed):
        return program
    for load, count in _the_worst(loads):
        full = WARP_THREADS * max(packed_bits(load.buffer.dtype) // 8, 1)
        ratio = count * profile.tiles * full / max(profile.needed_bytes[load.buffer], full)
        if ratio >= _REPEATED and not load.is_gather:
            text = (
                f"{_access(load)} makes L1 the limit: it takes about {rounded(ratio)} times the "
                "instructions that one pass over its data would. Load each tile once, by all the "
                "threads together, and reuse it from registers or shared memory"
            )
            findings.append(Finding(load.span, f"repeats {load.buffer.name}", count, text))
    return with_findings(program, findings)


def report_bank_conflicts(program: TileProgram) -> TileProgram:
    """Note each shared access with conflicts of four ways or more, if it runs often enough to cost.

    Needs the layouts of the loops and of the shared tiles.
    Guarantees that no statement changes.

        shared s: float32[32, 32], row-major    =>    slow path: the load from s has 32-way bank
        total += s[thread, j]                         conflicts ...
    """
    profile, annotated = profile_of(program), {tile for tile, _ in program.source.layouts}
    authors = {buffer.name for buffer in touched(*program.source.body)}
    loaded = {copy.dst.buffer for copy in find(program.body, BulkCopy)}
    findings = []
    for tile, conflicted in _wasteful(profile, "shared").items():
        if not profile.matters(sum(conflicted.values())):
            continue
        remedy = "Pad its rows by one access, or let neighbouring lanes take neighbouring elements"
        if program.origin(tile) in annotated:
            remedy = "Swizzle or pad its annotated layout, or leave the layout to the compiler"
        elif tile.name not in authors and tile in loaded:
            remedy = "It holds a tensor's columns, widened for TMA. Store that tensor transposed"
        elif tile.name not in authors:
            remedy = "The compiler passes values between warps there. Do that less often"
        for request, cycles in _the_worst(conflicted):
            text = f"{_access(request)} has {_excess(request):.0f}-way bank conflicts. {remedy}"
            findings.append(Finding(request.span, f"banks {tile.name}", cycles, text))
    return with_findings(program, findings)


def _excess(request: Request) -> float:
    unit = SECTOR_BYTES if request.buffer.scope == "global" and not request.is_bulk else 0
    unit = LINE_BYTES if request.buffer.scope == "shared" else unit
    return request.moved_bytes / max(request.useful_bytes, unit, 1)


def _wasteful(profile: Profile, scope: str) -> dict[Buffer, dict[Request, float]]:
    """By buffer, the requests that move too much, and the cycles that the launch loses by each."""
    found: dict[Buffer, dict[Request, float]] = defaultdict(lambda: defaultdict(float))
    machine, limit = profile.machine, _WASTEFUL if scope == "global" else _CONFLICTED
    for work in profile.works:
        for request in work.requests:
            # Where data picks the banks, no layout could do better.
            is_random = scope == "shared" and request.is_gather
            if request.buffer.scope == scope and _excess(request) >= limit and not is_random:
                extra = request.cycles(machine) - request.cycles(machine, ideal=True)
                found[request.buffer][request] += extra * work.count * profile.rounds
    return found


def _the_worst(losses: dict[Request, float]) -> Iterator[tuple[Request, float]]:
    most = max(losses.values())
    return ((request, cycles) for request, cycles in losses.items() if cycles >= most / 8)


def _access(request: Request) -> str:
    return f"the {'store to' if request.writes else 'load from'} {request.buffer.name}"


def _sectors(request: Request) -> str:
    used = f"{SECTOR_BYTES * request.useful_bytes / request.moved_bytes:.2g} bytes"
    used += f" of each {SECTOR_BYTES}-byte sector"
    if request.is_bulk:
        return f"{_access(request)} wastes sectors: its rows fill {used}. Use a wider tile"
    text = f"{_access(request)} is not coalesced: a warp uses {used}"
    if request.is_gather:
        return f"{text}, unless the data that picks its places is in order. Gather whole rows"
    apart = (
        f", since its lanes are {request.step_bytes:,.0f} bytes apart" if request.step_bytes else ""
    )
    return (
        f"{text}{apart}. Let neighbouring threads take neighbouring elements, if need be through "
        "a shared tile"
    )
