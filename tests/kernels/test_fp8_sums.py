"""FP8 products reach a float32 sum, though Ada's and Hopper's tensor cores keep about 14 bits.

Each sum starts with a term of 2^16 and goes on with ones. A tensor core that held the running sum
would drop every one of those.
"""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, exact, integers, on, refused, run, sass
from tests.kernels.products import Product
from tests.reference.scalars import numpy_dtype
from tilegen import ops

FP8, K = "float8_e4m3fn", 512


def operands(m, n, k=K):
    a, b = integers((m, k), "float32", 0, 1), integers((n, k), "float32", 0, 1)
    a[:, :128] = b[:, :128] = 0
    a[:, 0] = b[:, 0] = 256
    return a.astype(numpy_dtype(FP8)), b.astype(numpy_dtype(FP8))


@T.macro
def step(A, B, a, b, total, k, multiply=T.gemm, **options):
    T.copy(A[0, k * a.shape[1]], a)
    T.copy(B[0, k * a.shape[1]], b)
    multiply(a, b, total, transpose_B=True, **options)


@T.macro
def pipelined(*tiles):
    for k in T.Pipelined(4, num_stages=2):
        step(*tiles, k)


@T.macro
def by_while(*tiles):
    k = T.alloc_var("int32", 0)
    while k < 4:
        step(*tiles, k)
        k += 1


@T.macro
def unrolled(*tiles):
    for k in [0, 1, 2, 3]:
        step(*tiles, k)


@T.macro
def under_branches(*tiles):
    for k, half in T.grid(2, 2):
        if half == 0:
            step(*tiles, 2 * k, clear_accum=k == 0)
        else:
            step(*tiles, 2 * k + 1)


@T.macro
def in_a_role(*tiles):
    with T.ws(0):
        T.clear(tiles[-1])
        pipelined(*tiles)


@T.macro
def all_at_once(*tiles):
    step(*tiles, 0)


@T.macro
def by_hand(*tiles):
    for k in range(4):
        step(*tiles, k, T.wgmma_gemm)
        T.wait_wgmma(0)


def product(loop, m=64, n=32, depth=128, threads=128, dtype="float32"):
    @T.prim_func
    def main(A: T.Tensor((m, K), FP8), B: T.Tensor((n, K), FP8), C: T.Tensor((m, n), dtype)):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, depth), FP8), T.alloc_shared((n, depth), FP8)
            total = T.alloc_fragment((m, n), dtype)
            T.clear(total)
            loop(A, B, a, b, total)
            T.copy(total, C)

    return main


def check(function, **options):
    a, b = operands(*function.params[2].shape)
    run(function, a, b, c := blank((len(a), len(b))), **options)
    assert_equal(c, exact(a) @ exact(b).T)


@on("sm_89", "sm_90a")
@pytest.mark.parametrize(
    ("loop", "options"),
    [
        (by_while, {}),
        (unrolled, {}),
        (under_branches, {}),
        (in_a_role, {"threads": 256}),
        (all_at_once, {"depth": K}),
    ],
    ids=["while", "unrolled", "branches", "role", "one gemm"],
)
def test_in_any_loop(loop, options):
    check(product(loop, **options))


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(
    ("target", "m", "n", "threads"),
    [
        ("sm_90a", 128, 256, 256),
        ("sm_90a", 128, 128, 128),
        ("sm_90a", 64, 512, 256),
        ("sm_89", 128, 128, 128),
    ],
    indirect=["target"],
)
def test_with_no_room_for_two_accumulators(m, n, threads):
    check(product(pipelined, m, n, threads=threads))


@on("sm_90a")
def test_a_long_operand_in_registers_stays_there():
    a, b = operands(64, 32)
    held = Product((64, 32, K), (64, 32, 256), dtype=FP8, transposes="nt", registers="a")
    kernel, c = held.multiply(a, b.T, pass_configs={"tilegen.staged_stores": False})
    assert_equal(c, exact(a) @ exact(b).T)
    assert "STS" not in sass(kernel)


@on("sm_90a")
def test_an_explicit_mma_on_request():
    check(product(by_hand), pass_configs={"tilegen.promote": True})


@on("sm_89", "sm_90a")
def test_into_a_slice_that_starts_large():
    @T.prim_func
    def main(A: T.Tensor((64, 64), FP8), C: T.Tensor((64, 128), "float32")):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), FP8), T.alloc_fragment((64, 128), "float32")
            T.fill(total, 2**20)
            T.copy(A, a)
            T.gemm(a, a, total[:, 64:], transpose_B=True)
            T.copy(total, C)

    run(main, a := integers((64, 64), FP8), c := blank((64, 128)))
    assert_equal(c, 2**20 + np.hstack([np.zeros((64, 64)), exact(a) @ exact(a).T]))


@on("sm_89", "sm_90a")
@pytest.mark.parametrize("rows", [8, 72])
def test_the_ready_made_gemm(rows):
    a, b = operands(rows, 40, 2304)
    assert_equal(ops.gemm(a, b.T, out_dtype="float32"), exact(a) @ exact(b).T)


def test_a_narrow_accumulator_cannot_be_promoted():
    @T.prim_func
    def main(A: T.Tensor((64, K), FP8)):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, K), FP8), T.alloc_fragment((64, 64), "float16")
            T.copy(A, a)
            T.gemm(a, a, total, transpose_B=True, clear_accum=True)  # refused

    with refused("float32", "total is float16"):
        tilegen.compile(main, None, "sm_90a", {"tilegen.promote": True})
