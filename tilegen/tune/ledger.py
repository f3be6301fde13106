"""The state of one search: the candidates that are still waiting, and the trials so far."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from tilegen.runtime import Kernel
from tilegen.tune.bench import Outcome
from tilegen.tune.compiling import Built, Compiler, compiler_digest
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.records import Record, Records
from tilegen.tune.trials import (
    DUPLICATE,
    FAILURES,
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


class Solution(NamedTuple):
    best: Candidate
    #: The winner's first.
    trials: list[Trial]
    #: The model of GPU that measured them, if one did.
    gpu: str | None
    reference_ms: float | None


class Ledger(contextlib.AbstractContextManager["Ledger"]):
    """Hands out the candidates in the first cut's order, compiles them, and records each trial.

    Leaving its `with` block ends the processes that compile.
    """

    def __init__(self, problem: Problem, records: Records, gpu: str, places: int) -> None:
        """`gpu` names the record. `places` is how many candidates the first cut lets through."""
        self.problem, self._records, self._gpu, self.places = problem, records, gpu, places
        # A choice by the bounds alone is made again as quickly as it would be looked up.
        self._is_recorded = problem.settings.budget or problem.settings.estimate
        self._ranked, self._untraced = problem.rank()
        self.candidates: dict[str, Candidate] = {}
        self.trials: dict[str, Trial] = {}
        self.built: dict[Candidate, Built] = {}
        #: Why a candidate was left untried, where its bound does not say.
        self.excuses: dict[Candidate, str] = {}
        self._workloads: dict[str, Workload] = {}
        self._waiting, self._postponed = deque(self._ranked), deque[Candidate]()
        self._taken: set[str] = set()
        #: The least count of shared bytes that the compiler has refused.
        self._refused_bytes = math.inf
        if places == 1:
            # Such a search is in a hurry, so it starts with what will surely fit.
            self._waiting = deque(sorted(self._ranked, key=lambda each: each.bound.is_crowded))
            self._refused_bytes = 0
        self._compiler = Compiler(compiler_digest())
        self._compilers = Pool(problem.machines.compilers(min(places, len(self._ranked))))

    def __exit__(self, *_: object) -> None:
        self._compilers.close()

    def refill(self) -> list[Candidate]:
        """The next candidates, one for each free place. One that fails frees its place.

        Only the compiler can say that a tile does not fit, so one that seems too large for shared
        memory is put to it. After a refusal, those that seem as large wait until the end.
        """
        holding = len(self.standings()) + sum(c in self.built for c in self.excuses)
        taken, room = list[Candidate](), self.problem.machines.target.shared_bytes
        while holding + len(taken) < self.places and (self._waiting or self._postponed):
            is_last_resort = not self._waiting
            candidate = (self._waiting or self._postponed).popleft()
            size = candidate.shared_bytes
            if size > room and size >= self._refused_bytes and not is_last_resort:
                self._postponed.append(candidate)
                self.excuses[candidate] = f"it seems to need {size} bytes of shared memory"
            elif candidate.name not in self._taken:
                self._taken.add(candidate.name)
                self.excuses.pop(candidate, None)
                if size <= room or self.compiled(candidate, self.compile(candidate).result()):
                    taken.append(candidate)
                elif self.trials[candidate.name].status == TOO_LARGE:
                    self._refused_bytes = min(self._refused_bytes, size)
        return taken

    def prefer_lighter(self, spilled: Candidate) -> None:
        """Move up the waiting candidates that need fewer registers than one that spilled."""
        limit = spilled.bound.pressure
        self._waiting = deque(sorted(self._waiting, key=lambda each: each.bound.pressure >= limit))

    def compile(self, candidate: Candidate) -> Future[Any]:
        """Start to compile and estimate a candidate. `compiled` takes the result."""
        if candidate in self.built:
            (done := Future[Any]()).set_result(self.built[candidate])
            return done
        order = candidate.build.pack(), self.problem.question(candidate)
        seconds = max(self.problem.settings.timeout, START_SECONDS)
        return self._compilers.submit(self._compiler, order, seconds)

    def compiled(self, candidate: Candidate, result: Built | Failure | None) -> Kernel | None:
        """The kernel; or None, and the failure is entered."""
        if result is None:
            result = candidate.build.estimated(self.problem.question(candidate))
        if isinstance(result, Built):
            self.built[candidate] = result
            return result.kernel
        lost = result.status not in (NOT_COMPILED, TOO_LARGE)
        reason = f"the compiler {result.status}: {result.reason}"
        self.enter(candidate, Failure(NOT_COMPILED, reason) if lost else result, keep=not lost)
        return None

    def estimate_ms(self, candidate: Candidate) -> float | None:
        return self.built[candidate].estimate_ms if candidate in self.built else None

    def workload(self, candidate: Candidate, kernel: Kernel) -> Workload:
        if candidate.signature not in self._workloads:
            p, blind = self.problem, candidate.parameters.overwritten()
            made = Workload(kernel, p.inputs, p.sizes, blind, p.settings, p.machines.gpu)
            self._workloads[candidate.signature] = made
        return self._workloads[candidate.signature]

    def _trial(self, candidate: Candidate, status: str, reason: str = "") -> Trial:
        trial, estimate = candidate.trial(status, reason), self.estimate_ms(candidate)
        if estimate is not None:
            return replace(trial, estimate_ms=float(f"{estimate:.4g}"))
        if status in (*FAILURES, DUPLICATE):
            return replace(trial, estimate_ms=None)
        if candidate in self.built and not reason:
            reason = "its figure is a lower bound"
            if fault := self.built[candidate].fault:
                reason += f", since the model failed: {fault}"
        return replace(trial, reason=reason)

    def enter(self, candidate: Candidate, result: Outcome | Failure, *, keep: bool = True) -> None:
        if isinstance(result, Failure):
            trial = self._trial(candidate, *result)
        else:
            fresh = replace(
                self._trial(candidate, SIMULATED if result.ms is None else TIMED),
                signature=f"{candidate.signature} {self._workloads[candidate.signature].checksum}",
                holes=result.holes,
                sketches=result.sketches,
            )
            trial = self.trials.get(candidate.name, fresh) if result.ms is not None else fresh
            if result.ms is not None:
                trial = replace(trial, times_ms=(*trial.times_ms, float(f"{result.ms:.6g}")))
        self.candidates[candidate.name], self.trials[candidate.name] = candidate, trial
        # Another day may have more time, or more free memory.
        lasts = trial.status != TIMED_OUT and "OUT_OF_MEMORY" not in trial.reason
        if keep and lasts and self._is_recorded:
            self._records.add(Record(self.problem.key, self._gpu, {candidate.name: trial}))

    def judged(self) -> dict[str, Trial]:
        return vote(self.trials, self.problem.settings.rtol, self.problem.settings.atol)

    def standings(self) -> list[Candidate]:
        """The candidates that work, from the best down."""
        good = {name: trial for name, trial in self.judged().items() if trial.status in GOOD}
        return [self.candidates[name] for name in sorted(good, key=lambda name: good[name].rank)]

    def conclude(
        self, best: Candidate | None, search: str, reference_ms: float | None = None
    ) -> Solution:
        judged, seen = self.judged(), set(self.candidates.values())
        if best is None:
            raise all_failed(self.problem.name, [*judged.values(), *self._untraced])
        winner = judged.pop(best.name)
        if self._is_recorded:
            searches = {search: [best.name, *judged]}
            self._records.add(Record(self.problem.key, self._gpu, {}, searches, reference_ms))
        left = (candidate for candidate in self._ranked if candidate not in seen)
        untried = [self._trial(c, UNTRIED, self.excuses.get(c, "")) for c in left]
        # The untried stay in the first cut's order, with those that seem too large last.
        untried.sort(key=lambda trial: bool(trial.reason))
        rest = sorted([*judged.values(), *self._untraced], key=lambda trial: trial.rank)
        good = [trial for trial in rest if trial.status in GOOD]
        trials = [winner, *good, *untried, *rest[len(good) :]]
        return Solution(best, trials, self._gpu if winner.status == TIMED else None, reference_ms)
