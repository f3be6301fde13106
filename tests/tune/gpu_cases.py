"""Searches on the stand-in driver. `test_machines.py` runs these in a process that loads it."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tilegen
from examples.gemm import matmul
from tests.tune.kernels import X, accumulate, double, gather, repeated, statuses, tuned_double
from tilegen.autotuner import AutoTuner, set_autotune_inputs
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.call.arrays import view_of
from tilegen.tune import Records, TuningError

QUICK = {"warmup": 0, "rep": 8, "workers": 0, "benchmark_devices": [0], "estimate": False}
GOOD = [{"us": 100 + 10 * (7 * index % 15)} for index in range(15)]


@pytest.fixture(autouse=True)
def launched(tmp_path, monkeypatch):
    """Gives the name, GPU and process of each kernel that has been launched since it last did."""
    log = tmp_path / "launches"
    log.touch()
    monkeypatch.setenv("STANDIN_LOG", str(log))
    with log.open() as file:
        yield lambda: [line.split()[:3] for line in file.readlines()]


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(")")[2].split()[0] != "Z"


def test_of_twenty_candidates_five_fail_in_five_ways_and_fifteen_are_ranked(
    launched, tmp_path, capsys
):
    vices = ["broken", "large", "half", "crash", "hang"]
    configs = [{"us": 1, "vice": vice} for vice in vices] + GOOD
    options = QUICK | {"workers": 1, "benchmark_devices": None, "timeout": 15, "progress": True}
    kernel = tuned_double(configs, ref_prog=lambda a: 2 * a, **options)()

    tuning, runs = kernel.tuning, launched()
    assert statuses(tuning.trials) == {
        "": "timed",
        "broken": "does not compile",
        "large": "does not fit",
        "half": "wrong",
        "crash": "crashed",
        "hang": "timed out",
    }
    assert [trial.config["us"] for trial in tuning.ranked] == list(range(100, 250, 10))
    assert [len(trial.times_ms) for trial in tuning.ranked] == [4] * 2 + [3] + [2] * 4 + [1] * 8
    assert (kernel.config, kernel.latency) == ({"us": 100}, pytest.approx(0.1, rel=1e-3))
    assert tuning.measured and "128 of the 256 elements of B differ" in tuning.table()
    # The third GPU is of another model.
    assert {gpu for _, gpu, _ in runs} == {"0", "1"}
    assert not any(is_running(pid) for *_, pid in runs)
    assert "19/19" in capsys.readouterr().err
    tuning.plot(tmp_path / "plot.svg")
    assert (tmp_path / "plot.svg").read_text().count("<circle") == 15
    np.testing.assert_array_equal(kernel(X), 2 * X)


def test_an_update_in_place_happens_once_even_off_the_main_thread(launched):
    def reference(x, y):
        y += x

    add = tilegen.autotune(
        tilegen.jit(accumulate), configs={"us": [200, 100]}, ref_prog=reference, **QUICK
    )
    y = np.ones_like(X)
    thread = threading.Thread(target=add, args=(X, y))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(y, 1 + X)
    assert add.compile(X, y).config == {"us": 100}

    launched()
    add(X[:200], y[:200])
    assert not launched(), "200 and 256 share a bucket"
    gpu = gpu_at(0)
    x, y = (gpu.copy_of(view_of(X[:100].copy())) for _ in range(2))
    with set_autotune_inputs(x, y):
        kernel = tilegen.autotune(
            tilegen.jit(accumulate), configs={"us": [200, 100]}, **QUICK
        ).compile()
    assert len(launched()) == 2 and len(list(Records())) == 2
    kernel(x, y)
    np.testing.assert_array_equal(gpu.download(y).numpy(), 2 * X[:100])


def test_without_a_reference_the_candidates_outvote_the_wrong_ones():
    configs = [{"us": 1, "vice": "half"}, {"us": 1, "vice": "triple"}, *GOOD[:2]]
    # B is passed, and already holds the right answer.
    with set_autotune_inputs(X, b := 2 * X):
        result = AutoTuner.from_kernel(double, configs).set_profile_args(**QUICK).run()
    assert statuses(result.trials) == {"": "timed", "half": "wrong", "triple": "wrong"}
    assert result.config == GOOD[0]
    np.testing.assert_array_equal(b, 2 * X)


def test_if_all_fail_the_error_lists_each_cause():
    configs = [{"us": 1, "vice": vice} for vice in ("fault", "triple", "large")]
    with pytest.raises(TuningError) as caught:
        tuned_double(configs, ref_prog=lambda a: 2 * a, **QUICK)()
    for cause in ("vice=fault", "ILLEGAL_ADDRESS", "vice=triple", "differ", "262144 bytes"):
        assert cause in str(caught.value)


def test_an_interrupted_search_resumes_and_a_finished_one_is_shipped(
    launched, tmp_path, monkeypatch
):
    checks = []

    def check(ours, theirs):
        checks.append(np.array_equal(ours, theirs))
        if len(checks) == 4:
            raise KeyboardInterrupt
        return checks[-1]

    def search():
        return tuned_double(GOOD[:6], ref_prog=lambda a: 2 * a, manual_check_prog=check, **QUICK)()

    with monkeypatch.context() as laptop:
        laptop.setenv("TILEGEN_BACKEND", "sim")
        assert not search().tuning.measured
    with pytest.raises(KeyboardInterrupt):
        search()
    assert not any(is_running(pid) for *_, pid in launched())
    assert len(search().tuning.ranked) == 6
    # One check in the simulator, two that were recorded, one that was lost, and the other four.
    assert len(checks) == 8

    launched()
    assert Records().export(tmp_path / "shipped.json") == 1
    monkeypatch.setenv("TILEGEN_RECORDS", str(tmp_path / "elsewhere"))
    Records().merge(tmp_path / "shipped.json")
    for backend in ("cuda", "sim"):
        monkeypatch.setenv("TILEGEN_BACKEND", backend)
        kernel = search()
        assert kernel.tuning.measured and kernel.config == GOOD[0]
    assert not launched() and len(checks) == 8


def test_indices_are_never_made_up(launched):
    seen = []

    def reference(a, rows):
        seen.append(rows)
        return a[rows]

    function = tilegen.jit(gather, out_idx=-1)
    kernel = tilegen.autotune(function, configs={"us": [200, 100]}, ref_prog=reference, **QUICK)()
    assert kernel.awaits == ["rows"] and not launched()
    rows = np.arange(256, dtype=np.int32)[::-1].copy()
    for _ in range(2):
        np.testing.assert_array_equal(kernel(X, rows), X[::-1])
    np.testing.assert_array_equal(seen, [rows])
    assert kernel.config == {"us": 100}


def test_the_model_spares_a_hopeless_candidate_from_being_timed(launched):
    function, options = tilegen.jit(repeated, out_idx=-1), QUICK | {"estimate": True}
    tuning = tilegen.autotune(function, configs={"turns": [4000, 2, 1]}, **options)().tuning
    outcomes = {trial.config["turns"]: trial.status for trial in tuning.trials}
    assert outcomes == {1: "timed", 2: "timed", 4000: "untried"}
    assert all(trial.estimate_ms > trial.bound_ms for trial in tuning.trials)
    # The stand-in takes less time for two turns, and its word is the last.
    assert tuning.config == {"turns": 2}


def test_a_spent_budget_ends_the_search_with_what_it_has():
    tuning = tuned_double(GOOD, budget=1e-3, **QUICK)().tuning
    assert 1 <= len(tuning.ranked) < 15 and len(tuning.trials) == 15


def test_the_schedule_is_searched_too():
    options = {"tilegen.persistent": False, "tilegen.panel": 0, "tilegen.ping_pong": False}
    configs = [{"block_M": 64, "block_N": 64, "tilegen.split_k": 1, "pass_configs": options}]
    kernel = tilegen.autotune(matmul, configs=configs, **QUICK)(128, 128, 128)
    trials = kernel.tuning.trials
    assert sorted(trial.status for trial in trials) == ["duplicate", "timed", "timed"]
    assert kernel.latency == pytest.approx(0.2, rel=1e-3)
    (launch,) = kernel.bind(*np.ones((2, 128, 128), np.float16))
    assert np.prod(launch.cluster) == 2


def test_a_hung_worker_dies_with_its_tuner(launched):
    script = (
        "from tests.tune.kernels import *; tuned_double([{'us': 1, 'vice': 'hang'}], workers=0)()"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as tuner:
        while not (runs := launched()) and tuner.poll() is None:
            time.sleep(0.1)
        tuner.kill()
    deadline = time.monotonic() + 60
    while is_running(runs[0][2]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert int(runs[0][2]) != os.getpid() and not is_running(runs[0][2])
