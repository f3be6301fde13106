"""What the tuner keeps, in memory and on disk, follows every change; and writers lose nothing."""

import functools
import multiprocessing
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.tune.kernels import X, tuned_double
from tilegen.autotuner import AutoTuner
from tilegen.tune import Records, TuningError
from tilegen.tune.records import Record, read
from tilegen.tune.trials import Trial

EXPECTED = 2


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")


def mapped(x, function, note=""):
    x: T.Tensor((256,), "float32")
    y = T.empty((256,), "float32")
    with T.Kernel(1):
        for i in T.Parallel(256):
            y[i] = function(x[i])
    return y


def test_functions_that_are_described_alike():
    configs = [{"function": lambda x: x + 1}]
    tuned = tilegen.autotune(tilegen.jit(mapped), configs=configs, budget=0)
    np.testing.assert_array_equal(tuned(X), X + 1)
    configs[0] = {"function": lambda x: x + 2}
    np.testing.assert_array_equal(tuned(X), X + 2)
    for step in (3, 4):
        np.testing.assert_array_equal(tuned(X, lambda x, step=step: x + step), X + step)


def test_an_activation_follows_what_it_reads():
    class Settings:
        gain = 2

    def activation(x):
        return x * Settings.gain

    a = np.eye(16, dtype=np.float32)
    for Settings.gain in (2, 3):
        product = tilegen.ops.gemm(a, a, activation=activation)
        np.testing.assert_array_equal(product, a * Settings.gain)


def expected(a, factor=1):
    return EXPECTED * factor * a


def test_a_verdict_belongs_to_what_the_reference_computes(monkeypatch):
    tuned_double([{}], ref_prog=functools.partial(expected, factor=1))()
    with pytest.raises(TuningError):
        tuned_double([{}], ref_prog=functools.partial(expected, factor=2))()
    monkeypatch.setitem(globals(), "EXPECTED", 3)
    with pytest.raises(TuningError):
        tuned_double([{}], ref_prog=functools.partial(expected, factor=1))()


def test_any_text_in_a_report(tmp_path):
    configs = [{"function": abs, "note": "</text>&\0\x1b\n\udce9"}]
    tuning = tilegen.autotune(tilegen.jit(mapped), configs=configs).compile(X).tuning
    tuning.plot(tmp_path / "plot.svg")
    shown = r"note=</text>&\x00\x1b\n\udce9"
    assert shown in "".join(ET.parse(tmp_path / "plot.svg").getroot().itertext())
    assert shown in tuning.table()
    (trial,) = next(iter(Records())).trials.values()
    assert trial.config["note"] == configs[0]["note"]


def test_options_that_would_be_dropped_are_refused():
    with pytest.raises(tilegen.ArgumentError, match="backend is 'wall'"):
        tuned_double([{}], backend="wall")
    with pytest.raises(tilegen.ArgumentError, match="by position"):
        AutoTuner(mapped, [{}]).set_profile_args(1, 1, 1, tilegen.TensorSupplyType.One)


def share(folder, number):
    for step in range(5):
        trials = {f"{number} {step}": Trial({}, "timed", times_ms=(1.0,))}
        own = Records(folder / f"own{number}")
        own.add(Record({"kernel": "k"}, "gpu", trials))
        own.export(folder / "out" / ("link.json" if number % 2 else "all.json"))
        Records(folder / "common").merge(folder / "out" / "all.json")


def test_processes_that_export_and_import_at_once(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "link.json").symlink_to("all.json")
    forking = multiprocessing.get_context("fork")
    jobs = [forking.Process(target=share, args=(tmp_path, number)) for number in range(4)]
    for job in jobs:
        job.start()
    assert [job.join() or job.exitcode for job in jobs] == [0] * 4
    for (record,) in (read(out / "all.json"), Records(tmp_path / "common")):
        assert len(record.trials) == 20
    assert sorted(path.name for path in out.iterdir()) == ["all.json", "link.json"]
