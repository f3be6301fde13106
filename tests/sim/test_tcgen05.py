"""tcgen05 on whole images of shared and tensor memory, which the tests lay out and read back."""

import numpy as np
import pytest

from tests.sim import matrices as mx
from tests.sim.harness import cuda
from tilegen import KernelError

COLUMNS = 128
A_COLUMN, SCALE_COLUMNS = 96, (112, 120)
CODES = {
    "f16": 0,
    "bf16": 1,
    "tf32": 2,
    "e4m3": 0,
    "e5m2": 1,
    "e2m3": 3,
    "e3m2": 4,
    "e2m1": 5,
    "u8": 0,
    "s8": 1,
}
SOURCE = f"""
#define BEFORE RUN("tcgen05.fence::before_thread_sync;")
#define AFTER RUN("tcgen05.fence::after_thread_sync;")
KERNEL(uint4* image, uint4* words, u64 a_at, u64 b_at, u32 shape) {{
  __shared__ u32 slot; __shared__ u64 done;
  {mx.LOAD_IMAGE}
  if (T == 0) init(&done, 1);
  if (T < 32) PTX("tcgen05.alloc.GROUP.sync.aligned.shared::cta.b32 [%0], 128;", "r"(at(&slot)));
  __syncthreads();
  const u32 d = slot, mine = d + (T / 32 << 21);
  words += (blockIdx.x * 128 + T) * {COLUMNS // 4};
  for (int n = 0; n < {COLUMNS // 4}; ++n) PTX(
    "tcgen05.st.sync.aligned.32x32b.x4.b32 [%0], {{%1, %2, %3, %4}};",
    "r"(mine + 4 * n), "r"(words[n].x), "r"(words[n].y), "r"(words[n].z), "r"(words[n].w));
  RUN("tcgen05.wait::st.sync.aligned;");
  BEFORE; cluster_sync(); AFTER; // stored
  WARPS
  if (T == 0 && blockIdx.x == 0) {{
    PTX("{{ .reg .pred p; setp.eq.u32 p, 0, 0; WORK; }}",
        "r"(d), "l"(base + a_at), "l"(base + b_at), "r"(shape));
    PTX("tcgen05.commit.GROUP.mbarrier::arrive::one.shared::cluster"
        ".multicast::cluster.b64 [%0], %1;",
        "r"(at(&done)), "h"(u16((1 << gridDim.x) - 1)));
  }}
  wait(&done, 0); AFTER; // done
  for (int n = 0; n < {COLUMNS // 4}; ++n) asm volatile(
    "tcgen05.ld.sync.aligned.32x32b.x4.b32 {{%0, %1, %2, %3}}, [%4];"
    : "=r"(words[n].x), "=r"(words[n].y), "=r"(words[n].z), "=r"(words[n].w) : "r"(mine + 4 * n));
  RUN("tcgen05.wait::ld.sync.aligned;");
  BEFORE; cluster_sync(); AFTER; // loaded
  if (T < 32) PTX("tcgen05.dealloc.GROUP.sync.aligned.b32 %0, 128;", "r"(d));
}}"""


def blank(blocks=1):
    return np.full((blocks, mx.IMAGE_BYTES), 0xFF, "u1"), np.full(
        (blocks, 128, COLUMNS), 0xFFFFFFFF, "u4"
    )


def run(work, images, words, a=0, b=0, shape=0, warps="", edit=("", ""), **options):
    blocks = len(images)
    source = SOURCE.replace("WORK", work).replace("WARPS", warps).replace(*edit)
    source = source.replace("GROUP", f"cta_group::{blocks}")
    args = images, words, np.uint64(a | 1 << 46), np.uint64(b | 1 << 46), np.uint32(shape)
    sizes = {"threads": 128, "blocks": blocks, "cluster": blocks, "shared_bytes": mx.IMAGE_BYTES}
    return cuda(source, *args, target="sm_100a", **sizes, **options)


