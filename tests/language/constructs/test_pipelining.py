"""What the arguments of `T.Pipelined` leave on the loop."""

from dataclasses import replace

import pytest

import tilegen.language as T
from tests.language.harness import refused, table, trace
from tilegen import Schedule
from tilegen.ir.nodes import For
from tilegen.ir.printer import show

SCHEDULE = Schedule([("a", "load"), ("b", "compute", 1)], depths={"a": 3, "b": 2})


def traced(**arguments):
    """A loop of four statements and a plain assignment."""

    def body(X):
        a, b = T.alloc_shared((8,), "float32"), T.alloc_fragment((8,), "float32")
        for k in T.Pipelined(4, **arguments):  # here
            T.copy(X[k, :], a)
            row = 7 - k
            T.copy(a, b)
            for i in T.Parallel(8):
                b[i] += 1
            T.copy(b, X[row, :])

    function, _ = trace(body, table(8, 8))
    (loop,) = (stmt for stmt in function.kernels[0].body if isinstance(stmt, For))
    return loop


def test_a_schedule_makes_the_loop_pipelined():
    assert traced(schedule=SCHEDULE).schedule is SCHEDULE
    assert traced(schedule=SCHEDULE).stages == 3
    assert traced(schedule=SCHEDULE, num_stages=2).stages == 2
    assert traced(schedule=replace(SCHEDULE, depths={})).stages == 1
    assert (traced(schedule=None).stages, traced().schedule) == (0, None)


def test_a_printed_schedule_can_be_pasted_into_a_kernel():
    def body(X):
        for k in T.Pipelined(
            4,
            schedule=Schedule(
                operations=[("a", "load", 0), ("b", "compute", 0)], depths={"a": 3, "b": 2}
            ).moved("b", stage=1),
        ):
            X[k] = 0

    assert trace(body, table(4))[0].kernels[0].body[0].schedule == SCHEDULE


@pytest.mark.parametrize("given", [(SCHEDULE,), repr(SCHEDULE), {"slices": 2}, Schedule, 0])
def test_anything_but_a_schedule_is_refused(given):
    with refused("must be a tilegen.Schedule", "kernel.schedules"):
        traced(schedule=given)


@pytest.mark.parametrize("name", ["order", "stage", "group"])
def test_a_loop_has_only_one_schedule(name):
    with refused(f"both `schedule` and `{name}`"):
        traced(schedule=SCHEDULE, **{name: [0, 1, 2, 3]})


def test_every_part_of_a_schedule_but_its_lines_is_in_the_cache_key():
    changes = [
        {},
        {"operations": SCHEDULE.operations[::-1]},
        {"operations": [("a", "load"), ("b", "compute", 0)]},
        {"operations": [("a", "load"), ("b", "assist", 1)]},
        {"operations": [("a\n", "load"), ("b", "compute", 1)]},
        {"roles": [("compute", 4, 200)]},
        {"depths": {"a": 3, "b": 1}},
        {"aliases": [("a", "b")]},
        {"slices": 2},
        {"prefetch": True},
    ]
    texts = [show(traced(schedule=replace(SCHEDULE, **change))) for change in changes]
    assert len(set(texts)) == len(changes)
    assert {text.count("\n") for text in texts} == {show(traced()).count("\n")}
    assert show(traced(schedule=replace(SCHEDULE, lines=["a.py:1"] * 3))) == texts[0]


@pytest.mark.parametrize(
    ("order", "stage", "group", "expected"),
    [
        ([3, 0, 1, 2], [0, 2, 2, 2], None, (3, (3, 0, 1, 2), (0, 2, 2, 2))),
        ([-1, 1, 2, 0], [-1, 0, 0, 1], None, (5, (-1, 1, 2, 0), (-1, 0, 0, 1))),
        ([-1, 1, 0], [-1, 0, 1], [[0], [1, 2], [3]], (5, (-1, 1, 2, 0), (-1, 0, 0, 1))),
        ([7, 3], [0, 1], [[1, 0], [2, 3]], (5, (2, 3, 0, 1), (0, 0, 1, 1))),
        ([-1, 0], [-1, 0], [[0, 1], [2, 3]], (5, (-1, -1, 0, 1), (-1, -1, 0, 0))),
    ],
)
def test_each_statement_gets_its_place_and_stage(order, stage, group, expected):
    loop = traced(num_stages=5, order=order, stage=stage, group=group)
    assert (loop.stages, loop.order, loop.stage) == expected


@pytest.mark.parametrize(
    ("order", "stage", "group"),
    [
        ([-1, 0, 1], [-1, 0, 0], None),
        ([-1, 0, 1, 2], [0, 0, 0, 0], None),
        ([-2, 0, 1, 2], [-2, 0, 0, 0], None),
        ([-1, 0, 0, 1], [-1, 0, 0, 0], None),
        ([0, 1], [0, 0], [[0], [1, 2]]),
        ([0, 1], [0, 0], [[0], [1, 2, 3, 4]]),
        ([0, 1], [0, 0], [[0, 1], [1, 2, 3]]),
        ([0, 1], [0], [[0], [1, 2, 3]]),
        ([0, 1], [0, 0], [0, 1]),
        ([0, "last"], [0, 0.5], [[0], [1, 2, 3]]),
        (None, None, [[0], [1, 2, 3]]),
    ],
)
def test_groups_and_producers_that_do_not_fit_are_ignored(order, stage, group):
    loop = traced(num_stages=2, order=order, stage=stage, group=group)
    assert (loop.stages, loop.order, loop.stage) == (2, None, None)


def test_a_plain_order_that_does_not_fit_is_refused():
    with refused("do not fit a body of 4 statements"):
        traced(order=[0, 1, 2], stage=[0, 0, 1])
    with refused("both `order` and `stage`"):
        traced(order=[0, 1, 2, 3])
