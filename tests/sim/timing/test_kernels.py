"""Estimates of whole kernels: ours by `Kernel.estimate`, and other compilers' by `sim.estimate`."""

import math

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from examples.attention import attention
from examples.attention_varlen import attention_varlen
from examples.gemm import matmul
from tests.sim.harness import load_witness, witness_names
from tilegen import sim
from tilegen.hardware.machine import MACHINES

CARDS = {"sm_80": "A100", "sm_90a": "H100", "sm_100a": "B200"}
every_generation = pytest.mark.parametrize("target", CARDS, indirect=True)


def zeros(kernel):
    inputs = [p for n, p in enumerate(kernel.program.parameters) if n not in kernel.program.outputs]
    return [np.zeros(parameter.shape, parameter.dtype) for parameter in inputs]


def estimate(kernel, **options):
    return kernel.estimate(*zeros(kernel), **options)


@every_generation
def test_a_gemm_is_near_its_cards_peak_and_never_above(target):
    size, card = 4096, MACHINES[CARDS[target]]
    found = estimate(matmul(size, size, size, 128, 256, 64, 3, 256))
    assert (found.gpu, found.clock_mhz) == (card.name, card.clock_mhz)
    assert found.flops == pytest.approx(2 * size**3, rel=0.01)
    assert found.tensor_use == pytest.approx(
        2 * size**3 / found.seconds / card.peak_flops, rel=0.01
    )
    assert 0.65 < found.tensor_use < 1
    assert 3 * 2 * size**2 <= found.dram_bytes <= found.seconds * card.dram_bytes_per_ns * 1e9
    assert all(0 <= share <= 1 for share in found.usage.values())


@every_generation
def test_one_stage_hides_nothing_and_the_table_blames_the_load(target):
    deep, shallow = (estimate(matmul(1024, 1664, 8192, 128, 128, 64, stages)) for stages in (4, 1))
    assert shallow.seconds > 1.4 * deep.seconds
    for role in {row.role for row in shallow.rows}:
        mine = [row for row in shallow.rows if row.role == role]
        assert sum(row.running + sum(row.waiting.values()) for row in mine) == pytest.approx(1)
    waits = [
        (share, cause)
        for row in shallow.rows
        if "multiply" in row.role
        for cause, share in row.waiting.items()
    ]
    assert max(waits)[1] in ("a TMA load", "cp.async", "global memory")


@every_generation
def test_skipping_steady_trips_agrees_with_playing_them_all(target, monkeypatch):
    kernels = matmul(2048, 2304, 6144, 128, 128, 64, 3), attention(1, 5, 5, 4096, 4096, 64)
    skipped = [estimate(kernel).cycles for kernel in kernels]
    monkeypatch.setattr("tilegen.sim.timing.periods.is_due", lambda history, leader: False)
    assert skipped == pytest.approx([estimate(kernel).cycles for kernel in kernels], rel=0.03)


def test_a_causal_mask_about_halves_attention(target):
    full, causal = (estimate(attention(2, 16, 16, 4096, 4096, 128, mask)) for mask in (False, True))
    assert full.flops == 4 * 2 * 16 * 4096**2 * 128
    assert causal.flops == pytest.approx(full.flops * (1 + 1 / 32) / 2, rel=0.02)
    assert 0.5 < causal.seconds / full.seconds < 0.7


def test_sequence_lengths_come_from_the_arguments(target):
    kernel, (q, k) = attention_varlen(4, 4, 64), np.zeros((2, 8192, 4, 64), np.float16)
    for starts in ([0, 2048, 4096, 6144, 8192], [0, 64, 128, 8192, 8192]):
        lengths, edges = np.diff(starts), np.int32(starts)
        found = kernel.estimate(q, k, k, edges, edges, int(lengths.max()))
        assert found.flops == pytest.approx(4 * 4 * 64 * (lengths**2).sum(), rel=0.02)


