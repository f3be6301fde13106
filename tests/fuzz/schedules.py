"""Gives random loops random schedules. Each is refused, or has the interpreter's results.

    python -m tests.fuzz.schedules --schedules 2000 --seed 0

A seed makes one program, and the seeds take the targets in turn. A program runs with the compiler's
own schedules, and then with a few that stray ever further from them. Each failure is saved as a
script; run it from the repository's root with `PYTHONPATH=. python FILE`.
"""

import argparse
import itertools
import os
import random
import re
import runpy
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import tilegen
from tests.fuzz.comparison import arguments
from tests.fuzz.loops import random_loops
from tests.fuzz.mutations import mutated, some_changes
from tests.kernels.harness import assert_equal, call
from tests.reference.interpreter import interpret
from tilegen.compiler.backend import compile_program
from tilegen.compiler.configs import options_from
from tilegen.hardware.targets import find_target
from tilegen.ir.nodes import For
from tilegen.ir.walk import find
from tilegen.passes.driver import Log
from tilegen.passes.pipeline import PASSES
from tilegen.passes.schedule.scheduling import schedule_loops

#: Each has another way to learn that a product is complete.
TARGETS = {"sm_80": "mma.sync", "sm_90a": "wgmma.mma_async", "sm_100a": "tcgen05.mma"}
#: For each program, the schedules to run; and how often a change is tried before it is given up.
SCHEDULES, ATTEMPTS = 6, 10
#: How the compiler begins an error that is the schedule's fault, or that of a full memory.
REFUSAL = re.compile(r"this schedule |.*(shared|tensor) memory")
SCRIPT = """

if __name__ == "__main__":
    from tests.fuzz.schedules import Subject
    from tilegen import Schedule

    Subject(build, TENSORS, **SETTINGS).run({schedules})
"""


@contextmanager
def _environment():
    """With one multiprocessor, a persistent block gets several tiles."""
    settings = {"SIM_SMS": "1", "VERIFY_IR": "1", "DISABLE_CACHE": "1", "BACKEND": "sim"}
    with (
        mock.patch.dict(os.environ, {f"TILEGEN_{name}": v for name, v in settings.items()}),
        warnings.catch_warnings(),
    ):
        # Nothing keeps a random schedule within its registers, or its wgmmas asynchronous.
        warnings.simplefilter("ignore", tilegen.PerformanceWarning)
        yield


class Subject:
    """One program, and its right results. `build` takes a schedule for each loop's number."""

    def __init__(self, build, tensors, target, configs, seed, calls):
        self.build, self.names, self.target, self.configs = build, list(tensors), target, configs
        self.inputs, self.calls, self.function = list(arguments(tensors, seed)), [], build({})
        for trips, completion in calls:
            expected = [array.copy() for array in self.inputs]
            interpret(self.function, *expected, trips)
            self.calls.append((trips, completion, expected))

    def compile(self, schedules):
        with _environment():
            return tilegen.compile(self.build(schedules), None, self.target, self.configs)

    def check(self, kernel):
        for trips, completion, expected in self.calls:
            actual = [array.copy() for array in self.inputs]
            with _environment():
                call(kernel, *actual, trips, completion=completion)
            for name, result, reference in zip(self.names, actual, expected, strict=True):
                assert_equal(result, reference, f"{name} is wrong with {trips} trips, {completion}")

    def run(self, schedules):
        self.check(self.compile(schedules))


class Validator:
    """Compiles a program once, and then judges schedules by the scheduling pass alone."""

    def __init__(self, subject, source):
        request = find_target(subject.target), options_from(subject.configs, None), ()
        with _environment():
            log = Log(is_kept=True)
            self.kernel = tilegen.Kernel(compile_program(subject.function, *request, log))
        self._program = next(iter(log.programs.values()))[PASSES.index(schedule_loops)]
        lines = enumerate(source.splitlines(), 1)
        self._numbers = {n: int(m[1]) for n, s in lines if (m := re.search(r"\.get\((\d)\)", s))}

    def schedules_of(self, kernel):
        """By the number of the loop."""
        return {self._numbers[int(s.lines[0].rpartition(":")[2])]: s for s in kernel.schedules}

    def accepts(self, schedules):
        # The plans of the loads know their loops by identity, so the loops are changed in place.
        for loop in (loop for loop in find(self._program.body, For) if loop.stages):
            object.__setattr__(loop, "schedule", schedules.get(self._numbers[loop.span.line]))
        try:
            schedule_loops(self._program)
        except tilegen.CompileError as error:
            _check_refusal(error)
            return False
        return True


def _check_refusal(error):
    if not (REFUSAL.match(error.message) and error.span and "\n" in error.message):
        raise error


def _are_too_many_stages(error):
    """Whether the tiles that the program itself asks for are more than shared memory."""
    room = re.search(r"bytes of shared memory, and \w+ has (\d+)", str(error))
    sizes = re.findall(r"^ *ring\d+ .*\] x \d +(\d+) bytes", str(error), re.M)
    return bool(room) and sum(map(int, sizes)) > int(room[1])


