"""Ordinary mistakes: each is refused or reported at the author's line, or else compiled right."""

import re

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import EVERY_SCHEDULE, assert_equal, blank, integers, on, refused, run

on_hopper = on("sm_90a")


def product(
    m=64,
    n=64,
    k=32,
    kb=None,
    b_type="float16",
    c_type="float32",
    allocate=T.alloc_fragment,
    clear=True,
    trips=1,
):
    B_shape = kb or k, n

    @T.prim_func
    def kernel(
        A: T.Tensor((m, k), "float16"), B: T.Tensor(B_shape, b_type), C: T.Tensor((m, n), c_type)
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((m, k), "float16"), T.alloc_shared(B_shape, b_type)
            c = allocate((m, n), c_type)
            T.copy(A, a)
            T.copy(B, b)
            if clear:
                T.clear(c)
            for _ in range(trips):
                T.gemm(a, b, c)  # refused
            T.copy(c, C)

    return kernel


@on_hopper
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"kb": 16}, "32 in A but 16 in B"),
        ({"allocate": T.alloc_shared}, "is in shared memory"),
        ({"b_type": "bfloat16"}, "types differ"),
        ({"c_type": "int32"}, "cannot accumulate"),
        ({"allocate": T.alloc_tmem}, "needs sm_100a"),
        ({"clear": False}, "T.clear(c)"),
    ],
)
def test_a_wrong_gemm_is_refused(mistake, words):
    with refused(words):
        tilegen.compile(product(**mistake))


@on_hopper
@pytest.mark.parametrize(("m", "n", "k"), [(24, 24, 32), (64, 64, 24)])
def test_tiles_that_do_not_divide_are_right(m, n, k):
    a, b, c = integers((m, k)), integers((k, n)), blank((m, n))
    run(product(m, n, k), a, b, c)
    assert_equal(c, a.astype(float) @ b.astype(float))


@on("sm_80")
def test_one_gemm_feeds_the_next_under_the_default_policy():
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, square = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, total, clear_accum=True)
            T.copy(total, square)
            T.gemm(square, a, total, clear_accum=True)
            T.copy(total, C)

    run(kernel, a := integers((64, 64)), c := blank((64, 64)))
    assert_equal(c, np.linalg.matrix_power(a.astype(float), 3))


@on("sm_80")
def test_an_accumulator_too_large_for_registers_is_reported():
    with pytest.warns(tilegen.PerformanceWarning, match=r"test_mistakes.py:\d+: .* spills"):
        kernel = tilegen.compile(product(128, 256, 16, trips=8))
    assert kernel.resources.spill_bytes > 0


def small(mistake):
    @T.prim_func
    def kernel(A: T.Tensor((64, 32), "int32"), Out: T.Tensor((64, 32), "int32")):
        with T.Kernel(1, threads=128):
            tx, tile = T.get_thread_binding(), T.alloc_shared((32, 32), "int32")
            T.copy(A[0, 0], tile)
            if mistake == "barrier":
                if tx < 48:
                    T.sync_threads()  # refused
            elif mistake == "large slice":
                T.copy(A[0:64, :], tile)  # refused
            elif mistake == "small slice":
                T.copy(A[0:16, :], tile)  # refused
            elif mistake == "memory":
                large = T.alloc_shared((4096, 32), "int32")  # refused
                T.copy(A[0, 0], large)
                T.copy(large, Out[0, 0])
            elif mistake == "even threads":
                if tx % 2 == 0:
                    T.copy(A[32, 0], tile)  # refused
            elif mistake == "data":
                if A[0, tx] > 0:
                    T.copy(A[32, 0], tile)  # refused
            elif mistake == "row":
                for i, j in T.Parallel(32, 32):
                    Out[i, j] = tile[i + 1, j]  # refused
            elif mistake == "one element":
                for i, j in T.Parallel(32, 32):
                    Out[i, 0] = tile[i, j]  # refused
            T.copy(tile, Out[32, 0])

    return kernel


@on("sm_80")
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("barrier", "differs between threads"),
        ("large slice", "64"),
        ("small slice", "16"),
        ("memory", "bytes of shared memory"),
        ("even threads", "differs between threads"),
        ("data", "differs between threads"),
        ("row", "index 32 is out of range"),
        ("one element", "Out"),
    ],
)
def test_a_wrong_copy_index_or_barrier_is_refused(mistake, words):
    with refused(words):
        tilegen.compile(small(mistake))


@on("sm_80")
def test_a_python_name_assigned_under_a_condition_is_refused():
    with refused("T.alloc_var"):

        @T.prim_func
        def kernel(Out: T.Tensor((32,), "int32")):
            with T.Kernel(1, threads=32):
                tx, z = T.get_thread_binding(), 0
                if tx < 5:
                    z = 1  # refused
                Out[tx] = z


