"""The benchmark of the timing model: its parts run, and its kernels stand for the measured ones."""

import re

import numpy as np
import pytest

from benchmarks.timing import harness, limits, one_block, peers, rebuild, steps
from benchmarks.timing.__main__ import main
from tilegen.hardware.machine import find_machine

needs_measurements = pytest.mark.skipif(
    not (harness.SHARED / "measured").is_dir(),
    reason="the measurements are not beside this checkout",
)


@needs_measurements
@pytest.mark.parametrize(
    ("part", "only", "summary"),
    [
        ("one-block", "BF16 128x256x64 stages=[0-3]", r"(\d) of \1 fitting rows are reproduced"),
        ("units", "SS 128x256$", "MMA latency, 1 rows: mean error"),
        ("fa3", "16x16x512 dim=128 causal", "of 1 rows are within 15%"),
        ("steps", "Blackwell.* K=1024", "of 1 steps are in order"),
        ("limits", "^fill A100|tri_gemm_tma_sm_90a H100", r"2 estimates reach(.|\n)*Met"),
    ],
)
def test_a_part_runs_on_a_few_rows(part, only, summary, capsys):
    main([part, "--only", only])
    assert re.search(summary, capsys.readouterr().out)


@needs_measurements
def test_a_ladder_runs_at_the_clock_that_is_asked_for(capsys):
    biases = []
    for clock in ([], ["--clock-mhz", "1580"]):
        main(["steps", "--only", "Blackwell.* K=1024", *clock])
        biases += re.findall(r"The times: .* bias (\S+)%", capsys.readouterr().out)
    assert float(biases[0]) > float(biases[1]) + 10


@pytest.mark.parametrize(("part", "clock"), [("steps", "0"), ("steps", "nan"), ("fa3", "1580")])
def test_a_clock_that_cannot_be_used_is_refused(part, clock, capsys):
    with pytest.raises(SystemExit):
        main([part, "--clock-mhz", clock])
    assert "error: --clock-mhz" in capsys.readouterr().err


def test_the_cost_of_an_estimate_is_measured_in_another_process(capsys):
    main(["cost", "--only", "GEMM.*sm_90a"])
    seconds, peak, before = map(float, capsys.readouterr().out.splitlines()[-2].split()[-3:])
    assert seconds > 0 and peak >= before > 0


def test_parts_are_skipped_without_their_files(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(harness, "SHARED", tmp_path)
    monkeypatch.setattr(peers, "FOLDER", tmp_path)
    assert main(["one-block", "units", "fa3", "steps", "peers"]) == 0
    assert capsys.readouterr().out.count("Skipped: ") == 5


@pytest.mark.parametrize("arguments", [["gemm"], ["--every", "0"], ["--only", "("]])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@needs_measurements
def test_a_third_of_the_rows_are_held_out_whatever_their_times():
    rows = one_block.rows()
    assert sum(row.held_out for row in rows) == len(rows) // 3
    assert all(row.held_out == row._replace(seconds=1).held_out for row in rows)


def test_a_kernel_with_another_depth_does_not_stand_for_a_row():
    row = one_block.Row("BF16", (128, 64, 64), 3, 4096, 1.0)
    assert not row.difference(kernel := row.kernel())
    assert "depths [3, 3], not 4" in row._replace(asked_stages=4).difference(kernel)


def test_a_time_that_beats_the_card_is_noticed():
    class Instant:
        seconds = 1e-6

    peak, bandwidth = limits.Work(Instant, 2 * 4096**3, 16, 1 << 30).shares(find_machine("H100"))
    assert peak > 100 and bandwidth > 100


def described(gpu, tile, stages, techniques, tflops="1"):
    row = {"source": "gluon", "gpu": gpu, "kernel": "gemm", "dtype": "fp16", "tile": tile}
    return row | {
        "shape": "M=384 N=128 K=320",
        "stages": stages,
        "techniques": techniques,
        "tflops": tflops,
    }


def test_rows_that_give_the_same_kernel_make_no_step():
    rows = [
        described("H100", "128x128x64", "3", "wgmma; 1 consumer warpgroup; cuda::barrier", "500"),
        described("H100", "128x128x64", "3", "wgmma; 1 consumer warpgroup; mbarriers", "600"),
        described("H100", "", "", "vendor library", "700"),
    ]
    rungs, left_out = steps.Ladder("ladder", rows).rungs()
    assert [rung.tflops for rung in rungs] == [600] and len(left_out) == 2


@pytest.mark.parametrize("gpu", ["Hopper", "Blackwell"])
@pytest.mark.parametrize(
    ("stages", "techniques"),
    [
        ("1", "no roles; 4 warps"),
        ("4", "no roles; stages-2 ahead; persistent, tile groups of 2; the next tile's loads"),
        ("3", "no roles; stages-2 ahead; persistent, plain order; the next tile's loads"),
    ],
)
def test_the_gemm_without_roles_is_right(gpu, stages, techniques):
    recipe = rebuild.recipe(described(gpu, "128x64x64", stages, techniques))
    # So that some blocks have several tiles, and in runs of two the last has none.
    walk = recipe.walk._replace(blocks=min(recipe.walk.blocks, 4))
    kernel, rng = recipe._replace(walk=walk).kernel(), np.random.default_rng(0)
    a, b, c = (rng.integers(-2, 3, x.shape).astype(x.dtype) for x in harness.zeros_for(kernel))
    kernel.check(a, b, c)
    kernel(a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
