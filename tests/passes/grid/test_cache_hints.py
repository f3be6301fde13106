import pytest

import tilegen.language as T
from tests.passes.harness import around
from tilegen.ir.walk import find
from tilegen.passes.grid.cache_hints import hint_streamed_loads
from tilegen.passes.nodes import BulkCopy


@pytest.mark.parametrize(
    ("rows", "step", "expected"), [(1, 128, "evict_first"), (2, 128, None), (1, 64, None)]
)
def test_weights_that_no_other_block_reads_are_evicted_first(rows, step, expected):
    @T.prim_func
    def main(
        A: T.Tensor((64 * rows, 4096), "float16"),
        W: T.Tensor((8192, 4096), "float16"),
        Out: T.Tensor((64 * rows, 8192), "float32"),
    ):
        with T.Kernel(64, rows) as (bx, by):
            a, w = T.alloc_shared((64, 64), "float16"), T.alloc_shared((128, 64), "float16")
            total = T.alloc_fragment((64, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(64, num_stages=3):
                T.copy(A[by * 64, k * 64], a)
                T.copy(W[bx * step, k * 64], w)
                T.gemm(a, w, total, transpose_B=True)
            T.copy(total, Out[by * 64, bx * 128])

    _, after = around(hint_streamed_loads, main)
    a, w, *_ = (copy.src.buffer.eviction for copy in find(after.body, BulkCopy))
    assert (a, w) == (None, expected)
