"""`make bench` from end to end, on small host tensors."""

import importlib.util
import json

import pytest

from benchmarks import bench

pytestmark = pytest.mark.torch


def test_every_family_is_right_beside_its_peers(tmp_path):
    pytest.importorskip("torch")
    patterns = [
        "gemm-2048*",
        "gemm_gelu-2048*",
        "gemm_fp8-*",
        "attention-64-*-causal",
        "soft*",
        "rms*",
    ]
    assert bench.main([*patterns, "--rehearse", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert len(rows) == 6
    absent = {"cuDNN"} | (set() if importlib.util.find_spec("triton") else {"Triton"})
    for row in rows:
        estimate = row["columns"]["tilegen"]["estimate"]
        assert estimate["milliseconds"] > 0 and "error" not in estimate, (row["name"], estimate)
        for name, column in row["columns"].items():
            assert bool(column["failures"]) == (name in absent), (row["name"], name, column)
            assert "rate" not in column


def test_one_bad_element_is_a_wrong_result():
    torch = pytest.importorskip("torch")
    from benchmarks.workloads import WrongResult, compare, gemm

    torch.manual_seed(0)
    (a, b, _), _, expected, _ = gemm(16, 256, 8192)
    compare(expected.bfloat16(), expected)
    with pytest.raises(WrongResult):
        compare(a[:, 16:].float() @ b[16:].float(), expected)
    (unwritten := expected.clone())[3, 5] = torch.nan
    with pytest.raises(WrongResult, match=r"1 of 4096 elements; \(3, 5\) is nan"):
        compare(unwritten, expected)
