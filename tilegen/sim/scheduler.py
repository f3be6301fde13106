"""Runs warps until they block, and decides what happens when all of them have.

A warp runs its ready path with the lowest pc, and paths merge at equal pcs. When no warp of a
cluster can run, these are tried in turn: finish an asynchronous operation, run lanes that were
held back beside a blocked path, start another cluster, let polling waits time out.
"""

from __future__ import annotations

import random
import sys
import time
from collections.abc import Callable
from itertools import islice

import numpy as np

from tilegen.errors import KernelError
from tilegen.sim.decode import Instruction, Run
from tilegen.sim.grid import Grid
from tilegen.sim.lanes import DivergenceError, flags_of
from tilegen.sim.lockstep import Lockstep
from tilegen.sim.machine import Cluster, Path, Wait, Warp
from tilegen.sim.memory import FaultError
from tilegen.sim.straight_line import straighten

_TURN = 20_000  # Instructions before a looping warp gives way.
_FRUITLESS_ROUNDS = 500  # Rounds of time-outs with no progress that make a deadlock.
_RESIDENT_BLOCKS = 2048
_QUIET_SECONDS = 5.0
_NO_PC = sys.maxsize


class _History:
    """The states that a warp's turns ended in since anything last changed."""

    def __init__(self) -> None:
        self.progress = -1
        self.seen: set[int] = set()


