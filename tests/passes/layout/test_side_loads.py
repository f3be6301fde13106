import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import agrees, integers, on, sass
from tests.passes.harness import around
from tilegen.ir.nodes import Copy, For
from tilegen.ir.walk import find
from tilegen.passes.layout.side_loads import stage_side_loads


def weighted(weight, shape=(200, 200), dtype="float32", rows=128, depth=32, stages=2, writes=False):
    """Sums products, each multiplied by `weight(X, k, row, column, Table)`."""

    @T.prim_func
    def function(
        Table: T.Tensor((8,), "int32"),
        A: T.Tensor((200, 5 * depth), "float16"),
        X: T.Tensor(shape, dtype),
        C: T.Tensor((200, 64), "float32"),
    ):
        with T.Kernel(T.ceildiv(200, rows), threads=2 * rows) as bx:
            a = T.alloc_shared((rows, depth), "float16")
            b = T.alloc_shared((64, depth), "float16")
            part = T.alloc_fragment((rows, 64), "float32")
            total = T.alloc_fragment((rows, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(Table[0], num_stages=stages):
                T.copy(A[bx * rows, k * depth], a)
                T.copy(A[0, k * depth], b)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                entry = Table[k + 1]
                for i, j in T.Parallel(rows, 64):
                    total[i, j] += part[i, j] * weight(X, k, bx * rows + i, j, entry)
            T.copy(total, C[bx * rows, 0])
            if writes:
                X[0, 0] = 0

    return function


#: Each read, and the box that a trip loads for it.
READS = {
    "tile": (lambda X, k, i, j, n: X[i, k * 64 + j], (128, 64)),
    "transposed": (lambda X, k, i, j, n: X[k * 64 + j, i], (64, 128)),
    "row": (lambda X, k, i, j, n: X[k, j], (1, 64)),
    "column": (lambda X, k, i, j, n: X[i, k], (128, 4)),
    "scalar": (lambda X, k, i, j, n: X[3, k], (1, 4)),
    "groups": (lambda X, k, i, j, n: X[(k * 64 + j) // 32, i], (2, 128)),
    "folded": (lambda X, k, i, j, n: X[(k * 64 + j) // 16, (k * 64 + j) % 16], (4, 16)),
    "diagonals": (lambda X, k, i, j, n: X[1, i - k * 64 - j], (1, 196)),
    "from a table": (lambda X, k, i, j, n: X[2, n + j], (1, 68)),
    "lazy": (lambda X, k, i, j, n: T.if_then_else(k > 0, X[k - 1, j], 1.0), (1, 64)),
}


def boxes_of(function, target="sm_90a"):
    _, after = around(stage_side_loads, function, target)
    (loop,) = find(after.body, For)
    return [copy.src.extents for copy in find(loop.body, Copy) if copy.src.buffer.name == "X"]


@pytest.mark.parametrize("name", READS)
def test_stage_side_loads_copies_the_box_that_a_trip_reads(name):
    weight, box = READS[name]
    assert boxes_of(weighted(weight)) == [box]


@pytest.mark.parametrize(
    "function",
    [
        lambda: weighted(READS["row"][0], shape=(200, 201)),
        lambda: weighted(READS["row"][0], writes=True),
        lambda: weighted(lambda X, k, i, j, n: X[i * 8, k * 64 + j]),
        lambda: weighted(lambda X, k, i, j, n: T.if_then_else(n > 0, X[k // n, j], 1.0)),
        lambda: weighted(READS["tile"][0], depth=64, stages=5),
        lambda: weighted(READS["tile"][0], rows=64, depth=64, stages=4),
    ],
    ids=["odd rows", "written", "sparse", "guarded division", "a stage", "a resident block"],
)
def test_a_read_stays_if_tma_cannot_do_it_or_its_tile_would_cost_something(function):
    assert boxes_of(function()) == []


def every_read(X, k, i, j, n):
    return sum(weight(X, k, i, j, n) for weight, _ in READS.values()) + X[5, i] + X[6, j] + X[7, 7]


@on("sm_90a", "sm_100a")
def test_side_loads_give_zeros_past_the_edges_and_survive_a_loop_of_no_trips():
    function = weighted(every_read, stages=2)
    for trips in (5, 0):
        kernel = agrees(function, np.int32([trips, -70, -3, 0, 61, 190, 0, 0]))
    assert len(boxes_of(function)) == len(READS)
    assert "X is read before the loop" in kernel.explain()
    assert "X_staged: producer role, 1 stages" in kernel.explain()


@on("sm_90a", "sm_120a")
def test_a_narrow_tile_is_read_as_matrices():
    function = weighted(READS["tile"][0], dtype="float16")
    code = sass(agrees(function, np.int32([3, *integers(7, "int32")])))
    assert "LDSM" in code and "LDG.E.U16" not in code


def test_the_tiles_are_the_first_thing_to_go_if_memory_runs_out(monkeypatch):
    monkeypatch.setattr("tilegen.passes.layout.side_loads.spare_shared_bytes", lambda _: 2**20)
    kernel = tilegen.compile(weighted(READS["tile"][0], depth=64, stages=6), target="sm_90a")
    assert "X_staged" not in kernel.explain() and "a: producer role, 6 stages" in kernel.explain()
