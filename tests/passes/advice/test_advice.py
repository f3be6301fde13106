"""Each slow variant gets a line at the statement at fault, and each fast kernel gets none."""

import re
from dataclasses import replace

import pytest

import tilegen
import tilegen.language as T
from benchmarks.timing.harness import estimate
from examples import attention as textbook
from examples.attention_blackwell import attention as by_hand
from examples.gemm_fp8 import matmul_fp8
from examples.gemm_hopper import matmul as hopper_by_hand
from examples.rms_norm import rms_norm
from examples.softmax import softmax
from tests.kernels.harness import slow_paths
from tests.passes.advice.programs import (
    attention,
    grid_stride,
    naive_product,
    product,
    recurrence,
    row_sums,
    stream,
    transpose,
    tree_sums,
)
from tests.passes.harness import around, gemm, traced
from tilegen.passes.advice.idle_card import report_idle_card
from tilegen.passes.advice.memory_traffic import (
    report_bank_conflicts,
    report_repeated_loads,
    report_wasted_sectors,
)
from tilegen.passes.advice.roles import report_lost_roles
from tilegen.passes.advice.stalls import report_stalls
from tilegen.passes.advice.survey import profile_of
from tilegen.passes.analysis.sampling import POINTS
from tilegen.passes.driver import Log, run_passes
from tilegen.passes.program import SLOW

AMPERE, HOPPER, BLACKWELL = TARGETS = "sm_80", "sm_90a", "sm_100a"
SQUARE = (128, 128, 64)


def mark(span):
    return span.text.partition("# ")[2]


def marked(note):
    """The note, with the comment that marks each line in place of its number."""
    text = f"{note.span}: {note.text}"
    place = re.escape(str(note.span).partition(":")[0]) + r":(\d+)"
    return re.sub(place, lambda at: f"<{mark(replace(note.span, line=int(at[1])))}>", text)


def added_by(step, function, target=HOPPER, **options):
    before, after = around(step, function, target, **{"fast_math": True} | options)
    assert after.body == before.body
    return [marked(note) for note in after.notes if note not in before.notes]


def all_advice(function, target, **options):
    program = run_passes(traced(function, target, fast_math=True, **options), Log())
    return [marked(note) for note in program.notes if note.topic == SLOW]


def assert_one_says(lines, *patterns):
    assert sum(all(re.search(p, line) for p in patterns) for line in lines) == 1, lines


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("stages", [0, 1])
def test_report_stalls_names_a_load_that_is_not_ahead(target, stages):
    lines = added_by(report_stalls, product(stages=stages), target)
    assert_one_says(lines, "^<load of A>: the MMAs wait for the load", "<load of B>", "stage")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "says"),
    [
        ("some pages", "^<page>: the MMAs wait .* only a part of the tile"),
        ("computed", "^<conversion>: the tensor cores stand idle.*needs b from <conversion>"),
        ("converted on the way", "^<converting load>: the MMAs wait .* through their registers"),
    ],
)
def test_report_stalls_names_what_is_done_to_an_operand(kind, says, target):
    assert_one_says(added_by(report_stalls, product(kind, K=2304, tile=SQUARE), target), says)


@pytest.mark.parametrize(
    ("variant", "target", "says"),
    [
        ({"stages": 1}, HOPPER, "1 stage cannot cover the latency"),
        ({"n": 256, "dim": 64}, HOPPER, r"^<softmax>.*would take \d+ registers"),
        ({"threads": 128}, HOPPER, "^<softmax>.*the MMA at <scores>"),
        ({"n": 256, "dim": 64}, BLACKWELL, "^<softmax>.*the issuer waits.*<values> needs p from"),
        ({}, BLACKWELL, "^<softmax>.*the issuer waits.*128 rows for each warpgroup"),
    ],
    ids=str,
)
def test_report_stalls_names_what_keeps_softmax_from_under_an_mma(variant, target, says):
    (line,) = added_by(report_stalls, attention(**variant), target)
    assert re.search(says, line), line


@pytest.mark.parametrize("target", [HOPPER, BLACKWELL])
def test_report_stalls_names_the_two_lines_of_a_recurrence(target):
    (line,) = added_by(report_stalls, recurrence(), target)
    assert "<activation> needs total from the MMA at <product>" in line
    assert "the MMA at <product> needs state from <activation>" in line
    assert estimate(tilegen.compile(recurrence(), target=target)).tensor_use < 0.6


@pytest.mark.parametrize("target", [HOPPER, BLACKWELL])
def test_report_stalls_names_the_option_that_forbids_overlap(target):
    lines = added_by(report_stalls, attention(), target, overlap=False)
    assert_one_says(lines, "^<softmax>.*tilegen.overlap is off")


def test_report_stalls_finds_a_ring_that_is_too_shallow():
    assert_one_says(added_by(report_stalls, product(stages=2)), "2 stages cannot cover")


