"""The oracle itself, against NumPy."""

import numpy as np
import pytest

import tilegen.language as T
from examples import attention
from tests.reference.interpreter import Undefined, interpret
from tests.reference.scalars import convert

Words = T.Tensor((64,), "int32")


def test_attention_with_ragged_edges_and_masked_rows():
    rng = np.random.default_rng(0)
    q = rng.uniform(-1, 1, (2, 140, 2, 32)).astype(np.float16)
    k, v = rng.uniform(-1, 1, (2, 2, 100, 1, 32)).astype(np.float16)
    out, log_sum = np.full_like(q, np.nan), np.full((2, 2, 140), np.nan, np.float32)
    interpret(attention.attention.get_tir(2, 2, 1, 140, 100, 32, True), q, k, v, out, log_sum)
    expected, expected_log_sum = attention.reference(q, k, v, causal=True)
    np.testing.assert_allclose(out, expected, atol=2**-10)
    np.testing.assert_allclose(log_sum, expected_log_sum, atol=1e-5)


def test_threads_diverge_but_a_store_that_they_agree_on_happens_once():
    n = T.dynamic("n")

    @T.prim_func
    def counting(A: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            for i in T.serial(tx):
                if i == 20:
                    break
                if i % 2 == 0:
                    continue
                A[tx] += i
            A[0] += n

    a = np.zeros(50, np.int32)
    interpret(counting, a)
    assert a.tolist() == [50, *(sum(range(1, min(tx, 20), 2)) for tx in range(1, 50))]


def test_an_uninitialised_tile_holds_nan():
    @T.prim_func
    def careless(A: T.Tensor((4,), "bfloat16")):
        with T.Kernel(1):
            T.copy(T.alloc_shared((4,), "float32"), A)

    a = convert(np.zeros(4), "bfloat16")
    interpret(careless, a)
    assert np.isnan(a).all()


@pytest.mark.parametrize(("index", "fault"), [(3, "different values"), (8, "outside tile")])
def test_races_and_stray_indices_have_no_meaning(index, fault):
    @T.prim_func
    def scatter(A: Words):
        with T.Kernel(1):
            tile = T.alloc_shared((8,), "int32")
            for i in T.Parallel(64):
                tile[A[i]] = i

    with pytest.raises(Undefined, match=fault):
        interpret(scatter, np.full(64, index, np.int32))


def test_narrowing_rounds_once():
    # By way of float32 this would become a tie, and round down to 1.
    assert convert(1 + 2.0**-8 + 2.0**-40, "bfloat16") == 1 + 2.0**-7
