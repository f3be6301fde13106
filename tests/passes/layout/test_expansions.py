import pytest

from examples.gemm_int4 import matmul_int4
from tests.passes.harness import around, outline
from tilegen.ir.nodes import For
from tilegen.ir.walk import find
from tilegen.passes.layout.expansions import halve_expansions


@pytest.mark.parametrize(("rows", "parts"), [(128, 2), (16, 1)])
def test_halve_expansions_only_where_an_mma_can_hide_one(rows, parts):
    _, after = around(
        halve_expansions,
        matmul_int4.get_tir(rows, 32768, 1024, block_M=rows, block_K=128, stages=4, threads=256),
    )
    (loop,) = find(after.body, For)
    assert [kind for kind in outline(loop.body) if kind != "Copy"] == ["Parallel", "Mma"] * parts
