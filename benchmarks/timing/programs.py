"""Tile programs that stand for the measured kernels. C always has 16 bits."""

from typing import NamedTuple

import tilegen.language as T


class Gemm(NamedTuple):
    shape: tuple[int, int, int]
    tile: tuple[int, int, int]
    stages: int
    threads: int
    dtype: str
    b_k_major: bool = True
    #: How the operands lie in shared memory, if not as the compiler likes: "rows", "padded rows"
    #: or "16-byte columns".
    layout: str = ""

    def of_b(self, n, k):
        return (n, k) if self.b_k_major else (k, n)

    def tensors(self):
        (M, N, K), result = self.shape, "float16" if self.dtype == "float16" else "bfloat16"
        shapes = [((M, K), self.dtype), (self.of_b(N, K), self.dtype), ((M, N), result)]
        return [T.Tensor(*each) for each in shapes]

    def pin_layouts(self, *tiles) -> None:
        """For tiles of 16-bit elements, of one slot each."""
        for tile in tiles if self.layout else ():
            T.annotate_layout({tile: _layout(self.layout, tuple(tile.shape))})


def _layout(name: str, shape: tuple[int, ...]):
    rows, columns = shape[-2:]
    offset = {
        "rows": lambda i, j: i * columns + j,
        "padded rows": lambda i, j: i * (columns + 8) + j,
        "16-byte columns": lambda i, j: j // 8 * rows * 8 + i * 8 + j % 8,
    }[name]
    return T.Layout(shape, offset if len(shape) == 2 else lambda _, i, j: offset(i, j))


def plain(gemm: Gemm):
    """The example's GEMM, which the compiler schedules."""
    (M, N, K), (block_M, block_N, block_K) = gemm.shape, gemm.tile
    OfA, OfB, OfC = gemm.tensors()

    @T.prim_func
    def plain_gemm(A: OfA, B: OfB, C: OfC):
        with T.Kernel(N // block_N, M // block_M, threads=gemm.threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), gemm.dtype)
            b = T.alloc_shared(gemm.of_b(block_N, block_K), gemm.dtype)
            total = T.alloc_fragment((block_M, block_N), "float32")
            gemm.pin_layouts(a, b)
            T.clear(total)
            for k in T.Pipelined(K // block_K, num_stages=gemm.stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[gemm.of_b(bx * block_N, k * block_K)], b)
                T.gemm(a, b, total, transpose_B=gemm.b_k_major)
            T.copy(total, C[by * block_M, bx * block_N])

    return plain_gemm


class Walk(NamedTuple):
    """How the blocks of `without_roles` go through the tiles and through K."""

    #: Loads run this many steps ahead. If a slot is left over, one MMA stays in flight.
    ahead: int = 0
    #: The blocks of a persistent grid; 0 launches one for each tile.
    blocks: int = 0
    #: Tiles go down columns of this many; 0 is the whole height of C.
    group: int = 0
    #: Start the next tile's loads before the epilogue.
    prefetch: bool = False
    #: Each persistent block has a run of consecutive tiles. Otherwise they are dealt in turn.
    in_runs: bool = False


def without_roles(gemm: Gemm, walk: Walk, tcgen05: bool):
    """The GEMM of the tutorials, in which the warps that multiply also issue the TMA loads.

    The compiler gives TMA only to a producer role, so this one is scheduled by hand.
    """
    (M, N, K), (block_M, block_N, block_K), stages = gemm.shape, gemm.tile, gemm.stages
    rows, columns, steps = M // block_M, N // block_N, K // block_K
    blocks, group = walk.blocks or rows * columns, walk.group or rows
    in_flight, tiles = stages > walk.ahead + 1, rows * columns
    #: In the order of tiles: from one block's to the next block's, and from one turn to the next.
    spacing, stride = (-(-tiles // blocks), 1) if walk.in_runs else (1, blocks)
    OfA, OfB, OfC = gemm.tensors()

    def corner(tile):
        first, inside = tile // (group * columns) * group, tile % (group * columns)
        height = T.min(rows - first, group) if rows % group else group
        return (first + inside % height) * block_M, inside // height * block_N

    @T.macro
    def load(A, B, a, b, full, place, k, count):
        if T.get_thread_binding() < 32:
            slot = count % stages
            T.tma_copy(A[place[0], k * block_K], a[slot, :, :], barrier=full[slot])
            T.tma_copy(B[gemm.of_b(place[1], k * block_K)], b[slot, :, :], barrier=full[slot])
            T.mbarrier_arrive(full[slot])

    @T.macro
    def wait_for_mma(done, count):
        if tcgen05:
            T.mbarrier_wait_parity(done, count % 2)
        else:
            T.wait_wgmma(0)
        T.sync_threads()

    @T.prim_func
    def gemm_without_roles(A: OfA, B: OfB, C: OfC):
        with T.Kernel(blocks, threads=gemm.threads) as block:
            a = T.alloc_shared((stages, block_M, block_K), gemm.dtype)
            b = T.alloc_shared((stages, *gemm.of_b(block_N, block_K)), gemm.dtype)
            total = (T.alloc_tmem if tcgen05 else T.alloc_fragment)((block_M, block_N), "float32")
            full, done = T.alloc_barrier([32] * stages), T.alloc_barrier(1)
            gemm.pin_layouts(a, b)
            start = block * spacing
            stop = T.min(start + spacing, tiles) if walk.in_runs else tiles
            for turn in T.serial(T.ceildiv(stop - start, stride) if walk.blocks else 1):
                tile, first = start + turn * stride, turn * steps
                row, column = corner(tile)
                if turn == 0 or not walk.prefetch:
                    for k in range(walk.ahead):
                        load(A, B, a, b, full, (row, column), k, first + k)
                for k in T.serial(steps):
                    if k + walk.ahead < steps:
                        load(
                            A, B, a, b, full, (row, column), k + walk.ahead, first + k + walk.ahead
                        )
                    lap, slot = divmod(first + k, stages)
                    T.mbarrier_wait_parity(full[slot], lap % 2)
                    if in_flight and k > 0:
                        wait_for_mma(done, first + k - 1)
                    operands = a[slot, :, :], b[slot, :, :], total
                    how = {"transpose_B": gemm.b_k_major, "clear_accum": k == 0}
                    if not tcgen05:
                        T.wgmma_gemm(*operands, **how)
                    elif T.get_thread_binding() < 32:
                        T.tcgen05_gemm(*operands, **how, mbar=done)
                    if not in_flight:
                        wait_for_mma(done, first + k)
                if walk.prefetch and tile + stride < stop:
                    for k in range(walk.ahead):
                        load(A, B, a, b, full, corner(tile + stride), k, first + steps + k)
                if in_flight:
                    wait_for_mma(done, first + steps - 1)
                T.copy(total, C[row, column])
                T.sync_threads()

    return gemm_without_roles
