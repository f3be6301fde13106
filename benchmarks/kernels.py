"""Our side of `make bench`: plain tile programs, from examples/ where it has them.

    python -m benchmarks.kernels FOLDER CASE

compiles the candidates of one case of a run's journal, and saves them there.
"""

import math
import sys
import warnings
from pathlib import Path

import tilegen
import tilegen.language as T
from benchmarks.cases import OURS, Candidate, Case, describe
from benchmarks.journal import Entry, Journal
from benchmarks.movement import gpu_kernels
from benchmarks.schedules.kernels import mla
from examples.attention import attention
from examples.attention_backward import attention_backward
from examples.gemm import matmul
from examples.rms_norm import rms_norm

DTYPE = "bfloat16"
FP8 = "float8_e4m3fn"


def gelu(x):
    """The approximation by tanh, which cuBLASLt's epilogue also uses."""
    return 0.5 * x * (1 + T.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


def gemm_gelu(M, N, K, block_M, block_N, block_K, stages, threads):
    @T.prim_func
    def linear_gelu(
        A: T.Tensor((M, K), DTYPE),
        B: T.Tensor((K, N), DTYPE),
        Bias: T.Tensor((N,), DTYPE),
        C: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), DTYPE)
            b = T.alloc_shared((block_K, block_N), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, total)
            for i, j in T.Parallel(block_M, block_N):
                total[i, j] = gelu(total[i, j] + Bias[bx * block_N + j])
            T.copy(total, C[by * block_M, bx * block_N])

    return linear_gelu


def gemm_fp8(M, N, K, block_M, block_N, block_K, stages, threads):
    """With one scale for each operand, as `torch._scaled_mm` takes them."""

    @T.prim_func
    def scaled_gemm(
        A: T.Tensor((M, K), FP8),
        B: T.Tensor((N, K), FP8),
        ScaleA: T.Tensor((1, 1), "float32"),
        ScaleB: T.Tensor((1, 1), "float32"),
        C: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), FP8)
            b = T.alloc_shared((block_N, block_K), FP8)
            total = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                T.gemm(a, b, total, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                total[i, j] *= ScaleA[0, 0] * ScaleB[0, 0]
            T.copy(total, C[by * block_M, bx * block_N])

    return scaled_gemm


def softmax(M, N, block_M, threads):
    """For rows that fit in registers, which the example's two passes would read twice."""

    @T.prim_func
    def softmax_rows(X: T.Tensor((M, N), DTYPE), Y: T.Tensor((M, N), DTYPE)):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, N), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")
            T.copy(X[bx * block_M, 0], x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] *= 1 / total[i]
            T.copy(x, Y[bx * block_M, 0])

    return softmax_rows


def self_attention(batch, heads, tokens, **rest):
    return attention.func(batch, heads, heads, tokens, tokens, dtype=DTYPE, **rest)


def self_attention_backward(batch, heads, tokens, **rest):
    return attention_backward.func(batch, heads, heads, tokens, tokens, dtype=DTYPE, **rest)


FACTORIES = {
    "gemm": lambda **sizes: matmul.func(dtype=DTYPE, **sizes),
    "gemm_gelu": gemm_gelu,
    "gemm_fp8": gemm_fp8,
    "attention": self_attention,
    "backward": self_attention_backward,
    # The example reads its lengths from a tensor, which an estimate would fill with zeros.
    "mla": lambda **sizes: mla.decode(dtype=DTYPE, **sizes),
    "softmax": softmax,
    "rms_norm": lambda M, **sizes: rms_norm.func(dtype=DTYPE, **sizes),
    **gpu_kernels.FACTORIES,
}


def build(case: Case, candidate: Candidate, target: str | None = None):
    """A kernel that takes its outputs as arguments, so that the caller can poison them."""
    schedule = {key: value for key, value in candidate.items() if key.startswith("tilegen.")}
    tile = {key: value for key, value in candidate.items() if key not in schedule}
    function = FACTORIES[case.family](**case.sizes, **tile)
    return tilegen.compile(function, None, target, {"tl.enable_fast_math": True, **schedule})


def main(folder: str, name: str) -> None:
    journal = Journal(Path(folder))
    case = journal.cases()[name]
    # Spills are reported with the results, where they can be read beside the time.
    warnings.simplefilter("ignore", tilegen.PerformanceWarning)
    for candidate in case.candidates:
        entry = Entry(name, OURS, describe(candidate))
        try:
            build(case, candidate).save(journal.kernel_path(entry))
        except Exception as error:  # A bug in one rewrite must not cost the other candidates.
            journal.fail(entry, error)


if __name__ == "__main__":
    main(*sys.argv[1:])
