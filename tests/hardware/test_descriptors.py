"""Descriptors equal CuTe's, survive a round trip, and refuse what the manual forbids."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.hardware import cute
from tilegen.errors import ArgumentError
from tilegen.hardware import (
    BlockScaledDescriptor,
    InstructionDescriptor,
    Scaling,
    SwizzleMode,
    Tcgen05Descriptor,
    WgmmaDescriptor,
    instruction_descriptor,
    select_tcgen05,
)
from tilegen.layout import Layout, fragments, tmem
from tilegen.layout.shared import matrix_view, swizzled_tile

F16, BF16, F32 = "float16", "bfloat16", "float32"
E4M3, E2M1, E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
FAMILIES = {"wgmma": WgmmaDescriptor, "tcgen05": Tcgen05Descriptor}
DENSE = InstructionDescriptor(kind="f16", m=128, n=256, a=F16, b=F16)
INTEGER = InstructionDescriptor(kind="i8", m=64, n=64, a="int8", b="int8", d="int32")
MXFP8 = BlockScaledDescriptor(kind="mxf8f6f4", m=128, n=128, a=E4M3, b=E4M3)
NVFP4 = BlockScaledDescriptor(kind="mxf4nvf4", m=128, n=256, a=E2M1, b=E2M1, scale=E4M3)


@pytest.mark.parametrize("family", FAMILIES)
def test_shared_descriptors_equal_cute(family):
    for shape, bits, code, mn_major in cute.descriptor_tiles():
        mode = next(mode for mode in SwizzleMode if mode.tensor_map_code == code)
        if (family, code) == ("wgmma", 4):
            continue
        view = matrix_view(swizzled_tile(shape, bits, mode), bits)
        ours = []
        for k in range(0, shape[0 if mn_major else 1], 256 // bits):
            start = view.start_bytes(k, 0) if mn_major else view.start_bytes(0, k)
            ours.append(FAMILIES[family](4096 + start, *view.byte_offsets(mn_major), mode))
        theirs = cute.tile_descriptors(family, shape, bits, code, mn_major, address=4096)
        assert [descriptor.encode() for descriptor in ours] == theirs
        assert [FAMILIES[family].decode(value) for value in theirs] == ours


def address_read(descriptor, mn_major, x, k, size):
    """The byte that the hardware reads for an element, by PTX ISA 9.7.15.5.1.2 and 9.7.16.3."""
    width, lbo, sbo = (
        descriptor.swizzle.width_bytes,
        descriptor.leading_bytes,
        descriptor.stride_bytes,
    )
    start = descriptor.address
    if descriptor.swizzle is SwizzleMode.B128_ATOM32:
        plain = start + x * size % 128 + x * size // 128 * lbo + k % 4 * 128 + k // 4 * sbo
        return plain ^ (plain >> 7 & 3) << 5
    if not mn_major:
        plain = start + x % 8 * width + x // 8 * sbo + k * size % width + k * size // width * lbo
    else:
        across, down = (sbo, lbo) if width == 16 else (lbo, sbo)
        plain = start + x * size % width + x * size // width * across + k % 8 * width
        plain += k // 8 * down
    return plain ^ (plain >> 7 & width // 16 - 1) << 4


@pytest.mark.parametrize("mode", SwizzleMode)
@pytest.mark.parametrize("bits", [8, 16, 32])
def test_descriptors_read_each_element_where_cute_puts_it(mode, bits):
    size, depth = bits // 8, 256 // bits
    for rows, row_bytes in (32, 128), (96, 384), (256, 256):
        shape = rows, row_bytes // size
        stored = 1024 + size * cute.tile_offsets(shape, bits, mode.tensor_map_code)
        view = matrix_view(swizzled_tile((2, *shape), bits, mode), bits, 1, 2)
        for mn_major in [True] if mode is SwizzleMode.B128_ATOM32 else [False, True]:
            operand = stored.T if mn_major else stored
            skip = mode.width_bytes // size if mn_major else 8
            for first in 0, skip:
                x, k = np.indices((len(operand) - first, depth))
                for step in range(0, operand.shape[1], depth):
                    start = view.start_bytes(*((step, first) if mn_major else (first, step)))
                    descriptor = Tcgen05Descriptor(1024 + start, *view.byte_offsets(mn_major), mode)
                    read = address_read(descriptor, mn_major, x, k, size)
                    assert np.array_equal(read, operand[first:, step : step + depth])


def test_matrix_view_matches_other_arrangements_of_atoms():
    swizzle = swizzled_tile((8, 64), 16, SwizzleMode.B128).swizzle
    rows, columns = (
        [(4, 1024, "offset"), (8, 64, "offset")],
        [(2, 512, "offset"), (64, 1, "offset")],
    )
    view = matrix_view(Layout([columns, rows], swizzle=swizzle), 16, row_dim=1, column_dim=0)
    assert (view.mode, view.group_bytes, view.box_bytes) == (SwizzleMode.B128, 2048, 1024)


TILE = swizzled_tile((64, 64), 16, SwizzleMode.B128)


@pytest.mark.parametrize(
    "layout, bits, dims",
    [
        (Layout.dense((64, 64)), 16, (0, 1)),
        (Layout.dense((4, 8)), 16, (0, 1)),
        (TILE, 16, (1, 0)),
        (TILE, 32, (0, 1)),
        (TILE, 6, (0, 1)),
        (Layout([[(64, 72, "offset")], TILE.dims[1]], swizzle=TILE.swizzle), 16, (0, 1)),
        (Layout([[(2, 4160, "offset")], *TILE.dims], swizzle=TILE.swizzle), 16, (1, 2)),
        (swizzled_tile((8, 8, 64), 16, SwizzleMode.B128), 16, (0, 2)),
        (fragments.mma_c(), 16, (0, 1)),
    ],
)
def test_matrix_view_declines_what_descriptors_cannot_address(layout, bits, dims):
    assert matrix_view(layout, bits, *dims) is None


def manual_allows(kind, m, n, a, b, **fields):
    """PTX ISA 9.7.16.2.1, 9.7.16.4.2 and 9.7.16.10.1, for the cases that the oracle prints."""
    scaled, integer = kind.startswith("mx"), kind == "i8"
    single = m in ((128,) if scaled else (64, 128)) and (not integer or n <= 32 or n % 16 == 0)
    pair = m in (128, 256) and n % (32 if integer else 16) == 0
    stationary = not scaled and m <= 128 and n in (64, 128, 256)
    ids = {"mxf8f6f4": (0, 1, 2, 3)}.get(kind, (0,) if fields.get("scale") == E4M3 else (0, 2))
    broken = [
        fields.get("saturate") and not integer,
        integer and (fields.get("negate_a") or fields.get("negate_b")),
        fields.get("a_mn_major") and a.startswith(("float4", "float6")),
        fields.get("b_mn_major") and b.startswith(("float4", "float6")),
        fields.get("a_scale_id", 0) not in ids or fields.get("b_scale_id", 0) not in ids,
    ]
    return (single or pair or stationary) and not any(broken)


@pytest.mark.parametrize(
    "name, family", [("dense", InstructionDescriptor), ("block-scaled", BlockScaledDescriptor)]
)
def test_instruction_descriptors_equal_cute(name, family):
    for words in cute.named(name):
        bits = int(cute.facts()[" ".join([name, *words])])
        pairs = (word.split("=") for word in words)
        fields = {key: int(value) if value.isdigit() else value for key, value in pairs}
        if manual_allows(**fields):
            ours = family.decode(bits, fields["kind"])
            assert ours == family(**fields)
            assert ours.encode() == bits
        else:
            with pytest.raises(ArgumentError):
                family(**fields)


def test_descriptors_of_atoms():
    """The values on which CUTLASS and TVM agree."""

    def encoded(a, shape, step=0, **options):
        atom = select_tcgen05(a, a, F32, shape, "sm_100a", **options)
        return instruction_descriptor(atom, step=step).encode()

    assert encoded(F16, (128, 256, 64)) == 0x08400010
    assert encoded(BF16, (256, 128, 64), cta_group=2, b_mn_major=True) == 0x10210490
    assert encoded(E2M1, (128, 256, 64), step=3, scaling=Scaling(E4M3, 16)) == 0x08400480
    for step, scale_id in (0, 0), (3, 3), (6, 2):
        ids = scale_id << 29 | scale_id << 4
        assert encoded(E4M3, (128, 128, 256), step, scaling=Scaling(E8M0, 32)) == 0x08A00000 | ids
    assert encoded(E2M1, (128, 128, 256), 1, scaling=Scaling(E8M0, 32)) == 0x48A004A0


def test_fields_that_cute_lacks_follow_the_manual():
    assert replace(NVFP4, k96=True).encode() == NVFP4.encode() | 1 << 31
    plain = Tcgen05Descriptor(2048, 16, 1024, SwizzleMode.B128)
    assert replace(plain, absolute_leading=True).encode() == 0x4000404000010080 | 1 << 52
    assert replace(plain, base_offset=5).encode() == 0x4000404000010080 | 5 << 49


byte_counts = st.integers(0, (1 << 14) - 1).map(lambda units: 16 * units)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(byte_counts, byte_counts, byte_counts, st.sampled_from([32, 64, 128]), st.integers(0, 7))
def test_shared_descriptors_round_trip(address, leading, stride, width, base_offset):
    fields = address, leading, stride, SwizzleMode.from_width(width), base_offset
    for family in FAMILIES.values():
        assert family.decode(family(*fields).encode()) == family(*fields)
    assert WgmmaDescriptor(*fields).encode() | 1 << 46 == Tcgen05Descriptor(*fields).encode()


def test_numpy_integers_do_not_overflow():
    descriptor = WgmmaDescriptor(*np.array([2048, 16, 1024], np.int32), SwizzleMode.B128)
    assert descriptor.encode() == 0x4000004000010080
    assert WgmmaDescriptor.decode(np.uint64(0x4000004000010080)) == descriptor


def test_widest_swizzle():
    widths = [SwizzleMode.widest(size).width_bytes for size in (16, 48, 96, 160, 192, 128, 512)]
    assert widths == [16, 16, 32, 32, 64, 128, 128]


ATOM32 = SwizzleMode.B128_ATOM32


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: WgmmaDescriptor(8, 16, 16), "address is 8.*multiple of 16"),
        (lambda: WgmmaDescriptor(0, 1 << 18, 16), "leading_bytes is 262144"),
        (lambda: WgmmaDescriptor(0, 16, -16), "stride_bytes is -16"),
        (lambda: WgmmaDescriptor(16.0, 16, 16), "address is 16.0"),
        (lambda: WgmmaDescriptor(0, 16, 16, 128), "swizzle cannot be 128.*SwizzleMode.B128"),
        (lambda: WgmmaDescriptor(0, 16, 16, ATOM32), "wgmma descriptor cannot be"),
        (lambda: WgmmaDescriptor(0, 16, 16, base_offset=1), "no swizzle"),
        (lambda: Tcgen05Descriptor(0, 16, 16, absolute_leading=True), "Use SwizzleMode.B128"),
        (lambda: WgmmaDescriptor.decode(0x4000404000010080), "0x400000000000 are reserved"),
        (lambda: WgmmaDescriptor.decode(-1), "unsigned"),
        (lambda: WgmmaDescriptor.decode(1 << 64), "reserved"),
        (lambda: Tcgen05Descriptor.decode(0x4000004000010080), "bits 46-48"),
        (lambda: Tcgen05Descriptor.decode(3 << 61 | 1 << 46), "swizzle code cannot be 3"),
        (lambda: SwizzleMode.from_width(256), "64 or 128"),
        (lambda: replace(DENSE, kind="f32"), "cannot be 'f32'.*'tf32'"),
        (lambda: replace(DENSE, kind="mxf4"), "cannot be 'mxf4'"),
        (lambda: replace(DENSE, m=96), "m cannot be 96.*64, 128 or 256"),
        (lambda: replace(DENSE, n=264), "n cannot be 264"),
        (lambda: replace(DENSE, a=E4M3), "a cannot be"),
        (lambda: replace(DENSE, b=BF16), "b cannot be"),
        (lambda: replace(DENSE, a=BF16, b=BF16, d=F16), "Use 'float32'"),
        (lambda: replace(DENSE, sparsity_selector=1), "sparse=False"),
        (lambda: replace(DENSE, negate_a=2), "negate_a cannot be 2"),
        (lambda: replace(INTEGER, n=24, b_mn_major=True), "n cannot be 24"),
        (lambda: replace(MXFP8, scale=E4M3), "scale cannot be"),
        (lambda: replace(MXFP8, k96=True), "k96"),
        (lambda: InstructionDescriptor.decode(DENSE.encode() | 1 << 23, "f16"), "reserved"),
        (lambda: InstructionDescriptor.decode(DENSE.encode(), "tf32"), "type code cannot be 0"),
        (lambda: fragments.wgmma_accumulator(12), "n cannot be 12"),
        (lambda: fragments.wgmma_a(24, 16), "k cannot be 24"),
        (lambda: fragments.mma_a(8, 16, 16), "m cannot be 8"),
        (lambda: fragments.mma_b(32, 16), "k cannot be 32.*8 or 16"),
        (lambda: swizzled_tile((64,), 16, SwizzleMode.B32), "two or more"),
        (lambda: swizzled_tile((64, 64), 6, SwizzleMode.B32), "element_bits cannot be 6"),
        (lambda: matrix_view(swizzled_tile((8, 32), 32, ATOM32), 32).byte_offsets(False), "K-maj"),
        (lambda: tmem.tmem_accumulator(256, 64), "m cannot be 256"),
        (lambda: tmem.tmem_accumulator(128, 8, cta_group=2), "n cannot be 8"),
        (lambda: tmem.tmem_scales(96, 4, halved=True), "multiples of 64"),
        (lambda: tmem.tmem_registers("16x256b", 64), "count cannot be 64"),
    ],
)
def test_illegal_fields_are_refused(build, message):
    with pytest.raises(ArgumentError, match=f"(?s){message}"):
        build()
