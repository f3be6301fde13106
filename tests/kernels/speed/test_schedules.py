"""Scheduled loops from end to end: their results, their roles, and schedules given back."""

from functools import partial

import numpy as np
import pytest

import tilegen
from benchmarks import sass
from benchmarks.movement.cases import CASES as MOVEMENT
from benchmarks.schedules import signs
from benchmarks.schedules.cases import CASES, compile_fast
from benchmarks.schedules.shuffler import shuffled
from benchmarks.serving.attention.speed import launch_of
from benchmarks.timing.harness import estimate
from tests.kernels import harness
from tests.kernels.harness import blank, normal, on, uniform, unit_roundoff
from tests.kernels.speed.programs import FLOAT32_NOISE
from tests.passes.schedule.programs import (
    BLACKWELL,
    FA3,
    HOPPER,
    TARGETS,
    attention,
    reference,
    rows_for,
)
from tilegen import ops

FAMILIES = {
    HOPPER: ["attention-lazy", "backward-128-causal", "mla-16", "gemm-scaled", "linear"],
    BLACKWELL: ["attention-causal-tall", "backward-128-causal", "gemm-gated", "linear-gated"],
}


@pytest.mark.parametrize(
    ("target", "name"), [(target, name) for target in TARGETS for name in FAMILIES[target]]
)
def test_each_family_agrees_with_numpy_at_ragged_sizes(target, name):
    assert CASES[name].check(target) <= 1


@pytest.mark.numeric
@on(*TARGETS)
def test_tilelangs_form_of_fa3_agrees_with_numpy(target):
    q, k, v = normal((72, 64), deviation=0.4), normal((320, 64)), uniform((320, 64))
    function = attention(72, 320, rows_for(target), 64, 64, **FA3)
    harness.run(function, q, k, v, out := blank((72, 64), "float16"))
    harness.assert_rounded(out, reference(q, k, v), unit_roundoff("float16") + FLOAT32_NOISE)


@pytest.mark.parametrize("target", TARGETS)
def test_a_printed_schedule_gives_the_same_code(target):
    def compiled(**given):
        return compile_fast(attention(m=rows_for(target), n=64, dim=64, **given), target)

    (printed,) = map(str, (found := compiled()).schedules)
    pasted = compiled(schedule=eval(printed, {"Schedule": tilegen.Schedule}))
    assert pasted.schedules == found.schedules and pasted.cubin == found.cubin


def test_a_shuffled_loop_takes_the_same_estimated_time():
    function = CASES["backward-128"].function(HOPPER, tokens=2048)
    written, other = (estimate(compile_fast(f, HOPPER)) for f in (function, shuffled(function, 0)))
    np.testing.assert_allclose(other.seconds, written.seconds, rtol=0.02)


def test_plain_attention_has_the_roles_of_fa4():
    """`test_signs` has the order of FlashAttention-3."""
    kernel = CASES["attention-tall"].compile(BLACKWELL)
    code, found = sass.read(harness.sass(kernel)), estimate(kernel)
    assert (kernel.resources.spill_bytes, kernel.resources.tmem_columns) == (0, 512)
    assert signs.has_issuer(found) and signs.has_tmem_operand(kernel)
    assert not code.role("UTCHMMA").find("LDTM|UTMALDG|MUFU")
    # A thread owns a row of 128 scores, and the two warpgroups never meet.
    softmax = code.loops_with("MUFU.EX2")[0]
    # A quarter of the 128 exponentials are polynomials, as they are in FlashAttention-4.
    assert softmax.count("MUFU.EX2") >= 96 and not softmax.find(r"SHFL|BAR\b")
    assert signs.exponentials_under_mma(found) > 0.5


def test_a_steps_scales_are_read_while_its_product_is_in_flight():
    """Their ring steps every fourth trip, in a branch."""
    code = harness.sass(CASES["gemm-scaled"].compile(HOPPER))
    start = code.index("QGMMA")
    assert " LDS" in code[start : code.index("WARPGROUP.DEPBAR", start)]


def test_a_cache_hint_costs_neither_a_spill_nor_the_loop_over_tiles():
    kernel = CASES["attention-64"].compile(HOPPER)
    assert kernel.resources.spill_bytes == 0
    assert sass.read(harness.sass(kernel)).loops_with("UTMASTG")


def test_a_named_mask_that_also_reads_a_tensor_is_split_at_its_edge():
    kernel = CASES["attention-documents"].compile(HOPPER, tokens=2048)
    loops = sass.read(harness.sass(kernel)).loops_with("HGMMA")
    compares = sorted(loop.count("ISETP") for loop in loops)
    # A thread has 64 scores. Each needs its document's test, and only on the diagonal another,
    # which takes one comparison for each of the 34 distances between its rows and columns.
    assert 64 <= compares[0] < 80 and 64 + 34 <= compares[-1] < 110


def test_tiles_that_a_mask_mod_leaves_whole_have_a_loop_with_no_mask():
    x = np.zeros((2, 16, 4096, 128), np.float16)
    call = partial(ops.attention, x, x, x, mask_mod=lambda b, h, q, k: 0 <= q - k < 2048)
    kernel, _ = launch_of(call, HOPPER)
    loops = sass.read(harness.sass(kernel)).loops_with("HGMMA")
    steady, masked, *_ = sorted(loop.count("ISETP") for loop in loops)
    # A thread has 64 scores, and each is compared with the window's edges and the last key.
    assert steady < 8 and 64 <= masked <= 3 * 64 and kernel.resources.spill_bytes == 0


def test_every_piece_of_a_split_loop_adds_its_slices_by_tma():
    x, starts = np.zeros((4096, 4, 128), np.float16), np.int32([0, 2048, 4096])
    saved, packed = (x, np.zeros((4, 4096), np.float32), x), {"cu_seqlens_q": starts}
    call = partial(ops.attention_backward, x, x, x, *saved, **packed, cu_seqlens_k=starts)
    text = harness.sass(launch_of(partial(call, causal=True), BLACKWELL)[0])
    assert "UTMAREDG" in text and "REDG.E" not in text


def test_a_loop_that_is_unrolled_over_a_box_of_scales_agrees_with_numpy():
    assert CASES["gemm-scaled"].check(BLACKWELL, M=128, N=256, K=1536) <= 1


def test_a_spill_costs_the_best_schedule_and_not_the_overlap():
    kernel = CASES["attention-64"].compile(BLACKWELL, block_M=256)
    assert kernel.resources.spill_bytes == 0
    assert any(operation.stage for operation in kernel.schedules[0].operations)


def test_a_load_role_that_would_spill_costs_no_overlap():
    kernel = MOVEMENT["paged-1-by-elements"].compile(HOPPER)
    assert kernel.resources.spill_bytes == 0
    assert any(operation.stage for operation in kernel.schedules[0].operations)


def test_light_attention_on_ampere_leaves_registers_for_a_second_block():
    resources = CASES["attention-64"].compile("sm_80", block_N=64, threads=256).resources
    assert resources.registers * resources.threads <= 2**15 and not resources.spill_bytes
