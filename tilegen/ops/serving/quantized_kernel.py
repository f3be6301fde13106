"""The kernel of `quantized_gemm`. It says only what each weight is, and multiplies by that."""

# An eager kernel declares its tensors by annotating its parameters again.
# mypy: disable-error-code="no-redef, valid-type"

from __future__ import annotations

from typing import NamedTuple, no_type_check

import tilegen
import tilegen.language as T
from tilegen.ops.matmul import Operand


class Problem(NamedTuple):
    """What is compiled in. The number of rows is read at each launch."""

    N: int
    K: int
    bits: int
    #: The weights along K that share a scale.
    group: int
    dtype: str
    a_stride: int
    scales: Operand
    out_dtype: str
    zeros: Operand | None = None
    bias_dtype: str | None = None
    #: If set, one tile has all the rows. The grid is then fixed, so that K can be split.
    most_rows: int | None = None


@tilegen.jit
@no_type_check
def product(A, Codes, Scales, Zeros, Bias, problem, block_M, block_N, block_K, stages, threads):
    p, rows, per_byte = problem, T.dynamic("rows"), 8 // problem.bits
    stored = "uint8" if p.bits == 4 else "int8"
    A: T.StridedTensor((rows, p.K), (p.a_stride, 1), p.dtype)
    Codes: T.Tensor((p.N, p.K // per_byte), stored)
    Scales: p.scales.declared()
    if p.zeros:
        Zeros: p.zeros.declared()
    if p.bias_dtype:
        Bias: T.Tensor((p.N,), p.bias_dtype)
    Out = T.empty((rows, p.N), p.out_dtype)

    grid = T.ceildiv(p.N, block_N), T.ceildiv(p.most_rows or rows, block_M)
    name = f"quantized_gemm_int{p.bits}_block{block_M}x{block_N}x{block_K}"
    with T.Kernel(*grid, threads=threads, name=name) as (bx, by):
        a = T.alloc_shared((block_M, block_K), p.dtype)
        codes = T.alloc_shared((block_N, block_K // per_byte), stored)
        weights = T.alloc_fragment((block_N, block_K), p.dtype)
        total = T.alloc_fragment((block_M, block_N), "float32")
        row, column = by * block_M, bx * block_N

        T.clear(total)
        for k in T.Pipelined(T.ceildiv(p.K, block_K), num_stages=stages):
            T.copy(A[row, k * block_K], a)
            T.copy(Codes[column, k * (block_K // per_byte)], codes)
            for n, j in T.Parallel(block_N, block_K):
                place = [], column + n, (k * block_K + j) // p.group if p.group < p.K else 0
                code = T.cast(codes[n, j // per_byte], "int32")
                if p.bits == 4:
                    code = (code >> (j % 2 * 4)) & 15
                zero = Zeros[p.zeros.corner(*place)] if p.zeros else 8 * (p.bits == 4)
                weights[n, j] = (
                    T.cast(code - zero, p.scales.dtype) * Scales[p.scales.corner(*place)]
                )
            # Each warp has weights of its own to expand.
            T.gemm(a, weights, total, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
        if p.bias_dtype:
            for i, n in T.Parallel(block_M, block_N):
                total[i, n] += Bias[column + n]
        T.copy(total, Out[row, column])
    return Out
