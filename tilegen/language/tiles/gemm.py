"""Matrix products of tiles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Any

from tilegen._moved import tilelang_members
from tilegen.hardware.dtypes import DTYPES
from tilegen.ir import nodes as ir
from tilegen.language.constructs.allocation import allocate, view
from tilegen.language.constructs.annotations import annotated
from tilegen.language.constructs.buffers import Box, Buffer, as_box, one_barrier, region_in
from tilegen.language.constructs.loops import parallel
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.scalars import index_to_coordinates, reinterpret
from tilegen.language.tracing.tracer import cooperative, current_kernel, refuse
from tilegen.language.tracing.values import convert, expression


class GemmWarpPolicy(IntEnum):
    """How the accumulator is split among warps: in a balanced grid, by rows, or by columns."""

    Square = 0
    FullRow = 1
    FullCol = 2

    def is_square(self) -> bool:
        return self is GemmWarpPolicy.Square

    def is_full_row(self) -> bool:
        return self is GemmWarpPolicy.FullRow

    def is_full_col(self) -> bool:
        return self is GemmWarpPolicy.FullCol

    __getattr__ = tilelang_members("GemmWarpPolicy")

    @classmethod
    def from_warp_partition(cls, m_warp: int, n_warp: int) -> GemmWarpPolicy:
        """The policy that gives a grid of so many rows and columns of warps."""
        if (m_warp == 1) == (n_warp == 1):
            return cls.Square
        return cls.FullRow if n_warp == 1 else cls.FullCol


#: The IR's name for each `GemmWarpPolicy`.
_POLICIES = ("square", "full_row", "full_col")
_SQUARE = GemmWarpPolicy.Square


def _matrix(operand: Any, role: str, *scopes: str) -> tuple[Box, ir.Region, tuple[int, int]]:
    """An operand, and the two dimensions of its buffer that hold the matrix."""
    box = as_box(operand, f"{role} of a gemm")
    region = region_in(box, f"{role} of a gemm", *scopes)
    dims = list(box.dims)
    # A matrix with one row or column also lies in a dimension of extent 1.
    for dim in reversed(box.sliced):
        if len(dims) < 2 and dim not in dims:
            dims.append(dim)
    if len(dims) != 2:
        refuse(
            f"{role} of a gemm must be a matrix, but is {box}",
            "Slice two dimensions and index the others.",
        )
    return box, region, (min(dims), max(dims))


def _check_types(a: Box, b: Box, c: Box) -> None:
    x, y = DTYPES[a.dtype], DTYPES[b.dtype]
    narrow_floats = x.kind == y.kind == "float" and max(x.bits, y.bits) <= 8
    narrow_integers = {x.kind, y.kind} <= {"int", "uint"} and max(x.bits, y.bits) <= 8
    if not (x == y or narrow_floats or narrow_integers) or x.kind == "bool":
        refuse(
            f"a gemm multiplies {a} by {b}, whose types differ",
            "A and B need one type; only floats, or integers, of 8 bits or fewer may mix.",
            "T.copy one of them to a tile of the other's type.",
        )
    wanted = "float64" if x.name == "float64" else "float32" if x.kind == "float" else "int32"
    if is_float(c.dtype) != (x.kind == "float") or c.dtype.bits < 16:
        refuse(f"a gemm of {a.dtype} cannot accumulate in {c}", f"Make the accumulator {wanted}.")


def _product(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool,
    transpose_B: bool,
    clear: Any,
    pair: bool = False,
    *,
    has_extras: bool = False,
) -> tuple[ir.Gemm, tuple[int, int, int]]:
    """The checked statement, with its m, n and k. With extras, the emitter judges the types."""
    cooperative("a gemm")
    a, a_region, a_dims = _matrix(A, "A", "shared", "fragment", "tmem")
    b, b_region, b_dims = _matrix(B, "B", "shared", "fragment")
    c, c_region, c_dims = _matrix(C, "C", "fragment", "tmem")
    if not has_extras:
        _check_types(a, b, c)
    m, k = (a_region.extents[dim] for dim in a_dims[:: -1 if transpose_A else 1])
    depth, n = (b_region.extents[dim] for dim in b_dims[:: -1 if transpose_B else 1])
    n *= 2 if pair else 1
    shapes = (
        f"A is {a}{', transposed' * bool(transpose_A)}; "
        f"B is {b}{', transposed' * bool(transpose_B)}; C is {c}."
    )
    rule = "A is M x K, B is K x N and C is M x N. Check transpose_A, transpose_B and the tiles."
    if k != depth and not (has_extras and max(k, depth) % min(k, depth) == 0):
        refuse(f"a gemm's K is {k} in A but {depth} in B", shapes, rule)
    if (m, n) != tuple(c_region.extents[dim] for dim in c_dims):
        refuse(f"a gemm's product is {m} x {n}, which is not the shape of C", shapes, rule)
    if pair and current_kernel("a gemm").cluster[0] % 2:
        refuse("use_2cta needs clusters of two blocks", "Pass cluster_dims=2 to T.Kernel.")
    dims, flags = (a_dims, b_dims, c_dims), (bool(transpose_A), bool(transpose_B))
    statement = ir.Gemm(a_region, b_region, c_region, dims, expression(clear, "bool"), *flags)
    return replace(statement, pair=bool(pair)), (m, n, max(k, depth))


def _emit(statement: ir.Gemm, policy: Any = _SQUARE, mbar: Any = None, **fields: Any) -> None:
    if not isinstance(policy, int) or not 0 <= policy < len(_POLICIES):
        refuse(f"unknown policy {policy!r}", "Use T.GemmWarpPolicy.Square, FullRow or FullCol.")
    emitter, scope = fields.get("emitter"), statement.c.buffer.scope
    if emitter is not None and not isinstance(emitter, str):
        refuse(f"`emitter` is an emitter's name, not {emitter!r}")
    wanted = {"wgmma": "fragment", "tcgen05": "tmem"}.get(emitter or "", scope)
    if fields.get("asynchronous") and scope != wanted:
        refuse(
            f"{emitter} accumulates in {wanted} memory, but {statement.c.buffer.name} is not there",
            f"Allocate it with T.alloc_{wanted}, or use T.gemm.",
        )
    barrier = None if mbar is None else one_barrier(mbar, "a gemm's mbar")
    fields |= {"policy": _POLICIES[policy], "barrier": barrier}
    cooperative("a gemm").emit(replace(statement, **fields))


def _extra(name: Any, tile: Any) -> ir.Extra:
    if not isinstance(name, str):
        refuse(
            f"an extra operand has the name {name!r}", "Give each the name that its emitter has."
        )
    if isinstance(tile, Buffer) and len(tile.shape) == 1:
        tile = view(tile, (*tile.shape, 1))
    _, region, dims = _matrix(tile, name, "shared", "fragment")
    return ir.Extra(name, region, dims)


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    mbar: Any = None,
    *,
    k_pack: int = 1,
    emitter: str | None = None,
    negate_A: bool = False,
    negate_B: bool = False,
    annotations: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> None:
    """`C += A @ B`, complete on return. `emitter` forces an instruction family by name.

    `extras` has further tiles by name, for the emitters that take just those.
    """
    annotated(annotations, "T.gemm")
    if extras is not None and not isinstance(extras, Mapping):
        refuse(f"`extras` is {extras!r}", 'Give a dict of tiles, such as {"zero_point": z}.')
    statement, _ = _product(A, B, C, transpose_A, transpose_B, clear_accum, has_extras=bool(extras))
    named = tuple(_extra(name, extras[name]) for name in sorted(extras, key=str)) if extras else ()
    signs = {"negate_a": bool(negate_A), "negate_b": bool(negate_B)}
    _emit(statement, policy, mbar, emitter=emitter, extras=named, **signs)


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
    *,
    emitter: str | None = None,
) -> None:
    """`C += A @ B` for a 2:4 sparse A, given as `tilegen.sparse.compress` stores it."""
    annotated(annotations, "T.gemm_sp")
    statement = _sparse(A_sparse, E, B, C, transpose_A, transpose_E, transpose_B, clear_accum)
    _emit(statement, policy, emitter=emitter)


def wgmma_gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    annotations: Any = None,
) -> None:
    """Issue `T.gemm_sp`'s product on wgmma and return; wait with `T.wait_wgmma`."""
    annotated(annotations, "T.wgmma_gemm_sp")
    flags = transpose_A, transpose_E, transpose_B
    statement = _sparse(A_sparse, E, B, C, *flags, clear_accum, in_registers=True)
    _emit(statement, policy, emitter="wgmma", asynchronous=True)


