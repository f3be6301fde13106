import math
from math import prod

import pytest

import tilegen.language as T
from benchmarks.movement.kernels.quantised import int4
from tests.passes.harness import (
    around,
    assert_same_meaning,
    gemm,
    kernel,
    meeting,
    outline,
)
from tilegen.hardware.targets import Threads
from tilegen.ir.effects import touched, writes
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import called, constant, loads_in
from tilegen.ir.nodes import For, Store
from tilegen.ir.walk import find
from tilegen.passes.nodes import RoleBarrier
from tilegen.passes.normalize.exponents import fuse_exponents
from tilegen.passes.normalize.predication import predicate_divergent_code
from tilegen.passes.normalize.private_fragments import make_fragments_private
from tilegen.passes.normalize.reinterpretation import place_reinterpreted_fragments
from tilegen.passes.normalize.role_barriers import join_role_barriers
from tilegen.passes.normalize.scratch_views import separate_scratch_views
from tilegen.passes.normalize.simplify import simplify
from tilegen.passes.normalize.split_k import split_k
from tilegen.passes.normalize.thread_groups import form_thread_groups


def test_simplify_inlines_indices_names_loaded_ones_and_drops_dead_branches():
    @kernel(threads=32, dtype="int32")
    def function(X, Y):
        row = T.get_thread_binding() * 2
        if row < 64:
            Y[row, 0] = X[X[row, 1], 0]
        else:
            Y[0, 0] = 1

    _, after = around(simplify, function)
    assert outline(after.body) == ["Let", "Store"]
    store = after.body[1]
    assert evaluate(store.indices[0], {after.kernel.thread: 5}) == 10
    assert len(loads_in(store.value)) == 1
    assert_same_meaning(function, after)


def test_form_thread_groups_takes_whole_warps_and_leaves_other_branches():
    @kernel()
    def function(X, Y):
        tx = T.get_thread_binding()
        if tx < 32:
            Y[0, tx] = 1
        else:
            Y[1, tx % 64] = 2
        if tx % 2 == 0:
            Y[2, tx // 2] = 3

    _, after = around(form_thread_groups, function)
    assert outline(after.body) == ["ThreadGroup", "ThreadGroup", "If"]
    assert [group.threads for group in after.body[:2]] == [Threads(0, 32), Threads(32, 96)]


def test_join_role_barriers_gives_a_reader_and_its_later_writer_one_barrier():
    _, after = around(join_role_barriers, meeting)
    assert outline(after.body) == ["Concurrent"]
    first, second = (list(map(constant, sync.args)) for sync in find(after.body, RoleBarrier))
    assert first == second and first[0] != 0 and first[1] == 64


def test_predicate_divergent_code_makes_room_for_a_barrier():
    @kernel()
    def function(X, Y):
        tx, tile = T.get_thread_binding(), T.alloc_shared((64,), "float32")
        if tx < 40:
            tile[tx] = X[0, tx]
            Y[0, tx] = tile[39 - tx]

    before, after = around(predicate_divergent_code, function)
    assert outline(before.body) == ["If"]
    assert outline(after.body) == ["Let", "If", "If"]
    assert_same_meaning(function, after)


def test_place_reinterpreted_fragments_moves_the_bits_to_shared_memory():
    @kernel()
    def function(X, Y):
        values = T.alloc_fragment((64, 64), "float32")
        T.copy(X, values)
        T.copy(T.view(values, dtype="int32"), Y)

    before, after = around(place_reinterpreted_fragments, function)
    assert {buffer.scope for buffer in touched(*before.body)} == {"global", "fragment"}
    assert {buffer.scope for buffer in touched(*after.body)} == {"global", "shared"}
    assert_same_meaning(function, after)


def test_split_k_shares_the_trips():
    before, after = around(split_k, gemm(128, 128, 64 * 10), split_k=4)
    assert list(map(constant, after.kernel.grid)) == [1, 1, 4]
    (loop,) = find(after.body, For)
    trips = [evaluate(loop.extent, {after.kernel.blocks[2]: part}) for part in range(4)]
    assert trips == [3, 3, 3, 1]
    assert after.shared_sum.piece and not before.shared_sum


@pytest.mark.parametrize(
    ("rows", "depth", "streams"),
    [(12, 8192, True), (11, 8192, False), (12, 256, False), (232, 8192, False)],
    ids=["1.1 waves", "one wave", "a short sum", "21.1 waves"],
)
def test_split_k_leaves_the_trips_open_only_where_a_thin_wave_costs(rows, depth, streams):
    _, after = around(split_k, gemm(128 * rows, 256 * 12, depth, block_N=256, threads=256))
    assert bool(after.shared_sum and after.shared_sum.stream) == streams


def test_split_k_counts_on_multicast_for_a_warpgroup_that_only_multiplies():
    _, after = around(split_k, gemm(1536, 3072, 8192, block_N=128, threads=128))
    assert after.shared_sum.stream


def test_fuse_exponents_scales_both_sides_of_the_difference_under_fast_math():
    @kernel(dtype="float16")
    def function(X, Y):
        tile, scores = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        peak = T.alloc_fragment((64,), "float32")
        T.gemm(tile, tile, scores, clear_accum=True)
        T.reduce_max(scores, peak, dim=1)
        for i, j in T.Parallel(64, 64):
            scores[i, j] = T.exp((scores[i, j] - peak[i]) * 0.125)

    _, after = around(fuse_exponents, function, fast_math=True)
    name, (difference,) = called(find(after.body, Store)[0].value)
    assert name == "exp2" and difference.a.b.value == difference.b.b.value
    assert math.isclose(difference.a.b.value, math.log2(math.e) / 8, rel_tol=1e-6)
    before, after = around(fuse_exponents, function)
    assert after is before


def test_make_fragments_private_takes_only_those_that_threads_contend_for():
    @kernel(threads=64)
    def function(X, Y):
        own, common = T.alloc_fragment((1,), "float32"), T.alloc_fragment((1,), "float32")
        tx = T.get_thread_binding()
        own[0], common[0] = X[0, tx], X[1, 0]
        Y[0, tx] = own[0] + common[0]

    _, after = around(make_fragments_private, function)
    scopes = {buffer.name: buffer.scope for buffer in writes(*after.body)}
    assert scopes == {"own": "local", "common": "fragment", "Y": "global"}


@pytest.mark.parametrize("passes_data", [False, True])
def test_separate_scratch_views_keeps_a_view_that_reads_its_base(passes_data):
    @kernel()
    def function(X, Y):
        tile = T.alloc_shared((32, 64), "float32")
        view = T.view(tile, (64, 32))
        T.copy(X[:32, :], tile)
        T.copy(tile, Y[32:, :])
        if not passes_data:
            T.copy(X[:, 32:], view)
        T.copy(view[:32, :], Y[:32, :32])

    _, after = around(separate_scratch_views, function)
    tiles = {buffer.root for buffer in touched(*after.body) if buffer.scope == "shared"}
    assert len(tiles) == (1 if passes_data else 2)
    assert_same_meaning(function, after)


def test_split_k_counts_two_places_for_a_warpgroup_that_expands_into_shared_memory():
    _, after = around(split_k, int4(16, 8192, 28672, 128, 16, 64, 128, 128, 3))
    assert prod(map(constant, after.kernel.grid)) == 2 * 8192 // 64
