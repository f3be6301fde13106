"""The analytic model, judged by what is published of fast kernels."""

import pytest

import tilegen
from examples.attention import attention
from examples.gemm import matmul
from examples.rms_norm import rms_norm
from tilegen.hardware.targets import TARGETS
from tilegen.passes.options import Options
from tilegen.tune import Space, model, traces
from tilegen.tune.cards import card_for

TILES = Space(
    block_M=[64, 128, 192, 256],
    block_N=[64, 128, 192, 256],
    block_K=[32, 64, 128],
    stages=[2, 3, 4],
    threads=[128, 256],
)


def ranking(function, space, target, *args, **kwargs):
    """The configurations that fit, from the model's favourite down."""
    target, found = TARGETS[target], []
    for config in space.expand():
        launches = traces.launches(function.get_tir(*args, **kwargs, **config), {"M": 65536})
        if not model.misfit(launches, target):
            found.append((model.estimate_ms(launches, target, card_for(target), Options()), config))
    return sorted(found, key=lambda pair: pair[0])


def test_the_first_five_for_a_large_gemm_on_hopper_hold_the_published_winner():
    ranked = ranking(matmul, TILES, "sm_90a", 4096, 4096, 4096, dtype="bfloat16")
    assert (128, 256, 64) in [tuple(config.values())[:3] for _, config in ranked[:5]]
    # cuBLAS is reported at 716 TFLOPS, and the peak is 989.
    assert 600 < 2 * 4096**3 / ranked[0][0] / 1e9 < 989


def test_it_reckons_with_the_shape():
    space = Space(
        block_M=[64, 128], block_N=[112, 128, 256], block_K=64, stages=4, threads=[128, 256]
    )
    # 112 columns fill 128 multiprocessors, and 128 columns only 112.
    assert ranking(matmul, space, "sm_90a", 256, 7168, 7168)[0][1]["block_N"] == 112
    ms, _ = ranking(matmul, space, "sm_90a", 16, 16384, 8192)[0]
    assert 0.6 < 2 * 16384 * 8192 / 3.35e9 / ms < 1, "a skinny product waits for DRAM"


def test_spills_and_shallow_pipelines_cost_time():
    space = Space(block_M=128, block_N=256, stages=[3, 1], threads=[256, 128])
    ms = {(c["stages"], c["threads"]): t for t, c in ranking(matmul, space, "sm_80", *[4096] * 3)}
    assert min(ms[3, 128], ms[1, 256]) > 1.2 * ms[3, 256]


def test_it_serves_other_kernels():
    space = Space(block_M=[64, 128], block_N=[32, 128, 256], threads=[128, 256])
    full, causal = (
        ranking(attention, space, "sm_90a", 4, 16, 16, 8192, 8192, 128, c) for c in (False, True)
    )
    assert full[0][1] == {"block_M": 128, "block_N": 128, "threads": 256}
    assert causal[0][0] / full[0][0] == pytest.approx(0.5, abs=0.06)
    ((ms, _),) = ranking(rms_norm, Space(), "sm_80", 4096)
    assert 0.5 < 2 * 2 * 65536 * 4096 / 2.039e9 / ms < 1


def test_what_it_drops_the_compiler_would_refuse():
    space = Space(block_M=128, block_N=128, block_K=64, stages=[3, 4])
    assert [config["stages"] for _, config in ranking(matmul, space, "sm_86", *[1024] * 3)] == [3]
    with pytest.raises(tilegen.CompileError, match="shared memory"):
        tilegen.compile(matmul.get_tir(*[1024] * 3, stages=4), target="sm_86")