class Scheduler:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.code = grid, grid.program.code
        self.random = random.Random(grid.options.seed) if grid.completion == "shuffled" else None
        self.fruitless = 0
        self.started = time.monotonic()
        self.next_notice = self.started + _QUIET_SECONDS

    def run(self) -> int:
        """Runs the whole grid, and gives the number of instructions."""
        grid = self.grid
        waiting = (grid.start(np.array([n])) for n in Lockstep(grid, self._advance).leftovers())
        resident = list(waiting) if grid.launch.cooperative else []
        progress = polls = 0
        while resident := resident or list(islice(waiting, 1)):
            before = grid.progress
            resident = [cluster for cluster in resident if not self._advance(cluster)]
            if not resident or (grid.progress != before and len(resident) > 1):
                continue
            self.fruitless = self.fruitless + 1 if grid.progress == progress else 0
            progress = grid.progress
            polling = [
                (warp, path)
                for cluster in resident
                for warp in cluster.warps
                for path in warp.paths
                if path.wait and path.wait.polls
            ]
            if not polling or self.fruitless > _FRUITLESS_ROUNDS:
                raise self._deadlock(resident)
            polls += any(path.wait and path.wait.polls == "global" for _, path in polling)
            if polls > 3 and len(resident) * grid.cluster_size < _RESIDENT_BLOCKS:
                polls = 0
                if cluster := next(waiting, None):
                    resident.append(cluster)
                    grid.progress += 1
            for warp, path in polling:
                self._wake(warp, path)
                self._take_turn(warp, False)
        return grid.steps

    def _advance(self, cluster: Cluster) -> bool:
        """Runs a cluster as far as it goes by itself; tells whether it has finished."""
        while cluster.warps:
            if self.random:
                self._disturb(cluster, self.random)
            moved = False
            for warp in tuple(cluster.warps):
                moved |= self._take_turn(warp, False)
            self._show_progress()
            if moved or self._finish_something(cluster):
                continue
            if not any(self._take_turn(warp, True) for warp in tuple(cluster.warps)):
                return False
        while self._finish_something(cluster):
            pass
        for warp, site, judge in cluster.check.settle() if cluster.check else ():
            self._guarded(warp, site, judge)
        cluster.dissolve()
        self.grid.finished += cluster.batch
        return True

    def _disturb(self, cluster: Cluster, chance: random.Random) -> None:
        chance.shuffle(cluster.warps)
        for operation in tuple(cluster.pending):
            if chance.random() < 0.25:
                self._guarded(operation.warp, operation.site, operation.finish)

    def _finish_something(self, cluster: Cluster) -> bool:
        """Finishes what the newest wait needs, or else the oldest operation."""
        if not cluster.pending:
            return False
        needs = [p.wait.needs() for warp in cluster.warps for p in warp.paths if p.wait]
        needed = max(filter(None, needs), key=lambda ops: ops[-1].serial, default=None)
        for operation in needed or [next(iter(cluster.pending))]:
            self._guarded(operation.warp, operation.site, operation.finish)
        return True

    def _guarded(self, warp: Warp, site: Instruction, action: Callable[[], None]) -> None:
        try:
            action()
        except FaultError as fault:
            raise self.grid.error(fault, warp, site) from None

    def _wake(self, warp: Warp, path: Path) -> None:
        wait, path.wait = path.wait, None
        if wait and wait.then:
            warp.mask = path.active
            self._guarded(warp, self.code[path.pc - 1], wait.then)

    def _take_turn(self, warp: Warp, release_held: bool) -> bool:
        """Runs a warp until it blocks or its turn is over; tells whether it moved."""
        paths, start = warp.paths, warp.steps
        end = start + (self.random.randrange(1, 300) if self.random else _TURN)
        while paths and warp.steps < end:
            for path in paths:
                if path.wait and path.wait.ready():
                    self._wake(warp, path)
            if len(paths) == 1:
                path, stop = paths[0], _NO_PC
                if path.wait or path.parked:
                    break
            else:
                held = not release_held and any(p.wait and p.wait.holds_warp for p in paths)
                ready = _merge(paths)
                if held or not ready:
                    break
                path, stop = ready[0], ready[1].pc if len(ready) > 1 else _NO_PC
            self._run_path(warp, path, stop, end)
        self.grid.steps += (warp.steps - start) * warp.batch
        if paths and warp.steps // _TURN > start // _TURN:
            self._watch_loop(warp)
        return warp.steps > start

    def _run_path(self, warp: Warp, path: Path, stop: int, end: int) -> None:
        """Runs one path until it blocks, splits, exits, reaches `stop` or loops past `end`."""
        code, r, pc, mask, steps = self.code, warp.registers, path.pc, path.mask, warp.steps
        whole, site = mask == warp.live, code[pc]
        run: Run | None = None
        try:
            while pc < stop:
                site = code[pc]
                if whole and site.plain and site.guard is None:
                    straight = site.straight = site.straight or straighten(code, pc)
                    warp.mask = mask
                    for run in straight.steps:
                        run(warp, r)
                    run = None
                    pc += straight.length
                    steps += straight.length
                    site = code[pc]
                active = mask
                if site.guard is not None:
                    active &= warp.true_lanes(r[site.guard], mask) ^ site.flip
                warp.mask = active
                if active and not whole and site.members and site.members(warp) & warp.live & ~mask:
                    path.parked = True
                    break
                pc += 1
                steps += 1
                if not active:
                    continue
                if site.target is not None:
                    if active != mask:
                        path.mask ^= active
                        warp.paths.append(Path(site.target, active))
                        break
                    pc = site.target
                    if steps >= end:
                        break
                elif (signal := _execute(warp, site, active)) is not None:
                    self._obey(warp, path, signal, active)
                    break
        except FaultError as fault:
            if run is not None:
                site = straight.sites[straight.steps.index(run)]
            raise self.grid.error(fault, warp, site) from None
        except DivergenceError as divergence:
            divergence.pc, warp.steps = pc, steps
            raise
        path.pc, warp.steps = pc, steps

    def _obey(
        self, warp: Warp, path: Path, signal: Wait | list[tuple[int, int]], active: int
    ) -> None:
        """Acts on an instruction's result: a wait, or new pcs for the lanes. No pcs mean exit."""
        if isinstance(signal, Wait):
            path.wait, path.active = signal, active
            return
        path.mask ^= active
        if not path.mask:
            warp.paths[:] = [other for other in warp.paths if other is not path]
        warp.paths += [Path(pc, mask) for pc, mask in signal]
        if not signal:
            self._exit(warp, active)

    def _exit(self, warp: Warp, lanes: int) -> None:
        block = warp.block
        self.grid.progress += 1
        if warp.check:
            warp.check.exit_lanes(warp, lanes)
        warp.live ^= lanes
        for path in warp.paths:
            path.parked = False
        if not warp.live:
            warp.cluster.warps.remove(warp)
            warp.registers = []
            block.running -= 1
        for notify in block.on_lanes_exit:
            notify()
        if not block.running:
            for notify in block.on_exit:
                notify()
            if warp.check:
                warp.check.exit_block(block)

    def _watch_loop(self, warp: Warp) -> None:
        """Makes a warp that repeats itself exactly wait for others, and ends an endless one."""
        path = min(warp.paths, key=lambda p: (p.wait is not None or p.parked, p.pc))
        if warp.steps > self.grid.options.step_limit:
            message = (
                f"a warp has run {warp.steps:,} instructions, so this loop looks endless\n"
                "Check its bounds, or pass a larger step_limit to tilegen.sim.run."
            )
            raise self.grid.error(FaultError(message), warp, self.code[path.pc])
        history, progress = warp.state(_History), self.grid.progress
        if history.progress != progress or path.wait or path.parked:
            history.progress, history.seen = progress, set()
            return
        values = [value.tobytes() for value in warp.registers if isinstance(value, np.ndarray)]
        state = hash((path.pc, *values))
        if state in history.seen:
            self.fruitless += _FRUITLESS_ROUNDS // 2
            path.wait = Wait(
                lambda: self.grid.progress != progress,
                lambda: "nothing, in an endless loop",
                polls="global",
            )
        history.seen.add(state)

    def _deadlock(self, resident: list[Cluster]) -> KernelError:
        groups: dict[tuple[Instruction, str, tuple[int, ...]], list[int]] = {}
        for cluster in resident[:2]:
            for warp in sorted(cluster.warps, key=lambda w: w.number):
                for path in warp.paths:
                    site = self.code[path.pc - 1 if path.wait else path.pc]
                    what = path.wait.describe() if path.wait else "the other lanes of the warp"
                    groups.setdefault((site, what, warp.block.position), []).append(warp.index)
        lines = [
            f"Warp{'s' * (len(warps) > 1)} {', '.join(map(str, warps))} of block {block}: "
            f"waiting for {what}, at {self.grid.cite(site)}"
            for (site, what, block), warps in list(groups.items())[:12]
        ]
        return KernelError(
            "deadlock: no thread can go on\n" + "\n".join(lines) + "\nCheck that every thread "
            "reaches its barriers, and the arrival counts, byte counts and parities.",
            self.grid.span(next(iter(groups))[0]),
        )

    def _show_progress(self) -> None:
        now = time.monotonic()
        if now < self.next_notice:
            return
        elapsed, total = now - self.started, self.grid.cluster_count
        self.next_notice = now + max(_QUIET_SECONDS, elapsed / 4)
        size = self.grid.cluster_size
        left = elapsed * (total - self.grid.finished) / max(self.grid.finished, 1)
        print(
            f"tilegen.sim: {self.grid.launch.entry}: {self.grid.finished * size} of {total * size} "
            f"blocks and {self.grid.steps:,} instructions in {elapsed:.0f} s"
            + (f"; about {left:.0f} s to go" if self.grid.finished else ""),
            file=sys.stderr,
        )


def _execute(warp: Warp, site: Instruction, active: int) -> Wait | list[tuple[int, int]] | None:
    """Runs one instruction, and puts back the registers of the lanes that sat it out."""
    r = warp.registers
    before = [] if active == warp.live else [(slot, r[slot]) for slot in site.writes]
    signal: Wait | list[tuple[int, int]] | None = site.run(warp, r)
    for slot, old in before:
        r[slot] = np.where(flags_of(active, warp.batch), r[slot], old)
    return signal


def _merge(paths: list[Path]) -> list[Path]:
    """Joins the paths that have met, and gives those that can run, lowest pc first."""
    met: dict[int, Path] = {}
    for path in paths:
        if not path.wait and (first := met.setdefault(path.pc, path)) is not path:
            first.mask |= path.mask
            first.parked = False
    paths[:] = [path for path in paths if path.wait or met[path.pc] is path]
    return [met[pc] for pc in sorted(met) if not met[pc].parked]
