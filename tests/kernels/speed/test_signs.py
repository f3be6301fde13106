"""What the SASS of plain kernels must show at full size, with every choice left to the compiler.

A sign shows that a technique is there, never how fast it runs. A spill or one of ptxas's C75xx
notes is a PerformanceWarning, which fails any test.
"""

import dataclasses
import functools
import json
import math

import numpy as np
import pytest

from benchmarks import instructions, sass
from benchmarks.instructions import SIZE, SUBJECTS
from examples import attention as example
from examples.gemm import matmul
from examples.gemm_fp8 import matmul_fp8
from tests.kernels import harness
from tests.kernels.speed.programs import Attention, Gemm, applied, assert_applied, build

GEMM_80, GEMM_90, GEMM_100, ATTENTION_80, ATTENTION_90 = SUBJECTS
ONE_IN_FLIGHT, NONE_IN_FLIGHT = (rf"WARPGROUP\.DEPBAR\.LE gsb0, 0x{n}" for n in (1, 0))
PEERS = json.loads(instructions.RECORD.read_text())


def read(kernel):
    code = sass.read(harness.sass(kernel))
    assert kernel.resources.spill_bytes == 0 and not code.find(r"(LDL|STL)\b")
    assert not harness.slow_paths(kernel)
    return code


@functools.cache
def compiled(subject):
    kernel = build(subject.function(), subject.target)
    return kernel, read(kernel)


def gemm_launch(kernel, monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    monkeypatch.setenv("TILEGEN_SIM_SMS", "132")
    (launch,) = kernel.bind(*(np.zeros((SIZE, SIZE), np.float16) for _ in "abc"))
    return launch


@pytest.mark.parametrize(
    "sign", [r"HGMMA\.64x256x16", "USETMAXREG", r"UTMALDG\S*MULTICAST", "STSM", "UTMASTG"]
)
def test_hopper_gemm_has(sign):
    assert compiled(GEMM_90)[1].find(sign)


@pytest.mark.parametrize("subject", [GEMM_90, GEMM_100], ids=str)
def test_a_large_gemm_launches_at_most_a_block_for_each_multiprocessor(subject, monkeypatch):
    kernel, code = compiled(subject)
    launch = gemm_launch(kernel, monkeypatch)
    assert 128 <= math.prod(launch.grid) <= 132 and math.prod(launch.cluster) == 2
    assert_applied(kernel, "persistent", "panels", "clear", "staged")
    assert not code.find("STG")
    assert not any(loop.find("UCGABAR|MEMBAR.ALL.GPU") for loop in code.loops)


def test_hopper_gemm_loop():
    loop = compiled(GEMM_90)[1].main_loop()
    tiles = loop.count("HGMMA") / 4
    assert loop.count(ONE_IN_FLIGHT) == tiles and not loop.find(NONE_IN_FLIGHT), str(loop)
    assert not loop.find(r"BAR\b|UTMALDG|LDG|STS"), str(loop)
    assert len(loop) / tiles <= 60, str(loop)


def test_a_fourth_stage_fits_beside_the_staged_epilogue():
    kernel, code = compiled(GEMM_90._replace(stages=4))
    assert kernel.resources.shared_bytes > 4 * (128 + 256) * 64 * 2
    assert code.find("UTMASTG") and applied(kernel, "persistent")


def test_short_k_ping_pongs_and_a_skinny_shape_is_split():
    short = build(matmul.get_tir(SIZE, SIZE, 512, 128, 128, 64, 4, 128), "sm_90a")
    assert_applied(short, "ping-pong")
    skinny = build(matmul.get_tir(128, 7168, 7168, 128, 128, 64, 4, 256), "sm_90a")
    assert_applied(skinny, "split")
    assert read(short).find("HGMMA") and not read(skinny).find(r"(RED|ATOM)\S*\.F(16|32)")


def test_bias_and_gelu_keep_the_gemm_s_loop():
    gemm = Gemm((SIZE,) * 3, (128, 256, 64), 4, 256, epilogue="gelu")
    code = read(build(gemm.function(), "sm_90a"))
    assert code.find(r"UTMALDG\S*MULTICAST") and code.find("UTMASTG")
    assert len(code.main_loop()) / (code.main_loop().count("HGMMA") / 4) <= 60


@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "fine-grained scales"])
def test_fp8_is_promoted_every_128_of_k(scaled):
    plain = Gemm((SIZE,) * 3, (128, 128, 128), 4, 256, "float8_e4m3fn", transpose_b=True)
    function = matmul_fp8.get_tir(SIZE, SIZE, SIZE) if scaled else plain.function()
    loop = read(build(function, "sm_90a")).main_loop()
    groups = loop.count(r"QGMMA\.64x128x32") / 4
    assert groups >= 1 and loop.count("FFMA|FADD") == 64 * groups, str(loop)


