"""Checks a call of attention, and turns it into a `Problem` and the kernel's inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from tilegen.errors import ArgumentError
from tilegen.integers import next_power_of_2
from tilegen.ops.arrays import Tensor
from tilegen.ops.flash.formula import Formula
from tilegen.ops.flash.problem import MOST_TOKENS, Problem, ScaleKind, row_alignment
from tilegen.runtime.call.arrays import row_major

_DTYPES = ("float16", "bfloat16", "float32")
_CACHE_DTYPES = ("float8_e4m3fn", "float8_e5m2", "int8")
_WIDEST_HEAD = 256
#: Positions must not overflow when a window is added to them.
_WIDEST_WINDOW = 1 << 30
#: Without tuning, tiles are chosen once for these sizes, so that growing ones never recompile.
_TYPICAL = {"batch": 4, "queries": 4096, "keys": 4096, "splits": 8}


class Mod(NamedTuple):
    """A traced `score_mod` or `mask_mod`, and the arrays that it reads."""

    formula: Formula
    arrays: Sequence[Any]


class Options(NamedTuple):
    """The keywords of `attention` that say what to compute."""

    causal: bool = False
    scale: Any = None
    window: Any = None
    key_lengths: Any = None
    block_table: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    k_scale: Any = None
    v_scale: Any = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None


class Call(NamedTuple):
    problem: Problem
    #: In the order of `Problem.parameters`.
    inputs: list[Any]
    q: Tensor
    batch: int
    #: The most that a sequence can have.
    queries: int
    keys: int

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (self.problem.heads, self.queries) if self.problem.packed else self.q.shape[:3]

    def as_lse(self, column: Any) -> Any:
        return Tensor.of("lse", column).reshaped(self.lse_shape, like=self.q)

    def sizes(self, *, tune: bool) -> dict[str, int]:
        if not tune:
            return _TYPICAL
        real = {"batch": self.batch, "queries": self.queries, "keys": self.keys}
        return {name: next_power_of_2(max(size, 1)) for name, size in real.items()}

    def for_backward(self, out: Any, lse: Any, dout: Any) -> Call:
        p = self.problem
        if p.cache_dtype or p.k_scale or p.v_scale:
            raise ArgumentError(
                f"k and v are {p.cache_dtype or 'scaled by k_scale or v_scale'}, and such a cache "
                f"has no backward pass\nConvert them to {p.dtype}, and multiply the scales in."
            )
        if p.score_mod:
            p.score_mod.check_differentiable()
        shape = *self.q.shape[:-1], p.v_dim
        out = _by_rows(_exactly("out", out, p.dtype, shape))
        lse = _exactly("lse", lse, "float32", self.lse_shape).dense()
        dout = _by_rows(_exactly("dout", dout, p.dtype, shape))
        column = lse.reshaped((1, *self.lse_shape, 1)[-4:], like=self.q)
        return self._replace(inputs=[*self.inputs, out.value, column, dout.value])


def check(q: Any, k: Any, v: Any, options: Options) -> Call:
    query, key, value = Tensor.of("q", q), Tensor.of("k", k), Tensor.of("v", v)
    p = _problem(query, key, value, options)
    query, key, value = _by_rows(query), _by_rows(key), _by_rows(value)
    batch, queries = query.shape[0], query.shape[0 if p.packed else 2]
    keys, tables = key.shape[0 if p.packed_keys else 2], []
    if p.packed:
        starts = _integers("cu_seqlens_q", options.cu_seqlens_q, "batch + 1")
        if (batch := starts.shape[0] - 1) < 0:
            raise ArgumentError("cu_seqlens_q is empty\nPass batch + 1 offsets, the first being 0.")
    if not (p.page or p.packed_keys) and key.shape[0] != batch:
        raise ArgumentError(
            f"k has a batch of {key.shape[0]}, and {'cu_seqlens_q' if p.packed else 'q'} one of "
            f"{batch}\nGive them one batch. For a paged cache, pass block_table."
        )
    if p.has_lengths:
        tables.append(_contiguous(_integers("key_lengths", options.key_lengths, batch)).value)
    if p.page:
        table = _integers("block_table", options.block_table, batch, "pages for each sequence")
        keys = table.shape[1] * p.page
        tables += _flat_table(table)
    if p.packed:
        tables.append(_contiguous(starts).value)
    if p.has_key_starts:
        tables.append(_contiguous(_integers("cu_seqlens_k", options.cu_seqlens_k, batch + 1)).value)
    if p.is_ragged or p.mask_mod:
        _check_size("q has", queries, "tokens")
        _check_size(f"{'block_table' if p.page else 'k'} has room for", keys, "tokens")
    k_kind, k_scale = _cache_scale("k_scale", options.k_scale, key, batch)
    v_kind, v_scale = _cache_scale("v_scale", options.v_scale, value, batch)
    mods = filter(None, (options.score_mod, options.mask_mod))
    captured = [_captured(mod.formula, array) for mod in mods for array in mod.arrays]
    inputs = [query.value, key.value, value.value, *tables, *k_scale, *v_scale, *captured]
    return Call(p._replace(k_scale=k_kind, v_scale=v_kind), inputs, query, batch, queries, keys)


def _problem(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Problem:
    packed, paged = options.cu_seqlens_q is not None, options.block_table is not None
    has_key_starts = options.cu_seqlens_k is not None
    if has_key_starts and not packed:
        raise ArgumentError(
            "there is cu_seqlens_k but no cu_seqlens_q\nPass both, or use key_lengths."
        )
    _check_shapes(q, k, v, packed, paged, has_key_starts)
    is_cache = q.dtype != "float32" and k.dtype in _CACHE_DTYPES
    if q.dtype not in _DTYPES or k.dtype != v.dtype or not (is_cache or k.dtype == q.dtype):
        raise ArgumentError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}\n"
            f"Give all three one of {', '.join(_DTYPES)}. With a q of 16 bits, k and v may also "
            f"be one of {', '.join(_CACHE_DTYPES)}."
        )
    scale, window = q.shape[-1] ** -0.5 if options.scale is None else options.scale, options.window
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ArgumentError(f"scale is {scale!r}\nPass a finite number, or None for 1 / sqrt(dim).")
    if window is not None and not (hasattr(window, "__index__") and window > 0):
        raise ArgumentError(f"window is {window!r}\nPass a positive number of keys, or None.")
    return Problem(
        *(q.shape[1], k.shape[1], q.shape[-1], v.shape[-1], q.dtype, float(scale)),
        causal=bool(options.causal),
        window=window and min(operator.index(window), _WIDEST_WINDOW),
        cache_dtype=k.dtype if is_cache else None,
        page=k.shape[2] if paged else None,
        has_lengths=options.key_lengths is not None,
        packed=packed,
        has_key_starts=has_key_starts,
        score_mod=options.score_mod.formula if options.score_mod else None,
        mask_mod=options.mask_mod.formula if options.mask_mod else None,
    )


def _check_shapes(
    q: Tensor, k: Tensor, v: Tensor, packed: bool, paged: bool, has_key_starts: bool
) -> None:
    dense, end_to_end = "[batch, heads, tokens, dim]", "[tokens, heads, dim]"
    q_form = f"{end_to_end} with cu_seqlens_q" if packed else dense
    k_form, k_rank = (f"{end_to_end} with cu_seqlens_k", 3) if has_key_starts else (dense, 4)
    if paged:
        k_form, k_rank = "[pages, key heads, tokens in a page, dim] with block_table", 4
    ranks = len(q.shape), len(k.shape), len(v.shape)
    if (
        ranks != (4 - packed, k_rank, k_rank)
        or k.shape[:-1] != v.shape[:-1]
        or q.shape[-1] != k.shape[-1]
    ):
        hint = " Packed ones need cu_seqlens_q and cu_seqlens_k." * (3 in ranks and k_rank == 4)
        raise ArgumentError(
            f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}\n"
            f"Pass q as {q_form}, and k and v as {k_form}, with the same heads and tokens in k and "
            f"v, and the same dim in q and k.{hint}"
        )
    heads, kv_heads, dim, v_dim = q.shape[1], k.shape[1], q.shape[-1], v.shape[-1]
    if not heads or not kv_heads or heads % kv_heads:
        raise ArgumentError(
            f"q has {heads} heads and k has {kv_heads}\nGive q a positive multiple of k's heads. "
            f"k is {k_form}."
        )
    if not 0 < min(dim, v_dim) <= max(dim, v_dim) <= _WIDEST_HEAD:
        raise ArgumentError(
            f"the heads of k and v are {dim} and {v_dim} wide\nUse 1 to {_WIDEST_HEAD}."
        )
    if paged and not k.shape[2]:
        raise ArgumentError(
            f"k has the shape {k.shape}, and so a page size of 0\nPass k and v as {k_form}."
        )


def _check_size(what: str, size: int, unit: str) -> None:
    if size > MOST_TOKENS:
        raise ArgumentError(f"{what} {size} {unit}\nPass at most {MOST_TOKENS}.")


def _exactly(name: str, value: Any, dtype: str, shape: Sequence[int | str]) -> Tensor:
    """A string in `shape` names a size that may be anything."""
    tensor = Tensor.of(name, value)
    sizes = zip(tensor.shape, shape, strict=False)
    fits = all(isinstance(wanted, str) or size == wanted for size, wanted in sizes)
    if tensor.dtype != dtype or len(tensor.shape) != len(shape) or not fits:
        raise ArgumentError(
            f"{name} is {tensor.dtype}{list(tensor.shape)}\n"
            f"Pass {dtype}[{', '.join(map(str, shape))}]."
        )
    return tensor


def _integers(name: str, value: Any, *shape: int | str) -> Tensor:
    return _exactly(name, value, "int32", shape)


def _by_rows(tensor: Tensor) -> Tensor:
    """The argument itself if its rows are as `assume_aligned` says, and otherwise a copy."""
    *steps, last = tensor.strides
    dim = tensor.shape[-1]
    fits = last == 1 and all(s >= dim and s % row_alignment(tensor.dtype, dim) == 0 for s in steps)
    return tensor if fits and tensor.is_addressable else tensor.dense()


def _contiguous(tensor: Tensor) -> Tensor:
    """For tables, which are read one element at a time and so may start anywhere."""
    return tensor if tensor.strides == row_major(tensor.shape) else tensor.dense()


def _flat_table(table: Tensor) -> list[Any]:
    table = table if table.strides[1] == 1 and table.strides[0] >= 0 else table.dense()
    (batch, width), stride = table.shape, table.strides[0]
    entries = (batch - 1) * stride + width if batch and width else 0
    _check_size("block_table spans", entries, "entries")
    return [table.view((entries,), (1,)).value, width, stride]


def _cache_scale(name: str, given: Any, cache: Tensor, batch: int) -> tuple[ScaleKind, list[Any]]:
    if given is None:
        return None, []
    if isinstance(given, Real):
        if not math.isfinite(given):
            raise ArgumentError(f"{name} is {given!r}\nPass a finite number.")
        return "number", [float(given)]
    scale, heads, by_keys = Tensor.of(name, given), cache.shape[1], (*cache.shape[:-1], 1)
    count = math.prod(scale.shape)
    if scale.dtype == "float32" and (count == 1 or scale.shape in ((heads,), (batch, heads))):
        return "heads", [_contiguous(scale).view((count,), (1,)).value]
    if scale.dtype == "float32" and scale.shape in (by_keys, by_keys[:3]):
        return "keys", [scale.dense().reshaped(by_keys, like=cache)]
    raise ArgumentError(
        f"{name} is {scale.dtype}{list(scale.shape)}\nPass a number, or float32 of one element, of "
        f"[{heads}] or [{batch}, {heads}] for each head, or of {list(by_keys)} for each key."
    )


def _captured(formula: Formula, value: Any) -> Any:
    tensor = Tensor.of(f"{formula.name}'s captured array", value)
    tensor = tensor if tensor.shape else tensor.view((1,), (1,))
    if formula.is_mask:
        tensor = _contiguous(tensor)
        return tensor.view((*tensor.shape, 1), (*tensor.strides, 1)).value
    return (tensor if tensor.strides[-1] == 1 and tensor.is_addressable else tensor.dense()).value
