from dataclasses import replace

import pytest

import tilegen.language as T
from tests.passes.harness import around, gemm, input_of, kernel, outline
from tilegen.ir.nodes import Copy
from tilegen.ir.walk import find
from tilegen.passes.copies.epilogue import stage_stores
from tilegen.passes.copies.selection import choose_copies


@pytest.mark.parametrize(("spare_bytes", "widths"), [(32768, [128]), (16384, [64, 64]), (8192, [])])
def test_stage_stores_goes_in_as_few_slices_as_there_is_room_for(spare_bytes, widths):
    program = input_of(stage_stores, gemm())
    after = stage_stores(replace(program, grid=replace(program.grid, spare_bytes=spare_bytes)))
    stores = [copy for copy in find(after.body, Copy) if copy.dst.buffer.scope == "global"]
    assert [copy.dst.extents for copy in stores] == [(128, width) for width in widths]


@pytest.mark.parametrize(("target", "store"), [("sm_80", "Parallel"), ("sm_90a", "BulkCopy")])
def test_choose_copies_keeps_two_loads_in_flight_and_stores_by_tma_if_it_can(target, store):
    @kernel()
    def function(X, Y):
        top, bottom = T.alloc_shared((32, 64), "float32"), T.alloc_shared((32, 64), "float32")
        T.copy(X[0, 0], top)
        T.copy(X[32, 0], bottom)
        T.copy(bottom, Y[0, 0])

    _, after = around(choose_copies, function, target)
    assert outline(after.body) == ["AsyncLoop", "AsyncLoop", "commit", "wait", store]
