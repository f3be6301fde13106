import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, exact, integers, on, run
from tests.passes.harness import around, assert_same_meaning, kernel, outline
from tilegen.ir.effects import reads
from tilegen.ir.nodes import For, Store
from tilegen.ir.printer import show
from tilegen.ir.walk import find
from tilegen.passes.analysis.statements import zeroed_by
from tilegen.passes.normalize.initial_values import defer_initial_values

FAST = {"tl.enable_fast_math": True}


def product(first, each_trip=None, dtypes=("float16", "float32"), M=64, N=64, tile=64, threads=128):
    """C = first + A @ B.T, over the first `trips` steps of K."""
    first, each_trip = T.macro(first), each_trip and T.macro(each_trip)
    narrow, wide = dtypes

    @T.prim_func
    def function(
        A: T.Tensor((M, 96), narrow),
        B: T.Tensor((N, 96), narrow),
        X: T.Tensor((M, N), wide),
        Trips: T.Tensor((1,), "int32"),
        C: T.Tensor((M, N), wide),
    ):
        with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=threads) as (bx, by):
            a, b = T.alloc_shared((tile, 32), narrow), T.alloc_shared((tile, 32), narrow)
            total = T.alloc_fragment((tile, tile), wide)
            first(X, total, by * tile, bx * tile)
            for k in T.Pipelined(Trips[0], num_stages=2):
                T.copy(A[by * tile, k * 32], a)
                T.copy(B[bx * tile, k * 32], b)
                T.gemm(a, b, total, transpose_B=True)
                if each_trip:
                    each_trip(X, total)
            T.copy(total, C[by * tile, bx * tile])

    return function


def residual(X, total, row, column):
    T.copy(X[row, column], total)


def branching(X, total, row, column):
    for i, j in T.Parallel(*total.shape):
        bias = X[0, column + j]
        if i < j:
            total[i, j] = bias
        else:
            total[i, j] = 2


def overwrite(X, total):
    T.fill(X, 1)


def double(X, total):
    for i, j in T.Parallel(*total.shape):
        total[i, j] *= 2


@pytest.mark.parametrize("first", [residual, branching])
@pytest.mark.parametrize("dtypes", [("float16", "float32"), ("int8", "int32")])
def test_defer_initial_values_adds_after_the_loop(first, dtypes):
    function, fast = product(first, dtypes=dtypes), dtypes[1] == "float32"
    _, after = around(defer_initial_values, function, "sm_100a", fast_math=fast)
    assert outline(after.body) == ["Parallel", "For", "Parallel", "Copy"]
    assert zeroed_by(after.body[0]) in reads(after.body[2])
    assert_same_meaning(function, after)


@pytest.mark.parametrize(
    ("each_trip", "target", "fast_math"),
    [
        (None, "sm_100a", False),
        (None, "sm_90a", True),
        (overwrite, "sm_100a", True),
        (double, "sm_100a", True),
    ],
)
def test_a_first_value_stays_where_moving_it_is_wrong_or_useless(each_trip, target, fast_math):
    function = product(residual, each_trip)
    before, after = around(defer_initial_values, function, target, fast_math=fast_math)
    assert after.body == before.body


def test_a_first_value_stays_if_a_trip_may_end_before_its_last_gemm():
    @kernel(dtype="float16")
    def function(X, Y):
        x, s = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.copy(X, x)
        for k in T.serial(4):
            T.fill(s, k)
            if k == 2:
                break
            T.gemm(x, x, s)
        T.copy(s, Y)

    before, after = around(defer_initial_values, function, fast_math=True)
    assert after.body == before.body


def masked(hidden):
    @T.prim_func
    def function(A: T.Tensor((256, 64), "float16"), C: T.Tensor((64, 256), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            s = T.alloc_fragment((64, 64), "float32")
            T.copy(A[0, 0], a)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k * 64, 0], b)
                for i, j in T.Parallel(64, 64):
                    s[i, j] = T.if_then_else(k * 64 + j <= i + 150, 0, hidden)
                T.gemm(a, b, s, transpose_B=True)
                T.copy(s, C[0, k * 64])

    return function


def test_zeros_and_infinities_become_a_mask():
    _, after = around(defer_initial_values, masked(-np.inf), "sm_90a", fast_math=True)
    (loop,) = find(after.body, For)
    mask = find(loop.body, Store)[-1].value
    assert (show(mask.true_value), mask.false_value.value) == ("s[i, j]", -np.inf)


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("hidden", [-np.inf, -65536.0])
def test_a_mask_that_comes_first_hides_the_same_scores(hidden):
    a, c = integers((256, 64)), blank((64, 256))
    run(masked(hidden), a, c, pass_configs=FAST)
    assert_equal(c, exact(a[:64]) @ exact(a).T + np.where(np.tri(64, 256, 150), 0, hidden))


@on("sm_100a")
def test_a_first_value_outlasts_ragged_edges_and_a_loop_of_no_trips():
    a, b, x = integers((150, 96)), integers((200, 96)), integers((150, 200), "float32")
    for trips in (3, 0):
        c = blank(x.shape)
        function = product(residual, M=150, N=200, tile=128, threads=256)
        run(function, a, b, x, np.int32([trips]), c, pass_configs=FAST)
        assert_equal(c, x + exact(a[:, : 32 * trips]) @ exact(b[:, : 32 * trips]).T)
