import numpy as np
import pytest

from tests.runtime import programs
from tilegen import ArgumentError, Error
from tilegen.profiler import TensorSupplyType, do_bench

X = np.arange(1, 201, dtype=np.float32)


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")


def test_a_right_reference_passes_and_a_wrong_one_fails():
    profiler = programs.reverse(128).get_profiler()
    profiler.assert_allclose(lambda x: x[list(range(31, -1, -1))])
    with pytest.raises(AssertionError, match=r"elements of y differ.*y\[0\] is"):
        profiler.assert_allclose(lambda x: x)
    with pytest.raises(AssertionError, match="has shape"):
        profiler.assert_allclose(lambda x: x[:1])
    with pytest.raises(AssertionError, match="1 results, but the reference has 0"):
        profiler.assert_allclose(lambda x: None)


def test_a_few_elements_may_differ_but_none_may_be_nan():
    profiler = programs.sixfold().get_profiler()
    profiler.assert_allclose(lambda x: 6 * x * (x > 2), [X])
    with pytest.raises(AssertionError, match="3 of the 200"):
        profiler.assert_allclose(lambda x: 6 * x * (x > 3), [X])
    with pytest.raises(AssertionError, match="1 of them NaN"):
        profiler.assert_allclose(lambda x: 6 * X, [np.where(X > 1, X, np.nan)])


def test_a_kernel_without_outputs_is_judged_by_what_it_writes():
    profiler = programs.axpy().get_profiler()
    profiler.assert_allclose(lambda x, y, a: y + a * x, [X, X.copy(), 2])
    with pytest.raises(AssertionError, match="of y differ"):
        profiler.assert_allclose(lambda x, y, a: None, [X, X.copy(), 2])


@pytest.mark.parametrize(
    ("supply", "low", "high", "deviation"),
    [
        ("Auto", -1, 1, 3**-0.5),
        ("Integer", -2, 2, 2**0.5),
        ("Randn", -6, 6, 1),
        ("Zero", 0, 0, 0),
        ("One", 1, 1, 0),
    ],
)
def test_supplies(supply, low, high, deviation):
    profiler = programs.axpy().get_profiler(TensorSupplyType[supply])
    x, _, a = map(np.asarray, profiler.make_inputs({"n": 4000, "a": 0.5}))
    assert (x.shape, x.dtype, a) == ((4000,), np.float32, 0.5)
    assert low <= x.min() <= x.max() <= high
    assert x.std() == pytest.approx(deviation, rel=0.05)


def test_dynamic_sizes_and_scalars_are_not_made_up():
    for sizes, name in [({}, "x"), ({"n": 4}, "a")]:
        with pytest.raises(ArgumentError, match=f"cannot make up argument {name}"):
            programs.axpy().get_profiler().make_inputs(sizes)


def test_the_simulator_is_never_timed():
    with pytest.raises(Error, match="timing needs a GPU"):
        programs.reverse(128).get_profiler().do_bench()
    with pytest.raises(Error, match="timing needs a GPU"):
        do_bench(lambda: None)
