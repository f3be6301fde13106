"""TileLang's optional arguments either change no result, take effect, or are refused."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    blank,
    integers,
    on,
    on_both,
    refused,
    run,
    sass,
)

NO_BARRIERS = {"tl.disable_thread_storage_sync": True}


def by_rows(shape):
    return T.Fragment(shape, lambda *at: (at[-2], at[-1]))


@T.macro
def in_a_loop(X, tile):
    for i, j in T.Parallel(128, 8, annotations={"parallel_loop_layout": by_rows((128, 8))}):
        tile[i, j] = X[0, i, j]


LOADS = {
    "argument": lambda X, tile: T.copy(X[0, 0, 0], tile, loop_layout=by_rows((128, 8))),
    "unit dimension": lambda X, tile: T.copy(X, tile, loop_layout=by_rows((1, 128, 8))),
    "annotation": lambda X, tile: T.copy(
        X, tile, annotations={"parallel_loop_layout": by_rows((128, 8))}
    ),
    "loop": in_a_loop,
}


def own_rows(load):
    @T.prim_func
    def main(X: T.Tensor((1, 128, 8), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            tile, tx = T.alloc_shared((128, 8), "float32"), T.get_thread_binding()
            load(X, tile)
            Y[tx] = tile[tx, 0] + tile[tx, 7]

    return main


@on("sm_90a")
@pytest.mark.parametrize("load", LOADS)
def test_a_loop_layout_says_who_loads_what(load):
    x, y = integers((1, 128, 8), "float32"), blank(128)
    kernel = run(own_rows(LOADS[load]), x, y, pass_configs=NO_BARRIERS)
    assert_equal(y, x[0, :, 0] + x[0, :, 7])
    assert "BAR.SYNC" not in sass(kernel)


@on("sm_80")
@pytest.mark.filterwarnings("ignore::tilegen.PerformanceWarning")
def test_a_layout_that_cannot_be_kept_is_dropped_only_where_nothing_could_tell():
    def skewed(X, tile):
        layout = T.Fragment((128, 8), lambda i, j: ((i + j) % 128, j))
        T.copy(X, tile, loop_layout=layout)  # refused

    run(own_rows(skewed), x := integers((1, 128, 8), "float32"), y := blank(128))
    assert_equal(y, x[0, :, 0] + x[0, :, 7])
    with refused("which thread"):
        tilegen.compile(own_rows(skewed), pass_configs=NO_BARRIERS)


@on("sm_80")
def test_a_copy_with_a_layout_still_reads_before_it_writes():
    @T.prim_func
    def main(X: T.Tensor((129, 8), "float32")):
        with T.Kernel(1, threads=128):
            T.copy(X[:128, :], X[1:, :], loop_layout=by_rows((128, 8)))

    before = integers((129, 8), "float32")
    run(main, x := before.copy())
    assert_equal(x[1:], before[:-1])


@on("sm_90a")
def test_each_warp_may_issue_a_bulk_copy_of_its_own():
    @T.prim_func
    def main(X: T.Tensor((4, 32), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            warp, lane = T.get_warp_idx(), T.get_lane_idx()
            tile, landed = T.alloc_shared((4, 32), "float32"), T.alloc_barrier([32] * 4)
            row = 3 - warp
            T.tma_copy(X[row, :], tile[warp, :], barrier=landed[warp], leader_scope_threads=32)
            T.mbarrier_arrive(landed[warp])
            T.mbarrier_wait_parity(landed[warp], 0)
            Y[warp * 32 + lane] = tile[warp, lane]

    run(main, x := integers((4, 32), "float32"), y := blank(128), schedules=EVERY_SCHEDULE)
    assert_equal(y, x[::-1].ravel())


@on("sm_90a")
def test_annotations_that_spell_arguments():
    @T.prim_func
    def main(X: T.Tensor((8, 32), "float32"), Y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            tile, peak = T.alloc_shared((8, 32), "float32"), T.alloc_fragment((8,), "float32")
            for _ in T.Pipelined(2, num_stages=2, annotations={"a hint": 1}):
                T.copy(X, tile, annotations={"disable_tma": True, "coalesced_width": 4})
                T.reduce_max(tile, peak, annotations={"nan_propagate": True})
            for i in T.Parallel(8):
                T.atomic_add(Y[i], peak[i], annotations={"memory_order": 3})

    x = integers((8, 32), "float32")
    x[3, 5] = np.nan
    kernel = run(main, x, y := np.zeros(8, np.float32))
    assert_equal(y, x.max(1))
    assert "UTMALDG" not in sass(kernel) and "MEMBAR" in sass(kernel)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        (lambda X, a, c: T.copy(X, a, annotations={"cluster_mask": 3}), "cluster_mask"),  # refused
        (lambda X, a, c: T.copy(a, a, annotations={"dst_block": 0}), "dst_block"),  # refused
        (lambda X, a, c: T.gemm(a, a, c, annotations={"use_2cta": 1}), "use_2cta"),  # refused
        (lambda X, a, c: T.alloc_var("int32", scope="shared"), "each thread"),  # refused
    ],
)
def test_what_asks_for_another_operation_is_refused(statement, words):
    with refused(words):

        @T.prim_func
        def main(X: T.Tensor((64, 64), "float16")):
            with T.Kernel(1):
                a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                statement(X, a, c)

        tilegen.compile(main)


@on_both
def test_a_named_swizzle_is_the_one_that_an_address_sees():
    @T.prim_func
    def main(X: T.Tensor((8, 32), "int32"), Y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            tile, tx = T.alloc_shared((8, 32), "int32"), T.get_thread_binding()
            T.annotate_layout({tile: tilegen.layout.make_full_bank_swizzled_layout(tile)})
            T.copy(X, tile)
            code = ".reg .b32 at; add.s32 at, $1, $2; ld.shared.b32 $0, [at]"
            Y[tx] = T.ptx(code, T.ptx_in(tile), tx * 4, returns="int32")

    run(main, np.arange(256, dtype=np.int32).reshape(8, 32), y := blank(256, "int32"))
    place = np.arange(256)
    assert_equal(y, place ^ place // 32 * 4)


def test_keys_that_take_effect_or_are_refused():
    @T.prim_func
    def main(X: T.Tensor((2, 1024), "float32")):
        with T.Kernel(1):
            for row in [0, 1]:
                tile = T.alloc_shared((1024,), "float32")
                T.copy(X[row, :], tile)
                T.copy(tile, X[1 - row, :])

    def shared_bytes(configs):
        return tilegen.compile(main, None, "sm_80", configs).resources.shared_bytes

    assert shared_bytes({"tl.disable_vectorize_256": True}) == 4096
    assert shared_bytes({"tl.disable_shared_memory_reuse": True}) == 8192
    with pytest.raises(tilegen.CompileError, match="cannot run"):
        shared_bytes({"tirx.add_lower_pass": [(1, print)]})
