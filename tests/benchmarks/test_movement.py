"""The benchmark of data movement: its cases can be traced, and its verdicts bite."""

from dataclasses import replace

from benchmarks.movement import shares
from benchmarks.movement.__main__ import main
from benchmarks.movement.cases import CASES
from benchmarks.movement.goals import Case, Goal
from benchmarks.schedules import cases as schedule_cases


def test_every_case_can_be_traced_and_names_a_known_case():
    for case in CASES.values():
        assert case.function(next(iter(case.tiles)), small=True).kernels
        assert set(case.goals) <= set(case.tiles)
        assert {goal.like for goal in case.goals.values()} <= {None, *CASES, *schedule_cases.CASES}


def test_both_parts_run(capsys):
    assert main(["--only", "^rms-norm$", "--target", "sm_90a"]) == 0
    assert capsys.readouterr().out.count("1 of 1 rows pass") == 2


def test_each_goal_can_be_missed():
    gemm = Case(**vars(schedule_cases.CASES["gemm"]))
    hopper, ampere = (shares.Result(gemm, target) for target in ("sm_90a", "sm_80"))

    def met(result, **goal):
        return all(dict(shares.conditions(Goal(**goal), result, lambda _: hopper)).values())

    assert met(hopper, only_multiplies=True) and not met(ampere, only_multiplies=True)
    assert met(hopper, like="gemm") and not met(ampere, like="gemm")
    assert met(hopper, peak=0.8) and not met(hopper, peak=1.0) and not met(hopper, dram=0.85)
    trip = 2 * 128 * 256 * 64
    assert met(hopper, instructions=100, step_flops=trip)
    assert not met(hopper, instructions=100, step_flops=8 * trip)
    assert not met(hopper, hidden=0.5)
    ampere.case = replace(gemm, count_flops=lambda **sizes: 8 * gemm.flops)
    assert met(ampere, like="gemm", per_flop=True)
