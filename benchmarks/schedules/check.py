"""Each loop against NumPy in the checking simulator, with its production tiles at small sizes."""

from __future__ import annotations

from benchmarks.schedules.request import Request, failure, summary


def run(request: Request) -> bool:
    print(f"{'':44}worst error, of the tolerance")
    rows = []
    for target in request.targets():
        for case in request.cases(target):
            try:
                outcome, right = f"{case.check(target):.0%}", True
            except Exception as error:
                outcome, right = failure(error), False
            rows.append(right)
            print(f"{case.name:35}{target:9}{outcome}")
    return summary(rows, "every element is right, and the checker finds nothing")
