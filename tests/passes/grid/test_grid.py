from itertools import product
from math import prod

import numpy as np
import pytest

from tests.passes.harness import around, attention, gemm
from tilegen.ir.evaluate import evaluate
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Let
from tilegen.ir.walk import find
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.grid.plan import plan_grid
from tilegen.passes.grid.residency import plan_residency
from tilegen.passes.grid.tile_scheduler import schedule_tiles
from tilegen.passes.nodes import BulkCopy, TileLoop


def test_plan_grid_leaves_one_wave_alone():
    before, after = around(plan_grid, gemm())
    assert (after.grid.cluster, after.grid.persistent, after.grid.panel) == ((1, 1, 1), False, 0)
    assert after.body == before.body


def test_plan_grid_multicasts_the_larger_tile_in_halves():
    _, after = around(plan_grid, gemm(4096, 4096, block_N=256, threads=256))
    assert (after.grid.cluster, after.grid.persistent) == ((1, 2, 1), True)
    a, b = find(after.body, BulkCopy)
    assert (a.multicast, constant(b.multicast)) == (None, 0b11)
    assert (prod(a.src.extents), prod(b.src.extents)) == (128 * 64, 64 * 256 // 2)


def test_plan_grid_starts_with_the_longest_tiles():
    _, after = around(plan_grid, attention(causal=True))
    assert after.grid.longest_first and not after.grid.persistent


def test_plan_residency_spares_what_a_persistent_blocks_rings_leave():
    _, after = around(plan_residency, gemm(4096, 4096, block_N=256, threads=256))
    rings, mbarriers = 3 * (128 + 256) * 64 * 2, 6 * 8
    assert after.grid.spare_bytes == 227 * 1024 - rings - mbarriers


@pytest.mark.parametrize("panel", [0, 2, 3])
def test_schedule_tiles_visits_every_tile_once(panel):
    before, after = around(schedule_tiles, gemm(128 * 5, 128 * 7), persistent=True, panel=panel)
    consumer, visited = split_roles(after.body)[1], []
    (loop,) = find(consumer, TileLoop)
    for worker in range(4):
        values = {after.kernel.blocks[0]: worker, after.workers: 4}
        values[loop.var] = np.arange(evaluate(loop.extent, values))
        for name in find(consumer, Let):
            values[name.var] = evaluate(name.value, values)
        visited += zip(*(values[index] for index in before.kernel.blocks[:2]), strict=True)
    assert sorted(visited) == list(product(range(7), range(5)))
