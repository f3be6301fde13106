import pytest

import tilegen.language as T
from tests.kernels.harness import refused
from tests.passes.harness import input_of, kernel
from tilegen.passes.check.accumulators import check_accumulators
from tilegen.passes.check.bounds import check_bounds
from tilegen.passes.check.convergence import check_convergence
from tilegen.passes.check.limits import check_limits
from tilegen.passes.check.races import check_races
from tilegen.passes.check.target import check_target


def unrolled(faulty):
    @kernel()
    def function(X, Y):
        for i in T.unroll(1_000_000 if faulty else 64):  # refused
            Y[0, 0] = X[0, i % 64]

    return function


def cluster_sync(faulty):
    @kernel()
    def function(X, Y):
        if T.get_thread_binding() < (128 if faulty else 0):
            T.cluster_sync()  # refused

    return function


def copy_by_some(faulty):
    @kernel()
    def function(X, Y):
        if T.get_thread_binding() < (48 if faulty else 64):
            T.copy(X, Y)  # refused

    return function


def row_sums(faulty):
    @kernel()
    def function(X, Y):
        for i, j in T.Parallel(64, 64):
            Y[i, 0 if faulty else j] += X[i, j]  # refused

    return function


def shifted(faulty):
    @kernel()
    def function(X, Y):
        tile = T.alloc_shared((64,), "float32")
        for i in T.Parallel(64 if faulty else 63):
            tile[i + 1] = X[0, i]  # refused

    return function


def product(faulty):
    @kernel(dtype="float16")
    def function(X, Y):
        tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.copy(X, tile)
        T.gemm(tile, tile, total, clear_accum=not faulty)  # refused
        T.copy(total, Y)

    return function


@pytest.mark.parametrize(
    ("step", "function", "words"),
    [
        (check_limits, unrolled, "1000000 statements"),
        (check_target, cluster_sync, "needs sm_90a"),
        (check_convergence, copy_by_some, "differs between threads"),
        (check_races, row_sums, "the same element of Y"),
        (check_bounds, shifted, "index 64"),
        (check_accumulators, product, "no value yet"),
    ],
)
def test_a_check_refuses_its_fault_and_passes_the_nearest_right_program(step, function, words):
    right, wrong = (input_of(step, function(faulty), "sm_80") for faulty in (False, True))
    assert step(right) is right
    with refused(words):
        step(wrong)
