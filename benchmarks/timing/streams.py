"""Kernels that only move memory, for the check that no estimate beats the card's bandwidth."""

import tilegen.language as T

SIDE = 16384
Square = T.Tensor((SIDE, SIDE), "float16")


def copy(rows: int, columns: int):
    @T.prim_func
    def copy_tiles(X: Square, Y: Square):
        with T.Kernel(SIDE // columns, SIDE // rows) as (bx, by):
            x = T.alloc_shared((rows, columns), "float16")
            T.copy(X[by * rows, bx * columns], x)
            T.copy(x, Y[by * rows, bx * columns])

    return copy_tiles


def fill():
    @T.prim_func
    def fill_rows(Y: Square):
        with T.Kernel(SIDE, threads=256) as row:
            for j in T.Parallel(SIDE):
                Y[row, j] = 1

    return fill_rows


def add():
    """In small blocks, each of which lasts about one latency of DRAM."""

    @T.prim_func
    def add_pieces(X: Square, Y: Square, Z: Square):
        with T.Kernel(SIDE // 1024, SIDE) as (bx, row):
            for j in T.Parallel(1024):
                Z[row, bx * 1024 + j] = X[row, bx * 1024 + j] + Y[row, bx * 1024 + j]

    return add_pieces


def transpose():
    @T.prim_func
    def transpose_tiles(X: Square, Y: Square):
        with T.Kernel(SIDE // 64, SIDE // 64) as (bx, by):
            x = T.alloc_shared((64, 64), "float16")
            T.copy(X[by * 64, bx * 64], x)
            for j, i in T.Parallel(64, 64):
                Y[bx * 64 + j, by * 64 + i] = x[i, j]

    return transpose_tiles


def row_sums():
    """Through a deep ring of loads."""

    @T.prim_func
    def sum_rows(X: Square, Sums: T.Tensor((SIDE,), "float32")):
        with T.Kernel(SIDE // 32) as bx:
            x = T.alloc_shared((32, 256), "float16")
            parts = T.alloc_fragment((32, 256), "float32")
            sums = T.alloc_fragment((32,), "float32")
            T.clear(parts)
            for k in T.Pipelined(SIDE // 256, num_stages=4):
                T.copy(X[bx * 32, k * 256], x)
                for i, j in T.Parallel(32, 256):
                    parts[i, j] += x[i, j]
            T.reduce_sum(parts, sums, dim=1)
            T.copy(sums, Sums[bx * 32])

    return sum_rows


def gather():
    """Rows in the order of an array of indices."""

    @T.prim_func
    def gather_rows(X: Square, order: T.Tensor((SIDE,), "int32"), Y: Square):
        with T.Kernel(SIDE, threads=256) as row:
            for j in T.Parallel(SIDE):
                Y[row, j] = X[order[row], j]

    return gather_rows
