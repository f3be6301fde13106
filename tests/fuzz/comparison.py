"""Runs one program in the reference interpreter, and compiled with some options off and on."""

import os
import zlib
from functools import lru_cache
from unittest import mock

import numpy as np

import tilegen
from tests.kernels.harness import assert_equal, call
from tests.reference.interpreter import interpret
from tests.reference.scalars import is_float, numpy_dtype, widen
from tilegen.toolkit import nvrtc

#: Choices of schedule, none of which may change an answer: off, then on.
OPTIONS = {
    "tilegen.persistent": (False, True),
    "tilegen.panel": (0, 2),
    "tilegen.cluster": (1, 2),
    "tilegen.ping_pong": (False, True),
    "tilegen.overlap": (False, True),
    "tilegen.staged_stores": (False, True),
    "tilegen.split_masks": (False, True),
    "tilegen.split_k": (1, 3),
    "tl.enable_fast_math": (False, True),
    "tl.disable_warp_specialized": (False, True),
    "tl.disable_tma_lower": (False, True),
}
SPECIAL_FLOATS = [0.0, -0.0, -0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -2.0]


def sentinels(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return [low, low + 1, low + 70, high // 2 + 1, high - 70, high - 1, high, high, -1, 0]


def arguments(tensors, seed):
    """Values that depend on a tensor's name, not on its neighbours. Most are small integers."""
    for name, (shape, dtype) in tensors.items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = rng.integers(0 if name == "Table" else -4, 5, shape)
        if name.startswith("Limits"):
            far = rng.choice(np.array(sentinels(dtype)), shape)
            values = np.where(rng.random(shape) < 0.5, far, rng.integers(-20, 200, shape))
        if name.startswith("Special"):  # Half of the rows hold only one value.
            rows = rng.choice(SPECIAL_FLOATS, (*shape[:-1], 1))
            values = np.where(rng.random(rows.shape) < 0.5, rows, rng.choice(SPECIAL_FLOATS, shape))
        yield values.astype(numpy_dtype(dtype))


def check(kernel, tensors, seed, completion, expected, where):
    actual = list(arguments(tensors, seed))
    call(kernel, *actual, completion=completion)
    for name, result, reference in zip(tensors, actual, expected, strict=True):
        assert_equal(result, reference, f"{name} differs from the interpreter's{where}")
        if name.startswith("Signed") and is_float(result.dtype):
            signs = (np.signbit(widen(each)) & (each == 0) for each in (result, reference))
            assert_equal(*signs, f"zeros of {name} have the wrong sign{where}")


def compare(function, tensors, target, completion, seed, configs, toggled=()):
    """Returns those of the `toggled` options that changed the code."""
    expected = list(arguments(tensors, seed))
    interpret(function, *expected)
    choices = [{key: value} for key in toggled for value in OPTIONS[key]] or [{}]
    real, sources = nvrtc.assemble, []
    once = lru_cache(lambda source, target, flags: real(source, target, list(flags)))
    # With so few multiprocessors, a persistent block gets several tiles.
    with (
        mock.patch.dict(os.environ, TILEGEN_SIM_SMS="2", TILEGEN_VERIFY_IR="1"),
        mock.patch.object(nvrtc, "assemble", lambda *args: once(*args[:2], tuple(args[2]))),
    ):
        for choice in choices:
            kernel = tilegen.compile(function, target=target, pass_configs=configs | choice)
            if kernel.ptx not in sources:
                check(kernel, tensors, seed, completion, expected, f" with {choice}" * bool(choice))
            sources.append(kernel.ptx)
    return {key for n, key in enumerate(toggled) if sources[2 * n] != sources[2 * n + 1]}
