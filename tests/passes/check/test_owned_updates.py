"""Parallel iterations that update one element are kept if a layout gives them to one thread."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, integers, run
from tests.passes.harness import around
from tilegen.ir.nodes import Parallel
from tilegen.ir.walk import find
from tilegen.passes.check.owned_updates import serialise_owned_updates


def partial_sums(place, given):
    """Thread t holds the runs of four at t and at t + 64 and so on, of a 12 x 64 tile."""
    by_runs = T.Fragment((12, 64), lambda i, j: (i % 4 * 16 + j // 4, i // 4 * 4 + j % 4))

    @T.prim_func
    def kernel(X: T.Tensor((12, 64), "float32"), Y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            x, part = T.alloc_fragment((12, 64), "float32"), T.alloc_fragment(64, "float32")
            layouts = {"x": {x: by_runs}, "part": {part: T.Fragment((64,), lambda t: (t, 0))}}
            T.annotate_layout(layouts.get(given, {}))
            T.copy(X, x)
            T.clear(part)
            for i, j in T.Parallel(12, 64, loop_layout=by_runs if given == "loop" else None):
                part[place(i, j)] = 2 * part[place(i, j)] + x[i, j]
            T.copy(part, Y)

    return kernel


def own_sum(i, j):
    return i % 4 * 16 + j // 4


@pytest.mark.numeric
@pytest.mark.parametrize("given", ["x", "part", "loop"])
def test_a_threads_iterations_run_in_order(given):
    x, expected = integers((12, 64), "float32"), [0] * 64
    kernel = run(partial_sums(own_sum, given), x, y := blank(64))
    for i in range(12):
        for j in range(64):
            expected[own_sum(i, j)] = 2 * expected[own_sum(i, j)] + x[i, j]
    assert_equal(y, expected)
    assert given == "loop" or not kernel.resources.shared_bytes


@pytest.mark.parametrize(
    ("place", "given"),
    [(own_sum, None), (lambda i, j: j, "x"), (lambda i, j: (i + j) % 64, "part")],
)
def test_other_loops_are_still_refused(place, given):
    with pytest.raises(tilegen.CompileError, match="write the same element"):
        tilegen.compile(partial_sums(place, given))


def test_serialise_owned_updates_leaves_an_iteration_for_each_element():
    _, after = around(serialise_owned_updates, partial_sums(own_sum, "part"))
    assert [loop.extents for loop in find(after.body, Parallel)] == [(64,), (4, 16)]


def sums_of_a_product(place):
    @T.prim_func
    def kernel(X: T.Tensor((64, 64), "float16"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            x, total = T.alloc_shared(X.shape, X.dtype), T.alloc_fragment(X.shape, "float32")
            part = T.alloc_fragment(128, "float32")
            T.copy(X, x)
            T.gemm(x, x, total, clear_accum=True)
            T.clear(part)
            for i, j in T.Parallel(64, 64):
                part[place(i, j)] += total[i, j]
            T.copy(part, Y)

    return kernel


@pytest.mark.numeric
def test_a_loop_may_count_on_the_lanes_of_an_accumulator():
    def thread(i, j):
        return i // 16 * 32 + i % 8 * 4 + j % 8 // 2

    x, expected = integers((64, 64)), np.zeros(128)
    run(sums_of_a_product(thread), x, y := blank(128))
    np.add.at(expected, thread(*np.indices(x.shape)), x.astype(float) @ x)
    assert_equal(y, expected)
    with pytest.raises(tilegen.CompileError, match="write the same element"):
        tilegen.compile(sums_of_a_product(lambda i, j: i))
