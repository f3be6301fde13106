"""The work of compiling grows no faster than the program. Work is counted in calls, not timed."""

import cProfile
import pstats

import pytest

import tilegen
from benchmarks.families import FAMILIES
from benchmarks.scaling import to_cuda, traced


def calls(action):
    with cProfile.Profile() as profile:
        action()
    return pstats.Stats(profile).total_calls


def calls_to_compile(name, size):
    function = traced(FAMILIES[name], size)
    return calls(lambda: to_cuda(function, FAMILIES[name]))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("stores to new places", 60),
        ("stores in a divergent branch", 60),
        ("stores in a parallel body", 20),
        ("a long parallel body", 60),
        ("a doubling index", 40),
        ("a doubling index in a loop", 40),
        ("a chain of variables", 30),
        ("roles that meet", 8),
        ("deep loops", 6),
        ("deep whiles", 6),
        ("deep loops round a fragment", 6),
        ("deep loops round a product", 8),
        ("deep loops round tensor memory", 8),
    ],
)
def test_each_step_costs_as_much_as_the_last(name, size):
    calls_to_compile(name, 1)  # Fills the caches.
    first, second, third = (calls_to_compile(name, n * size) for n in (1, 2, 3))
    assert third - second < 1.25 * (second - first)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "huge" in name])
def test_an_extent_costs_nothing(name):
    assert calls_to_compile(name, FAMILIES[name].size) < 2 * calls_to_compile(name, 4096)


def test_too_much_cuda_is_refused_before_it_is_made():
    family = FAMILIES["pipelined loops"]
    function = traced(family, 400)

    def refused():
        with pytest.raises(tilegen.CompileError, match="bytes of CUDA, and the limit is") as caught:
            to_cuda(function, family)
        assert caught.value.span

    assert calls(refused) < 20 * calls_to_compile("pipelined loops", 1)
