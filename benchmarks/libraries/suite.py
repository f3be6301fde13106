"""Collects one library's tests with pytest, and runs a sample of them. It writes nothing there."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest

from benchmarks.libraries import outcomes, sample, worker
from benchmarks.libraries.outcomes import Journal, Result

#: A case that was too slow gets so many times as long, at its smallest sizes.
_LAST_TRY = 3


def _call(item: Any, parameters: dict[str, Any]) -> None:
    """Run a test with these parameters, and raise what it raises."""
    sample.parameters_of(item).update(parameters)
    item.ihook.pytest_runtest_setup(item=item)
    try:
        item.runtest()
    finally:
        # Fixtures such as `tmp_path` look at the report when they are torn down.
        call = pytest.CallInfo.from_call(lambda: None, "call")
        item.ihook.pytest_runtest_makereport(item=item, call=call)
        item.ihook.pytest_runtest_teardown(item=item, nextitem=None)


def _call_smallest(item: Any, parameters: dict[str, Any]) -> None:
    sample.cut_constants(item.function)
    _call(item, parameters)


class Suite:
    """A pytest plug-in that takes over the loop. `done` names the cases not to run again."""

    def __init__(self, options: argparse.Namespace, journal: Journal, done: set[str]) -> None:
        self.options, self.journal, self.done = options, journal, done
        self.output = os.fdopen(os.dup(1), "w", buffering=1)
        self.chosen: list[str] = []
        self.is_finished = True

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        files = [word.partition("::")[0] for word in self.options.only]
        is_test = collection_path.is_file() and collection_path.name.startswith("test")
        return (is_test and not any(file in str(collection_path) for file in files)) or None

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed or report.skipped:
            reason = str(report.longrepr).strip().splitlines()[-1]
            is_missing = report.skipped or "ModuleNotFound" in reason
            outcome = outcomes.NEEDS_MORE if is_missing and "tile" not in reason else None
            self.chosen.append(report.nodeid)
            self._keep(report.nodeid, Result(outcome or outcomes.CRASHED, reason))

    def pytest_runtestloop(self, session: Any) -> bool:
        sampled = dict.fromkeys(
            sample.choose(session.items, self.options.least, self.options.share)
        )
        items = sampled | dict.fromkeys(sample.candidates(session.items, self.options.tries))
        items = [item for item in items if any(word in item.nodeid for word in self.options.only)]
        self.chosen += [item.nodeid for item in items]
        earlier = self.journal.read()
        known = {place for result in earlier.values() for place in result.kernels}
        gc.freeze()
        for item in items:
            if self.options.list and item in sampled:
                print(item.nodeid, sample.shrunk(sample.parameters_of(item)), file=self.output)
            elif not self.options.list and item.nodeid not in self.done:
                is_owed = item in sampled or item.nodeid in earlier
                result = self._run(item, None if is_owed else known)
                known.update(result.kernels)
                self._keep(item.nodeid, result)
                if worker.has_gpu() and result.outcome in outcomes.JUDGED[1:]:
                    self.is_finished = False  # The fault may have spoilt the card's context.
                    break
        return True

    def _run(self, item: Any, known: set[str] | None) -> Result:
        """At the smallest size that the test takes. A fault that only that size shows is noted."""
        # Collecting may start CUDA, which does not survive a fork.
        run = worker.run_here if worker.has_gpu() else worker.run_case
        given, seconds = dict(sample.parameters_of(item)), self.options.seconds
        smaller = [sample.shrunk(given), sample.shrunk(given, keeps_widths=True)]
        sizes = {repr(each): each for each in [*smaller * (not self.options.full_size), given]}
        result = None
        for text, parameters in sizes.items():
            case = functools.partial(_call, item, parameters)
            earlier, result = result, run(case, seconds, None if result else known)
            result.notes = {"parameters": text} if text != repr(given) else {}
            if earlier and earlier.outcome == outcomes.WRONG:
                if result.outcome != outcomes.RIGHT:
                    return earlier
                result.detail = f"but at {earlier.notes['parameters']}: {earlier.detail}"
            is_declined = result.outcome == outcomes.CRASHED and not result.calls
            if not is_declined and result.outcome != outcomes.WRONG:
                break
        assert result is not None
        if result.outcome == outcomes.TOO_SLOW and result.calls and not self.options.full_size:
            parameters = sample.smallest(given)
            case = functools.partial(_call_smallest, item, parameters)
            last = run(case, _LAST_TRY * seconds)
            if last.calls:
                result = last
                result.notes = {"parameters": repr(parameters), "constants": "cut"}
        if result.outcome == outcomes.FINDING:
            result.notes["unchecked"] = run(worker.unchecked(case), seconds).outcome
        return result

    def _keep(self, case: str, result: Result) -> None:
        self.journal.write(case, result)
        self.done.add(case)
        if result.outcome != outcomes.REPEAT:
            print(result.line(case), file=self.output)


def _session(folder: Path, suite: Suite) -> tuple[list[str], set[str], bool]:
    # A library may have packages called `tests` and `benchmarks`, as this repository has.
    for name in [name for name in sys.modules if name.partition(".")[0] in ("benchmarks", "tests")]:
        del sys.modules[name]
    sys.path[:0] = [str(folder), str(folder / "src")]
    sys.pycache_prefix = str(suite.journal.path.parent / "bytecode")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    tests = next((folder / name for name in ("tests", "test") if (folder / name).is_dir()), folder)
    arguments = [str(tests), f"--rootdir={folder}", "-s", "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()) as log:
        os.chdir(scratch)
        status = pytest.main(arguments, plugins=[suite])
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        raise RuntimeError(f"pytest could not collect {tests}\n{log.getvalue()}")
    return suite.chosen, suite.done, suite.is_finished


def run_library(folder: Path, options: argparse.Namespace) -> dict[str, Result]:
    """The result of each chosen case, from the journal or from a new run."""
    journal = Journal(options.journal / f"{folder.name}.jsonl")
    done = {case for case, result in journal.read().items() if result.outcome not in options.again}
    is_finished = False
    while not is_finished:
        chosen, done, is_finished = worker.forked(
            lambda done=done: _session(folder, Suite(options, journal, done))
        )
    results = {c: r for c, r in journal.read().items() if r.outcome != outcomes.REPEAT}
    return {case: results[case] for case in chosen if case in results}
