"""Kernels to tune. Their names tell the stand-in driver how each behaves."""

import numpy as np

import tilegen
import tilegen.language as T

N = 256
X = np.arange(N, dtype=np.float32)


def double(n=N, us=100, vice="", block=128):
    tile = (1 << 16) if vice == "large" else block

    @T.prim_func
    def main(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        blocks = T.ceildiv(n, block) // (2 if vice == "half" else 1)
        name = f"{vice or 'good'}_us{us}"
        with T.Kernel(blocks, prelude="not CUDA" * (vice == "broken"), name=name) as bx:
            staged = T.alloc_shared((tile,), "float32")
            T.copy(A[bx * block], staged)
            for i in T.Parallel(block):
                B[bx * block + i] = staged[i] * (3 if vice == "triple" else 2)

    return main


def tuned_double(configs, **options):
    return tilegen.autotune(tilegen.jit(double, out_idx=-1), configs=configs, **options)


def accumulate(x, y, us=100):
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    y: T.Tensor((n,), "float32")
    with T.Kernel(T.ceildiv(n, 128), name=f"add_us{us}") as bx:
        for i in T.Parallel(128):
            y[bx * 128 + i] += x[bx * 128 + i]


def gather(us=100):
    @T.prim_func
    def main(
        A: T.Tensor((N,), "float32"), rows: T.Tensor((N,), "int32"), B: T.Tensor((N,), "float32")
    ):
        with T.Kernel(1, name=f"gather_us{us}"):
            for i in T.Parallel(N):
                B[i] = A[rows[i]]

    return main


def repeated(turns=1):
    """A chain of dependent steps, whose length only the timing model can see."""

    @T.prim_func
    def main(A: T.Tensor((N,), "float32"), B: T.Tensor((N,), "float32")):
        with T.Kernel(1, threads=N, name=f"repeated_us{100 + 100 // turns}"):
            for i in T.Parallel(N):
                x = T.alloc_var("float32", init=A[i])
                for _ in T.serial(turns):
                    x = T.max(x * x, 1.0) * 0.5
                B[i] = T.min(x, 0.25)

    return main


def ragged_sums(block):
    @T.prim_func
    def main(
        X: T.Tensor((64, 4096, 64), "float32"),
        Lengths: T.Tensor((64,), "int32"),
        Y: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(64) as b:
            tile, total = T.alloc_shared((block, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.clear(total)
            length = Lengths[b]
            for k in T.Pipelined(T.ceildiv(length, block), num_stages=2):
                T.copy(X[b, k * block, 0], tile)
                T.reduce_sum(tile, total, dim=0, clear=False)
            T.copy(total, Y[b, :])

    return main


def statuses(trials):
    return {trial.config.get("vice", ""): trial.status for trial in trials}
