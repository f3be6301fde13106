from dataclasses import replace

import pytest

import tilegen
import tilegen.language as T
from tests.passes.harness import around, attention, gemm, input_of, kernel, outline
from tilegen.ir.walk import find, rewrite
from tilegen.passes.mma.explicit import check_cta_groups, fence_authors_copies
from tilegen.passes.mma.selection import choose_emitters
from tilegen.passes.nodes import Mma


@pytest.mark.parametrize(
    ("target", "emitter"), [("sm_80", "mma.sync"), ("sm_90a", "wgmma"), ("sm_100a", "tcgen05")]
)
def test_choose_emitters_takes_the_targets_own_instruction(target, emitter):
    _, after = around(choose_emitters, gemm(), target)
    assert [mma.by.name for mma in find(after.body, Mma)] == [emitter]


def test_choose_emitters_copies_an_operand_to_where_the_plan_wants_it():
    @kernel(dtype="float16")
    def function(X, Y):
        a, b = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
        total = T.alloc_fragment((64, 64), "float32")
        T.gemm(a, b, total, clear_accum=True, emitter="wgmma")

    _, after = around(choose_emitters, function)
    assert outline(after.body) == ["Parallel", "Mma"]
    copy, mma = after.body
    assert mma.b.buffer is copy.body[0].buffer and mma.b.buffer.scope == "shared"


def test_check_cta_groups_refuses_a_pair_beside_a_single_block():
    program = input_of(check_cta_groups, attention(), "sm_100a")
    assert check_cta_groups(program) is program
    first = find(program.body, Mma)[0]
    mixed = rewrite(program.body, lambda s: [replace(s, pair=True) if s is first else s])
    with pytest.raises(tilegen.CompileError, match="another in the kernel is for a pair"):
        check_cta_groups(program.with_body(mixed))


@pytest.mark.parametrize(("target", "fences"), [("sm_80", []), ("sm_90a", ["fence_proxy_async"])])
def test_fence_authors_copies_fences_only_for_an_asynchronous_reader(target, fences):
    @kernel(dtype="float16")
    def function(X, Y):
        tx, tile = T.get_thread_binding(), T.alloc_shared((64, 64), "float16")
        total = T.alloc_fragment((64, 64), "float32")
        T.ptx_cp_async(T.address_of(tile[tx // 8, tx % 8 * 8]), T.address_of(X[0, 0]), 8)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        T.gemm(tile, tile, total, clear_accum=True)

    _, after = around(fence_authors_copies, function, target)
    assert [stmt.name for stmt in after.body[2:-1]] == ["cp_async_wait", *fences]
