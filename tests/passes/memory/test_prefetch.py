"""Which serial loops load ahead, and how far."""

import pytest

from benchmarks.movement.kernels.streaming import online_softmax, pooling
from tests.passes.harness import around, outline
from tilegen.ir.effects import writes
from tilegen.passes.memory.prefetch import prefetch_trips


@pytest.mark.parametrize(("segments", "trips"), [(64, 8), (4096, 4)])
def test_prefetch_trips_goes_further_where_the_grid_has_few_threads(segments, trips):
    _, after = around(prefetch_trips, pooling(0, 1024, segments, 1024, 128), "sm_100a")
    assert outline(after.body)[-4:] == ["If", "For", "For", "Parallel"]
    assert len(writes(after.body[-4])) == trips


def test_prefetch_trips_leaves_a_loop_whose_many_warps_have_enough_in_flight():
    before, after = around(prefetch_trips, online_softmax(0, 8192, 1, 2048, 128), "sm_100a")
    assert after.body == before.body
