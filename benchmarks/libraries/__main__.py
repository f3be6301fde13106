"""Runs the pytest tests of libraries that were written for TileLang, with tilegen in its place."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from benchmarks.libraries import outcomes, suite, worker

_FAULTS = (outcomes.WRONG, outcomes.REFUSED, outcomes.FINDING, outcomes.CRASHED)


def _run(folder: Path, options: argparse.Namespace) -> dict[str, outcomes.Result]:
    from benchmarks.libraries.examples import count  # It needs tilegen in TileLang's place.

    run = count.run_examples if count.is_examples(folder) else suite.run_library
    return run(folder, options)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.libraries", description=__doc__)
    add = parser.add_argument
    what = "a library's checkout, or the folder of TileLang's examples"
    add("folders", nargs="+", type=Path, metavar="FOLDER", help=what)
    add("--tilelang", type=Path, help="where TileLang is installed, to judge examples by its PTX")
    add("--least", type=int, default=2, help="cases from each test file (default 2)")
    add("--share", type=float, default=0.2, help="or this share of its functions, if that is more")
    add("--tries", type=int, default=4, help="cases of each function to search for other kernels")
    add("--only", nargs="+", default=[""], metavar="FILE[::TEST]", help="parts of cases' names")
    add("--seconds", type=float, default=30, help="the CPU time for each case (default 30)")
    add("--full-size", action="store_true", help="do not shrink sizes; for a card")
    add("--journal", type=Path, default=Path("build/libraries"), help="where results are kept")
    add(
        "--again",
        nargs="*",
        choices=outcomes.OUTCOMES,
        default=_FAULTS,
        help="the outcomes in the journal to run again (default: the faults)",
    )
    add("--list", action="store_true", help="show the cases and their sizes, and run none")
    options = parser.parse_args(arguments)
    options.journal = options.journal.resolve()
    options.tilelang = options.tilelang and options.tilelang.resolve()
    for folder in options.folders:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder; docs/libraries.md says what to fetch")

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # A pool of threads does not survive a fork.
    # Each block of a persistent grid costs the simulator time, even one that finds no work.
    os.environ.setdefault("TILEGEN_SIM_SMS", "24")
    worker.warm_up()
    groups = {each.name: _run(each, options) for each in map(Path.resolve, options.folders)}
    print(f"\n{outcomes.table(groups)}")
    for name, results in groups.items():
        kernels = {place for result in results.values() for place in result.kernels}
        print(f"\n{name}: {len(kernels)} kernel functions were reached")
        for case, result in results.items():
            if result.detail or result.outcome == outcomes.TOO_SLOW:
                print(result.line(case))
    return any(r.outcome in _FAULTS for results in groups.values() for r in results.values())


if __name__ == "__main__":
    sys.exit(int(main()))
