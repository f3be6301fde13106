"""Tracing does work in proportion to a program's length, counted here in Python's calls."""

import runpy
import sys

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.language.harness import ints, refused, run, trace

ROWS = [[k, k] for k in range(5000)]


def calls(body, steps):
    def kernel(A):
        T.macro(body)(A, list(range(steps)))

    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        trace(kernel, ints(*range(8)))
    finally:
        sys.setprofile(None)
    return count


def loops(A, steps):
    for k in steps:
        for i in T.Parallel(8):
            A[i] += ROWS[k][0]


def branches(A, steps):
    for k in steps:
        if A[0] > k:
            x = k
            A[1] = x
        else:
            x = -k
            A[2] = x


def names(A, steps):
    z = T.get_thread_binding()
    for _ in steps:
        z = (z + z // 2 - 1) % 8
        A[z] = 1


def chased(A, z, steps):
    for _ in steps:
        z = (A[z] + A[z]) % 8
    return z


def loads(A, steps):
    A[0] = chased(A, 1, steps)


@pytest.mark.parametrize("body", [loops, branches, names, loads])
def test_linear(body):
    calls(body, 1)
    assert calls(body, 200) < 5 * calls(body, 50)


def mixed(z, steps):
    for _ in range(steps):
        z = (z + z // 2 + 1) % 1000
    return z


def test_a_chain_of_loads_in_a_helper():
    A = ints(3, 1, 2, 7, 5, 0, 1, 6)
    expected = chased(A, 0, range(40))

    @run(A, B := ints(0), threads=1)
    def _(A, B):
        B[0] = chased(A, 0, range(40))

    assert B[0] == expected


def test_chains_on_a_parameter_inside_and_outside_launches():
    @T.prim_func
    def main(n: T.int32, B: T.Tensor((4,), T.int32)):
        long, short = mixed(n, 60), mixed(n, 6)
        with T.Kernel(1, threads=1):
            if n > 0:
                B[0] = long
            B[1] = long + mixed(n, 61)
        with T.Kernel(short, threads=1) as block:
            if block == short - 1:
                B[2], B[3] = long, block

    tilegen.compile(main)(3, B := np.zeros(4, np.int32))
    assert B.tolist() == [mixed(3, 60), mixed(3, 60) + mixed(3, 61), mixed(3, 60), mixed(3, 6) - 1]


def test_a_grid_that_the_host_could_not_work_out():
    with refused("scalar parameter"):

        @T.prim_func
        def main(n: T.int32):
            with T.Kernel(mixed(n, 60)):  # here
                pass


def test_a_sum_of_many_terms(tmp_path):
    terms = " + ".join(f"A[{k % 2}]" for k in range(600))
    (path := tmp_path / "long.py").write_text(f"def body(A):\n    A[0] = {terms}\n")
    run(A := ints(1, 2), threads=1)(runpy.run_path(str(path))["body"])
    assert A[0] == 900
