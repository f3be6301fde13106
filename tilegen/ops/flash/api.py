"""`attention`, `attention_forward` and `attention_backward`.

`torch.compile` traces `attention`, so it asks only what that can answer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegen.ops.flash import backward, forward
from tilegen.ops.flash.arguments import Options, check
from tilegen.ops.flash.tracing import mod_of
from tilegen.ops.routing import are_numbers, is_for_pytorch, refuse_gradients


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    tune: bool = False,
    key_lengths: Any = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` on [batch, heads, tokens, dim]; k and v may have fewer heads.

    The last query is aligned with the last key. `causal` hides the keys after a query, and `window`
    those that many places from it or more. A query that sees no key gives zeros.

    `key_lengths` says how many keys each sequence has. With `block_table`, k and v are
    [pages, key heads, tokens in a page, dim], and with `cu_seqlens_q` or `cu_seqlens_k` those
    tensors are [tokens, heads, dim]. `max_seqlen_q` and `max_seqlen_k` are FlashAttention's, and
    are not needed. `k_scale` and `v_scale` multiply a cache of 8 bits.
    `score_mod(score, batch, head, query, key)` and `mask_mod(batch, head, query, key)` are
    FlexAttention's, written with `tilegen.language`.
    """
    tables = key_lengths, block_table, cu_seqlens_q, cu_seqlens_k
    options = Options(causal, scale, window, *tables, k_scale, v_scale)
    tensors = [q, k, v, *(table for table in tables if table is not None)]
    tensors += [each for each in (k_scale, v_scale) if each is not None and not are_numbers(each)]
    plain = (scale is None or are_numbers(scale)) and (window is None or isinstance(window, int))
    if is_for_pytorch(tensors) and plain:
        from tilegen.ops.flash import pytorch

        return pytorch.call(q, k, v, options, score_mod, mask_mod, bool(tune))
    options = _with_mods(options, score_mod, mask_mod)
    result = forward.run(check(q, k, v, options), tune=tune)[0]
    captured = options.score_mod.arrays if options.score_mod else ()
    refuse_gradients("attention", [*tensors, *captured], " and Python numbers")
    return result


def attention_forward(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    tune: bool = False,
    key_lengths: Any = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> tuple[Any, Any]:
    """`attention`, and each query's log-sum-exp of its scores, for `attention_backward`."""
    tables = key_lengths, block_table, cu_seqlens_q, cu_seqlens_k
    options = Options(causal, scale, window, *tables, k_scale, v_scale)
    return forward.run(check(q, k, v, _with_mods(options, score_mod, mask_mod)), tune=tune)


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    dout: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    tune: bool = False,
    key_lengths: Any = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v, from `attention_forward`'s results and the gradient of `out`."""
    options = Options(causal, scale, window, key_lengths, block_table, cu_seqlens_q, cu_seqlens_k)
    call = check(q, k, v, _with_mods(options, score_mod, mask_mod))
    return backward.run(call, out, lse, dout, tune=tune)


def _with_mods(options: Options, score_mod: Any, mask_mod: Any) -> Options:
    return options._replace(
        score_mod=mod_of("score_mod", score_mod), mask_mod=mod_of("mask_mod", mask_mod)
    )
