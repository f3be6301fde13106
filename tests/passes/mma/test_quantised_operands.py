import pytest

import tilegen.language as T
from tests.passes.harness import around, assert_same_meaning, kernel
from tilegen.ir.nodes import Gemm
from tilegen.ir.walk import find
from tilegen.passes.mma.quantised import feed_quantised_operands


def product(expand):
    """Y = X @ W.T, where a macro makes W of X's bits."""
    expand = T.macro(expand)

    @kernel(dtype="float16")
    def function(X, Y):
        x, w = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        codes, total = T.alloc_shared((64, 64), "int8"), T.alloc_fragment((64, 64), "float32")
        T.copy(X, x)
        for i, j in T.Parallel(64, 64):
            codes[i, j] = X[j, i].astype("int32") * 19
        T.clear(w)
        expand(w, codes, Y)
        T.gemm(x, w, total, transpose_B=True, clear_accum=True)
        for i, j in T.Parallel(64, 64):
            Y[i, j] += total[i, j]

    return function


def in_halves(w, codes, Y):
    for n, j in T.Parallel(64, 32):
        w[n, j], w[n, j + 32] = codes[n, j] & 15, codes[n, j] >> 4


def before_the_codes_change(w, codes, Y):
    T.copy(codes, w)
    T.fill(codes, 1)


def in_part(w, codes, Y):
    for n, j in T.Parallel(64, 32):
        w[n, 2 * j] = codes[n, j]


def twice_over(w, codes, Y):
    for n, j in T.Parallel(64, 32):
        for v in range(2):
            w[n, 2 * j + v] = w[n, 2 * j] + codes[n, j]


def for_another_reader_too(w, codes, Y):
    T.copy(codes, w)
    T.copy(w, Y)


@pytest.mark.parametrize(
    "expand", [in_halves, before_the_codes_change, in_part, twice_over, for_another_reader_too]
)
def test_feed_quantised_operands_keeps_the_meaning(expand):
    _, after = around(feed_quantised_operands, function := product(expand))
    assert_same_meaning(function, after)
    (gemm,) = find(after.body, Gemm)
    assert (gemm.a.buffer.scope == "fragment") == (expand is in_halves)
