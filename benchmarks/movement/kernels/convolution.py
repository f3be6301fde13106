"""Convolutions of NHWC images as implicit GEMMs, and the dense GEMMs of their sizes."""

from dataclasses import replace
from functools import partial

import numpy as np

import tilegen.language as T
from benchmarks.movement.goals import Case, Goal, both
from benchmarks.schedules.kernels import DTYPE, Problem, gemm, normal


def gemm_sizes(images, side, channels, filters, taps=3, stride=1, dilation=1, pad=1):
    outputs = (side + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
    return {"M": images * outputs**2, "N": filters, "K": taps**2 * channels}


@T.macro
def _by_indices(Image, patches, row_tile, column_tile, taps, stride, dilation, pad):
    _, side, _, channels = Image.shape
    outputs = (side + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
    for i, j in T.Parallel(*patches.shape):
        pixel, column = row_tile * patches.shape[0] + i, column_tile * patches.shape[1] + j
        y = pixel // outputs % outputs * stride + column // channels // taps * dilation - pad
        x = pixel % outputs * stride + column // channels % taps * dilation - pad
        patches[i, j] = Image[pixel // outputs**2, y, x, column % channels]


def convolution(block_M, block_N, block_K, stages, threads, load=T.im2col, **sizes):
    M, N, K = gemm_sizes(**sizes).values()
    shape = sizes["images"], sizes["side"], sizes["side"], sizes["channels"]
    window = [sizes[name] for name in ("taps", "stride", "dilation", "pad")]

    @T.prim_func
    def convolve(
        Image: T.Tensor(shape, DTYPE),
        Weights: T.Tensor((K, N), DTYPE),
        Out: T.Tensor((M, N), DTYPE),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            patches = T.alloc_shared((block_M, block_K), DTYPE)
            weights = T.alloc_shared((block_K, block_N), DTYPE)
            total = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(total)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                load(Image, patches, by, k, *window)
                T.copy(Weights[k * block_K, bx * block_N], weights)
                T.gemm(patches, weights, total)
            T.copy(total, Out[by * block_M, bx * block_N])

    return convolve


def convolution_problem(rng, images, side, channels, filters, taps, stride, dilation, pad):
    image = normal(rng, images, side, side, channels)
    weights = normal(rng, taps, taps, channels, filters, scale=channels**-0.5 / taps)
    padded = np.pad(image.astype(float), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    last = side + 2 * pad - dilation * (taps - 1)
    out = sum(
        padded[:, y * dilation :, x * dilation :][:, :last:stride, :last:stride] @ weights[y, x]
        for y, x in np.ndindex(taps, taps)
    )
    return Problem([image, weights.reshape(-1, filters)], [out.reshape(-1, filters)])


def _pair(name, block_N=256, **sizes):
    """A convolution, and the GEMM that it is held to."""
    sizes = {"taps": 3, "stride": 1, "dilation": 1, "pad": 1} | sizes
    tiles = both({"block_M": 128, "block_N": block_N, "block_K": 64, "stages": 4, "threads": 256})
    dense = gemm_sizes(**sizes)
    return [
        Case(
            name,
            convolution,
            convolution_problem,
            lambda **sizes: 2 * np.prod(list(gemm_sizes(**sizes).values()), dtype=float),
            sizes=sizes,
            small={"images": 3, "side": 11, "channels": sizes["channels"] % 64 + 64, "filters": 72},
            tiles=tiles,
            goals=both(Goal(like=f"{name}-as-gemm", only_multiplies=True)),
        ),
        Case(
            f"{name}-as-gemm",
            gemm.single,
            gemm.single_problem,
            gemm.flops,
            sizes=dense,
            small={"M": 200, "N": 72, "K": 328},
            tiles=tiles,
            goals={},
        ),
    ]


_PLAIN = _pair("conv-3x3", images=128, side=28, channels=256, filters=512)
CASES = [
    *_PLAIN,
    replace(_PLAIN[0], name="conv-3x3-by-indices", program=partial(convolution, load=_by_indices)),
    *_pair("conv-strided", images=128, side=56, channels=256, filters=256, stride=2),
    *_pair("conv-dilated", 128, images=32, side=65, channels=96, filters=128, dilation=2, pad=2),
]