def accumulator_places(rows, n, split):
    """The lane and column of each element of one block's D."""
    m, column = np.indices((rows, n))
    if split:
        piece = n * rows // 128
        return m + rows * (column // piece), column % piece
    return (m if rows == 128 else 32 * (m // 16) + m % 16), column


def place_scales(words, scales, column, lanes=slice(None)):
    """Row x has a word in lane x % 32 of each group of 32 lanes."""
    for x, word in enumerate(scales.view("u4")[:, 0]):
        words[lanes][x % 32 :: 32, column + x // 32] = word


def multiply(
    kind,
    types,
    m,
    n,
    *,
    blocks=1,
    width=128,
    majors=(False, False),
    ws=False,
    scales=0,
    flip=0,
    **options,
):
    """D = C - A B, or C + A B for integers. A major of None puts A in tensor memory."""
    d_type, a_type, b_type, *scale_type = types.split(".")
    k = 64 if kind.startswith("mxf4") else 32 // np.dtype(mx.TYPES[a_type]).itemsize
    a, b, c = mx.matrix(a_type, m, k), mx.matrix(b_type, n, k), mx.matrix(d_type, m, n)
    (images, words), rows, left, right = blank(blocks), m // blocks, a.astype("f8"), b.astype("f8")
    places = accumulator_places(rows, n, ws or blocks == 2)
    codes = (1, 1) if k == 64 else (CODES[a_type], CODES[b_type])
    shape = codes[0] << 7 | codes[1] << 10 | (kind != "i8") << 13 | n >> 3 << 17 | m >> 4 << 24
    shape |= bool(majors[0]) << 15 | majors[1] << 16
    opcode, operands = f"{'ws.' * ws}GROUP.kind::{kind}", "%3"
    if scales:
        a_id, b_id = 4 - scales, (4 - scales) // 2 // scales * scales
        a_scales, b_scales = mx.matrix(scale_type[0], m, 4), mx.matrix(scale_type[0], n, 4)
        left *= a_scales[:, a_id : a_id + scales].astype("f8").repeat(k // scales, 1)
        right *= b_scales[:, b_id : b_id + scales].astype("f8").repeat(k // scales, 1)
        shape |= a_id << 29 | b_id << 4 | (scale_type == ["ue8m0"]) << 23
        opcode += f".block_scale.block{k // scales}"
        operands += ", [%0 + {}], [%0 + {}]".format(*SCALE_COLUMNS)
    else:
        shape |= ["f16", "f32", "s32"].index(d_type) << 4
    for rank, (image, tensor) in enumerate(zip(images, words, strict=True)):
        own_a, own_b, own_c = (np.split(x, blocks)[rank] for x in (a, b, c))
        a_at = mx.place_operand(image, 0, own_a, a_type, width, majors[0], k == 64)
        b_at = mx.place_operand(image, 32768, own_b, b_type, width, majors[1], k == 64)
        tensor[places] = own_c.view(f"u{c.itemsize}")
        tensor[places[0], A_COLUMN : A_COLUMN + 8] = mx.register_bytes(own_a, a_type, k == 64).view(
            "u4"
        )[:, None]
        if scales:
            place_scales(tensor, np.split(a_scales, blocks)[rank], SCALE_COLUMNS[0])
            for half, part in enumerate(np.split(b_scales, 128 // rows)):
                place_scales(tensor, part, SCALE_COLUMNS[1], slice(rows * half, rows * half + rows))
    first = f"[%0 + {A_COLUMN}]" if majors[0] is None else "%1"
    work = f"tcgen05.mma.{opcode} [%0], {first}, %2, {operands}, p"
    report = run(work, images, words, a_at, b_at, shape ^ flip, **options)
    actual = np.concatenate([tensor[places] for tensor in words]).astype(f"u{c.itemsize}")
    expected = c.astype("f8") + mx.product(left, right) * (1 if kind == "i8" else -1)
    np.testing.assert_array_equal(actual.view(c.dtype), expected)
    return report


@pytest.mark.parametrize("a_major", [False, None])
@pytest.mark.parametrize(
    ("m", "blocks", "ws"),
    [
        (64, 1, False),
        (128, 1, False),
        (128, 2, False),
        (256, 2, False),
        (32, 1, True),
        (64, 1, True),
        (128, 1, True),
    ],
)
def test_every_height(m, blocks, ws, a_major):
    report = multiply("f16", "f32.bf16.bf16", m, 64, blocks=blocks, ws=ws, majors=(a_major, True))
    assert not report.warnings
    assert report.total.tensor_flops == 2 * m * 64 * 16


@pytest.mark.parametrize(
    ("kind", "types", "width", "majors"),
    [
        ("f16", "f16.f16.f16", 0, (True, False)),
        ("tf32", "f32.tf32.tf32", 128, (True, True)),
        ("tf32", "f32.tf32.tf32", 32, (None, False)),
        ("i8", "s32.s8.u8", 64, (True, True)),
        ("f8f6f4", "f16.e5m2.e4m3", 32, (False, True)),
        ("f8f6f4", "f32.e2m3.e2m1", 128, (False, False)),
        ("f8f6f4", "f32.e2m1.e3m2", 0, (None, False)),
    ],
)
def test_every_kind(kind, types, width, majors):
    multiply(kind, types, 128, 48, width=width, majors=majors)


@pytest.mark.parametrize(
    ("m", "blocks", "a_major"), [(128, 1, None), (128, 2, False), (256, 2, False)]
)
@pytest.mark.parametrize(
    ("kind", "types", "scales"),
    [
        ("mxf8f6f4", "f32.e4m3.e2m3.ue8m0", 1),
        ("mxf4", "f32.e2m1.e2m1.ue8m0", 2),
        ("mxf4nvf4", "f32.e2m1.e2m1.ue4m3", 4),
    ],
)
def test_block_scaling(kind, types, scales, m, blocks, a_major):
    multiply(kind, types, m, 96, blocks=blocks, majors=(a_major, False), scales=scales)


@pytest.mark.parametrize(
    ("form", "rows"),
    [
        ("128x256b", np.arange(128)),
        ("32x128b.warpx4", np.tile(np.arange(32), 4)),
        ("64x128b.warpx2::02_13", np.tile(np.arange(64), 2)),
        ("64x128b.warpx2::01_23", np.arange(64).reshape(2, 32).repeat(2, 0).ravel()),
        ("128x256b.b8x16.b6x16_p32", np.arange(128)),
    ],
)
def test_copies_into_tensor_memory(form, rows):
    (images, words), kind = blank(), "e2m3" if "b6" in form else "u8"
    data = mx.RANDOM.integers(0, 64, (128, 32), "u1")
    source = mx.place_operand(images[0], 1024, data, kind, 64, False)
    run(f"tcgen05.cp.GROUP.{form} [%0 + 8], %1", images, words, source)
    columns = 8 if "256b" in form else 4
    np.testing.assert_array_equal(words[0, :, 8 : 8 + columns], data.view("u4")[rows, :columns])
    assert (words[0, :, 8 + columns :] == 0xFFFFFFFF).all()


SHAPES = {
    "32x32b.x4": lambda t, r: (t, r),
    "16x64b.x4": lambda t, r: (t // 4 + 8 * (t % 2), t // 2 % 2 + 2 * r),
    "16x128b.x2": lambda t, r: (t // 4 + 8 * (r % 2), t % 4 + 4 * (r // 2)),
    "16x256b.x1": lambda t, r: (t // 4 + 8 * (r // 2), r % 2 + 2 * (t % 4)),
    "16x32bx2.x4": lambda t, r: (t % 16, r + t // 16 * 8),
}


@pytest.mark.parametrize(
    ("shape", "packed"), [*((shape, False) for shape in SHAPES), ("32x32b.x4", True)]
)
def test_load_and_store_shapes(shape, packed):
    """Loads in one shape and stores by rows at column 32; and the reverse, at column 64."""
    split, base = ", 8" * ("bx2" in shape), 16 * shape.startswith("16")
    pack, unpack = (".pack::16b", ".unpack::16b") if packed else ("", "")
    warps = f"""PTX("{{ .reg .b32 r<4>;"
      "tcgen05.ld.sync.aligned.{shape}{pack}.b32 {{r0, r1, r2, r3}}, [%1]{split};"
      "tcgen05.st.sync.aligned.32x32b.x4.b32 [%0 + 32], {{r0, r1, r2, r3}};"
      "tcgen05.st.sync.aligned.{shape}{unpack}.b32 [%1 + 64]{split}, {{r0, r1, r2, r3}};"
      "tcgen05.wait::st.sync.aligned; }}", "r"(mine), "r"(mine + ({base} << 16)));"""
    images, words = blank()
    words[0] = before = np.arange(128 * COLUMNS).reshape(128, COLUMNS)
    run("mov.pred p, 1", images, words, warps=warps)
    t, r = np.indices((128, 4))
    lane, column = SHAPES[shape](t % 32, r)
    lane, column = lane + base + t // 32 * 32, column * (1 + packed)
    expected = before[lane, column] + packed * (before[lane, column + 1] << 16)
    np.testing.assert_array_equal(words[0, :, 32:36], expected)
    for half in range(1 + packed):
        np.testing.assert_array_equal(
            words[0, lane, 64 + column + half], before[lane, column + half]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip": 1 << 24}, "M must be one of"),
        ({"flip": 1 << 7}, "do not mix"),
        ({"flip": 3 << 21}, "N a multiple of 8 up to 256"),
        ({"edit": ("d = slot", "d = 0")}, "stray access to columns 0 to 3"),
        ({"edit": ("T / 32 << 21", "(T / 32 + 1) % 4 << 21")}, "may access only lanes"),
        ({"edit": ("[%0], 128", "[%0], 64")}, "stray access to columns"),
        ({"edit": ("tcgen05.dealloc.GROUP.sync.aligned.b32 %0, 128;", "")}, "not freed"),
        ({"edit": ("tcgen05.wait::st.sync.aligned;", "")}, "race(.|\n)*wait::st"),
        ({"edit": ("tcgen05.wait::ld.sync.aligned;", "")}, "race(.|\n)*wait::ld"),
        ({"edit": ("wait(&done, 0);", ""), "completion": "eager"}, "race(.|\n)*tcgen05.mma"),
        ({"edit": ("cluster_sync(); AFTER; // stored", "")}, "race on column"),
        ({"edit": ("cluster_sync(); AFTER; // loaded", "")}, "race on column|stray access"),
        ({"edit": ("n < 32; ++n) PTX", "n < 2; ++n) PTX")}, "uninitialised data"),
        ({"edit": ("proxy();", "")}, "missing proxy fence"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(KernelError, match=message):
        multiply("f16", "f32.f16.f16", 128, 32, **options)


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("AFTER; // done", "", "tcgen05 fence"),
        ("AFTER; // stored", "", "tcgen05 fence"),
        ("BEFORE; cluster_sync(); AFTER; // stored", "cluster_sync(); AFTER;", "tcgen05 fence"),
        (" + (T / 32 << 21)", "", "tensor lanes"),
    ],
)
def test_what_other_compilers_get_away_with_is_a_warning(old, new, kind):
    report = multiply("f16", "f32.f16.f16", 128, 32, edit=(old, new))
    assert {warning.kind for warning in report.warnings} == {kind}
