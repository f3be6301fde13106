"""Operands for the tensor-core tests, laid out element by element as the PTX manual words it."""

import ml_dtypes
import numpy as np

TYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
    "s4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}
RANDOM = np.random.default_rng(0)


def matrix(kind, *shape):
    """Small integers, so that every product and sum is exact in every type."""
    if kind.startswith("ue"):
        return (2.0 ** RANDOM.integers(-2, 3, shape)).astype(TYPES[kind])
    return RANDOM.integers(0 if kind[0] == "u" else -3, 4, shape).astype("f4").astype(TYPES[kind])


def product(a, b):
    return a.astype("f8") @ b.astype("f8").T


def pack(codes, bits):
    """Rows of 4- or 6-bit codes as bytes, low bits first."""
    rows = [sum(code << bits * n for n, code in enumerate(row)) for row in codes.tolist()]
    size = codes.shape[1] * bits // 8
    return np.array([list(row.to_bytes(size, "little")) for row in rows], "u1")


def register_bytes(values, kind, packed=False):
    """Each row as it lies in registers or tensor memory."""
    data = np.ascontiguousarray(values).view("u1")
    if kind in ("s4", "u4"):
        return pack(data & 15, 4)
    if kind == "e2m1":
        return pack(data, 4) if packed else data << 2
    return data


def operand_fragment(data):
    """[lane, register] of A or B, from rows of bytes."""
    words = data.view("u4")
    halves, count = len(words) // 8, words.size // 32
    return np.array(
        [
            [
                words[lane // 4 + 8 * (r % halves), 4 * (r // halves) + lane % 4]
                for r in range(count)
            ]
            for lane in range(32)
        ]
    )


def accumulator_fragment(c):
    """[lane, element] of 8 or 16 rows of C."""
    lane, i = np.indices((32, c.size // 32))
    return np.ascontiguousarray(
        c[lane // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (lane % 4) + i % 2]
    )


def registers(first, count):
    return "{" + ",".join(f"%{n}" for n in range(first, first + count)) + "}"


def constraints(letter, name, count):
    return ",".join(f'"{letter}"({name}[{n}])' for n in range(count))


def place_operand(image, start, values, kind, width, mn_major, packed=False):
    """Writes a matrix into an image of shared memory, and gives its descriptor.

    The strides are wider than they need be, and unequal, so that swapping them shows.
    """
    data = np.ascontiguousarray(values).view("u1")
    size = values.itemsize
    if kind in ("e2m1", "e2m3", "e3m2"):
        bits = 4 if kind == "e2m1" else 6
        runs = pack(data.reshape(-1, 16), bits)
        data = (runs if packed else np.pad(runs, ((0, 0), (0, 16 - 2 * bits)))).reshape(-1, 32)
    x, byte = np.indices(data.shape)
    k, across = byte // size, x * size + byte % size
    code, atom = {0: 0, 128: 2, 64: 4, 32: 6}[width], 8
    if not mn_major:
        leading, stride = (16, 1024) if width else (256, 512)
        inner = x % 8 * width + byte if width else x % 8 * 16 + byte % 16 + byte // 16 * leading
        address = start + inner + x // 8 * stride
    elif width:
        code, atom, leading, stride = (1, 4, 2048, 512) if size == 4 else (code, 8, 4096, 1024)
        address = start + across % width + across // width * leading
        address += k % atom * width + k // atom * stride
    else:
        leading, stride = 128, 640
        address = start + across % 16 + across // 16 * stride + k % 8 * 16 + k // 8 * leading
    if atom == 4:
        address ^= (address >> 7 & 3) << 5
    elif width:
        address ^= (address >> 7 & width // 16 - 1) << 4
    image[address] = data
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | code << 61


IMAGE_BYTES = 65536
LOAD_IMAGE = f"""
  extern __shared__ __align__(1024) uint4 tile[];
  for (int n = T; n < {IMAGE_BYTES // 16}; n += 128)
    tile[n] = image[blockIdx.x * {IMAGE_BYTES // 16} + n];
  proxy();
  const u64 base = (at(tile) & 0x3ffff) >> 4;
"""
