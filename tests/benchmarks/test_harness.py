"""The machinery of `make bench`, with made-up contenders and times in place of a GPU."""

import json
import os
import subprocess
import time
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import pytest

from benchmarks import bench, estimates, measure, report
from benchmarks.cases import GOALS, OURS, Case, describe, every_case
from benchmarks.journal import Entry, Journal
from tests.runtime import programs, standin
from tests.runtime.cuda.test_cuda import python
from tilegen.hardware.targets import TARGETS

#: 2e9 operations, so that a millisecond is 2 TFLOP/s.
CASE = Case("gemm", {"M": 1000, "N": 1000, "K": 1000}, [])
OTHER = Case("gemm", {"M": 2000, "N": 1000, "K": 1000}, [])


class Scripted:
    """Each contender's calls return its milliseconds in turn, and then the last for ever."""

    def __init__(self, scripts):
        self.contenders = {key: lambda key=key: lambda: self.call(key) for key in scripts}
        self.scripts, self.timed = scripts, []

    def call(self, key):
        script = self.scripts[key]
        step = script.pop(0) if len(script) > 1 else script[0]
        return key, step() if callable(step) else step

    def check(self, column, call):
        if call()[1] == "wrong":
            raise ValueError("a wrong result")

    def synchronize(self):
        pass

    def timer(self, call):
        key, milliseconds = call()
        self.timed.append(key)
        return milliseconds


@pytest.fixture
def journal(tmp_path):
    (found := Journal(tmp_path)).begin([CASE])
    return found


def results(journal, workload, rounds=3):
    for column, variant in workload.contenders:
        programs.kernel("f", [], []).save(journal.kernel_path(Entry(CASE.name, column, variant)))
    measure.serve(journal, lambda case: workload, workload.timer, rounds)
    return json.loads(json.dumps(report.collect(journal, {"gpu": "A <card>"})))


def test_the_cases_cover_every_goal_and_count_their_work():
    cases = {case.name: case for case in every_case(TARGETS["sm_90a"])}
    assert len(cases) == 6 + 6 + 2 + 4 + 3 * 4 * 2 + 2 * 2 * 2 + 2 + 19
    assert {case.family for case in cases.values()} == set(GOALS) - {"mxfp8", "nvfp4"}
    assert cases["gemm-8192x8192x8192"].rate(1) == pytest.approx(1099.5, 1e-4)
    assert cases["attention-128-16384"].rate(1) == pytest.approx(2199.0, 1e-4)
    assert cases["attention-128-16384-causal"].rate(1) == pytest.approx(1099.5, 1e-4)
    assert cases["backward-128-16384"].rate(1) == pytest.approx(5497.6, 1e-4)
    assert cases["mla-128x128x4096"].rate(1) == pytest.approx(146.03, 1e-4)
    assert cases["softmax-32768x4096"].rate(1) == pytest.approx(536.9, 1e-4)
    assert cases["conv-128x28x256x512"].rate(1) == pytest.approx(236.8, 1e-3)
    assert cases["decoding-32x8x4x8192x128"].rate(1) == pytest.approx(1073.7, 1e-4)
    for case in cases.values():
        assert len(set(map(describe, case.candidates))) == len(case.candidates) > 1


def test_the_fastest_variants_are_timed_afresh_and_in_turns(journal):
    fast, peer = (OURS, "fast"), ("cuBLAS", "mm")
    workload = Scripted({(OURS, "slow"): [9], fast: [0, 0.1, 1.0, 1.3, 0.9], peer: [2]})
    data = results(journal, workload)
    assert workload.timed[3:] == [fast, peer, peer, fast, fast, peer]
    (row,) = data["cases"]
    ours = row["columns"][OURS]
    assert (ours["variant"], ours["median"], ours["rate"], row["ratio"]) == ("fast", 1, 2, 2)
    assert ours["spread"] == pytest.approx(0.4)
    assert data["version"] == 1 and data["goals"]["gemm"]["verdict"] == "met"
    assert "2 ±20.0%      1 ±0.0%   2.00  fast" in report.table(data)
    assert report.is_sound(data)
    bars = ElementTree.fromstring(report.plot(data)).findall("{*}rect")
    assert [float(bar.get("width")) for bar in bars] == [400, 200]


@pytest.mark.parametrize("script", [["wrong"], [0, 1, 1, 1, 1, "wrong"]], ids=["first", "later"])
def test_a_wrong_result_gets_no_time_and_fails_the_run(journal, script):
    data = results(journal, Scripted({(OURS, "tile"): script, ("cuBLAS", "mm"): [2]}))
    assert "rate" not in data["cases"][0]["columns"][OURS]
    assert data["goals"]["gemm"]["verdict"] == "not measured"
    assert "a wrong result" in report.table(data) and not report.is_sound(data)


def test_a_failing_peer_costs_only_its_column(journal):
    scripts = {(OURS, "tile"): [4], ("cuBLAS", "mm"): [2], ("Triton", "x"): [lambda: 1 / 0]}
    data = results(journal, Scripted(scripts))
    assert data["cases"][0]["ratio"] == 0.5 and data["goals"]["gemm"]["verdict"] == "missed"
    assert "Triton, gemm-1000x1000x1000 (x): ZeroDivisionError" in report.table(data)
    assert report.is_sound(data)


