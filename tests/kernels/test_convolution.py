"""T.im2col, by TMA where its rules allow that and by a loop elsewhere."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import (
    agrees,
    assert_equal,
    blank,
    execute,
    integers,
    on,
    refused,
    run,
    sass,
)
from tilegen.tune.work import count_work


def patch_matrix(image, size, stride, dilation, pad):
    padded = np.pad(image.astype("f4"), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    down, across = (side - dilation * (size - 1) for side in padded.shape[1:3])
    taps = [
        padded[:, y * dilation :, x * dilation :][:, :down:stride, :across:stride]
        for y, x in np.ndindex(size, size)
    ]
    return np.stack(taps, 3).reshape(-1, size * size * image.shape[3])


def convolution(shape, window, dtype="float16", transposed=False, tile=(128, 128, 64)):
    """Transposed, the pixels are the columns of the product, and the patches its second operand."""
    (m, n, k), M = tile, T.dynamic("M")
    K = window[0] ** 2 * shape[3] + 16 if isinstance(shape[3], int) else T.dynamic("K")

    @T.prim_func
    def main(Image: T.Tensor(shape, dtype), W: T.Tensor((256, K), dtype), Out: T.Tensor((M, 256))):
        with T.Kernel(256 // n, T.ceildiv(M, m), threads=128) as (bx, by):
            patches, w = T.alloc_shared((m, k), dtype), T.alloc_shared((n, k), dtype)
            total = T.alloc_fragment((n, m) if transposed else (m, n), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=3):
                T.im2col(Image, patches, by, step, *window)
                T.copy(W[bx * n, step * k], w)
                T.gemm(*((w, patches) if transposed else (patches, w)), total, transpose_B=True)
            for i, j in T.Parallel(m, n):
                Out[by * m + i, bx * n + j] = total[j, i] if transposed else total[i, j]

    return main


def check(kernel, shape, window, dtype="float16"):
    """The output has rows to spare, and the weights have columns to spare. Both meet zeros."""
    image = integers(shape, dtype)
    matrix = np.pad(patch_matrix(image, *window), [(0, 9), (0, 16)])
    weights, out = integers((256, matrix.shape[1]), dtype), blank((len(matrix), 256))
    execute(kernel, image, weights, out)
    assert_equal(out, matrix @ weights.astype("f4").T)
    return [arg for arg in kernel.bind(image, weights, out)[0].args if getattr(arg, "is_im2col", 0)]


@pytest.mark.parametrize(
    ("target", "shape", "window", "more", "mark"),
    [
        ("sm_90a", (3, 9, 12, 64), (3, 1, 1, 1), {}, "IM2COL.MULTICAST"),
        ("sm_100a", (2, 17, 23, 96), (3, 2, 2, 1), {"transposed": True}, "IM2COL.2CTA"),
        (
            "sm_120a",
            (5, 7, 6, 32),
            (2, 1, 3, 4),
            {"dtype": "float8_e4m3fn", "tile": (64, 64, 64)},
            "IM2COL",
        ),
    ],
)
def test_patches_come_by_tma_also_in_clusters(target, shape, window, more, mark):
    options = {"tilegen.cluster": 2, "tilegen.persistent": True}
    kernel = tilegen.compile(convolution(shape, window, **more), None, target, options)
    assert check(kernel, shape, window, more.get("dtype", "float16"))
    assert mark in sass(kernel)


def test_sizes_may_come_at_run_time_and_through_a_saved_file(tmp_path):
    function = convolution(tuple(map(T.dynamic, "nhwc")), window := (3, 2, 1, 1), tile=(64, 64, 32))
    tilegen.compile(function, None, "sm_90a").save(tmp_path / "kernel")
    kernel = tilegen.load(tmp_path / "kernel")
    assert check(kernel, (2, 5, 8, 32), window)
    assert check(kernel, (3, 1, 2, 64), window)
    assert not check(kernel, (2, 5, 4, 8), window)
    assert not check(kernel, (0, 5, 4, 32), window)


def test_the_tuner_counts_an_image_once_and_not_once_for_each_tap():
    (work,) = count_work(convolution((4, 16, 16, 64), (3, 1, 1, 1)), {"M": 1024}, {})
    assert work.read_bytes == pytest.approx(2 * (4 * 16 * 16 * 64 + 256 * 592))


@on("sm_90a")
@pytest.mark.parametrize(("channels", "stride"), [(24, 1), (64, 9)])
def test_what_im2col_tma_cannot_take_is_still_right(channels, stride):
    image = integers((2, 10, 11, channels))
    expected = np.pad(patch_matrix(image, 3, stride, 1, 1), [(64, 64), (64, 64)])[:128, :192]

    @T.prim_func
    def main(Image: T.Tensor(image.shape, "float16"), Out: T.Tensor((128, 192), "float16")):
        with T.Kernel(2) as bx:
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(3, num_stages=2):
                T.im2col(Image, tile, bx - 1, k - 1, 3, stride, 1, 1)
                T.copy(tile, Out[bx * 64, k * 64])

    code = sass(run(main, image, out := blank((128, 192), "float16")))
    assert "LDG.E" not in code
    assert_equal(out[: len(expected)], expected)


@pytest.mark.parametrize(
    ("window", "word"), [((3, 0, 1, 1), "at least 1"), ((3, 1, 4, 1), "9 pix")]
)
def test_a_filter_that_cannot_slide_is_refused(window, word):
    with refused(word):

        @T.prim_func
        def main(Image: T.Tensor((1, 6, 6, 8), "float16")):
            with T.Kernel(1):
                T.im2col(Image, T.alloc_shared((8, 8), "float16"), 0, 0, *window)  # refused


def by_hand(element, channels):
    """Each tile of patches times an identity, with `element(Image, row, column)` as its formula."""

    @T.prim_func
    def main(
        Image: T.Tensor((2, 9, 11, channels), "float16"),
        Unit: T.Tensor((64, 64), "float16"),
        Out: T.Tensor((64, 64 * -(-9 * channels // 64)), "float32"),
    ):
        with T.Kernel(1, threads=128):
            patches, unit = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(Unit, unit)
            for step in T.Pipelined(T.ceildiv(9 * channels, 64), num_stages=2):
                for i, j in T.Parallel(64, 64):
                    patches[i, j] = element(Image, i, step * 64 + j)
                T.gemm(patches, unit, total, clear_accum=True)
                T.copy(total, Out[0, step * 64])

    return main


def strided(Image, row, column, flip=1):
    tap = column // Image.shape[3]
    y, x = row % 30 // 6 * 2 + tap // 3 - 1, row % 6 * 2 + (tap % 3 - 1) * flip
    return Image[row // 30, y, x, column - tap * Image.shape[3]]


def masked(Image, row, column, limit=9):
    is_inside = (row < 60) & (column < limit * Image.shape[3]) & (row % 6 * 2 + 1 > -1)
    return T.if_then_else(is_inside, strided(Image, row, column), 0)


def flipped(Image, row, column):
    return strided(Image, row, column, -1)


def a_tap_short(Image, row, column):
    return masked(Image, row, column, 8)


@on("sm_90a")
@pytest.mark.parametrize(
    ("element", "channels", "is_patches"),
    [
        (strided, 64, True),
        (masked, 48, True),
        (strided, 48, False),
        (flipped, 64, False),
        (a_tap_short, 64, False),
    ],
)
def test_indices_that_spell_out_the_patch_matrix_go_by_tma_and_others_in_vectors(
    element, channels, is_patches
):
    code = sass(
        agrees(by_hand(element, channels), integers((2, 9, 11, channels)), np.eye(64, dtype="f2"))
    )
    assert ("IM2COL" in code) == is_patches and "LDG.E.U16" not in code
