"""Every example, at ragged sizes, within the error that its dtypes allow."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from examples import (
    attention,
    attention_backward,
    attention_varlen,
    decoding,
    decoding_mla,
    gemm,
    gemm_grouped,
    gemm_int4,
    gemm_split_k,
    rms_norm,
    softmax,
)
from tests.kernels.harness import (
    assert_equal,
    assert_rounded,
    call,
    exact,
    integers,
    normal,
    on_both,
    on_gpu,
    sass,
    slow_paths,
    uniform,
    unit_roundoff,
)
from tilegen.hardware.targets import find_target
from tilegen.runtime.backend import gpu_for

#: Those that need PyTorch are run by its tests.
SCRIPTS = sorted(p for p in Path(gemm.__file__).parent.glob("*.py") if "torch" not in p.read_text())
#: A relative error that covers float32 sums and exponentials of arguments up to about 30.
FLOAT32_NOISE = 2.0**-17


def attention_slack(dtype="float16"):
    """The weights sum to 1 and are each rounded once, and no value is larger than 1."""
    return unit_roundoff(dtype) + FLOAT32_NOISE


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_each_example_runs_as_a_script(script, capsys):
    for name in re.findall(r'target="(\w+)"', script.read_text()) if on_gpu() else ():
        if gpu_for(find_target(name)) is None:
            pytest.skip(f"{script.name} is for {name}")
    runpy.run_path(str(script), run_name="__main__")
    assert "with NumPy" in capsys.readouterr().out


@on_both
def test_gemm():
    a, b = integers((130, 72)), integers((72, 136))
    assert_equal(call(gemm.matmul(130, 136, 72), a, b), exact(a) @ exact(b))


@on_both
def test_split_k_with_a_split_that_has_nothing_to_do():
    a, b = integers((70, 328)), integers((328, 72))
    c = call(gemm_split_k.matmul_split_k(70, 72, 328, splits=4), a, b)
    assert_equal(c, exact(a) @ exact(b))


@on_both
def test_grouped_gemm_serves_any_routing():
    kernel, b = gemm_grouped.matmul_grouped(4, 72, 136), integers((4, 136, 72))
    for sizes in ([0, 65, 0, 3], [64, 1, 1, 1], [0, 0, 0, 0]):
        starts = np.cumsum([0, *sizes]).astype(np.int32)
        a = integers((starts[-1], 136))
        assert_equal(call(kernel, a, b, starts), gemm_grouped.reference(a, b, starts))


@on_both
def test_int4_gemm():
    a, codes = integers((5, 224)), integers((70, 112), "uint8", 0, 255)
    scales = integers((70, 2), low=1, high=8) / 16
    c = call(gemm_int4.matmul_int4(5, 70, 224), a, codes, scales)
    weights = exact(gemm_int4.dequantise(codes, scales))
    assert_equal(c, (exact(a) @ weights.T).astype(np.float16))


@on_both
@pytest.mark.parametrize(
    ("columns", "chunk", "dtype"), [(1100, 512, "float16"), (77, None, "float32")]
)
def test_softmax_with_masked_rows(columns, chunk, dtype):
    x = normal((6, columns), dtype, 3) - 20
    x[1], x[2, :-5] = -np.inf, -np.inf
    y, expected = call(softmax.softmax(6, columns, 4, chunk, dtype), x), softmax.reference(x)
    assert_rounded(y, expected, FLOAT32_NOISE * expected)
    assert_equal(y[1], 0)


@on_both
@pytest.mark.parametrize(("columns", "rows", "dtype"), [(1000, 1, "float16"), (75, 4, "bfloat16")])
def test_rms_norm(columns, rows, dtype):
    x, weight = normal((7, columns), dtype), normal(columns, dtype)
    x[3] = 0
    y = call(rms_norm.rms_norm(columns, block_M=rows, dtype=dtype), x, weight)
    expected = rms_norm.reference(x, weight)
    assert_rounded(y, expected, FLOAT32_NOISE * np.abs(expected))


def check_attention(batch, heads, kv_heads, queries, keys, dim, causal, dtype="float16", **tiles):
    q, k = (
        normal((batch, queries, heads, dim), dtype, 2),
        normal((batch, keys, kv_heads, dim), dtype),
    )
    v = uniform(k.shape, dtype)
    sizes = batch, heads, kv_heads, queries, keys, dim
    kernel = attention.attention(*sizes, causal, dtype=dtype, **tiles)
    out, log_sum = call(kernel, q, k, v)
    expected, expected_log_sum = attention.reference(q, k, v, causal)
    assert_rounded(out, expected, attention_slack(dtype))
    assert_rounded(log_sum, expected_log_sum, 4 * FLOAT32_NOISE)
    return out


@on_both
@pytest.mark.parametrize(
    "case",
    [
        (1, 1, 1, 130, 200, 64, False),
        (2, 4, 2, 40, 70, 64, True, "bfloat16"),
        (1, 1, 1, 64, 192, 96, True),
        (1, 1, 1, 150, 150, 128, True),
        (1, 1, 1, 50, 75, 256, False),
    ],
    ids=str,
)
def test_attention(case):
    check_attention(*case)


@on_both
def test_queries_above_the_causal_diagonal_give_zeros():
    out = check_attention(1, 1, 1, 192, 64, 64, True, stages=3)
    assert_equal(out[:, :128], 0)


@on_both
def test_attention_on_more_warps_than_its_rows_can_feed():
    out = check_attention(1, 1, 1, 100, 70, 64, True, block_M=64, threads=256)
    assert_equal(out[:, :30], 0)


@on_both
def test_large_attention_is_on_the_fast_path(target):
    kernel = attention.attention(4, 16, 16, 4096, 4096, 64, causal=True)
    code = sass(kernel)
    for instruction in ("HGMMA", "UTMALDG") if target == "sm_90a" else ("HMMA", "LDGSTS"):
        assert instruction in code
    assert not slow_paths(kernel)


@on_both
@pytest.mark.parametrize("causal", [False, True])
def test_variable_length_attention(causal):
    q_starts, kv_starts = np.int32([0, 70, 70, 73, 90]), np.int32([0, 50, 60, 60, 190])
    q, k, v = normal((90, 2, 64), deviation=2), normal((190, 1, 64)), uniform((190, 1, 64))
    out = call(
        attention_varlen.attention_varlen(2, 1, 64, causal), q, k, v, q_starts, kv_starts, 70
    )
    expected = attention_varlen.reference(q, k, v, q_starts, kv_starts, causal)
    assert_rounded(out, expected, attention_slack())
    assert_equal(out[70:73], 0)


@on_both
@pytest.mark.parametrize(
    "case",
    [(1, 2, 1, 90, 140, 64, True), (1, 1, 1, 70, 40, 64, True), (1, 1, 1, 50, 100, 128, False)],
    ids=str,
)
def test_attention_backward(case):
    batch, heads, kv_heads, queries, keys, dim, causal = case
    q, d_out = normal((2, batch, queries, heads, dim))
    k, v = normal((2, batch, keys, kv_heads, dim))
    out, log_sum, *expected = attention_backward.reference(q, k, v, d_out, causal)
    saved = out.astype(np.float16, order="C"), log_sum.astype(np.float32, order="C")
    gradients = call(attention_backward.attention_backward(*case), q, k, v, *saved, d_out)
    for gradient, truth in zip(gradients, expected, strict=True):
        # Out, P and dS are each rounded to float16 once, and their errors have random signs.
        assert_rounded(gradient, truth, 2 * unit_roundoff("float16") * np.abs(truth).max())


@on_both
def test_decoding_with_empty_splits_and_an_empty_sequence():
    lengths = np.int32([200, 0, 5])
    q, k, v = normal((3, 2, 5, 64), deviation=2), normal((3, 210, 2, 64)), uniform((3, 210, 2, 64))
    out = call(decoding.decode(3, 2, 5, 210, 64, splits=3), q, k, v, lengths)
    assert_rounded(out, decoding.reference(q, k, v, lengths), attention_slack())
    assert_equal(out[1], 0)


@on_both
def test_latent_attention():
    lengths, scale = np.int32([70, 0]), 0.125
    q, q_rope = normal((2, 20, 512)), normal((2, 20, 64))
    cache, cache_rope = uniform((2, 75, 512)), uniform((2, 75, 64))
    arguments = q, q_rope, cache, cache_rope, lengths
    out = call(decoding_mla.decode_mla(2, 20, 75, scale), *arguments)
    assert_rounded(out, decoding_mla.reference(*arguments, scale), attention_slack())
    assert_equal(out[1], 0)
