"""Ways of writing that TileLang's own examples have, and that its manual does not describe."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, execute, integers, refused, run
from tests.passes.harness import kernel


def outcome(function):
    x, y = integers((64, 64), "float32"), blank((64, 64))
    run(function, x, y)
    return x, y


def test_a_fragment_may_be_an_array_for_each_thread():
    @kernel(threads=64)
    def sums(X, Y):
        tx = T.get_thread_binding()
        halves, total = T.alloc_fragment((2,), "float32"), T.alloc_fragment((1,), "float32")
        T.fill(halves, 1)
        for k in T.serial(64):
            halves[k % 2] += X[tx, k]
        total[0] = halves[0] - halves[1]
        Y[0, tx] = total[0]

    x, y = outcome(sums)
    assert_equal(y[0], x[:, ::2].sum(1) - x[:, 1::2].sum(1))


def test_some_threads_may_keep_their_own_values_in_a_fragment():
    @kernel(threads=96)
    def ahead(X, Y):
        tx, own, flag = T.get_thread_binding(), *(T.alloc_fragment((1,), "float32") for _ in "ab")
        if tx >= 32:
            own[0] = X[0, tx - 32]
            Y[0, tx - 32] = own[0]
        if tx % 3 == 0 and tx < 64:
            flag[0] = X[1, tx]
            Y[1, tx] = flag[0]

    x, y = outcome(ahead)
    assert_equal(y[0], x[0])
    assert_equal(y[1, ::3], x[1, ::3])


def test_threads_still_pass_values_through_a_fragment():
    @kernel(threads=64)
    def passing(X, Y):
        tx, row = T.get_thread_binding(), T.alloc_fragment((64,), "float32")
        chosen = T.alloc_fragment((1,), "float32")
        row[tx] = X[0, tx]
        if tx * tx == 49:
            chosen[0] = X[1, tx]
        Y[0, tx] = row[63 - tx] + chosen[0]

    x, y = outcome(passing)
    assert_equal(y[0], x[0, ::-1] + x[1, 7])


def window(start):
    @T.prim_func
    def main(X: T.Tensor((256,), "float32"), at: T.int32, Y: T.Tensor((64,), "float32")):
        with T.Kernel(threads=32):
            tile, loaded = T.alloc_shared((64,), "float32"), T.alloc_barrier(32)
            T.tma_copy(X[start(at) : start(at) + 64], tile, barrier=loaded)  # refused
            T.mbarrier_arrive(loaded)
            T.mbarrier_wait_parity(loaded, 0)
            T.copy(tile, Y)

    return tilegen.compile(main, out_idx=-1, target="sm_90a")


def test_the_author_vouches_for_the_column_of_an_explicit_tma_copy():
    x, compiled = np.arange(256, dtype=np.float32), window(lambda at: at)
    assert_equal(compiled(x, 12), x[12:76])
    with pytest.raises(tilegen.KernelError, match="16"):
        compiled.check(x, 13)
    with refused("multiple of 16 bytes"):
        window(lambda at: 4 * at + 1)


def test_a_kernel_runs_with_a_profilers_markers_in_it():
    from tilegen.tools.cuda import iket

    @kernel()
    def marked(X, Y):
        with iket.range("whole"):
            for i, j in T.Parallel(64, 64):
                iket.mark("store", payload=iket.payload(i, dtype="int32"))
                Y[i, j] = X[i, j] + 1

    x, y = outcome(marked)
    assert_equal(y, x + 1)


@pytest.mark.parametrize("through", ["global", "shared"])
def test_an_arrival_from_another_block_brings_its_writes(through):
    @T.prim_func
    def main(X: T.Tensor((32,), "float32"), Y: T.Tensor((2, 32), "float32")):
        with T.ClusterKernel(2, threads=32, cluster_dims=2) as bx:
            tx, stored = T.get_thread_binding(), T.alloc_cluster_barrier(32)
            tile = T.alloc_shared((32,), "float32")
            if bx == 1:
                if through == "global":
                    Y[1, tx] = X[tx]
                else:
                    T.cluster_store(tile[tx], X[tx], 0)
                T.mbarrier_arrive(stored, 0)
            else:
                T.mbarrier_wait_parity(stored, 0)
                Y[0, tx] = Y[1, 31 - tx] if through == "global" else tile[31 - tx]

    x, y = integers((32,), "float32"), blank((2, 32))
    execute(tilegen.compile(main, target="sm_90a"), x, y)
    assert_equal(y[0], x[::-1])


def test_a_view_that_borrows_an_operands_memory_costs_no_more():
    """The operand takes more than half of shared memory, so there is no room for a second copy."""

    @T.prim_func
    def main(X: T.Tensor((128, 1024), "float16"), Y: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(threads=512):
            a, total = T.alloc_shared((64, 1024), "float16"), T.alloc_fragment((64, 64), "float32")
            scratch = T.view(a, (64, 512), "float32")
            for k in T.serial(2):
                T.copy(X[k * 64, 0], a)
                T.gemm(a, a, total, transpose_B=True, clear_accum=True)
                T.clear(scratch)
                T.copy(total, scratch[:, :64])
                for i, j in T.Parallel(64, 64):
                    Y[k, i, j] = scratch[i, 2 * j]

    x, y = integers((128, 1024)), blank((2, 64, 64))
    execute(tilegen.compile(main, target="sm_90a"), x, y)
    tiles = x.reshape(2, 64, 1024).astype(np.float32)
    assert_equal(y[..., :32], (tiles @ tiles.transpose(0, 2, 1))[..., ::2])
    assert not y[..., 32:].any()


@pytest.mark.parametrize("how", ["in part", "on a condition", "a trip later"])
def test_a_view_still_sees_the_bits_that_it_has_not_overwritten(how):
    @kernel()
    def mixing(X, Y):
        tile = T.alloc_shared((64,), "float32")
        bits = T.view(tile, (64,), "int32")
        if how == "a trip later":
            T.clear(bits)
            for _ in T.serial(2):
                T.copy(bits, Y[0, :])
                T.copy(X[0, :], tile)
        else:
            T.copy(X[0, :], tile)
            if how == "in part":
                T.clear(bits[:8])
            elif X[0, 0] > 9:
                T.clear(bits)
            T.copy(bits, Y[0, :])

    x, y = outcome(mixing)
    assert_equal(y[0, 8:], x[0, 8:].view(np.int32).astype(np.float32))
