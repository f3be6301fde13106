"""Inputs, runs and checks for the tests of whole kernels.

Most inputs are small integers, which every dtype holds and sums exactly, so that most results are
compared for equality. Kernels compile for the default target, which `on` sets.
"""

import contextlib
import copy
import os
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tilegen
from tests.reference.interpreter import interpret
from tests.reference.scalars import is_float, numpy_dtype, widen

EVERY_SCHEDULE = ("late", "eager", "shuffled")


def on(*targets):
    """Runs a test once for each target."""
    each = pytest.mark.parametrize("target", targets, indirect=True)
    return lambda test: each(pytest.mark.usefixtures("target")(test))


on_both = on("sm_80", "sm_90a")


def on_gpu():
    return os.environ.get("TILEGEN_BACKEND") == "cuda"


def integers(shape, dtype="float16", low=-3, high=3):
    """Random whole numbers from `low` to `high` inclusive."""
    low = max(low, 0) if dtype.startswith("uint") else low
    return np.random.randint(low, high + 1, shape).astype(numpy_dtype(dtype))


def normal(shape, dtype="float16", deviation=1.0):
    return np.random.normal(0, deviation, shape).astype(numpy_dtype(dtype))


def uniform(shape, dtype="float16"):
    return np.random.uniform(-1, 1, shape).astype(numpy_dtype(dtype))


def blank(shape, dtype="float32"):
    """An output in which an element that was never written stands out."""
    return np.full(shape, np.nan if is_float(numpy_dtype(dtype)) else 111, numpy_dtype(dtype))


def exact(array):
    return np.asarray(array).astype(np.float64)


def call(kernel, *arguments, completion="late"):
    """`kernel(*arguments)`. If that is simulated, the simulator must find nothing to warn about."""
    simulate = tilegen.sim.run

    def strictly(launch, **options):
        report = simulate(launch, **options | {"completion": completion})
        assert not report.warnings, "\n".join(map(str, report.warnings))
        return report

    with mock.patch.object(tilegen.sim, "run", strictly):
        return kernel(*arguments)


def execute(kernel, *arguments, schedules=("late",)):
    """Runs a kernel on all its parameters. Each further schedule must give the same results."""
    schedules = schedules[:1] if on_gpu() else schedules
    arrays = [each for each in arguments if isinstance(each, np.ndarray) and len(schedules) > 1]
    before = [array.copy() for array in arrays]
    call(kernel, *arguments, completion=schedules[0])
    after = [array.copy() for array in arrays]
    for completion in schedules[1:]:
        for array, start in zip(arrays, before, strict=True):
            array[...] = start
        call(kernel, *arguments, completion=completion)
        for array, first in zip(arrays, after, strict=True):
            assert_equal(array, first, f"{completion} and {schedules[0]} completion disagree")


def run(function, *arguments, schedules=("late",), pass_configs=None):
    """Compiles and executes a function, and returns its kernel."""
    kernel = tilegen.compile(function, pass_configs=pass_configs)
    execute(kernel, *arguments, schedules=schedules)
    return kernel


def agrees(function, *arguments):
    """A function writes what the interpreter does. Tensors left out hold small integers."""
    rest = function.params[len(arguments) :]
    actual = [*arguments, *(integers(tensor.whole().extents, tensor.dtype) for tensor in rest)]
    expected = [copy.copy(argument) for argument in actual]
    interpret(function, *expected)
    kernel = run(function, *actual)
    for parameter, result, reference in zip(function.params, actual, expected, strict=True):
        assert_equal(np.asarray(result), reference, f"in {parameter.name}")
    return kernel


def assert_equal(actual, expected, message=""):
    np.testing.assert_array_equal(widen(actual), widen(np.asarray(expected)), message)


def unit_roundoff(dtype):
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) / 2


def assert_rounded(actual, expected, slack=0.0):
    """`actual` is `expected`, moved by at most `slack` and then rounded once to its dtype."""
    expected = exact(expected)
    spacing = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
    bound = slack + unit_roundoff(actual.dtype) * (np.abs(expected) + slack) + spacing / 2
    assert actual.shape == expected.shape
    with np.errstate(invalid="ignore"):
        error = np.abs(exact(actual) - expected)
    wrong = ~np.where(np.isfinite(expected), error <= bound, exact(actual) == expected)
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        pytest.fail(
            f"{wrong.sum()} of {wrong.size} elements are wrong; {first} is {actual[first]}, "
            f"not {expected[first]} within {bound[first]:.3g}"
        )


def summation_slack(a, b):
    """How far a float32 `a @ b` may stray, in any order and even if additions truncate."""
    return a.shape[-1] * 2.0**-23 * (np.abs(exact(a)) @ np.abs(exact(b)))


def slow_paths(kernel):
    lines = (line.strip() for line in kernel.explain().splitlines())
    return "\n".join(line for line in lines if line.startswith("slow path:"))


def sass(kernel):
    from tilegen.toolkit.nvrtc import disassemble

    return disassemble(kernel.cubin)


def assert_actionable(error, *words):
    """The error blames the line marked `# refused`, says each of `words`, and goes on to advise."""
    assert error.span is not None and "# refused" in error.span.text, str(error)
    assert "\n" in error.message, f"no remedy in: {error}"
    for word in words:
        assert word in error.message, f"{word!r} is missing from: {error}"


@contextlib.contextmanager
def refused(*words):
    with pytest.raises(tilegen.CompileError) as caught:
        yield
    assert_actionable(caught.value, *words)


@contextlib.contextmanager
def right_or_refused():
    """For programs that a compiler may turn down, but must never get wrong."""
    try:
        yield
    except tilegen.CompileError as error:
        assert_actionable(error)
