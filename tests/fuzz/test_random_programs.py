"""Random tile programs give the same results compiled as interpreted.

    TILEGEN_FUZZ_PROGRAMS=2000 TILEGEN_FUZZ_SEED=7 pytest tests/fuzz

A failure prints a program, cut down to the steps that it needs. Save it and run it from the
repository's root with `PYTHONPATH=. python FILE`.
"""

import itertools
import math
import os
import random
import runpy

import hypothesis
import pytest
from hypothesis import strategies

from tests.fuzz.comparison import OPTIONS, compare
from tests.fuzz.extremes import extreme_program
from tests.fuzz.generator import random_program

PROGRAMS = int(os.environ.get("TILEGEN_FUZZ_PROGRAMS", "10"))
SEED = int(os.environ.get("TILEGEN_FUZZ_SEED", "0"))
#: Programs in one test. Tests spread over processes, and each prints its own first failure.
BATCH = 10

# Nothing keeps a random program within its registers.
pytestmark = pytest.mark.filterwarnings("ignore:.*spill:tilegen.PerformanceWarning")


@pytest.fixture
def failure_of(tmp_path, monkeypatch):
    """A function that runs a program, and gives the exception that it raises or None."""
    monkeypatch.setenv("TILEGEN_DISABLE_CACHE", "1")
    paths = (tmp_path / f"program_{number}.py" for number in itertools.count())

    def run(program):
        path = next(paths)
        path.write_text(program.source())
        try:
            module = runpy.run_path(str(path))
            run.fired |= compare(module["program"], module["TENSORS"], **module["SETTINGS"])
        except Exception as error:
            return error
        return None

    #: The options that have changed some program's code.
    run.fired = set()
    return run


def kind_of(error):
    """What two failures of one cause share: the type, and the line that raised it."""
    trace = error and error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return type(error), trace and (trace.tb_frame.f_code, trace.tb_lineno)


def report(failures, failure_of):
    if failures:
        program, error = failures[0]
        program = program.smallest(lambda other: kind_of(failure_of(other)) == kind_of(error))
        error = failure_of(program)
        error.add_note(f"\n{len(failures)} of this batch failed. The first:\n\n{program.source()}")
        raise error


@pytest.mark.parametrize("batch", range(math.ceil(PROGRAMS / BATCH)))
def test_compiled_programs_agree_with_the_interpreter(batch, failure_of):
    failures = []

    # Hypothesis favours small numbers, which would repeat between batches were they not salted.
    # Its shrinker is off: a smaller seed is not a smaller program, so `smallest` does that job.
    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=min(BATCH, PROGRAMS - batch * BATCH),
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.integers(0, 2**32))
    def explore(number):
        program = random_program(random.Random(f"{SEED} {batch} {number}"))
        if error := failure_of(program):
            failures.append((program, error))

    explore()
    report(failures, failure_of)


@pytest.mark.parametrize("option", OPTIONS)
def test_no_option_changes_a_result_at_the_extremes(option, failure_of):
    fewest, failures = math.ceil(PROGRAMS / 20), []
    for number in range(fewest + 8):
        if failures or (number >= fewest and failure_of.fired):
            break
        program = extreme_program(random.Random(f"{SEED} {option} {number}"), (option,))
        if error := failure_of(program):
            failures.append((program, error))
    report(failures, failure_of)
    assert failure_of.fired == {option}
