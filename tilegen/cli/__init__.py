"""The `tilegen` command. Each subcommand imports what it needs, so `--help` never waits for TVM."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import tilegen
from tilegen.compiler import cache_command
from tilegen.errors import Error, Span
from tilegen.tune import command as tune_command

STAGES = ("ir", "tir", "cuda", "ptx", "sass", "kernel")
#: The commands that compile a kernel, each with its module and its summary.
_KERNEL_COMMANDS = (
    ("explain", "kernels", "show a kernel's instructions, layouts, schedule and slow paths"),
    ("check", "kernels", "run a kernel in the simulator, and report races and other faults"),
    ("profile", "profile", "estimate a kernel's time, and show what limits it; needs no GPU"),
    ("compile", "kernels", "compile a kernel, and write one of its stages"),
)
_LIBRARIES = (str(Path(tilegen.__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    # argparse stops gathering positional arguments at the first option.
    if rest and (not hasattr(options, "arguments") or any(word[:1] == "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.arguments = [*getattr(options, "arguments", ()), *rest]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            if getattr(options, "function", None):  # Its file may import tilelang.
                importlib.import_module("tilegen.compat").install()
            return int(options.run(options) or 0)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except Exception as error:
            if options.traceback or (report := _report(error)) is None:
                raise
            print(report, file=sys.stderr)
            return 1


def _report(error: Exception) -> str | None:
    """A few lines with the author's own marked; None for what can only be a fault of ours."""
    if not isinstance(error, Error):
        frames = traceback.extract_tb(error.__traceback__)
        authors = [f for f in frames if not f.filename.startswith((*_LIBRARIES, "<"))]
        text = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        if isinstance(error, SyntaxError) and error.filename:
            error = Error(text, Span(error.filename, error.lineno or 0))
        elif authors:
            error = Error(text, Span(authors[-1].filename, authors[-1].lineno or 0))
        elif isinstance(error, OSError):
            error = Error(str(error))
        else:
            return None
    (headline, *details), span = error.message.split("\n"), error.span
    lines = [f"{span or 'tilegen'}: error: {headline}"]
    if span and span.text:
        lines += [f"    {span.text}", f"    {'^' * len(span.text)}"]
    return "\n".join([*lines, *(f"  {detail}" for detail in details)])


def _lazily(module: str, name: str) -> Callable[[argparse.Namespace], object]:
    return lambda options: getattr(importlib.import_module(f"{__name__}.{module}"), name)(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilegen", description="A tile language and compiler for NVIDIA tensor cores."
    )
    parser.add_argument("--version", action="version", version=f"tilegen {tilegen.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show an error's Python frames")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[..., object], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    explain, check, profile, compile_ = (
        command(name, _lazily(module, f"run_{name}"), summary)
        for name, module, summary in _KERNEL_COMMANDS
    )
    demo = command("demo", _demo, "compile a GEMM, run it and check it against NumPy")
    for each in (explain, check, profile, compile_):
        add = each.add_argument
        add("function", metavar="FILE.py:KERNEL", help="or MODULE:KERNEL")
        add("arguments", nargs="*", metavar="NAME=VALUE", help="the function's arguments")
        add("--dump-ir", metavar="FOLDER", help="write the IR after each pass, TIR, CUDA and PTX")
        add("--time-passes", action="store_true", help="print each pass's CPU time to stderr")
    for each in (explain, check, profile, compile_, demo):
        each.add_argument("--target", help="such as sm_80; by default the GPU's, else sm_90a")
    for each, made_up in ((check, "random data"), (profile, "zeros")):
        add = each.add_argument
        add("--size", action="append", metavar="NAME=VALUE", help="a dynamic size or a scalar")
        add("--input", action="append", metavar="NAME=FILE.npy", help=f"in place of {made_up}")
    _add_check_options(check.add_argument)
    _add_profile_options(profile.add_argument)
    compile_.add_argument("--to", choices=STAGES, help="by default from FILE's suffix, else cuda")
    compile_.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default, stdout")

    summary = "run a Python script, TileLang's too, and profile each kernel that it calls"
    add = command("run", _lazily("script", "run"), summary).add_argument
    add("--target", help="such as sm_80; by default the GPU's, else sm_90a")
    add("-o", "--output", type=Path, default=Path(), metavar="DIR", help="for the timelines")
    add("script", type=Path, metavar="SCRIPT.py")
    add("words", nargs=argparse.REMAINDER, metavar="...", help="the script's own arguments")

    command("doctor", _lazily("doctor", "run"), "report on the installation and the GPUs")
    for name, module, summary in (
        ("tune", tune_command, "search for a kernel's best configuration, and manage the records"),
        ("cache", cache_command, "show, list, trim or clear the cache of compiled kernels"),
    ):
        module.add_arguments(command(name, module.run, summary))
    layouts = command("layouts", _layouts, "draw the atlas of hardware layouts")
    layouts.add_argument("directory", nargs="?", type=Path, default=Path("layouts"), metavar="DIR")
    layouts.add_argument("--check", action="store_true", help="only check that DIR is up to date")
    return parser


def _add_check_options(add: Callable[..., object]) -> None:
    add("--completion", nargs="+", choices=("late", "eager", "shuffled"), default=["late", "eager"])
    add("--seed", type=int, default=0, help="of the shuffled schedule")
    add("--step-limit", type=int, metavar="N", help="instructions after which a loop is endless")
    add("--strict", action="store_true", help="fail on warnings too")


def _add_profile_options(add: Callable[..., object]) -> None:
    add("--gpu", help="A100, H100, H200 or B200; by default the one here, else the target's usual")
    add("--clock-mhz", type=float, metavar="MHZ", help="by default the card's clock under load")
    files = {"action": "append", "type": Path, "default": [], "metavar": "FILE"}
    add("-o", "--output", **files, help="write the timeline to FILE.svg or FILE.json; may repeat")
    add("--svg", **files, help="write the timeline as a picture")
    add("--trace", **files, help="write the timeline as a trace that Perfetto opens")


def _demo(options: argparse.Namespace) -> object:
    from tilegen import demo

    return demo.main(target=options.target)


def _layouts(options: argparse.Namespace) -> object:
    from tilegen import atlas

    return atlas.main(options.directory, options.check)