def test_blackwell_gemm_issues_for_a_pair_from_a_role_of_its_own():
    kernel, code = compiled(GEMM_100)
    assert code.count(r"UTCHMMA\.2CTA") == code.count("UTCHMMA") > 0
    issuer, epilogue = code.role("UTCHMMA"), code.role("LDTM")
    assert len(issuer) > len(code.main_loop()), "the role is the loop over tiles"
    assert not issuer.find("LDTM") and not epilogue.find("UTCHMMA")
    assert kernel.resources.tmem_columns == 2 * 256
    assert_applied(kernel, "issuer")


def test_ampere_gemm_loads_the_next_fragments_before_its_last_mmas():
    """Without double buffers, every ldmatrix of a tile lies between its barrier and its MMAs."""
    kernel, code = compiled(GEMM_80)
    loop = code.main_loop()
    barrier = loop.find(r"BAR\b")[0]
    order = [*loop.instructions[loop.instructions.index(barrier) :], *loop.instructions]
    first_load, first_mma = (next(i for i in order if i.matches(p)) for p in ("LDSM", "HMMA"))
    loaded = int(first_load.operands[1:].partition(",")[0])
    operands = [int(part[1:].partition(".")[0]) for part in first_mma.operands.split(", ")[1:3]]
    assert not any(loaded <= register < loaded + 4 for register in operands), str(loop)
    assert loop.find("LDGSTS") and loop.count(r"BAR\b") == loop.count("HMMA") / 128
    assert applied(kernel, "staged") and code.count(r"STG\.E\.128") == code.count("STG") > 0


@functools.cache
def steady_loop(mask):
    if mask == "example":
        return compiled(ATTENTION_90)[1].main_loop()
    attention = Attention(SIZE, SIZE, 16, 128, (128, 128), mask=mask)
    return read(build(attention.function(), "sm_90a")).main_loop()


each_attention = pytest.mark.parametrize("mask", ["example", "before"])


@each_attention
def test_softmax_runs_under_the_previous_pv(mask):
    loop = steady_loop(mask)
    assert loop.count("HGMMA") == 16 and loop.count(r"HGMMA\S* R\d+, R\d+") == 8, str(loop)
    (for_qk,), (for_pv, *_) = loop.find(ONE_IN_FLIGHT), loop.find(NONE_IN_FLIGHT)
    assert loop.between(for_qk, for_pv).count(r"MUFU\.EX2") >= 64, str(loop)


@each_attention
def test_the_steady_loop_is_lean(mask):
    """A thread has 64 scores in 2 rows, and each row has one more exponential to rescale by."""
    loop = steady_loop(mask)
    assert loop.count(r"MUFU\.EX2") == 64 + 2
    assert loop.count("F?SEL|[IF]SETP") <= 8, str(loop)
    assert loop.count("SHFL") == 2 * 2, "only the maxima cross lanes"
    assert len(loop) < 500, str(loop)


def test_attention_ping_pongs_and_starts_with_long_tiles():
    kernel, code = compiled(ATTENTION_90)
    assert_applied(kernel, "ping-pong", "longest")
    assert code.main_loop().find(r"BAR\.SYNC") and code.main_loop().find(r"BAR\.ARV")


def test_attention_takes_a_tile_of_176_keys():
    function = example.attention.get_tir(2, 16, 16, SIZE, SIZE, 128, False, 128, 176)
    loop = read(build(function, "sm_90a")).main_loop()
    assert loop.find(r"HGMMA\.64x176x16") and loop.find(ONE_IN_FLIGHT)
    assert loop.count("F?SEL") <= 8


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_fewer_instructions_per_flop_than_the_peers(subject):
    """benchmarks/instructions.py records the peers' figures, with their versions."""
    ours = compiled(subject)[1].main_loop().per_megaflop(subject.block_N)
    for name, theirs in PEERS["loops"][str(subject)].items():
        assert ours < theirs["per_megaflop"], f"{name} is leaner, with {PEERS['compilers']}"


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_no_bank_conflicts(subject):
    """SASS cannot show these, so the same tiles are simulated on a small problem."""
    tile = (subject.block_M, subject.block_N)
    if subject.example == "gemm":
        gemm = Gemm((128, 256, 256), (*tile, subject.block_K), subject.stages, subject.threads)
        function, arguments = gemm.function(), gemm.arguments()
    else:
        attention = dataclasses.replace(Attention(128, 384, 1, 128), tile=tile)
        function = attention.function()
        arguments = [harness.normal((1, rows, 128)) for rows in (128, 384, 384, 128)]
    (report,) = build(function, subject.target, split_k=1).check(*arguments)
    assert report.total.shared_bytes > 0 and report.bank_conflicts == 0, str(report)
