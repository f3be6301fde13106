"""`Schedule` as a value: what makes one, how it prints, and how it is edited."""

import ast
import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from tilegen import ArgumentError, Schedule
from tilegen.errors import Span

ATTENTION = Schedule(
    operations=[("k", "load"), ("s", "mma"), ("p", "compute"), ("o", "mma", 1)],
    roles=[("compute", 8, 232), ("load", 1, 24), ("mma", 1, 24)],
    depths={"s": 2, "k": 3},
    aliases=[["s", "p"]],
    slices=2,
    lines=[f"attention.py:{line}" for line in range(20, 25)],
)
ODD = ["a\nimport os", "a\rb\x0c", "'\"\\", "größe\u2028", "\udcff\0", "{x} # )"]


def names(schedule):
    return "".join(operation.name for operation in schedule.operations)


@pytest.mark.parametrize(
    "schedule",
    [
        ATTENTION,
        Schedule([]),
        Schedule([("c", "compute")], aliases=[["c"]], prefetch=True),
        Schedule([(name, "load") for name in ODD], depths=dict.fromkeys(ODD, 2), aliases=[ODD]),
        Schedule([(np.str_("a"), "load", np.int64(1))], depths={"a": np.int32(2)}),
    ],
)
def test_it_prints_as_the_python_that_makes_it(schedule):
    assert eval(repr(schedule), {"Schedule": Schedule}) == schedule
    assert pickle.loads(pickle.dumps(schedule)) == schedule


def test_each_operation_is_printed_with_its_line():
    first, _, *rows = repr(ATTENTION).splitlines()
    assert first.endswith("# attention.py:20")
    assert "'p'" in rows[2] and rows[2].endswith("# attention.py:23")


@pytest.mark.parametrize("file", ODD)
def test_an_odd_file_name_stays_in_its_comment(file):
    bare = repr(replace(ATTENTION, lines=()))
    for place in (file, str(Span(file, 3))):
        text = repr(replace(ATTENTION, lines=[place] * 5))
        assert ast.dump(ast.parse(text.encode())) == ast.dump(ast.parse(bare))
        assert len(text.splitlines()) == len(bare.splitlines())


def test_it_is_a_frozen_value_of_which_the_lines_are_no_part():
    same = replace(ATTENTION, depths=[("k", 3), ("s", 2)], lines=())
    assert len({ATTENTION, same, replace(same, slices=1)}) == 2
    with pytest.raises(FrozenInstanceError):
        ATTENTION.slices = 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"operations": None}, "None cannot be operations"),
        ({"operations": {("a", "load")}}, "cannot be operations"),
        ({"operations": ("a", "load")}, "'a' cannot be an operation's name, role and stage"),
        ({"operations": [("a", "load", 0, 0)]}, "name, role and stage"),
        ({"operations": [(3, "load")]}, "3 cannot be a name"),
        ({"operations": [("a", "producer")]}, "no role 'producer'"),
        ({"operations": [("a", "load", -1)]}, "the stage of 'a' is -1"),
        ({"operations": [("a", "load", 1.0)]}, "the stage of 'a' is 1.0"),
        ({"roles": [("load", 1)]}, "name, warps and registers"),
        ({"roles": [("load", 0, 24)]}, "warps of 'load' is 0"),
        ({"roles": [(["load"], 1, 24)]}, "no role"),
        ({"roles": [("load", 1, 24), ("load", 1, 40)]}, "listed twice"),
        ({"depths": 2}, "2 cannot be depths"),
        ({"depths": {"k": 0}}, "the depth of 'k' is 0"),
        ({"depths": {"k": 1, 2: 1}}, "2 cannot be a name"),
        ({"aliases": ["acc", "p"]}, "'acc' cannot be a group of aliases"),
        ({"slices": True}, "slices is True"),
        ({"prefetch": "no"}, "prefetch is 'no'"),
        ({"lines": [20]}, "20 cannot be"),
    ],
)
def test_bad_input_is_named_with_a_remedy(fields, message):
    with pytest.raises(ArgumentError, match=message) as caught:
        replace(ATTENTION, **fields)
    assert "\n" in caught.value.message


def test_an_operation_can_be_moved():
    assert names(ATTENTION.moved("o", before="s")) == "kosp"
    assert names(ATTENTION.moved("k", after="p")) == "spko"
    assert ATTENTION.moved("p", before="p") == ATTENTION.moved("p", after="p") == ATTENTION
    assert ATTENTION.moved("o", stage=0).operations[3] == ("o", "mma", 0)
    assert ATTENTION.moved("o", role="compute").roles == ATTENTION.roles
    # The registers were shared out among other roles.
    assert ATTENTION.moved("p", role="assist").roles == ()
    with pytest.raises(ArgumentError, match=r"no operation 'q'\n.*k, s, p, o"):
        ATTENTION.moved("k", after="q")
    with pytest.raises(ArgumentError, match="not both"):
        ATTENTION.moved("k", before="s", after="p")
