import pytest

from benchmarks.movement.kernels.scaled import scaled_gemm
from tests.passes.harness import around, gemm
from tilegen.ir.expr import constant
from tilegen.passes.analysis.statements import is_step
from tilegen.passes.copies.drains import drain_accumulators
from tilegen.passes.nodes import Transfer


def scaled():
    return scaled_gemm(4096, 4096, 1024, ["mxfp8_e4m3"] * 2, "chunks", 128, 256, 128, 3, 128)


def filling_tensor_memory():
    return gemm(8192, 8192, block_M=256, block_N=256, threads=256)


@pytest.mark.parametrize(
    ("function", "shift", "order"),
    [
        (scaled, 192, [0, 192, "release", 64, 128]),
        (filling_tensor_memory, 0, [0, 64, 128, 192, "release"]),
    ],
)
def test_drain_accumulators_releases_before_the_last_stores(function, shift, order):
    _, after = around(drain_accumulators, function(), "sm_100a")
    steps = [s for s in after.body if isinstance(s, Transfer) or is_step(s, "release")]
    assert [
        constant(s.tile.starts[1]) if isinstance(s, Transfer) else s.step for s in steps
    ] == order
    release = steps[order.index("release")]
    at = after.body.index(release)
    assert release.ring.shift == shift
    assert [type(stmt) for stmt in after.body[at - 2 : at]] == [Transfer, Transfer]
