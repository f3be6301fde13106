"""A block of 128 threads whose fragments would spill."""

import pytest

import tilegen
import tilegen.language as T
from benchmarks import sass
from benchmarks.movement.cases import CASES
from tests.kernels.harness import assert_equal, blank, exact, integers, on, run
from tilegen.toolkit import nvrtc

Square = T.Tensor((128, 128), "float16")


def three_sums(habit=None):
    @T.prim_func
    def main(A: Square, B: Square, C: T.Tensor((128, 128), "float32"), N: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((128, 16), "float16")
            sums = [T.alloc_fragment((128, 128), "float32") for _ in range(3)]
            for total in sums:
                T.clear(total)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[0, k * 16], a)
                T.copy(B[0, k * 16], b)
                for total, left, right in zip(sums, (a, a, b), (a, b, b), strict=True):
                    T.gemm(left, right, total, transpose_B=True)
            for i, j in T.Parallel(128, 128):
                C[i, j] = sums[0][i, j] * sums[1][i, j] + sums[2][i, j]
            if habit == "counts":
                T.atomic_add(N[0], 1)
            elif habit == "asks" and T.get_thread_binding() >= 127:
                N[0] = T.get_thread_binding() + 1

    return main


@pytest.mark.numeric
@on("sm_80")
def test_sums_that_fit_only_one_by_one_get_more_threads():
    a, b, c = integers((128, 128)), integers((128, 128)), blank((128, 128))
    kernel = run(three_sums(), a, b, c, blank(1, "int32"))
    a, b = exact(a), exact(b)
    assert_equal(c, (a @ a.T) * (a @ b.T) + b @ b.T)
    assert (kernel.resources.threads, kernel.resources.spill_bytes) == (256, 0)


@on("sm_80")
@pytest.mark.parametrize("habit", ["counts", "asks"])
def test_a_kernel_that_could_tell_keeps_its_threads(habit):
    with pytest.warns(tilegen.PerformanceWarning, match="spills"):
        assert tilegen.compile(three_sums(habit)).resources.threads == 128


@pytest.mark.numeric
@on("sm_90a")
def test_one_warpgroup_gets_a_second_to_expand_weights_if_no_other_block_fits():
    case = CASES["int4"]
    for stages, threads in ((2, 256), (4, 384)):
        kernel = case.compile("sm_90a", small=True, threads=128, stages=stages)
        case.verify(kernel)
        assert kernel.resources.threads == threads
    loops = sass.read(nvrtc.disassemble(kernel.cubin)).loops_with(sass.MMA)
    assert [loop.count(sass.MMA) for loop in loops] == [128 // 16]
