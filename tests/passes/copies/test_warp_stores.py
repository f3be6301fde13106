import numpy as np
import pytest

from tests.kernels.harness import EVERY_SCHEDULE, assert_equal, exact, integers, on, run
from tests.passes.copies.programs import overlapping_stores, rows_out, tile_add, tile_store
from tests.passes.harness import around, gemm
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Copy, For, Intrinsic
from tilegen.ir.walk import contains, find
from tilegen.passes.analysis.statements import is_warps_store, split_roles
from tilegen.passes.copies.warp_stores import store_by_warps
from tilegen.passes.memory.barriers import insert_barriers
from tilegen.passes.nodes import Barrier


def test_store_by_warps_gives_each_warp_its_rows():
    _, after = around(store_by_warps, gemm())
    stores = [copy for copy in find(after.body, Copy) if is_warps_store(copy)]
    assert [copy.dst.extents for copy in stores] == [(16, 128)] * 2
    waits = [stmt for stmt in find(after.body, Intrinsic) if stmt.name == "bulk_wait"]
    assert [constant(wait.args[0]) for wait in waits] == [0]


@on("sm_90a")
@pytest.mark.parametrize(("send", "step"), [(tile_store, 128), (overlapping_stores, 64)])
def test_warps_store_by_themselves_only_where_no_trip_overwrites_another(send, step):
    function = rows_out(send, blocks=1, dtype="float16")
    _, after = around(store_by_warps, function)
    assert any(map(is_warps_store, find(after.body, For)[-1].body)) == (step == 128)
    a, b, c = integers((300, 32)), integers((120, 32)), np.zeros((300, 120), np.float16)
    expected = c.copy()
    run(function, a, b, np.int32([2, 0]), c, schedules=EVERY_SCHEDULE)
    for k in range(2):
        expected[k * step :][:128] = exact(a[k * 128 :][:128]) @ exact(b).T
    assert_equal(c, expected)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_a_loop_of_additions_needs_no_barrier(target):
    _, after = around(insert_barriers, rows_out(tile_add), target)
    (loop,) = find(split_roles(after.body)[1], For)
    assert not contains(loop.body, Barrier)
