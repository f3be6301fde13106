"""Dynamic sizes, strides and scalars; and arguments that are not what the kernel assumed."""

import functools

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    assert_equal,
    blank,
    exact,
    execute,
    integers,
    on_both,
    run,
)
from tests.kernels.products import Product


@functools.cache
def doubling(strided):
    m, n = T.dynamic("m"), T.dynamic("n")
    strides = T.dynamic("row_step"), T.dynamic("column_step")
    Input = T.StridedTensor((m, n), strides, "float16") if strided else T.Tensor((m, n), "float16")

    @T.prim_func
    def double(Source: Input, Result: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(m, 32), T.ceildiv(n, 64)) as (bx, by):
            tile = T.alloc_shared((32, 64), "float16")
            T.copy(Source[bx * 32, by * 64], tile)
            for i, j in T.Parallel(32, 64):
                Result[bx * 32 + i, by * 64 + j] = tile[i, j] * 2

    return tilegen.compile(double)


def check_doubling(source, strided):
    result = blank(source.shape, "float16")
    doubling(strided)(source, result)
    assert_equal(result, 2 * source)


VIEWS = {
    "transposed": lambda: integers((128, 64)).T,
    "column slice": lambda: integers((64, 160))[:, 16:144],
    "every other column": lambda: integers((64, 256))[:, ::2],
    "broadcast": lambda: np.broadcast_to(integers(128), (64, 128)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_strided_tensor_takes_any_view(view):
    check_doubling(VIEWS[view](), strided=True)


@pytest.mark.parametrize("view", VIEWS)
def test_a_dense_tensor_refuses_views_by_name(view):
    result = blank((64, 128), "float16")
    with pytest.raises(tilegen.ArgumentError, match=r"(?s)Source.*(stride|contiguous)"):
        doubling(False)(VIEWS[view](), result)
    assert np.isnan(result).all()


def test_rows_of_70_bytes():
    check_doubling(integers((40, 35)), strided=False)


def test_a_tensor_one_element_into_its_storage_is_right_or_refused():
    source, result = integers(1 + 64 * 64)[1:].reshape(64, 64), blank((64, 64), "float16")
    try:
        doubling(False)(source, result)
    except tilegen.ArgumentError as error:
        assert "Source" in str(error) and "align" in str(error) and np.isnan(result).all()
    else:
        assert_equal(result, 2 * source)


@pytest.mark.parametrize(("shape", "strides"), [((1, 64), (6, 2)), ((64, 0), (2, 14))], ids=str)
def test_the_stride_of_a_trivial_axis_does_not_matter(shape, strides):
    source = np.lib.stride_tricks.as_strided(integers(128), shape, strides)
    check_doubling(source, strided=False)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: integers((8, 64), "float32"), ["Source", "float16", "float32"]),
        (lambda: integers((1, 8, 64)), ["Source"]),
        (lambda: integers((9, 64)), ["Result", "8", "9"]),
        (lambda: [[1.0] * 64] * 8, ["Source", "list"]),
    ],
    ids=["dtype", "rank", "two values for one size", "not a tensor"],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(make, words):
    result = blank((8, 64), "float16")
    with pytest.raises(tilegen.ArgumentError) as caught:
        doubling(False)(make(), result)
    assert all(word in str(caught.value) for word in words), caught.value
    assert np.isnan(result).all()


def test_a_wrong_fixed_size_or_count_of_arguments():
    kernel = tilegen.compile(Product().function(), out_idx=-1)
    with pytest.raises(tilegen.ArgumentError, match=r"(?s)B.*(88.*80|80.*88)"):
        kernel(integers((72, 104)), integers((104, 80)))
    with pytest.raises(tilegen.ArgumentError):
        kernel(integers((72, 104)))


def test_an_output_that_partly_overlaps_an_input_is_refused():
    storage = integers((72, 64))
    before = storage.copy()
    with pytest.raises(tilegen.ArgumentError, match="overlap"):
        doubling(False)(storage[:64], storage[8:])
    assert_equal(storage, before)


@on_both
def test_one_binary_serves_every_size(target):
    sizes = tuple(T.dynamic(name) for name in "MNK")
    kernel = tilegen.compile(Product(sizes, stages=3).function())
    for M, N, K in [(64, 64, 64), (70, 72, 200), (65, 3, 35), (5, 8, 0), (0, 64, 64)]:
        a, b, c = integers((M, K)), integers((K, N)), blank((M, N))
        execute(kernel, a, b, c)
        assert_equal(c, exact(a) @ exact(b), f"at {M} x {N} x {K}")
    assert not kernel.bind(a, b, c), "an empty grid launches nothing"
    launches = kernel.bind(integers((64, 64)), integers((64, 64)), blank((64, 64)))
    assert len(launches) == 1
    if target == "sm_90a":
        assert any(isinstance(each, tilegen.TensorMap) for each in launches[0].args)


def test_scalar_parameters_of_every_kind():
    @T.prim_func
    def scalars(
        B: T.Tensor((5,), "float64"),
        count: T.int32,
        wide: T.int64,
        gain: T.float32,
        half: T.float16,
        flag: T.bool,
    ):
        with T.Kernel(count) as bx:
            if bx == count - 1:
                for place, value in enumerate([bx, wide, gain, half, flag]):
                    B[place] = value

    b = blank(5, "float64")
    run(scalars, b, 3, -(2**40), 0.1, 1.5, True)
    assert_equal(b, [2, -(2**40), float(np.float32(0.1)), 1.5, 1])


def test_launches_run_in_order_and_share_a_workspace():
    n = T.dynamic("n")

    @T.prim_func
    def total(A: T.Tensor((n,), "float32"), B: T.Tensor((1,), "float32")):
        Partial = T.alloc_global((T.ceildiv(n, 256),), "float32")
        with T.Kernel(T.ceildiv(n, 256), threads=64) as bx:
            part, one = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(A[bx * 256], part)
            T.reduce_sum(part, one, dim=0)
            Partial[bx] = one[0]
        with T.Kernel(1, threads=32):
            running = T.alloc_var("float32", init=0)
            for i in T.serial(T.ceildiv(n, 256)):
                running += Partial[i]
            B[0] = running

    kernel = tilegen.compile(total, out_idx=-1)
    for length in (1000, 1, 0):
        a = integers(length, "float32", 1, 99)
        assert_equal(kernel(a), [a.sum()])
