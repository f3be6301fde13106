"""The command line: runs the parts that are named, or all of them."""

from __future__ import annotations

import sys

from benchmarks import movement
from benchmarks.movement import check, shares
from benchmarks.movement.cases import CASES
from benchmarks.schedules.request import Request, parser_for, run_parts

PARTS = {"shares": shares, "check": check}


def main(arguments: list[str] | None = None) -> int:
    options = parser_for(movement, PARTS).parse_args(arguments)
    return run_parts(PARTS, options.parts, Request(options.target, options.only, among=CASES))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
