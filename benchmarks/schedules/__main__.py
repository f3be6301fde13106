"""The command line: runs the parts that are named, or all of them."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks import schedules
from benchmarks.schedules import check, examples, shares, shuffle
from benchmarks.schedules.request import Request, parser_for, run_parts

PARTS = {"shares": shares, "check": check, "shuffle": shuffle, "examples": examples}


def main(arguments: list[str] | None = None) -> int:
    parser = parser_for(schedules, PARTS)
    add = parser.add_argument
    add("--orders", type=int, default=3, metavar="N", help="shuffle: the orders for each loop")
    add("--save", type=Path, metavar="FILE", help="examples: write the estimates as JSON")
    add("--compare", type=Path, metavar="FILE", help="examples: what an earlier run saved")
    options = parser.parse_args(arguments)
    if options.orders < 1:
        parser.error("--orders takes a count of 1 or more")
    if options.save and not options.save.parent.is_dir():
        parser.error(f"--save: there is no folder {options.save.parent}")
    try:
        earlier = options.compare and examples.load(options.compare)
    except (OSError, ValueError) as error:
        parser.error(f"--compare takes a file that --save wrote: {error}")
    request = Request(options.target, options.only, options.orders, options.save, earlier)
    return run_parts(PARTS, options.parts, request)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