@on("sm_80")
def test_a_variable_and_a_long_chain_keep_pythons_meaning():
    @T.prim_func
    def kernel(Out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            z = T.alloc_var("int32", init=0)
            if tx < 5:
                z = 1
            Out[0, tx] = z
            # fmt: off
            if tx == 0: z = 0  # noqa: E701
            elif tx == 1: z = 1  # noqa: E701
            elif tx == 2: z = 4  # noqa: E701
            elif tx == 3: z = 9  # noqa: E701
            elif tx == 4: z = 16  # noqa: E701
            elif tx == 5: z = 25  # noqa: E701
            elif tx == 6: z = 36  # noqa: E701
            elif tx == 7: z = 49  # noqa: E701
            elif tx == 8: z = 64  # noqa: E701
            elif tx == 9: z = 81  # noqa: E701
            else: z = 100  # noqa: E701
            # fmt: on
            Out[1, tx] = z

    run(kernel, out := blank((2, 32), "int32"))
    assert_equal(out, np.stack([np.arange(32) < 5, np.minimum(np.arange(32), 10) ** 2]))


def by_hand(mistake, tensor_memory=False):
    """A GEMM with a loading warp and a ring of two slots. The comments name its lines."""
    Rows = T.TensorMap((128, 32), "float16", swizzle=64)
    readers = 1 if tensor_memory else 128

    @T.prim_func
    def kernel(A: Rows, C: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=256):
            tx, a = T.get_thread_binding(), T.alloc_shared((2, 128, 32), "float16")
            total = (T.alloc_tmem if tensor_memory else T.alloc_fragment)((128, 128), "float32")
            full, done = T.alloc_barrier([1, 1]), T.alloc_barrier(1)
            free = T.alloc_barrier([readers + (mistake == "arrivals")] * 2)
            if tx == 128:
                for k in range(6):
                    if mistake != "no acquire":
                        T.mbarrier_wait_parity(free[k % 2], (k // 2 + 1) % 2)  # acquire
                    size = {"more bytes": 8208, "fewer bytes": 4096}.get(mistake, 8192)
                    T.mbarrier_arrive_expect_tx(full[k % 2], size)  # expect
                    T.tensor_load(A, (0, 32 * k), a[k % 2, :, :], full[k % 2])  # load
            if tx < 128:
                if not tensor_memory:
                    T.clear(total)
                for k in range(6):
                    slot, parity = a[k % 2, :, :], 0 if mistake == "parity" else k // 2 % 2
                    if mistake != "no wait" and (not tensor_memory or tx < 32):
                        T.mbarrier_wait_parity(full[k % 2], parity)  # wait
                    if tensor_memory:
                        if tx < 32:
                            how = {"clear_accum": k == 0, "mbar": free[k % 2]}
                            T.tcgen05_gemm(slot, slot, total, transpose_B=True, **how)  # multiply
                    else:
                        T.wgmma_gemm(slot, slot, total, transpose_B=True)  # multiply
                        if mistake != "early release":
                            T.wait_wgmma(int(mistake == "in flight"))
                        T.mbarrier_arrive(free[k % 2])
                if tensor_memory:
                    if tx < 32:
                        T.tcgen05_mma_arrive(done)
                    if mistake != "early result":
                        T.mbarrier_wait_parity(done, 0)
                T.copy(total, C)  # store

    return kernel


@on("sm_90a", "sm_100a")
def test_the_schedule_by_hand_is_clean(target):
    a, c = integers((128, 192)), blank((128, 128))
    rows = tilegen.TensorMap(a, box_dim=(32, 128), swizzle=2)
    run(by_hand(None, target == "sm_100a"), rows, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, a.astype(float) @ a.astype(float).T)


@pytest.mark.filterwarnings("ignore::tilegen.PerformanceWarning")
@pytest.mark.parametrize(
    ("target_name", "mistake", "words", "lines"),
    [
        ("sm_90a", "no wait", "race on byte 0 of a", {"load", "multiply"}),
        ("sm_90a", "no acquire", "1 more arrive at the mbarrier", {"expect"}),
        ("sm_90a", "early release", "race on byte 0 of a", {"load", "multiply"}),
        ("sm_90a", "in flight", "race on byte 0 of a", {"load", "multiply"}),
        ("sm_90a", "parity", "race on byte 0 of a", {"load", "multiply"}),
        ("sm_90a", "arrivals", "deadlock", {"acquire", "wait"}),
        ("sm_90a", "more bytes", "deadlock", {"acquire", "wait"}),
        ("sm_90a", "fewer bytes", "-4096 bytes pending", {"wait"}),
        ("sm_100a", "early result", "race on column", {"multiply", "store"}),
        ("sm_100a", "arrivals", "deadlock", {"acquire", "wait"}),
        ("sm_100a", "parity", "race", {"load", "multiply"}),
    ],
)
def test_a_wrong_schedule_is_reported_at_its_lines(target_name, mistake, words, lines):
    kernel = tilegen.compile(by_hand(mistake, target_name == "sm_100a"), target=target_name)
    rows = tilegen.TensorMap(integers((128, 192)), box_dim=(32, 128), swizzle=2)
    with pytest.raises(tilegen.KernelError, match=words) as caught:
        kernel.check(rows, blank((128, 128)))
    assert set(re.findall(r"# (\w+)", str(caught.value))) >= lines
