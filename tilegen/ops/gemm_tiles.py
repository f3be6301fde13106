"""The tile shapes that a GEMM may take. The tuner chooses among them."""

from __future__ import annotations

import itertools
from typing import Any

import tilegen.language as T
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import MAX_BLOCK_THREADS, WARP_THREADS
from tilegen.integers import cdiv, next_power_of_2

#: A warp's tile is made of mma.sync's, which are this large.
_ROWS, _COLUMNS = 16, 8
#: The sums that one thread can keep in registers beside its operands.
_MOST_SUMS = 128
#: Beyond this many blocks every multiprocessor has several, and a larger tile would be better.
_PLENTY_OF_BLOCKS = 1200


def _splits(block_M: int, block_N: int, count: int) -> dict[tuple[int, int], Any]:
    """The warp tile that each policy gives `count` warps."""
    pieces = [
        (block_M // down, block_N // (count // down))
        for down in range(1, count + 1)
        if count % down == block_M % (down * _ROWS) == block_N % (count // down * _COLUMNS) == 0
    ]
    if not pieces:
        return {}
    return {
        max(pieces): T.GemmWarpPolicy.FullCol,
        min(pieces, key=lambda piece: (sum(piece), piece)): T.GemmWarpPolicy.Square,
        min(pieces): T.GemmWarpPolicy.FullRow,
    }


def warps(block_M: int, block_N: int, warp_M: int, warp_N: int) -> tuple[int, Any]:
    """The threads and the policy that share a block's tile out in such warp tiles."""
    counts = range(1, MAX_BLOCK_THREADS // WARP_THREADS + 1)
    for count in counts:
        if (policy := _splits(block_M, block_N, count).get((warp_M, warp_N))) is not None:
            return count * WARP_THREADS, policy
    legal = [f"{m} x {n}" for count in (1, 2, 4, 8) for m, n in _splits(block_M, block_N, count)]
    remedy = f"Use one of {', '.join(legal)}." if legal else "Use a multiple of 16 x 8."
    raise ArgumentError(
        f"a block of {block_M} x {block_N} cannot be split into warp tiles of {warp_M} x {warp_N}\n"
        f"Warps share it by rows, by columns, or as evenly as they can. {remedy}"
    )


def space(batch: int, M: int, N: int, K: int, bits: int) -> list[dict[str, int]]:
    def sizes(extent: int, smallest: int) -> list[int]:
        largest = min(max(next_power_of_2(max(extent, 1)), smallest), 256 if bits < 32 else 128)
        return [size for size in (16, 32, 64, 128, 256) if smallest <= size <= largest]

    blocks = list(itertools.product(sizes(M, 64 if M > 32 else 16), sizes(N, 32)))
    plenty = max(_PLENTY_OF_BLOCKS, 4 * batch * cdiv(M, blocks[-1][0]) * cdiv(N, blocks[-1][1]))
    # 128 bytes fill a row of the widest swizzle.
    depths = [512 // bits] if K * bits <= 512 else [1024 // bits, 512 // bits]
    return [
        {"block_M": m, "block_N": n, "block_K": k, "warp_M": wm, "warp_N": wn, "stages": stages}
        for m, n in blocks
        if batch * cdiv(M, m) * cdiv(N, n) <= plenty
        for count in ((4, 8) if m * n >= 128 * 128 or (bits >= 32 and m >= 64) else (4,))
        if m * n * max(bits // 32, 1) <= _MOST_SUMS * count * WARP_THREADS
        for (wm, wn), policy in _splits(m, n, count).items()
        if policy != T.GemmWarpPolicy.FullCol
        for k in depths
        for stages in ((4, 3, 6) if 2 * k < K else (2,))
    ]
