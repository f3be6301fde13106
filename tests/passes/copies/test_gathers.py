"""The share of a gathered tile that TMA gets."""

import pytest

from benchmarks.movement.kernels.gathers import gathered_gemm
from tests.passes.harness import around
from tilegen.ir.walk import find
from tilegen.passes.copies.gathers import gather_by_tma
from tilegen.passes.nodes import AsyncLoop, BulkCopy


@pytest.mark.parametrize(
    ("target", "block_N", "by_tma"), [("sm_100a", 256, 64), ("sm_100a", 128, 0), ("sm_90a", 256, 0)]
)
def test_gather_by_tma_takes_what_fits_beside_the_other_operand(target, block_N, by_tma):
    function = gathered_gemm(4096, 4096, 256, "tensor", 128, block_N, 64, 3, 256)
    _, after = around(gather_by_tma, function, target)
    gathered = sum(copy.dst.extents[0] for copy in find(after.body, BulkCopy) if copy.rows)
    copied = sum(loop.extents[0] for loop in find(after.body, AsyncLoop))
    assert (gathered, copied) == (by_tma, 128 - by_tma)
