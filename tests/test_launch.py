import random
import re

import numpy as np
import pytest

from tests.runtime.standin import tensor_maps
from tilegen import ArgumentError, Launch, TensorMap
from tilegen.launch import DataType, Interleave, L2Promotion, OobFill, Swizzle

STORAGE = np.zeros(4096, np.uint8)
MEMORY = STORAGE[-STORAGE.ctypes.data % 64 :]
PLAIN = {"data_type": 6, "global_dim": (128, 4), "global_strides": (256,), "box_dim": (64, 4)}
DEEP = {"global_dim": (128, 4, 2), "global_strides": (256, 1024), "box_dim": (128, 4, 1)}
PADDED = {"data_type": 14, "box_dim": (128, 4)}


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"global_dim": (), "global_strides": (), "box_dim": ()}, "rank is 1 to 5"),
        ({"global_dim": (8,) * 6}, "rank is 1 to 5"),
        ({"global_strides": ()}, "rank 2 takes 1 strides"),
        ({"box_dim": (64,)}, "rank 2 takes 2 entries"),
        ({"global_dim": (128, 0)}, "1 to 2^32"),
        ({"global_dim": (128, 2**32 + 1)}, "1 to 2^32"),
        ({"global_dim": (128.0, 4)}, "sequence of integers"),
        ({"global_strides": (264,)}, "multiple of 16 bytes"),
        ({"global_strides": (2**40,)}, "below 2^40"),
        ({"global_strides": (-256,)}, "at least 0"),
        ({"global_strides": (128,)}, "covers the dimensions inside it, here 256 bytes"),
        ({"box_dim": (64, 257)}, "1 to 256"),
        ({"box_dim": (4, 4)}, "here 8 bytes, is a multiple of 16"),
        ({"swizzle": 2}, "at most the swizzle width of 64"),
        ({"element_strides": (1, 9)}, "1 to 8"),
        ({"element_strides": (2, 1)}, "entry 0 is 1"),
        ({"array": MEMORY[8:]}, "aligned to 16 bytes"),
        ({"array": [1, 2]}, "array is a list"),
        ({"interleave": 1}, "rank of at least 3"),
        ({**DEEP, "interleave": 2}, "needs the 32-byte swizzle"),
        ({**DEEP, "interleave": 2, "swizzle": 1, "array": MEMORY[16:]}, "aligned to 32 bytes"),
        ({**DEEP, "interleave": 1, "data_type": 15}, "cannot interleave"),
        ({"data_type": 16}, "one of UINT8 0"),
        ({"swizzle": 7}, "one of NONE 0"),
        ({"data_type": 1, "oob_fill": 1}, "floating-point"),
        ({"data_type": 13, "global_dim": (127, 4)}, "even"),
        ({**PADDED, "global_dim": (192, 4)}, "multiple of 128"),
        ({**PADDED, "global_strides": (272,)}, "multiple of 32"),
        ({**PADDED, "box_dim": (64, 4)}, "entry 0 is 128"),
        ({**PADDED, "swizzle": 6}, "takes swizzle NONE, B128, B128_ATOM_32B."),
    ],
)
def test_a_broken_rule_is_named(changes, rule):
    with pytest.raises(ArgumentError, match=re.escape(rule)):
        TensorMap(**{"array": MEMORY, **PLAIN, **changes})


