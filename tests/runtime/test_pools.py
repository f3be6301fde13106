"""Pools, on whichever back end is here. test_cuda.py also runs these against the stand-in."""

import ml_dtypes
import numpy as np
import pytest

from tests.runtime import programs
from tilegen import ArgumentError
from tilegen.runtime import Pool, default_pool

pytestmark = pytest.mark.numeric

X = np.arange(96, dtype=np.float32)


def test_arrays_go_in_through_a_kernel_and_out(native):
    pool = Pool()
    np.testing.assert_array_equal(programs.sixfold(native)(pool.array(X)), 6 * X)
    values = X.reshape(4, 24).astype(ml_dtypes.bfloat16).T
    array = pool.array(values)
    assert (array.shape, array.dtype) == (values.shape, values.dtype)
    for index in [np.s_[1:, ::2], np.s_[..., 2], np.s_[3, 1], np.s_[:0]]:
        np.testing.assert_array_equal(np.asarray(array[index]), values[index])
    assert np.asarray(pool.empty((0, 3), np.int8)).shape == (0, 3)


def test_usage_follows_arrays_and_their_views():
    pool = Pool()
    view = pool.empty((1024, 256), "float32")[5:]
    assert pool.reserved_bytes >= pool.used_bytes == 1 << 20
    del view
    np.asarray(pool.empty(0, "uint8"))
    assert pool.used_bytes < 1 << 20 <= min(pool.peak_used_bytes, pool.peak_reserved_bytes)
    pool.reset_peaks()
    assert pool.peak_used_bytes < 1 << 20


def test_settings_read_back():
    pool = Pool(release_threshold=2**64 - 1)
    assert pool.release_threshold == 2**64 - 1
    flags = [name for name in dir(Pool) if name.startswith("reuse")]
    for count, name in enumerate(flags, 1):
        setattr(pool, name, False)
        assert [getattr(pool, flag) for flag in flags] == [False] * count + [True] * (3 - count)
    assert len(flags) == 3
    assert default_pool() is default_pool()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda pool: pool.empty(-1, "int8"), "a size in shape is -1"),
        (lambda pool: pool.empty(2.5, "int8"), "a size in shape is 2.5"),
        (lambda pool: pool.empty(1, "half precision"), "dtype is"),
        (lambda pool: pool.empty(1, "int8", "fast"), "stream is 'fast'"),
        (lambda pool: pool.trim(-1), "keep_bytes is -1"),
        (lambda pool: setattr(pool, "used_bytes", 0), "used_bytes cannot be set"),
        (lambda pool: setattr(pool, "release_threshold", "1G"), "release_threshold is '1G'"),
        (lambda pool: Pool(99), "GPU 99"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ArgumentError, match=message):
        misuse(Pool())
