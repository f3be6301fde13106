"""Each rewrite of a GEMM, on and off, is right in every order of completion, with no warning."""

import math

import numpy as np
import pytest

import tilegen
from examples import gemm_fp8
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    assert_rounded,
    blank,
    exact,
    execute,
    integers,
    normal,
    on,
    on_gpu,
    slow_paths,
    summation_slack,
)
from tests.kernels.speed.programs import Gemm, applied, assert_applied, build

pytestmark = pytest.mark.numeric

OFF = {
    "persistent": False,
    "panel": 0,
    "cluster": 1,
    "ping_pong": False,
    "overlap": False,
    "staged_stores": False,
    "split_k": 1,
}
ON = {"persistent": True, "panel": 2, "cluster": 2, "staged_stores": True, "split_k": 1}
PAIRED = {"sm_90a": "multicast", "sm_100a": "pair"}
FP8 = "float8_e4m3fn"


def blocks(kernel, gemm):
    return sum(math.prod(launch.grid) for launch in kernel.bind(*gemm.arguments()))


@on("sm_80", "sm_90a", "sm_100a")
def test_every_rung_off():
    kernel = Gemm().run(**OFF)
    for words in ("persistent", "panels", "multicast", "pair", "ping-pong", "staged", "split"):
        assert not applied(kernel, words)
    assert blocks(kernel, Gemm()) == 9


