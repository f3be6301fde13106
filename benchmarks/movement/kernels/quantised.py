"""C = A @ W.T with quantised weights, each format written as its authors would write it.

Every kernel expands a tile of weights and multiplies it as the right operand.
"""

import ml_dtypes
import numpy as np

import tilegen.language as T
from benchmarks.movement.goals import Case, Goal, both
from benchmarks.schedules.cases import AMPERE, BLACKWELL, HOPPER
from benchmarks.schedules.kernels import Problem


def int4(M, N, K, group, block_M, block_N, block_K, threads, stages):
    """Two weights to a byte along K, each `(code - 8) * scale`."""

    @T.prim_func
    def multiply_int4(
        A: T.Tensor((M, K), "float16"),
        Codes: T.Tensor((N, K // 2), "uint8"),
        Scales: T.Tensor((N, K // group), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "float16")
            codes = T.alloc_shared((block_N, block_K // 2), "uint8")
            weights = T.alloc_shared((block_N, block_K), "float16")
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(Codes[bx * block_N, k * (block_K // 2)], codes)
                for n, j in T.Parallel(block_N, block_K):
                    code = (T.cast(codes[n, j // 2], "int32") >> (j % 2 * 4)) & 15
                    scale = Scales[bx * block_N + n, (k * block_K + j) // group]
                    weights[n, j] = T.cast(code - 8, "float16") * scale
                T.gemm(a, weights, total, transpose_B=True)
            T.copy(total, C[by * block_M, bx * block_N])

    return multiply_int4


def int4_problem(rng, M, N, K, group):
    codes, scales = rng.integers(0, 16, (N, K)), _scales(rng, (N, K // group), np.float16)
    weights = (codes - 8).astype(np.float16) * scales.repeat(group, 1)
    return _problem(rng, M, weights, packed(codes, 1, np.uint8), scales)


def gptq(M, N, K, group, block_M, block_N, block_K, threads, stages):
    """[K, N] weights, eight to an int32 along K. The zero points are packed along N."""

    @T.prim_func
    def multiply_gptq(
        A: T.Tensor((M, K), "float16"),
        Codes: T.Tensor((K // 8, N), "int32"),
        Zeros: T.Tensor((K // group, N // 8), "int32"),
        Scales: T.Tensor((K // group, N), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "float16")
            weights = T.alloc_shared((block_K, block_N), "float16")
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                for i, j in T.Parallel(block_K, block_N):
                    row, column = k * block_K + i, bx * block_N + j
                    code = (Codes[row // 8, column] >> (row % 8 * 4)) & 15
                    zero = (Zeros[row // group, column // 8] >> (column % 8 * 4)) & 15
                    weights[i, j] = Scales[row // group, column] * (code - (zero + 1))
                T.gemm(a, weights, total)
            T.copy(total, C[by * block_M, bx * block_N])

    return multiply_gptq


def gptq_problem(rng, M, N, K, group):
    codes, zeros = rng.integers(0, 16, (K, N)), rng.integers(0, 16, (K // group, N))
    scales = _scales(rng, zeros.shape, np.float16)
    weights = (codes - zeros.repeat(group, 0) - 1).astype(np.float16) * scales.repeat(group, 0)
    words = packed(codes, 0, np.int32), packed(zeros, 1, np.int32)
    return _problem(rng, M, weights.T, *words, scales)


def whole_bytes(M, N, K, group, stored, dtype, block_M, block_N, block_K, threads, stages):
    """int8 or fp8 weights, expanded into a fragment."""

    @T.prim_func
    def multiply_bytes(
        A: T.Tensor((M, K), dtype),
        Codes: T.Tensor((N, K), stored),
        Scales: T.Tensor((K // group, N), dtype),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            codes = T.alloc_shared((block_N, block_K), stored)
            weights = T.alloc_fragment((block_N, block_K), dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(Codes[bx * block_N, k * block_K], codes)
                for n, j in T.Parallel(block_N, block_K):
                    scale = Scales[(k * block_K + j) // group, bx * block_N + n]
                    weights[n, j] = codes[n, j].astype("float32") * scale.astype("float32")
                T.gemm(a, weights, total, transpose_B=True)
            T.copy(total, C[by * block_M, bx * block_N])

    return multiply_bytes


def whole_bytes_problem(rng, M, N, K, group, stored, dtype):
    stored, dtype = (np.dtype(getattr(ml_dtypes, name, name)) for name in (stored, dtype))
    codes = rng.uniform(-128, 128, (N, K)).astype(stored)
    scales = _scales(rng, (K // group, N), dtype)
    weights = (codes.astype(float) * scales.repeat(group, 0).T.astype(float)).astype(dtype)
    return _problem(rng, M, weights, codes, scales)


def mxfp4(M, N, K, block_M, block_N, block_K, threads, stages):
    """e2m1 weights with a power of two for every 32, times bfloat16 activations."""

    @T.prim_func
    def multiply_mxfp4(
        A: T.Tensor((M, K), "bfloat16"),
        Codes: T.Tensor((N, K), "float4_e2m1fn"),
        Exponents: T.Tensor((K // 32, N), "uint8"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), "bfloat16")
            codes = T.alloc_shared((block_N, block_K), "float4_e2m1fn")
            weights = T.alloc_shared((block_N, block_K), "bfloat16")
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(Codes[bx * block_N, k * block_K], codes)
                for n, j in T.Parallel(block_N, block_K):
                    exponent = Exponents[(k * block_K + j) // 32, bx * block_N + n]
                    scale = T.reinterpret(exponent.astype("uint16") << 7, "bfloat16")
                    weights[n, j] = codes[n, j].astype("bfloat16") * scale
                T.gemm(a, weights, total, transpose_B=True)
            T.copy(total, C[by * block_M, bx * block_N])

    return multiply_mxfp4


def mxfp4_problem(rng, M, N, K):
    codes, exponents = rng.integers(0, 16, (N, K)), rng.integers(122, 128, (K // 32, N), np.uint8)
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    weights = np.append(magnitudes, -magnitudes)[codes] * 2.0 ** (exponents.repeat(32, 0).T - 127.0)
    return _problem(
        rng, M, weights.astype(ml_dtypes.bfloat16), packed(codes, 1, np.uint8), exponents
    )


def _scales(rng, shape, dtype):
    return rng.uniform(0.01, 0.04, shape).astype(dtype)


def packed(codes, axis, dtype):
    """Four bits each, the first in the lowest."""
    count = 2 * np.dtype(dtype).itemsize
    runs = np.moveaxis(codes, axis, -1).reshape(codes.shape[1 - axis], -1, count)
    words = (runs << 4 * np.arange(count)).sum(-1).astype(dtype)
    return np.ascontiguousarray(np.moveaxis(words, -1, axis))


def _problem(rng, M, weights, *stored):
    a = rng.standard_normal((M, weights.shape[1])).astype(weights.dtype)
    return Problem([a, *stored], [a.astype(float) @ weights.astype(float).T])


def flops(M, N, K, **_):
    return 2 * M * N * K


def _tiles(block_M, block_N, block_K, threads, stages):
    return dict(locals())


def _cases(name, program, problem, *, bits, is_int4=False, **more):
    """A prompt's many rows, and the 16 of decoding times the largest matrix of Llama 3.1 405B."""
    small = {"N": 160, "K": 1024}
    lean = Goal(instructions=300 if is_int4 else None, step_flops=2 * 128**3, only_multiplies=True)
    yield Case(
        name,
        program,
        problem,
        flops,
        sizes={"M": 4096, "N": 8192, "K": 8192, **more},
        small={"M": 140, **small},
        tiles={AMPERE: _tiles(128, 128, 64, 128, 3), **both(_tiles(128, 128, 128, 256, 4))},
        goals={HOPPER: lean, BLACKWELL: Goal(only_multiplies=True)},
    )
    yield Case(
        f"{name}-16-rows",
        program,
        problem,
        flops,
        sizes={"M": 16, "N": 53248, "K": 16384, **more},
        small={"M": 13, **small},
        tiles={
            AMPERE: _tiles(16, 128, 128, 128, 4),
            HOPPER: _tiles(16, 128, 1024 // bits, 128, 4),
            BLACKWELL: _tiles(16, 128, 2048 // bits, 2048 // bits, 4),
        },
        goals=both(Goal(dram=0.85 if is_int4 else None, only_multiplies=True)),
    )


_BYTES = {"program": whole_bytes, "problem": whole_bytes_problem, "bits": 8}
CASES = [
    *_cases("int4", int4, int4_problem, bits=4, is_int4=True, group=128),
    *_cases("gptq", gptq, gptq_problem, bits=4, is_int4=True, group=128),
    *_cases("int8-weights", **_BYTES, group=64, stored="int8", dtype="bfloat16"),
    *_cases("fp8-weights", **_BYTES, group=128, stored="float8_e4m3fn", dtype="float16"),
    *_cases("mxfp4-weights", mxfp4, mxfp4_problem, bits=4),
]
