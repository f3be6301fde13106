"""The passes for kernels that only stream, each by itself."""

import tilegen.language as T
from tests.passes.harness import around, assert_same_meaning, outline
from tilegen.ir.effects import accesses, touched
from tilegen.passes.normalize.streaming import (
    inline_single_trips,
    join_short_rows,
    keep_tiles_in_registers,
)


def test_keep_tiles_in_registers_leaves_a_tile_that_changes_hands():
    @T.prim_func
    def function(X: T.Tensor((8192, 32), "float32"), Y: T.Tensor((8192,), "float32")):
        with T.Kernel(256) as bx:
            own, turned, ahead = [T.alloc_shared((32, 32), "float32") for _ in [0, 1, 2]]
            T.copy(X[bx * 32, 0], turned)
            for i, j in T.Parallel(32, 32):
                own[i, j] = turned[j, i]
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k * 32, 0], ahead)
                T.copy(ahead, turned)
            T.reduce_sum(own, total := T.alloc_fragment((32,), "float32"))
            T.copy(total, Y[bx * 32])

    before, after = around(keep_tiles_in_registers, function)
    scopes = [[b.scope for b in touched(*p.body) if b.scope != "global"] for p in (before, after)]
    assert scopes == [["shared"] * 3 + ["fragment"], ["shared", "fragment"] * 2]


@T.prim_func
def swapped_pairs(X: T.Tensor((140, 8, 2), "int32"), Y: T.Tensor((140, 8, 2), "int32")):
    with T.Kernel(140, threads=32) as bx:
        for k in T.Pipelined(1, num_stages=2):
            for j in T.Parallel(8):
                Y[bx, j, 0] = X[bx, j, 1] + k
                Y[bx, j, 1] = X[bx, j - 1, 0]


def test_inline_single_trips():
    _, after = around(inline_single_trips, swapped_pairs)
    assert outline(after.body) == ["Parallel"]
    assert_same_meaning(swapped_pairs, after)


def test_join_short_rows_leaves_a_tensor_whose_row_may_be_outside():
    _, after = around(join_short_rows, swapped_pairs)
    shapes = {access.buffer.name: access.region.buffer.shape for access in accesses(*after.body)}
    assert shapes == {"X": (140, 8, 2), "Y": (140, 16)}
    assert_same_meaning(swapped_pairs, after)
