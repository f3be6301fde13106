"""The modes of tensor copies in which each row has its own place: im2col, gather4 and scatter4."""

import itertools

import numpy as np
import pytest

from tests.sim import matrices as mx
from tests.sim.harness import cuda
from tilegen import KernelError, TensorMap

LOAD = "shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"


def load_kernel(rank, mode, count, then=""):
    """Each block loads by its row of `c`, under a cache hint, and shows its shared bytes."""
    offsets = rank - 2 if mode == "im2col" else 0
    more = f", {mx.registers(4 + count, offsets)}" if offsets else ""
    operands = [f'"r"(c[{n}])' for n in range(count)]
    operands += [f'"h"((u16)c[{count + n}])' for n in range(offsets)]
    return f"""KERNEL(MAP from, MAP to, int* c, u32 bytes, u8* image) {{
      __shared__ __align__(1024) u8 tile[4096]; __shared__ u64 full; u64 policy;
      c += blockIdx.x * {count + offsets + 5 * bool(then)};
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      if (T == 0) init(&full, 1);
      __syncthreads();
      if (T == 0) {{
        expect(&full, bytes);
        PTX("cp.async.bulk.tensor.{rank}d.{mode}.{LOAD} [%0], [%1, {mx.registers(4, count)}], [%2]"
            "{more}, %3;", "r"(at(tile)), "l"(&from), "r"(at(&full)), "l"(policy),
            {", ".join(operands)});
      }}
      wait(&full, 0);
      for (int n = T; n < bytes; n += 32) image[blockIdx.x * bytes + n] = tile[n];
      {then}
    }}"""


SCATTER = f"""if (T == 0) {{ c += 5;
  PTX("cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group"
      " [%0, {mx.registers(2, 5)}], [%1];", "l"(&to), "r"(at(tile)), {mx.constraints("r", "c", 5)});
  RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
}}"""


def run(kernel, source, target, coordinates, shape):
    boxes = np.zeros((len(coordinates), *shape), "i4")
    arguments = source, target, np.int32(coordinates), np.uint32(boxes[0].nbytes), boxes
    return boxes, cuda(kernel, *arguments, blocks=len(boxes), target="sm_100a")


def numbered(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype="i4").reshape(shape)


def patches(image, lower, upper, steps=None, **more):
    return TensorMap.im2col(
        image,
        pixel_box_lower_corner=lower,
        pixel_box_upper_corner=upper,
        channels_per_pixel=8,
        pixels_per_column=20,
        element_strides=steps and (1, *steps, 1),
        **more,
    )


@pytest.mark.parametrize(
    ("sizes", "pads", "steps", "reach"),
    [
        ((9,), (2,), (2,), (3,)),
        ((5, 4), (1, 1), (1, 1), (3, 3)),
        ((7, 6), (0, 2), (3, 2), (2, 5)),
        ((3, 4, 2), (1, 0, 1), (1, 2, 1), (3, 2, 2)),
    ],
)
def test_im2col_loads_one_tap_of_a_run_of_sliding_windows(sizes, pads, steps, reach):
    """Each argument lists W first. The last runs pass the last image, and the last channel."""
    image, rank = numbered(3, *sizes[::-1], 12), len(sizes) + 2
    padded = np.pad(image, [(0, 20), *((pad, pad) for pad in pads[::-1]), (0, 4)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach[::-1], range(1, rank - 1))
    windows = windows[:, *(slice(None, None, step) for step in steps[::-1])]
    pixels = windows.shape[: rank - 1]
    windows = windows.reshape(-1, 16, *reach[::-1])
    coordinates, expected = [], []
    firsts = range(0, 3 * np.prod(pixels[1:]), 7)
    for first, tap in itertools.product(firsts, [(0,) * len(sizes), np.subtract(reach, 1)]):
        n, *at = np.unravel_index(first, pixels)
        channel = first % 2 * 8
        coordinates.append([channel, *(np.multiply(at[::-1], steps) - pads), n, *tap])
        expected.append(windows[first : first + 20, channel : channel + 8, *tap[::-1]])
    source = patches(image, np.negative(pads), np.subtract(pads, reach) + 1, steps)
    boxes, _ = run(load_kernel(rank, "im2col", rank), source, source, coordinates, (20, 8))
    np.testing.assert_array_equal(boxes, expected)


def test_four_rows_are_gathered_and_scattered():
    a, out = numbered(6, 12), np.full((9, 12), -1, "i4")
    coordinates = [
        [0, 5, 0, 5, 2, 0, 3, 1, 9, 0],
        [8, -1, 6, 1, -(2**31), 8, 8, 2, 2**31 - 1, 4],
        [0, 7, 7, 7, 7, 0, 9, 9, 9, 9],
    ]
    maps = [TensorMap(x, box_dim=(8, 1)) for x in (a, out)]
    boxes, _ = run(load_kernel(2, "tile::gather4", 5, SCATTER), *maps, coordinates, (4, 8))
    expected = np.zeros((3, 4, 8), "i4")
    expected[0], expected[1, 2, :4] = a[[5, 0, 5, 2], :8], a[1, 8:]
    np.testing.assert_array_equal(boxes, expected)
    stored = np.full((9, 12), -1)
    stored[[3, 1, 0], :8], stored[[8, 2, 4], 8:] = a[[5, 0, 2], :8], 0
    np.testing.assert_array_equal(out, stored)


@pytest.mark.parametrize(
    ("box", "coordinates", "message"),
    [
        ((8, 1), [[0, 0, 1, 2, 3, 0, 0, -1, 2, 3]], "may not start below zero"),
        ((8, 1), [[1, 0, 1, 2, 3, 0, 0, 1, 2, 3]], "multiple of 16 bytes"),
        ((8, 4), [[0, 0, 1, 2, 3, 0, 0, 1, 2, 3]], "whose box is one row"),
        ((8, 1), [[0, 0, 1, 2, 3, 0, 0, 1, 2, 1]], "names twice"),
        ((8, 1), [[0, 0, 1, 2, 3, 0, 0, 1, 2, 3], [0, 0, 1, 2, 3, 0, 4, 5, 9, 3]], "race on"),
    ],
)
def test_mistakes_with_four_rows(box, coordinates, message):
    maps = [TensorMap(numbered(6, 12), box_dim=box) for _ in "ab"]
    with pytest.raises(KernelError, match=message):
        run(load_kernel(2, "tile::gather4", 5, SCATTER), *maps, coordinates, (4, 8))


def test_mistakes_with_im2col():
    image = numbered(2, 4, 4, 8)
    good, tiled = patches(image, (-1, -1), (-1, -1)), TensorMap(image, box_dim=(8, 4, 4, 1))
    for source, coordinates, message in [
        (good, [0, 3, 0, 0, 0, 0], "base is at 3 along W\n.*from -1 to 2"),
        (good, [0, 0, -2, 0, 0, 0], "base is at -2 along H"),
        (good, [0, 0, 0, 0, 0, 256], "offset 256 does not fit 8 bits"),
        (tiled, [0] * 6, "im2col mode cannot use a tensor map of the tiled kind"),
    ]:
        with pytest.raises(KernelError, match=message):
            run(load_kernel(4, "im2col", 4), source, source, [coordinates], (20, 8))
