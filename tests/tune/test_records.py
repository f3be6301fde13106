"""Tuning records: nothing is lost, whatever happens to the files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tilegen
from tilegen.tune import Records, RecordWarning, Trial
from tilegen.tune.records import NO_GPU, Record

KEY = {"kernel": "double", "sizes": {"n": 256}}
SAMPLE = Path(__file__).with_name("sample_v1.json")


def record(name="a", gpu="H100", times=(1.0,)):
    return Record(KEY, gpu, {name: Trial({"block": 64}, "timed", times_ms=times)})


@pytest.fixture
def file(records):
    Records().add(record())
    Records().add(record(gpu="A100"))
    return next(records.glob("*.json"))


def test_concurrent_processes_lose_nothing(records):
    script = (
        "import sys\n"
        "from tilegen.tune.records import Record, Records, Trial\n"
        "input()\n"
        "for i in range(15):\n"
        "    trials = {f'{sys.argv[1]} {i}': Trial({}, 'timed')}\n"
        f"    Records().add(Record({KEY}, 'H100', trials))"
    )
    writers = [
        subprocess.Popen([sys.executable, "-c", script, str(n)], stdin=subprocess.PIPE)
        for n in range(4)
    ]
    for writer in writers:
        with writer.stdin as go:
            go.write(b"\n")
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(Records().find(KEY)[0].trials) == 60


def test_neither_an_estimate_nor_a_hastier_time_replaces_a_measurement():
    Records().add(record(times=(1.0, 0.9)))
    Records().add(record(times=(1.2,)))
    Records().add(Record(KEY, NO_GPU, {"a": Trial({"block": 64}, "simulated")}))
    assert [(r.gpu, r.trials["a"].ms) for r in Records().find(KEY)] == [
        ("H100", 0.9),
        (NO_GPU, None),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_reads_the_same(file, encoding, recwarn):
    before = list(Records())
    text = json.dumps(json.loads(file.read_text()), indent="\t", sort_keys=True)
    file.write_bytes(text.replace("1.0", "1").replace("\n", "\r\n").encode(encoding))
    assert list(Records()) == before and len(before) == 2 and not recwarn


@pytest.mark.parametrize(
    ("damage", "message", "sound"),
    [
        (lambda text: text[:200], "is not JSON", 0),
        (lambda text: "", "is not JSON", 0),
        (lambda text: "[]", "is not a file of tuning records", 0),
        (lambda text: text.replace('"version": 1', '"version": 2'), "needs a newer tilegen", 0),
        (lambda text: text.replace('"block": 64', '"block": 32', 1), "was edited: record 1", 1),
        (lambda text: text.replace('"records": [', '"records": [7,'), "was edited: record 1", 2),
    ],
)
def test_a_bad_file_is_named_and_kept(file, damage, message, sound, records, tmp_path):
    file.write_text(damaged := damage(file.read_text()))
    for refused in (Records(tmp_path / "other").merge, Records(tmp_path / "other").export):
        with pytest.raises(tilegen.ArgumentError, match=message):
            refused(file)
    with pytest.warns(RecordWarning, match=message):
        Records().add(record(gpu="B200"))
    assert [kept.read_text() for kept in records.glob("*.kept-*")] == [damaged]
    assert len(Records().find(KEY)) == sound + 1


def test_an_export_adds_to_an_earlier_one(file, tmp_path):
    Records(tmp_path / "other").add(record(gpu="B200"))
    assert Records().export(tmp_path / "all.json") == 2
    assert Records(tmp_path / "other").export(tmp_path / "all.json") == 3


def test_records_that_cannot_be_written_cost_a_warning(file):
    with pytest.warns(RecordWarning, match="cannot be written"):
        Records(file / "below").add(record())


def test_the_first_version_stays_readable():
    assert Records().merge(SAMPLE) == 1
    assert Records().find(KEY) == [record()]
