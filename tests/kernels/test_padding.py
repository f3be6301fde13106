"""Operands whose rows TMA and cp.async cannot address, at sizes where they are copied first."""

import numpy as np

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, exact, execute, integers, on


def batched(M, N, K, layer=None):
    """C = A @ B.T, for two matrices A; or for the one that a scalar parameter picks."""

    @T.prim_func
    def function(
        A: T.Tensor((2, M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.Tensor((2, M, N), "float32"),
        which: T.int32,
    ):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 128), 1 if layer else 2) as (bx, by, bz):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((128, 64), "float32")
            batch = which if layer else bz
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=2):
                T.copy(A[batch, by * 128, k * 64], a)
                T.copy(B[bx * 64, k * 64], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[batch, by * 128, bx * 64])

    return tilegen.compile(function)


def launches(kernel, M, N, K):
    """How many a call makes, once its result has been checked."""
    a, b, c = integers((2, M, K)), integers((N, K)), blank((2, M, N))
    execute(kernel, a, b, c, 0)
    assert_equal(c, exact(a) @ exact(b).T)
    return len(kernel.bind(a, b, c, 0))


@on("sm_80", "sm_100a")
def test_large_rows_of_an_odd_length_are_padded(target):
    assert launches(batched(131, 195, 601), 131, 195, 601) == 3


@on("sm_90a")
def test_each_call_chooses_by_its_own_sizes(target):
    kernel = batched(*T.dynamic("M, N, K"))
    sizes = {(131, 67, 803): 3, (131, 68, 808): 1, (9, 67, 131): 1, (0, 2100, 131): 1}
    assert {each: launches(kernel, *each) for each in sizes} == sizes
    assert len(kernel.schedules) == 1


@on("sm_90a")
def test_a_tensor_of_which_a_parameter_picks_a_part_is_not_copied(target):
    kernel, a = batched(512, 512, 601, layer=True), np.zeros((2, 512, 601), "float16")
    assert len(kernel.bind(a, a[0], blank((2, 512, 512)), 1)) == 2
