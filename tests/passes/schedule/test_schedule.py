import pytest

import tilegen.language as T
from tests.passes.harness import around, attention, gemm, kernel, outline
from tilegen.hardware.targets import Threads
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import constant
from tilegen.ir.nodes import For, Intrinsic, Let
from tilegen.ir.walk import find
from tilegen.passes.analysis.statements import rings_in, split_roles
from tilegen.passes.nodes import AsyncLoop, Mma, MmaWait, RingStep
from tilegen.passes.schedule.clears import fold_clears
from tilegen.passes.schedule.loads import plan_loads
from tilegen.passes.schedule.loop_rotation import split_and_rotate_loops
from tilegen.passes.schedule.mma_waits import place_mma_waits
from tilegen.passes.schedule.mma_warp import add_mma_warp
from tilegen.passes.schedule.ping_pong import ping_pong_warpgroups
from tilegen.passes.schedule.register_prefetch import prefetch_operands
from tilegen.passes.schedule.rings import merge_rings
from tilegen.passes.schedule.software_pipelining import pipeline_loads
from tilegen.passes.schedule.tile_ping_pong import ping_pong_tiles
from tilegen.passes.schedule.warp_specialization import specialize_warps


def main_loops(program):
    """The author's threads' loops that hold MMAs themselves."""
    loops = find(split_roles(program.body)[1], For)
    return [loop for loop in loops if "Mma" in outline(loop.body)]


@pytest.mark.parametrize(("target", "role"), [("sm_80", "consumer"), ("sm_90a", "producer")])
def test_plan_loads_chooses_a_role_and_changes_no_statement(target, role):
    before, after = around(plan_loads, gemm(stages=4), target)
    planned = [(load.tile.name, load.role, load.depth, bool(load.tma)) for load in after.loads]
    assert planned == [(name, role, 4, role == "producer") for name in "ab"]
    assert after.body == before.body and not before.loads


def test_specialize_warps_puts_each_side_of_the_ring_in_its_role():
    _, after = around(specialize_warps, gemm(threads=256))
    ((loop,),) = (role.body for role in split_roles(after.body)[0])
    assert outline(loop.body) == ["acquire", "BulkCopy", "BulkCopy", "commit"]
    assert [outline(loop.body) for loop in main_loops(after)] == [["wait", "Mma", "release"]]
    (ring,) = rings_in(after.body)
    assert (ring.full.arrivals, ring.empty.arrivals) == ((1, 1, 1), (8, 8, 8))


def test_pipeline_loads_issues_each_trips_loads_two_trips_early():
    _, after = around(pipeline_loads, gemm(stages=3), "sm_80")
    prologue, loop = find(after.body, For)
    assert constant(prologue.extent) == 2 and len(find(prologue.body, AsyncLoop)) == 2
    assert outline(loop.body) == ["wait", "Barrier", "If", "commit", "Mma"]
    (ahead,) = find(loop.body, Let)
    assert evaluate(ahead.value, {loop.var: 5}) == 7 and not after.loads


def test_merge_rings_gives_two_loops_over_one_tile_one_ring():
    @kernel(dtype="float16", shape=(512, 64))
    def function(X, Y):
        tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.clear(total)
        for start in [0, 256]:
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[start + k * 64, 0], tile)
                T.gemm(tile, tile, total)
        T.copy(total, Y[0, 0])

    before, after = around(merge_rings, function)
    assert (len(rings_in(before.body)), len(rings_in(after.body))) == (2, 1)
    assert len({mma.a.buffer for mma in find(after.body, Mma)}) == 1


def test_split_and_rotate_loops_makes_the_two_mmas_neighbours():
    before, after = around(split_and_rotate_loops, attention())
    (old,), (new,) = main_loops(before), main_loops(after)
    assert (constant(old.extent), constant(new.extent)) == (16, 15)
    assert outline(new.body)[1:7] == ["wait", "Mma", "release"] * 2
    assert len(find(after.body, Mma)) == 4, "one more before the loop, and one after it"


def test_split_and_rotate_loops_leaves_the_mask_to_the_diagonal():
    _, after = around(split_and_rotate_loops, attention(causal=True), overlap=False)
    values = {after.kernel.blocks[0]: 3}
    for name in (stmt for stmt in after.body if isinstance(stmt, Let)):
        values[name.var] = evaluate(name.value, values)
    # Rows 384 to 511 see all of the first 6 tiles of 64 keys, and a part of the next 2.
    assert [evaluate(loop.extent, values) for loop in main_loops(after)] == [6, 2]


@pytest.mark.parametrize(("K", "first"), [(512, "For"), (T.dynamic("K") * 64, "If")])
def test_fold_clears_keeps_the_zeros_only_for_a_loop_with_no_trips(K, first):
    _, after = around(fold_clears, gemm(K=K))
    assert outline(split_roles(after.body)[1])[0] == first
    (loop,), (mma,) = main_loops(after), find(after.body, Mma)
    assert [evaluate(mma.clear, {loop.var: k}) for k in range(3)] == [True, False, False]


def test_prefetch_operands_multiplies_from_registers_in_steps():
    _, after = around(prefetch_operands, gemm(block_K=64), "sm_80")
    (loop,) = main_loops(after)
    steps = find(loop.body, Mma)
    assert [(mma.plan.k, mma.a.buffer.scope) for mma in steps] == [(16, "fragment")] * 4
    assert after.body[after.body.index(loop) + 1] is steps[0], "the last step ends after the loop"


def test_add_mma_warp_leaves_the_authors_threads_the_epilogue():
    _, after = around(add_mma_warp, gemm(), "sm_100a")
    (_, issuer), epilogue = split_roles(after.body)
    assert outline(issuer.body) == ["acquire", "For", "commit"]
    assert outline(epilogue) == ["wait", "Transfer", "release", "Parallel"]
    assert epilogue[0].ring is issuer.body[0].ring and epilogue[0].ring.depth == 2


def test_place_mma_waits_keeps_one_wgmma_in_flight_and_releases_a_trip_later():
    _, after = around(place_mma_waits, gemm())
    (loop,) = main_loops(after)
    assert outline(loop.body) == ["wait", "Mma", "MmaWait", "If"]
    assert outline(loop.body[-1].then) == ["release"]
    assert [wait.pending for wait in find(after.body, MmaWait)] == [1, 0]


def test_ping_pong_tiles_doubles_the_consumers_and_not_the_rings():
    before, after = around(ping_pong_tiles, gemm(4096, 4096), ping_pong=True)
    groups = split_roles(after.body)[1]
    assert [group.threads for group in groups] == [Threads(0, 128), Threads(128, 128)]
    assert (before.kernel.threads, after.kernel.threads) == (128, 256)
    assert rings_in(after.body) == rings_in(before.body)
    assert all("skip" in outline(find(group.body, RingStep)) for group in groups)


def test_ping_pong_warpgroups_passes_the_turn_to_the_other_group():
    _, after = around(ping_pong_warpgroups, attention(128, block_N=128))
    (loop,) = main_loops(after)
    wait, arrive = find(loop.body, Intrinsic)
    assert (wait.name, arrive.name) == ("sync_threads", "named_arrive")
    turn = loop.body[loop.body.index(wait) : loop.body.index(arrive)]
    assert outline(turn).count("Mma") == 2 and "MmaWait" not in outline(turn)
    numbers = [
        [evaluate(stmt.args[0], {after.kernel.thread: thread}) for stmt in (wait, arrive)]
        for thread in (0, 128)
    ]
    assert numbers[0] == numbers[1][::-1] != numbers[1]
