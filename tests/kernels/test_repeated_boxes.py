"""Loads whose box stays the same for several trips, and is kept for those."""

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import EVERY_SCHEDULE, assert_equal, blank, exact, integers, on, run


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("start", [0, 2])
def test_a_box_that_lasts_three_trips_in_loops_of_any_length(start, monkeypatch):
    """Each tile ends in the middle of a run if it starts at 0, and begins in one if at 2."""
    monkeypatch.setenv("TILEGEN_SIM_SMS", "1")

    @T.prim_func
    def main(
        A: T.Tensor((128, 256), "float16"),
        B: T.Tensor((32, 1024), "float16"),
        C: T.Tensor((4, 128, 32), "float32"),
    ):
        with T.Kernel(4) as bx:
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((128, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(3 * bx + 1, num_stages=3):
                T.copy(A[0, (k + start) // 3 * 64], a)
                T.copy(B[0, k * 64], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[bx, :, :])

    a, b, c = integers((128, 256)), integers((32, 1024)), blank((4, 128, 32))
    options = {"tilegen.persistent": True}
    kernel = run(main, a, b, c, schedules=EVERY_SCHEDULE, pass_configs=options)
    left, right = np.split(exact(a), 4, 1), np.split(exact(b), 16, 1)
    sums = np.cumsum([left[(k + start) // 3] @ right[k].T for k in range(10)], 0)
    assert_equal(c, sums[::3])
    assert dict(kernel.schedules[0].depths)["a"] == 2
