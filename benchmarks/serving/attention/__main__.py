"""The command line: runs the parts that are named, or all of them."""

from __future__ import annotations

import sys

from benchmarks.schedules.request import Request, parser_for, run_parts
from benchmarks.serving import attention
from benchmarks.serving.attention import check, speed

PARTS = {"speed": speed, "check": check}


def main(arguments: list[str] | None = None) -> int:
    options = parser_for(attention, PARTS).parse_args(arguments)
    return run_parts(PARTS, options.parts, Request(options.target, options.only))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