def test_the_timeline_shows_a_few_trips_of_each_warpgroup(monkeypatch):
    monkeypatch.setenv("TILEGEN_TARGET", "sm_90a")
    found = estimate(attention(1, 33, 33, 512, 8192, 128, block_N=128))
    lanes = {bar.lane for bar in found.timeline}
    assert lanes >= {"warps 0-3 (multiply)", "warps 4-7 (multiply)", "warp 8 (load)"}
    assert lanes >= {"tensor cores", "MUFU", "TMA"}
    products = sum(bar.stop - bar.start for bar in found.timeline if bar.lane == "tensor cores")
    assert products == pytest.approx(3 * 2 * 128**3 / 2048, rel=0.15)


def test_a_later_launch_follows_an_earlier_ones_results_and_no_argument_changes(target):
    @T.prim_func
    def two(
        Wanted: T.Tensor((1,), "int32"),
        Trips: T.Tensor((1,), "int32"),
        X: T.Tensor((128,), "float32"),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(1):
                Trips[i] = 2 * Wanted[i]
        with T.Kernel(1, threads=128):
            for _ in T.serial(Trips[0]):
                for i in T.Parallel(128):
                    X[i] = T.exp2(X[i])

    kernel, trips, x = tilegen.compile(two), np.zeros(1, np.int32), np.ones(128, np.float32)
    few, many = (kernel.estimate(np.int32([n]), trips, x) for n in (5000, 10000))
    assert len(many.launches) == 2
    assert many.seconds == pytest.approx(sum(launch.seconds for launch in many.launches))
    assert many.launches[1].seconds / few.launches[1].seconds == pytest.approx(2, rel=0.05)
    assert not trips.any()
    assert (x == 1).all()


def test_a_launch_that_only_reads_a_plan_is_not_simulated_for_the_next(monkeypatch, tmp_path):
    @T.prim_func
    def three(Trips: T.Tensor((1,), "int32"), X: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=32, name="plan"):
            T.fill(Trips, 5000)
        for _ in range(2):
            with T.Kernel(1, threads=128):
                for _ in T.serial(Trips[0]):
                    for i in T.Parallel(128):
                        X[i] = T.exp2(X[i])

    run, entries = tilegen.sim.run, []
    monkeypatch.setattr(tilegen.sim, "run", lambda x, **o: entries.append(x.entry) or run(x, **o))
    tilegen.compile(three).save(tmp_path / "three.tgk")
    kernel = tilegen.load(tmp_path / "three.tgk")
    plan, second, third = kernel.estimate(np.zeros(1, np.int32), np.ones(128, "f4")).launches
    assert entries == [plan.name]
    assert third.seconds == second.seconds > 5 * plan.seconds


def test_a_launch_from_its_ptx_alone_and_a_saved_kernel_get_the_kernels_estimate(target, tmp_path):
    kernel = matmul(1024, 2048, 1024)
    kernel.save(tmp_path / "kernel")
    own, (launch,) = estimate(kernel), kernel.bind(*zeros(kernel))
    assert estimate(tilegen.load(tmp_path / "kernel")).seconds == own.seconds
    assert sim.estimate(launch).seconds == pytest.approx(own.seconds, rel=0.02)


def test_ampere_code_runs_on_newer_cards_at_the_rate_of_mma_sync(monkeypatch):
    monkeypatch.setenv("TILEGEN_TARGET", "sm_80")
    kernel = matmul(4096, 4096, 4096, 128, 256, 64, 3, 256)
    assert 1 / 3 < estimate(kernel, gpu="h100").tensor_use < 2 / 3


@pytest.mark.parametrize(
    "name", witness_names()[1::3] + [n for n in witness_names() if "_ws_" in n]
)
def test_other_compilers_kernels_do_the_work_that_the_simulator_counts(name):
    witness, launch = load_witness(name)
    found = sim.estimate(launch)
    assert all(a.tobytes() == witness.initial[n].tobytes() for n, a in witness.tensors.items())
    assert found.flops == sum(counts.tensor_flops for counts in sim.run(launch).lines.values())
    assert 0 < found.seconds < math.inf
    assert "never comes" not in found.limit