def test_a_goal_is_not_met_by_the_cases_that_happened_to_run(journal):
    results(journal, Scripted({(OURS, "tile"): [1], ("cuBLAS", "mm"): [2]}))
    journal.begin([CASE, OTHER])
    data = report.collect(journal, {})
    assert data["goals"]["gemm"]["verdict"] == "incomplete"
    assert "not reached" in report.table(data) and not report.is_sound(data)


def test_an_estimate_stands_beside_the_time_with_its_error(journal):
    for variant, milliseconds in (("fast", 1.25), ("slow", 7)):
        journal.keep_estimate(Entry(CASE.name, OURS, variant), {"milliseconds": milliseconds})
    data = results(journal, Scripted({(OURS, "slow"): [9], (OURS, "fast"): [1]}))
    ours = data["cases"][0]["columns"][OURS]
    assert ours["estimate"] == {"milliseconds": 1.25, "rate": 1.6, "error": 0.25}
    assert ours["estimated_trials"] == {"slow": 7, "fast": 1.25}
    assert data["model"] == {"cases": 1, "mean_error": 0.25, "bias": 0.25, "worst": 0.25}
    assert "2  +25.0%      2 ±0.0%" in report.table(data) and "cases: 25.0%" in report.table(data)


def test_an_estimate_that_fails_costs_no_result(journal):
    journal.begin([replace(CASE, candidates=[{"block_M": 1}])])
    journal.kernel_path(Entry(CASE.name, OURS, "1")).write_text("no kernel")
    estimates.main(str(journal.folder), CASE.name, "H100", "132")
    data = results(journal, Scripted({(OURS, "1"): [1], ("cuBLAS", "mm"): [2]}))
    assert f"no estimate, {CASE.name}: ArgumentError" in report.table(data)
    assert data["cases"][0]["ratio"] == 2 and report.is_sound(data) and not data["model"]["cases"]


def treacherous_worker(journal):
    def prepare(case):
        bad = {("crash", ""): [lambda: os._exit(3)], ("hang", ""): [lambda: time.sleep(600)]}
        return Scripted({**(bad if case == CASE else {}), (OURS, "tile"): [1]})

    measure.HANG_SECONDS = 1
    measure.serve(journal, prepare, lambda call: call()[1], 2)


def test_a_contender_that_crashes_or_hangs_costs_only_itself(journal):
    journal.begin([CASE, OTHER])
    script = "from pathlib import Path; import tests.benchmarks.test_harness as t; "
    script += f"t.treacherous_worker(t.Journal(Path({str(journal.folder)!r})))"
    bench.supervise(journal, ["-c", script], dict(os.environ), time.monotonic() + 120)
    columns = journal.result(CASE.name)
    assert "status 3" in columns["crash"]["failures"][""] and columns["hang"]["failures"]
    assert columns[OURS]["milliseconds"] == journal.result(OTHER.name)[OURS]["milliseconds"]


def test_a_candidate_that_does_not_compile_costs_only_itself(journal):
    good, bad = ({"block_M": 1, "threads": threads} for threads in (32, 4096))
    journal.begin([case := Case("softmax", {"M": 4, "N": 64}, [bad, good])])
    bench.compile_all(journal, dict(os.environ), time.monotonic() + 120)
    good, bad = (Entry(case.name, OURS, describe(each)) for each in (good, bad))
    assert journal.kernel_path(good).exists() and not journal.failure(good)
    assert "CompileError" in journal.failure(bad)


def test_the_chosen_kernel_is_handed_to_the_profiler(journal, tmp_path):
    entry = Entry(CASE.name, OURS, "a tile")
    y = programs.TensorParameter("y", "int64", (1,), written=True)
    put = programs.step("put", "y", (0, "int32"), (0, "int64"))
    programs.kernel("f", [y], [put]).save(journal.kernel_path(entry))
    journal.finish(CASE.name, {OURS: {"variant": "a tile"}})
    (ncu := tmp_path / "ncu").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {tmp_path}/seen\n')
    ncu.chmod(0o755)
    assert bench.profile(journal, ["-m", "w"], {"PATH": str(tmp_path)}, tmp_path, 1e9)
    seen = (tmp_path / "seen").read_text().splitlines()
    assert "regex:^(put)$" in seen and seen[-6:] == ["-m", "w", "--once", *entry]


def test_through_the_stand_in_driver(tmp_path):
    environment = standin.build(tmp_path)
    done = python(environment, "-m", "benchmarks.bench", STANDIN_GPUS="")
    assert done.returncode == 2 and "bench needs a GPU" in done.stdout
    done = python(environment, "-m", "benchmarks.bench", "gem-*")
    assert done.returncode == 2 and "gemm-4096x4096x4096" in done.stdout
    script = """
import numpy
from benchmarks import measure
from tests.runtime import programs as p
y = p.TensorParameter("y", "int64", (1,), written=True)
put = p.kernel("f", [y], [p.step("put", "y", (0, "int32"), (0, "int64"))])
measure.FLUSH_MIB, measure.ROUND_MILLISECONDS = 1, 1
print(measure.gpu_milliseconds(lambda: put(numpy.zeros(1, "i8"))))
"""
    assert python(environment, "-c", script).stdout == "0.25\n"


@pytest.mark.parametrize("goal", ["bench", "calibrate"])
def test_make_installs_nothing_on_an_offline_host(tmp_path, goal):
    (tmp_path / "packed").mkdir()
    (tmp_path / "packed" / "tvm.tar.xz").touch()
    command = ["make", "--dry-run", "-f", standin.ROOT / "Makefile", goal]
    plan = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert f".{goal}" in plan and "pip" not in plan
