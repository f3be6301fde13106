"""The first cut, judged by counting by hand and by what is published of fast kernels."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from benchmarks.schedules.kernels.attention_backward import backward
from examples.attention import attention
from examples.gemm import matmul
from examples.rms_norm import rms_norm
from tests.tune.kernels import ragged_sums
from tilegen.hardware.targets import TARGETS
from tilegen.passes.options import Options
from tilegen.tune import Space
from tilegen.tune.bounds import Bounds, in_order
from tilegen.tune.work import count_work

TILES = Space(
    block_M=[64, 128, 192, 256],
    block_N=[64, 128, 192, 256],
    block_K=[32, 64, 128],
    stages=[2, 3, 4],
    threads=[128, 256],
)


def counted(function, **arrays):
    return count_work(function, {"M": 65536}, arrays.get)


def ranking(function, space, target, *args, **kwargs):
    """The bounds and configurations that seem to fit, from the most promising down."""
    target, found = TARGETS[target], []
    bounds = Bounds(target, target.machine)
    for config in space.expand():
        (work,) = counted(function.get_tir(*args, **kwargs, **config))
        if work.shared_bytes <= target.shared_bytes:
            found.append((bounds.of([work], Options()), config))
    return in_order(found, lambda pair: pair[0])


def test_the_first_eight_for_a_large_gemm_on_hopper_hold_the_published_winner():
    ranked = ranking(matmul, TILES, "sm_90a", 4096, 4096, 4096, dtype="bfloat16")
    assert (128, 256, 64) in [tuple(config.values())[:3] for _, config in ranked[:8]]
    peak_ms = 2e3 * 4096**3 / TARGETS["sm_90a"].machine.peak_flops
    assert ranked[0][0].unit == "tensor cores" and peak_ms < ranked[0][0].ms < 1.1 * peak_ms


def test_it_reckons_with_the_shape():
    space = Space(block_M=128, block_N=[256, 192], block_K=64, stages=4, threads=256)
    # 192 columns make a tile for each of 132 multiprocessors, and 256 columns only 99.
    assert ranking(matmul, space, "sm_90a", 1408, 2304, 4096)[0][1]["block_N"] == 192
    bound, _ = ranking(matmul, space, "sm_90a", 16, 16384, 8192)[0]
    assert bound.unit == "DRAM"


def test_spills_and_shallow_pipelines_come_later():
    space = Space(block_M=128, block_N=256, stages=[1, 3], threads=[128, 256])
    (first, config), *others = ranking(matmul, space, "sm_80", *[4096] * 3)
    assert (config["stages"], config["threads"]) == (3, 256)
    assert all(bound.is_crowded or bound.ms > 1.2 * first.ms for bound, _ in others)


def test_a_causal_mask_halves_the_work_and_a_norm_waits_for_dram():
    space = Space(block_M=128, block_N=128, threads=256)
    full, causal = (
        ranking(attention, space, "sm_90a", 4, 16, 16, 8192, 8192, 128, c) for c in (False, True)
    )
    assert causal[0][0].ms / full[0][0].ms == pytest.approx(0.5, abs=0.02)
    ((bound, _),) = ranking(rms_norm, Space(), "sm_80", 4096)
    moved = 2 * 2 * 65536 * 4096
    assert bound.ms == pytest.approx(moved / TARGETS["sm_80"].machine.dram_bytes_per_ns / 1e6, 0.02)


def test_trip_counts_follow_the_data():
    lengths = np.int32([0, 640] * 32)
    (blind,) = counted(ragged_sums(64))
    (seeing,) = counted(ragged_sums(64), Lengths=lengths)
    assert blind.lacks_data and not seeing.lacks_data and not seeing.is_even
    assert seeing.phases[1].trips == pytest.approx(5, rel=0.03)


def test_dram_is_charged_only_for_the_part_of_a_tensor_that_is_read():
    @T.prim_func
    def main(X: T.Tensor((4096, 64), "float32"), Y: T.Tensor((32, 8, 64), "float32")):
        with T.Kernel(32) as bx:
            T.copy(X[0:8, :], Y[bx, :, :])

    (work,) = counted(main)
    assert (work.read_bytes, work.written_bytes) == (8 * 64 * 4, 32 * 8 * 64 * 4)


def test_what_can_be_hoisted_counts_once():
    @T.prim_func
    def main(X: T.Tensor((64, 128), "float32"), Gain: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            for i, j in T.Parallel(64, 128):
                X[i, j] = X[i, j] * T.exp2(Gain[j])

    (phase,) = counted(main)[0].phases
    assert phase.functions == 128
    assert sorted(phase.loads.values()) == [4 * 128, 4 * 64 * 128]


@pytest.mark.parametrize(
    ("target", "size", "config"),
    [
        ("sm_80", 2048, {"stages": 2}),
        ("sm_90a", 512, {"block_M": 64, "block_N": 64}),
        ("sm_100a", 4096, {"block_N": 256, "threads": 256, "stages": 4}),
    ],
)
def test_a_bound_is_below_the_estimate(target, size, config):
    ((bound, _),) = ranking(matmul, Space(config), target, size, size, size)
    kernel = tilegen.compile(matmul.get_tir(size, size, size, **config), -1, target)
    estimate_ms = 1e3 * kernel.estimate(*np.zeros((2, size, size), np.float16)).seconds
    assert 0.4 * estimate_ms < bound.ms <= estimate_ms


def test_tiles_that_fit_tensor_memory_only_by_aliases_are_not_crowded():
    def bound(function):
        target = TARGETS["sm_100a"]
        return Bounds(target, target.machine).of(counted(function), Options())

    def forward(block_M, block_N):
        tiles = {"block_M": block_M, "block_N": block_N, "stages": 2, "threads": 256}
        return bound(attention.get_tir(4, 16, 16, 4096, 4096, 128, **tiles))

    # FlashAttention-4's tiles. Each fills all 512 columns.
    assert not forward(256, 128).is_crowded and forward(256, 192).is_crowded
    assert not bound(backward(2, 16, 8192, 128, 128, 128, 1, 256)).is_crowded
    assert in_order([128, 256], lambda rows: forward(rows, 128)) == [256, 128]
