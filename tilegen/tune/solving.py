"""Settles a problem: from the records if they hold it, else on a GPU, else by the model."""

from __future__ import annotations

import logging

from tilegen.tune.estimate import estimate
from tilegen.tune.problem import Problem
from tilegen.tune.records import NO_GPU, Record, Records
from tilegen.tune.search import Search, Solution
from tilegen.tune.trials import GOOD, vote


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
    solution = estimate(problem, records, check=run)
    if run:
        logging.getLogger("tilegen").warning(
            "tilegen: with no GPU to time it on, %s gets the model's choice, and its latency is an "
            "estimate: %s",
            problem.name,
            solution.trials[0].label,
        )
    return solution


def _recall(problem: Problem, record: Record, *, any_search: bool) -> Solution | None:
    """The winner of this very search; or of any, where it cannot be run."""
    searches = [
        list(
            vote({name: record.trials[name] for name in names}, *problem.key["tolerances"]).items()
        )
        for search, names in record.searches.items()
        if (any_search or search == problem.search) and record.trials.keys() >= set(names)
    ]
    for (name, winner), *others in sorted(searches, key=lambda trials: trials[0][1].rank):
        if winner.status in GOOD and (best := problem.recall(name, winner)):
            listed = [winner, *sorted((trial for _, trial in others), key=lambda trial: trial.rank)]
            return Solution(best, listed, record.gpu or None, record.reference_ms)
    return None
