"""Checks and times a journal's unfinished cases. `benchmarks.bench` starts it, again if it dies."""

from __future__ import annotations

import argparse
import faulthandler
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from benchmarks.cases import Case
from benchmarks.journal import Entry, Journal
from tilegen.profiler import do_bench

#: Longer than any one contender takes to compile, be checked or be timed.
HANG_SECONDS = 45
#: Overwriting this much takes an H100 about 0.35 ms, in which the host queues the next launch. With
#: less, the time of a short kernel would include its library's Python.
FLUSH_MIB = 1024
#: For each contender in each round.
ROUND_MILLISECONDS = 30

Call = Callable[[], Any]
Timer = Callable[[Call], float]


class Workload(Protocol):
    """One case's inputs and expected result."""

    #: By column and variant: what prepares a call, which returns the result without waiting.
    contenders: dict[tuple[str, str], Callable[[], Call]]

    def check(self, column: str, call: Call) -> None:
        """Make the call on a poisoned output, and raise if its result is wrong."""

    def synchronize(self) -> None:
        """Raise if a kernel has left the GPU unusable."""


def gpu_milliseconds(call: Call) -> float:
    return do_bench(call, 0, ROUND_MILLISECONDS, return_mode="median", cache_size=FLUSH_MIB)


@contextmanager
def attempt(journal: Journal, entry: Entry, workload: Workload | None) -> Iterator[None]:
    """Record an exception as the entry's failure. A fault or a hang ends the process."""
    journal.enter(entry)
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
    try:
        yield
    except Exception as error:
        journal.fail(entry, error)
        if workload:
            workload.synchronize()
    finally:
        faulthandler.cancel_dump_traceback_later()


def measure(
    journal: Journal, name: str, workload: Workload, timer: Timer | None, rounds: int
) -> dict[str, Any]:
    """Pick each column's fastest right variant, then time those afresh, in turns."""
    entries = [Entry(name, *key) for key in workload.contenders]
    calls: dict[Entry, Call] = {}
    trials: dict[Entry, float | None] = {}
    for entry in (entry for entry in entries if not journal.failure(entry)):
        with attempt(journal, entry, workload):
            calls[entry] = workload.contenders[entry.column, entry.variant]()
            workload.check(entry.column, calls[entry])
            trials[entry] = timer(calls[entry]) if timer else None
    slowest_first = sorted(trials, key=lambda entry: -(trials[entry] or 0))
    chosen = list({entry.column: entry for entry in slowest_first}.values())

    times: dict[Entry, list[float]] = {entry: [] for entry in chosen}
    for turn in range(rounds if timer and chosen else 0):
        # A card slows as it warms, so each round starts with another contender.
        first = turn % len(chosen)
        for entry in chosen[first:] + chosen[:first]:
            with attempt(journal, entry, workload):
                times[entry].append(timer(calls[entry]))
    for entry in chosen if timer else ():
        # A race may show only on a busy card.
        with attempt(journal, entry, workload):
            workload.check(entry.column, calls[entry])

    columns: dict[str, Any] = {}
    for entry in entries:
        column = columns.setdefault(entry.column, {"trials": {}, "failures": {}})
        if reason := journal.failure(entry):
            column["failures"][entry.variant] = reason
            continue
        column["trials"][entry.variant] = trials[entry]
        if entry in times:
            column.update(variant=entry.variant, milliseconds=times[entry])
    return columns


def serve(
    journal: Journal, prepare: Callable[[Case], Workload], timer: Timer | None, rounds: int
) -> None:
    for name, case in journal.cases().items():
        if journal.result(name) is None and not journal.failure(Entry(name)):
            print(f"  {name}", file=sys.stderr, flush=True)
            workload = None
            with attempt(journal, Entry(name), None):
                workload = prepare(case)
            if workload:
                journal.finish(name, measure(journal, name, workload, timer, rounds))
    journal.enter(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cuda", help="on cpu, nothing is timed")
    parser.add_argument("--once", nargs=3, metavar=("CASE", "COLUMN", "VARIANT"))
    options = parser.parse_args()
    journal = Journal(options.folder)

    from benchmarks.movement import gpu_workloads
    from benchmarks.workloads import PROBLEMS, TorchWorkload, require_device

    require_device(options.device)

    def prepare(case: Case) -> Workload:
        make = (PROBLEMS | gpu_workloads.PROBLEMS)[case.family]
        return TorchWorkload(case, journal, options.device, make)

    if options.once:
        name, column, variant = options.once
        workload = prepare(journal.cases()[name])
        workload.check(column, workload.contenders[column, variant]())
    else:
        timer = gpu_milliseconds if options.device == "cuda" else None
        serve(journal, prepare, timer, options.rounds)


if __name__ == "__main__":
    main()
