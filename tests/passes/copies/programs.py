"""Loops that send a product to a tensor in each trip."""

import tilegen.language as T


def tile_add(C, part, row, limit):
    T.atomic_add(C[row, 0], part)


def guarded_adds(C, part, row, limit):
    for i, j in T.Parallel(*part.shape):
        if row + i < limit:
            T.atomic_add(C[row + i, j], part[i, j] * 2)


def tile_store(C, part, row, limit):
    T.copy(part, C[row, 0])


def overlapping_stores(C, part, row, limit):
    T.copy(part, C[row // 2, 0])


def counted_adds(C, part, row, limit):
    T.atomic_add(C[row, 0], part)
    T.atomic_add(C[0, 0], 1.0, memory_order="release")


def rows_out(send, blocks=2, N=120, dtype="float32", K=32):
    """Each block sends 128 rows of A @ B.T to C in each of its trips."""
    send = T.macro(send)

    @T.prim_func
    def function(
        A: T.Tensor((300, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        Counts: T.Tensor((2,), "int32"),
        C: T.Tensor((300, N), dtype),
    ):
        with T.Kernel(blocks, threads=256):
            a, b = T.alloc_shared((128, K), "float16"), T.alloc_shared((128, K), "float16")
            part = T.alloc_fragment((128, 128), "float32")
            T.copy(B[0, 0], b)
            limit = Counts[1]
            for k in T.Pipelined(Counts[0], num_stages=2):
                T.copy(A[k * 128, 0], a)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                send(C, part, k * 128, limit)

    return function
