"""Exponentials that a polynomial works out are as good as the MUFU's."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.blackwell.checks import numeric
from tests.kernels.harness import assert_equal, blank, execute, on, sass

pytestmark = numeric
FAST = {"tl.enable_fast_math": True}
ROWS, COLUMNS = 128, 64
EDGES = [-np.inf, -3e38, -1e9, -150, -127, -126, -1e-40, -0.0, 0, 1, 127, 128, 129, 3e38, np.inf]


def powers(function, **options):
    @T.prim_func
    def main(X: T.Tensor((ROWS, COLUMNS), "float32"), Y: T.Tensor((ROWS, COLUMNS), "float32")):
        with T.Kernel(1, threads=ROWS):
            x = T.alloc_fragment(X.shape, "float32")
            T.annotate_layout({x: T.Fragment(X.shape, forward_fn=lambda i, j: (i, j))})
            T.copy(X, x)
            for i, j in T.Parallel(ROWS, COLUMNS):
                x[i, j] = function(x[i, j])
            T.copy(x, Y)

    return tilegen.compile(main, pass_configs=FAST | options)


def results(kernel, x):
    execute(kernel, x.astype("float32"), y := blank(x.shape))
    return y


@on("sm_100a")
def test_a_quarter_leave_the_mufu_and_stay_within_three_ulp():
    kernel = powers(T.exp2)
    x = np.random.default_rng(0).uniform(-1, 1, (ROWS, COLUMNS)).astype("float32")
    x *= np.geomspace(1e-3, 126, ROWS, dtype="float32")[:, None]
    expected = np.exp2(x.astype(float))
    assert (abs(results(kernel, x) - expected) <= 3 * np.spacing(expected.astype("float32"))).all()
    assert sass(kernel).count("MUFU.EX2") == COLUMNS * 3 // 4


@on("sm_100a")
@pytest.mark.parametrize("factor", [1, 0.25, -2])
def test_zeros_infinities_and_nans_are_those_of_the_mufu(factor):
    x = np.resize([*EDGES, np.nan], ROWS)[:, None].repeat(COLUMNS, 1)
    with np.errstate(over="ignore"):
        expected = np.exp2(x).astype("float32")
        x = (x / factor).astype("float32")
    expected[expected < np.finfo("float32").tiny] = 0
    assert_equal(results(powers(lambda value: T.exp2(value * factor)), x), expected)


@on("sm_100a")
def test_a_polynomial_may_be_forbidden():
    assert sass(powers(T.exp, **{"tilegen.polynomials": False})).count("MUFU.EX2") == COLUMNS
