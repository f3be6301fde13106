"""Runs one program both ways: compiled, and in the reference interpreter."""

import os
import zlib
from unittest import mock

import numpy as np

import tilegen
from tests.kernels.harness import assert_equal, call
from tests.reference.interpreter import interpret
from tests.reference.scalars import numpy_dtype


def arguments(tensors, seed):
    """Small integers, which depend on a tensor's name but not on its neighbours."""
    for name, (shape, dtype) in tensors.items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        yield rng.integers(0 if name == "Table" else -4, 5, shape).astype(numpy_dtype(dtype))


def compare(function, tensors, target, completion, seed, configs):
    expected, actual = list(arguments(tensors, seed)), list(arguments(tensors, seed))
    interpret(function, *expected)
    # With so few multiprocessors, a persistent block gets several tiles.
    with mock.patch.dict(os.environ, TILEGEN_SIM_SMS="2"):
        kernel = tilegen.compile(function, target=target, pass_configs=configs)
        call(kernel, *actual, completion=completion)
    for name, result, reference in zip(tensors, actual, expected, strict=True):
        assert_equal(result, reference, f"{name} differs from the interpreter's")
