from itertools import chain, product, takewhile
from math import prod

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from benchmarks.movement.cases import CASES
from tests.passes.harness import around, attention, gemm, outline
from tilegen.hardware.targets import Threads, find_target
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import const, constant, variable
from tilegen.ir.nodes import Let
from tilegen.ir.walk import find
from tilegen.passes.analysis.statements import rings_in, split_roles
from tilegen.passes.analysis.waves import streaming
from tilegen.passes.grid.join import join_sums
from tilegen.passes.grid.next_tile import load_next_tile_ahead
from tilegen.passes.grid.plan import plan_grid
from tilegen.passes.grid.residency import plan_residency
from tilegen.passes.grid.stream_k import StreamDeal
from tilegen.passes.grid.tile_order import deal
from tilegen.passes.grid.tile_ping_pong import ping_pong_tiles
from tilegen.passes.grid.tile_scheduler import schedule_tiles
from tilegen.passes.nodes import BulkCopy, RingStep, TileLoop
from tilegen.passes.plans import GridPlan, Stream, StreamCosts

HOPPER = find_target("sm_90a")


def test_plan_grid_leaves_one_wave_alone():
    before, after = around(plan_grid, gemm())
    assert (after.grid.cluster, after.grid.persistent, after.grid.panel) == ((1, 1, 1), False, 0)
    assert after.body == before.body


