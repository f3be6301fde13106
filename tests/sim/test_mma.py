"""mma.sync, ldmatrix, stmatrix and wgmma in all their forms."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.sim import matrices as mx
from tests.sim.harness import cuda
from tilegen import KernelError


def run_mma(opcode, a, b, c, target, extra="", scales=None, name="mma"):
    """Gives the fragments of D. Inputs are [lane, register]."""
    kind, letter = ("double", "d") if c.dtype == "f8" else ("u32", "r")
    d = c.copy()
    na, nb, nc = (x[0].nbytes // (8 if letter == "d" else 4) for x in (a, b, c))
    lists = [mx.registers(*span) for span in ((0, nc), (nc, na), (nc + na, nb), (0, nc))]
    extra = extra.format(a=f"%{nc + na + nb}", b=f"%{nc + na + nb + 1}")
    source = f"""KERNEL({kind}* a, {kind}* b, {kind}* d, u32* s) {{
      a += T * {na}; b += T * {nb}; d += T * {nc};
      asm("{name}.sync.aligned.{opcode} {",".join(lists)}{extra};"
          : {mx.constraints("+" + letter, "d", nc)}
          : {mx.constraints(letter, "a", na)}, {mx.constraints(letter, "b", nb)},
            "r"(s[T]), "r"(s[32 + T]));
    }}"""
    report = cuda(source, a, b, d, np.zeros(64, "u4") if scales is None else scales, target=target)
    return d, report


@pytest.mark.parametrize(
    ("m", "k", "types", "prefix"),
    [
        (16, 8, "f32.f16.f16", ""),
        (16, 16, "f16.f16.f16", ""),
        (16, 16, "f32.bf16.bf16", ""),
        (16, 4, "f32.tf32.tf32", ""),
        (16, 8, "f32.tf32.tf32", ""),
        (8, 16, "s32.s8.u8", ""),
        (16, 16, "s32.u8.s8", ""),
        (16, 32, "s32.s8.s8", "satfinite."),
        (8, 32, "s32.u4.s4", ""),
        (16, 32, "s32.s4.u4", ""),
        (16, 64, "s32.s4.s4", ""),
        (16, 16, "f16.e5m2.e4m3", ""),
        (16, 32, "f32.e4m3.e5m2", ""),
        (16, 32, "f32.e2m1.e3m2", "kind::f8f6f4."),
        (16, 32, "f16.e2m3.e2m1", "kind::f8f6f4."),
        (8, 4, "f64.f64.f64", ""),
        (16, 16, "f64.f64.f64", ""),
    ],
)
def test_mma_sync(m, k, types, prefix):
    d_type, a_type, b_type = types.split(".")
    a, b, c = mx.matrix(a_type, m, k), mx.matrix(b_type, 8, k), mx.matrix(d_type, m, 8)
    if d_type == "f64":
        fragments = [
            mx.operand_fragment(x.astype("f4").view("u1")).view("f4").astype("f8") for x in (a, b)
        ]
    else:
        fragments = [mx.operand_fragment(mx.register_bytes(*x)) for x in ((a, a_type), (b, b_type))]
    opcode = f"m{m}n8k{k}.row.col.{prefix}{types}.{d_type}"
    target = "sm_120a" if "kind" in prefix else "sm_90a"
    d, report = run_mma(opcode, *fragments, mx.accumulator_fragment(c), target)
    np.testing.assert_array_equal(d, mx.accumulator_fragment(mx.product(a, b) + c))
    assert report.total.tensor_flops == 2 * m * 8 * k


@pytest.mark.parametrize(
    ("kind", "types", "count", "byte"),
    [
        ("mxf8f6f4", "e4m3.e2m1.f32.ue8m0", 1, 3),
        ("mxf4", "e2m1.e2m1.f32.ue8m0", 2, 2),
        ("mxf4nvf4", "e2m1.e2m1.f32.ue4m3", 4, 0),
    ],
)
def test_block_scaled_mma_sync(kind, types, count, byte):
    (a_type, b_type, _, scale), k = types.split("."), 32 if count == 1 else 64
    a, b, c = mx.matrix(a_type, 16, k), mx.matrix(b_type, 8, k), mx.matrix("f32", 16, 8)
    scales = mx.matrix(scale, 2, 8, 4, 4)  # Operand, quad, thread, byte.
    chosen = scales[..., byte : byte + count].astype("f8").repeat(k // count, -1)
    expected = (
        mx.product(
            a.astype("f8") * np.r_[chosen[0, :, 2], chosen[0, :, 3]],
            b.astype("f8") * chosen[1, :, 1],
        )
        + c
    )
    fragments = [
        mx.operand_fragment(mx.register_bytes(*x, k == 64)) for x in ((a, a_type), (b, b_type))
    ]
    opcode = f"m16n8k{k}.row.col.kind::{kind}.block_scale.scale_vec::{count}X.f32.{types}"
    extra = ", {a}, {{BYTE, 1}}, {b}, {{BYTE, 1}}".replace("BYTE", str(byte))
    d, _ = run_mma(opcode, *fragments, mx.accumulator_fragment(c), "sm_120a", extra, scales)
    np.testing.assert_array_equal(d, mx.accumulator_fragment(expected))


def test_matrix_loads_and_stores():
    rows = np.random.default_rng(0).integers(0, 256, (32, 16), "u1")
    source = """KERNEL(uint4* rows, uint2* out, uint4* stored) {
      __shared__ uint4 tile[32];
      tile[T] = rows[T];
      __syncwarp();
      #define LOAD(n, form) asm volatile("ldmatrix.sync.aligned." form " {%0, %1}, [%2];" \\
          : "=r"(out[32 * n + T].x), "=r"(out[32 * n + T].y) : "r"(at(tile + T)) : "memory");
      LOAD(0, "m8n8.x2.shared.b16") LOAD(1, "m8n8.x2.trans.shared.b16")
      LOAD(2, "m16n16.x1.trans.shared.b8") LOAD(3, "m8n16.x2.shared.b8x16.b4x16_p64")
      LOAD(4, "m8n16.x2.shared.b8x16.b6x16_p32")
      PTX("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};",
          "r"(at(tile + 16 + T % 16)), "r"(out[32 + T].x), "r"(out[32 + T].y));
      __syncwarp();
      stored[T] = tile[T];
    }"""
    out, stored = np.zeros((5, 8, 4, 2, 4), "u1"), np.zeros_like(rows)
    cuda(source, rows, out, stored, target="sm_120a")
    loaded = out.transpose(0, 3, 1, 2, 4).reshape(5, 16, 16)  # As rows of 16 bytes.
    np.testing.assert_array_equal(loaded[0], rows[:16])
    transposed = rows[:16].view("u2").reshape(2, 8, 8).transpose(0, 2, 1)
    np.testing.assert_array_equal(loaded[1].view("u2").reshape(2, 8, 8), transposed)
    np.testing.assert_array_equal(loaded[2], rows[:16].T)
    np.testing.assert_array_equal(mx.pack(loaded[3], 4), rows[:16, :8])
    np.testing.assert_array_equal(mx.pack(loaded[4], 6), rows[:16, :12])
    np.testing.assert_array_equal(stored[16:], rows[:16])


def run_wgmma(types, n, width, majors, edit=lambda source: source, expect=None, **options):
    """D = C - A B, or C + A B for integers. A major of None puts A in registers."""
    d_type, a_type, b_type = types.split(".")
    k = 32 // np.dtype(mx.TYPES[a_type]).itemsize
    a, b, c = mx.matrix(a_type, 64, k), mx.matrix(b_type, n, k), mx.matrix(d_type, 64, n)
    image = np.full(mx.IMAGE_BYTES, 0xFF, "u1")
    descriptors = [
        np.uint64(mx.place_operand(image, start, x, kind, width, major))
        for start, x, kind, major in zip((0, 32768), (a, b), (a_type, b_type), majors, strict=True)
    ]
    fragments = np.array([mx.operand_fragment(x.view("u1")) for x in np.split(a, 4)])
    d = np.array([mx.accumulator_fragment(x) for x in np.split(c, 4)])
    count = d[0, 0].nbytes // 4
    flags = (
        [] if d_type == "s32" else [-1, 1, *(int(x) for x in majors if x is not None and k == 16)]
    )
    left = mx.registers(count + 2, 4) if majors[0] is None else f"%{count}"
    operands = ", ".join([mx.registers(0, count), left, f"%{count + 1}", "1", *map(str, flags)])
    source = f"""KERNEL(uint4* image, u64 a_at, u64 b_at, uint4* fragments, u32* out) {{
      {mx.LOAD_IMAGE}
      __syncthreads();
      u32 d[{count}], a[4] = {{fragments[T].x, fragments[T].y, fragments[T].z, fragments[T].w}};
      for (int n = 0; n < {count}; ++n) d[n] = out[{count} * T + n];
      RUN("wgmma.fence.sync.aligned;");
      asm volatile("wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types} {operands};"
        : {mx.constraints("+r", "d", count)}
        : "l"(base + a_at), "l"(base + b_at), {mx.constraints("r", "a", 4)} : "memory");
      RUN("wgmma.commit_group.sync.aligned;");
      RUN("wgmma.wait_group.sync.aligned 0;");
      for (int n = 0; n < {count}; ++n) out[{count} * T + n] = d[n];
    }}"""
    args = image, *descriptors, fragments, d
    report = cuda(edit(source), *args, threads=128, shared_bytes=mx.IMAGE_BYTES, **options)
    expected = c.astype("f8") + mx.product(a, b) * (1 if d_type == "s32" else -1)
    expected = expect(a, b, c) if expect else expected
    np.testing.assert_array_equal(d, [mx.accumulator_fragment(x) for x in np.split(expected, 4)])
    return report


@pytest.mark.parametrize("width", [0, 32, 64, 128])
@pytest.mark.parametrize("majors", [(False, True), (True, False), (None, True)])
def test_wgmma_layouts(width, majors):
    assert not run_wgmma("f32.bf16.bf16", 72, width, majors).warnings


@pytest.mark.parametrize("types", ["f16.f16.f16", "f32.tf32.tf32", "f16.e4m3.e5m2", "s32.u8.s8"])
@pytest.mark.parametrize("a_major", [False, None])
def test_wgmma_types(types, a_major):
    run_wgmma(types, 24, 64, (a_major, False))


WAIT = 'RUN("wgmma.wait_group.sync.aligned 0;");'


@pytest.mark.parametrize("completion", ["late", "eager"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (WAIT, "", "a register is used while an MMA is still writing it"),
        ("wait_group.sync.aligned 0", "wait_group.sync.aligned 1", "a register is used"),
        ("wgmma.commit_group.sync.aligned;", "", "a register is used"),
        ("wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
        ("proxy();", "", "missing proxy fence"),
        ("__syncthreads();", "", "race on"),
        (WAIT, f"__syncthreads(); if (T == 0) tile[0].x = 1; {WAIT}", "race on(.|\n)*MMA's group"),
        ("base + b_at", "base + b_at + 2040", "stray access: the matrix descriptor"),
        ("base + b_at", "base + b_at + T / 32", "different wgmma"),
    ],
)
def test_wgmma_mistakes(old, new, message, completion):
    with pytest.raises(KernelError, match=message):
        run_wgmma(
            "f32.f16.f16",
            16,
            32,
            (False, False),
            lambda s: s.replace(old, new),
            completion=completion,
        )


@pytest.mark.parametrize("completion", ["late", "eager"])
def test_a_registers_are_held_until_the_wait(completion):
    def looping(waits):
        def edit(source):
            fence, commit = (
                f'RUN("wgmma.{name}.sync.aligned;");' for name in ("fence", "commit_group")
            )
            start = '_Pragma("unroll 1") for (int n = 0; n < trips; ++n) {'
            start = f'int trips; asm("mov.b32 %0, 2;" : "=r"(trips)); {start}'
            reload = "a[0] = n ? 0 : fragments[T].x; for (int i = 1; i < 4; ++i) a[i] *= 1 - n;"
            source = source.replace(fence, f"{start} {reload} {fence}")
            return source.replace(commit, f"{commit} {WAIT * waits} }}")

        return edit

    run_wgmma("f32.f16.f16", 16, 32, (None, False), looping(True), completion=completion)
    with pytest.raises(KernelError, match="overwritten while a wgmma is still reading it as A"):
        run_wgmma("f32.f16.f16", 16, 32, (None, False), looping(False), completion=completion)


def test_b_is_in_use_until_every_warp_has_waited():
    def overwrite(barrier):
        store = "if (T == 0) tile[32768 / 16].x = 1;"
        return lambda source: source.replace(WAIT, f"{WAIT} {barrier} {store}")

    for barrier, kinds in (("__syncthreads();", []), ("", ["wgmma wait"])):
        report = run_wgmma("f32.f16.f16", 16, 32, (False, False), overwrite(barrier))
        assert [warning.kind for warning in report.warnings] == kinds


def stored_exponent(value, least):
    return max(math.frexp(value)[1] - 1, least) if value else -999


def short_dot(a, b, c, least, group):
    """One element, in exact arithmetic, as Xie et al. (arXiv:2511.10909) describe the cards."""
    total = Fraction(c)
    for first in range(0, len(a), group):
        pairs = list(zip(a[first : first + group], b[first : first + group], strict=True))
        exponents = [stored_exponent(x, least[0]) + stored_exponent(y, least[1]) for x, y in pairs]
        unit = Fraction(2) ** (max(*exponents, stored_exponent(total, -126), -200) - 13)
        total = (
            sum(int(term / unit) for term in (total, *(Fraction(x * y) for x, y in pairs))) * unit
        )
        unit = Fraction(2) ** (stored_exponent(total, -126) - 13)
        total = int(total / unit) * unit
    return float(total)


def uneven(kind, *shape):
    """Magnitudes from zero and subnormal up, so that every kind of term is cut."""
    values = mx.RANDOM.standard_normal(shape) * 2.0 ** mx.RANDOM.integers(-11, 6, shape)
    return values.astype(mx.TYPES[kind])


def short_product(a, b, c, group):
    least = [ml_dtypes.finfo(x.dtype).minexp for x in (a, b)]
    rows, columns = a.astype("f8").tolist(), b.astype("f8").tolist()
    sums = [
        short_dot(rows[i], columns[j], float(c[i, j]), least, group) for i, j in np.ndindex(c.shape)
    ]
    return np.reshape(sums, c.shape)


@pytest.mark.parametrize("target", ["sm_89", "sm_120a"])
def test_only_adas_fp8_mma_sync_keeps_a_short_sum(target):
    a, b, c = uneven("e4m3", 16, 32), uneven("e5m2", 8, 32), uneven("f32", 16, 8) * 64
    fragments = [mx.operand_fragment(x.view("u1")) for x in (a, b)]
    opcode = "m16n8k32.row.col.f32.e4m3.e5m2.f32"
    d, _ = run_mma(opcode, *fragments, mx.accumulator_fragment(c), target)
    if target == "sm_89":
        np.testing.assert_array_equal(d, mx.accumulator_fragment(short_product(a, b, c, 16)))
    else:
        np.testing.assert_allclose(d, mx.accumulator_fragment(mx.product(a, b) + c), 1e-6, 1e-4)


def test_fp8_wgmma_keeps_a_short_sum(monkeypatch):
    monkeypatch.setattr(mx, "matrix", uneven)
    expect = lambda a, b, c: short_product(-a, b, c, 32)  # noqa: E731
    run_wgmma("f32.e5m2.e4m3", 8, 64, (False, False), expect=expect)


def test_fp8_wgmma_loses_small_products_beside_a_large_sum(monkeypatch):
    def constant(kind, *shape):
        return np.full(shape, 2**14 if kind == "f32" else 1, mx.TYPES[kind])

    monkeypatch.setattr(mx, "matrix", constant)
    run_wgmma("f32.e4m3.e4m3", 8, 64, (False, False), expect=lambda a, b, c: c)


def test_fences_in_the_wrong_place_are_warnings():
    def late_proxy(source):
        return source.replace("proxy();", "").replace(
            "__syncthreads();", "__syncthreads(); proxy();"
        )

    def early_fence(source):
        fence = 'RUN("wgmma.fence.sync.aligned;");'
        return source.replace(fence, "").replace("__syncthreads();", f"__syncthreads(); {fence}")

    for edit, kind in ((late_proxy, "proxy fence"), (early_fence, "wgmma fence")):
        report = run_wgmma("f32.f16.f16", 16, 32, (False, False), edit)
        assert [warning.kind for warning in report.warnings] == [kind]
