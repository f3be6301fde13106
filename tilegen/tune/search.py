"""The search on GPUs, in three steps.

Compile what the first cut keeps, and time it in the order of the model's estimates. Try each
schedule option on the fastest two. Then run successive halving: keep the faster half, and time it
for twice as long.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from tilegen.runtime import Kernel
from tilegen.tune.bench import Job, Outcome
from tilegen.tune.compiling import Built
from tilegen.tune.ledger import Ledger, Solution
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.records import Records
from tilegen.tune.report import Progress
from tilegen.tune.trials import DUPLICATE, TIMED, Trial
from tilegen.tune.workers import Failure, Pool

#: Each round keeps half of the field and times it for twice as long; the last takes `rep`.
ROUNDS = 4
#: The shares of the budget after which no new tile shape, and no new schedule, is tried.
_TILES_SHARE, _SCHEDULES_SHARE = 0.6, 0.85
#: How many of the fastest candidates have their schedules varied.
_VARIED = 2
#: A change of schedule that gains less than this is taken for noise.
_LEAST_GAIN = 0.005
#: The model may be half out on a short kernel, so only an estimate this many times that of a
#: working candidate spares its own from being timed.
_HOPELESS = 2


class Search:
    def __init__(self, problem: Problem, records: Records, earlier: dict[str, Trial]) -> None:
        """`earlier` holds the recorded trials on this GPU, which are not run again."""
        self._started = time.monotonic()
        self._problem, self._settings = problem, problem.settings
        self._ledger = Ledger(problem, records, problem.machines.gpu or "", problem.trials)
        # Where nothing worked, the cause may have been the machine's.
        self._earlier = earlier if any(t.status == TIMED for t in earlier.values()) else {}
        self._kernels: dict[str, Kernel] = {}
        self._binaries: dict[object, Candidate] = {}
        self._timers = Pool(problem.machines.timers())
        self._progress = Progress(problem.name, problem.settings.progress)

    def run(self) -> Solution:
        ledger = self._ledger
        with ledger, contextlib.closing(self._timers), contextlib.closing(self._progress):
            while not self._is_late(_TILES_SHARE) and (field := ledger.refill()):
                self._round(field, 0, _TILES_SHARE)
            if self._settings.schedule:
                self._vary_schedules()
            self._halve()
        best = next(iter(ledger.standings()), None)
        kernel = self._kernels.get(best.name) if best and self._settings.ref_prog else None
        reference = ledger.workload(best, kernel).reference_ms() if best and kernel else None
        return ledger.conclude(best, self._problem.search, reference)

    def _is_late(self, share: float) -> bool:
        """A search never gives up before it has one candidate that works."""
        late = time.monotonic() - self._started > share * self._settings.budget
        return late and any(trial.status == TIMED for trial in self._ledger.trials.values())

    def _field(self, round: int) -> list[tuple[float, Candidate]]:
        """The candidates that were timed in a round, with their times, fastest first."""
        judged, candidates = self._ledger.judged().items(), self._ledger.candidates
        timed = [(t.times_ms[round], name) for name, t in judged if len(t.times_ms) > round]
        timed.sort(key=lambda pair: (pair[0], candidates[pair[1]].bound.serial_ms, pair[1]))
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
        ready: list[Candidate] = []
        for candidate in () if self._is_late(share) else _distinct(field):
            if candidate.name in self._earlier and candidate.name not in self._ledger.trials:
                self._ledger.candidates[candidate.name] = candidate
                self._ledger.trials[candidate.name] = self._earlier[candidate.name]
            if candidate is base and base.name not in self._kernels:
                self._compiled(base, self._ledger.compile(base).result())
            if not self._is_due(candidate, round):
                continue
            if candidate.name in self._kernels:
                ready.append(candidate)
            else:
                pending[self._ledger.compile(candidate)] = candidate, False
        stage = f"round {round + 1}" if base is None else "schedules"
        self._progress.begin(stage, len(pending) + len(ready))
        while pending or ready:
            while ready and sum(timed for _, timed in pending.values()) < len(self._timers):
                if chosen := self._next_to_time(ready):
                    pending[self._time(chosen, round)] = chosen, True
            for future in wait(pending, 1, FIRST_COMPLETED).done:
                candidate, timed = pending.pop(future)
                if timed:
                    self._timed(candidate, future.result())
                elif not self._is_late(share) and self._compiled(candidate, future.result()):
                    ready.append(candidate)
                    continue
                self._progress.advance(self._ledger.trials.values())
            if self._is_late(share):
                pending = {future: job for future, job in pending.items() if not future.cancel()}
                ready.clear()

    def _next_to_time(self, ready: list[Candidate]) -> Candidate | None:
        """Take out the candidate with the lowest estimate. None if it is not worth timing."""
        ledger = self._ledger
        ready.remove(candidate := min(ready, key=lambda c: ledger.estimate_ms(c) or c.bound.ms))
        if self._settings.trials or candidate.name in ledger.trials:
            return candidate
        best = min(filter(None, map(ledger.estimate_ms, ledger.standings())), default=math.inf)
        if (ledger.estimate_ms(candidate) or 0) <= _HOPELESS * best:
            return candidate
        ledger.excuses[candidate] = f"its estimate is over {_HOPELESS} times another's"
        self._progress.advance(ledger.trials.values())
        return None

    def _is_due(self, candidate: Candidate, round: int) -> bool:
        trial = self._ledger.trials.get(candidate.name)
        return trial is None or (trial.status == TIMED and len(trial.times_ms) <= round)

    def _compiled(self, candidate: Candidate, result: Built | Failure | None) -> bool:
        """Whether there is now a new kernel to time."""
        if (kernel := self._ledger.compiled(candidate, result)) is None:
            return False
        binary = kernel.cubin, kernel.program.steps, candidate.signature
        twin = self._binaries.setdefault(binary, candidate)
        if twin.name != candidate.name and candidate.name not in self._ledger.trials:
            reason = f"it compiles to the same code as {twin.trial(DUPLICATE).label}"
            self._ledger.enter(candidate, Failure(DUPLICATE, reason), keep=bool(candidate.schedule))
            return False
        self._kernels[candidate.name] = kernel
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
