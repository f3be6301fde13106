"""Whatever `join_loads` makes of a loop, the interpreter gives the same results."""

import pytest

import tilegen.language as T
from tests.passes.harness import around, assert_same_meaning
from tilegen.ir.effects import reads, replaces, writes
from tilegen.ir.nodes import For
from tilegen.ir.walk import find
from tilegen.passes.layout.joined_loads import join_loads


def loop(body):
    body = T.macro(body)

    @T.prim_func
    def main(
        X: T.Tensor((4, 8, 16), "float32"),
        Table: T.Tensor((32,), "int32"),
        Y: T.Tensor((3, 8, 16), "float32"),
    ):
        with T.Kernel(1, threads=32):
            tile, rows = T.alloc_shared((8, 16), "float32"), T.alloc_shared((8,), "int32")
            T.fill(tile, 7)
            T.copy(Table[8], rows)
            for k in T.Pipelined(3, num_stages=2):
                body(X, Table, Y, tile, rows, k)
                T.copy(tile, Y[k, :, :])

    return main


@loop
def interleaved_pages(X, Table, Y, tile, rows, k):
    for p in T.serial(2):
        for i, j in T.Parallel(4, 16):
            tile[i * 2 + p, j] = X[Table[k * 2 + p], i, j]


@loop
def columns_over_a_fill(X, Table, Y, tile, rows, k):
    T.fill(tile, 2)
    T.copy(X[k, 2:6, 0:4], tile[1:5, 8:12])
    T.copy(X[k + 1, 0:8, 4:8], tile[:, 10:14])


@loop
def pages_or_zeros(X, Table, Y, tile, rows, k):
    for p in T.serial(4):
        if Table[k + p] > 1:
            T.copy(X[Table[k + p], 0:2, :], tile[2 * p : 2 * p + 2, :])
        else:
            T.clear(tile[2 * p : 2 * p + 2, :])


@loop
def indices_that_are_updated(X, Table, Y, tile, rows, k):
    own = T.alloc_fragment((8,), "int32")
    T.copy(Table[k * 8], own)
    for i in T.Parallel(8):
        own[i] = own[i] + rows[7 - i]
    for i, j in T.Parallel(8, 16):
        tile[i, j] = X[own[i] // 2, own[i], j] * 3


@loop
def a_mask_at_the_tensors_edge(X, Table, Y, tile, rows, k):
    for i, j in T.Parallel(8, 16):
        tile[i, j] = T.if_then_else(k * 3 + i >= 8 or j > 12, 0, X[k, k * 3 + i, j])


@loop
def a_page_that_may_be_skipped(X, Table, Y, tile, rows, k):
    for p in T.serial(4):
        if Table[k + p] > 1:
            T.copy(X[k, 0:2, :], tile[2 * p : 2 * p + 2, :])


@loop
def pages_that_overlap(X, Table, Y, tile, rows, k):
    for p in T.serial(3):
        T.copy(X[Table[k + p], 0:4, :], tile[2 * p : 2 * p + 4, :])


@loop
def indices_that_each_trip_changes(X, Table, Y, tile, rows, k):
    for i, j in T.Parallel(8, 16):
        tile[i, j] = X[rows[i], i, j]
    for i in T.Parallel(8):
        rows[i] = 3 - rows[i]


@loop
def a_table_that_the_loop_writes(X, Table, Y, tile, rows, k):
    T.copy(X[Table[0], 0:4, :], tile[0:4, :])
    Table[0] = k
    T.copy(X[Table[0], 0:4, :], tile[4:8, :])


@loop
def a_read_between_the_halves(X, Table, Y, tile, rows, k):
    T.copy(X[k, 0:4, :], tile[0:4, :])
    T.copy(tile, Y[0, :, :])
    T.copy(X[k + 1, 0:4, :], tile[4:8, :])


JOINED = [
    interleaved_pages,
    columns_over_a_fill,
    pages_or_zeros,
    indices_that_are_updated,
    a_mask_at_the_tensors_edge,
    a_table_that_the_loop_writes,
]
LEFT = [
    a_page_that_may_be_skipped,
    pages_that_overlap,
    indices_that_each_trip_changes,
    a_read_between_the_halves,
]


@pytest.mark.parametrize("function", JOINED + LEFT)
def test_a_tile_has_one_load_of_tensors_if_that_keeps_the_meaning(function):
    _, after = around(join_loads, function)
    assert_same_meaning(function, after)
    (trip,) = (each.body for each in find(after.body, For) if each.stages)
    first, *others = (s for s in trip if any(tile.name == "tile" for tile in writes(s)))
    is_direct = all(buffer.scope == "global" for buffer in reads(first))
    assert (bool(replaces(first)) and is_direct and not others) == (function in JOINED)
