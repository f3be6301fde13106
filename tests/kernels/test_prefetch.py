"""Serial loops that read tensors straight into registers, and so load several trips at once."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from benchmarks import sass as listing
from tests.kernels.harness import (
    agrees,
    assert_equal,
    blank,
    execute,
    integers,
    on,
    on_both,
    sass,
)

Rows, Counts = T.Tensor((40, 256), "float16"), T.Tensor((6,), "int32")
Sums = T.Tensor((6, 256), "float32")
#: None, too few for a round, whole rounds, and rounds with trips left over.
COUNTS = np.array([-3, 0, 1, 8, 16, 21], np.int32)


def loads_in_a_round(kernel):
    return max(loop.count(r"LDG\.E\.128") for loop in listing.read(sass(kernel)).loops_with("LDG"))


@on("sm_80", "sm_100a")
def test_a_bag_of_gathered_rows_is_summed_with_many_of_them_in_flight():
    @T.prim_func
    def bags(X: Rows, Index: T.Tensor((21,), "int32"), Count: Counts, Y: Sums):
        with T.Kernel(6, threads=32) as bag:
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            for n in T.serial(Count[bag]):
                row = Index[n]
                for j in T.Parallel(256):
                    total[j] += X[row, j] * (n + 1)
            T.copy(total, Y[bag, :])

    x, index, y = integers((40, 256)), integers(21, "int32", 0, 39), blank((6, 256))
    index[[2, 9]] = 40, -1
    execute(kernel := tilegen.compile(bags), x, index, COUNTS, y)
    terms = np.pad(x, ((0, 1), (0, 0)))[index] * np.arange(1.0, 22)[:, None]
    assert_equal(y, [terms[: max(count, 0)].sum(0) for count in COUNTS])
    assert loads_in_a_round(kernel) >= 4


@on_both
def test_a_name_keeps_its_own_trips_value_after_the_next_is_loaded():
    @T.prim_func
    def centre(X: Rows, Count: Counts, Weight: T.Tensor((40,), "float32"), Y: Sums, Out: Rows):
        with T.Kernel(6, threads=64) as b:
            x, total = T.alloc_fragment((256,), "float32"), T.alloc_fragment((256,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            T.clear(total)
            for n in T.serial(Count[b]):
                row, weight = (n * 7 + b) % 40, Weight[n]
                if row % 3 != 0:
                    T.copy(X[row, :], x)
                    T.reduce_max(x, peak, dim=0)
                    for j in T.Parallel(256):
                        total[j] += (x[j] - peak[0]) * weight + row
                else:
                    for j in T.Parallel(256):
                        total[j] -= X[39 - n, j] * Weight[row]
                if b == 5:
                    T.copy(total, Out[row, :])
            T.copy(total, Y[b, :])

    agrees(centre, integers((40, 256)), COUNTS)


@on_both
def test_codes_scales_and_masked_rows_are_loaded_ahead():
    @T.prim_func
    def dequantise(
        Count: Counts,
        Codes: T.Tensor((84, 32), "uint8"),
        Scales: T.Tensor((84, 2), "float16"),
        Bias: T.Tensor((84, 61), "float16"),
        Y: T.Tensor((6, 4, 64), "float32"),
    ):
        with T.Kernel(6, threads=32) as b:
            total = T.alloc_fragment((4, 64), "float32")
            T.clear(total)
            for n in T.serial(Count[b]):
                for i, j in T.Parallel(4, 64):
                    code = (T.int32(Codes[n * 4 + i, j // 2]) >> (j % 2 * 4)) & 15
                    total[i, j] += T.float16(code) * Scales[n * 4 + i, j // 32]
                    if n * 4 + i < 50 + b and j < 59:
                        total[i, j] += Bias[n * 4 + i, j]
            T.copy(total, Y[b, :, :])

    agrees(dequantise, COUNTS, integers((84, 32), "uint8", high=255))


@on("sm_90a")
@pytest.mark.parametrize("through", ["tensor", "variable"])
def test_a_load_waits_for_the_trip_that_it_depends_on(through):
    @T.prim_func
    def chain(Count: Counts, Next: T.Tensor((40,), "int32"), X: Rows, Y: Rows):
        with T.Kernel(1, threads=32):
            row = T.alloc_var("int32", init=3)
            for n in T.serial(Count[5]):
                for j in T.Parallel(256):
                    if through == "tensor":
                        Y[n + 1, j] = Y[n, j] + X[n, j]
                    else:
                        Y[n, j] = X[row, j] + X[n, j]
                row = Next[row]

    agrees(chain, COUNTS, np.random.permutation(40).astype(np.int32))