def tcgen05_gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    annotations: Any = None,
) -> None:
    """`T.gemm_sp` on tcgen05. It has no barrier to signal, so it is complete on return."""
    flags = transpose_A, transpose_E, transpose_B
    gemm_sp(
        A_sparse, E, B, C, *flags, policy, clear_accum, annotations=annotations, emitter="tcgen05"
    )


def _sparse(
    A: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool,
    transpose_E: bool,
    transpose_B: bool,
    clear: Any,
    *,
    in_registers: bool = False,
) -> ir.Gemm:
    """The checked statement. With `in_registers`, its metadata is a whole fragment."""
    product = A, B, C, transpose_A, transpose_B, clear
    statement, (m, _, k) = _product(*product, has_extras=True)
    a, b, c = (as_box(tile, "an operand of T.gemm_sp") for tile in product[:3])
    _check_types(a, b, c)
    if {a.dtype.bits, b.dtype.bits} not in ({8}, {16}, {32}):
        refuse(f"T.gemm_sp multiplies {a} by {b}", "Use elements of 8, 16 or 32 bits.")
    stored = statement.a.extents[statement.dims[0][0 if transpose_A else 1]]
    if 2 * stored != k:
        refuse(f"A_sparse stores {stored} of K, and B is {b}", "It must store half of B's K.")
    per_word = 8 if a.dtype.bits == 32 else 16
    metadata = _metadata(E, bool(transpose_E), m, k, per_word, in_registers)
    return replace(statement, extras=(metadata,))


