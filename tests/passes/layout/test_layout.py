import numpy as np

import tilegen.language as T
from tests.passes.harness import around, assert_same_meaning, attention, gemm, kernel, outline
from tilegen.ir.effects import reads, touched, writes
from tilegen.ir.nodes import For, Intrinsic
from tilegen.ir.walk import find
from tilegen.layout.core import OFFSET, TMEM_COLUMN, TMEM_LANE
from tilegen.passes.layout.conversions import insert_conversions
from tilegen.passes.layout.decomposition import decompose_tile_operations
from tilegen.passes.layout.inference import infer_layouts
from tilegen.passes.layout.live_ranges import split_live_ranges
from tilegen.passes.layout.placement import place_fragments
from tilegen.passes.layout.row_sums import defer_row_sums
from tilegen.passes.layout.swizzles import lay_out_shared
from tilegen.passes.layout.tensor_memory import lay_out_tensor_memory
from tilegen.passes.nodes import Fold, Mma


@kernel()
def symmetrised(X, Y):
    x = T.alloc_fragment((64, 64), "float32")
    T.copy(X, x)
    for i, j in T.Parallel(64, 64):
        Y[i, j] = x[i, j] + x[j, i]


def test_decompose_tile_operations_keeps_only_the_copies_that_tma_could_do():
    @kernel()
    def function(X, Y):
        same, narrow = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float16")
        T.copy(X, same)
        T.copy(same, narrow)
        T.copy(narrow, Y)

    _, after = around(decompose_tile_operations, function)
    assert outline(after.body) == ["Copy", "Parallel", "Parallel"]
    assert_same_meaning(function, after)


def test_split_live_ranges_renames_at_a_whole_overwrite_but_not_at_a_partial_one():
    @kernel()
    def function(X, Y):
        tile = T.alloc_shared((32, 64), "float32")
        T.copy(X[0, 0], tile)
        T.copy(tile, Y[32, 0])
        T.copy(X[32, 0], tile)
        T.copy(X[0:16, :], tile[0:16, :])
        T.copy(tile, Y[0, 0])

    _, after = around(split_live_ranges, function)
    tiles = [next(b for b in touched(stmt) if b.scope == "shared") for stmt in after.body]
    assert [tile is tiles[0] for tile in tiles] == [True, True, False, False, False]
    assert len(set(tiles)) == 2 and after.origin(tiles[-1]) is tiles[0]
    assert_same_meaning(function, after)


def test_lay_out_tensor_memory_gives_each_row_a_lane():
    @kernel(shape=(128, 32))
    def function(X, Y):
        tile = T.alloc_tmem((128, 32), "float32")
        T.copy(X, tile)
        T.copy(tile, Y)

    before, after = around(lay_out_tensor_memory, function, "sm_100a")
    (layout,) = after.layouts.values()
    assert not before.layouts and layout.locate(77, 9) == {TMEM_LANE: 77, TMEM_COLUMN: 9}


def test_infer_layouts_spreads_the_accumulators_layout_both_ways():
    _, after = around(infer_layouts, gemm())
    clear, _, store = after.body
    (mma,) = find(after.body, Mma)
    assert clear.layout == store.layout == after.homes[mma.c.buffer].layout == mma.plan.c.layout


def test_place_fragments_reads_a_transposed_element_from_shared_memory():
    _, after = around(place_fragments, symmetrised)
    (written,), (read,) = writes(after.body[0]), reads(after.body[1])
    assert (written.scope, read.scope) == ("fragment", "shared")
    assert after.placements[written].fragment is after.placements[read].fragment


def test_insert_conversions_fills_a_placement_before_it_is_read():
    before, after = around(insert_conversions, symmetrised)
    first, conversion, last = after.body
    assert (first, last) == before.body
    assert reads(conversion) == writes(first) and writes(conversion) == reads(last)
    assert_same_meaning(symmetrised, after)


def test_lay_out_shared_spreads_the_rows_of_an_ldmatrix_over_all_banks():
    _, after = around(lay_out_shared, gemm(), "sm_80")
    (mma,) = find(after.body, Mma)
    for tile in (mma.a.buffer, mma.b.buffer):
        offsets = after.layouts[tile].locate(np.arange(8), 0)[OFFSET]
        assert sorted(offsets * 2 % 128) == list(range(0, 128, 16))


def test_defer_row_sums_leaves_the_shuffles_until_after_the_loop():
    before, after = around(defer_row_sums, attention(), fast_math=True)
    assert [(f.kind, f.across_lanes) for f in find(after.body, Fold)] == [
        ("max", True),
        ("sum", False),
    ]
    (loop,) = find(after.body, For)
    assert not find(before.body, Intrinsic) and not find(loop.body, Intrinsic)
    distances = [shuffle.args[2].value for shuffle in find(after.body, Intrinsic)]
    assert distances == [1, 2], "four lanes share each row of an accumulator"
