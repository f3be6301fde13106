"""Each way in which an edited schedule can be wrong is refused, with the edge or the sum."""

import functools
import re
from dataclasses import replace

import pytest

from tests.kernels.harness import refused
from tests.passes.schedule.programs import BLACKWELL, HOPPER, attention, rows_for, schedule_of
from tilegen import CompileError


@functools.cache
def written(target, **tile):
    """The author's order, in one stage, which does not change as the search does."""
    return schedule_of(attention(m=rows_for(target), **tile), target, overlap=False)


def refusal(target, schedule, **tile):
    with pytest.raises(CompileError) as caught:
        schedule_of(attention(m=rows_for(target), schedule=schedule, **tile), target)
    assert "\n" in caught.value.message, "there is no remedy"
    return caught.value.message


def rotated(schedule):
    return schedule.moved("load v", stage=1, after="mma s").moved(
        "mma out", stage=1, after="load v"
    )


def assert_adds_up(message, least):
    terms, total = re.search(r"(\d+ (?:for|x) .*) = (\d+)", message).groups()
    parts = [term.split() for term in terms.split(" + ")]
    sizes = [int(words[0]) * (int(words[2]) if words[1] == "x" else 1) for words in parts]
    assert sum(sizes) == int(total) > least


def test_a_valid_edit_is_taken_as_it_is():
    edited = rotated(written(HOPPER))
    assert schedule_of(attention(schedule=edited), HOPPER) == edited


def test_the_error_is_at_the_loop():
    with refused("this schedule cannot run"):
        schedule_of(attention(schedule=written(HOPPER).moved("mma s", stage=2)), HOPPER)


def test_a_dependence_within_a_trip():
    schedule = written(HOPPER)
    line = dict(zip((each.name for each in schedule.operations), schedule.lines[1:], strict=True))
    message = refusal(HOPPER, schedule.moved("compute p", after="mma out"))
    assert f"'mma out' ({line['mma out']}) runs before 'compute p' ({line['compute p']})" in message
    assert "both use p" in message


def test_a_dependence_on_the_trip_before():
    message = refusal(HOPPER, written(HOPPER).moved("mma out", stage=1))
    assert re.search(r"runs before 'mma out' \(.*\) of the trip before", message), message


def test_a_deadlock_on_a_ring_that_is_too_shallow():
    late = written(HOPPER).moved("mma out", stage=1, after="mma s")
    message = refusal(HOPPER, replace(late.moved("load v", before="load k"), depths={"v": 1}))
    assert re.search("deadlock: 'load v' .* waits for .*'mma out'", message), message


def test_too_many_registers():
    tile = {"n": 320, "dim": 64}
    message = refusal(HOPPER, rotated(written(HOPPER, **tile)), **tile)
    # A thread has 1/256 of each fragment: 128 x 320 scores, as many halves, and 128 x 64 sums.
    assert all(term in message for term in ("160 for s", "80 for p", "32 for out")), message
    assert_adds_up(message, 240)


def test_more_registers_than_the_block_has():
    greedy = replace(written(HOPPER), roles=[("compute", 8, 248), ("load", 1, 24)])
    message = refusal(HOPPER, greedy)
    assert "256 x 248 + 128 x 24" in message
    assert_adds_up(message, 65536)


def test_too_much_shared_memory():
    message = refusal(HOPPER, replace(written(HOPPER), depths={"k": 5, "v": 2}))
    assert f"{5 * 128 * 128 * 2} for k" in message and "shared memory" in message
    assert_adds_up(message, 227 * 1024)


def test_too_much_tensor_memory():
    message = refusal(BLACKWELL, replace(written(BLACKWELL), aliases=[]))
    assert "256 for out + 128 for p + 256 for s" in message and "there are 512" in message
    assert_adds_up(message, 512)


@pytest.mark.parametrize(
    ("target", "name", "role", "says"),
    [
        (HOPPER, "compute p", "load", "the load role cannot run 'compute p'"),
        (HOPPER, "load k", "compute", "the compute role cannot run 'load k'"),
        (HOPPER, "compute out", "assist", "the assist role cannot run 'compute out'"),
        (BLACKWELL, "compute p", "mma", "the mma role cannot run 'compute p'"),
        (BLACKWELL, "mma s", "compute", "'mma s' .* is not issued with the others"),
    ],
)
def test_a_role_that_cannot_run_an_operation(target, name, role, says):
    assert re.search(says, refusal(target, written(target).moved(name, role=role)))


def test_an_issuer_for_wgmma():
    schedule = written(HOPPER).moved("mma s", role="mma").moved("mma out", role="mma")
    assert "wgmma, which all its threads issue" in refusal(HOPPER, schedule)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda ops: [*ops, ("mma x", "compute")], "no operation 'mma x'"),
        (lambda ops: [*ops, ("mma s", "compute")], "'mma s' is listed 2 times"),
        (lambda ops: [each for each in ops if each.name != "load v"], "'load v' .* is missing"),
    ],
)
def test_operations_that_are_not_the_loops(change, says):
    schedule = written(HOPPER)
    message = refusal(HOPPER, replace(schedule, operations=change(schedule.operations)))
    assert re.search(says, message) and "'mma out'" in message.partition("\n")[2]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"depths": {"keys": 2}}, "no tile 'keys'"),
        ({"depths": {"q": 2}}, "q cannot have 2 versions"),
        ({"aliases": [("k", "v")]}, "k, v cannot have one address"),
        ({"slices": 3}, "cannot have 3 slices: the compute role has 2 warpgroups"),
    ],
    ids=str,
)
def test_tiles_and_slices_that_cannot_be(fields, says):
    assert says in refusal(HOPPER, replace(written(HOPPER), **fields))
