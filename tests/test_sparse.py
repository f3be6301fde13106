"""Pruning and compressing on the host."""

import numpy as np
import pytest

from tests.kernels.harness import exact, integers, normal
from tilegen import ArgumentError
from tilegen.sparse import compress, prune


def expanded(values, metadata):
    """Element by element, as the PTX manual words it."""
    size = 2 if values.itemsize == 4 else 4
    whole = np.zeros((*values.shape[:-1], 2 * values.shape[-1]))
    for *row, group in np.ndindex(*whole.shape[:-1], whole.shape[-1] // size):
        element, nibble = divmod(group, 2 * metadata.itemsize)
        code = int(metadata[*row, element]) >> 4 * nibble & 15
        places = [{0b0100: 0, 0b1110: 1}[code]] if size == 2 else [code & 3, code >> 2]
        assert places == sorted(set(places))
        for n, place in enumerate(places):
            whole[*row, size * group + place] = values[*row, size // 2 * group + n]
    return whole


@pytest.mark.parametrize(
    "dtype, metadata_dtype",
    [("bfloat16", "int16"), ("int8", np.int32), ("float32", "uint8"), ("float8_e5m2", "uint16")],
)
def test_compressing_keeps_every_element(dtype, metadata_dtype):
    matrix = prune(integers((2, 64, 5), dtype, -1, 1).mT)
    values, metadata = compress(matrix, metadata_dtype)
    assert (values.dtype, metadata.dtype) == (matrix.dtype, metadata_dtype)
    np.testing.assert_array_equal(expanded(values, metadata), exact(matrix))


def test_pruning_keeps_the_largest():
    rows = [[1, -128, 3, 2], [5, 5, -5, 5], [0, 0, 0, 1]]
    assert prune(np.int8(rows)).tolist() == [[0, -128, 3, 0], [5, 5, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_array_equal(prune(np.float32([1, np.nan, -3, 2])), [0, np.nan, -3, 0])
    dense = normal((3, 32))
    np.testing.assert_array_equal(expanded(*compress(dense, prune=True)), prune(dense))


@pytest.mark.parametrize(
    "arguments, words",
    [
        ((np.float16([[0] * 16, [0] * 8 + [1] * 8]),), r"from \[1, 8\] on(.|\n)*prune=True"),
        ((np.zeros((2, 24), "f2"),), "multiple of 16"),
        ((np.zeros((2, 6), "i1"),), "multiple of 4"),
        ((np.zeros((2, 16)),), "cannot be 'float64'"),
        ((np.zeros((2, 16), "f2"), "float16"), "metadata_dtype"),
        (([[0.0] * 16],), "not an array"),
    ],
)
def test_what_cannot_be_compressed(arguments, words):
    with pytest.raises(ArgumentError, match=words):
        compress(*arguments)


@pytest.mark.torch
def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    weights = torch.nn.Parameter(torch.randn(4, 32, dtype=torch.bfloat16))
    values, metadata = compress(weights, torch.int32, prune=True)
    assert (values.dtype, metadata.dtype) == (torch.bfloat16, torch.int32)
    whole = expanded(values.half().numpy(), metadata.numpy())
    np.testing.assert_array_equal(whole, prune(weights).half().numpy())
