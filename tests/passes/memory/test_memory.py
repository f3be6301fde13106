import pytest

import tilegen.language as T
from tests.kernels.harness import refused
from tests.passes.harness import around, attention, input_of, kernel, outline
from tilegen.ir.effects import reads
from tilegen.ir.inline import InlinePtx
from tilegen.ir.walk import find
from tilegen.passes.analysis.statements import rings_in
from tilegen.passes.memory.allocation import allocate
from tilegen.passes.memory.barriers import insert_barriers
from tilegen.passes.memory.cp_async_waits import merge_cp_async_waits
from tilegen.passes.memory.register_budgets import check_register_budgets
from tilegen.passes.memory.role_registers import share_registers
from tilegen.passes.memory.tmem_fences import place_tmem_fences
from tilegen.passes.memory.wgmma_waits import complete_wgmma_waits, expose_wgmma_reads
from tilegen.passes.nodes import Barrier


def test_merge_cp_async_waits_lets_q_land_while_the_ring_fills():
    before, after = around(merge_cp_async_waits, attention(), "sm_80")
    assert [ring.tiles[0].name for ring in rings_in(before.body)] == ["q", "k"]
    assert [ring.tiles[0].name for ring in rings_in(after.body)] == ["k"]


def by_hand(waits):
    @kernel(dtype="float16")
    def function(X, Y):
        tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.fill(tile, 1)
        T.wgmma_gemm(tile, tile, total, clear_accum=True)
        if waits:
            T.wait_wgmma(0)
        for i, j in T.Parallel(64, 64):
            tile[i, j] = total[i, j]

    return function


def test_expose_wgmma_reads_makes_the_authors_wait_read_the_tile():
    before, after = around(expose_wgmma_reads, by_hand(waits=True))
    assert outline(after.body) == ["Parallel", "Mma", "MmaWait", "Parallel"]
    assert not reads(before.body[2]) and reads(after.body[2]) == {after.body[1].a.buffer}


@pytest.mark.parametrize("waits", [False, True])
def test_complete_wgmma_waits_adds_one_only_if_it_is_missing(waits):
    before, after = around(complete_wgmma_waits, by_hand(waits))
    assert ("MmaWait" in outline(before.body)) == waits
    assert outline(after.body).count("MmaWait") == 1


@pytest.mark.parametrize(("together", "size"), [(False, 16384), (True, 32768)])
def test_allocate_overlaps_tiles_unless_they_are_live_together(together, size):
    @kernel()
    def function(X, Y):
        first, second = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
        T.copy(X, first)
        T.copy(first, Y)
        T.copy(X, second)
        T.copy(first if together else second, Y)

    _, after = around(allocate, function, "sm_80")
    assert after.arena.shared_bytes == size


@pytest.mark.parametrize(("crosses", "count"), [(False, 0), (True, 1)])
def test_insert_barriers_adds_one_only_if_data_crosses_threads(crosses, count):
    @kernel(threads=64)
    def function(X, Y):
        tx, tile = T.get_thread_binding(), T.alloc_shared((64,), "float32")
        tile[tx] = X[0, tx]
        Y[0, tx] = tile[63 - tx if crosses else tx]

    _, after = around(insert_barriers, function)
    assert outline(after.body) == ["Store", *["Barrier"] * count, "Store"]
    assert all(each.made_by == "memory.insert_barriers" for each in find(after.body, Barrier))


def budgets(consumers):
    @kernel(threads=384)
    def function(X, Y):
        if T.get_thread_binding() < 128:
            T.dec_max_nreg(24)
        else:
            T.inc_max_nreg(consumers)  # refused

    return function


def test_check_register_budgets_refuses_an_increase_that_would_hang():
    before, after = around(check_register_budgets, budgets(240))  # 24 + 2 x 240 = 3 x 168
    assert after.body == before.body
    program = input_of(check_register_budgets, budgets(248))
    with refused("wait for ever"):
        check_register_budgets(program)


def test_place_tmem_fences_stand_on_both_sides_of_the_barrier():
    @kernel(dtype="float16", shape=(128, 128))
    def function(X, Y):
        a, b = T.alloc_fragment((128, 128), "float16"), T.alloc_shared((128, 128), "float16")
        total = T.alloc_fragment((128, 128), "float32")
        T.copy(X, b)
        T.copy(X, a)
        T.gemm(a, b, total, clear_accum=True)

    _, after = around(place_tmem_fences, function, "sm_100a")
    start = outline(after.body).index("Transfer")
    handover = after.body[start : start + 5]
    assert outline(handover) == ["Transfer", "InlinePtx", "Barrier", "InlinePtx", "Mma"]
    sides = [fence.code.removeprefix("tcgen05.fence::") for fence in find(handover, InlinePtx)]
    assert sides == ["before_thread_sync", "after_thread_sync"]


def test_share_registers_gives_the_loaders_registers_to_the_compute_role():
    before, after = around(share_registers, attention(128, block_N=128))
    ((compute, load),) = (schedule.roles for schedule in after.schedules)
    assert not before.schedules[0].roles and after.body == before.body
    assert (compute.name, compute.warps, load.name, load.warps) == ("compute", 8, "load", 1)
    # Registers are allocated to whole warpgroups, and an even share is 168.
    assert 256 * compute.registers + 128 * load.registers <= 65536 and compute.registers > 168
