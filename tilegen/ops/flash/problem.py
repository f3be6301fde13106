"""What an attention kernel has compiled in, and the parameters that follow from it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import tilegen.language as T
from tilegen.hardware.dtypes import DTYPES
from tilegen.ops.arrays import ALIGNMENT_BYTES
from tilegen.ops.flash.formula import Formula

FAST_MATH = {"tl.enable_fast_math": True}
ROWS = T.GemmWarpPolicy.FullRow
#: The running maximum starts finite, so that a masked row never gives inf - inf.
LOWEST = -1e30
#: Of the tokens and the table entries of a ragged batch. Sums of a few stay within 32 bits.
MOST_TOKENS = 1 << 29

#: A cache's scale is a scalar parameter, an array with one for each head, or one for each key.
ScaleKind = Literal["number", "heads", "keys"] | None


class Problem(NamedTuple):
    """The batch, the lengths, the pages, the strides and the cache's scales are read at launch."""

    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    dtype: str
    scale: float
    causal: bool
    window: int | None
    #: The dtype of k and v, if it is not that of q.
    cache_dtype: str | None = None
    #: The tokens in a page, if there is a block table.
    page: int | None = None
    #: Which of `key_lengths`, `cu_seqlens_q` and `cu_seqlens_k` there are.
    has_lengths: bool = False
    packed: bool = False
    has_key_starts: bool = False
    k_scale: ScaleKind = None
    v_scale: ScaleKind = None
    score_mod: Formula | None = None
    mask_mod: Formula | None = None
    #: The rows of the tile that decodes, if any sequence may.
    decoding_rows: int | None = None
    #: Whether a first launch converts the cache's keys and values, for a long prefill.
    widened: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def widths(self) -> tuple[int, int]:
        """The head dims of K's and V's tiles, padded to 16. The padding reads as zeros."""
        return T.ceildiv(self.dim, 16) * 16, T.ceildiv(self.v_dim, 16) * 16

    @property
    def is_ragged(self) -> bool:
        """Whether sequences may end before their tensor does. Anything may follow them then."""
        return self.has_lengths or self.packed or bool(self.page)

    @property
    def is_plain(self) -> bool:
        """Whether it reads nothing but dense q, k and v of one dtype."""
        scaled = self.cache_dtype or self.k_scale or self.v_scale
        return not (self.is_ragged or scaled or self.score_mod or self.mask_mod)

    @property
    def packed_keys(self) -> bool:
        return self.has_key_starts and not self.page

    def reach(self, position: Any, keys: Any) -> tuple[Any, Any]:
        """The first key that the query at a position sees, and the one after the last."""
        first = T.max(position - self.window + 1, 0) if self.window else 0
        ahead = 1 if self.causal else self.window
        return first, T.min(position + ahead, keys) if ahead else keys

    def sees(self, position: Any, key: Any, keys: Any) -> Any:
        """The mask, without `mask_mod`. It hides keys past the end too, since zeros have weight."""
        seen = key <= position if self.causal else key < keys
        if self.window:
            seen = seen & (key > position - self.window)
        return seen & (key < position + self.window) if self.window and not self.causal else seen

    def like_q(self, dim: int) -> tuple[Any, ...]:
        batch, queries = T.dynamic("batch, queries")
        return (queries, self.heads, dim) if self.packed else (batch, self.heads, queries, dim)

    def like_k(self, dim: int) -> tuple[Any, ...]:
        batch, keys, pages = T.dynamic("batch, keys, pages")
        if self.page:
            return pages, self.kv_heads, self.page, dim
        return (keys, self.kv_heads, dim) if self.packed_keys else (batch, self.kv_heads, keys, dim)

    def like_lse(self) -> tuple[Any, ...]:
        """With `queries` last, odd lengths would need a second kernel, for unaligned rows."""
        batch, queries = T.dynamic("batch, queries")
        return 1 if self.packed else batch, self.heads, queries, 1

    def parameters(self) -> dict[str, Any]:
        """The types of the inputs that the forward and the backward pass have in common."""
        batch, cache_dtype = T.dynamic("batch"), self.cache_dtype or self.dtype
        found = {
            "q": strided("q", self.like_q(self.dim), self.dtype),
            "k": strided("k", self.like_k(self.dim), cache_dtype),
            "v": strided("v", self.like_k(self.v_dim), cache_dtype),
        }
        if self.has_lengths:
            found["key_lengths"] = T.Tensor((batch,), "int32")
        if self.page:
            # As one row, a table of any width and stride needs no second kernel.
            found["block_table"] = T.Tensor((T.dynamic("table_entries"),), "int32")
            found["table_width"] = found["table_stride"] = T.int32
        for name, is_given in ("cu_seqlens_q", self.packed), ("cu_seqlens_k", self.has_key_starts):
            if is_given:
                found[name] = T.Tensor((batch + 1,), "int32")
        for name, kind in ("k_scale", self.k_scale), ("v_scale", self.v_scale):
            shape = self.like_k(1) if kind == "keys" else (T.dynamic(f"{name}s"),)
            if kind:
                found[name] = T.float32 if kind == "number" else T.Tensor(shape, "float32")
        for formula in filter(None, (self.score_mod, self.mask_mod)):
            found |= formula.parameters()
        return found

    def kernel(self, **more: Any) -> Callable[[Callable[[Any], Any]], Any]:
        """`T.prim_func` for a macro of one argument, whose attributes are the parameters."""
        types = self.parameters() | more

        def decorate(body: Callable[[Any], Any]) -> Any:
            def main(**parameters: Any) -> Any:
                return body(SimpleNamespace(**parameters))

            names = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in types]
            main.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
            main.__name__, main.__annotations__ = body.__name__, types
            return T.prim_func(main)

        return decorate


def strided(name: str, shape: tuple[Any, ...], dtype: str) -> Any:
    strides = (T.dynamic(f"{name}_stride_{axis}") for axis in range(len(shape) - 1))
    return T.StridedTensor(shape, (*strides, 1), dtype)


def row_alignment(dtype: str, dim: int) -> int:
    """The alignment, in elements, that is assumed of the strides of rows of length `dim`."""
    elements = ALIGNMENT_BYTES // DTYPES[dtype].bytes
    return 1 if dim % elements else elements


def assume_aligned(*tensors: Any) -> None:
    """Spares the compiler a second version of the launch, for rows that are not aligned."""
    for tensor in tensors:
        step = row_alignment(tensor.dtype, tensor.shape[-1])
        for stride in tensor.strides[:-1] if step > 1 else ():
            T.assume(stride % step == 0)
