"""Vector types, shuffles of part of a warp, early returns, safe values and cp.async of tiles."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_actionable,
    assert_equal,
    blank,
    integers,
    on,
    run,
    sass,
)

pytestmark = pytest.mark.numeric


def test_vectors_are_loaded_and_stored_whole():
    @T.prim_func
    def kernel(X: T.Tensor((64,), T.float32x4), Y: T.Tensor((2, 256), "float16")):
        with T.Kernel(1, threads=32):
            tx, total = T.get_thread_binding(), T.alloc_var(T.float32x8, init=1)
            both = T.Shuffle([X[2 * tx], X[2 * tx + 1]], range(7, -1, -1))
            for _ in range(2):
                total += T.max(both, T.Broadcast(0, 8)) * 2
            Y[0, T.Ramp(8 * tx, 1, 8)] = T.cast(total if tx < 16 else -total, T.float16x8)
            T.stg128(Y[1, 8 * tx], T.ldg128(Y[0, 8 * tx : 8 * tx + 8], tx % 2 == 0))

    x, y = integers(256, "float32"), blank((2, 256), "float16")
    code, rows = sass(run(kernel, x, y)), np.arange(32)[:, None]
    expected = (1 + 4 * np.maximum(x.reshape(32, 8)[:, ::-1], 0)) * np.where(rows < 16, 1, -1)
    assert_equal(y.reshape(2, 32, 8), [expected, expected * (rows % 2 == 0)])
    assert [code.count(access) for access in ("LDG", "STG")] == [3, 2]


def test_packed_pairs_and_their_bits():
    @T.prim_func
    def kernel(X: T.Tensor((32, 4), "bfloat16"), Y: T.Tensor((32, 6), "uint16")):
        with T.Kernel(1, threads=32):
            tx, pairs = T.get_thread_binding(), T.alloc_local(2, T.bfloat16x2)
            pairs[0] = T.bfloat16x2(X[tx, 0], X[tx, 1])
            pairs[1] = T.max2(T.abs2(pairs[0]), T.reinterpret(X[tx, 2:4], T.bfloat16x2))
            for j in T.vectorized(4):
                Y[tx, j] = T.view(pairs, (4,), "uint16")[j]
            word = T.shfl_xor(T.reinterpret(pairs[0], "uint32"), 1)
            Y[tx, 4:6] = T.reinterpret(word, T.uint16x2)

    x = integers((32, 4), "bfloat16")
    run(kernel, x, y := blank((32, 6), "uint16"))
    parts = x[:, :2], np.maximum(abs(x[:, :2]), x[:, 2:]), x[np.arange(32) ^ 1, :2]
    assert_equal(y.view(x.dtype), np.hstack(parts))


def test_part_of_a_warp_shuffles_and_votes():
    @T.prim_func
    def kernel(X: T.Tensor((64,), "int64"), Y: T.Tensor((4, 64), "int64")):
        with T.Kernel(1, threads=64):
            tx, lane = T.get_thread_binding(), T.get_lane_idx()
            if lane < 24:
                mask = T.uint32(0xFF) << lane // 8 * 8
                Y[0, tx] = T.shfl_xor(X[tx], delta=5, width=8, mask=mask)
                Y[1, tx] = T.warp_reduce_sum(T.float16(lane), 8, 0xFFFFFF)
                Y[2, tx] = T.ballot_sync(lane % 3 == 0, mask)
                T.sync_warp(mask)
                Y[3, tx] = T.shfl_up(T.int8(-lane), 1, 4, mask)

    x, y, tx = np.random.randint(-(2**62), 2**62, 64), np.zeros((4, 64), np.int64), np.arange(64)
    run(kernel, x, y)
    lane = tx % 32
    votes = 0x249249 & 0xFF << lane // 8 * 8
    expected = np.array([x[tx ^ 5], lane // 8 * 64 + 28, votes, (lane % 4 > 0) - lane])
    assert_equal(y, expected * (lane < 24))


def test_a_thread_returns_from_any_depth():
    @T.macro
    def leave_if(condition):
        if condition:
            T.thread_return()

    @T.prim_func
    def kernel(n: T.int32, Y: T.Tensor((3, 64), "int32")):
        with T.Kernel(3, threads=64) as bx:
            tx = T.get_thread_binding()
            leave_if(bx >= 2)
            T.fill(Y[bx, :], 1)
            if bx == 1:
                leave_if(tx >= n)
            for i in range(4):
                for j in range(4):
                    leave_if(4 * i + j == tx)
                    Y[bx, tx] += 1
            Y[bx, tx] += 100

    y, tx = np.zeros((3, 64), np.int32), np.arange(64)
    run(kernel, 40, y)
    finished = np.where(tx < 16, 1 + tx, 117)
    assert_equal(y, [finished, np.where(tx < 40, finished, 1), 0 * tx])


def test_a_barrier_does_not_wait_for_threads_that_have_returned():
    @T.prim_func
    def kernel(n: T.int32, Y: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            tx, sums = T.get_thread_binding(), T.alloc_shared(128, "int32")
            if tx >= n:
                T.thread_return()
            sums[tx] = Y[tx]
            for step in range(7):
                T.sync_threads()
                other = sums[tx - 2**step] if tx >= 2**step else 0
                T.sync_threads()
                sums[tx] += other
            Y[tx] = sums[tx]

    x = integers(128, "int32")
    run(kernel, 75, y := x.copy(), pass_configs={"tl.disable_thread_storage_sync": True})
    assert_equal(y, [*x[:75].cumsum(), *x[75:]])


@on("sm_80", "sm_90a")
def test_loads_outside_a_tensor_give_its_safe_value():
    @T.prim_func
    def kernel(X: T.Tensor((12, 88), "float32"), Y: T.Tensor((16,), "float32")):
        with T.Kernel(1):
            tile, most = T.alloc_shared((16, 32), "float32"), T.alloc_fragment(16, "float32")
            T.annotate_safe_value({X: -50})
            T.fill(most, -T.infinity("float32"))
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X[0, 32 * k], tile)
                T.reduce_max(tile, most, clear=False)
            for i in T.Parallel(16):
                Y[i] = most[i] + X[i - 2, 0]

    x = integers((12, 88), "float32", -40, -1)
    run(kernel, x, y := blank(16))
    padded = np.pad(x, ((2, 4), (0, 8)), constant_values=-50)
    assert_equal(y, padded[2:].max(1) + padded[:16, 0])


@pytest.mark.parametrize("columns", [40, 37])
def test_tiles_by_cp_async(columns):
    @T.prim_func
    def kernel(X: T.Tensor((20, columns), "float16"), Y: T.Tensor((2, 32, 64), "float16")):
        with T.Kernel(1):
            tx, tiles = T.get_thread_binding(), T.alloc_shared((2, 32, 32), "float16")
            other = T.alloc_shared((32, 32), "float16")
            for k in range(2):
                T.async_copy(X[0:32, 32 * k : 32 * k + 32], tiles[k, :, :])
            with T.attr("default", "async_scope", 1):
                for v in T.vectorized(8):
                    other[tx // 4, tx % 4 * 8 + v] = X[tx // 4, tx % 4 * 8 + v]
            T.ptx_commit_group()
            T.sync_threads()
            T.ptx_wait_group(0)
            for k in [0, 1]:
                T.copy(tiles[k, :, :], Y[0, 0, 32 * k])
                T.copy(other, Y[1, 0, 32 * k])

    x, y = integers((20, columns)), blank((2, 32, 64), "float16")
    code = sass(run(kernel, x, y, schedules=EVERY_SCHEDULE))
    padded = np.pad(x, ((0, 12), (0, 64 - columns)))
    assert_equal(y, [padded, np.tile(padded[:, :32], 2)])
    assert columns % 8 or ("LDGSTS" in code and "STS." not in code.replace("LDGSTS", ""))


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda X: X[T.Ramp(0, 1, 4)] + X[T.Ramp(0, 1, 2)], "[2, 4] lanes"),  # refused
        (lambda X: T.reinterpret(X[0:4], T.float16x2), "128 bits"),  # refused
        (lambda X: T.exp(X[T.Ramp(0, 1, 2)])[2], "no lane 2"),  # refused
        (lambda X: T.cast(X[0], "int8", "rs", rbits=1), "stochastically"),  # refused
        (lambda X: T.rng_rand(), "T.rng_init"),  # refused
        (lambda X: T.topk(X, 9, X), "9 of 8"),  # refused
        (lambda X: T.argmax(X, T.alloc_shared(1, "float32")), "indices"),  # refused
        (lambda X: T.annotate_safe_value({T.alloc_shared(1, "int8"): 1}), "global"),  # refused
    ],
)
def test_misuse_is_refused(misuse, words):
    with pytest.raises(tilegen.CompileError) as caught:

        @T.prim_func
        def kernel(X: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                misuse(X)

    assert_actionable(caught.value, words)
