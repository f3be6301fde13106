"""Random numbers and stochastic rounding."""

import ml_dtypes
import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, on, run
from tests.reference.scalars import numpy_dtype, philox, philox4x32

pytestmark = pytest.mark.numeric
SEED = 0x299F31D0A4093822
#: Random123's kat_vectors for philox4x32-10: counter, key and result.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN_ANSWERS)
def test_the_reference_gives_the_published_answers(counter, key, result):
    assert philox4x32(counter, key) == result


def unit(words):
    return (words.astype(np.float32).astype(np.float64) * 2.0**-32 + 2.0**-33).astype(np.float32)


def normals(words):
    radius = np.sqrt(-2 * np.log(unit(words[..., ::2]).astype(np.float64)))
    angle = 2 * np.pi * unit(words[..., 1::2])
    return np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1).reshape(words.shape)


@pytest.mark.parametrize(("target", "tile", "threads"), [("sm_80", 64, 32), ("sm_100a", 256, 64)])
def test_numbers_keyed_by_index_depend_on_nothing_else(target, tile, threads):
    @T.prim_func
    def kernel(
        seed: T.uint64,
        first: T.int64,
        Bits: T.Tensor((256,), "uint32"),
        Y: T.Tensor((2, 256), "float32"),
    ):
        with T.Kernel(256 // tile, threads=threads) as bx:
            for i in T.Parallel(tile):
                at = bx * tile + i
                Bits[at] = T.random_bits(seed, first + at, sequence=first)
                Y[0, at], Y[1, at] = T.random_uniform(seed, at), T.random_normal(seed, at)

    compiled, index, first = tilegen.compile(kernel, [2, 3], target), np.arange(256), 2**40 + 3
    bits, (uniform, normal) = compiled(SEED, first)
    assert_equal(bits, philox(SEED, first, first + index))
    assert_equal(uniform, ((philox(SEED, 0, index) >> 9) + 0.5) / 2**23)
    np.testing.assert_allclose(normal, normals(philox(SEED, 0, np.arange(512)))[::2], atol=1e-5)
    assert compiled(0, 0)[0][:4].tolist() == KNOWN_ANSWERS[0][2]


def test_four_neighbours_share_one_block_of_words():
    @T.prim_func
    def kernel(seed: T.uint64, Bits: T.Tensor((256,), "uint32")):
        with T.Kernel(2, threads=32) as bx:
            for i in T.Parallel(128):
                Bits[bx * 128 + i] = T.random_bits(seed, bx * 128 + i + 2)
            for i in T.Parallel(128):
                Bits[bx * 128 + i] ^= T.random_bits(seed, bx * 128 + i, 1)

    compiled, index = tilegen.compile(kernel, -1), np.arange(256)
    assert_equal(compiled(SEED), philox(SEED, 0, index + 2) ^ philox(SEED, 1, index))
    assert compiled.ptx.count("mul.hi") <= 3 * 20, "a thread's eight words lie in three blocks"


def test_each_thread_has_curands_stream():
    @T.prim_func
    def kernel(n: T.int32, Bits: T.Tensor((64, 6), "uint32"), Y: T.Tensor((64, 3), "float32")):
        with T.Kernel(2, threads=32) as bx:
            row = bx * 32 + T.get_thread_binding()
            T.rng_init(SEED, off=3)
            for j in range(n):
                Bits[row, j] = T.rng_rand()
            for j in range(2):
                Y[row, j] = T.rng_rand_float(dist="normal")
            Y[row, 2] = T.rng_rand_float()

    bits, y = tilegen.compile(kernel, [1, 2])(6)
    words = philox(SEED, np.arange(64)[:, None], 3 + np.arange(9))
    assert_equal(bits, words[:, :6])
    np.testing.assert_allclose(y[:, :2], normals(words[:, 6:8]), atol=1e-5)
    assert_equal(y[:, 2], unit(words[:, 8]))


def test_a_parallel_loop_draws_alike_whichever_thread_runs_an_iteration():
    @T.prim_func
    def kernel(Bits: T.Tensor((3, 32, 4), "uint32")):
        with T.Kernel(1, threads=32):
            sequence = T.get_thread_binding() * 5
            T.rng_init(7, sequence)
            for i, j in T.Parallel(
                32, 4, loop_layout=T.Fragment((32, 4), lambda i, j: (i // 4 * 4 + j, i % 4))
            ):
                Bits[0, i, j] = T.rng_rand()
            for i in T.Parallel(128):
                for k in range(2):
                    Bits[1 + k, i // 4, i % 4] = T.rng_rand()

    run(kernel, bits := blank((3, 32, 4), "uint32"))
    words = philox(7, 5 * np.arange(32)[:, None], np.arange(12))
    assert_equal(bits, [words[:, :4], words[:, 4::2], words[:, 5::2]])


@on("sm_80", "sm_100a")
def test_stochastic_rounding_goes_up_as_often_as_the_dropped_fraction_says():
    types = {"float16": 13, "bfloat16": 16, "float8_e4m3fn": 16, "float4_e2m1fn": 16}

    @T.prim_func
    def kernel(
        X: T.Tensor((256,), "float32"),
        R: T.Tensor((256,), "uint32"),
        Y: T.Tensor((4, 256), "float32"),
    ):
        with T.Kernel(1):
            for i in T.Parallel(256):
                for row, dtype in enumerate(types):
                    Y[row, i] = T.cast(X[i], dtype, round="rs", rbits=R[i])

    x = (np.random.normal(size=256) * 2.0 ** np.random.randint(-27, 9, 256)).astype(np.float32)
    x[:7] = 0, -0.0, 1.5, np.inf, -1e30, 1e-40, np.nan
    r = np.random.randint(0, 2**32, 256, np.uint32)
    run(kernel, x, r, y := blank((4, 256)))
    for found, (dtype, bits) in zip(y, types.items(), strict=True):
        limits = ml_dtypes.finfo(numpy_dtype(dtype))
        size = np.minimum(np.abs(x.astype(np.float64)), float(limits.max))
        exponent = np.frexp(np.maximum(size, float(limits.smallest_normal)))[1] - 1
        step = 2.0 ** (exponent - limits.nmant)
        expected = np.copysign(np.floor(size / step + r % 2**bits / 2**bits) * step, x)
        holds = ~np.isnan(x) | (dtype != "float4_e2m1fn")
        assert_equal(found[holds], expected[holds], dtype)
