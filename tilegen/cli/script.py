"""`tilegen run`: runs a Python script, TileLang's too, and profiles each kernel that it calls."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import runpy
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilegen import compat
from tilegen.cli.profile import say, show
from tilegen.errors import ArgumentError, Error
from tilegen.hardware.targets import find_target
from tilegen.runtime import Kernel, default_target, timing
from tilegen.runtime.backend import gpu_for
from tilegen.sim import Estimate


def run(options: argparse.Namespace) -> None:
    script = options.script
    if not script.is_file():
        raise ArgumentError(f"cannot find {script}\nName a Python file.")
    if options.target:
        os.environ["TILEGEN_TARGET"] = find_target(options.target).name
    options.output.mkdir(parents=True, exist_ok=True)
    compat.install(cuda_on_cpu=importlib.util.find_spec("torch") is not None)
    calls = _Calls()
    if gpu_for(default_target()) is None:
        timing.substitute.set(calls.milliseconds_of)
    sys.argv = [str(script), *options.words]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        calls.report(options.output.absolute())


class _Calls:
    """Watches every call of a kernel in this process, and estimates the first at each size."""

    def __init__(self) -> None:
        self._estimates: dict[tuple[Kernel, tuple[Any, ...]], Estimate | Error] = {}
        self._seconds: list[float] = []
        self._has_said = False
        call = Kernel.__call__

        def watched(kernel: Kernel, *args: Any) -> Any:
            self._seconds.append(self._estimate(kernel, args))
            return call(kernel, *args)

        Kernel.__call__ = watched  # type: ignore[method-assign,assignment]

    def _estimate(self, kernel: Kernel, args: tuple[Any, ...]) -> float:
        key = kernel, tuple(tuple(getattr(each, "shape", ())) for each in args)
        if key not in self._estimates:
            try:
                self._estimates[key] = kernel.estimate(*args)
            except Error as error:  # The script goes on, and the call itself may say more.
                self._estimates[key] = error
        found = self._estimates[key]
        return math.nan if isinstance(found, Error) else found.seconds

    def milliseconds_of(self, function: Callable[[], object]) -> float:
        if not self._has_said:
            note = "do_bench gives the kernels' estimated time, and NaN for any other work"
            print(f"tilegen: with no GPU, {note}", file=sys.stderr)
        self._has_said, first = True, len(self._seconds)
        function()
        return 1e3 * sum(self._seconds[first:] or [math.nan])

    def report(self, folder: Path) -> None:
        seen = Counter[str]()
        for (kernel, _), found in self._estimates.items():
            seen[name := kernel.program.name] += 1
            if isinstance(found, Error):
                print(f"\n{name} has no estimate: {found}")
                continue
            file = folder / f"{name}{f'-{seen[name]}' * (seen[name] > 1)}.svg"
            found.save(file)
            print()
            show(kernel, found)
            say("wrote", str(file))
