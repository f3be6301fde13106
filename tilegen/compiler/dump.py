"""Writes what each pass made of a function into a folder, and tabulates what each one cost."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tilegen.errors import ArgumentError
from tilegen.passes.driver import Log
from tilegen.passes.pipeline import PASSES
from tilegen.passes.printer import ProgramPrinter
from tilegen.passes.program import Pass, name_of

#: What follows the passes: each step's name, and the suffix of its file.
_TEXTS = (("tir", "tir"), ("cuda", "cu"), ("ptx", "ptx"))
#: The files of an earlier dump, which may have had other passes.
_DUMPED = re.compile(r"\d\d-[\w.]+\.(ir|tir|cu|ptx)")


def write_dump(log: Log, folder: Path) -> None:
    """After an error, the last file shows the input of the step that failed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for old in filter(_DUMPED.fullmatch, os.listdir(folder)):
            (folder / old).unlink(missing_ok=True)
        for name, text in _files(log):
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ArgumentError(
            f"cannot write the dump of the IR: {error}\n"
            "Name a folder that can be written in TILEGEN_DUMP_IR or --dump-ir."
        ) from None


def _files(log: Log) -> Iterator[tuple[str, str]]:
    """Each file holds all the function's launches, and every variant of each."""
    printers, before = {key: ProgramPrinter() for key in log.programs}, ""
    steps = [("traced", "# The kernel as it was traced.\n")]
    steps += [(name_of(step), _heading(step)) for step in PASSES]
    for number, (name, heading) in enumerate(steps):
        text = "\n".join(
            "# The general variant\n" * (not is_fast)
            + printers[kernel, is_fast].text(history[number])
            for (kernel, is_fast), history in log.programs.items()
            if number < len(history)
        )
        if text:
            heading += "# It changed nothing.\n" * (text == before)
            yield f"{number:02}-{name}.ir", f"{heading}\n{text}"
        before = text
    for number, (name, suffix) in enumerate(_TEXTS, len(steps)):
        if suffix in log.texts:
            yield f"{number:02}-{name}.{suffix}", log.texts[suffix]


def _heading(step: Pass) -> str:
    file, summary = step.__module__.replace(".", "/"), (step.__doc__ or "").partition("\n")[0]
    return f"# After {step.__name__}, of {file}.py\n# {summary}\n"


def time_table(log: Log) -> str:
    total, width = sum(log.seconds.values()), max(map(len, log.seconds))
    rows = [*log.seconds.items(), ("total", total)]
    lines = (f"{name:{width}}  {1000 * took:8.1f}  {took / total:5.0%}" for name, took in rows)
    return "\n".join([f"{'step':{width}}  {'CPU ms':>8}  share", *lines])
