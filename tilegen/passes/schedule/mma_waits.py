"""Places the waits for wgmma and tcgen05, each as late as it can be."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TypeGuard

from tilegen.ir.effects import accesses, independent, own_accesses, touched, writes
from tilegen.ir.expr import constant, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, For, If, Let, Parallel, Stmt, While
from tilegen.ir.walk import blocks, contains, map_blocks
from tilegen.passes.analysis.statements import has_signals, is_opaque, is_step, is_wgmma, jumps_out
from tilegen.passes.nodes import Mma, MmaWait, Producer, RingStep, ThreadGroup, Turn
from tilegen.passes.program import Draft, TileProgram
from tilegen.schedule import LOAD

#: Each statement is compared with every MMA in flight. Of a longer chain, the oldest are long done.
_MOST_FLIGHTS = 32


@dataclass(eq=False)
class _Flight:
    mma: Mma
    releases: list[RingStep] = field(default_factory=list)
    #: The fragments that were settled, or worked on, while it stayed in flight.
    overlapped: list[Buffer] = field(default_factory=list)
    #: Whether a turn has ended for the sake of work that is to run beside it.
    covers_work: bool = False

    @property
    def counted(self) -> bool:
        return self.mma.plan.completion == "group"

    def pass_by(self, stmt: Stmt) -> None:
        self.covers_work |= isinstance(stmt, Turn) and stmt.before_work
        if self.covers_work and not isinstance(stmt, Mma):
            written = (access.buffer for access in accesses(stmt) if access.writes)
            self.overlapped += (buffer for buffer in written if buffer.scope == "fragment")


def _are_counted_together(flights: list[_Flight]) -> bool:
    return all(f.counted and f.mma.plan.groups == flights[0].mma.plan.groups for f in flights)


def place_mma_waits(program: TileProgram) -> TileProgram:
    """Wait for each asynchronous MMA only when something needs its result or its operands.

    An MMA that nothing else in its loop touches stays in flight across the back edge. A ring slot
    that it reads is released when it has been waited for, which is then one trip later.

    Needs the statements in their final order, and so runs after `schedule_tiles`.
    Guarantees that an `MmaWait` retires every asynchronous MMA that the author does not wait for.

        for k < n                   for k < n
          wait ring(a)                wait ring(a)
          mma c += a @ b      =>      mma c += a @ b
          release ring(a)             mma_wait c pending=1
                                      if k > 0: release ring(a)
                                    mma_wait c; release ring(a)
    """
    draft = Draft.of(program)
    return draft.finish(_Waits(draft).drained(program.body))


def _is_automatic(stmt: Stmt) -> TypeGuard[Mma]:
    return isinstance(stmt, Mma) and stmt.plan.completion != "none" and not stmt.asynchronous


def follows(mma: Mma, stmt: Stmt) -> bool:
    """MMAs of one shape on one accumulator are performed in order, and need no wait between."""
    if not isinstance(stmt, Mma) or stmt.c.buffer is not mma.c.buffer:
        return False
    sources = {region.buffer for gemm in (mma, stmt) for region in gemm.factors}
    untouched = stmt.plan.clears or constant(stmt.clear) == 0
    return are_alike(mma, stmt) and untouched and mma.c.buffer not in sources


def are_alike(first: Mma, second: Mma) -> bool:
    """Whether they have one instruction and shape, wherever A comes from."""
    return len({mma.plan.instruction.replace(" TS", " SS") for mma in (first, second)}) == 1


def touches_registers(mma: Mma, stmt: Stmt, *, deep: bool = True) -> bool:
    """Whether `stmt` as much as reads registers that a wgmma owns until it is waited for."""
    owned = {x.buffer for x in (*mma.factors, mma.c) if x.buffer.scope == "fragment"}
    used = accesses(stmt) if deep else own_accesses(stmt)
    if is_wgmma(stmt):
        read = {region.buffer for region in mma.factors}
        ordered = [stmt.c] * follows(mma, stmt) + [x for x in stmt.factors if x.buffer in read]
        used = [access for access in used if access.region not in ordered]
    return any(access.buffer in owned for access in used)


def _steps_elsewhere(mma: Mma, block: Block) -> bool:
    """Whether `block` only waits for and releases loaded tiles that `mma` does not read."""
    return all(
        isinstance(stmt, RingStep)
        and stmt.step in ("wait", "release")
        and stmt.ring.filler == LOAD
        and touched(mma).keys().isdisjoint(stmt.ring.tiles)
        for stmt in block
    )


def _conflicts(mma: Mma, stmt: Stmt) -> bool:
    """Whether `stmt` may not start while `mma` is in flight."""
    if isinstance(stmt, RingStep):
        if stmt.step == "acquire":
            return True  # The barrier that frees the ring's memory stands here, after any wait.
        refills = stmt.step == "wait" and not stmt.ring.empty
        hands_over = stmt.step == "commit" and stmt.ring.filler != LOAD
        return (refills or hands_over) and not touched(mma).keys().isdisjoint(stmt.ring.tiles)
    if has_signals(stmt) or mma.barrier or jumps_out((stmt,)):
        return True
    if mma.plan.completion == "group" and touches_registers(mma, stmt):
        return True
    if isinstance(stmt, If) and all(_steps_elsewhere(mma, inner) for inner in blocks(stmt)):
        return not independent(mma, replace(stmt, then=(), otherwise=()))
    if blocks(stmt) and not isinstance(stmt, Parallel):
        if isinstance(stmt, ThreadGroup) or contains([stmt], Mma, RingStep):
            return True
    elif isinstance(stmt, Mma) and stmt.c.buffer is mma.c.buffer:
        return not (follows(mma, stmt) and _is_automatic(stmt))
    return not independent(mma, stmt) or is_opaque(stmt)


class _Waits:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def drained(self, block: Block) -> Block:
        flights: list[_Flight] = []
        return (*self._block(block, flights), *self._retire(flights, len(flights)))

    def _blocks(self, mma: Mma, stmt: Stmt) -> bool:
        """A tile's next value waits for the readers of its last, whose memory it can then have."""
        origin = self._draft.origin
        refilled = () if isinstance(stmt, RingStep) else writes(stmt)
        tiles = {origin(tile) for tile in touched(mma) if tile is not mma.c.buffer}
        return _conflicts(mma, stmt) or any(origin(tile) in tiles for tile in refilled)

    def _retire(self, flights: list[_Flight], count: int) -> list[Stmt]:
        """Wait for the oldest `count`. Only groups of one kind can be told apart."""
        if not count:
            return []
        if not _are_counted_together(flights):
            count = len(flights)
        retired, flights[:] = flights[:count], flights[count:]
        busy = {flight.mma.c.buffer for flight in flights}
        mmas = tuple(flight.mma for flight in retired)
        settled = tuple(dict.fromkeys(m.c.buffer for m in mmas if m.c.buffer not in busy))
        for flight in flights:
            flight.overlapped += settled
        worked_on = dict.fromkeys(retired[-1].overlapped)
        overlapped = tuple(b for b in worked_on if b not in busy and b not in settled)
        wait = MmaWait(mmas, len(flights), settled, overlapped, span=mmas[-1].span)
        return [wait, *(release for flight in retired for release in flight.releases)]

    def _block(self, block: Block, flights: list[_Flight]) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            if is_step(stmt, "release"):
                result += self._release(stmt, flights)
                continue
            blocking = [n for n, flight in enumerate(flights, 1) if self._blocks(flight.mma, stmt)]
            crowded = _MOST_FLIGHTS // 2 if len(flights) >= _MOST_FLIGHTS else 0
            result += self._retire(flights, max([crowded, *blocking]))
            if isinstance(stmt, For | While) and contains(stmt.body, Mma):
                result += self._loop(stmt, flights)
            elif blocks(stmt) and contains([stmt], Mma) and not isinstance(stmt, Producer):
                result.append(map_blocks(stmt, self.drained))
            else:
                result.append(stmt)
                for flight in flights:
                    flight.pass_by(stmt)
                flights += [_Flight(stmt)] if _is_automatic(stmt) else []
        return result

    def _release(self, step: RingStep, flights: list[_Flight]) -> list[Stmt]:
        readers = [f for f in flights if not touched(f.mma).keys().isdisjoint(step.ring.tiles)]
        if not readers or step.ring.released_by_commit:
            return [step]
        readers[-1].releases.append(step)
        return [] if readers[-1].counted else self._retire(flights, len(flights))

    def _loop(self, loop: For | While, flights: list[_Flight]) -> list[Stmt]:
        own: list[_Flight] = []
        body = self._block(loop.body, own)
        others = [stmt for stmt in body if not isinstance(stmt, MmaWait)]
        stays = isinstance(loop, For) and not jumps_out(loop.body)
        stays &= not any(_conflicts(flight.mma, stmt) for flight in own for stmt in others)
        stays &= all(
            step.ring.depth > step.ring.lag + 1 for flight in own for step in flight.releases
        )
        stays &= len({flight.mma.plan.groups for flight in own}) == 1
        if not own or not stays or contains(body, MmaWait):
            return [replace(loop, body=(*body, *self._retire(own, len(own))))]
        assert isinstance(loop, For)
        mmas = tuple(flight.mma for flight in own)
        self._draft.note(
            "schedule", f"{mmas[0].by.name} stays in flight across trips", mmas[0].span
        )
        if not own[0].counted:
            flights += own
            return [replace(loop, body=tuple(body))]
        releases = tuple(release for flight in own for release in flight.releases)
        trips = variable("trips", dtype_of(loop.extent))
        behind = [MmaWait(mmas, len(own), span=mmas[-1].span), If(loop.var > 0, releases)]
        last = [
            MmaWait(mmas, 0, tuple(dict.fromkeys(m.c.buffer for m in mmas)), span=mmas[-1].span),
            If(trips > 0, releases),
        ]
        return [Let(trips, loop.extent), replace(loop, extent=trips, body=(*body, *behind)), *last]
