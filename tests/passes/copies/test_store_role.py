from dataclasses import replace

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import EVERY_SCHEDULE, assert_equal, exact, integers, on, run
from tests.passes.copies.programs import rows_out, tile_add, tile_store
from tests.passes.harness import around, input_of, outline
from tilegen.ir.nodes import For
from tilegen.ir.walk import find
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.copies.epilogue import stage_stores
from tilegen.passes.copies.selection import choose_copies
from tilegen.passes.copies.store_role import add_store_role
from tilegen.passes.nodes import BulkCopy

#: Products that take longer than their additions.
LONG = {"K": 256, "dtype": "float16"}


def test_add_store_role_leaves_the_compute_role_no_addition():
    _, after = around(add_store_role, rows_out(tile_add, **LONG))
    (_, store), compute = split_roles(after.body)
    (loop,) = find(store.body, For)
    assert outline(loop.body)[-4:] == ["wait", "BulkCopy", "Intrinsic", "release"]
    assert not find(compute, BulkCopy)


def add_where_the_product_says(C, part, row, limit):
    peak = T.alloc_shared((128,), "float32")
    T.reduce_max(part, peak, dim=1)
    T.atomic_add(C[T.if_then_else(peak[0] > 0, row, 0), 0], part)


@pytest.mark.parametrize("send", [tile_store, add_where_the_product_says])
def test_add_store_role_leaves_what_another_role_cannot_do(send):
    before, after = around(add_store_role, rows_out(send, **LONG))
    assert after is before


def test_add_store_role_needs_a_slot_for_each_slice_of_a_trip():
    program = input_of(stage_stores, rows_out(tile_add, **LONG))
    sliced = stage_stores(replace(program, grid=replace(program.grid, spare_bytes=20000)))
    before = choose_copies(sliced)
    assert add_store_role(before) is before


def test_add_store_role_leaves_a_loop_that_its_additions_limit():
    before, after = around(add_store_role, rows_out(tile_add))
    assert after is before


def two_sums():
    """Each block adds its products to both tensors, but to the second only in odd trips."""
    Sums = T.Tensor((448, 64), "float32")

    @T.prim_func
    def function(
        A: T.Tensor((448, 448), "float16"), Counts: T.Tensor((5,), "int32"), C: Sums, D: Sums
    ):
        with T.Kernel(5) as bx:
            a, b = T.alloc_shared((64, 448), "float16"), T.alloc_shared((64, 448), "float16")
            part = T.alloc_fragment((64, 64), "float32")
            T.copy(A[bx * 64, 0], b)
            for k in T.Pipelined(Counts[bx], num_stages=2):
                T.copy(A[k * 64, 0], a)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                T.atomic_add(C[k * 64, 0], part)
                if k % 2 == 1:
                    T.atomic_add(D[k * 64, 0], part)

    return function


@pytest.mark.numeric
@on("sm_90a")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_store_role_follows_branches_and_uneven_tiles(persistent):
    a, counts = integers((448, 448)), np.int32([7, 0, 1, 4, 2])
    c, d = np.zeros((2, 448, 64), "float32")
    options = {"tilegen.persistent": persistent}
    kernel = run(two_sums(), a, counts, c, d, schedules=EVERY_SCHEDULE, pass_configs=options)
    trip = np.arange(448)[:, None] // 64
    expected = sum(
        (trip < n) * (exact(a) @ exact(a[64 * b :][:64]).T) for b, n in enumerate(counts)
    )
    assert_equal(c, expected)
    assert_equal(d, expected * (trip % 2))
    assert "store" in [role.name for role in kernel.schedules[0].roles]
