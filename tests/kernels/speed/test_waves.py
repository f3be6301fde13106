"""What users run: default schedules, at ragged sizes of several waves of blocks.

The simulator would take many minutes, so these are left to `make gpu-check`, whose rehearsal
shortens them to just over one wave. Each kernel runs three times, to give a race its chance.
"""

import os

import numpy as np
import pytest

from examples import attention, gemm
from tests.kernels.harness import (
    assert_equal,
    assert_rounded,
    integers,
    normal,
    on,
    on_gpu,
    uniform,
    unit_roundoff,
)
from tests.kernels.speed.programs import FLOAT32_NOISE
from tests.ops.test_attention import close, reference
from tilegen import ops

pytestmark = [pytest.mark.numeric, pytest.mark.skipif(not on_gpu(), reason="needs a GPU")]

REHEARSAL = "STANDIN_GPUS" in os.environ
on_each = on("sm_90a", "sm_100a", "sm_80")


def runs(function, *args, **options):
    return [function(*args, **options) for _ in range(1 if REHEARSAL else 3)]


def operands(m, n, k, dtype="float16"):
    """Small integers and their product, which float32 holds exactly."""
    a, b = integers((m, k), dtype, -2, 2), integers((k, n), dtype, -2, 2)
    return a, b, a.astype(np.float32) @ b.astype(np.float32)


@on_each
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_the_librarys_gemm(dtype):
    a, b, expected = operands(*(17200, 144, 48) if REHEARSAL else (4200, 3984, 1072), dtype)
    bias = integers(b.shape[1], "int32" if dtype == "int8" else dtype)
    expected = np.maximum(expected + bias.astype(np.float32), 0)
    for result in runs(ops.gemm, a, b, bias=bias, activation="relu"):
        assert_equal(result, expected.astype(result.dtype))


@on("sm_90a", "sm_100a", "sm_89")
def test_the_librarys_fp8_gemm():
    a, b, expected = operands(
        *(17200, 144, 160) if REHEARSAL else (4200, 3984, 2096), "float8_e4m3fn"
    )
    for result in runs(ops.gemm, a, b.T.copy().T, out_dtype="float32"):
        assert_equal(result, expected)


@on_each
@pytest.mark.parametrize(
    "tiles", [(128, 256, 64, 3, 256), (128, 128, 64, 5, 128), (128, 128, 64, 3, 128)], ids=str
)
def test_the_plain_gemm(tiles):
    """On Hopper these get multicast, ping-pong, and two blocks on each multiprocessor."""
    sizes = (1480, 12 * tiles[1] - 8, 72) if REHEARSAL else (4200, 3976, 1064)
    a, b, expected = operands(*sizes)
    for result in runs(gemm.matmul(*sizes, *tiles), a, b):
        assert_equal(result, expected.astype(np.float16))


@on_each
def test_a_gemm_of_few_tiles_whose_sum_is_split():
    sizes = (72, 136, 1096) if REHEARSAL else (200, 1032, 16392)
    a, b, expected = operands(*sizes)
    for result in runs(gemm.matmul(*sizes), a, b):
        assert_equal(result, expected.astype(np.float16))


def heads(count, tokens, dim):
    """Q, K, V and the result's gradient. Five heads recur in turn, to keep the reference cheap."""
    few = [normal((1, 5, tokens, dim)) for _ in range(4)]
    return few, [np.tile(x, (1, count // 5, 1, 1)) for x in few]


def tiled(expected, count):
    return [np.concatenate([x] * (count // 5), axis=1) for x in expected]


@on_each
@pytest.mark.parametrize(("dim", "causal"), [(64, True), (128, False), (128, True), (256, True)])
def test_the_librarys_attention(dim, causal):
    count, tokens = (135, 24) if REHEARSAL else (50, 1500)
    few, (q, k, v, _) = heads(count, tokens, dim)
    expected = tiled(reference(*few, causal)[:2], count)
    for results in runs(ops.attention_forward, q, k, v, causal=causal):
        close(results, expected, 2e-3)


@on_each
def test_the_librarys_attention_gradients():
    count, tokens = (135, 24) if REHEARSAL else (50, 1100)
    few, (q, k, v, dout) = heads(count, tokens, 64)
    out, lse = ops.attention_forward(q, k, v, causal=True)
    expected = tiled(reference(*few, True)[2:], count)
    for results in runs(ops.attention_backward, q, k, v, out, lse, dout, causal=True):
        close(results, expected, 5e-3)


@on_each
@pytest.mark.parametrize(("dim", "causal"), [(64, True), (128, False)])
def test_the_plain_attention(dim, causal):
    batch, queries, keys = (136, 24, 72) if REHEARSAL else (48, 1100, 1300)
    q, k, v = normal((1, queries, 1, dim)), normal((1, keys, 1, dim)), uniform((1, keys, 1, dim))
    expected = attention.reference(q, k, v, causal)[0]
    # Each sequence's values have a scale of their own, so that no tile can stand in for another.
    scales = (-0.5) ** (np.arange(batch) % 5)[:, None, None, None]
    q, k, v = q.repeat(batch, 0), k.repeat(batch, 0), (v * scales).astype(np.float16)
    for out, _ in runs(attention.attention(batch, 1, 1, queries, keys, dim, causal), q, k, v):
        slack = (unit_roundoff("float16") + FLOAT32_NOISE) * np.abs(scales)
        assert_rounded(out, expected * scales, slack)