def test_plan_grid_multicasts_the_larger_tile_in_halves():
    _, after = around(plan_grid, gemm(4096, 4096, block_N=256, threads=256))
    assert (after.grid.cluster, after.grid.persistent) == ((1, 2, 1), True)
    a, b = find(after.body, BulkCopy)
    assert (a.multicast, constant(b.multicast)) == (None, 0b11)
    assert (prod(a.src.extents), prod(b.src.extents)) == (128 * 64, 64 * 256 // 2)


def test_plan_grid_starts_with_the_longest_tiles():
    _, after = around(plan_grid, attention(causal=True))
    assert after.grid.longest == "last" and not after.grid.persistent


def growing_sums(rows, columns, trips):
    """Block (x, y) adds up `trips(x, Lengths)` products."""

    @T.prim_func
    def sums(
        A: T.Tensor((columns, 8192, 64), "float16"),
        Lengths: T.Tensor((rows,), "int32"),
        C: T.Tensor((columns, rows * 128, 128), "float16"),
    ):
        with T.Kernel(rows, columns, threads=256) as (x, y):
            a = T.alloc_shared((128, 64), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            T.clear(c)
            for k in T.Pipelined(trips(x, Lengths), num_stages=2):
                T.copy(A[y, k * 128, 0], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C[y, x * 128, 0])

    return sums


@pytest.mark.parametrize(
    ("trips", "longest", "paired"),
    [
        pytest.param(lambda x, _: x + 1, "last", True, id="growing"),
        pytest.param(lambda x, _: 32 - x, "first", True, id="shrinking"),
        pytest.param(lambda x, _: 1 + x // 31 * 900, "last", False, id="one long tile"),
        pytest.param(lambda x, given: T.min(x + 1, given[x]), "last", False, id="from data"),
        pytest.param(lambda x, given: given[x], None, False, id="only from data"),
    ],
)
def test_plan_grid_queues_uneven_tiles_unless_pairs_balance_them(trips, longest, paired):
    _, after = around(plan_grid, growing_sums(32, 50, trips))
    assert after.grid.persistent and after.grid.longest == longest
    assert (after.grid.paired, after.grid.queued) == (paired, not paired)


def test_plan_grid_queues_groups_even_if_two_blocks_share_a_multiprocessor():
    function = CASES["gemm-grouped"].function("sm_90a", block_N=128, threads=128, stages=3)
    assert around(plan_grid, function)[1].grid.queued


def tiles_by_worker(plan, extents, workers):
    worker, wave = variable("worker"), variable("wave")
    share = deal(plan, [const(extent) for extent in extents], worker, const(workers), wave)
    for number in range(workers):
        values = {worker: number}
        values[wave] = np.arange(evaluate(share.waves, values))
        for var, value in share.names.items():
            values[var] = evaluate(value, values)
            assert np.all(values[var] >= 0)
        places = (evaluate(place, values) + 0 * values[wave] for place in share.places)
        yield list(zip(*places, strict=True))


def in_pairs(height, along=0):
    return GridPlan((1, 1, 1), variable("rank"), True, 1 + height % 2, along, "last", paired=True)


@pytest.mark.parametrize("along", [0, 1, 2])
def test_pairs_cover_every_tile_once(along):
    for extents in product([1, 4, 7], [1, 2, 5], [1, 3]):
        for workers in {min(count, prod(extents)) for count in (1, 2, 5, 8)}:
            dealt = tiles_by_worker(in_pairs(extents[along], along), extents, workers)
            assert sorted(chain(*dealt)) == list(product(*map(range, extents)))


@pytest.mark.parametrize(("height", "columns"), [(4, 256), (9, 130), (32, 17), (63, 40)])
def test_pairs_leave_no_worker_much_more_than_its_share(height, columns):
    dealt = tiles_by_worker(in_pairs(height), (height, columns, 1), 132)
    work = [sum(x + 1 for x, _, _ in tiles) for tiles in dealt]
    assert max(work) <= np.mean(work) + 1 + height / 4


@pytest.mark.parametrize(("size", "blocks"), [(4096, 2), (1024, 1)])
def test_plan_grid_pairs_up_waves_of_small_tiles_that_would_wait_for_l2(size, blocks):
    _, after = around(plan_grid, gemm(size, size, block_M=128, block_N=128, threads=128))
    assert prod(after.grid.cluster) == blocks


def test_plan_residency_spares_what_a_persistent_blocks_rings_leave():
    _, after = around(plan_residency, gemm(4096, 4096, block_N=256, threads=256))
    rings, mbarriers = 3 * (128 + 256) * 64 * 2, 6 * 8
    assert after.grid.spare_bytes == 227 * 1024 - rings - mbarriers


@pytest.mark.parametrize("panel", [0, 2, 3])
def test_schedule_tiles_visits_every_tile_once(panel):
    before, after = around(schedule_tiles, gemm(128 * 5, 128 * 7), persistent=True, panel=panel)
    consumer, visited = split_roles(after.body)[1], []
    (loop,) = find(consumer, TileLoop)
    for worker in range(4):
        values = {after.kernel.blocks[0]: worker, after.workers: 4}
        values[loop.var] = np.arange(evaluate(loop.extent, values))
        for name in takewhile(lambda name: name.var.name != "warp", find(consumer, Let)):
            values[name.var] = evaluate(name.value, values)
        visited += zip(*(values[index] for index in before.kernel.blocks[:2]), strict=True)
    assert sorted(visited) == list(product(range(7), range(5)))


@pytest.mark.parametrize(("trips", "resident"), [(2, 1), (3, 2), (40, 1)])
def test_stream_k_deals_each_trip_once_and_gives_each_piece_a_slot_of_its_own(trips, resident):
    tiles, places, worker, wave = (variable(name) for name in ("tiles", "places", "worker", "wave"))
    stream = Stream(const(trips), variable("first"), variable("count"), StreamCosts(), 1)
    chosen = streaming(tiles, const(trips), places, places * resident, stream.costs, HOPPER)
    share = StreamDeal(stream, tiles, chosen, worker, wave)
    piece = share.piece(1, const(0), chosen.workers)
    for sizes in product([1, 2, 4, 6, 9, 12, 23], [1, 5, 6]):
        values, taken, slots = dict(zip((tiles, places), sizes, strict=True)), [], []
        for number in range(evaluate(chosen.workers, values)):
            values[worker] = number
            for var, value in share.constants.items():
                values[var] = evaluate(value, values)
            for turn in range(evaluate(share.waves, values)):
                values[wave] = turn
                for var, value in share.names.items():
                    values[var] = evaluate(value, values)
                run = range(values[stream.first], values[stream.first] + values[stream.count])
                taken += [(values[share.tile], trip) for trip in run]
                assert run
                if evaluate(piece.is_part, values):
                    own = values | {piece.nth: evaluate(piece.number, values)}
                    slots.append(int(evaluate(piece.slot, own)))
        assert sorted(taken) == list(product(range(sizes[0]), range(trips)))
        assert len(set(slots)) == len(slots)
        assert all(0 <= slot < evaluate(piece.slots, values) for slot in slots)


def test_join_sums_lets_a_block_that_skips_the_epilogue_free_its_accumulator():
    before, after = around(join_sums, gemm(128, 128, 640), "sm_100a", split_k=4)
    assert not before.workspaces
    assert [zeroed for _, zeroed in after.workspaces] == [False, True]
    *_, last = split_roles(after.body)[1]
    assert [step.step for step in last.otherwise] == ["release"]


def test_ping_pong_tiles_doubles_the_consumers_and_not_the_rings():
    before, after = around(ping_pong_tiles, gemm(4096, 4096), ping_pong=True)
    groups = split_roles(after.body)[1]
    assert [group.threads for group in groups] == [Threads(0, 128), Threads(128, 128)]
    assert (before.kernel.threads, after.kernel.threads) == (128, 256)
    assert rings_in(after.body) == rings_in(before.body)
    assert all("skip" in outline(find(group.body, RingStep)) for group in groups)


@pytest.mark.parametrize(("dim", "depth"), [(128, 2), (256, 1)])
def test_load_next_tile_ahead_takes_only_spare_memory(dim, depth):
    tiles = {"block_M": 128, "block_N": 64, "stages": 2, "threads": 256}
    _, after = around(load_next_tile_ahead, attention(dim, **tiles), persistent=True)
    depths = {ring.tiles[0].name: ring.depth for ring in rings_in(after.body)}
    assert depths == {"q": depth, "k": 2, "v": 2}


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_an_even_number_of_blocks_pair_up_though_they_first_read_their_output(target, monkeypatch):
    @T.prim_func
    def add(
        A: T.Tensor((512, 320), "float16"),
        B: T.Tensor((320, 256), "float16"),
        C: T.Tensor((512, 256), "float32"),
    ):
        with T.Kernel(2, 4, threads=256) as (x, y):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            T.copy(C[y * 128, x * 128], c)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[y * 128, k * 64], a)
                T.copy(B[k * 64, x * 128], b)
                T.gemm(a, b, c)
            T.copy(c, C[y * 128, x * 128])

    monkeypatch.setenv("TILEGEN_SIM_SMS", "4")
    options = {"tilegen.cluster": 2, "tilegen.persistent": True}
    kernel, random = tilegen.compile(add, None, target, options), np.random.default_rng(0)
    a, b, c = (random.integers(-2, 3, p.shape).astype(p.dtype) for p in kernel.program.parameters)
    expected = c + a.astype(float) @ b
    kernel(a, b, c)
    assert prod(kernel.bind(a, b, c)[0].cluster) == 2
    np.testing.assert_array_equal(c, expected)
