"""Turning a few lines of kernel code into a result, or into the refusal that they earn."""

import contextlib

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.reference.interpreter import interpret


def trace(body, *arrays, threads=32):
    """A one-block kernel that runs `body` as a macro on up to three tensors like `arrays`."""
    padded = [*arrays, np.zeros(1), np.zeros(1), np.zeros(1)][:3]
    first, second, third = (T.Tensor(array.shape, array.dtype) for array in padded)

    @T.prim_func
    def main(A: first, B: second, C: third):
        with T.Kernel(1, threads=threads):
            T.macro(body)(*[A, B, C][: len(arrays)])

    return main, padded


def run(*arrays, threads=32):
    """Decorates a function of tensors: runs it on `arrays`, in place."""

    def decorate(body):
        function, padded = trace(body, *arrays, threads=threads)
        interpret(function, *padded)

    return decorate


@contextlib.contextmanager
def refused(*words):
    """The block raises an error with these words, at a line of the test that says `# here`."""
    with pytest.raises(tilegen.Error) as caught:
        yield
    assert caught.value.span.text.endswith("# here"), str(caught.value)
    for word in words:
        assert word in caught.value.message, str(caught.value)


def ints(*values):
    return np.array(values, np.int32)


def table(*shape, dtype=np.float32):
    """Small whole numbers, all of whose sums are exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)
