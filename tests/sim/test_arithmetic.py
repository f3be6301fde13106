"""Single instructions against Python's integers and fractions, NumPy and ml_dtypes."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.sim.harness import lanewise

RANDOM = np.random.default_rng(0)
KINDS = {f"{s}{8 * n}": np.dtype(f"{k}{n}") for s, k in ("uu", "si") for n in (2, 4, 8)}


def integers(dtype, count=96):
    limits = np.iinfo(dtype)
    values = RANDOM.integers(limits.min, limits.max, count, dtype, endpoint=True)
    values >>= RANDOM.integers(0, limits.bits, count).astype(dtype) * (np.arange(count) % 2 == 0)
    values[:4] = limits.min, limits.max, 0, 1
    return RANDOM.permutation(values)


def wrapped(values, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    return np.array([v % 2**bits for v in values], f"u{bits // 8}").view(dtype)


def expect(instruction, result, function, *inputs):
    expected = wrapped(map(function, *(x.tolist() for x in inputs)), result)
    np.testing.assert_array_equal(lanewise(instruction, result, *inputs), expected, instruction)


@pytest.mark.parametrize("kind", KINDS)
def test_integer_arithmetic(kind):
    dtype = KINDS[kind]
    a, b, c, bits = integers(dtype), integers(dtype), integers(dtype), 8 * dtype.itemsize
    divisor = np.where(b == 0, 3, b).astype(dtype)
    expect(f"add.{kind}", dtype, lambda x, y: x + y, a, b)
    expect(f"sub.{kind}", dtype, lambda x, y: x - y, a, b)
    expect(f"mul.hi.{kind}", dtype, lambda x, y: x * y >> bits, a, b)
    expect(f"mad.lo.{kind}", dtype, lambda x, y, z: x * y + z, a, b, c)
    expect(f"div.{kind}", dtype, lambda x, y: int(Fraction(x, y)), a, divisor)
    expect(f"rem.{kind}", dtype, lambda x, y: x - y * int(Fraction(x, y)), a, divisor)
    expect(f"min.{kind}", dtype, min, a, b)
    expect(f"sad.{kind}", dtype, lambda x, y, z: abs(x - y) + z, a, b, c)
    expect(f"set.lt.u32.{kind}", "i4", lambda x, y: -(x < y), a, b)
    amounts = np.arange(96, dtype="u4")
    expect(f"shr.{kind}", dtype, lambda x, n: x >> n, a, amounts)
    expect(f"shl.b{bits}", dtype, lambda x, n: x << n, a, amounts)
    if bits < 64:
        expect(f"mul.wide.{kind}", f"u{bits // 4}", lambda x, y: x * y, a, b)
    for other, to in KINDS.items():
        limits = np.iinfo(to)
        expect(f"cvt.{other}.{kind}", to, lambda x: x, a)
        expect(f"cvt.sat.{other}.{kind}", to, lambda x, m=limits: max(m.min, min(m.max, x)), a)


def byte(value, n):
    return value >> 8 * n & 255


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def permuted(a, b, selector):
    chosen = [(byte(b << 32 | a, s & 7), s & 8) for s in (selector >> 4 * n for n in range(4))]
    return sum((255 * (v >> 7) if sign else v) << 8 * n for n, (v, sign) in enumerate(chosen))


BITWISE = {
    "popc.b32 d, a": lambda a, b, c: a.bit_count(),
    "clz.b32 d, a": lambda a, b, c: 32 - a.bit_length(),
    "brev.b32 d, a": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "bfind.u32 d, a": lambda a, b, c: a.bit_length() - 1,
    "lop3.b32 d, a, b, c, 0xca": lambda a, b, c: a & b | ~a & c,
    "shf.l.wrap.b32": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "prmt.b32": permuted,
    "prmt.b32.f4e": lambda a, b, c: (b << 32 | a) >> 8 * (c % 4),
    "bfe.u32 d, a, 5, 9": lambda a, b, c: a >> 5 & 511,
    "bfe.s32 d, a, 5, 9": lambda a, b, c: signed(a >> 5, 9),
    "bfe.s32 d, a, 28, 40": lambda a, b, c: signed(a >> 28, 4),
    "bfi.b32 d, a, b, 12, 8": lambda a, b, c: b & ~0xFF000 | (a & 255) << 12,
    "szext.clamp.s32 d, a, 7": lambda a, b, c: signed(a, 7),
    "bmsk.clamp.b32 d, 30, 7": lambda a, b, c: 3 << 30,
    "mul24.lo.s32 d, a, b": lambda a, b, c: signed(a, 24) * signed(b, 24),
    "add.sat.s32 d, a, b": lambda a, b, c: max(
        -(2**31), min(2**31 - 1, signed(a, 32) + signed(b, 32))
    ),
    "dp4a.s32.u32": lambda a, b, c: c + sum(signed(byte(a, n), 8) * byte(b, n) for n in range(4)),
    "dp2a.hi.u32.u32": lambda a, b, c: c + (a & 65535) * byte(b, 2) + (a >> 16) * byte(b, 3),
    "add.cc.u32 t, a, b; addc.u32 d, c, 0": lambda a, b, c: c + (a + b >> 32),
    "sub.cc.u32 t, a, b; subc.u32 d, c, 0": lambda a, b, c: c - (a < b),
    "setp.lt.u32 q, b, c; setp.lt.and.u32 p|q, a, b, !q; selp.b32 d, 7, 9, q": (
        lambda a, b, c: 7 if a >= b >= c else 9
    ),
    "cvt.pack.sat.u8.s32.b32": lambda a, b, c: (
        c << 16 | min(max(signed(a, 32), 0), 255) << 8 | min(max(signed(b, 32), 0), 255)
    ),
}


@pytest.mark.parametrize("instruction", BITWISE)
def test_bit_operations(instruction):
    expect(instruction, "u4", BITWISE[instruction], *(integers("u4") for _ in range(3)))


def floats(dtype, count=256, spread=6):
    values = RANDOM.standard_normal(count) * 2.0 ** RANDOM.integers(-spread, spread, count)
    return values.astype(dtype)


def rounded(exact, dtype, mode):
    """By comparing the neighbours of a near value with the exact one."""
    code = np.array(float(exact)).astype(dtype).view(f"u{np.dtype(dtype).itemsize}")
    codes = np.array([int(code) + n for n in (-1, 0, 1)], code.dtype)
    options = list(zip(map(Fraction, map(float, codes.view(dtype))), codes.tolist(), strict=True))
    if mode == "rn":
        return float(min(options, key=lambda o: (abs(o[0] - exact), o[1] % 2))[0])
    if mode == "rm" or (mode == "rz" and exact > 0):
        return float(max(value for value, _ in options if value <= exact))
    return float(min(value for value, _ in options if value >= exact))


EXACT = {
    "add": lambda a, b, c: a + b,
    "mul": lambda a, b, c: a * b,
    "div": lambda a, b, c: a / b,
    "fma": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(("kind", "dtype"), [("f32", "f4"), ("f64", "f8")])
def test_rounding_is_exact_in_every_direction(kind, dtype, mode):
    inputs = [floats(dtype, 96, 40) for _ in range(3)]
    fractions = [list(map(Fraction, x.tolist())) for x in inputs]
    for name, function in EXACT.items():
        actual = lanewise(f"{name}.{mode}.{kind}", dtype, *inputs[: 2 + (name == "fma")])
        assert actual.tolist() == [rounded(x, dtype, mode) for x in map(function, *fractions)], name
    wide = integers("i8")
    wide = wide[wide != 0]
    actual = lanewise(f"cvt.{mode}.{kind}.s64", dtype, wide)
    assert actual.tolist() == [rounded(Fraction(x), dtype, mode) for x in wide.tolist()]


@pytest.mark.parametrize(("kind", "dtype"), [("f32", "f4"), ("f64", "f8")])
def test_fma_recovers_the_error_of_a_product(kind, dtype):
    a, b = floats(dtype), floats(dtype)
    errors = [
        Fraction(float(x)) * Fraction(float(y)) - Fraction(float(x * y)) for x, y in np.c_[a, b]
    ]
    assert lanewise(f"fma.rn.{kind}", dtype, a, b, -a * b).tolist() == list(map(float, errors))


def test_fma_rounds_once():
    a, b, c = (np.float32([x]) for x in (1 + 2**-12, 1 + 2**-12, 2**-80))
    assert lanewise("fma.rn.f32", "f4", a, b, c)[0] == 1 + 2**-11 + 2**-23


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_half_precision(kind, dtype):
    a, b, c = (floats(dtype, spread=3) for _ in range(3))
    fused = [
        rounded(EXACT["fma"](*map(Fraction, row)), dtype, "rn")
        for row in np.c_[a, b, c].astype("f8")
    ]
    cases = {
        "add": ((a, b), a + b),
        "mul": ((a, b), a * b),
        "max": ((a, b), np.maximum(a, b)),
        "neg": ((a,), -a),
        "abs": ((a,), abs(a)),
        "fma.rn": ((a, b, c), np.array(fused).astype(dtype)),
        "fma.rn.relu": ((a, b, c), np.maximum(fused, 0).astype(dtype)),
        f"set.lt.{kind}": ((a, b), (a < b).astype(dtype)),
    }
    for name, (inputs, expected) in cases.items():
        for pair, raw in (("", "u2"), ("x2", "u4")):
            opcode = f"{name}{pair * name.startswith('set')}.{kind}{pair}"
            actual = lanewise(opcode, raw, *(x.view(raw) for x in inputs))
            np.testing.assert_array_equal(actual, expected.view(raw), opcode)


def test_zeros_nan_and_subnormal_numbers():
    a, b = np.float32([0.0, -0.0, np.nan, 1e-40]), np.float32([-0.0, 0.0, 2, 1e-40])

    def result(instruction):
        return list(map(str, lanewise(instruction, "f4", a, b)))

    assert result("max.f32") == ["0.0", "0.0", "2.0", "1e-40"]
    assert result("min.NaN.f32") == ["-0.0", "-0.0", "nan", "1e-40"]
    assert result("add.ftz.f32") == ["0.0", "0.0", "nan", "0.0"]
    assert result("add.rm.f32") == ["-0.0", "-0.0", "nan", str(2 * a[3])]
    assert result("add.sat.f32") == ["0.0", "0.0", "0.0", str(2 * a[3])]
    assert result("set.ne.f32.f32") == ["0.0"] * 4
    assert result("set.neu.f32.f32") == ["0.0", "0.0", "1.0", "0.0"]


def test_floats_to_integers_round_and_saturate():
    values = np.float32([2.5, -2.5, 3.5, -0.7, 1e20, -1e20, np.nan])
    modes = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
    for mode, function in modes.items():
        expected = [*map(function, values[:4].tolist()), 2**31 - 1, -(2**31), 0]
        assert lanewise(f"cvt.{mode}.s32.f32", "i4", values).tolist() == expected
    assert lanewise("cvt.rzi.u64.f32", "u8", values[:6]).tolist() == [2, 0, 3, 0, 2**64 - 1, 0]


SMALL = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


@pytest.mark.parametrize("name", SMALL)
def test_small_floats_convert_as_ml_dtypes_does(name):
    dtype, info = SMALL[name], ml_dtypes.finfo(SMALL[name])
    shift, pair = (4, "u1") if info.bits == 4 else (8, "u2")
    codes = np.arange(2**info.bits, dtype="u1")
    values = codes.view(dtype).astype("f4")
    packed = (codes[::-1].astype(pair) << shift | codes).astype(pair)
    decoded = lanewise(f"cvt.rn.f16x2.{name}x2", "u4", packed).view("f2").reshape(-1, 2)
    np.testing.assert_array_equal(decoded, np.c_[values, values[::-1]])

    finite = np.unique(values[np.isfinite(values)])
    middles = (finite[1:] + finite[:-1]) / 2
    near = [np.nextafter(middles, np.float32(end)) for end in (-np.inf, np.inf)]
    inputs = np.concatenate([finite, middles, *near, np.float32([1e9, -np.inf])])
    expected = np.clip(inputs, finite[0], finite[-1]).astype(dtype).view("u1").astype(pair)
    actual = lanewise(f"cvt.rn.satfinite.{name}x2.f32", pair, inputs, inputs[::-1])
    np.testing.assert_array_equal(actual, expected << shift | expected[::-1])


def test_exponents_and_tf32():
    values = np.float32([1, 1.5, 0.3, 2.0**-127, 3e38])
    assert (lanewise("cvt.rz.ue8m0x2.f32", "u2", values, values) & 255).tolist() == [
        127,
        127,
        125,
        0,
        254,
    ]
    up = lanewise("cvt.rp.satfinite.ue8m0x2.f32", "u2", values, values)
    assert (up >> 8).tolist() == [127, 128, 126, 0, 254]
    codes = np.arange(256, dtype="u1")
    decoded = lanewise("cvt.rn.bf16x2.ue8m0x2", "u4", codes.view("u2")).view(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(
        decoded.astype("f4"), codes.view(ml_dtypes.float8_e8m0fnu).astype("f4")
    )
    tie = np.float32([1 + 2**-11, -1 - 2**-11])
    assert lanewise("cvt.rna.tf32.f32", "f4", tie).tolist() == [1 + 2**-10, -1 - 2**-10]
    assert lanewise("cvt.rn.tf32.f32", "f4", tie).tolist() == [1, -1]


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_narrowing_to_sixteen_bits(kind, dtype):
    values = floats("f4", 512, 24)
    with np.errstate(over="ignore"):
        expected = values.astype(dtype).view("u2")
    np.testing.assert_array_equal(lanewise(f"cvt.rn.{kind}.f32", "u2", values), expected)
    pairs = lanewise(f"cvt.rn.{kind}x2.f32", "u4", values[1::2], values[::2])
    np.testing.assert_array_equal(pairs.view("u2"), expected)


@pytest.mark.parametrize("seed", range(4))
def test_grouping_instructions_respects_their_registers(seed):
    """Few registers, much reused, so that every kind of dependence occurs."""
    chance, inputs = np.random.default_rng(seed), [integers("i4") for _ in range(3)]
    values = {f"r{n}": inputs[n % 3] for n in range(12)}
    lines = [".reg .b32 r<12>", *(f"mov.b32 r{n}, {'abc'[n % 3]}" for n in range(12))]
    functions = {"max.s32": np.maximum, "mul.hi.s32": lambda x, y: x * y.astype("i8") >> 32}
    functions |= {"xor.b32": np.bitwise_xor, "sub.s32": np.subtract, "min.s32": np.minimum}
    total = np.zeros(96, "i4")
    lines.append("mov.b32 d, 0")
    for name in chance.choice([*functions, "memory"], 200):
        result, x, y = chance.choice(list(values), 3)
        if name == "memory":
            lines.append(f"st.global.b32 [at], {x}; ld.global.b32 {result}, [at]")
            values[result] = values[x]
        else:
            lines.append(f"{name} {result}, {x}, {y}")
            values[result] = functions[name](values[x], values[y]).astype("i4")
        lines.append(f"add.s32 d, d, {result}; mad.lo.s32 {x}, {x}, 3, a")
        total += values[result]
        values[x] = values[x] * 3 + inputs[0]
    np.testing.assert_array_equal(lanewise("; ".join(lines), "i4", *inputs), total)
