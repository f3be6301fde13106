"""The grouped GEMM, quantised weights and latent attention against NumPy.

`python -m benchmarks.serving.products check` has many more cases, on three targets.
"""

import ml_dtypes
import numpy as np
import pytest

import tilegen
from benchmarks.serving.product_checks import FP8, MOST, grouped, mla, quantized
from tilegen import ops

pytestmark = pytest.mark.numeric


def on(target):
    return pytest.mark.parametrize("target", [target], indirect=True)


@on("sm_90a")
def test_any_sizes_and_any_number_of_rows_take_the_kernels_of_the_first_call(target, builds):
    grouped([3, 0, 70], 90, 136, 72)
    compiled = len(builds)
    for sizes, rows in [([140, 0, 5], 300), ([-5, 20, MOST], 150), ([0, 0, 0], 1), ([0, 1, 0], 0)]:
        grouped(sizes, rows, 136, 72)
    assert len(builds) == compiled


@on("sm_90a")
def test_many_experts_with_block_scales_and_gathered_and_scattered_rows(target):
    options = {"scales": ("blocks", "blocks"), "gather": True, "scatter": True, "transposed": True}
    grouped([0, 70, -1, *[0] * 36, 3], 80, 40, 144, FP8, **options)


@on("sm_90a")
def test_quantised_weights_share_a_kernel_between_numbers_of_rows(target, builds):
    for rows in (1, (2, 3), 16, 0):
        quantized(rows, 72, 1024, zeros=True, bias=True)
    assert len(builds) == 1


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "dtype"), [(4, "float16"), (8, ml_dtypes.bfloat16)])
def test_a_quantised_weight_is_within_half_a_step(bits, dtype, zero_points):
    weights = np.random.default_rng(0).normal(0.5, 1, (6, 96)).astype(dtype)
    weights[0], weights[1] = 0, -abs(weights[1])
    codes, scales, *zeros = ops.quantize_weights(weights, bits, 32, zero_points=zero_points)
    assert scales.dtype == dtype and len(zeros) == zero_points
    if bits == 4:
        codes = np.stack([codes % 16, codes // 16], 2).reshape(6, 96)
    steps, weights = scales.astype(float).repeat(32, 1), weights.astype(float)
    found = (codes.astype(int) - (zeros[0].repeat(32, 1) if zeros else 8 * (bits == 4))) * steps
    assert (abs(found - weights) <= 0.5001 * steps).all()
    assert (steps <= 1.01 * abs(weights).max() / (2 ** (bits - 1) - 1)).all()


@on("sm_90a")
def test_latent_attention_cuts_long_sequences_and_compiles_once(target, builds):
    options = {"heads": 6, "queries": 3, "page": 64, "dims": (80, 64), "causal": True}
    mla([514, 2, 0, 65], **options)
    mla([-3, MOST], capacity=64, **options)
    assert len(builds) == 1


def test_a_graph_follows_the_sizes_of_each_launch():
    pool, graph = tilegen.Pool(), tilegen.Graph()
    b = pool.array(np.arange(1, 4, dtype=np.float16).repeat(72 * 136).reshape(3, 72, 136))
    # A table may start anywhere.
    a, sizes = pool.array(np.ones((4, 72), np.float16)), pool.array(np.zeros(4, np.int32))[1:]
    with graph.capture():
        out = ops.grouped_gemm(a, b, sizes)
    step = graph.instantiate()
    for given, factors in [([1, 0, 3], [1, 3, 3, 3]), ([0, 2, 1], [2, 2, 3, 0])]:
        copy = tilegen.Graph()
        copy.memcpy(sizes, np.int32(given))
        (upload := copy.instantiate()).launch()
        upload.synchronize()
        step.launch()
        assert (np.asarray(out) == 72 * np.array(factors)[:, None]).all()


A, B, SIZES = np.ones((8, 32), np.float16), np.ones((2, 32, 16), np.float16), np.int32([3, 5])
CODES, SCALES = ops.quantize_weights(A, group=16)
Q, TABLE = np.ones((2, 4, 1, 16), np.float16), np.zeros((2, 3), np.int32)


def latent(q=Q, cache=B, value_dim=8, **options):
    return ops.mla_decode(q, cache, value_dim=value_dim, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.grouped_gemm(A, B.mT, SIZES), r"b has shape \(2, 16, 32\)"),
        (lambda: ops.grouped_gemm(A, B[:0], SIZES[:0]), "b has 0 groups"),
        (lambda: ops.grouped_gemm(A, B.astype("f"), SIZES), "b is float32"),
        (lambda: ops.grouped_gemm(A, B, [3, 5]), "argument sizes"),
        (lambda: ops.grouped_gemm(A, B, SIZES.astype(int)), "sizes is int64"),
        (lambda: ops.grouped_gemm(A, B, SIZES[:1]), r"sizes is int32\[1\]"),
        (lambda: ops.grouped_gemm(A, B, SIZES, scale_a=np.ones(7, "f")), "scale_a is"),
        (lambda: ops.grouped_gemm(A, B, SIZES, scale_b=np.ones((2, 32), "f")), "scale_b is"),
        (lambda: ops.grouped_gemm(A, B, SIZES, gather=TABLE), "gather is"),
        (lambda: ops.grouped_gemm(A, B, SIZES, scatter=SIZES), "scatter is"),
        (lambda: ops.quantized_gemm(A.astype("f"), CODES, SCALES), "a is float32"),
        (lambda: ops.quantized_gemm(A, CODES.view("i1"), SCALES), r"codes is int8\[8, 16\]"),
        (lambda: ops.quantized_gemm(A, CODES, SCALES.T), "scales is"),
        (lambda: ops.quantized_gemm(A, CODES, A[:, :3]), "groups that divides 32"),
        (lambda: ops.quantized_gemm(A, CODES, SCALES, SCALES), "zeros is float16"),
        (lambda: ops.quantized_gemm(A, CODES, SCALES, bias=A[0]), "bias is"),
        (lambda: ops.quantize_weights(A, 3), "bits is 3"),
        (lambda: ops.quantize_weights(A), "group is 128"),
        (lambda: ops.quantize_weights(A * np.nan, group=None), "not finite"),
        (lambda: latent(A), "q is"),
        (lambda: latent(value_dim=512), "value_dim is 512"),
        (lambda: latent(cache=B[:1]), "cache is .*\n.*Pages need a block_table"),
        (lambda: latent(cache=B[:, :0], block_table=TABLE), "cache is .*\n.*page size"),
        (lambda: latent(block_table=TABLE[:1]), "block_table is"),
        (lambda: latent(key_lengths=SIZES.astype("f")), "key_lengths is"),
        (lambda: latent(scale=np.inf), "scale is inf"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tilegen.ArgumentError, match=message):
        call()
