"""`Layout` against plain enumeration of its digits."""

from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilegen.layout import Layout, Swizzle

AXES = "reg", "lane", "warp"
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def digit_lists(draw, axes=AXES):
    """The raw dimensions and replicas of a one-to-one layout, perhaps with gaps."""
    rank = draw(st.integers(1, 3))
    digit = st.tuples(st.integers(1, 4), st.sampled_from(axes), st.sampled_from([1, 1, 1, 2]))
    steps, digits = dict.fromkeys(axes, 1), []
    for extent, axis, gap in draw(st.lists(digit, min_size=1, max_size=6)):
        digits.append((extent, steps[axis] * gap, axis))
        steps[axis] *= extent * gap
    groups = [[] for _ in range(rank + 1)]
    for digit in draw(st.permutations(digits[::-1])):
        groups[draw(st.integers(0, rank - (digit[2] in ("reg", "offset"))))].append(digit)
    return groups[:-1], groups[-1]


def enumerated(dims, axes=AXES):
    """An array of every element's position, with the axes along its last dimension."""
    digits = [digit for dim in dims for digit in dim]
    positions = np.zeros([*(extent for extent, _, _ in digits), len(axes)], int)
    for values, (_, stride, axis) in zip(np.indices(positions.shape[:-1]), digits, strict=True):
        positions[..., axes.index(axis)] += values * stride
    return positions.reshape(*(prod(digit[0] for digit in dim) for dim in dims), len(axes))


def positions(layout, axes=AXES):
    table = layout.table()
    return np.stack([table.get(axis, np.zeros(layout.shape, int)) for axis in axes], -1)


def holders(dims, replicas):
    """For each element, the set of (lane, warp) that hold it."""
    copies = enumerated([replicas])[:, 1:]
    first = enumerated(dims)[..., 1:]
    return {i: set(map(tuple, first[i] + copies)) for i in np.ndindex(first.shape[:-1])}


@quick
@given(digit_lists())
def test_table_extent_and_inverse(raw):
    dims, replicas = raw
    layout, expected = Layout(dims, replicas), enumerated(dims)
    np.testing.assert_array_equal(positions(layout), expected)
    for axis, where in zip(AXES, np.moveaxis(enumerated([*dims, replicas]), -1, 0), strict=True):
        assert layout.extent(axis) == where.max() + 1
    for copy in enumerated([replicas]):
        found = layout.element(**dict(zip(AXES, np.moveaxis(expected + copy, -1, 0), strict=True)))
        for index, wanted in zip(found, np.indices(layout.shape), strict=True):
            assert (index == wanted).all()


@quick
@given(digit_lists(), st.data())
def test_layouts_are_equal_exactly_when_their_maps_are(raw, data):
    dims, replicas = raw
    halved = [
        [
            part
            for e, s, a in dim
            for part in ([(2, 2 * s, a), (2, s, a)] if e == 4 else [(e, s, a)])
        ]
        for dim in dims
    ]
    same = Layout([[(1, 7, "lane"), *dim] for dim in halved], replicas[::-1])
    assert same == Layout(dims, replicas)
    assert hash(same) == hash(Layout(dims, replicas))
    shuffled = [data.draw(st.permutations(dim)) for dim in halved]
    same_map = np.array_equal(enumerated(shuffled), enumerated(dims))
    assert (Layout(shuffled, replicas) == same) == same_map


@quick
@given(digit_lists(), st.sampled_from(AXES), st.data())
def test_tile_repeats_without_overlap(raw, axis, data):
    dims, replicas = raw
    counts = [data.draw(st.integers(1, 3)) for _ in dims]
    one = enumerated(dims)
    step = enumerated([*dims, replicas])[..., AXES.index(axis)].max() + 1
    tiled = positions(Layout(dims, replicas).tile(axis, counts))
    for number, block in enumerate(np.ndindex(*counts)):
        window = tuple(slice(b * n, b * n + n) for b, n in zip(block, one.shape, strict=False))
        moved = one + number * step * (np.array(AXES) == axis)
        np.testing.assert_array_equal(tiled[window], moved)


@quick
@given(digit_lists(), st.data())
def test_select_keeps_each_element_with_every_thread_that_held_part_of_it(raw, data):
    dims, replicas = raw
    kept = data.draw(st.lists(st.sampled_from(range(len(dims))), unique=True))
    selected = Layout(dims, replicas).select([None, *kept])
    expected = {}
    for index, threads in holders(dims, replicas).items():
        expected.setdefault((0, *(index[dim] for dim in kept)), set()).update(threads)
    assert holders(selected.dims, selected.replicas) == expected
    found = positions(selected).reshape(-1, len(AXES))
    assert len(np.unique(found, axis=0)) == len(found)
    assert set(found[:, 0]) == set(range(selected.extent("reg")))


@quick
@given(digit_lists())
def test_compact_keeps_the_order_of_registers(raw):
    expected = enumerated(raw[0])
    ranks = np.unique(expected[..., 0], return_inverse=True)[1]
    expected[..., 0] = ranks.reshape(expected.shape[:-1])
    np.testing.assert_array_equal(positions(Layout(*raw).compact()), expected)


@pytest.mark.parametrize("bits, base, shift", [(1, 3, 3), (3, 0, 3), (2, 3, 2), (3, 4, 3)])
def test_swizzle_flips_the_stated_bits_and_is_undone(bits, base, shift):
    layout = Layout(Layout.dense((16, 128)).dims, swizzle=Swizzle(bits, base, shift))
    binary = np.arange(2048)[:, None] >> np.arange(11) & 1
    binary[:, base : base + bits] ^= binary[:, base + shift : base + shift + bits]
    expected = (binary << np.arange(11)).sum(1).reshape(16, 128)
    np.testing.assert_array_equal(layout.table()["offset"], expected)
    np.testing.assert_array_equal(layout.element(offset=expected), np.indices((16, 128)))


def test_padding_keeps_the_positions_of_real_elements():
    dims = [[(4, 8, "lane"), (2, 1, "reg")], [(8, 1, "lane")]]
    for shape in product((1, 5, 8), (3, 8)):
        layout = Layout(dims, shape=shape)
        np.testing.assert_array_equal(positions(layout), enumerated(dims)[: shape[0], : shape[1]])
        assert (layout.padded_shape, layout.extent("lane")) == ((8, 8), 32)
