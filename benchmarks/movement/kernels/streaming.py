"""Kernels that only stream: each reads its input once, and has little to work out.

Each comes in the spellings that authors use: a row for each block or several, in a fragment or
through a shared tile, whole or in chunks. The number of rows is known only at run time.
"""

import math
from dataclasses import replace

import numpy as np

import tilegen.language as T
from benchmarks.movement.goals import Case, Goal, both, no_flops
from benchmarks.schedules.kernels import DTYPE, LOWEST, Problem, normal
from examples import decoding

EPSILON = 1e-6
FP8, FP8_MAX = "float8_e4m3fn", 448
M = T.dynamic("M")


def rms_norm(rows, N, block_M, threads, shared=False):
    Rows = T.Tensor((M, N), DTYPE)

    @T.prim_func
    def normalise(X: Rows, Weight: T.Tensor((N,), DTYPE), Y: Rows):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, N), "float32")
            squares = T.alloc_fragment((block_M, N), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            if shared:
                tile = T.alloc_shared((block_M, N), DTYPE)
                T.copy(X[bx * block_M, 0], tile)
                T.copy(tile, x)
            else:
                T.copy(X[bx * block_M, 0], x)
            for i, j in T.Parallel(block_M, N):
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] *= T.rsqrt(total[i] / N + EPSILON) * Weight[j]
            T.copy(x, Y[bx * block_M, 0])

    return normalise


def rms_norm_in_chunks(rows, N, block_M, block_N, threads):
    """Two passes over each row, of which the second finds it in the cache."""
    Rows = T.Tensor((M, N), DTYPE)

    @T.prim_func
    def normalise(X: Rows, Weight: T.Tensor((N,), DTYPE), Y: Rows):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_shared((block_M, block_N), DTYPE)
            squares = T.alloc_fragment((block_M, block_N), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.clear(squares)
            for k in T.serial(T.ceildiv(N, block_N)):
                T.copy(X[bx * block_M, k * block_N], x)
                for i, j in T.Parallel(block_M, block_N):
                    squares[i, j] += T.float32(x[i, j]) * x[i, j]
            T.reduce_sum(squares, total, dim=1)
            for i in T.Parallel(block_M):
                total[i] = T.rsqrt(total[i] / N + EPSILON)
            for k in T.serial(T.ceildiv(N, block_N)):
                T.copy(X[bx * block_M, k * block_N], x)
                for i, j in T.Parallel(block_M, block_N):
                    x[i, j] = x[i, j] * total[i] * Weight[k * block_N + j]
                T.copy(x, Y[bx * block_M, k * block_N])

    return normalise


def rms_norm_problem(rng, rows, N):
    x, weight = normal(rng, rows, N), normal(rng, N)
    wide = x.astype(float)
    return Problem([x, weight], [wide * weight / np.sqrt((wide**2).mean(1)[:, None] + EPSILON)])


def layer_norm(rows, N, block_M, threads):
    """Of X plus a residual. The sum is a result too."""
    Rows, Row = T.Tensor((M, N), DTYPE), T.Tensor((N,), DTYPE)

    @T.prim_func
    def normalise(X: Rows, Residual: Rows, Weight: Row, Bias: Row, Sum: Rows, Y: Rows):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, N), "float32")
            squares = T.alloc_fragment((block_M, N), "float32")
            mean = T.alloc_fragment((block_M,), "float32")
            variance = T.alloc_fragment((block_M,), "float32")

            for i, j in T.Parallel(block_M, N):
                x[i, j] = T.float32(X[bx * block_M + i, j]) + Residual[bx * block_M + i, j]
            T.copy(x, Sum[bx * block_M, 0])
            T.reduce_sum(x, mean, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] -= mean[i] / N
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, variance, dim=1)
            for i, j in T.Parallel(block_M, N):
                scale = T.rsqrt(variance[i] / N + EPSILON)
                Y[bx * block_M + i, j] = x[i, j] * scale * Weight[j] + Bias[j]

    return normalise


def layer_norm_problem(rng, rows, N):
    inputs = *_, weight, bias = [*normal(rng, 2, rows, N), *normal(rng, 2, N)]
    x = inputs[0].astype(float) + inputs[1]
    y = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + EPSILON)
    return Problem(inputs, [x, y * weight + bias])


