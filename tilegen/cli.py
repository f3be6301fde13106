"""The `tilegen` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tilegen import __version__
from tilegen.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(options.run(options) or 0)
    except (Error, OSError) as error:
        print(f"tilegen: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilegen", description="A tile language and compiler for NVIDIA tensor cores."
    )
    parser.add_argument("--version", action="version", version=f"tilegen {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser("demo", help="compile a GEMM, run it and check it against NumPy")
    demo.add_argument("--target", help="such as sm_80; by default the GPU's, else sm_90a")
    demo.set_defaults(run=_demo)

    layouts = commands.add_parser("layouts", help="draw the atlas of hardware layouts")
    layouts.add_argument("directory", nargs="?", type=Path, default=Path("layouts"), metavar="DIR")
    layouts.add_argument("--check", action="store_true", help="only check that DIR is up to date")
    layouts.set_defaults(run=_layouts)
    return parser


# Each command imports what it needs, so that `--help` does not wait for TVM.
def _demo(options: argparse.Namespace) -> object:
    from tilegen import demo

    return demo.main(target=options.target)


def _layouts(options: argparse.Namespace) -> object:
    from tilegen import atlas

    return atlas.main(options.directory, options.check)
