import pytest

import tilegen.language as T
from benchmarks.movement.cases import CASES
from tests.passes.harness import around, attention, gemm, kernel, outline
from tilegen.ir.effects import touched
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import constant
from tilegen.ir.nodes import For, Let
from tilegen.ir.walk import find
from tilegen.passes.analysis.statements import rings_in, split_roles
from tilegen.passes.nodes import AsyncLoop, Mma, MmaWait, Turn
from tilegen.passes.schedule.clears import fold_clears
from tilegen.passes.schedule.k_steps import prefetch_operands
from tilegen.passes.schedule.loads import plan_loads
from tilegen.passes.schedule.masks import split_at_masks
from tilegen.passes.schedule.mma_waits import place_mma_waits
from tilegen.passes.schedule.polynomials import share_exponentials
from tilegen.passes.schedule.rings import merge_rings
from tilegen.passes.schedule.scheduling import schedule_loops
from tilegen.passes.schedule.software_pipelining import pipeline_loads
from tilegen.passes.schedule.tables import read_tables_ahead


def main_loops(program):
    """The author's threads' loops that hold MMAs themselves."""
    loops = find(split_roles(program.body)[1], For)
    return [loop for loop in loops if "Mma" in outline(loop.body)]


@pytest.mark.parametrize(("target", "role"), [("sm_80", "consumer"), ("sm_90a", "producer")])
def test_plan_loads_chooses_a_role_and_changes_no_statement(target, role):
    before, after = around(plan_loads, gemm(stages=4), target)
    planned = [(load.tile.name, load.role, load.depth, load.is_bulk) for load in after.loads]
    assert planned == [(name, role, 4, role == "producer") for name in "ab"]
    assert after.body == before.body and not before.loads


@pytest.mark.parametrize(("name", "reads"), [("gathered-gemm", 0), ("paged-256-by-pages", 2)])
def test_read_tables_ahead_leaves_no_read_between_a_slots_acquire_and_its_commit(name, reads):
    def in_a_trip(program):
        loader = split_roles(program.body)[0][0]
        (loop,) = (loop for loop in find(loader.body, For) if loop.stages)
        tables = ("Rows", "Table")
        return [
            any(b.scope == "global" and b.name in tables for b in touched(stmt)) or step
            for stmt, step in zip(loop.body, outline(loop.body), strict=True)
        ]

    before, after = map(in_a_trip, around(read_tables_ahead, CASES[name].function("sm_90a")))
    assert True in before[before.index("acquire") : before.index("commit")]
    assert True not in after[after.index("acquire") : after.index("commit")]
    assert after.count(True) >= reads
    assert reads or True not in after


def test_schedule_loops_puts_each_side_of_the_ring_in_its_role():
    _, after = around(schedule_loops, gemm(threads=256))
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


def test_schedule_loops_makes_the_two_mmas_neighbours():
    before, after = around(schedule_loops, attention())
    (old,), (new,) = main_loops(before), main_loops(after)
    assert (constant(old.extent), constant(new.extent)) == (16, 15)
    steps = [stmt for stmt in new.body if not isinstance(stmt, Let | Turn)]
    assert outline(steps)[:6] == ["wait", "Mma", "release"] * 2
    assert len(find(after.body, Mma)) == 4, "one more before the loop, and one after it"


def test_split_at_masks_leaves_the_mask_to_the_diagonal():
    _, after = around(split_at_masks, attention(causal=True), overlap=False)
    values = {after.kernel.blocks[0]: 3}
    for name in (stmt for stmt in after.body if isinstance(stmt, Let)):
        values[name.var] = evaluate(name.value, values)
    # Rows 384 to 511 see all of the first 6 tiles of 64 keys, and a part of the next 2.
    assert [evaluate(loop.extent, values) for loop in main_loops(after)] == [6, 2]


@pytest.mark.parametrize(("K", "first"), [(512, "For"), (T.dynamic("K") * 64, "If")])
def test_fold_clears_keeps_the_zeros_only_for_a_loop_with_no_trips(K, first):
    _, after = around(fold_clears, gemm(K=K))
    assert outline(after.body)[0] == first
    (loop,), (mma,) = main_loops(after), find(after.body, Mma)
    assert [evaluate(mma.clear, {loop.var: k}) for k in range(3)] == [True, False, False]


def test_prefetch_operands_multiplies_from_registers_in_steps():
    _, after = around(prefetch_operands, gemm(block_K=64), "sm_80")
    (loop,) = main_loops(after)
    steps = find(loop.body, Mma)
    assert [(mma.plan.k, mma.a.buffer.scope) for mma in steps] == [(16, "fragment")] * 4
    assert after.body[after.body.index(loop) + 1] is steps[0], "the last step ends after the loop"


def test_schedule_loops_leaves_the_authors_threads_the_epilogue():
    _, after = around(schedule_loops, gemm(), "sm_100a")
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


def test_schedule_loops_passes_the_turn_to_the_other_group():
    _, after = around(schedule_loops, attention(128, block_N=128))
    (loop,) = main_loops(after)
    taking, passing = find(loop.body, Turn)
    turn = loop.body[loop.body.index(taking) : loop.body.index(passing)]
    assert taking.takes and not passing.takes and outline(turn).count("Mma") == 2


@pytest.mark.parametrize(
    ("target", "fast_math", "shares"),
    [("sm_100a", True, True), ("sm_100a", False, False), ("sm_90a", True, False)],
)
def test_share_exponentials_needs_fast_math_and_a_slow_mufu(target, fast_math, shares):
    @kernel(dtype="float16")
    def powers(X, Y):
        for i, j in T.Parallel(64, 64):
            Y[i, j] = T.exp2(T.cast(X[i, j], "float32"))

    _, after = around(share_exponentials, powers, target, fast_math=fast_math)
    assert ("polynomials" in after.applied) == shares
