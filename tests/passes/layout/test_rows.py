"""What a row costs before and after its elements: its tables, and its extreme."""

import pytest

import tilegen.language as T
from tests.passes.harness import around, kernel, outline
from tilegen.ir.effects import reads
from tilegen.ir.nodes import Parallel
from tilegen.ir.walk import find
from tilegen.passes.layout.late_widening import widen_after_extremes
from tilegen.passes.layout.row_tables import read_row_tables_once
from tilegen.passes.nodes import Fold


@pytest.mark.parametrize(
    ("reduce", "dtype"), [(T.reduce_max, "float16"), (T.reduce_sum, "float32")]
)
def test_widen_after_extremes_leaves_sums_wide(reduce, dtype):
    @kernel(dtype="float16")
    def centre(X, Y):
        x, found = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
        T.copy(X, x)
        reduce(x, found)
        for i, j in T.Parallel(64, 64):
            Y[i, j] = x[i, j] - found[i]

    _, after = around(widen_after_extremes, centre)
    assert find(after.body, Fold)[0].src.dtype == dtype


@pytest.mark.parametrize("is_constant", [True, False])
def test_read_row_tables_once_takes_only_tables_that_never_change(is_constant):
    @kernel(dtype="int32", shape=(4, 2048))
    def weigh(X, Y):
        x, Table = T.alloc_fragment((4, 2048), "int32"), X if is_constant else Y
        T.copy(X, x)
        for i, j in T.Parallel(4, 2048):
            x[i, j] *= Table[0, Table[1, i]]
        T.copy(x, Y)

    before, after = around(read_row_tables_once, weigh)
    scopes = {buffer.scope for buffer in reads(find(after.body, Parallel)[-2])}
    assert ("global" not in scopes) == is_constant == (outline(after.body) != outline(before.body))
