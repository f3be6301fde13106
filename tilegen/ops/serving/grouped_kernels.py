"""The kernels of `grouped_gemm`: runs of a matrix's rows, each times a matrix of its own.

The runs' sizes are known only on the device. So a grid has as many rows of tiles as any sizes could
need, each block finds its own group, and those that are left over end at once.
"""

# An eager kernel declares its tensors by annotating its parameters again.
# mypy: disable-error-code="no-redef, valid-type"

from __future__ import annotations

from typing import Any, NamedTuple, no_type_check

import tilegen
import tilegen.language as T
from tilegen.hardware.dtypes import DTYPES
from tilegen.ops.matmul import Operand

#: The elements along K or N that share a block's scale.
SCALE_BLOCK = 128
#: With more groups, one launch finds every tile's group, so that no block has to search.
_MOST_SEARCHED = 32
#: That launch keeps 16 bytes of shared memory for each group.
MOST_GROUPS = 4095
#: So many rows of tiles go along a matrix together, if it is too large to stay in L2.
_PANEL, _CACHED_BYTES = 8, 24 << 20


class Problem(NamedTuple):
    """What is compiled in. The number of rows is read at each launch."""

    groups: int
    N: int
    K: int
    a_dtype: str
    a_stride: int
    b: Operand
    accum_dtype: str
    out_dtype: str
    #: How many scales a row of a has.
    a_scales: int = 0
    scale_b: Operand | None = None
    gathers: bool = False
    scatters: bool = False
    #: Whether the tiles are for groups of a few rows, where reading b is all that counts.
    has_few_rows: bool = False

    @property
    def b_scales(self) -> tuple[int, ...]:
        """How many scales a matrix of b has, along K and along N."""
        if not self.scale_b:
            return 0, 0
        return self.scale_b.shape[1:][:: -1 if self.scale_b.transposed else 1]

    @property
    def scales_each_trip(self) -> bool:
        return max(self.a_scales, self.b_scales[0]) > 1

    def factor_b(self, scales: Any, group: Any, k: Any, column: Any) -> Any:
        assert self.scale_b
        count = self.b_scales[1]
        place = 0 if count == 1 else column if count == self.N else column // SCALE_BLOCK
        return scales[self.scale_b.corner([group], k, place)]


@T.macro
@no_type_check
def _size(Sizes, rows, g):
    """The rows after the last group count as one more, which takes whatever is left."""
    return T.max(Sizes[g], 0) if g < Sizes.shape[0] else rows


@T.macro
@no_type_check
def _find_tile(Sizes, rows, tile, block_M):
    """A tile's group, its first row, and the rows from there to the group's end, if any."""
    group, first, end, start, skipped = [T.alloc_var("int32", init=0) for _ in range(5)]
    for g in T.serial(Sizes.shape[0] + 1):
        size = T.min(_size(Sizes, rows, g), rows - start)
        if skipped <= tile:
            group, first, end = g, start + (tile - skipped) * block_M, start + size
        start += size
        skipped += T.ceildiv(size, block_M)
    return group, first, end - first


@T.macro
@no_type_check
def _tabulate_tiles(Sizes, rows, tiles, block_M):
    """A launch that finds the same for every tile, by prefix sums and a binary search."""
    Table = T.alloc_global((tiles, 4), "int32")
    width = tilegen.next_power_of_2(Sizes.shape[0] + 1)
    with T.Kernel(T.ceildiv(tiles, 256), threads=256, name="grouped_gemm_tiles") as block:
        sums = T.alloc_shared((width,), "int64")
        # Where each group starts, in rows and in tiles.
        starts, skipped = [T.alloc_shared((width + 1,), "int32") for _ in range(2)]
        for g in T.Parallel(width):
            sums[g] = _size(Sizes, rows, g)
        T.cumsum(sums)
        for g in T.Parallel(width + 1):
            starts[g] = T.min(sums[g - 1], rows) if g > 0 else 0
        for g in T.Parallel(width):
            sums[g] = T.ceildiv(starts[g + 1] - starts[g], block_M)
        T.cumsum(sums)
        for g in T.Parallel(width + 1):
            skipped[g] = sums[g - 1] if g > 0 else 0
        for i in T.Parallel(256):
            tile, group = block * 256 + i, T.alloc_var("int32", init=0)
            for step in [width >> n for n in range(1, width.bit_length())]:
                group += step if skipped[group + step] <= tile else 0
            first = starts[group] + (tile - skipped[group]) * block_M
            Table[tile, 0], Table[tile, 1], Table[tile, 2] = group, first, starts[group + 1] - first
    return Table


@T.macro
@no_type_check
def _multiply(p, A, B, ScaleA, ScaleB, source, group, column, block_M, block_N, block_K, stages):
    """A tile of a group's product, with those scales that change along K.

    Its row i is row `source(i)` of A.
    """
    a, b = T.alloc_shared((block_M, block_K), p.a_dtype), p.b.tile(block_K, block_N)
    total = part = T.alloc_fragment((block_M, block_N), p.accum_dtype)
    if p.scales_each_trip:
        total = T.alloc_fragment(part.shape, "float32" if "int" in part.dtype else part.dtype)
        scale = T.alloc_fragment((block_M,), "float32")
    along_k, along_n = p.b_scales
    # Where a tile's columns share their scale, an element needs only one FMA in a trip.
    is_shared = along_n == 1 or (along_n < p.N and SCALE_BLOCK % block_N == 0)

    T.clear(total)
    for k in T.Pipelined(T.ceildiv(p.K, block_K), num_stages=stages):
        if p.gathers:
            for i, j in T.Parallel(block_M, block_K):
                a[i, j] = A[source(i), k * block_K + j]
        else:
            T.copy(A[source(0), k * block_K], a)
        T.copy(B[p.b.corner([group], k * block_K, column)], b)
        if p.scales_each_trip:
            block = k // (SCALE_BLOCK // block_K)
            for i in T.Parallel(block_M):
                x = ScaleA[source(i), block] if p.a_scales > 1 else 1.0
                if along_k > 1 and is_shared:
                    x = x * p.factor_b(ScaleB, group, block, column)
                scale[i] = x
        T.gemm(a, b, part, transpose_B=p.b.transposed, clear_accum=p.scales_each_trip)
        if p.scales_each_trip:
            for i, j in T.Parallel(block_M, block_N):
                x = scale[i]
                if along_k > 1 and not is_shared:
                    x = x * p.factor_b(ScaleB, group, block, column + j)
                total[i, j] += part[i, j] * x
    return total


