"""Each rewrite of attention, on and off, is right in every order of completion, with no warning."""

import pytest

from tests.kernels.harness import on
from tests.kernels.speed.programs import Attention, applied, assert_applied, build

pytestmark = pytest.mark.numeric

WORDS = {
    "persistent": "persistent",
    "ping_pong": "ping-pong",
    "overlap": "rotated",
    "split_masks": "mask",
    "staged_stores": "staged",
}
OFF, ON = dict.fromkeys(WORDS, False), dict.fromkeys(WORDS, True)


@on("sm_90a")
@pytest.mark.parametrize("field", [None, "persistent", "ping_pong", "overlap", "split_masks"])
def test_one_rung_alone(field):
    kernel = Attention().run(**OFF | ({field: True} if field else {}))
    found = [name for name, words in WORDS.items() if applied(kernel, words)]
    assert found == ([field] if field else []), kernel.explain()


@on("sm_90a")
@pytest.mark.parametrize(
    "attention",
    [
        pytest.param(Attention(mask="before"), id="masked before QK"),
        pytest.param(Attention(keys=360, window=300, heads=1), id="wide window"),
        pytest.param(Attention(window=40, mask="before"), id="window within a tile"),
        pytest.param(Attention(72, 400, 1, 64, (128, 176), causal=False), id="128x176"),
        # The four query tiles make 0, 0, 1 and 2 trips, and many of their rows see no key.
        pytest.param(Attention(400, 72, 1), id="no trips and one"),
    ],
)
def test_every_rung_at_once(attention):
    kernel = attention.run(**ON)
    assert_applied(kernel, "persistent", "ping-pong", "rotated", "staged", "row sum")
    if attention.window != 40:
        assert_applied(kernel, "mask")


@on("sm_90a")
def test_dynamic_lengths():
    attention = Attention(heads=1, dynamic=True)
    kernel = build(attention.function(), **ON)
    assert_applied(kernel, *WORDS.values(), "longest")
    attention.check(kernel)
    for lengths in [(1, 1), (1, 200), (300, 70), (130, 0)]:
        attention.check(kernel, lengths, ["shuffled"])


@on("sm_90a", "sm_100a")
def test_uneven_tiles_are_dealt_in_pairs():
    """Nine tiles make a round of pairs and a ragged end on two multiprocessors."""
    attention = Attention(300, 280, 3)
    kernel = build(attention.function(), persistent=True)
    assert_applied(kernel, "in pairs", "second slot")
    attention.check(kernel, schedules=["shuffled"])


@on("sm_90a")
def test_no_barrier_stands_within_the_first_turn():
    attention = Attention(heads=1, gathered=True)
    kernel = build(attention.function(), **ON)
    assert_applied(kernel, "ping-pong", "rotated")
    attention.check(kernel, schedules=["shuffled"])


@on("sm_90a")
def test_keys_are_multicast_to_an_odd_count_of_query_tiles():
    assert_applied(Attention(264, 72, causal=False).run(**ON, cluster=2), "multicast")


@on("sm_90a")
def test_three_warpgroups():
    attention = Attention(200, 200, 1, tile=(192, 64), threads=384)
    assert_applied(attention.run(overlap=True, split_masks=True), "rotated", "mask")


@on("sm_80", "sm_100a")
def test_masks_are_split_on_other_generations(target):
    kernel = Attention(72, 360, 1, window=300).run(split_masks=True)
    assert_applied(kernel, "mask", *["row sum"] * (target == "sm_80"))
