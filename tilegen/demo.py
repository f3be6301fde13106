"""`tilegen demo`: a plain tile GEMM, compiled, explained, run and checked."""

import inspect
import textwrap
import time
from typing import Any

import numpy as np

import tilegen
import tilegen.language as T

#: No tile divides these, so the demo also shows that edges need no code.
_SHAPE = (200, 216, 232)


def _matmul(
    M: int,
    N: int,
    K: int,
    block_M: int = 128,
    block_N: int = 128,
    block_K: int = 64,
    stages: int = 3,
    threads: int = 128,
    dtype: str = "float16",
) -> Any:
    Left: Any = T.Tensor((M, K), dtype)
    Right: Any = T.Tensor((K, N), dtype)
    Result: Any = T.Tensor((M, N), dtype)

    @T.prim_func
    def gemm(A: Left, B: Right, C: Result) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_K, block_N), dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[k * block_K, bx * block_N], b)
                T.gemm(a, b, total)
            T.copy(total, C[by * block_M, bx * block_N])

    return gemm


#: Takes the sizes and tiles, and gives a kernel that takes A and B and returns C.
matmul = tilegen.jit(_matmul, out_idx=[-1])


def main(target: object = None) -> int:
    """Prints each step. Returns 0 if the result agrees with NumPy's, else 1."""
    M, N, K = _SHAPE
    source = inspect.getsource(_matmul)
    print(textwrap.dedent(source[source.index("    @T.prim_func") : source.index("    return")]))

    started = time.perf_counter()
    kernel = tilegen.compile(_matmul(M, N, K), out_idx=[-1], target=target)
    print(f"Compiled for {kernel.target} in {time.perf_counter() - started:.2f} s.\n")
    print(kernel.explain())
    used = kernel.resources
    print(
        f"\nEach block has {used.threads} threads of {used.registers} registers and "
        f"{used.shared_bytes:,} bytes of shared memory; {used.spill_bytes} bytes spill.\n"
    )

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((M, K), (K, N)))
    c, expected = kernel(a, b), a.astype(np.float64) @ b.astype(np.float64)
    # Rounding to float16 moves a result by at most 2**-11 of itself; the rest is float32 summation.
    right = bool(np.allclose(c, expected, rtol=2**-11, atol=1e-3))
    verdict = "agrees with" if right else "DIFFERS from"
    error = np.abs(c - expected).max()
    print(f"The {M} x {N} x {K} product {verdict} NumPy's; the largest error is {error:.2g}.")
    return 0 if right else 1
