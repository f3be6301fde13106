"""The choice without a GPU: the model's favourite that compiles, and is right if it is small."""

from __future__ import annotations

import contextlib

from tilegen.runtime import Kernel
from tilegen.tune import model
from tilegen.tune.bench import Job, Outcome
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.records import Records
from tilegen.tune.search import Ledger
from tilegen.tune.trials import COMPILED, GOOD, Trial
from tilegen.tune.workers import Failure, Process

#: A candidate that spills, or leaves holes in its results, wins only if this many do.
_PATIENCE = 3


def estimate(
    problem: Problem, records: Records, *, check: bool
) -> tuple[Candidate, list[Trial], float | None]:
    """Without `check`, nothing is run and nothing is recorded."""
    ledger = Ledger(problem, records)
    spills: dict[Candidate, int] = {}
    with contextlib.closing(Process()) as worker:
        for candidate in ledger.ranked:
            if candidate.name in ledger.trials:
                continue
            kernel, result = candidate.build.run(), Failure(COMPILED, "")
            if isinstance(kernel, Kernel) and check and model.is_small(candidate.launches):
                workload = ledger.workload(candidate, kernel)
                result = worker.call(
                    workload.bench, Job(kernel, True, None), problem.settings.timeout
                )
                verdict = workload.judge(result) if isinstance(result, Outcome) else result
            else:
                verdict = kernel if isinstance(kernel, Failure) else result
            ledger.enter(candidate, verdict, keep=check)
            trial = ledger.trials[candidate.name]
            if isinstance(kernel, Kernel) and trial.status in GOOD:
                spills[candidate] = kernel.resources.spill_bytes
                if not (spills[candidate] or trial.holes) or len(spills) >= _PATIENCE:
                    break
    best = min(ledger.standings(), key=spills.__getitem__, default=None)
    return ledger.conclude(best, keep=check)
