"""Each loop's estimated time, with its independent statements in random orders.

Order n of a case is `shuffled(case.function(target), seed=n)`.
"""

from __future__ import annotations

from benchmarks.schedules.cases import BLACKWELL, HOPPER, Case, compile_fast
from benchmarks.schedules.request import Request, failure, summary
from benchmarks.schedules.shuffler import shuffled

TARGET = 0.02


def times(case: Case, target: str, orders: int) -> list[float]:
    """The estimated seconds as the loop is written, and then in each order."""
    function = case.function(target)
    versions = [function, *(shuffled(function, seed) for seed in range(orders))]
    return [case.estimate(compile_fast(each, target)).seconds for each in versions]


def run(request: Request) -> bool:
    print(f"{'Estimates':42}microseconds  spread  the change in each order")
    rows = []
    for target in request.targets([HOPPER, BLACKWELL]):
        for case in request.cases(target):
            label = f"{case.name:35}{target:9}"
            try:
                written, *others = found = times(case, target, request.orders)
            except Exception as error:
                rows.append(False)
                print(label + failure(error))
                continue
            spread = max(found) / min(found) - 1
            rows.append(spread <= TARGET)
            changes = " ".join(f"{each / written - 1:+.1%}" for each in others)
            print(
                f"{label}{written * 1e6:10.1f}{spread:8.1%}  {changes}{'  MISSED' * (not rows[-1])}"
            )
    return summary(rows, f"all orders of a loop are within {TARGET:.0%} of each other")
