"""What can be shown of `make calibrate` with no card: the probes time what they mean to."""

import json
import os
import re
import time

import numpy as np
import pytest

from benchmarks import bench, sass
from benchmarks.journal import Entry, Journal
from benchmarks.microbenchmarks import calibrate
from benchmarks.microbenchmarks.rig import PRELUDE, PROBES, RECORD, Figure, Probe, Rig
from tests.runtime.cuda.test_cuda import python
from tilegen.hardware.machine import CARDS, MACHINES, guesses
from tilegen.hardware.targets import TARGETS, find_target
from tilegen.toolkit.nvrtc import assemble, disassemble

GENERATIONS = ["sm_80", "sm_90a", "sm_100a"]


class MadeUpCard(Rig):
    """Takes the real sizes, but runs nothing: a measured instruction takes 40 cycles at 2 GHz."""

    def __init__(self, target):
        super().__init__(target)
        self.sources = {}

    def filled(self, size_bytes, byte=0):
        return None

    def run(self, source, trips, data=None, value=0, blocks=1, launches=1, cold=False):
        self.sources.setdefault(source.text, source)
        records = np.zeros((launches, blocks), RECORD)
        cycles = 1000 + trips * (30 + 40 * source.count)
        wave, records["multiprocessor"] = divmod(np.arange(blocks), self.multiprocessors)
        records["start_cycle"] = wave * (cycles + 300)
        records["stop_cycle"] = records["start_cycle"] + cycles
        records["start_ns"], records["stop_ns"] = records["start_cycle"], records["stop_cycle"]
        records["stop_ns"] //= 2
        return records


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")


@pytest.mark.parametrize("card", CARDS)
def test_every_guess_has_a_probe_and_every_probe_a_row(card):
    machine = MACHINES[card]
    rows = calibrate.rows_for(find_target(f"sm_{machine.capability}"))
    assert [row for row in guesses(card) if row not in rows and getattr(machine, row)] == []
    assert all(getattr(machine, row) > 0 for row in rows)


@pytest.mark.parametrize("name", GENERATIONS)
def test_the_measured_instructions_stand_between_the_readings_of_the_clock(name):
    rig = MadeUpCard(TARGETS[name])
    for row in calibrate.rows_for(rig.target):
        PROBES[row].measure(rig)
    sources = [source for source in rig.sources.values() if source.measures]
    # In one module, since the disassembler takes half a second to start.
    parts = (
        f"#define probe probe{n}\nnamespace n{n} {{\n{source.cuda}}}\n"
        for n, source in enumerate(sources)
    )
    built = assemble(PRELUDE + "".join(parts), rig.target)
    assert not built.notes and not any(usage.stack_bytes for usage in built.entries.values())
    listings = dict(re.findall(r"(?s)Function : (\w+)(.*?\.{10})", disassemble(built.cubin)))
    for n, source in enumerate(sources):
        code = sass.read(f"Function : {listings[f'probe{n}']}")
        timed = code.between(*code.find(r"CS2R \w+, SR_CLOCKLO"))
        assert timed.count(source.measures) == source.count, f"{source.text}\n{code}"
        assert source.shared_bytes + 1024 <= rig.target.shared_bytes


def test_the_figures_leave_out_the_loop_and_the_clock():
    rig = MadeUpCard(TARGETS["sm_90a"])
    expected = {"mufu_latency": 40, "mbarrier_latency": 20, "dram_latency_ns": 20}
    expected |= {"block_launch_cycles": 300, "clock_mhz": 2000, "tma_row_bytes": 256 * 64 / 40}
    assert {row: PROBES[row].measure(rig).value for row in expected} == pytest.approx(expected)
    branch = PROBES["branch_latency"].measure(rig)
    assert branch.details["cycles of a trip"] == 70 and 70 - 4 * 15 < branch.value < 70 - 4


@pytest.mark.parametrize("name", GENERATIONS)
def test_a_rehearsal_simulates_every_probe_and_shows_no_figure(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEGEN_TARGET", name)
    assert calibrate.main(["--rehearse", "--seconds=300", f"--out={tmp_path}"]) == 0
    figures = json.loads((tmp_path / "calibration.json").read_text())["figures"]
    assert capsys.readouterr().out.count(" ran\n") == len(figures) >= 15
    assert all(figure.keys() == {"table", "guessed"} for figure in figures.values())


def treacherous_worker(journal):
    scripts = {
        "l1_latency": lambda rig: 1 / 0,
        "port_bytes": lambda rig: os._exit(3),
        "launch_ns": lambda rig: time.sleep(600),
        "mufu_latency": lambda rig: Figure(38, {"trips": 5}),
    }
    PROBES.update({row: Probe(script, bool) for row, script in scripts.items()})
    calibrate.HANG_SECONDS = 0.5
    calibrate.serve(journal, Rig(TARGETS["sm_90a"]), list(scripts))


def test_a_probe_that_fails_crashes_or_hangs_costs_only_itself(tmp_path):
    script = "from pathlib import Path; import tests.benchmarks.test_microbenchmarks as t; "
    script += f"t.treacherous_worker(t.Journal(Path({str(tmp_path)!r})))"
    journal = Journal(tmp_path)
    bench.supervise(journal, ["-c", script], dict(os.environ), time.monotonic() + 120)
    assert "ZeroDivisionError" in journal.failure(Entry("l1_latency"))
    rows = ["l1_latency", "port_bytes", "launch_ns", "mufu_latency"]
    lines = calibrate.table(calibrate.collect(journal, rows, MACHINES["A100"], False)).splitlines()
    assert ["FAILED" in line for line in lines[1:]] == [True, True, True, False]
    table = MACHINES["A100"].mufu_latency
    assert lines[-1].split() == f"mufu_latency {table} guess 38.0 {38 / table:.2f} trips 5".split()


def test_through_the_stand_in_driver(standin_environment):
    program = ["-m", "benchmarks.microbenchmarks.calibrate"]
    done = python(standin_environment, *program, STANDIN_GPUS="")
    assert done.returncode == 2 and "calibrate needs a GPU" in done.stdout
    script = """
import sys
from benchmarks.microbenchmarks import calibrate as c
rig = c.Rig(c.default_target(), small=True)
rows = ["launch_ns", "dram_latency_ns", "tma_latency", "cluster_latency", "async_mma_queue"]
figures = {row: c.PROBES[row].measure(rig).value for row in rows}
print(rig.gpu, figures["launch_ns"], "tvm" in sys.modules)
"""
    done = python(standin_environment, "-c", script)
    assert done.stdout == "GPU 0 (Stand-in, sm_90) 250000.0 False\n", done.stderr