@tilegen.jit
@no_type_check
def product(
    A, B, Sizes, ScaleA, ScaleB, Gather, Scatter, problem,
    block_M, block_N, block_K, stages, threads, blocks=1,
):  # fmt: skip
    """So many `blocks` share a tile's rows. On Blackwell two of them can then share each MMA."""
    p, rows, height = problem, T.dynamic("rows"), block_M // blocks
    A: T.StridedTensor(
        (T.dynamic("sources") if p.gathers else rows, p.K), (p.a_stride, 1), p.a_dtype
    )
    B: p.b.declared()
    Sizes: T.Tensor((p.groups,), "int32")
    if p.a_scales:
        # All rows may share a single scale.
        ScaleA: T.Tensor((A.shape[0] if p.a_scales > 1 else T.dynamic("n"), p.a_scales), "float32")
    if p.scale_b:
        ScaleB: p.scale_b.declared()
    if p.gathers:
        Gather: T.Tensor((rows,), "int32")
    if p.scatters:
        Scatter: T.Tensor((rows,), "int32")
    Out = T.empty((rows, p.N), p.out_dtype)

    # Each group ends in at most one partly filled tile, and no tile is empty.
    tiles = T.min(rows // block_M + p.groups + 1, rows)
    if p.groups > _MOST_SEARCHED:
        Table = _tabulate_tiles(Sizes, rows, tiles, block_M)
    name = f"grouped_gemm_{p.a_dtype}_block{block_M}x{block_N}x{block_K}"
    grid = T.ceildiv(p.N, block_N), tiles, blocks
    with T.Kernel(*grid, threads=threads, name=name) as (bx, tile, part):
        if not p.has_few_rows and p.N * p.K * DTYPES[p.b.dtype].bytes > _CACHED_BYTES:
            T.use_swizzle(_PANEL)
        if p.groups > _MOST_SEARCHED:
            group, first, count = Table[tile, 0], Table[tile, 1], Table[tile, 2]
        else:
            group, first, count = _find_tile(Sizes, rows, tile, block_M)
        column, row, own = bx * block_N, first + part * height, count - part * height

        def source(i):
            return Gather[row + i] if p.gathers else row + i

        def target(i):
            return Scatter[row + i] if p.scatters else row + i

        if count > 0 and group < p.groups:
            tiling = height, block_N, block_K, stages
            total = _multiply(p, A, B, ScaleA, ScaleB, source, group, column, *tiling)
            if p.a_scales == 1:
                scale = T.alloc_fragment((height,), "float32")
                for i in T.Parallel(height):
                    scale[i] = ScaleA[source(i) if ScaleA.shape[0] > 1 else 0, 0]
            # A copy would stop only at the tensor's edge, and overwrite the next group's rows.
            for i, j in T.Parallel(height, block_N):
                if i < own:
                    x = total[i, j]
                    if p.a_scales == 1:
                        x = x * scale[i]
                    if p.b_scales[0] == 1:
                        x = x * p.factor_b(ScaleB, group, 0, column + j)
                    Out[target(i), column + j] = x
        elif count > 0:
            for i, j in T.Parallel(height, block_N):
                if i < own:
                    Out[target(i), column + j] = 0
    return Out


@tilegen.jit
@no_type_check
def outer_products(A, B, Starts, problem, block_M, block_N, block_K, stages, threads):
    """`A[s:e].T @ B[s:e]` for each group's rows, which is the gradient of its matrix."""
    (groups, M, N, dtype), rows = problem, T.dynamic("rows")
    A: T.Tensor((rows, M), dtype)
    B: T.Tensor((rows, N), dtype)
    Starts: T.Tensor((groups + 1,), "int32")
    Out = T.empty((groups, M, N), dtype)

    grid = T.ceildiv(N, block_N), T.ceildiv(M, block_M), groups
    with T.Kernel(*grid, threads=threads, name="grouped_gemm_gradient") as (bx, by, group):
        a, b = [T.alloc_shared((block_K, width), dtype) for width in (block_M, block_N)]
        total = T.alloc_fragment((block_M, block_N), "float64" if "64" in dtype else "float32")
        start, end = Starts[group], Starts[group + 1]
        T.clear(total)
        for k in T.Pipelined(T.ceildiv(end - start, block_K), num_stages=stages):
            first = start + k * block_K
            # Both are masked, since a zero would not cancel another group's NaN.
            for Source, tile, column in [(A, a, by * block_M), (B, b, bx * block_N)]:
                for i, j in T.Parallel(*tile.shape):
                    tile[i, j] = T.if_then_else(first + i < end, Source[first + i, column + j], 0)
            T.gemm(a, b, total, transpose_A=True)
        T.copy(total, Out[group, by * block_M, bx * block_N])
    return Out
