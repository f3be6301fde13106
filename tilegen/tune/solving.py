"""Chooses the winner: from the records if they have it, else on a GPU, else by the model."""

from __future__ import annotations

import contextlib
import logging

from tilegen.runtime import Kernel
from tilegen.tune import model
from tilegen.tune.bench import Job, Outcome
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.records import NO_GPU, Record, Records
from tilegen.tune.search import Ledger, Search, Solution
from tilegen.tune.trials import COMPILED, GOOD, vote
from tilegen.tune.workers import Failure, Pool, Process

#: A candidate that ptxas warns of, or that leaves holes in its results, wins only if this many do.
_PATIENCE = 3


def solve(problem: Problem, *, run: bool) -> Solution:
    """Without `run`, no candidate is timed or simulated."""
    gpu, records = problem.machines.gpu, Records(problem.settings.records)
    # Without a GPU, any card's measurement beats an estimate. With one, only its own counts.
    found = [record for record in records.find(problem.key) if gpu in (None, record.gpu)]
    for record in sorted(found, key=lambda record: record.gpu == NO_GPU):
        if solution := _recall(problem, record, any_search=bool(record.gpu) and not (gpu and run)):
            return solution
    if gpu and run:
        return Search(problem, records, found[0].trials if found else {}).run()
    solution = _estimate(problem, records, check=run)
    if run:
        logging.getLogger("tilegen").warning(
            "tilegen: with no GPU to time it on, %s gets the model's choice, and its latency is an "
            "estimate: %s",
            problem.name,
            solution.trials[0].label,
        )
    return solution


def _recall(problem: Problem, record: Record, *, any_search: bool) -> Solution | None:
    """The recorded winner of this same search; or with `any_search`, the best of any search."""
    tolerances = problem.key["tolerances"]
    searches = [
        list(vote({name: record.trials[name] for name in names}, *tolerances).items())
        for search, names in record.searches.items()
        if (any_search or search == problem.search) and record.trials.keys() >= set(names)
    ]
    for (name, winner), *others in sorted(searches, key=lambda trials: trials[0][1].rank):
        if winner.status in GOOD and (best := problem.recall(name, winner)):
            listed = [winner, *sorted((trial for _, trial in others), key=lambda trial: trial.rank)]
            return Solution(best, listed, record.gpu or None, record.reference_ms)
    return None


def _estimate(problem: Problem, records: Records, *, check: bool) -> Solution:
    """The choice without a GPU: the best-ranked candidate that compiles.

    With `check`, a small one must also be right in the simulator, and the result is recorded.
    """
    ledger, patience = Ledger(problem, records), _PATIENCE
    flaws: dict[Candidate, tuple[int, int]] = {}
    with contextlib.closing(Pool([Process()])) as simulator:
        for candidate in ledger.ranked:
            if candidate.name in ledger.trials:
                continue
            kernel = candidate.build.run()
            verdict: Outcome | Failure = Failure(COMPILED, "")
            if not isinstance(kernel, Kernel):
                verdict = kernel
            elif check and model.is_small(candidate.launches):
                workload, job = ledger.workload(candidate, kernel), Job(kernel, True, None)
                result = simulator.submit(workload.bench, job, problem.settings.timeout).result()
                verdict = workload.judge(result) if isinstance(result, Outcome) else result
            ledger.enter(candidate, verdict, keep=check)
            trial = ledger.trials[candidate.name]
            if isinstance(kernel, Kernel) and trial.status in GOOD:
                flaws[candidate] = kernel.resources.spill_bytes, len(kernel.program.warnings)
                patience -= 1
                if not (any(flaws[candidate]) or trial.holes) or not patience:
                    break
    best = min(ledger.standings(), key=flaws.__getitem__, default=None)
    return ledger.conclude(best, keep=check)
