"""`make bench` from end to end, on small host tensors."""

import importlib.util
import json

import pytest

from benchmarks import bench, kernels
from benchmarks.cases import every_case
from benchmarks.movement.gpu_cases import FAMILIES
from tilegen.hardware.targets import TARGETS

pytestmark = pytest.mark.torch


def test_every_family_is_right_beside_its_peers(tmp_path):
    pytest.importorskip("torch")
    patterns = [
        "gemm-2048*",
        "gemm_gelu-2048*",
        "gemm_fp8-*",
        "attention-64-*-causal",
        "backward-64-*-causal",
        "mla-*x16x*",
        "soft*",
        "rms*",
        "decoding*",
    ]
    assert bench.main([*patterns, "--rehearse", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert len(rows) == 9
    absent = {"cuDNN", "efficient"} | (set() if importlib.util.find_spec("triton") else {"Triton"})
    for row in rows:
        estimate = row["columns"]["tilegen"]["estimate"]
        assert estimate["milliseconds"] > 0 and "error" not in estimate, (row["name"], estimate)
        for name, column in row["columns"].items():
            assert bool(column["failures"]) == (name in absent), (row["name"], name, column)
            assert "rate" not in column


@pytest.mark.parametrize("family", FAMILIES)
def test_a_workload_of_data_movement_suits_its_kernel_and_its_peers(family):
    pytest.importorskip("torch")
    from benchmarks.movement.gpu_workloads import PROBLEMS
    from benchmarks.workloads import TorchWorkload

    case = next(each for each in every_case(TARGETS["sm_100a"]) if each.family == family).shrunk()
    function = kernels.FACTORIES[family](**case.sizes, **case.candidates[0])
    problem = PROBLEMS[family](**case.sizes)
    for parameter, argument in zip(function.params, problem.arguments, strict=True):
        assert parameter.dtype.replace("float4_e2m1fn", "uint8") in str(argument.dtype)
        assert len(parameter.shape) == argument.dim() and argument.is_contiguous()
    workload = TorchWorkload(case, None, "cpu", lambda **sizes: problem)
    assert set(FAMILIES[family].rivals) <= {column for column, _ in problem.peers}
    for (column, variant), prepare in problem.peers.items():
        needs_gpu = column in ("scaled_mm", "flex") or variant == "varlen"
        # Each is a long compilation. `make bench ARGS=--rehearse` runs them.
        is_slow = variant.startswith("attention")
        if not (needs_gpu or is_slow) and (column != "cuDNN" or family == "conv"):
            workload.check(column, prepare())


def test_one_bad_element_is_a_wrong_result():
    torch = pytest.importorskip("torch")
    from benchmarks.workloads import WrongResult, compare, gemm

    torch.manual_seed(0)
    (a, b, _), _, expected, *_ = gemm(16, 256, 8192)
    compare(expected.bfloat16(), expected)
    with pytest.raises(WrongResult):
        compare(a[:, 16:].float() @ b[16:].float(), expected)
    (unwritten := expected.clone())[3, 5] = torch.nan
    with pytest.raises(WrongResult, match=r"1 of 4096 elements; \(3, 5\) is nan"):
        compare(unwritten, expected)
