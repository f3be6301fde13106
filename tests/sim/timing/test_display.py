"""How an `Estimate` prints and draws itself, on made-up figures."""

import json
import random
import xml.etree.ElementTree as ElementTree
from dataclasses import replace
from itertools import groupby, pairwise

import pytest

from tilegen import ArgumentError
from tilegen.errors import Span
from tilegen.sim.timing.estimate import Estimate, Interval, Row

MULTIPLY, LOAD = "warps 0-3 (multiply)", "warp 4 (load)"


@pytest.fixture
def estimate(tmp_path):
    (file := tmp_path / "mine.py").write_text("T.copy(A[0], a)\nT.gemm(a, b, c)\n")
    copy, gemm = Span(str(file), 1), Span(str(file), 2)
    trifles = [Row(MULTIPLY, Span(str(file), n), ("IMAD",), 0.004, {}) for n in range(10, 15)]
    return Estimate(
        *(2e-3, 2e6, 0.5, "The MMAs wait for TMA loads.", "product", "H100", 1000),
        usage={"tensor cores": 0.5, "DRAM": 0.25, "MUFU": 0},
        flops=8e11,
        dram_bytes=1.5e9,
        blocks=264,
        resident_blocks=2,
        rows=(
            Row(MULTIPLY, gemm, ("HGMMA",), 0.08, {"a TMA load": 0.3, "the tensor cores": 0.6}),
            *trifles,
            Row(LOAD, copy, ("UTMALDG",), 1, {}),
        ),
        timeline=(
            Interval(MULTIPLY, 0, 250, gemm, "a TMA load"),
            Interval(MULTIPLY, 250, 1000, gemm),
            Interval("TMA", 0, 600, copy),
            Interval("TMA", 400, 900, copy),
        ),
    )


def slices(estimate):
    """The trace's slices by the name of their track, none of which overlap."""
    events = json.loads(estimate.trace())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    grouped = groupby((e for e in events if e["ph"] == "X"), lambda e: names[e["tid"]])
    tracks = {name: list(own) for name, own in grouped}
    for track in tracks.values():
        assert all(a["ts"] < a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track))
    return tracks


def test_the_text_has_the_rates_the_limit_and_each_role(estimate):
    text = str(estimate)
    assert text.startswith("product on H100 at 1000 MHz: an estimate of 2.00 ms\n")
    assert "400 TFLOP/s, 50% of" in text and "750 GB/s, 25% of" in text and estimate.limit in text
    assert [" ".join(line.split()) for line in text.splitlines()[-6:]] == [
        MULTIPLY,
        "mine.py:2 T.gemm(a, b, c) 8% HGMMA 60% the tensor cores",
        "30% a TMA load",
        "5 other lines 2%",
        LOAD,
        "mine.py:1 T.copy(A[0], a) 100% UTMALDG",
    ]


def test_each_launch_of_a_call_is_listed_and_traced(estimate):
    other = replace(estimate, name="reduce", seconds=5e-6)
    call = replace(estimate, name="split", launches=(estimate, other))
    assert "Launch 2 of 2, reduce on H100 at 1000 MHz: an estimate of 5.00 us" in str(call)
    assert str(call).count(LOAD) == 2 and "longest launch, product" in call.svg()
    assert {event["pid"] for event in json.loads(call.trace())["traceEvents"]} == {1, 2}


def test_the_picture_is_to_scale_and_names_its_lines(estimate):
    picture = ElementTree.fromstring(estimate._repr_svg_())
    bars = [
        (group.find("{*}title").text, float(group.find("{*}rect").get("width")))
        for group in picture.findall("{*}g")
    ]
    gemm, copy = "mine.py:2: T.gemm(a, b, c)", "mine.py:1: T.copy(A[0], a)"
    assert [tip for tip, _ in bars] == [f"{gemm}\nwaits for a TMA load", gemm, copy, copy]
    assert [width / bars[0][1] for _, width in bars] == pytest.approx([1, 3, 2.4, 2])
    assert {MULTIPLY, "TMA", "a TMA load", gemm, "1,000"} <= {t.text for t in picture.iter()}


def test_work_that_overlaps_gets_a_track_of_its_own(estimate):
    times = {name: [(e["ts"], e["dur"]) for e in own] for name, own in slices(estimate).items()}
    assert times == {
        MULTIPLY: [(0, 0.25), (0.25, 0.75)],
        "TMA": [(0, 0.6)],
        "TMA (2)": [(0.4, 0.5)],
    }


def test_a_crowded_timeline_makes_a_small_picture(estimate):
    draw, bars = random.Random(0), []
    for lane in range(40):
        times = sorted(draw.uniform(0, 5000) for _ in range(500))
        spans = (Span("a.py", draw.randrange(50)) for _ in times)
        bars += [Interval(f"warp {lane}", *pair, next(spans)) for pair in pairwise(times)]
    crowded = replace(estimate, timeline=tuple(bars), clock_mhz=1755)
    assert len(picture := crowded.svg()) < 500_000 and "16 more lanes" in picture
    assert int(ElementTree.fromstring(picture).get("height")) < 1100
    assert len(slices(crowded)) == 40


def test_the_authors_text_stays_text(tmp_path):
    odd = "<script>&\"']]>\x1b[2J\x0b\ufffe"
    (file := tmp_path / f"{odd}\n\udcff.py").write_text(f"x = 1  # {odd} {'long ' * 99}\n")
    span, wait = Span(str(file), 1), {odd * 9: 0.5}
    rows, bars = (Row(odd, span, (odd,), 0.5, wait),), (Interval(odd, 0, 9, span, odd),)
    bars += (Interval(odd, 9, 20, span),)
    estimate = Estimate(1, 1, 0, odd * 20, odd, odd, rows=rows, timeline=bars)
    lines = str(estimate).split("\n")
    assert all(line.isprintable() and len(line) <= 110 for line in lines[1:])
    assert lines[0].isprintable() and "x = 1 # <script>" in str(estimate)
    picture = ElementTree.fromstring(estimate.svg().encode())
    tags = {each.tag.partition("}")[2] for each in picture.iter()}
    assert tags == {"svg", "g", "title", "rect", "text", "path"}
    (track,) = slices(estimate).values()
    assert all(each["name"].isprintable() and "<script>" in each["name"] for each in track)


def test_an_estimate_of_nothing_still_shows_itself():
    nothing = Estimate(0, 0, 0, "The grid is empty.")
    assert "an estimate of 0.00 us" in str(nothing) and slices(nothing) == {}
    assert "nothing runs" in "".join(ElementTree.fromstring(nothing.svg()).itertext())


def test_the_suffix_chooses_what_is_saved(estimate, tmp_path):
    for name, text in (("a.svg", estimate.svg()), ("a.JSON", estimate.trace())):
        estimate.save(str(tmp_path / name))
        assert (tmp_path / name).read_text().strip() == text
    with pytest.raises(ArgumentError, match=r"End the name in \.svg"):
        estimate.save(tmp_path / "a.png")
    with pytest.raises(ArgumentError, match=r"cannot write .*No such file"):
        estimate.save(tmp_path / "absent" / "a.svg")
    assert not (tmp_path / "a.png").exists()
