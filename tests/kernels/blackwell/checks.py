"""Block-scaled inputs, and what every tensor-core kernel must show besides its results."""

import re

import numpy as np
import pytest

from tests.kernels.harness import exact, on, sass
from tilegen import mx

on_blackwell = on("sm_100a")
numeric = pytest.mark.numeric


def quantized(rows, k, format):
    """Elements as a kernel takes them, their scales, and the values that they stand for."""
    magnitudes = np.exp2(np.random.randint(-3, 4, (rows, k // 16))).repeat(16, axis=1)
    elements, scales = mx.quantize(np.random.normal(size=(rows, k)) * magnitudes, format)
    return elements, scales, exact(mx.dequantize(elements, scales))


def stored(elements):
    return mx.pack_fp4(elements) if elements.dtype.name == "float4_e2m1fn" else elements


def tensor_instructions(kernel):
    """The MMA instructions in the SASS, each as a line with its operands."""
    assert kernel.resources.spill_bytes == 0
    return re.findall(r"\b(?:UTC\w*MMA|\w{1,2}MMA)\b[^;]*", sass(kernel))


def assert_runs_on(kernel, pattern):
    """The kernel has MMAs, and all of them match."""
    found = tensor_instructions(kernel)
    assert found and all(re.match(pattern, line) for line in found), found
