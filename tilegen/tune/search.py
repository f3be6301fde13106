"""The search on GPUs, in three steps.

Time the candidates that the model ranks highest. Try each schedule option on the fastest two. Then
run successive halving: keep the faster half, and time it for twice as long.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

from tilegen.runtime import Kernel
from tilegen.tune.bench import Job, Outcome
from tilegen.tune.compiling import Compiler, compiler_digest
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.records import NO_GPU, Record, Records
from tilegen.tune.report import Progress
from tilegen.tune.trials import (
    DUPLICATE,
    GOOD,
    NOT_COMPILED,
    SIMULATED,
    TIMED,
    TIMED_OUT,
    TOO_LARGE,
    UNTRIED,
    Trial,
    all_failed,
    vote,
)
from tilegen.tune.workers import START_SECONDS, Failure, Pool
from tilegen.tune.workload import Workload

#: Each round keeps half of the field and times it for twice as long; the last takes `rep`.
ROUNDS = 4
#: The shares of the budget after which no new tile shape, and no new schedule, is tried.
_TILES_SHARE, _SCHEDULES_SHARE = 0.6, 0.85
#: How many of the fastest candidates have their schedules varied.
_VARIED = 2
#: A change of schedule that gains less than this is taken for noise.
_LEAST_GAIN = 0.005


class Solution(NamedTuple):
    best: Candidate
    #: The winner's first.
    trials: list[Trial]
    #: The model of GPU that measured them, if one did.
    gpu: str | None
    reference_ms: float | None


class Ledger:
    """The trials of one search, each recorded as it arrives."""

    def __init__(self, problem: Problem, records: Records) -> None:
        self.problem, self._records = problem, records
        self.gpu = problem.machines.gpu or NO_GPU
        self.ranked, self._dropped = problem.rank()
        self.candidates: dict[str, Candidate] = {}
        self.trials: dict[str, Trial] = {}
        self._workloads: dict[str, Workload] = {}

    def workload(self, candidate: Candidate, kernel: Kernel) -> Workload:
        if candidate.signature not in self._workloads:
            p, blind = self.problem, candidate.parameters.overwritten()
            made = Workload(kernel, p.inputs, p.sizes, blind, p.settings, p.machines.gpu)
            self._workloads[candidate.signature] = made
        return self._workloads[candidate.signature]

    def enter(self, candidate: Candidate, result: Outcome | Failure, *, keep: bool = True) -> None:
        if isinstance(result, Failure):
            trial = candidate.trial(*result)
        else:
            fresh = replace(
                candidate.trial(SIMULATED if result.ms is None else TIMED),
                signature=f"{candidate.signature} {self._workloads[candidate.signature].checksum}",
                holes=result.holes,
                sketches=result.sketches,
            )
            trial = self.trials.get(candidate.name, fresh)
            if result.ms is not None:
                trial = replace(trial, times_ms=(*trial.times_ms, float(f"{result.ms:.6g}")))
        self.candidates[candidate.name], self.trials[candidate.name] = candidate, trial
        # Another day may have more time, or more free memory.
        if keep and trial.status != TIMED_OUT and "OUT_OF_MEMORY" not in trial.reason:
            self._records.add(Record(self.problem.key, self.gpu, {candidate.name: trial}))

    def judged(self) -> dict[str, Trial]:
        return vote(self.trials, self.problem.settings.rtol, self.problem.settings.atol)

    def standings(self) -> list[Candidate]:
        """The candidates that work, from the best down."""
        good = {name: trial for name, trial in self.judged().items() if trial.status in GOOD}
        return [self.candidates[name] for name in sorted(good, key=lambda name: good[name].rank)]

    def conclude(
        self, best: Candidate | None, reference_ms: float | None = None, *, keep: bool = True
    ) -> Solution:
        judged, seen = self.judged(), set(map(id, self.candidates.values()))
        if best is None:
            raise all_failed(self.problem.name, [*judged.values(), *self._dropped])
        winner = judged.pop(best.name)
        if keep:
            searches = {self.problem.search: [best.name, *judged]}
            self._records.add(Record(self.problem.key, self.gpu, {}, searches, reference_ms))
        rest = [*judged.values(), *(c.trial(UNTRIED) for c in self.ranked if id(c) not in seen)]
        trials = [winner, *sorted([*rest, *self._dropped], key=lambda trial: trial.rank)]
        return Solution(best, trials, self.gpu if winner.status == TIMED else None, reference_ms)


class Search:
    def __init__(self, problem: Problem, records: Records, earlier: dict[str, Trial]) -> None:
        """`earlier` holds the recorded trials on this GPU, which are not run again."""
        self._started = time.monotonic()
        self._problem, self._settings = problem, problem.settings
        self._ledger = Ledger(problem, records)
        # Where nothing worked, the cause may have been the machine's.
        self._earlier = earlier if any(t.status == TIMED for t in earlier.values()) else {}
        self._kernels: dict[str, Kernel] = {}
        self._binaries: dict[object, Candidate] = {}
        self._compiler = Compiler(compiler_digest())
        self._compilers = Pool(problem.machines.compilers())
        self._timers = Pool(problem.machines.timers())
        self._progress = Progress(problem.name, problem.settings.progress)

    def run(self) -> Solution:
        ledger, wanted = self._ledger, self._problem.trials
        with contextlib.ExitStack() as stack:
            for opened in (self._compilers, self._timers, self._progress):
                stack.callback(opened.close)
            waiting = list(ledger.ranked)
            # A candidate that fails gives its place to the next.
            while waiting and (places := wanted - len(ledger.standings())) > 0:
                if self._is_late(_TILES_SHARE):
                    break
                self._round(waiting[:places], 0, _TILES_SHARE)
                del waiting[:places]
            if self._settings.schedule:
                self._vary_schedules()
            self._halve()
        best = next(iter(ledger.standings()), None)
        kernel = self._kernels.get(best.name) if best and self._settings.ref_prog else None
        reference = ledger.workload(best, kernel).reference_ms() if best and kernel else None
        return ledger.conclude(best, reference)

    def _is_late(self, share: float) -> bool:
        """A search never gives up before it has one candidate that works."""
        late = time.monotonic() - self._started > share * self._settings.budget
        return late and any(trial.status == TIMED for trial in self._ledger.trials.values())

    def _field(self, round: int) -> list[tuple[float, Candidate]]:
        """The candidates that were timed in a round, with their times, fastest first."""
        judged, candidates = self._ledger.judged().items(), self._ledger.candidates
        timed = [(t.times_ms[round], name) for name, t in judged if len(t.times_ms) > round]
        timed.sort(key=lambda pair: (pair[0], candidates[pair[1]].estimate_ms, pair[1]))
        return [(ms, candidates[name]) for ms, name in timed]

    def _vary_schedules(self) -> None:
        """Change one option at a time, and then all those together that helped."""
        problem = self._problem
        for base_ms, base in self._field(0)[:_VARIED]:
            singles = [problem.rescheduled(base, change) for change in problem.variations(base)]
            # Its binary shows which of the changes only spell out the compiler's own choice.
            self._round([base, *singles] if singles else [], 0, _SCHEDULES_SHARE, base)
            helpful: dict[str, Any] = {}
            for ms, candidate in reversed(self._field(0)):
                if candidate in singles and ms < base_ms * (1 - _LEAST_GAIN):
                    helpful |= candidate.schedule
            if len(helpful) > 1:
                self._round([problem.rescheduled(base, helpful)], 0, _SCHEDULES_SHARE)

    def _halve(self) -> None:
        for round in range(1, ROUNDS):
            field = [candidate for _, candidate in self._field(round - 1)]
            self._round(field[: max(2, len(field) // 2)] if len(field) > 1 else [], round, 1)

    def _round(
        self, field: Sequence[Candidate], round: int, share: float, base: Candidate | None = None
    ) -> None:
        """Bring each candidate to the end of a round, compiling some while others are timed."""
        pending: dict[Future[Any], tuple[Candidate, bool]] = {}
        for candidate in () if self._is_late(share) else _distinct(field):
            if candidate.name in self._earlier and candidate.name not in self._ledger.trials:
                self._ledger.candidates[candidate.name] = candidate
                self._ledger.trials[candidate.name] = self._earlier[candidate.name]
            if candidate is base and base.name not in self._kernels:
                self._compiled(base, self._compile(base).result())
            if not self._is_due(candidate, round):
                continue
            if candidate.name in self._kernels:
                pending[self._time(candidate, round)] = candidate, True
            else:
                pending[self._compile(candidate)] = candidate, False
        self._progress.begin(f"round {round + 1}" if base is None else "schedules", len(pending))
        while pending:
            for future in wait(pending, 1, FIRST_COMPLETED).done:
                candidate, timed = pending.pop(future)
                if timed:
                    self._timed(candidate, future.result())
                elif self._compiled(candidate, future.result()):
                    pending[self._time(candidate, round)] = candidate, True
                    continue
                self._progress.advance(self._ledger.trials.values())
            if self._is_late(share):
                pending = {future: job for future, job in pending.items() if not future.cancel()}

    def _is_due(self, candidate: Candidate, round: int) -> bool:
        trial = self._ledger.trials.get(candidate.name)
        return trial is None or (trial.status == TIMED and len(trial.times_ms) <= round)

    def _compile(self, candidate: Candidate) -> Future[Any]:
        packed, seconds = candidate.build.pack(), max(self._settings.timeout, START_SECONDS)
        return self._compilers.submit(self._compiler, packed, seconds)

    def _compiled(self, candidate: Candidate, result: Kernel | Failure | None) -> bool:
        """Whether there is now a new kernel to time."""
        result = candidate.build.run() if result is None else result
        if isinstance(result, Failure):
            lost = result.status not in (NOT_COMPILED, TOO_LARGE)
            reason = f"the compiler {result.status}: {result.reason}"
            failure = Failure(NOT_COMPILED, reason) if lost else result
            self._ledger.enter(candidate, failure, keep=not lost)
            return False
        binary = result.cubin, result.program.steps, candidate.signature
        twin = self._binaries.setdefault(binary, candidate)
        if twin.name != candidate.name and candidate.name not in self._ledger.trials:
            reason = f"it compiles to the same code as {twin.trial(DUPLICATE).label}"
            self._ledger.enter(candidate, Failure(DUPLICATE, reason), keep=bool(candidate.schedule))
            return False
        self._kernels[candidate.name] = result
        return True

    def _time(self, candidate: Candidate, round: int) -> Future[Any]:
        kernel, settings = self._kernels[candidate.name], self._settings
        bench, scale = self._ledger.workload(candidate, kernel).bench, 2.0 ** (round + 1 - ROUNDS)
        job = Job(kernel, round == 0, (settings.warmup * scale, settings.rep * scale))
        return self._timers.submit(bench, job, settings.timeout)

    def _timed(self, candidate: Candidate, result: Outcome | Failure) -> None:
        if isinstance(result, Outcome):
            result = self._ledger.workload(candidate, self._kernels[candidate.name]).judge(result)
        self._ledger.enter(candidate, result)


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    first: dict[str, Candidate] = {}
    for candidate in candidates:
        first.setdefault(candidate.name, candidate)
    return list(first.values())
