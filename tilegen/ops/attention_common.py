"""What the attention kernels share: the problem, its mask, and the online softmax."""

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import Any, NamedTuple, no_type_check

import tilegen.language as T
from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.ops.arrays import ALIGNMENT_BYTES, Tensor

FAST_MATH = {"tl.enable_fast_math": True}
ROWS = T.GemmWarpPolicy.FullRow
#: The running maximum starts finite, so that a masked row never gives inf - inf.
LOWEST = -1e30
_DTYPES = ("float16", "bfloat16", "float32")
_WIDEST_HEAD = 256


class Problem(NamedTuple):
    """What is compiled in. The batch, the lengths and the strides are read at each launch."""

    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    dtype: str
    scale: float
    causal: bool
    window: int | None
    #: Compiled in only for decoding.
    queries: int | None = None

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def widths(self) -> tuple[int, int]:
        """The head dims of K's and V's tiles, padded to 16. The padding reads as zeros."""
        return T.ceildiv(self.dim, 16) * 16, T.ceildiv(self.v_dim, 16) * 16

    def step(self, dim: int) -> int:
        """The alignment, in elements, that is assumed of the strides of rows of length `dim`."""
        elements = ALIGNMENT_BYTES // DTYPES[self.dtype].bytes
        return 1 if dim % elements else elements

    def tensor(self, name: str, batch: Any, heads: int, tokens: Any, dim: int) -> Any:
        strides = T.dynamic(f"{name}_batch, {name}_head, {name}_token")
        return T.StridedTensor((batch, heads, tokens, dim), (*strides, 1), self.dtype)

    def per_query(self, batch: Any, queries: Any) -> tuple[Any, ...]:
        """The shape of LSE. With `queries` last, odd lengths would need an unaligned kernel."""
        return batch, self.heads, queries, 1

    def assume_aligned(self, *tensors: Any) -> None:
        """Spares the compiler a second version of the launch, for rows that are not aligned."""
        for tensor in tensors:
            for stride in tensor.strides[:-1] if (step := self.step(tensor.shape[-1])) > 1 else ():
                T.assume(stride % step == 0)

    def usable(self, tensor: Tensor) -> Any:
        """The argument itself if it meets those assumptions, and otherwise a copy."""
        *steps, last = tensor.strides
        dim = tensor.shape[-1]
        fits = last == 1 and all(s >= dim and s % self.step(dim) == 0 for s in steps)
        return (tensor if fits and tensor.is_addressable else tensor.dense()).value

    def reach(self, position: Any, keys: Any) -> tuple[Any, Any]:
        """The first key that the query at a position sees, and the one after the last."""
        first = T.max(position - self.window + 1, 0) if self.window else 0
        ahead = 1 if self.causal else self.window
        return first, T.min(position + ahead, keys) if ahead else keys

    def sees(self, position: Any, key: Any, keys: Any) -> Any:
        """The mask. It hides keys past the end too: they read as zero, which has weight."""
        seen = key <= position if self.causal else key < keys
        if self.window:
            seen = seen & (key > position - self.window)
        return seen & (key < position + self.window) if self.window and not self.causal else seen


def problem_of(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: Any, window: Any) -> Problem:
    ranks = len(q.shape) == len(k.shape) == len(v.shape) == 4
    if not ranks or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        raise ArgumentError(
            f"q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}\n"
            "Pass [batch, heads, tokens, dim], with one batch, the same heads and tokens in k and "
            "v, and the same dim in q and k."
        )
    heads, kv_heads, dim, v_dim = q.shape[1], k.shape[1], q.shape[3], v.shape[3]
    if not heads or not kv_heads or heads % kv_heads:
        raise ArgumentError(
            f"q has {heads} heads and k has {kv_heads}\nGive q a positive multiple of k's heads."
        )
    if not 0 < min(dim, v_dim) <= max(dim, v_dim) <= _WIDEST_HEAD:
        raise ArgumentError(f"the heads are {dim} and {v_dim} wide\nUse 1 to {_WIDEST_HEAD}.")
    if q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ArgumentError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}\n"
            f"Give all three one of {', '.join(_DTYPES)}."
        )
    scale = dim**-0.5 if scale is None else scale
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ArgumentError(f"scale is {scale!r}\nPass a finite number, or None for 1 / sqrt(dim).")
    if window is not None and not (hasattr(window, "__index__") and window > 0):
        raise ArgumentError(f"window is {window!r}\nPass a positive number of keys, or None.")
    # No sequence is longer, and positions must not overflow when it is added to them.
    window = window and min(operator.index(window), 1 << 30)
    return Problem(heads, kv_heads, dim, v_dim, q.dtype, float(scale), bool(causal), window)


@T.macro
@no_type_check
def attend(p, q, K, V, b, kv_head, position, start, stop, block_N, stages, threads):
    """Flash attention of the query tile `q` over the key tiles from `start` to `stop`.

    `position(i)` is row i's place in the key sequence, for the mask. Returns the output tile and
    each row's log-sum-exp (LSE).
    """
    rows, keys, (width, v_width) = q.shape[0], K.shape[2], p.widths
    # Where each warp owns whole rows, the weights go from one product to the next in registers.
    by_rows = rows * 32 >= threads * 16
    policy = ROWS if by_rows else T.GemmWarpPolicy.Square
    k = T.alloc_shared((block_N, width), p.dtype)
    v = T.alloc_shared((block_N, v_width), p.dtype)
    scores = T.alloc_fragment((rows, block_N), "float32")
    weights = (T.alloc_fragment if by_rows else T.alloc_shared)((rows, block_N), p.dtype)
    out = T.alloc_fragment((rows, v_width), "float32")
    peak = T.alloc_fragment((rows,), "float32")
    shrink = T.alloc_fragment((rows,), "float32")
    total = T.alloc_fragment((rows,), "float32")
    # A positive scale keeps the order of the scores, so it can wait for the exponential's FMA.
    early, late = (None, p.scale) if p.scale > 0 else (p.scale, 1.0)
    exponent = late * math.log2(math.e)

    T.fill(peak, LOWEST)
    T.clear(total)
    T.clear(out)
    for step in T.Pipelined(start, stop, num_stages=stages):
        T.copy(K[b, kv_head, step * block_N, 0], k)
        T.gemm(q, k, scores, transpose_B=True, clear_accum=True, policy=policy)
        for i, j in T.Parallel(rows, block_N):
            seen = p.sees(position(i), step * block_N + j, keys)
            score = scores[i, j] if early is None else scores[i, j] * early
            scores[i, j] = T.if_then_else(seen, score, -T.infinity("float32"))

        T.copy(peak, shrink)
        T.reduce_max(scores, peak, dim=1, clear=False)
        for i in T.Parallel(rows):
            shrink[i] = T.exp2((shrink[i] - peak[i]) * exponent)
            total[i] *= shrink[i]
        for i, j in T.Parallel(rows, block_N):
            scores[i, j] = T.exp2(scores[i, j] * exponent - peak[i] * exponent)
        T.reduce_sum(scores, total, dim=1, clear=False)
        T.copy(scores, weights)

        for i, j in T.Parallel(rows, v_width):
            out[i, j] *= shrink[i]
        T.copy(V[b, kv_head, step * block_N, 0], v)
        T.gemm(weights, v, out, policy=policy)

    for i in T.Parallel(rows):
        shrink[i] = T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
        total[i] = peak[i] * late + T.log(total[i])
    for i, j in T.Parallel(rows, v_width):
        out[i, j] *= shrink[i]
    return out, total