PATCHES = {"data_type": 6, "global_dim": (64, 4, 4, 2), "channels_per_pixel": 64}
PATCHES |= {"pixel_box_lower_corner": (-1, -1), "pixel_box_upper_corner": (-1, -1)}


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"global_dim": (64, 4)}, "rank is 3 to 5"),
        ({"global_dim": (64, 4, 4, 2**31 + 1)}, "1 to 2^31"),
        ({"global_dim": (64, 4, 2)}, "rank 3 takes 1 entries"),
        ({"pixel_box_lower_corner": (-129, 0)}, "each entry is -128 to 127"),
        ({"pixel_box_upper_corner": (0, 128)}, "each entry is -128 to 127"),
        ({"pixel_box_upper_corner": (0, -5)}, "the box holds a pixel"),
        ({"channels_per_pixel": 264}, "channels_per_pixel is 1 to 256"),
        ({"channels_per_pixel": 4}, "here 8 bytes, is a multiple of 16"),
        ({"pixels_per_column": 1025}, "pixels_per_column is 1 to 1024"),
        ({"element_strides": (1, 9, 1, 1)}, "1 to 8"),
        ({"swizzle": 2}, "at most the swizzle width of 64"),
    ],
)
def test_a_broken_rule_of_im2col_is_named(changes, rule):
    fields = PATCHES | {"pixels_per_column": 1024}
    assert TensorMap.im2col(MEMORY, **fields).box_dim == (64, 1024)
    with pytest.raises(ArgumentError, match=re.escape(rule)):
        TensorMap.im2col(MEMORY, **fields | changes)


def test_it_accepts_just_what_the_stand_in_driver_does():
    draw, accepted = random.Random(0), 0

    def pick(usual, odd):
        return draw.choice(usual if draw.random() < 0.93 else odd)

    for _ in range(6000):
        rank, offset = draw.randint(1, 5), pick([0, 32], [8, 16])
        fields = (
            pick(range(16), [16]),
            [pick([128, 256, 2**32], [0, 1, 66, 2**32 + 128]) for _ in range(rank)],
            [pick([32, 4096], [0, 8, 16, 2**40]) for _ in range(rank - 1)],
            [pick([8, 32, 128], [0, 1, 256, 257]) for _ in range(rank)],
            [1] + [pick([1, 8], [0, 9]) for _ in range(rank - 1)],
            pick([0, 0, 1, 2], [3]),
            pick(range(7), [7]),
            pick(range(4), [4]),
            pick([0, 0, 1], [2]),
        )
        try:
            TensorMap(MEMORY[offset:], *fields, allow_overlap=True)
        except ArgumentError:
            assert tensor_maps.first_broken(offset, *fields), fields
        else:
            assert not tensor_maps.first_broken(offset, *fields), fields
            accepted += 1
    assert accepted > 400


def test_the_codes_are_the_drivers():
    from cuda.bindings import driver

    for ours, theirs in [
        (DataType, driver.CUtensorMapDataType),
        (Interleave, driver.CUtensorMapInterleave),
        (Swizzle, driver.CUtensorMapSwizzle),
        (L2Promotion, driver.CUtensorMapL2promotion),
        (OobFill, driver.CUtensorMapFloatOOBfill),
    ]:
        for member in ours:
            assert theirs(member.value).name.endswith(re.sub(r"^B(\d+)", r"\1B", member.name))


def test_defaults_come_from_the_array():
    found = TensorMap(MEMORY[:3072].view(np.float32).reshape(3, 8, 32)[:, ::2], box_dim=(8, 2, 1))
    assert found.data_type is DataType.FLOAT32
    assert (found.global_dim, found.global_strides) == ((32, 4, 3), (256, 1024))
    assert found.element_strides == (1, 1, 1)
    assert TensorMap(MEMORY, 13, (64, 3, 2), box_dim=(32, 1, 1)).global_strides == (32, 96)
    with pytest.raises(ArgumentError, match="innermost dimension is contiguous"):
        TensorMap(MEMORY[:1024].reshape(32, 32).T, box_dim=(16, 1))


def test_dimensions_may_come_in_any_order():
    assert TensorMap(MEMORY, 6, (64, 2, 4), (512, 128), (64, 2, 1)).rank == 3


@pytest.mark.parametrize(
    "fields",
    [{"grid": (1, 1)}, {"block": (0, 1, 1)}, {"cluster": (2, 1, 1)}, {"shared_bytes": -1}],
)
def test_a_malformed_launch_is_refused(fields):
    with pytest.raises(ArgumentError, match=next(iter(fields))):
        Launch("", "entry", **fields)
