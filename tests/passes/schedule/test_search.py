"""What every schedule that the search finds must have. No test pins a whole order."""

import pytest

import tilegen
import tilegen.language as T
from benchmarks.schedules.cases import CASES
from benchmarks.schedules.shuffler import shuffled
from tests.passes.harness import input_of, kernel
from tests.passes.schedule.programs import (
    BLACKWELL,
    FA3,
    HOPPER,
    TARGETS,
    attention,
    roles,
    rows_for,
    schedule_of,
    scheduled,
    stages,
)
from tilegen.ops.flash.forward import prefill
from tilegen.ops.flash.problem import Problem
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.schedule.costs import cost_of
from tilegen.passes.schedule.operations import Op
from tilegen.passes.schedule.scheduling import schedule_loops

each_target = pytest.mark.parametrize("target", TARGETS)


def test_a_value_costs_the_same_with_a_name():
    def cost(is_named):
        @kernel(shape=(64, 64))
        def function(X, Y):
            for i, j in T.Parallel(64, 64):
                if is_named:
                    x = X[i, j] * 3
                    Y[i, j] = T.exp2(x)
                else:
                    Y[i, j] = T.exp2(X[i, j] * 3)

        program = input_of(schedule_loops, function, fast_math=True)
        return cost_of(Op(program.body, "work"), program.block, program)

    assert cost(True) == cost(False)


@each_target
@pytest.mark.parametrize(
    "name", ["attention-documents", "backward-128", "gemm-gated", "gemm-scaled", "linear-gated"]
)
def test_the_order_of_independent_statements_does_not_change_the_schedule(name, target):
    function = CASES[name].function(target)
    written = schedule_of(function, target)
    for seed in range(2):
        assert schedule_of(shuffled(function, seed), target) == written


def test_hopper_multiplies_the_values_a_trip_late_and_in_turns():
    schedule = schedule_of(attention(), HOPPER)
    stage = stages(schedule)
    assert stage["mma out"] == stage["mma s"] + 1 and stage["load v"] == stage["load k"] + 1
    assert schedule.slices == 2 and set(roles(schedule).values()) == {"load", "compute"}


def test_blackwell_has_an_issuer_two_slices_and_the_weights_over_the_scores():
    schedule = schedule_of(attention(m=256), BLACKWELL)
    role = roles(schedule)
    assert [name for name in sorted(role) if role[name] == "mma"] == ["mma out", "mma s"]
    assert (schedule.slices, schedule.aliases) == (2, (("s", "p"),))


@each_target
def test_without_overlap_the_authors_order_stays(target):
    schedule = schedule_of(attention(m=rows_for(target)), target, overlap=False)
    pairs = zip(schedule.operations, schedule.lines[1:], strict=True)
    # Another role's pass over tensor memory stands where its last statement did.
    lines = [int(at.partition(":")[2]) for op, at in pairs if not op.name.startswith("update")]
    assert set(stages(schedule).values()) == {0} and lines == sorted(lines)


@each_target
def test_overlap_can_be_forced_on_a_short_loop(target):
    short = attention(keys=256, m=rows_for(target))
    assert set(stages(schedule_of(short, target)).values()) == {0}
    assert set(stages(schedule_of(short, target, overlap=True)).values()) == {0, 1}


@each_target
def test_without_ping_pong_there_is_one_slice(target):
    function = attention(m=rows_for(target), dim=64)
    assert [schedule_of(function, target, ping_pong=on).slices for on in (False, True)] == [1, 2]


@each_target
def test_without_warp_roles_the_authors_threads_do_everything(target):
    program = scheduled(attention(), target, warp_roles=False)
    assert set(roles(*program.schedules).values()) == {"compute"}
    assert not split_roles(program.body)[0]


@each_target
def test_tilelangs_order_and_stage_are_obeyed(target):
    schedule = schedule_of(attention(**FA3), target)
    own = [each for each in schedule.operations if each.role != "load"]
    late = [each.name for each in own if each.stage]
    assert own[0].name == "mma s" and [each.name for each in own[1 : 1 + len(late)]] == late
    assert late[0] in ("compute out", "update out") and late[-1] == "mma out"


def test_tilelangs_order_is_obeyed_where_it_is_slow_too():
    plain = FA3 | {"order": [-1, 0, 1, 2, -1, 3], "stage": [-1, 0, 0, 0, -1, 0]}
    schedule = schedule_of(attention(**plain), HOPPER)
    assert set(stages(schedule).values()) == {0} and schedule.operations[-1].name == "mma out"


def test_hoppers_order_is_set_aside_where_tensor_memory_cannot_hold_it():
    given, plain = attention(m=256, **FA3), attention(m=256)
    assert schedule_of(given, BLACKWELL) == schedule_of(plain, BLACKWELL)


@each_target
def test_an_order_that_breaks_a_dependence_is_set_aside_with_a_note(target):
    backwards = FA3 | {"order": [-1, 3, 2, 1, -1, 0], "stage": [-1, 0, 0, 0, -1, 0]}
    program = scheduled(attention(**backwards), target)
    assert list(program.schedules) == [schedule_of(attention(), target)]
    assert any("break a dependence" in note.text for note in program.notes)


def test_a_loop_that_its_loads_pace_still_overlaps_its_work():
    problem = Problem(16, 16, 128, 128, "float16", 0.1, True, 2048)
    tiles = {"block_M": 128, "block_N": 128, "stages": 2, "threads": 256}
    function = prefill.get_tir(problem=problem, **tiles)
    (schedule,) = tilegen.compile(function, prefill.out_idx, HOPPER, prefill.pass_configs).schedules
    assert schedule.slices == 2 and stages(schedule)["mma out"] == 1


def test_hoppers_warpgroups_take_turns_though_they_meet_in_each_trip():
    assert schedule_of(CASES["attention-lazy"].function(HOPPER), HOPPER).slices == 2


def test_one_issuer_adds_operands_from_shared_and_tensor_memory_to_one_sum():
    role = roles(schedule_of(CASES["linear"].function(BLACKWELL), BLACKWELL))
    assert {"write weights", "mma out #2"} <= role.keys() and role["mma out #2"] == "mma"
