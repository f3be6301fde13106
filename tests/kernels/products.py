"""One GEMM program with every choice that an author can make."""

from dataclasses import dataclass

import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, exact, integers, run


@dataclass(frozen=True)
class Product:
    shape: tuple = (72, 88, 104)
    tile: tuple = (64, 64, 32)
    stages: int = 2
    threads: int = 128
    dtype: str = "float16"
    b_dtype: str | None = None
    accumulator: str = "float32"
    #: As in BLAS: "nt" transposes B but not A.
    transposes: str = "nn"
    #: Which of "a" and "b" are in registers.
    registers: str = ""
    policy: str = "Square"

    def orient(self, operand, rows, columns):
        return (columns, rows) if self.transposes["ab".index(operand)] == "t" else (rows, columns)

    def function(self):
        (M, N, K), (m, n, k), orient = self.shape, self.tile, self.orient
        a_dtype, b_dtype = self.dtype, self.b_dtype or self.dtype
        transpose_a, transpose_b = (letter == "t" for letter in self.transposes)
        alloc_a, alloc_b = (
            T.alloc_fragment if operand in self.registers else T.alloc_shared for operand in "ab"
        )
        policy = getattr(T.GemmWarpPolicy, self.policy)

        @T.prim_func
        def product(
            A: T.Tensor(orient("a", M, K), a_dtype),
            B: T.Tensor(orient("b", K, N), b_dtype),
            C: T.Tensor((M, N), self.accumulator),
        ):
            with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=self.threads) as (bx, by):
                a = alloc_a(orient("a", m, k), a_dtype)
                b = alloc_b(orient("b", k, n), b_dtype)
                c = T.alloc_fragment((m, n), self.accumulator)
                T.clear(c)
                for step in T.Pipelined(T.ceildiv(K, k), num_stages=self.stages):
                    T.copy(A[orient("a", by * m, step * k)], a)
                    T.copy(B[orient("b", step * k, bx * n)], b)
                    T.gemm(a, b, c, transpose_a, transpose_b, policy)
                T.copy(c, C[by * m, bx * n])

        return product

    def multiply(self, a, b, **options):
        """The kernel, and its `a @ b`."""
        pairs = zip((a, b), self.transposes, strict=True)
        stored = [each.T.copy() if letter == "t" else each for each, letter in pairs]
        c = blank(self.shape[:2], self.accumulator)
        return run(self.function(), *stored, c, **options), c

    def check(self, **options):
        """Requires the exact product of small integers, and returns the kernel."""
        M, N, K = self.shape
        a, b = integers((M, K), self.dtype), integers((K, N), self.b_dtype or self.dtype)
        kernel, c = self.multiply(a, b, **options)
        assert_equal(c, exact(a) @ exact(b))
        return kernel
