import pytest

from benchmarks.movement.kernels.scaled import scaled_gemm
from tests.passes.harness import around
from tilegen.ir.nodes import Copy, For, Parallel
from tilegen.ir.walk import find
from tilegen.passes.analysis.periods import period_of
from tilegen.passes.mma.padding import pad_operands
from tilegen.passes.mma.scales import stage_scales
from tilegen.passes.nodes import Mma

MXFP8, NVFP4 = ("mxfp8_e4m3",) * 2, ("nvfp4",) * 2


def after(step, formats, order="rows", K=4096):
    function = scaled_gemm(256, 256, K, formats, order, 128, 128, 128, 3, 128)
    _, program = around(step, function, "sm_100a")
    return program, find(program.body, For)[0]


@pytest.mark.parametrize(
    ("formats", "order", "K", "periods", "loops"),
    [
        (MXFP8, "rows", 4096, [8, 8], 2),
        (NVFP4, "rows", 4096, [4, 4], 2),
        (NVFP4, "columns", 4096, [1, 1], 2),
        (NVFP4, "chunks", 4096, [1, 1], 0),
        # Rows of 11 bytes are out of reach of TMA and cp.async, so the loops read the tensors.
        (MXFP8, "rows", 352, [], 2),
    ],
)
def test_stage_scales_loads_boxes_and_reorders_what_it_must(formats, order, K, periods, loops):
    program, loop = after(stage_scales, formats, order, K)
    boxes = [copy.src for copy in find(loop.body, Copy)[2:]]
    found = [period_of(box, loop, program.facts) for box in boxes]
    assert [period.trips if period else 1 for period in found] == periods
    assert len(find(loop.body, Parallel)) == loops


@pytest.mark.parametrize(("narrow", "copies"), [("mxfp4", 0), ("mxfp6_e2m3", 1)])
def test_pad_operands_copies_only_what_has_a_byte_for_each_element(narrow, copies):
    _, loop = after(pad_operands, ("mxfp8_e4m3", narrow))
    (mma,) = find(loop.body, Mma)
    assert (mma.a.buffer.packed, mma.b.buffer.packed) == (False, True)
    assert len(find(loop.body, Parallel)) == copies
