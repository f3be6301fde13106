"""GEMMs of block-scaled operands, with their scales in each of the usual orders."""

from functools import partial

import numpy as np

import tilegen.language as T
from benchmarks.movement.goals import Case, Goal
from benchmarks.schedules.cases import BLACKWELL
from benchmarks.schedules.kernels import Problem
from tilegen import mx

#: The type of the elements, the type of the scales, and the elements to a scale.
FORMATS = {
    "mxfp8_e4m3": ("float8_e4m3fn", "float8_e8m0fnu", 32),
    "mxfp6_e2m3": ("float6_e2m3fn", "float8_e8m0fnu", 32),
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", 16),
}


def _shape_of_scales(order, rows, count):
    chunks = T.ceildiv(rows, 128), T.ceildiv(count, 4), 32, 4, 4
    return {"rows": (rows, count), "columns": (count, rows), "chunks": chunks}[order]


def scaled_gemm(M, N, K, formats, order, block_M, block_N, block_K, stages, threads, packed=False):
    """If `packed`, the operands are 6-bit floats in tensors of bytes."""
    (a_dtype, scale_dtype, block), (b_dtype, *_) = (FORMATS[name] for name in formats)
    count = block_K // block
    a_stored, b_stored = ((K * 3 // 4, "uint8") if packed else (K, x) for x in (a_dtype, b_dtype))

    @T.macro
    def load_scales(Scales, tile, row, k):
        if order == "rows":
            T.copy(Scales[row, k * count], tile)
        else:
            for i, j in T.Parallel(*tile.shape):
                r, s = row + i, k * count + j
                if order == "columns":
                    tile[i, j] = Scales[s, r]
                else:
                    tile[i, j] = Scales[r // 128, s // 4, r % 32, r % 128 // 32, s % 4]

    @T.prim_func
    def gemm(
        A: T.Tensor((M, a_stored[0]), a_stored[1]),
        B: T.Tensor((N, b_stored[0]), b_stored[1]),
        ScaleA: T.Tensor(_shape_of_scales(order, M, K // block), scale_dtype),
        ScaleB: T.Tensor(_shape_of_scales(order, N, K // block), scale_dtype),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), a_dtype)
            b = T.alloc_shared((block_N, block_K), b_dtype)
            scale_a = T.alloc_shared((block_M, count), scale_dtype)
            scale_b = T.alloc_shared((block_N, count), scale_dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")
            left = T.view(A, (M, K), a_dtype) if packed else A
            right = T.view(B, (N, K), b_dtype) if packed else B

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(left[by * block_M, k * block_K], a)
                T.copy(right[bx * block_N, k * block_K], b)
                load_scales(ScaleA, scale_a, by * block_M, k)
                load_scales(ScaleB, scale_b, bx * block_N, k)
                T.gemm_scaled(a, b, total, scale_a, scale_b, transpose_B=True)
            T.copy(total, C[by * block_M, bx * block_N])

    return gemm


def scaled_gemm_problem(rng, M, N, K, formats, order, packed=False):
    operands, scales, values = [], [], []
    for rows, name in zip((M, N), formats, strict=True):
        magnitudes = np.exp2(rng.integers(-2, 3, (rows, K // 16))).repeat(16, axis=1)
        elements, plain = mx.quantize(rng.standard_normal((rows, K)) * magnitudes, name)
        chunks = mx.chunk_scales(plain).reshape(_shape_of_scales("chunks", *plain.shape))
        pack = mx.pack_fp4 if "fp4" in name else mx.pack_fp6 if packed else np.asarray
        operands.append(pack(elements))
        scales.append({"rows": plain, "columns": plain.T.copy(), "chunks": chunks}[order])
        values.append(mx.dequantize(elements, plain).astype(float))
    return Problem([*operands, *scales], [values[0] @ values[1].T])


def _case(name, formats, order, peak=0.8, packed=False):
    block_K = 256 if all("fp4" in each for each in formats) else 128
    tiles = {"block_M": 128, "block_N": 256, "block_K": block_K, "stages": 4, "threads": 256}
    return Case(
        name,
        partial(scaled_gemm, formats=formats, order=order, packed=packed),
        partial(scaled_gemm_problem, formats=formats, order=order, packed=packed),
        lambda M, N, K: 2 * M * N * K,
        sizes={"M": 8192, "N": 8192, "K": 8192},
        small={"M": 144, "N": 272, "K": 1536},
        tiles={BLACKWELL: tiles},
        goals={BLACKWELL: Goal(peak=peak, only_multiplies=True)},
    )


_MXFP8, _MXFP6, _NVFP4 = ("mxfp8_e4m3",) * 2, ("mxfp6_e2m3",) * 2, ("nvfp4",) * 2
CASES = [
    _case("mxfp8", _MXFP8, "rows"),
    _case("mxfp8-transposed-scales", _MXFP8, "columns"),
    _case("mxfp8-chunked-scales", _MXFP8, "chunks"),
    _case("nvfp4", _NVFP4, "rows"),
    _case("nvfp4-transposed-scales", _NVFP4, "columns"),
    _case("nvfp4-chunked-scales", _NVFP4, "chunks"),
    _case("mxfp4", ("mxfp4", "mxfp4"), "rows"),
    _case("mxfp8-by-mxfp4", ("mxfp8_e4m3", "mxfp4"), "rows"),
    _case("mxfp6-packed", _MXFP6, "rows", packed=True),
    # Threads must pack every element, so this has no goal for its speed.
    _case("mxfp6", _MXFP6, "rows", peak=None),
]
