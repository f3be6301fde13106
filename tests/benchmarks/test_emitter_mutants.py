"""A few of the benchmark's mutants: each changes a result, and `check_emitter` catches it."""

import pytest

from benchmarks.emitter_mutants.__main__ import SUBJECTS, is_caught
from benchmarks.emitter_mutants.oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore::tilegen.PerformanceWarning")


@pytest.mark.parametrize(
    "name, changing, harmless",
    [
        (
            "wgmma bf16",
            ["the negation of B is ignored"],
            ["operand 4, the predicate, is always true, in last"],
        ),
        ("tcgen05 f16", ["operand 3, the descriptor, has bit 0"], []),
    ],
)
def test_mutants_are_caught(name, changing, harmless):
    oracle = Oracle(subject := SUBJECTS[name])
    for words in changing + harmless:
        (fault,) = (each for each in oracle.faults if str(each).startswith(words))
        assert oracle.verdict(fault) == ("is harmless" if words in harmless else "changes a result")
        assert words in harmless or is_caught(subject, fault)