def _features(own, given):
    """In what a schedule differs from the compiler's, and what it has."""
    for number, new in given.items():
        old = own[number]
        for part, field_name in enumerate(("order", "roles", "stages")):
            views = [[(op.name, op[part]) for op in each.operations] for each in (old, new)]
            before, after = views if part == 0 else map(sorted, views)
            yield from [f"other {field_name}"] * (before != after)
        yield from ["other depths"] * (old.depths != new.depths)
        yield from (f"the {operation.role} role" for operation in new.operations)
        yield from (f"stage {operation.stage}" for operation in new.operations if operation.stage)
        yield from ["aliases"] * bool(new.aliases) + ["slices"] * (new.slices > 1)
        yield from ["prefetch"] * new.prefetch


def _assert_obeyed(given, made):
    for number, schedule in given.items():
        first = min(operation.stage for operation in schedule.operations)
        wished = [op._replace(stage=op.stage - first) for op in schedule.operations]
        assert list(made[number].operations) == wished, f"the kernel has {made[number]}"
        assert made[number].slices == schedule.slices, f"the kernel has {made[number]}"


@dataclass
class Campaign:
    """Tries seeds, and keeps the counts and the scripts of the failures."""

    folder: Path
    counts: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    #: The refusals of schedules that the validator had accepted.
    late: list = field(default_factory=list)

    def total(self, what):
        return sum(self.counts[what, target] for target in TARGETS)

    def explore(self, seed, schedules=SCHEDULES):
        target = list(TARGETS)[seed % len(TARGETS)]
        program = random_loops(rng := random.Random(seed), target)
        (path := self.folder / f"loops_{seed}.py").write_text(source := program.source())
        #: The schedules at hand, for the script of a failure.
        self._given = {}
        try:
            module = runpy.run_path(str(path))
            subject = Subject(module["build"], module["TENSORS"], **module["SETTINGS"])
            self._walk(rng, program, subject, Validator(subject, source), schedules)
        except Exception as error:
            if not self._given and _are_too_many_stages(error):
                self.counts["programs that do not fit", target] += 1
                return path.unlink()
            path.write_text(source + SCRIPT.format(schedules=self._given))
            self.failures.append((path, error))
            self.counts["failures", target] += 1
        else:
            path.unlink()

    def _walk(self, rng, program, subject, validator, schedules):
        def count(*names):
            self.counts.update((name, subject.target) for name in names)

        subject.check(validator.kernel)
        count("programs")
        self._given = own = last = validator.schedules_of(validator.kernel)
        assert validator.accepts(own), "the compiler refuses its own schedules"
        seen = [own]
        for _ in range(schedules if own else 0):
            # Now and then it goes back, for a dead end has few valid neighbours.
            given = last if rng.random() < 0.7 else own
            for change in some_changes(rng):
                number = rng.choice(list(given))
                words = set(re.findall(r"\w+", str([op.name for op in own[number].operations])))
                tiles = [tile for tile in program.tiles if tile.name in words] or program.tiles
                for _ in range(ATTEMPTS):
                    self._given = given | {number: mutated(rng, change, given[number], tiles)}
                    if self._given == given:
                        continue
                    if validator.accepts(self._given):
                        given = self._given
                        break
                    count("refused by the validator")
            if given in seen:
                continue
            seen.append(given)
            self._given = given
            try:
                kernel = subject.compile(given)
            except tilegen.CompileError as error:
                _check_refusal(error)
                count("refused by a later pass")
                self.late.append(error)
                continue
            _assert_obeyed(given, validator.schedules_of(kernel))
            subject.check(kernel)
            last, instruction = given, TARGETS[subject.target]
            count("valid schedules", *(f"  with {each}" for each in set(_features(own, given))))
            count(*["  with the target's own MMA"] * (instruction in kernel.ptx))

    def table(self):
        first = ["programs", "valid schedules"]
        names = [*first, *sorted({name for name, _ in self.counts} - {*first})]
        rows = [["", *TARGETS, "all"]]
        rows += [[n, *(self.counts[n, t] for t in TARGETS), self.total(n)] for n in names]
        return "\n".join(f"{n:<28}" + "".join(f"{c:>9}" for c in cells) for n, *cells in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--schedules", type=int, default=100, help="valid ones to run")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--folder", type=Path, help="for the scripts of failures")
    options = parser.parse_args()
    campaign = Campaign(options.folder or Path(tempfile.mkdtemp(prefix="tilegen-fuzz-")))
    campaign.folder.mkdir(parents=True, exist_ok=True)
    for seed in itertools.islice(itertools.count(options.seed), options.programs):
        if campaign.total("valid schedules") >= options.schedules:
            break
        known = len(campaign.failures)
        campaign.explore(seed)
        for path, error in campaign.failures[known:]:
            where = traceback.extract_tb(error.__traceback__)[-1]
            text = " ".join(str(error).split())[:300]
            print(f"{path}: {type(error).__name__} in {where.name}: {text}", flush=True)
        if seed % 30 == 29:
            print(f"seed {seed}: {campaign.total('valid schedules')} valid schedules", flush=True)
    for error in campaign.late:
        print("refused by a later pass:", str(error).partition("\n")[0])
    print(campaign.table())
    return bool(campaign.failures)


if __name__ == "__main__":
    sys.exit(main())
