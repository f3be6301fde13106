"""What tile IR's scalar operations mean, on NumPy arrays of any shape."""

import math

import ml_dtypes
import numpy as np


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, str(name), name))


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def widen(value):
    """Floats as float64, in which the narrower types' arithmetic rounds once; others unchanged."""
    return value.astype(np.float64) if is_float(value.dtype) else value


def convert(value, dtype):
    """Rounds to nearest even. Floats truncate to integers; floats of 8 bits or fewer saturate."""
    value, dtype = np.asarray(value), numpy_dtype(dtype)
    if value.dtype == dtype:
        return value
    value = widen(value)
    if dtype.kind == "b":
        return np.asarray(value != 0)
    if not is_float(dtype) or dtype.name in ("float16", "float32", "float64"):
        return value.astype(dtype)
    value = value.astype(np.float64)
    if dtype.itemsize == 1:
        limit = float(ml_dtypes.finfo(dtype).max)
        value = np.asarray(np.clip(value, -limit, limit))
    return _round_to_odd(value).astype(dtype)


def _round_to_odd(value):
    """To float32, so that a second rounding to a narrower type gives what a single one would."""
    nearest = value.astype(np.float32)
    inexact = np.isfinite(value) & (nearest != value)
    bits = nearest.view(np.uint32) - (inexact & (np.abs(nearest) > np.abs(value)))
    return np.asarray(bits | inexact, np.uint32).view(np.float32)


def _divide(a, b):
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.fmod,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Min": np.fmin,
    "Max": np.fmax,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
}

#: How reductions and atomics combine two values.
COMBINERS = {
    "sum": np.add,
    "add": np.add,
    "max": np.fmax,
    "min": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
}


def _unsigned(x):
    return x.astype(f"uint{8 * x.dtype.itemsize}")


def _leading_zeros(x):
    bit_length = np.vectorize(lambda word: int(word).bit_length())
    return 8 * x.dtype.itemsize - bit_length(_unsigned(x))


def _dp4a(a, b, c):
    def byte(word, position):
        return (word >> 8 * position).astype(np.int8).astype(np.int32)

    return c + sum(byte(a, position) * byte(b, position) for position in range(4))


def philox4x32(counter, key):
    """Ten rounds of Philox, from Salmon et al. (SC11): four words from four and a key of two."""
    x, key = [np.asarray(w, np.uint64) for w in counter], [np.asarray(w, np.uint64) for w in key]
    low, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    for _ in range(10):
        p, q = x[0] * np.uint64(0xD2511F53), x[2] * np.uint64(0xCD9E8D57)
        x = [(q >> half) ^ x[1] ^ key[0], q & low, (p >> half) ^ x[3] ^ key[1], p & low]
        key = [(key[0] + np.uint64(0x9E3779B9)) & low, (key[1] + np.uint64(0xBB67AE85)) & low]
    return [word.astype(np.uint32) for word in np.broadcast_arrays(*x)]


def philox(seed, sequence, n):
    """Word `n` of one of cuRAND's streams."""
    seed, sequence, n = (np.asarray(value).astype(np.uint64) for value in (seed, sequence, n))
    counter = [*np.divmod(n // 4, 2**32)[::-1], *np.divmod(sequence, 2**32)[::-1]]
    return np.choose((n % 4).astype(int), philox4x32(counter, np.divmod(seed, 2**32)[::-1]))


#: The functions that NumPy does not have under the same name and with C's meaning.
FUNCTIONS = {
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "nearbyint": np.rint,
    "fma": lambda a, b, c: a * b + c,
    "popcount": lambda x: np.bitwise_count(_unsigned(x)),
    "clz": _leading_zeros,
    "dp4a": _dp4a,
    "philox": philox,
}


def apply(name, dtype, arguments):
    if name == "reinterpret":
        return arguments[0].view(numpy_dtype(dtype))
    function = FUNCTIONS.get(name) or getattr(np, name)
    return convert(function(*map(widen, arguments)), dtype)
