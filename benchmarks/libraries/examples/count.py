"""Runs each example by its recipes, and judges the file by the worst of its runs."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import functools
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

import tilegen
from benchmarks.libraries import outcomes, worker
from benchmarks.libraries.examples import recipes, references
from benchmarks.libraries.examples.recipes import Recipe
from benchmarks.libraries.examples.session import Session, fill_empty_tensors
from benchmarks.libraries.outcomes import Journal, Result
from tilegen import sim
from tilegen.compat import profiler
from tilegen.runtime import Kernel, runner
from tilegen.runtime.profiler import as_list
from tilegen.tune.api import TunedFunction

#: How far a tensor of floats may be from TileLang's, by `references.distance`. It is the most that
#: one rounding to bfloat16 can change a number by.
_PEER_LIMIT = 2**-8


def is_examples(folder: Path) -> bool:
    return (folder / "quickstart.py").is_file() and (folder / "flash_attention").is_dir()


def _take_first_configurations() -> None:
    """A search would compile eight kernels, and might not choose the one that TileLang is given."""
    space, decide = TunedFunction._space, TunedFunction._decide

    def decide_at_once(self: TunedFunction, *args: Any) -> Any:
        self.settings = self.settings.updated(
            {"budget": 0, "estimate": False, "schedule": False, "workers": 0}
        )
        choice = decide(self, *args)
        if choice.kernel.tuning:
            references.tuned.append(choice.kernel)
        return choice

    TunedFunction._space = lambda self, call: space(self, call)[:1]
    TunedFunction._decide = decide_at_once


def _distance_from_peer(session: Session, options: argparse.Namespace) -> float:
    if not options.tilelang:
        raise ModuleNotFoundError("it is judged by TileLang's PTX; give --tilelang", name="peer")
    (cache := options.journal / "peer").mkdir(exist_ok=True)
    recipe = json.dumps(dataclasses.asdict(session.recipe))
    command = [sys.executable, "-m", f"{__package__}.peer", session.path, recipe, cache, "peer.pt"]
    paths = [str(options.tilelang), str(Path(tilegen.__path__[0]).parent), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TILELANG_DISABLE_CACHE": "1"}
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # Compiling TileLang anew would take seconds.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"TileLang's side failed\n{done.stderr[-1100:]}")
    worst = 0.0
    for call, sides in enumerate(zip(session.calls.values(), torch.load("peer.pt"), strict=True)):
        listed = ([*args, *as_list(results)] for args, results in sides)
        for place, (ours, theirs) in enumerate(zip(*listed, strict=True)):
            if isinstance(ours, torch.Tensor):
                found = references.distance(ours, theirs)
                limit = _PEER_LIMIT * ours.is_floating_point()
                assert found <= limit, (
                    f"tensor {place} of call {call} is {found:.2g} from TileLang's; "
                    f"ours has {ours.isnan().sum()} NaNs, and theirs {theirs.isnan().sum()}"
                )
                worst = max(worst, found)
    return worst


def _run(path: Path, recipe: Recipe, options: argparse.Namespace) -> dict[str, Any]:
    session, call = Session(path, recipe), Kernel.__call__
    lines: set[int] = set()

    def noted_call(kernel: Kernel, *args: Any) -> Any:
        spans = (launch.span for launch in kernel.prim_func.kernels)
        lines.update(span.line for span in spans if span.file == str(path))
        return session.call(kernel.ptx, lambda: call(kernel, *args), args)

    Kernel.__call__ = noted_call
    profiler.do_bench = session.do_bench
    profiler.Profiler.do_bench = lambda self, *_, **__: (
        1.0 if recipe.peer else session.do_bench(self.run_once)
    )
    _take_first_configurations()
    if recipe.despite == "findings":
        sim.run = functools.partial(sim.run, check=False)
    if recipe.despite == "uninitialised":
        runner.POISON = 0
    try:
        session.run()
    except AssertionError as error:
        # The worker takes an assertion inside tilegen for a crash, but the profiler's is a verdict.
        is_verdict = traceback.extract_tb(error.__traceback__)[-1].name == "_compare"
        raise (AssertionError(error) if is_verdict else error) from None
    notes: dict[str, Any] = {"launched": sorted(lines)}
    if recipe.peer:
        notes["from TileLang"] = _distance_from_peer(session, options)
    return notes


def _run_file(path: Path, runs: list[Recipe], options: argparse.Namespace) -> Result:
    """Its notes name the lines of any kernels that no run launched."""
    total = Result(outcomes.RIGHT)
    unused = recipes.kernel_lines(ast.parse(path.read_text()))
    for recipe in runs:
        result = worker.run_case(functools.partial(_run, path, recipe, options), options.seconds)
        unused -= set(result.notes.pop("launched", ()))
        for name in ("seconds", "compile_seconds", "run_seconds", "calls"):
            setattr(total, name, getattr(total, name) + getattr(result, name))
        total.kernels |= result.kernels
        total.notes |= result.notes
        if recipe.despite:
            total.notes.setdefault(f"despite {recipe.despite}", []).append(result.outcome)
        elif total.outcome == outcomes.RIGHT:
            total.outcome, total.detail = result.outcome, result.detail
    if unused and total.outcome == outcomes.RIGHT:
        total.notes["not launched"] = sorted(unused)
    return total


def run_examples(folder: Path, options: argparse.Namespace) -> dict[str, Result]:
    """The result of each chosen file, from the journal or from a new run."""
    journal = Journal(options.journal / "examples.jsonl")
    results = journal.read()
    chosen = {
        name: runs
        for name, runs in recipes.load().items()
        if any(word in name for word in options.only)
    }

    def run_all() -> None:
        sys.pycache_prefix = str(options.journal / "bytecode")
        fill_empty_tensors()
        for name, runs in chosen.items():
            if options.list:
                print(name, *runs)
            elif name not in results or results[name].outcome in options.again:
                journal.write(name, result := _run_file(folder / name, runs, options))
                print(result.line(name), result.notes or "", flush=True)

    worker.forked(run_all)
    return {name: result for name, result in journal.read().items() if name in chosen}
