"""The command line: runs the parts that are named, or all of them."""

from __future__ import annotations

import argparse
import math
import re
import sys

from benchmarks import timing
from benchmarks.timing import cost, fa3, limits, one_block, peers, steps, units
from benchmarks.timing.harness import AbsentError, Selection

PARTS = {
    "one-block": one_block,
    "units": units,
    "fa3": fa3,
    "steps": steps,
    "limits": limits,
    "cost": cost,
    "peers": peers,
}


def main(arguments: list[str] | None = None) -> int:
    """The exit status is 1 if a part misses its target."""
    parser = argparse.ArgumentParser(
        "benchmarks.timing", description=timing.__doc__.splitlines()[0]
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth row")
    parser.add_argument("--only", default="", metavar="PATTERN", help="rows whose names match")
    parser.add_argument("--held-out", action="store_true", help="the rows set aside from fitting")
    parser.add_argument("--peers-python", metavar="PATH", help="has TileLang and Triton")
    parser.add_argument("--clock-mhz", type=float, metavar="MHZ", help="for the steps' ladders")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; use {', '.join(PARTS)}")
    if options.every < 1:
        parser.error("--every takes a count of 1 or more")
    if options.clock_mhz is not None and options.parts != ["steps"]:
        parser.error("--clock-mhz is for the part steps alone")
    if options.clock_mhz is not None and not 0 < options.clock_mhz < math.inf:
        parser.error("--clock-mhz takes a positive number, such as 1580")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only takes a regular expression: {error}")
    selection = Selection(
        options.every, options.only, options.held_out, options.peers_python, options.clock_mhz
    )
    met = True
    for name in options.parts or PARTS:
        print(f"\n== {name}: {PARTS[name].__doc__.splitlines()[0]}")
        try:
            met &= PARTS[name].run(selection)
        except AbsentError as reason:
            print(f"Skipped: {reason}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