def softmax(rows, N, block_M, threads, dtype=DTYPE):
    Rows = T.Tensor((M, N), dtype)

    @T.prim_func
    def softmax_rows(X: Rows, Y: Rows):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, N), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(X[bx * block_M, 0], x)
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(block_M, N):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(block_M, N):
                Y[bx * block_M + i, j] = x[i, j] / total[i]

    return softmax_rows


def online_softmax(rows, N, block_M, block_N, threads, stages=0):
    """Two passes over each row, whose length is a multiple of `block_N`."""
    Rows = T.Tensor((M, N), DTYPE)

    @T.prim_func
    def softmax_rows(X: Rows, Y: Rows):
        with T.Kernel(T.ceildiv(M, block_M), threads=threads) as bx:
            x = T.alloc_fragment((block_M, block_N), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            old_peak = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.fill(peak, LOWEST)
            T.clear(total)
            for k in T.Pipelined(N // block_N, num_stages=stages):
                T.copy(X[bx * block_M, k * block_N], x)
                T.copy(peak, old_peak)
                T.reduce_max(x, peak, dim=1, clear=False)
                for i, j in T.Parallel(block_M, block_N):
                    x[i, j] = T.exp(x[i, j] - peak[i])
                for i in T.Parallel(block_M):
                    total[i] *= T.exp(old_peak[i] - peak[i])
                T.reduce_sum(x, total, dim=1, clear=False)
            for k in T.Pipelined(N // block_N, num_stages=stages):
                T.copy(X[bx * block_M, k * block_N], x)
                for i, j in T.Parallel(block_M, block_N):
                    x[i, j] = T.exp(x[i, j] - peak[i]) / total[i]
                T.copy(x, Y[bx * block_M, k * block_N])

    return softmax_rows


def softmax_problem(rng, rows, N, dtype=DTYPE):
    x = normal(rng, rows, N, dtype=dtype)
    weights = np.exp(x.astype(float))
    return Problem([x], [weights / weights.sum(1, keepdims=True)])


def quantise(rows, N, group, block_M, threads, shared=False):
    """To FP8, with a scale for each `group` elements of a row."""

    @T.prim_func
    def to_fp8(
        X: T.Tensor((M, N), DTYPE),
        Y: T.Tensor((M, N), FP8),
        Scale: T.Tensor((M, N // group), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, block_M), N // group, threads=threads) as (bx, by):
            x = T.alloc_fragment((block_M, group), "float32")
            y = T.alloc_fragment((block_M, group), FP8)
            scale = T.alloc_fragment((block_M,), "float32")

            if shared:
                x_tile = T.alloc_shared((block_M, group), DTYPE)
                T.copy(X[bx * block_M, by * group], x_tile)
                T.copy(x_tile, x)
            else:
                T.copy(X[bx * block_M, by * group], x)
            T.reduce_absmax(x, scale, dim=1)
            for i in T.Parallel(block_M):
                scale[i] = T.max(scale[i], 1e-4) / FP8_MAX
                Scale[bx * block_M + i, by] = scale[i]
            for i, j in T.Parallel(block_M, group):
                y[i, j] = T.clamp(x[i, j] / scale[i], -FP8_MAX, FP8_MAX)
            if shared:
                y_tile = T.alloc_shared((block_M, group), FP8)
                T.copy(y, y_tile)
                T.copy(y_tile, Y[bx * block_M, by * group])
            else:
                T.copy(y, Y[bx * block_M, by * group])

    return to_fp8


def quantise_problem(rng, rows, N, group):
    x = normal(rng, rows, N)
    scale = np.abs(x.astype(float)).reshape(rows, -1, group).max(2) / FP8_MAX
    return Problem([x], [x / scale.repeat(group, 1), scale])


def transpose(rows, N, dtype, block_M, block_N, threads, shared=False):
    @T.prim_func
    def transposed(X: T.Tensor((rows, N), dtype), Y: T.Tensor((N, rows), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(rows, block_M), threads=threads) as (bx, by):
            if shared:
                tile = T.alloc_shared((block_M, block_N), dtype)
                T.copy(X[by * block_M, bx * block_N], tile)
                for j, i in T.Parallel(block_N, block_M):
                    Y[bx * block_N + j, by * block_M + i] = tile[i, j]
            else:
                for i, j in T.Parallel(block_M, block_N):
                    Y[bx * block_N + j, by * block_M + i] = X[by * block_M + i, bx * block_N + j]

    return transposed


def transpose_problem(rng, rows, N, dtype):
    x = normal(rng, rows, N, dtype=dtype)
    return Problem([x], [x.T.astype(float)])


def swiglu(rows, N, block_N, threads):
    """Of a row in which each gate lies beside the value that it scales."""

    @T.prim_func
    def gated(X: T.Tensor((M, 2 * N), DTYPE), Y: T.Tensor((M, N), DTYPE)):
        with T.Kernel(M, T.ceildiv(N, block_N), threads=threads) as (row, bx):
            for j in T.Parallel(block_N):
                column = bx * block_N + j
                gate = T.float32(X[row, 2 * column])
                Y[row, column] = gate / (1 + T.exp(-gate)) * X[row, 2 * column + 1]

    return gated


def swiglu_problem(rng, rows, N):
    x = normal(rng, rows, 2 * N)
    gate = x[:, ::2].astype(float)
    return Problem([x], [gate / (1 + np.exp(-gate)) * x[:, 1::2]])


def rotary(rows, heads, dim, threads):
    """Turns each pair of neighbours by its angle."""
    Heads, Angles = T.Tensor((M, heads, dim), DTYPE), T.Tensor((M, dim // 2), "float32")

    @T.prim_func
    def rotate(X: Heads, Cos: Angles, Sin: Angles, Y: Heads):
        with T.Kernel(M, threads=threads) as row:
            for h, j in T.Parallel(heads, dim // 2):
                even, odd = X[row, h, 2 * j], X[row, h, 2 * j + 1]
                Y[row, h, 2 * j] = even * Cos[row, j] - odd * Sin[row, j]
                Y[row, h, 2 * j + 1] = even * Sin[row, j] + odd * Cos[row, j]

    return rotate


def rotary_problem(rng, rows, heads, dim):
    x, angles = normal(rng, rows, heads, dim), normal(rng, rows, dim // 2, dtype="float32")
    y = x.astype(float).view(complex) * np.exp(1j * angles)[:, None]
    return Problem([x, np.cos(angles), np.sin(angles)], [y.view(float)])


def pooling(rows, N, segments, block_N, threads):
    """The sum of each segment's rows. A block has few threads, and loads one row in a trip."""

    @T.prim_func
    def pool(
        X: T.Tensor((M, N), DTYPE),
        Starts: T.Tensor((segments + 1,), "int32"),
        Y: T.Tensor((segments, N), "float32"),
    ):
        with T.Kernel(N // block_N, segments, threads=threads) as (bx, segment):
            total = T.alloc_fragment((block_N,), "float32")
            T.clear(total)
            for row in T.serial(Starts[segment], Starts[segment + 1]):
                for j in T.Parallel(block_N):
                    total[j] += X[row, bx * block_N + j]
            T.copy(total, Y[segment, bx * block_N])

    return pool


def _segments(rows, segments, **sizes):
    """The first is empty, and the others differ by up to an eighth."""
    ends = np.cumsum([0, 0, *(8 + n % 2 for n in range(segments - 1))])
    return {"M": rows, "Starts": (ends * rows // ends[-1]).astype(np.int32)}


def pooling_problem(rng, rows, N, segments):
    x, starts = normal(rng, rows, N), _segments(rows, segments)["Starts"]
    parts = np.split(x.astype(float), starts[1:-1])
    return Problem([x, starts], [np.stack([part.sum(0) for part in parts])])


def decoding_problem(rng, batch, kv_heads, group, capacity, dim):
    q, (k, v) = (
        normal(rng, batch, kv_heads, group, dim),
        normal(rng, 2, batch, capacity, kv_heads, dim),
    )
    lengths = rng.integers(1, capacity, batch, np.int32)
    return Problem([q, k, v, lengths], [decoding.reference(q, k, v, lengths)])


_GOALS = both(Goal(dram=0.85, conflict_free=True))


def _case(name, program, problem, sizes, small=None, **tiles):
    """`sizes` may leave out the rows, which then make about 256 MiB of 16-bit input."""
    elements = math.prod(sizes.get(each, 1) for each in ("N", "heads", "dim"))
    sizes = {"rows": 2 ** round(math.log2(2**27 / elements)), **sizes}
    small = small or {"rows": 2 * tiles.get("block_M", 1) + 1}
    tiles = both({"threads": 128, **tiles})
    return Case(name, program, problem, no_flops, sizes, small, tiles, _GOALS, _row_count)


def _row_count(rows, **sizes):
    return {"M": rows}


def _norms():
    rms, layer = (rms_norm, rms_norm_problem), (layer_norm, layer_norm_problem)
    chunks = rms_norm_in_chunks, rms_norm_problem
    return [
        _case("rms-norm", *rms, {"N": 4096}, block_M=1),
        _case("rms-norm-7168", *rms, {"N": 7168}, block_M=1),
        _case("rms-norm-5120-rows", *rms, {"N": 5120}, block_M=4, threads=256),
        _case("rms-norm-heads", *rms, {"N": 128}, block_M=32),
        _case("rms-norm-shared", *rms, {"N": 8192}, block_M=1, shared=True),
        _case("rms-norm-chunks", *chunks, {"N": 7168}, block_M=1, block_N=512),
        _case("rms-norm-chunks-rows", *chunks, {"N": 5120}, block_M=4, block_N=512),
        _case("layer-norm", *layer, {"N": 4096}, block_M=1, threads=256),
        _case("layer-norm-5120-rows", *layer, {"N": 5120}, block_M=2, threads=256),
    ]


def _softmaxes():
    whole, online = (softmax, softmax_problem), (online_softmax, softmax_problem)
    return [
        _case("softmax", *whole, {"N": 4096}, block_M=1),
        _case("softmax-rows", *whole, {"N": 1000}, block_M=4),
        _case("softmax-32000", *whole, {"N": 32000}, block_M=1, threads=512),
        _case(
            "softmax-32000-bfloat16",
            *whole,
            {"N": 32000, "dtype": "bfloat16"},
            block_M=1,
            threads=512,
        ),
        _case("softmax-online", *online, {"N": 8192}, block_M=4, block_N=512),
        _case("softmax-online-row", *online, {"N": 8192}, block_M=1, block_N=2048, stages=2),
    ]


def _quantisers():
    kernel, groups = (quantise, quantise_problem), {"N": 7168, "group": 128}
    return [
        _case("quantise-token", *kernel, {"N": 7168, "group": 7168}, block_M=1, threads=256),
        _case("quantise-groups", *kernel, groups, block_M=32),
        _case("quantise-groups-shared", *kernel, groups, block_M=32, shared=True),
    ]


def _transposes():
    def case(name, dtype, block, **tiles):
        sizes, small = {"rows": 16384, "N": 8192, "dtype": dtype}, {"rows": 144, "N": 208}
        tiles |= {"block_M": block, "block_N": block}
        return _case(f"transpose{name}", transpose, transpose_problem, sizes, small, **tiles)

    return [
        case("", DTYPE, 64, shared=True),
        case("-direct", DTYPE, 64),
        case("-float32", "float32", 32, shared=True),
        case("-fp8", FP8, 128, shared=True, threads=256),
    ]


def _decoding(name, splits, **sizes):
    return Case(
        name,
        decoding.decode.func,
        decoding_problem,
        lambda batch, kv_heads, group, capacity, dim: 4 * batch * kv_heads * group * capacity * dim,
        sizes,
        {"batch": 2, "kv_heads": 1, "capacity": 700},
        both({"splits": splits}),
        _GOALS,
        lambda batch, capacity, **_: {"lengths": np.full(batch, capacity, np.int32)},
    )


CASES = [
    *_norms(),
    *_softmaxes(),
    *_quantisers(),
    *_transposes(),
    _case("swiglu-interleaved", swiglu, swiglu_problem, {"N": 2880}, block_N=1024),
    _case("rotary-interleaved", rotary, rotary_problem, {"heads": 32, "dim": 128}),
    replace(
        _case("pooling", pooling, pooling_problem, {"N": 4096, "segments": 128}, block_N=1024),
        small={"rows": 43, "segments": 4},
        given=_segments,
    ),
    _decoding("decoding", 4, batch=32, kv_heads=8, group=4, capacity=8192, dim=128),
    _decoding("decoding-long", 27, batch=4, kv_heads=8, group=8, capacity=65536, dim=128),
    _decoding("decoding-64", 2, batch=128, kv_heads=8, group=8, capacity=4096, dim=64),
]
