"""Each kernel against NumPy in the checking simulator, with its production tiles at small sizes."""

from __future__ import annotations

from benchmarks.movement.goals import Case, Goal
from benchmarks.schedules.request import Request, failure, summary


def _row(case: Case, target: str) -> tuple[str, bool]:
    try:
        worst, reports = case.simulate(case.compile(target, small=True))
    except Exception as error:
        return failure(error), False
    conflicts = sum(report.bank_conflicts for report in reports)
    met = not (conflicts and case.goals.get(target, Goal()).conflict_free)
    return f"{worst:29.0%}{conflicts:16,}{'  MISSED' * (not met)}", met


def run(request: Request) -> bool:
    print(f"{'':44}worst error, of the tolerance  bank conflicts")
    rows = []
    for target in request.targets():
        for case in request.cases(target):
            outcome, met = _row(case, target)
            rows.append(met)
            print(f"{case.name:35}{target:9}{outcome}")
    return summary(rows, "every element is right, and the checker finds nothing")
