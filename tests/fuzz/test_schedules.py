"""A sample of random schedules. `python -m tests.fuzz.schedules` runs any number."""

import runpy
from dataclasses import replace

import pytest

from tests.fuzz import schedules
from tests.fuzz.schedules import TARGETS, Campaign


@pytest.mark.parametrize("first", range(len(TARGETS)), ids=list(TARGETS))
def test_a_random_schedule_is_refused_or_gives_the_interpreters_results(first, tmp_path):
    campaign = Campaign(tmp_path)
    for seed in range(first, 2 * len(TARGETS), len(TARGETS)):
        campaign.explore(seed, schedules=2)
    for path, error in campaign.failures:
        error.add_note(f"\n{path.read_text()}")
        raise error
    assert campaign.total("  with the target's own MMA") >= 3
    assert campaign.total("refused by the validator")


def test_a_broken_dependence_would_be_caught_and_saved(tmp_path, monkeypatch):
    def backwards(random, change, schedule, tiles):
        return replace(schedule, operations=schedule.operations[::-1], prefetch=False)

    monkeypatch.setattr("tilegen.passes.schedule.scheduling.fault_in", lambda plan: "")
    monkeypatch.setattr(schedules, "mutated", backwards)
    monkeypatch.setattr(schedules, "some_changes", lambda random: [None])
    (campaign := Campaign(tmp_path)).explore(0, schedules=1)
    ((path, error),) = campaign.failures
    with pytest.raises(type(error)):
        runpy.run_path(str(path), run_name="__main__")
