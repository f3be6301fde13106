"""Every layout that the hardware dictates, compared with CuTe's."""

from itertools import product

import numpy as np
import pytest

from tests.hardware import cute
from tilegen.hardware import SwizzleMode
from tilegen.hardware.atoms import mma_sync_atoms
from tilegen.layout import fragments, tmem
from tilegen.layout.shared import scale_chunks, swizzled_tile


def replica_steps(layout, axis):
    assert all(digit.axis == axis for digit in layout.replicas)
    steps = [range(0, digit.extent * digit.stride, digit.stride) for digit in layout.replicas]
    return sorted(sum(choice) for choice in product(*steps))


def held(layout):
    """CuTe's form of a fragment: `row + rows * column` for each thread and register."""
    where = layout.table()
    thread = where["lane"] + 32 * where.get("warp", 0)
    result = np.full((32 * layout.extent("warp"), layout.extent("reg")), -1)
    rows, columns = np.indices(layout.shape)
    for step in replica_steps(layout, "lane"):
        result[thread + step, where.get("reg", 0)] = rows + layout.shape[0] * columns
    return result


def assert_fragment(layout, *name):
    np.testing.assert_array_equal(held(layout), cute.table(*cute.modes(*name)), strict=True)


@pytest.mark.parametrize(
    "m, k, bits, scaled",
    sorted({(x.m, x.k, x.element_bits, bool(x.scaling)) for x in mma_sync_atoms()}),
)
def test_mma_sync_fragments(m, k, bits, scaled):
    name = "scaled" if scaled else "mma", m, k, bits
    assert_fragment(fragments.mma_a(m, k, bits), *name, "ALayout")
    # CuTe's B of m16n8k32 gives an element to two lanes. By the manual it is that of m8n8k32.
    of_b = ("mma", 8, k, bits) if (k, bits) == (32, 4) else name
    assert_fragment(fragments.mma_b(k, bits), *of_b, "BLayout")
    assert_fragment(fragments.mma_c(m), *name, "CLayout")


