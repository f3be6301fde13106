"""The hand-scheduled examples, with enough tiles and steps for every ring to wrap."""

import numpy as np
import pytest

from examples import gemm_block_scaled, gemm_hopper, gemm_tcgen05
from tests.kernels.blackwell.checks import assert_runs_on, numeric, on_blackwell, quantized, stored
from tests.kernels.harness import (
    EVERY_SCHEDULE,
    assert_equal,
    assert_rounded,
    call,
    exact,
    integers,
    on,
    sass,
    summation_slack,
)

pytestmark = numeric


def check(kernel, M, N, K):
    a, b = integers((M, K)), integers((K, N))
    for completion in ("late", "shuffled"):
        assert_equal(call(kernel, a, b, completion=completion), exact(a) @ exact(b))


@on("sm_90a")
def test_hopper():
    kernel = gemm_hopper.matmul(264, 72, 136, blocks=1, block_N=128, stages=2)
    check(kernel, 264, 72, 136)
    assert_runs_on(kernel, "HGMMA")
    assert "USETMAXREG" in sass(kernel)


@on_blackwell
@pytest.mark.parametrize("pair", [False, True])
def test_tcgen05(pair):
    kernel = gemm_tcgen05.matmul(392, 136, 136, pair, blocks=2, block_N=64, stages=2)
    check(kernel, 392, 136, 136)
    assert_runs_on(kernel, r"UTCHMMA\.2CTA" if pair else "UTCHMMA ")


@on_blackwell
@pytest.mark.parametrize("format, name", [("mxfp8_e4m3", "UTCQMMA"), ("nvfp4", "UTCOMMA")])
def test_block_scaled(format, name):
    (a, scale_a, left), (b, scale_b, right) = (quantized(n, 704, format) for n in (136, 40))
    kernel = gemm_block_scaled.matmul_by_hand(136, 40, 704, format, stages=2)
    words = [gemm_block_scaled.as_words(scales) for scales in (scale_a, scale_b)]
    results = [call(kernel, stored(a), stored(b), *words, completion=c) for c in EVERY_SCHEDULE]
    assert_rounded(np.stack(results), [left @ right.T] * 3, summation_slack(left, right.T))
    assert_runs_on(kernel, name)
