"""ops.attention over paged caches and packed batches. `benchmarks.serving.attention` has more."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tilegen
from benchmarks.serving.attention.reference import Batch
from benchmarks.serving.attention.speed import launch_of
from tilegen import ops

pytestmark = pytest.mark.numeric


@pytest.mark.parametrize("target", ["sm_90a"], indirect=True)
def test_one_kernel_serves_every_batch_and_table(target, builds):
    batch = Batch(((20, 150), (20, 0)), keys=16, heads=1, dim=32, options={"causal": True})
    batch.check()
    replace(batch, lengths=((9, 3),)).check()

    # The length is cut to the table's 32 keys. Those of the page that does not exist are zeros.
    q, v = np.zeros((2, 1, 9, 32), np.float16), np.ones((1, 1, 16, 32), np.float16)
    table, lengths = np.int32([[5, 0, 2**31 - 1], [5, 0, 0]])[:, 1:], np.int32([2**31 - 1, -4])
    out = ops.attention(q, v, v, key_lengths=lengths, block_table=table, causal=True)
    np.testing.assert_allclose(out[0, 0, :, 0], 16 / np.arange(24, 33), 1e-3)
    assert not out[1].any() and len(builds) == 1


@pytest.mark.parametrize("target", ["sm_90a"], indirect=True)
def test_a_cache_that_many_queries_share_is_widened_first(target):
    fp8 = {"cache_dtype": "float8_e4m3fn", "scales": "key", "options": {"window": 40}}
    batch = Batch(((64, 300), (64, 5)), keys=16, heads=8, dim=32, **fp8)
    batch.check()
    call = partial(ops.attention, *map(batch.given, "qkv"), **batch.keywords())
    kernel, arguments = launch_of(call, target)
    assert len(kernel.bind(*arguments)) == 2


@pytest.mark.parametrize("target", ["sm_80"], indirect=True)
def test_a_graph_serves_prefill_and_decoding_at_the_lengths_of_each_launch(target):
    fp8 = {"cache_dtype": "float8_e4m3fn", "scales": "head"}
    batch = Batch(((1, 530), (12, 7)), "packed", 24, dim=32, **fp8)
    pool, graph = tilegen.Pool(), tilegen.Graph()
    inputs = [pool.array(batch.given(name)) for name in "qkv"]
    keywords = {name: pool.array(value) for name, value in batch.keywords().items()}
    filled = graph.memcpy(keywords["key_lengths"], given := np.int32([0, 0]))
    with graph.capture(after=filled):
        out = ops.attention(*inputs, **keywords)
    step = graph.instantiate()
    for given[:], expected in ((0, 0), 0), ((530, 7), batch.expected()[0]):
        step.launch()
        step.synchronize()
        np.testing.assert_allclose(np.asarray(out), expected, atol=4e-3)


Q, TABLE, TWO = np.ones((2, 4, 16, 32), np.float16), np.zeros((2, 3), np.int32), np.int32([1, 1])
PACKED, STARTS = Q[0].swapaxes(0, 1), np.int32([0, 5, 16])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((Q, Q, Q), {"key_lengths": TWO.astype(int)}, r"key_lengths is int64\[2\]"),
        ((Q, Q, Q), {"key_lengths": STARTS}, r"key_lengths is int32\[3\]"),
        ((Q, Q, Q), {"key_lengths": [1, 1]}, "argument key_lengths: it is a list"),
        ((Q, Q, Q), {"block_table": TWO}, r"block_table is int32\[2\]"),
        ((Q, Q[:, :, :0], Q[:, :, :0]), {"block_table": TABLE}, "k has .* a page size of 0"),
        ((Q, Q, Q[:, :, :8]), {"block_table": TABLE}, "tokens in a page"),
        ((Q, Q[:1], Q[:1]), {}, "k has a batch of 1"),
        ((PACKED,) * 3, {"cu_seqlens_q": STARTS}, "need cu_seqlens_q and cu_seqlens_k"),
        ((PACKED,) * 3, {"cu_seqlens_k": STARTS}, "no cu_seqlens_q"),
        ((PACKED,) * 3, {"cu_seqlens_q": STARTS, "cu_seqlens_k": TWO}, "cu_seqlens_k is int32"),
        ((Q, Q, Q), {"k_scale": np.ones(3, "f")}, r"k_scale is float32\[3\]"),
        ((Q, Q, Q), {"v_scale": np.inf}, "v_scale is inf"),
    ],
)
def test_bad_input(inputs, options, message):
    with pytest.raises(tilegen.ArgumentError, match=message):
        ops.attention(*inputs, **options)
