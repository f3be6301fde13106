"""The choice without a GPU: the model's favourite that compiles, and is right if it is small."""

from __future__ import annotations

import contextlib

from tilegen.runtime import Kernel
from tilegen.tune import model
from tilegen.tune.bench import Job, Outcome
from tilegen.tune.problem import Candidate, Problem
from tilegen.tune.records import Records
from tilegen.tune.search import Ledger, Solution
from tilegen.tune.trials import COMPILED, GOOD
from tilegen.tune.workers import Failure, Pool, Process

#: A candidate that ptxas warns of, or that leaves holes in its results, wins only if this many do.
_PATIENCE = 3


def estimate(problem: Problem, records: Records, *, check: bool) -> Solution:
    """Without `check`, nothing is run and nothing is recorded."""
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
