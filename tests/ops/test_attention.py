"""ops.attention and its backward pass against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import tilegen
from tilegen import ops

pytestmark = pytest.mark.numeric


def tensors(heads, kv_heads, queries, keys, dim, v_dim=None, dtype=np.float16, batch=1):
    """Views of arrays whose heads are interleaved, as a model's projections leave them."""
    random, v_dim = np.random.default_rng(0), v_dim or dim
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, v_dim)
    shapes += ((queries, heads, v_dim),)
    return [random.standard_normal((batch, *s)).astype(dtype).swapaxes(1, 2) for s in shapes]


def reference(q, k, v, dout, causal=False, scale=None, window=None):
    """The result, the log of the sums, and the three gradients."""
    group, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
    q, dout = q.astype(float), dout.astype(float)
    k, v = (x.astype(float).repeat(group, axis=1) for x in (k, v))
    ahead = np.arange(k.shape[2]) - np.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    seen = ((ahead <= 0) | (not causal)) & (abs(ahead) < (window or np.inf))
    p = np.exp(q @ k.mT * scale) * seen
    total = p.sum(axis=3, keepdims=True)
    p /= np.maximum(total, 1e-300)
    dp = dout @ v.mT
    ds = p * (dp - (p * dp).sum(axis=3, keepdims=True)) * scale
    dk, dv = (sum(x[:, g::group] for g in range(group)) for x in (ds.mT @ q, p.mT @ dout))
    with np.errstate(divide="ignore"):
        return p @ v, np.log(total[..., 0]), ds @ k, dk, dv


def close(results, expected, atol):
    for result, exact in zip(results, expected, strict=False):
        np.testing.assert_allclose(result.astype(float), exact, atol=atol, rtol=atol)


@pytest.mark.parametrize(
    ("target", "shape", "options"),
    [
        ("sm_90a", (2, 1, 135, 70, 64), {"causal": True}),
        ("sm_80", (1, 1, 70, 140, 40, 24), {"window": 21, "scale": -0.1}),
        ("sm_100a", (1, 1, 70, 200, 128), {"causal": True, "window": 50}),
    ],
    indirect=["target"],
)
def test_forward_and_backward(target, shape, options):
    q, k, v, dout = tensors(*shape)
    expected = reference(q, k, v, dout, **options)
    out, lse = ops.attention_forward(q, k, v, **options)
    close((out, lse), expected, 2e-3)
    gradients = ops.attention_backward(q, k, v, out, lse, dout, **options)
    assert {x.dtype for x in gradients} == {q.dtype}
    close(gradients, expected[2:], 5e-3)
    blind = np.isinf(expected[1])
    assert blind.any() == (shape[2] > shape[3])
    assert not out[blind].any() and not gradients[0][blind].any()


@pytest.mark.parametrize("target", ["sm_100a"], indirect=True)
def test_blackwell_takes_two_slices_of_128_rows(target, builds):
    q, k, v, dout = tensors(4, 1, 200, 330, 128)
    close(ops.attention_forward(q, k, v, causal=True), reference(q, k, v, dout, causal=True), 2e-3)
    (kernel,) = builds.values()
    assert kernel.schedules[0].slices == 2 and kernel.resources.tmem_columns == 512


@pytest.mark.parametrize(
    ("dtype", "dim", "atol"), [(ml_dtypes.bfloat16, 32, 2e-2), ("f", 18, 1e-5)]
)
def test_other_types_with_one_kernel_for_all_lengths(dtype, dim, atol, builds):
    for queries, keys in ((20, 45), (33, 0), (0, 7)):
        q, k, v, dout = tensors(1, 1, queries, keys, dim, dtype=dtype, batch=2)
        close([ops.attention(q, k[..., ::-1], v)], reference(q, k[..., ::-1], v, dout), atol)
    assert len(builds) == 1


def test_a_decode_loop_compiles_once_and_splits_a_long_cache(target, builds):
    q, k, v, dout = tensors(8, 2, 1, 800, 64)
    for length in (0, 1, 2, 65, 800):
        cache = k[:, :, :length], v[:, :, :length].copy()
        close(ops.attention_forward(q, *cache), reference(q, *cache, dout), 2e-3)
    (kernel,) = builds.values()
    assert np.prod(kernel.bind(q, *cache, 3)[0].grid) == 3 * 2


def test_a_few_queries_keep_their_masks_when_the_keys_are_split(monkeypatch):
    splits, run = [], ops.choice.run
    monkeypatch.setattr(ops.choice, "run", lambda *a, **k: splits.append(a[3][-1]) or run(*a, **k))
    for keys in (2, 900):
        q, k, v, dout = tensors(24, 1, 3, keys, 32)
        options = {"causal": True, "window": 600}
        close(ops.attention_forward(q, k, v, **options), reference(q, k, v, dout, **options), 2e-3)
    assert splits == [1, 2]


Q = np.ones((1, 4, 16, 32), np.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.attention(Q[0], Q, Q), r"shapes \(4, 16, 32\)"),
        (lambda: ops.attention(Q, Q, Q[:, :, :8]), "the same heads and tokens"),
        (lambda: ops.attention(Q, Q[:, :3], Q[:, :3]), "q has 4 heads and k has 3"),
        (lambda: ops.attention(Q, Q.astype("f"), Q), "float16, float32 and float16"),
        (lambda: ops.attention(Q, Q, Q, window=0), "window is 0"),
        (lambda: ops.attention(Q, Q, Q, scale=np.nan), "scale is nan"),
        (lambda: ops.attention_backward(Q, Q, Q, Q, Q, Q), r"Pass float32\[1, 4, 16\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tilegen.ArgumentError, match=message):
        call()
