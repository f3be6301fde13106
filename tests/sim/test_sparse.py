"""Sparse MMAs: where the simulator finds the metadata, and what it makes of it."""

import numpy as np
import pytest

from tests.hardware import cute
from tests.sim import matrices as mx
from tests.sim.test_mma import run_mma
from tilegen import KernelError
from tilegen.sim.isa import sparse

ORDERED = "mma.sp::ordered_metadata"


def operands(a_type, b_type, k):
    """A as it is stored, its codes, the whole A, and B."""
    size = {"tf32": 2, "s4": 8}.get(a_type, 4)
    choices = [(0, 1), (2, 3)] if size == 2 else [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)]
    indices = mx.RANDOM.choice(choices, (16, k // size))
    stored, whole = mx.matrix(a_type, 16, k // 2), np.zeros((16, k))
    for row, column in np.ndindex(stored.shape):
        group, place = divmod(column, size // 2)
        pair = indices[row, group]
        at = {2: pair[0] // 2, 4: pair[place % 2], 8: 2 * pair[place // 2] + place % 2}[size]
        whole[row, size * group + at] = float(stored[row, column])
    return stored, indices[..., 0] | indices[..., 1] << 2, whole, mx.matrix(b_type, 8, k)


def metadata(codes, is_wide, selector):
    """Each lane's word, as the manual's figures draw it. Lanes that are not read hold nonsense."""
    words, count = np.zeros((2, 8, 4), "u4"), codes.shape[1] // 4
    for quad, thread in np.ndindex(8, count):
        if is_wide:
            nibbles = codes[[quad, quad + 8], 4 * thread : 4 * thread + 4].ravel()
        else:
            nibbles = codes[quad + 8 * (thread % 2), 8 * (thread // 2) :][:8]
        words[0, quad, selector * count + thread] = (nibbles << 4 * np.arange(8)).sum()
    return words


def multiply(types, k, selector, name=ORDERED, edit=lambda a, codes, whole, b: None):
    d_type, a_type, b_type = types.split(".")
    a, codes, whole, b = found = operands(a_type, b_type, k)
    c = mx.matrix(d_type, 16, 8)
    expected = mx.product(whole, b) + c
    edit(*found)
    fragments = [mx.operand_fragment(mx.register_bytes(*x)) for x in ((a, a_type), (b, b_type))]
    d, report = run_mma(
        f"m16n8k{k}.row.col.{types}.{d_type}",
        *fragments,
        mx.accumulator_fragment(c),
        "sm_89",
        f", {{a}}, {selector}",
        metadata(codes, a.itemsize > 1, selector),
        name,
    )
    assert report.total.tensor_flops == 2 * 16 * 8 * k
    return d, mx.accumulator_fragment(expected)


@pytest.mark.parametrize(
    "types, k, selector",
    [
        ("f16.f16.f16", 16, 3),
        ("f32.bf16.bf16", 32, 1),
        ("f32.tf32.tf32", 8, 2),
        ("f32.tf32.tf32", 16, 0),
        ("s32.s8.u8", 32, 1),
        ("f32.e4m3.e5m2", 64, 0),
        ("s32.s4.u4", 64, 1),
        ("s32.s4.s4", 128, 0),
    ],
)
def test_mma_sp(types, k, selector):
    np.testing.assert_array_equal(*multiply(types, k, selector))


def test_undefined_metadata_is_a_fault():
    def unordered(a, codes, whole, b):
        codes[3, 2] = 0b0001

    def zero(a, codes, whole, b):
        codes[3, 2], a[3, 4] = 0, 1

    multiply("f32.f16.f16", 32, 0, "mma.sp", unordered)
    for name, edit in (ORDERED, unordered), ("mma.sp", zero):
        with pytest.raises(KernelError, match=r"the code 0b000., which is undefined"):
            multiply("f32.f16.f16", 32, 0, name, edit)


def test_what_no_code_selects_is_not_read():
    stored, right = np.array([[[2.0, 3.0], [1.0, -1.0]]]), np.array([[[1, 2, np.nan, np.inf]]]).mT
    found = sparse.multiply(stored, np.array([[[0b0100], [0b1100]]]), right, sparse.ORDERED_CODES)
    assert found.ravel().tolist() == [8, -np.inf]


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_the_metadata_is_where_cute_has_it(bits):
    k, size = 512 // bits, sparse.group_size(bits)
    codes = mx.RANDOM.integers(0, 16, (128, k // size), "u4")
    column, row = np.divmod(cute.table(*cute.modes("metadata", bits))[:, ::size], 64)
    words = (codes[row, column // size] << 4 * np.arange(8, dtype="u4")).sum(1, "u4")
    for selector in sparse.selectors(k, bits):
        found = sparse.codes_in_registers(words.reshape(4, 32), k, bits, selector)
        np.testing.assert_array_equal(found.reshape(64, -1), codes[:64])

    shape, stride = cute.modes("tmem metadata", bits, k)
    lane, nibble = np.divmod(cute.table(shape[0], stride[0])[:, ::size] // size, 8 << 16)
    words = np.zeros((128, k // size // 8), "u4")
    np.bitwise_or.at(words, (lane, nibble // 8), codes << (nibble % 8 * 4).astype("u4"))
    found = sparse.codes_in_tensor_memory(words.reshape(4, 32, -1), bits)
    np.testing.assert_array_equal(found.reshape(128, -1), codes)
