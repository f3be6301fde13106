"""`T.argmax`, `T.argmin`, `T.topk` and `T.sort`, against NumPy's stable sort."""

import ml_dtypes
import numpy as np
import pytest

import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, integers, run
from tests.reference.scalars import is_float, numpy_dtype, widen

pytestmark = pytest.mark.numeric


def awkward(shape, dtype):
    """Many ties, and the extremes of the type."""
    x, kind = integers(shape, dtype, -9, 9), numpy_dtype(dtype)
    limits = ml_dtypes.finfo(kind) if is_float(kind) else ml_dtypes.iinfo(kind)
    extremes = [limits.min, limits.max, *[np.nan, -np.nan, np.inf, -np.inf, -0.0] * is_float(kind)]
    places = np.random.choice(x.size, 2 * len(extremes), replace=False)
    x.flat[places] = np.array(extremes * 2, kind)
    x[-1, :-2] = -np.inf if is_float(kind) else limits.min
    return x


def order(x, dim, descending):
    """Ranks are equal for equal numbers, and the highest for NaN."""
    ranks = np.unique(widen(x), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, dim, kind="stable")


@pytest.mark.parametrize(
    ("shape", "dtype", "k", "dim", "largest", "allocate"),
    [
        ((4, 256), "float32", 8, 1, True, T.alloc_fragment),
        ((6, 100), "bfloat16", 5, -1, False, T.alloc_shared),
        ((12, 5), "int32", 4, 0, False, T.alloc_fragment),
        ((3, 9), "uint64", 8, 1, True, T.alloc_shared),
    ],
)
def test_topk_and_the_first_extreme(shape, dtype, k, dim, largest, allocate):
    kept, rows = (k, shape[1]) if dim == 0 else (shape[0], k), shape[dim - 1]

    @T.prim_func
    def kernel(
        X: T.Tensor(shape, dtype),
        Values: T.Tensor(kept, dtype),
        Indices: T.Tensor(kept, "int64"),
        First: T.Tensor((rows,), "int32"),
    ):
        with T.Kernel(1):
            x, values = allocate(shape, dtype), allocate(kept, dtype)
            T.copy(X, x)
            T.topk(x, k, values, Indices, dim, largest)
            (T.argmax if largest else T.argmin)(x, First, dim)
            T.copy(values, Values)

    x, values, indices = awkward(shape, dtype), blank(kept, dtype), blank(kept, "int64")
    run(kernel, x, values, indices, first := blank(rows, "int32"))
    assert_equal(indices, order(x, dim, largest).take(range(k), dim))
    assert_equal(values, np.take_along_axis(x, indices, dim))
    assert_equal(first, (np.argmax if largest else np.argmin)(widen(x), dim))


@pytest.mark.parametrize(
    ("shape", "dtype", "dim", "descending"),
    [((4, 13), "float32", 1, True), ((7, 6), "int8", 0, False), ((2, 50), "float16", 1, False)],
)
def test_sort_is_stable(shape, dtype, dim, descending):
    @T.prim_func
    def kernel(X: T.Tensor(shape, dtype), Indices: T.Tensor(shape, "int32")):
        with T.Kernel(1, threads=64):
            x = T.alloc_fragment(shape, dtype)
            T.copy(X, x)
            T.sort(x, indices=Indices, dim=dim, descending=descending)
            T.copy(x, X)

    x = awkward(shape, dtype)
    run(kernel, result := x.copy(), indices := blank(shape, "int32"))
    assert_equal(indices, order(x, dim, descending))
    assert_equal(result, np.take_along_axis(x, indices, dim))
