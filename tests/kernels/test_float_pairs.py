"""Two-wide float32 arithmetic on Blackwell gives what single operations would."""

import re

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels import harness
from tests.kernels.harness import blank, integers, on

FORMULAS = {
    "product and sum": lambda x, y, r: x * y + r,
    "sum and product": lambda x, y, r: y - r * x,
    "two products": lambda x, y, r: x * r - y * y,
    "differences": lambda x, y, r: (x - y) * (r - x) - (x + y),
    "a product in common": lambda x, y, r: r * r - x,
}


def rows(formula):
    @T.prim_func
    def main(
        X: T.Tensor((6, 1024), "float32"),
        Y: T.Tensor((6, 1024), "float32"),
        Out: T.Tensor((6, 1024), "float32"),
        Sums: T.Tensor((6,), "float32"),
    ):
        with T.Kernel(6, threads=64) as row:
            values, total = T.alloc_fragment((1024,), "float32"), T.alloc_fragment((1,), "float32")
            for j in T.Parallel(1024):
                x, y = X[row, j], Y[row, j]
                values[j] = T.if_then_else(y != 3, formula(x, y, X[row, 0]), x + 0.5)
            T.reduce_sum(values, total, dim=0)
            T.copy(values, Out[row, :])
            T.copy(total, Sums[row : row + 1])

    return main


@on("sm_100a")
@pytest.mark.parametrize("name", FORMULAS)
def test_each_half_has_its_own_value(target, name):
    x, y, formula = integers((6, 1024), "float32"), integers((6, 1024), "float32"), FORMULAS[name]
    x[1, 7], y[2, 10], x[3, 21] = np.nan, np.inf, -np.inf
    kernel = harness.run(rows(formula), x, y, out := blank((6, 1024)), sums := blank((6,)))
    with np.errstate(invalid="ignore"):
        expected = np.where(y != 3, formula(x, y, x[:, :1]), x + np.float32(0.5))
        np.testing.assert_array_equal(out, expected)
        np.testing.assert_array_equal(sums, expected.sum(1))
    assert re.search("F(FMA|ADD|MUL)2", harness.sass(kernel))


@on("sm_100a")
def test_the_authors_flag_against_fusing_is_kept(target):
    x, y = (np.random.default_rng(seed).random((6, 1024), np.float32) for seed in (0, 1))
    formula = FORMULAS["product and sum"]
    kernel = tilegen.compile(rows(formula), compile_flags=["--fmad=false"])
    harness.execute(kernel, x, y, out := blank((6, 1024)), blank((6,)))
    np.testing.assert_array_equal(out, formula(x, y, x[:, :1]))
