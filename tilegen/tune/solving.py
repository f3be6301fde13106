"""Chooses the winner: from the records if they have it, else on a GPU, else by the model."""

from __future__ import annotations

import contextlib
import logging

from tilegen.tune.bench import Job, Outcome
from tilegen.tune.bounds import TIE, is_small
from tilegen.tune.estimating import model_version
from tilegen.tune.ledger import Ledger, Solution
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.records import NO_GPU, Record, Records
from tilegen.tune.report import Progress
from tilegen.tune.search import Search
from tilegen.tune.trials import COMPILED, DUPLICATE, GOOD, digest, vote
from tilegen.tune.workers import Failure, Pool, Process

#: How many candidates the model ranks, if the author does not say. Each costs about two seconds.
SURVIVORS = 8
#: A candidate that ptxas warns of, or that leaves holes in its results, wins only if this many do.
_PATIENCE = 3


def solve(problem: Problem, *, run: bool) -> Solution:
    """Without `run`, no candidate is timed or simulated."""
    gpu, records = problem.machines.gpu, Records(problem.settings.records)
    found = records.find(problem.key)
    # Without a GPU, any card's measurement beats an estimate. With one, only its own counts.
    measured = [record for record in found if record.gpu != NO_GPU and gpu in (None, record.gpu)]
    for record in measured:
        if solution := _recall(problem, record, problem.search if gpu and run else None):
            return solution
    if gpu and run:
        return Search(problem, records, measured[0].trials if measured else {}).run()
    basis = model_version(), repr(problem.machines.machine), problem.inputs is None
    search = digest([problem.search, run, *basis])
    for record in (record for record in found if record.gpu == NO_GPU):
        # Any ranking by the model beats a choice by the bounds alone.
        wanted = search if run or problem.settings.estimate else None
        if solution := _recall(problem, record, wanted):
            return solution
    solution = _Ranking(problem, records, check=run).run(search)
    if run:
        logging.getLogger("tilegen").warning(
            "tilegen: with no GPU to time it on, %s gets the model's choice, and its latency is an "
            "estimate: %s",
            problem.name,
            solution.trials[0].label,
        )
    return solution


def _recall(problem: Problem, record: Record, search: str | None) -> Solution | None:
    """The recorded winner of a search; or with None, the best of any search."""
    tolerances = problem.key["tolerances"]
    searches = [
        list(vote({name: record.trials[name] for name in names}, *tolerances).items())
        for key, names in record.searches.items()
        if search in (None, key) and record.trials.keys() >= set(names)
    ]
    for (name, winner), *others in sorted(searches, key=lambda trials: trials[0][1].rank):
        if winner.status in GOOD and (best := problem.recall(name, winner)):
            listed = [winner, *sorted((trial for _, trial in others), key=lambda trial: trial.rank)]
            return Solution(best, listed, record.gpu or None, record.reference_ms)
    return None