@pytest.mark.parametrize(
    ("target", "schedule", "words"),
    [
        ("sm_90a", {"persistent": True}, "persistent"),
        ("sm_90a", {"panel": 2}, "panels"),
        ("sm_90a", {"cluster": 2}, "multicast"),
        ("sm_90a", {"staged_stores": True}, "staged"),
        ("sm_90a", {"persistent": True, "ping_pong": True}, "ping-pong"),
        ("sm_100a", {"persistent": True}, "persistent"),
        ("sm_100a", {"cluster": 2}, "pair"),
        ("sm_100a", {"staged_stores": True}, "staged"),
        ("sm_80", {"panel": 2}, "panels"),
        ("sm_80", {"staged_stores": True}, "staged"),
        ("sm_80", {"overlap": True}, None),
    ],
    indirect=["target"],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_one_rung_alone(target, schedule, words):
    kernel = Gemm().run(**OFF | schedule)
    assert words is None or applied(kernel, words), kernel.explain()
    if "persistent" in schedule and not on_gpu():
        assert blocks(kernel, Gemm()) <= 4, "two of these small blocks fit on a multiprocessor"


@on("sm_90a", "sm_100a")
@pytest.mark.parametrize(
    "gemm",
    [
        pytest.param(Gemm((264, 72, 104), (128, 128, 64), threads=256, epilogue="gelu"), id="gelu"),
        pytest.param(Gemm(epilogue="bias", transpose_b=True, out_dtype="float32"), id="bias"),
        # A block that made up an odd count and stored its tile too would add C twice.
        pytest.param(Gemm(epilogue="residual", shape=(264, 136, 24)), id="residual, one trip"),
        pytest.param(Gemm(shape=(72, 40, 168), start=5), id="one tile, from 5"),
    ],
)
def test_every_rung_at_once(target, gemm):
    kernel = gemm.run(**ON)
    if gemm.start:
        # For tcgen05 the sum starts from zero all the same, and its first value is added last.
        assert applied(kernel, "clear") == applied(kernel, "added last") == (target == "sm_100a")
    else:
        assert_applied(kernel, "persistent", "panels", PAIRED[target], "clear")
        assert applied(kernel, "staged") or gemm.epilogue == "residual"


@on("sm_90a")
@pytest.mark.parametrize("shape", [(264, 136, 24), (264, 72, 232)], ids=["one trip", "8 trips"])
def test_consumers_take_turns_in_a_cluster(shape):
    kernel = Gemm(shape, (64, 64, 32), epilogue="bias").run(**ON, ping_pong=True)
    assert_applied(kernel, "ping-pong", "multicast")


@on("sm_80", "sm_90a", "sm_100a")
def test_dynamic_sizes_down_to_no_trips(target):
    gemm = Gemm(dynamic="MNK", epilogue="bias")
    forced = ON if target in PAIRED else {"panel": 2, "staged_stores": True, "overlap": True}
    kernel = build(gemm.function(), **forced)
    assert_applied(kernel, "panels", *["persistent", PAIRED[target]] if target in PAIRED else [])
    gemm.check(kernel, (264, 136, 104))
    for shape in [(8, 8, 8), (136, 200, 32), (264, 136, 0), (0, 64, 64)]:
        gemm.check(kernel, shape, ["shuffled"])


@on("sm_90a")
def test_rows_that_tma_cannot_store():
    Gemm((264, 131, 104), transpose_b=True).run(**ON)


@on("sm_90a")
@pytest.mark.parametrize("sms", ["1", "3"])
def test_any_count_of_multiprocessors(sms, monkeypatch):
    monkeypatch.setenv("TILEGEN_SIM_SMS", sms)
    Gemm().check(build(Gemm().function(), **ON), schedules=["shuffled"])


@on("sm_80", "sm_90a", "sm_100a")
def test_split_k_applies_the_epilogue_once():
    """Ten trips do not divide by three."""
    gemm = Gemm((72, 136, 296), epilogue="gelu")
    assert_applied(gemm.run(split_k=3), "split")


@on("sm_90a")
def test_split_k_never_repeats_a_start_or_a_residual():
    for gemm in (Gemm((72, 72, 168), start=5), Gemm((72, 72, 168), epilogue="residual")):
        gemm.check(build(gemm.function(), split_k=3), schedules=["shuffled"])


@on("sm_90a")
def test_split_k_with_more_parts_than_trips():
    gemm = Gemm(dynamic="K", shape=(72, 72, 0))
    kernel = build(gemm.function(), split_k=4)
    assert_applied(kernel, "split")
    for depth in (0, 40, 168):
        gemm.check(kernel, (72, 72, depth), ["shuffled"])


@on("sm_90a")
def test_split_k_gives_the_same_bits_in_any_order():
    gemm = Gemm((72, 72, 520), out_dtype="float32")
    kernel = build(gemm.function(), split_k=4)
    assert_applied(kernel, "split")
    a, b, bias, c = gemm.arguments(draw=normal)
    execute(kernel, a, b, bias, c, schedules=EVERY_SCHEDULE)
    assert_rounded(c, exact(a) @ exact(b), summation_slack(a, b))
    for seed in () if on_gpu() else (1, 2, 3):
        again = blank(c.shape)
        for launch in kernel.bind(a, b, bias, again):
            assert not tilegen.sim.run(launch, completion="shuffled", seed=seed).warnings
        assert again.tobytes() == c.tobytes()


@on("sm_90a")
@pytest.mark.parametrize(("promote", "depth"), [(False, 128), (True, 128), (True, 64)])
def test_fp8_promotion(promote, depth):
    """Five trips of 64 end half-way through a group of 128."""
    gemm = Gemm((264, 56, 304), (128, 64, depth), 3, 256, FP8, "float32", transpose_b=True)
    assert applied(gemm.run(**ON, promote=promote), "promoted") == promote


@on("sm_89", "sm_90a", "sm_100a")
def test_fp8_with_fine_grained_scales():
    M, N, K = 72, 264, 304
    a, b, c = integers((M, K), FP8), integers((N, K), FP8), blank((M, N))
    scales = [np.exp2(integers((rows, 3), "float32")) for rows in (M, 3)]
    kernel = build(gemm_fp8.matmul_fp8.get_tir(M, N, K, stages=2, dtype="float32"))
    execute(kernel, a, b, *scales, c, schedules=["late", "shuffled"])
    assert_equal(c, gemm_fp8.reference(a, b, *scales))
    assert not slow_paths(kernel)