@pytest.mark.parametrize("k, bits, block", [(32, 8, 32), (64, 4, 32), (64, 4, 16)])
def test_mma_sync_scales(k, bits, block):
    for build, member in (fragments.mma_scale_a, "SFA"), (fragments.mma_scale_b, "SFB"):
        layout = build(k // block)
        # CuTe lists a scale once for each of the elements that it scales.
        elements = cute.table(*cute.modes("scaled", 16, k, bits, f"{member}Layout"))[:, ::block]
        column, row = np.divmod(elements, layout.shape[0])
        np.testing.assert_array_equal(held(layout), row + layout.shape[0] * (column // block))


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_sparsity_metadata_in_registers(bits):
    # CuTe lists the elements of A that each thread's word describes.
    per_word = 8 if bits == 32 else 16
    column, row = np.divmod(cute.table(*cute.modes("metadata", bits))[:, ::per_word], 64)
    layout = fragments.mma_metadata(bits).tile("warp", (4, 1))
    np.testing.assert_array_equal(held(layout), row + 64 * (column // per_word))


def test_wgmma_accumulators():
    for n in range(8, 257, 8):
        assert_fragment(fragments.wgmma_accumulator(n), "wgmma C", n)


@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize("steps", [1, 3, 4])
def test_wgmma_a(bits, steps):
    k = 256 // bits
    one = cute.table(*cute.modes("wgmma A", bits))
    expected = np.hstack([one + 64 * k * step for step in range(steps)])
    np.testing.assert_array_equal(held(fragments.wgmma_a(k * steps, bits)), expected)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("form", "NT")
@pytest.mark.parametrize("name, member", [("ldmatrix", "DstLayout"), ("stmatrix", "SrcLayout")])
def test_matrix_transfers(count, form, name, member):
    row, column = np.divmod(cute.table(*cute.modes(name, count, form, member))[:, ::16] // 16, 8)
    layout = getattr(fragments, name)(count, transposed=form == "T")
    np.testing.assert_array_equal(held(layout), row + 8 * count * column)


@pytest.mark.parametrize("mode", SwizzleMode)
@pytest.mark.parametrize("bits", [4, 8, 16, 32, 64])
def test_swizzled_tiles(mode, bits):
    for rows, boxes in (8, 1), (24, 3), (176, 2), (256, 1):
        shape = rows, boxes * mode.width_bytes * 8 // bits
        expected = cute.tile_offsets(shape, bits, mode.tensor_map_code)
        np.testing.assert_array_equal(swizzled_tile(shape, bits, mode).table()["offset"], expected)


@pytest.mark.parametrize("mode", SwizzleMode)
def test_leading_dimensions_and_padding(mode):
    whole = cute.tile_offsets((24, mode.width_bytes), 16, mode.tensor_map_code)
    ragged = whole[:19, :-3]
    expected = np.add.outer(np.arange(6).reshape(3, 2) * whole.size, ragged)
    layout = swizzled_tile((3, 2, *ragged.shape), 16, mode)
    np.testing.assert_array_equal(layout.table()["offset"], expected)
    assert layout.extent("offset") == 6 * whole.size


@pytest.mark.parametrize("shape", [(128, 4), (256, 8), (384, 12), (200, 7), (1, 1)])
def test_scale_chunks(shape):
    expected = cute.scale_offsets(*shape)
    np.testing.assert_array_equal(scale_chunks(*shape).table()["offset"], expected)


def addresses(layout, bits):
    """CuTe's form of a tile in tensor memory: addresses in elements, replicas below the rows."""
    where = layout.table()
    steps = replica_steps(layout, "tmem_lane")
    lanes = np.vstack([where["tmem_lane"] + step for step in steps])
    return (lanes << 16) * (32 // bits) + np.vstack([where["tmem_column"]] * len(steps))


def tmem_cases(operand):
    for m, form, bits, n in cute.named(f"tmem {operand}"):
        shape, stride = cute.modes("tmem", operand, m, form, bits, n)
        options = {"weight_stationary": True} if form == "ws" else {"cta_group": int(form)}
        yield int(m), int(n), int(bits), options, cute.table(shape[0], stride[0])


def test_tmem_accumulators():
    for m, n, bits, options, expected in tmem_cases("D"):
        spread = m // options.get("cta_group", 1) < 128 and options != {"cta_group": 1}
        step = 64 if "weight_stationary" in options else 8 * options["cta_group"]
        skipped = {192} if "weight_stationary" in options else set()
        for width in [n] if spread else sorted(set(range(step, n + 1, step)) - skipped):
            layout = tmem.tmem_accumulator(m, width, bits, **options)
            np.testing.assert_array_equal(addresses(layout, bits), expected[:, :width])
            columns = (expected[:, :width] * bits // 32 & 0xFFFF).max() + 1
            assert tmem.tmem_columns(layout, bits) == columns


def test_tmem_a():
    for m, k, bits, options, expected in tmem_cases("A"):
        layout = tmem.tmem_a(m, k, bits, **options)
        np.testing.assert_array_equal(addresses(layout, bits), expected)
        assert tmem.tmem_columns(layout, bits) == 8


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_sparsity_metadata_in_tensor_memory(bits):
    # CuTe's addresses count the elements of A that are described.
    per_word = 8 if bits == 32 else 16
    shape, stride = cute.modes("tmem metadata", bits, 512 // bits)
    expected = cute.table(shape[0], stride[0])[:, ::per_word] // per_word
    found = addresses(tmem.tmem_metadata(bits), 16)
    np.testing.assert_array_equal(found[:, : expected.shape[1]], expected)


@pytest.mark.parametrize("form, rows", [("whole", 128), ("whole", 256), ("halved", 256)])
def test_tmem_scales(form, rows):
    shape, stride = cute.modes("tmem scales", form, rows)
    expected = cute.table([*shape[0], shape[2]], [*stride[0], stride[2]])[:, ::16]
    layout = tmem.tmem_scales(rows, 8, halved=form == "halved")
    np.testing.assert_array_equal(addresses(layout, 8), expected)


@pytest.mark.parametrize("shape", tmem.TRANSFER_SHAPES)
def test_tmem_loads_and_stores(shape):
    name = "ld " + shape.removesuffix("x2").replace("x", "dp")
    counts = sorted({int(count) for count, _ in cute.named(name)})
    assert counts[-1] == tmem.TRANSFER_SHAPES[shape]
    for count, member in product(counts, ["DstLayout", "SrcLayout"]):
        logical = cute.table(*cute.modes(name, count, member))
        place = cute.values(*cute.modes(name, count, "ValID"))
        for bits in 16, 32:
            lane, bit = np.divmod(place[logical[:, ::bits]], 1 << 21)
            layout = tmem.tmem_registers(shape, count, bits)
            np.testing.assert_array_equal(held(layout), lane + layout.shape[0] * (bit // bits))
