"""T.gemm_sp, by each family of instructions."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    agrees,
    assert_equal,
    blank,
    exact,
    integers,
    on,
    refused,
    run,
    sass,
)
from tilegen.sparse import compress, prune

E4M3 = "float8_e4m3fn"


def matmul(sizes, tile, dtype, e_type, flips="", held="", threads=128):
    """`flips` names the operands that are transposed, and `held` those in fragments."""
    (m, n, k), (rows, columns, depth) = sizes, tile
    per = np.dtype(e_type).itemsize * (4 if dtype == "float32" else 8)
    total = "int32" if "int" in dtype else "float32"

    def turned(name, *pair):
        return pair[::-1] if name in flips else pair

    def allocate(name, kind, *shape):
        return (T.alloc_fragment if name in held else T.alloc_shared)(turned(name, *shape), kind)

    @T.prim_func
    def main(
        A: T.Tensor(turned("a", m, k // 2), dtype),
        E: T.Tensor(turned("e", m, k // per), e_type),
        B: T.Tensor(turned("b", k, n), dtype),
        C: T.Tensor((m, n), total),
    ):
        with T.Kernel(T.ceildiv(m, rows), T.ceildiv(n, columns), threads=threads) as (bx, by):
            a = allocate("a", dtype, rows, depth // 2)
            e = allocate("e", e_type, rows, depth // per)
            b = allocate("b", dtype, depth, columns)
            c = T.alloc_fragment((rows, columns), total)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=3):
                T.copy(A[turned("a", bx * rows, step * depth // 2)], a)
                T.copy(E[turned("e", bx * rows, step * depth // per)], e)
                T.copy(B[turned("b", step * depth, by * columns)], b)
                T.gemm_sp(a, e, b, c, "a" in flips, "e" in flips, "b" in flips)
            T.copy(c, C[bx * rows, by * columns])

    return main


def check(sizes, tile, dtype, e_type, flips="", held="", threads=128, **options):
    m, n, k = sizes
    a, b = prune(integers((m, k), dtype)), integers((k, n), dtype)
    stored = zip("aeb", (*compress(a, e_type), b), strict=True)
    arguments = [x.T.copy() if name in flips else x for name, x in stored]
    c = blank((m, n), "int32" if "int" in dtype else "float32")
    kernel = run(matmul(sizes, tile, dtype, e_type, flips, held, threads), *arguments, c, **options)
    assert_equal(c, exact(a) @ exact(b))
    return kernel


@pytest.mark.parametrize(
    "target, tile, dtype, e_type, flips, held, instruction",
    [
        ("sm_80", (64, 64, 64), "float16", "int16", "", "", "HMMA.SP.16832"),
        ("sm_80", (48, 24, 48), "bfloat16", "uint8", "ae", "b", "HMMA.SP.16832"),
        ("sm_80", (32, 32, 32), "float32", "int16", "b", "", "FFMA"),
        ("sm_89", (64, 32, 128), "int8", "int32", "b", "a", "IMMA.SP.16864"),
        ("sm_90a", (128, 72, 128), "float16", "int16", "b", "", "HGMMA.SP.64x72x32"),
        ("sm_90a", (64, 64, 32), "bfloat16", "int32", "", "ae", "HGMMA.SP.64x64x32"),
        ("sm_90a", (64, 32, 128), E4M3, "uint16", "eb", "", "QGMMA.SP.64x32x64"),
        ("sm_100a", (128, 64, 96), "float16", "int16", "ae", "", "UTCHMMA"),
        ("sm_100a", (128, 32, 128), "uint8", "int32", "b", "a", "UTCIMMA"),
    ],
    indirect=["target"],
)
def test_ragged_products(target, tile, dtype, e_type, flips, held, instruction):
    assert instruction in sass(check((136, 72, 320), tile, dtype, e_type, flips, held))


@on("sm_80", "sm_90a", "sm_100a")
def test_tf32_keeps_one_of_two():
    configs = {"tilegen.enable_tf32": True}
    kernel = check((128, 32, 64), (128, 32, 32), "float32", "int16", "b", pass_configs=configs)
    assert "FFMA" not in sass(kernel)


@pytest.mark.parametrize(
    "target, sign",
    [("sm_80", "LDGSTS"), ("sm_90a", "MULTICAST"), ("sm_100a", "UTCHMMA.2CTA")],
    indirect=["target"],
)
def test_it_gets_the_schedule_of_a_dense_product(target, sign):
    configs = {"tilegen.cluster": 1 if target == "sm_80" else 2, "tilegen.persistent": True}
    options = {"pass_configs": configs, "schedules": EVERY_SCHEDULE}
    kernel = check((256, 128, 576), (128, 64, 64), "float16", "int16", "eb", **options)
    assert sign in sass(kernel)


@on("sm_90a")
@pytest.mark.parametrize("e_type, pending", [("int16", 0), ("int16", 1), ("uint8", 1)])
def test_an_explicit_wgmma(e_type, pending):
    per = 8 * np.dtype(e_type).itemsize

    @T.prim_func
    def main(
        A: T.Tensor((128, 96), "float16"),
        E: T.Tensor((128, 192 // per), e_type),
        B: T.Tensor((40, 192), "float16"),
        C: T.Tensor((128, 40), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, e = T.alloc_shared((3, 128, 32), "float16"), T.alloc_shared(E.shape, e_type)
            b, c = T.alloc_shared((3, 40, 64), "float16"), T.alloc_fragment(C.shape, "float32")
            T.copy(E, e)
            for k in T.serial(3):
                T.copy(A[:, k * 32 : k * 32 + 32], a[k, :, :])
                T.copy(B[:, k * 64 : k * 64 + 64], b[k, :, :])
                own = e[:, k * (64 // per) : (k + 1) * (64 // per)]
                T.wgmma_gemm_sp(a[k, :, :], own, b[k, :, :], c, transpose_B=True, clear_accum=k < 1)
                T.wait_wgmma(pending)
            T.wait_wgmma(0)
            T.copy(c, C)

    a, b, c = prune(integers((128, 192))), integers((40, 192)), blank((128, 40))
    kernel = run(main, *compress(a, e_type), b, c, schedules=EVERY_SCHEDULE)
    assert_equal(c, exact(a) @ exact(b).T)
    assert "HGMMA.SP" in sass(kernel)


def slices(e_shape=(128, 8), e_type="int16", stored=32, dtype="float16"):
    @T.prim_func
    def main(
        A: T.Tensor((128, 64), dtype),
        E: T.Tensor(e_shape, e_type),
        B: T.Tensor((32, 128), dtype),
        C: T.Tensor((128, 32), "float32"),
    ):
        with T.Kernel(1):
            a, e = T.alloc_shared(A.shape, dtype), T.alloc_shared(e_shape, e_type)
            b, c = T.alloc_shared(B.shape, dtype), T.alloc_fragment(C.shape, "float32")
            T.copy(A, a)
            T.copy(E, e)
            T.copy(B, b)
            # The second part of B starts half way through what one instruction reads of a row.
            for n in T.serial(2):
                parts = a[:, 8 * n : 8 * n + stored], e[:, n : n + 4], b[:, 16 * n : 16 * n + 64]
                T.gemm_sp(*parts, c, transpose_B=True, clear_accum=n < 1)  # refused
            T.copy(c, C)

    return main


@on("sm_80", "sm_90a", "sm_100a")
def test_slices_of_tiles_agree_with_the_interpreter():
    agrees(slices(), *compress(integers((128, 128)), prune=True))


@on("sm_80")
@pytest.mark.parametrize(
    "options, words",
    [
        ({"stored": 64}, "half of B's K"),
        ({"e_shape": (64, 8)}, "a row for each of A's"),
        ({"e_type": "int32"}, "each 32 of K"),
        ({"e_type": "float16"}, "Use integers"),
        ({"dtype": "float4_e2m1fn"}, "8, 16 or 32 bits"),
    ],
)
def test_operands_that_do_not_fit(options, words):
    with refused(words):
        tilegen.compile(slices(**options))