@pytest.mark.parametrize(
    ("target", "tile", "threads", "enough"),
    [
        (AMPERE, SQUARE, 256, 3),  # One block fits the registers, and L2's share is slow.
        (HOPPER, SQUARE, 256, 4),  # A release crosses the cluster.
        (HOPPER, (128, 256, 64), 256, 3),
        (HOPPER, (128, 64, 64), 128, 3),  # L2 limits it at any depth.
        (BLACKWELL, SQUARE, 128, 3),  # Two blocks share the tensor cores.
        (BLACKWELL, (128, 256, 32), 256, 5),
    ],
    ids=str,
)
def test_a_ring_gets_a_line_if_the_timing_model_gains_by_a_stage(target, tile, threads, enough):
    cycles, lines = [], []
    for stages in (enough - 1, enough, enough + 1)[: 2 + (target != AMPERE)]:
        kernel = tilegen.compile(product(tile=tile, stages=stages, threads=threads), target=target)
        cycles.append(estimate(kernel).cycles)
        lines.append(f"{stages} stages cannot cover the latency. Raise" in slow_paths(kernel))
    assert cycles[0] > 1.15 * cycles[1] and cycles[1] < 1.1 * cycles[-1]
    assert lines[0] and not any(lines[1:])


def test_report_stalls_asks_for_no_stage_that_cannot_fit():
    lines = added_by(report_stalls, product(tile=(128, 128, 128)))
    assert_one_says(lines, "3 stages cannot cover the latency, and no more fit")


def test_report_stalls_judges_the_ring_of_a_scaled_product():
    shallow, deep = (matmul_fp8.get_tir(8192, 8192, 8192, 128, 64, stages) for stages in (3, 4))
    assert_one_says(added_by(report_stalls, shallow), "3 stages cannot cover")
    assert "cannot cover" not in "".join(added_by(report_stalls, deep))


def test_report_stalls_weighs_an_epilogue_against_the_main_loop():
    assert_one_says(added_by(report_stalls, product("activated", K=512)), "^<epilogue>", "a tile")
    assert not added_by(report_stalls, product("activated", K=16384))


def test_report_stalls_finds_an_issuer_that_waits_for_the_epilogue():
    large, small = (product("activated", 8192, 8192, 1024, (m, 256, 64)) for m in (256, 128))
    assert_one_says(added_by(report_stalls, large, BLACKWELL), "only one version")
    assert not added_by(report_stalls, small, BLACKWELL)


def test_report_stalls_finds_tiles_that_are_too_small():
    small = product(tile=(64, 64, 64), threads=128)
    assert_one_says(added_by(report_stalls, small), "^<product>: the MMAs wait for L2")
    assert_one_says(added_by(report_stalls, small, BLACKWELL), "^<product>: 64 rows fill only")


def test_a_stall_takes_over_the_note_that_gave_its_cause():
    assert_one_says(all_advice(product("some pages"), AMPERE), "is not pipelined")


@pytest.mark.parametrize(
    ("kind", "target", "says"),
    [
        ("gathered once", HOPPER, "^<gather>: no producer role loads a.*also writes Rows"),
        ("initial", BLACKWELL, "^<kernel>: no block pair.*touches an output"),
        ("computed", BLACKWELL, "^<kernel>: no block pair.*half of one b"),
        ("initial", HOPPER, "^<kernel>: no multicast"),
        ("polling", HOPPER, "^<kernel>: blocks are neither persistent.*<poll> may wait"),
    ],
)
def test_report_lost_roles_gives_the_cause(kind, target, says):
    # Under fast math the compiler moves a first value out of the way by itself.
    # Only the odd block out of an odd number must skip what touches an output.
    sizes = dict.fromkeys("MN", 8192 + 128) if kind == "initial" else {}
    function, fast = product(kind, tile=SQUARE, **sizes), kind != "initial"
    assert_one_says(added_by(report_lost_roles, function, target, fast_math=fast), says)


def test_report_lost_roles_says_what_goes_with_the_producer():
    lines = added_by(report_lost_roles, product(stages=0), BLACKWELL)
    assert_one_says(lines, "no loop is T.Pipelined", "an issuer role, clusters and persistence")


@pytest.mark.parametrize("target", [HOPPER, BLACKWELL])
@pytest.mark.parametrize(
    "off", [{"warp_roles": False}, {"tma": False}, {"persistent": False}, {"cluster": 1}], ids=str
)
def test_report_lost_roles_accepts_the_authors_choice(target, off):
    assert not added_by(report_lost_roles, product(), target, **off)


def test_report_idle_card_counts_blocks_and_waves():
    few = added_by(report_idle_card, row_sums(rows=512, columns=65536))
    assert_one_says(few, "^<rows>: the grid has 4 blocks, which leaves 128 of the H100's 132")
    assert not added_by(report_idle_card, product(M=2304, N=2048))
    ragged = added_by(report_idle_card, product(M=2304, N=2048), stream_k=False)
    assert_one_says(ragged, "144 blocks take 2 waves", "the last has only 12")
    assert not added_by(report_idle_card, product(M=2304, N=2048), BLACKWELL)


def test_report_idle_card_takes_a_run_time_grid_to_be_large_but_not_a_fixed_one():
    assert not added_by(report_idle_card, row_sums("warps", rows=T.dynamic("rows")))
    assert added_by(report_idle_card, row_sums("warps", rows=16, columns=T.dynamic("columns")))


