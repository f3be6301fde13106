"""Measures the GPU's rates and latencies, and prints each beside the timing model's figure.

    python -m benchmarks.microbenchmarks.calibrate [ROW ...] [--rehearse] [--out FOLDER]

A probe that fails, faults or hangs costs only its own figure. The exit status is 0 if every probe
gave a figure, 1 if not, and 2 if nothing could be run. Nothing changes the table: copy a figure
into tilegen/hardware/machine.py by hand, with the card as its source.
"""

from __future__ import annotations

import argparse
import datetime
import faulthandler
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.bench import modelled_card, supervise
from benchmarks.host import Unfit, describe_gpus, environment_for
from benchmarks.journal import Entry, Journal
from benchmarks.microbenchmarks import (  # noqa: F401  (importing them registers their probes)
    barriers,
    launches,
    memory,
    pipes,
    tensor_cores,
    tma,
)
from benchmarks.microbenchmarks.rig import PROBES, Rig
from tilegen.hardware.machine import CARDS, Machine, guesses
from tilegen.hardware.targets import Target
from tilegen.runtime import default_target

VERSION = 1
#: The longest probe, the clock's, takes about 4 s.
HANG_SECONDS = 15


def rows_for(target: Target) -> list[str]:
    """The rows that can be measured. The clock is last, since it leaves the card hot."""
    rows = [row for row, probe in PROBES.items() if probe.suits(target)]
    return sorted(rows, key=lambda row: row == "clock_mhz")


def serve(journal: Journal, rig: Rig, rows: list[str]) -> None:
    """Run the probes that have not been tried. A fault or a hang ends the process."""
    for row in rows:
        if journal.result(row) or journal.failure(Entry(row)):
            continue
        journal.enter(Entry(row))
        faulthandler.dump_traceback_later(HANG_SECONDS * rig.size(1, 20), exit=True, file=2)
        try:
            journal.finish(row, PROBES[row].measure(rig)._asdict())
        except Exception as error:
            journal.fail(Entry(row), error)
            rig.synchronize()
        finally:
            faulthandler.cancel_dump_traceback_later()
    journal.enter(None)


def collect(journal: Journal, rows: list[str], card: Machine, rehearsed: bool) -> dict[str, Any]:
    figures = {}
    for row in rows:
        guessed = card.name not in CARDS or row in guesses(card.name)
        figure = figures[row] = {"table": getattr(card, row), "guessed": guessed}
        if (found := journal.result(row)) is None:
            figure["failure"] = journal.failure(Entry(row)) or "not reached"
        elif not rehearsed:
            figure.update(measured=found["value"], details=found["details"] or {})
    return figures


def table(figures: dict[str, Any]) -> str:
    lines = [f"{'':24}{'table':>9}{'':8}{'measured':>9}{'ratio':>7}"]
    for row, figure in figures.items():
        line = f"{row:24}{figure['table']:>9g} {'guess' * figure['guessed']:7}"
        if "measured" in figure:
            details = ", ".join(f"{name} {value:.5g}" for name, value in figure["details"].items())
            line += f"{figure['measured']:>9.1f}{figure['measured'] / figure['table']:>7.2f}"
            line += f"  {details}".rstrip()
        else:
            line += f"FAILED: {figure['failure']}" if "failure" in figure else f"{'ran':>9}"
        lines.append(line)
    return "\n".join(lines)


def calibrate(options: argparse.Namespace) -> bool:
    start, target = time.monotonic(), default_target()
    gpu = "none" if options.rehearse else describe_gpus("calibrate")
    known = rows_for(target)
    if unknown := [row for row in options.rows if row not in known]:
        raise Unfit(f"No probe measures {unknown[0]} on {target}. They are:\n" + "\n".join(known))
    rows, card = options.rows or known, modelled_card()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        environment = environment_for("") | {"TILEGEN_TARGET": target.name}
        worker = ["-m", __spec__.name, *rows, f"--worker={folder}"]
        if options.rehearse:
            environment["TILEGEN_BACKEND"] = "sim"
            worker.append("--rehearse")
        supervise(Journal(Path(folder)), worker, environment, start + options.seconds)
        figures = collect(Journal(Path(folder)), rows, card, options.rehearse)
    machine = {"gpu": gpu, "model": card.name, "date": str(datetime.date.today())}
    data = {"version": VERSION, "machine": machine, "figures": figures}
    (file := options.out / "calibration.json").write_text(json.dumps(data, indent=1) + "\n")
    print(table(figures))
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    print(f"Written to {file} after {time.monotonic() - start:.0f} s")
    return not any("failure" in figure for figure in figures.values())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="such as tma_latency; by default, all")
    add("--out", type=Path, default=Path(os.environ.get("OUT") or "bench-results"))
    add("--seconds", type=float, default=55, help="the time limit; what is done by then is kept")
    add("--rehearse", action="store_true", help="with no GPU: simulate each, and measure nothing")
    add("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.worker:
        serve(Journal(options.worker), Rig(default_target(), options.rehearse), options.rows)
        return 0
    try:
        return int(not calibrate(options))
    except Unfit as error:
        print(error)
        return 2


if __name__ == "__main__":
    sys.exit(main())