def _metadata(
    E: Any, transposed: bool, m: int, k: int, per_word: int, in_registers: bool
) -> ir.Extra:
    """The metadata as words of 16 bits, each for `per_word` elements of a row."""
    box, region, dims = _matrix(E, "E", "shared", "fragment")
    rows, columns = dims[::-1] if transposed else dims
    bits, shape = box.dtype.bits, (region.extents[rows], region.extents[columns])
    if is_float(box.dtype) or box.dtype == "bool" or bits not in (8, 16, 32):
        refuse(f"the metadata is {box}", "Use integers of 8, 16 or 32 bits.")
    step = per_word * max(bits // 16, 1)
    if k % step or shape != (m, k * 16 // per_word // bits):
        refuse(
            f"the metadata {box}{', transposed,' * transposed} does not fit {m} rows of K = {k}",
            f"It has a row for each of A's, and an element for each {per_word * bits // 16} of K.",
            f"K must be a multiple of {step}.",
        )
    is_held = region.buffer.scope == "fragment" and region.is_whole and not region.buffer.base
    if bits == 16 and (is_held or not in_registers):
        return ir.Extra("metadata", region, (rows, columns))

    def element(row: Any, column: Any) -> Any:
        steps = dict(zip((rows, columns), (row, column), strict=True))
        at = [start + steps.get(dim, 0) for dim, start in enumerate(box.starts)]
        return convert(convert(box.buffer.load(at), f"uint{bits}"), "uint32")

    words = allocate((m, k // per_word), "uint16", "local.fragment", f"{box.buffer.name}_words")
    with parallel(words.shape) as (i, j):
        if bits == 8:
            words[i, j] = element(i, 2 * j) | element(i, 2 * j + 1) << 8
        elif bits == 16:
            words[i, j] = element(i, j)
        else:
            words[i, j] = element(i, j // 2) >> j % 2 * 16
    return _extra("metadata", words)


def product_by(
    emitter: str,
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool,
    transpose_B: bool,
    clear: Any,
    *,
    pair: bool = False,
    mbar: Any = None,
    **fields: Any,
) -> None:
    """The product that a macro class traces, with these further fields of `ir.Gemm`."""
    statement, _ = _product(A, B, C, transpose_A, transpose_B, clear, pair)
    barrier = None if mbar is None else one_barrier(mbar, "a gemm's mbar")
    cooperative("a gemm").emit(replace(statement, emitter=emitter, barrier=barrier, **fields))


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    *,
    annotations: Any = None,
) -> None:
    """Issue `C += A @ B` on wgmma and return; wait with `T.wait_wgmma`."""
    annotated(annotations, "T.wgmma_gemm")
    statement, _ = _product(A, B, C, transpose_A, transpose_B, clear_accum)
    _emit(statement, policy, emitter="wgmma", asynchronous=True)


def tcgen05_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    *,
    mbar: Any,
    use_2cta: bool = False,
    annotations: Any = None,
) -> None:
    """Issue `C += A @ B` on tcgen05 and return; `mbar` gets one arrival when it is complete."""
    (use_2cta,) = annotated(annotations, "T.tcgen05_gemm", use_2cta=use_2cta)
    statement, _ = _product(A, B, C, transpose_A, transpose_B, clear_accum, use_2cta)
    _emit(statement, policy, mbar, emitter="tcgen05", asynchronous=True)


def tcgen05_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA_tmem: Any,
    SFB_tmem: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: Any = False,
    wg_wait: int = 0,
    mbar: Any = None,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    use_2cta: bool = False,
) -> None:
    """`T.tcgen05_gemm` with scales that are already in tensor memory."""
    statement, _ = _product(A, B, C, transpose_A, transpose_B, clear_accum, use_2cta)
    scales = ir.Scales(
        region_in(SFA_tmem, "the scales of A", "tmem"),
        region_in(SFB_tmem, "the scales of B", "tmem"),
        static(sf_a_granularity_k, "sf_a_granularity_k", 1),
        static(sf_b_granularity_k, "sf_b_granularity_k", 1),
        expression(integer(k_start, "k_start")),
    )
    _emit(statement, mbar=mbar, scales=scales, emitter="tcgen05", asynchronous=True)


def _scale_tile(operand: Any, role: str, rows: int, k: int, data: str) -> tuple[ir.Region, int]:
    box, region, dims = _matrix(operand, f"scale_{role}", "shared", "fragment")
    blocks = {"float8_e8m0fnu": [32]}
    if data == "float4_e2m1fn":
        blocks = {"float8_e8m0fnu": [32, 16], "float8_e4m3fn": [16]}
    shape = tuple(region.extents[dim] for dim in dims)
    for block in blocks.get(box.dtype, ()):
        if k % block == 0 and shape == (rows, k // block):
            return region, block
    legal = [f"{t}[{rows}, {k // n}]" for t, sizes in blocks.items() for n in sizes if k % n == 0]
    refuse(
        f"the scales {box} do not fit {role}, which has {rows} rows of {k} {data}",
        "Each scale covers 32 elements along K; for float4_e2m1fn it may cover 16.",
        f"Use {' or '.join(legal)}." if legal else "Make K a multiple of 32.",
    )


def gemm_scaled(
    A: Any,
    B: Any,
    C: Any,
    scale_A: Any,
    scale_B: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    *,
    emitter: str | None = None,
) -> None:
    """`C += (A * scale_A) @ (B * scale_B)` on any target, with [rows, K / block] scale tiles."""
    statement, (m, n, k) = _product(A, B, C, transpose_A, transpose_B, clear_accum)
    a, b, c = (region.buffer.dtype for region in (statement.a, statement.b, statement.c))
    if not is_float(a) or DTYPES[a].bits > 8 or c != "float32":
        refuse(
            f"a block-scaled gemm of {a} and {b} into {c}",
            "It multiplies 8-, 6- or 4-bit floats into a float32 accumulator.",
        )
    first, block = _scale_tile(scale_A, "A", m, k, a)
    second, other = _scale_tile(scale_B, "B", n, k, b)
    if (first.buffer.dtype, block) != (second.buffer.dtype, other):
        refuse(
            f"A has {first.buffer.dtype} scales for blocks of {block}, "
            f"but B has {second.buffer.dtype} scales for blocks of {other}",
            "Give both the same kind of scales.",
        )
    _emit(statement, policy, scales=ir.Scales(first, second, block, block), emitter=emitter)


def _unpacked_scales(words: Any, rows: int, k: int, first_word: Any, interleaved: bool) -> Buffer:
    """A plain tile of the e4m3 scales that are packed four to a word."""
    box = as_box(words, "a tile of scale words")
    if box.dtype != "uint32" or len(box.shape) != 2 or box.shape[0] != rows or k % 64:
        refuse(f"the scales {box} do not fit {rows} rows of {k}", "Use uint32[rows, K / 64].")
    name = f"{box.buffer.name}_scales"
    scales = allocate((rows, k // 16), "float8_e4m3fn", "shared", name)
    with parallel(scales.shape) as (row, block):
        place = [row, first_word + block // 4]
        if interleaved:
            word = (first_word + block // 4) % box.shape[1]
            flat = word * rows + row % 32 * (rows // 32) + row // 32
            place = index_to_coordinates(flat, box.shape)
        word = box.buffer.load(box.indices(place, box.sliced))
        scales[row, block] = reinterpret(convert(word >> block % 4 * 8, "uint8"), scales.dtype)
    return scales


def mma_gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA: Any,
    SFB: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = _SQUARE,
    clear_accum: Any = False,
    *,
    k_start: Any,
    sf_a_granularity_k: int,
    sf_b_granularity_k: int,
    sf_layout: str | None = None,
) -> None:
    """`T.gemm_scaled` for NVFP4 whose scales are packed four to a uint32."""
    _, (m, n, k) = _product(A, B, C, transpose_A, transpose_B, clear_accum)
    interleaved = sf_layout == "blockscaled_chunk_kmajor"
    if sf_layout not in (None, "rowmajor") and not interleaved:
        refuse(f"unknown sf_layout {sf_layout!r}", 'Use "rowmajor" or "blockscaled_chunk_kmajor".')
    if (sf_a_granularity_k, sf_b_granularity_k) != (16, 16):
        refuse("T.mma_gemm_blockscaled has a scale for every 16 elements", "Use T.gemm_scaled.")
    first = integer(k_start, "k_start") // 64
    a, b = (_unpacked_scales(sf, rows, k, first, interleaved) for sf, rows in ((SFA, m), (SFB, n)))
    gemm_scaled(A, B, C, a, b, transpose_A, transpose_B, policy, clear_accum)