class _Ranking:
    """The choice when nothing is timed. It never reads a clock, so it is the same in every run."""

    def __init__(self, problem: Problem, records: Records, *, check: bool) -> None:
        """With `check`, a winner that is small enough must also be right in the simulator."""
        self._problem, self._check, settings = problem, check, problem.settings
        # If the sizes or the lengths are guesses, the search is repeated at the first call.
        is_provisional = settings.budget and not check and problem.is_guess
        places = settings.trials or SURVIVORS if settings.estimate and not is_provisional else 1
        self._ledger = Ledger(problem, records, NO_GPU, places)
        self._progress = Progress(problem.name, settings.progress if places > 1 else False)
        self._simulator = Pool([Process()])
        self._may_vary = settings.schedule and settings.estimate and not is_provisional

    def run(self, search: str) -> Solution:
        ledger = self._ledger
        with ledger, contextlib.closing(self._simulator), contextlib.closing(self._progress):
            while True:
                self._fill()
                best = self._leader(ledger.standings())
                if best and self._is_unchecked(best):
                    self._simulate(best)
                elif not (best and (self._find_rival(best) or self._vary_schedule(best))):
                    return ledger.conclude(best, search)

    def _fill(self, extra: int = 0) -> bool:
        """Compile and estimate candidates until the places are taken. Whether there were any."""
        ledger, found = self._ledger, False
        ledger.places += extra
        while field := ledger.refill():
            self._progress.begin("estimating", len(field))
            for candidate, future in [(each, ledger.compile(each)) for each in field]:
                if ledger.compiled(candidate, future.result()):
                    ledger.enter(candidate, Failure(COMPILED, ""))
                    found = True
                self._progress.advance(ledger.trials.values())
        return found

    def _vary_schedule(self, best: Candidate) -> bool:
        """Once, compile and estimate the leader's next best schedules. Whether there were any."""
        problem, ledger = self._problem, self._ledger
        is_due = self._may_vary and ledger.estimate_ms(best) is not None
        self._may_vary, seen = False, [ledger.built[best].kernel.schedules]
        field = [problem.rescheduled(best, c) for c in problem.runners_up(best) if is_due]
        field = [candidate for candidate in field if candidate.name not in ledger.trials]
        self._progress.begin("schedules", len(field))
        for candidate, future in [(each, ledger.compile(each)) for each in field]:
            if kernel := ledger.compiled(candidate, future.result()):
                twin = Failure(DUPLICATE, "the search has no further schedule")
                ledger.enter(candidate, twin if kernel.schedules in seen else Failure(COMPILED, ""))
                seen.append(kernel.schedules)
            self._progress.advance(ledger.trials.values())
        return bool(field)

    def _flaws(self, candidate: Candidate) -> tuple[int, int]:
        kernel = self._ledger.built[candidate].kernel
        return kernel.resources.spill_bytes, len(kernel.program.warnings)

    def _leader(self, field: list[Candidate]) -> Candidate | None:
        """Among the estimates that tie with the lowest, the one that ptxas finds least fault with.

        A candidate with no estimate stands on its bound. As a bound is always optimistic, it is
        compared with the others' bounds.
        """
        times = {c: ms for c in field if (ms := self._ledger.estimate_ms(c)) is not None}
        in_order = [c for c in self._ledger.built if c in field]
        tied = [c for c in in_order if c in times and times[c] <= TIE * min(times.values())]
        best = min(tied, key=lambda c: (self._flaws(c), float(f"{times[c]:.3g}")), default=None)
        others = [c for c in in_order if c not in times]
        if best is not None:
            others = [c for c in others if TIE * c.bound.ms < best.bound.ms]
            others = [c for c in others if self._flaws(c) <= self._flaws(best)]
        return min(others, key=self._flaws, default=best)

    def _is_unchecked(self, candidate: Candidate) -> bool:
        is_new = self._ledger.trials[candidate.name].status == COMPILED
        return self._check and is_new and is_small(candidate.launches)

    def _simulate(self, candidate: Candidate) -> None:
        ledger, kernel = self._ledger, self._ledger.built[candidate].kernel
        workload, job = ledger.workload(candidate, kernel), Job(kernel, True, None)
        seconds = self._problem.settings.timeout
        result = self._simulator.submit(workload.bench, job, seconds).result()
        ledger.enter(candidate, workload.judge(result) if isinstance(result, Outcome) else result)

    def _find_rival(self, best: Candidate) -> bool:
        """If the leader has a flaw that its figure does not show, try one more candidate."""
        ledger, field = self._ledger, self._ledger.standings()
        unchecked = list(filter(self._is_unchecked, field))
        has_holes = ledger.trials[best.name].holes and len(field) - len(unchecked) < _PATIENCE
        if has_holes and (rival := self._leader(unchecked)):
            self._simulate(rival)
            return True
        is_unpriced = any(self._flaws(best)) and ledger.estimate_ms(best) is None
        if is_unpriced:
            ledger.prefer_lighter(min(field, key=lambda each: each.bound.pressure))
        return bool(has_holes or is_unpriced) and len(field) < _PATIENCE and self._fill(extra=1)
