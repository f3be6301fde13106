"""The families that `make bench` takes from this benchmark: their sizes, tiles and rivals."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilegen.hardware.targets import Target

PAGE, GROUP, TAPS = 16, 128, 3
#: The variants of attention that take a `score_mod` or a `mask_mod`, and whether each is causal.
MODS = {"cap": True, "bias": False, "window": True, "documents": True}
WINDOW, DOCUMENTS = 1024, 5


def lengths(total: int, parts: int) -> tuple[int, ...]:
    """Uneven, and the second is empty."""
    shares = np.cumsum([1 + (7 * n) % 11 if n != 1 else 0 for n in range(parts)])
    return tuple(np.diff(shares * total // shares[-1], prepend=0).tolist())


def starts(total: int, parts: int) -> np.ndarray:
    return np.cumsum([0, *lengths(total, parts)], dtype=np.int32)


def shuffled(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(prod(shape)).reshape(shape).astype(np.int32)


def documents(batch: int, tokens: int) -> np.ndarray:
    return np.int32([np.arange(DOCUMENTS).repeat(lengths(tokens, DOCUMENTS))] * batch)


def _visible(variant: str, batch: int, heads: int, tokens: int, dim: int) -> float:
    """The operations of the products, on the scores that a variant of attention does not hide."""
    reach = min(WINDOW, tokens)
    pairs = {
        "bias": tokens**2,
        "window": tokens * reach - reach**2 / 2,
        "documents": sum(n * n for n in lengths(tokens, DOCUMENTS)) / 2,
    }.get(variant, tokens**2 / 2)
    return 4 * batch * heads * pairs * dim


class Family(NamedTuple):
    rivals: tuple[str, ...]
    #: From the sizes: the operations of the products, or the bytes that are read and written.
    work: Callable[..., float]
    unit: str = "TFLOP/s"
    #: The least that our speed may be of the fastest rival's.
    least: float = 1.0
    #: From the sizes, the arguments that steer the kernel, by their names.
    tables: Callable[..., dict[str, np.ndarray]] = lambda **sizes: {}


def _product(M: int, N: int, K: int, **others: int) -> float:
    return 2 * M * N * K


FAMILIES = {
    # No library in PyTorch reads pages of 16, so the rivals have the same keys in one piece.
    "paged": Family(
        ("cuDNN", "flash"),
        lambda batch, heads, tokens, dim: 4 * batch * heads * tokens**2 * dim,
        least=0.9,
        tables=lambda batch, tokens, **_: {
            "Table": shuffled(batch, tokens // PAGE),
            "Lengths": np.full(batch, tokens, np.int32),
        },
    ),
    "gathered": Family(("PyTorch",), _product, tables=lambda M, **_: {"Rows": shuffled(M)}),
    "scattered": Family(("PyTorch",), _product, tables=lambda M, **_: {"Index": shuffled(M)}),
    "unaligned": Family(("cuBLAS",), _product),
    "conv": Family(
        ("cuDNN",),
        lambda batch, side, channels, N: _product(batch * side**2, N, TAPS**2 * channels),
    ),
    "int4": Family(("int4pack_mm", "cuBLAS"), _product),
    "mxfp8": Family(("scaled_mm",), _product),
    "nvfp4": Family(("scaled_mm",), _product),
    "waves": Family(("cuBLAS",), _product),
    "grouped": Family(
        ("PyTorch",), _product, tables=lambda M, groups, **_: {"Starts": starts(M, groups)}
    ),
    "varlen": Family(
        ("flash",),
        lambda tokens, groups, heads, dim: sum(
            2 * heads * dim * n * n for n in lengths(tokens, groups)
        ),
        tables=lambda tokens, groups, **_: {"Starts": starts(tokens, groups)},
    ),
    "decoding": Family(
        ("cuDNN", "flash"),
        lambda batch, heads, tokens, dim, **_: 2 * 2 * batch * heads * tokens * dim,
        "GB/s",
        tables=lambda batch, tokens, **_: {"lengths": np.full(batch, tokens, np.int32)},
    ),
    **{name: Family(("flex",), partial(_visible, name)) for name in ("cap", "bias", "window")},
    # The plain kernel skips no tile for a document, so here only the column of the op can win.
    "documents": Family(
        ("flex",),
        partial(_visible, "documents"),
        least=0,
        tables=lambda batch, tokens, **_: {"Extra": documents(batch, tokens)},
    ),
    "quantise": Family(("copy",), lambda M, N: 3 * M * N, "GB/s", 0.9),
    "transpose": Family(("copy",), lambda M, N: 4 * M * N, "GB/s", 0.9),
}


def _tiles(names: str, *rows: tuple[int, ...]) -> list[dict[str, Any]]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def shapes(target: Target) -> Iterator[tuple[str, dict[str, int], list[dict[str, Any]]]]:
    """Each case's family, its sizes, and the tiles that are tried on it."""
    is_large, product = target.has_wgmma or target.has_tcgen05, "block_M block_N block_K"
    gemm, attention = f"{product} stages threads", "block_M block_N stages threads"
    gemms = _tiles(gemm, (128, 128, 32, 4, 128), (128, 256, 32, 4, 256))
    heads = _tiles(attention, (128, 64, 2, 256), (128, 32, 2, 256))
    if is_large:
        gemms = _tiles(gemm, (128, 256, 64, 4, 256), (128, 128, 64, 5, 128))
        other = (256, 128, 2, 256) if target.has_tcgen05 else (128, 64, 3, 256)
        heads = _tiles(attention, (128, 128, 2, 256), other)
    yield "paged", {"batch": 4, "heads": 16, "tokens": 4096, "dim": 128}, heads
    yield "gathered", {"M": 8192, "N": 8192, "K": 4096}, gemms
    yield "scattered", {"M": 16384, "N": 4096, "K": 1024}, gemms
    yield "unaligned", {"M": 8192, "N": 8192, "K": 4092}, gemms
    yield "conv", {"batch": 128, "side": 28, "channels": 256, "N": 512}, gemms
    depth = 128 if is_large else 64
    many = _tiles(gemm, (128, 128, depth, 3, 256), (128, 128, 64, 4, 256))
    yield "int4", {"M": 4096, "N": 8192, "K": 8192}, many
    few = _tiles(gemm, (16, 128, 2 * depth, 4, 128), (16, 64, 2 * depth, 4, 128))
    yield "int4", {"M": 16, "N": 28672, "K": 8192}, few
    for family, k in [("mxfp8", 128), ("nvfp4", 256)] if target.has_tcgen05 else []:
        scaled = _tiles(gemm, (128, 256, k, 4, 256), (128, 128, k, 6, 128))
        yield family, dict.fromkeys("MNK", 8192), scaled
    rows = 128 * round(1.1 * target.multiprocessors / 12)
    yield "waves", {"M": rows, "N": 12 * 256, "K": 8192}, gemms
    yield "waves", {"M": 512, "N": 512, "K": 16384}, gemms
    yield "grouped", {"M": 16384, "N": 4096, "K": 1024, "groups": 16}, gemms
    short = _tiles(gemm, (64, 128, 64, 4, 128), (32, 128, 64, 4, 128))
    yield "grouped", {"M": 512, "N": 1536, "K": 2048, "groups": 128}, short
    yield "varlen", {"tokens": 32768, "groups": 12, "heads": 16, "dim": 128}, heads
    cache = {"batch": 32, "heads": 8, "group": 4, "tokens": 8192, "dim": 128}
    yield "decoding", cache, _tiles("block_N splits", (64, 4), (64, 8))
    for family in MODS:
        yield family, {"batch": 4, "heads": 16, "tokens": 4096, "dim": 128}, heads
    yield "quantise", {"M": 16384, "N": 7168}, _tiles("block_M threads", (1, 128), (1, 256))
    square = _tiles("block_M block_N threads", (64, 64, 128), (128, 128, 256))
    yield "transpose", {"M": 16384, "N": 8192}, square