def test_report_idle_card_finds_latency_that_nothing_hides():
    lines = added_by(report_idle_card, grid_stride(132, 64))
    assert_one_says(lines, "^<one word>: too few warps", "1 block of 2 warps")
    assert not added_by(report_idle_card, grid_stride(132 * 8, 256))


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (row_sums, "^<along a row>: the load from A .* 4 bytes of each .* 16,384 bytes apart"),
        (lambda: transpose("direct"), "^<direct>: the store to Y .* 4 bytes of each"),
        (lambda: stream("strided"), "^<strided>: the load from X .* 4 bytes of each"),
        (lambda: stream("strided", T.dynamic("n")), "^<strided>: the load from X"),
        (lambda: stream("gathered"), "^<gathered>: the load from X .* unless the data"),
    ],
)
def test_report_wasted_sectors_names_the_one_access(function, says):
    (line,) = added_by(report_wasted_sectors, function())
    assert re.search(says, line), line


def test_report_bank_conflicts_counts_the_ways():
    (line,) = added_by(report_bank_conflicts, transpose("plain"))
    assert line.startswith("<column>: the load from tile has 32-way")
    for overlap in (True, False):
        lines = added_by(report_bank_conflicts, product("unswizzled"), AMPERE, overlap=overlap)
        assert_one_says(lines, "^<product>: the load from a has 8-way", "annotated")


def test_lanes_that_skip_a_load_do_not_conflict():
    ways = re.findall(r"(\d+)-way", "".join(added_by(report_bank_conflicts, tree_sums())))
    assert ways and all(int(count) <= 8 for count in ways)


def test_report_repeated_loads_finds_a_product_with_no_tiles():
    assert_one_says(added_by(report_repeated_loads, naive_product()), "^<dot product>.*L1 the")


@pytest.mark.parametrize("target", TARGETS)
def test_the_profile_counts_every_mma_and_every_byte_once(target):
    profile = profile_of(run_passes(traced(product(), target), Log()))
    fmas = profile.tensor_cycles * profile.tiles * profile.machine.tensor_fmas
    assert fmas == pytest.approx(4096**3, rel=0.01)
    # How often a branch is taken, such as the one around a load ahead, is known to one point.
    assert sum(profile.needed_bytes.values()) == pytest.approx(3 * 4096**2 * 2, rel=1 / POINTS)


FAST = {
    "GEMM": (lambda: gemm(8192, 8192, 8192), TARGETS),
    "wide GEMM": (product, TARGETS),
    "GEMM of run-time height": (lambda: gemm(T.dynamic("m"), 4096, 4096), TARGETS),
    "GEMM by hand": (lambda: hopper_by_hand.get_tir(4096, 4096, 4096), [HOPPER]),
    "gated GEMM": (lambda: product("gated", tile=SQUARE), TARGETS[1:]),
    "sum of two products": (lambda: product("summed", tile=SQUARE), TARGETS[1:]),
    "gathered GEMM": (lambda: product("gathered", stages=4), TARGETS[1:]),
    "attention": (attention, [HOPPER]),
    "paged attention": (lambda: attention("paged"), [HOPPER]),
    "attention with a statement moved": (lambda: attention("moved"), [HOPPER]),
    "attention that narrows at once": (lambda: attention("narrowed at once"), [HOPPER]),
    "causal": (lambda: textbook.attention.get_tir(4, 16, 4, 4096, 4096, 64, True), TARGETS[:2]),
    "dim 256": (
        lambda: textbook.attention.get_tir(4, 8, 8, 4096, 4096, 256, block_N=32),
        TARGETS[:2],
    ),
    "attention by hand": (lambda: by_hand.get_tir(4, 16, 4096, 128), [BLACKWELL]),
    "RMS norm": (lambda: rms_norm.get_tir(4096), TARGETS),
    "softmax": (lambda: softmax.get_tir(8192, 8192), TARGETS),
    "row sums": (lambda: row_sums("warps"), TARGETS),
    "padded transpose": (lambda: transpose("padded"), [HOPPER]),
    "swizzled transpose": (lambda: transpose("inferred"), [HOPPER]),
    "transpose by a loop": (lambda: transpose("tiles"), [HOPPER]),
    "gathered rows": (lambda: stream("rows"), [HOPPER]),
    "vector of run-time length": (lambda: stream(size=T.dynamic("n")), TARGETS),
    "stencil": (lambda: stream("neighbours"), TARGETS[:2]),
    "pairs": (lambda: stream("pairs"), [HOPPER]),
    "too short to notice": (lambda: row_sums(rows=128, columns=8), TARGETS),
}


@pytest.mark.parametrize("name", FAST)
def test_a_fast_kernel_gets_no_advice(name):
    function, targets = FAST[name]
    for target in targets:
        assert not all_advice(function(), target), target


def test_explain_has_the_advice():
    lines = slow_paths(tilegen.compile(row_sums(rows=512, columns=65536), target=HOPPER))
    assert "4 blocks" in lines and "is not coalesced" in lines and "programs.py:" in lines
