"""A GEMM whose accumulator and stages fit the card compiles: a sample of `benchmarks.tiles`."""

import itertools

import pytest

import tilegen
import tilegen.language as T
from benchmarks.tiles import Choice, check, choices
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    exact,
    integers,
    on,
    run,
    sass,
)
from tilegen.hardware.targets import TARGETS

AT_A_LIMIT = {
    "one wide wgmma": Choice("sm_90a", (64, 208, 16), 128, 2),
    "three wide wgmmas": Choice("sm_90a", (192, 256, 16), 384, 2),
    "no registers for a producer": Choice("sm_90a", (256, 192, 16), 512, 2),
    "1024 threads": Choice("sm_90a", (512, 64, 16), 1024, 1),
    "rows that warpgroups cannot share": Choice("sm_90a", (128, 176, 16), 384, 0),
    "no byte for barriers": Choice("sm_120a", (24, 64, 96), 128, 3, "float32", tf32=True),
    "no room to transpose": Choice("sm_89", (64, 64, 128), 128, 6, "int8", "int32", "nn"),
}


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(
    ("target", "choice"),
    [pytest.param(choice.target, choice, id=name) for name, choice in AT_A_LIMIT.items()],
    indirect=["target"],
)
def test_at_a_limit_it_is_right_and_does_not_spill(choice):
    assert max(choice.shares()) <= 1
    assert check(choice) == 0


def test_random_choices_get_through_the_passes():
    beyond_tensor_memory = Choice("sm_100a", (384, 192, 16), 256, 2, accumulator="float16")
    one_full_stage = Choice("sm_86", (128, 256, 256), 256, 1, "int8", "int32", "nn")
    drawn = itertools.islice(choices(0, list(TARGETS)), 12)
    for choice in [beyond_tensor_memory, one_full_stage, *drawn]:
        check(choice, until="passes")


def test_stages_that_do_not_fit_are_still_refused():
    with pytest.raises(tilegen.CompileError, match="bytes of shared memory"):
        check(Choice("sm_86", (128, 128, 64), 128, 4), until="passes")


def refilled(parts, steps, allocate=T.alloc_shared):
    """The same two tiles serve `parts` loops in a row; with no `steps`, they are no loops."""
    K = parts * max(steps, 1) * 64

    @T.prim_func
    def main(
        A: T.Tensor((64, K), "float16"),
        B: T.Tensor((64, K), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1):
            a, b = allocate((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for part in list(range(parts)):
                for k in T.Pipelined(steps, num_stages=2) if steps else [0]:
                    T.copy(A[0, (part * max(steps, 1) + k) * 64], a)
                    T.copy(B[0, (part * max(steps, 1) + k) * 64], b)
                    T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b, c = integers((64, K)), integers((64, K)), blank((64, 64))
    kernel = run(main, a, b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(b).T)
    return kernel


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_refilled_tile_keeps_its_memory(allocate):
    resources = refilled(10, 0, allocate).resources
    assert resources.shared_bytes <= 33 << 10 and resources.tmem_columns <= 128


@on("sm_90a", "sm_120a")
def test_loops_in_a_row_share_their_stages_and_keep_their_producer():
    kernel = refilled(3, 3)
    assert kernel.resources.shared_bytes <= 49 << 10
    assert kernel.resources.threads > 128 and "UTMALDG" in sass(kernel)
