"""`torch.ops.tilegen.attention`: its shapes for tracing, and its gradients.

An operator takes no function. So a `score_mod` or a `mask_mod` goes in as the text of its formula,
and its captured arrays as further tensors.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

import torch

from tilegen.errors import ArgumentError
from tilegen.ops.flash import backward, forward
from tilegen.ops.flash.arguments import Mod, Options, check
from tilegen.ops.flash.dynamo import traced_mod
from tilegen.ops.flash.formula import parsed

#: Exported programs hold these, so further ones go at the end and have defaults.
_OPTIONS = (
    "bool causal, float? scale, int? window, bool tune, Tensor? key_lengths=None, "
    "Tensor? block_table=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
    "Tensor? k_scales=None, Tensor? v_scales=None, float? k_scale=None, float? v_scale=None, "
    "str? score_mod=None, str? mask_mod=None, Tensor[]? captured=None"
)


def call(
    q: Any, k: Any, v: Any, options: Options, score_mod: Any, mask_mod: Any, tune: bool
) -> Any:
    score_text, for_score = traced_mod("score_mod", score_mod, q)
    mask_text, for_mask = traced_mod("mask_mod", mask_mod, q)
    scales = [options.k_scale, options.v_scale]
    arrays = [each if isinstance(each, torch.Tensor) else None for each in scales]
    numbers = [None if isinstance(each, torch.Tensor) else each for each in scales]
    _refuse_gradients("a tensor that score_mod captures", for_score)
    _refuse_gradients("k_scale or v_scale", [each for each in arrays if each is not None])
    return attention(
        *(q, k, v, bool(options.causal), options.scale, options.window, tune),
        *(options.key_lengths, options.block_table, options.cu_seqlens_q, options.cu_seqlens_k),
        *(*arrays, *numbers, score_text, mask_text, for_score + for_mask or None),
    )[0]


def _refuse_gradients(what: str, tensors: list[Any]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise ArgumentError(
            f"{what} requires a gradient, but attention has only those of q, k and v\n"
            "Use tensor.detach(), or torch.no_grad()."
        )


def _options(given: tuple[Any, ...]) -> Options:
    """PyTorch leaves out the last arguments where they have their defaults."""
    names = [each.split()[1].partition("=")[0] for each in _OPTIONS.split(",")]
    found: dict[str, Any] = dict(zip_longest(names, given))
    captured = iter(found["captured"] or ())
    for name in ("score_mod", "mask_mod"):
        if formula := found[name] and parsed(found[name]):
            found[name] = Mod(formula, [next(captured) for _ in formula.arrays])
    for name in ("k_scale", "v_scale"):
        found[name] = found[name] if found[f"{name}s"] is None else found[f"{name}s"]
    return Options(**{name: found[name] for name in Options._fields})


def _forward(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any]:
    return forward.run(check(q, k, v, _options(options)), tune=options[3])


def _results_like(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any]:
    rows = q.shape[:-1]
    by_head = rows[::-1] if len(rows) == 2 else rows
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(by_head, dtype=torch.float32)


def _backward(q: Any, k: Any, v: Any, *others: Any) -> tuple[Any, Any, Any]:
    saved, options = others[:3], others[3:]
    return backward.run(check(q, k, v, _options(options)), *saved, tune=options[3])


attention = torch.library.custom_op(
    "tilegen::attention",
    _forward,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
)
attention.register_fake(_results_like)
attention_backward = torch.library.custom_op(
    "tilegen::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor)",
)
attention_backward.register_fake(lambda *args: tuple(x.new_empty(x.shape) for x in args[:3]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    """Tables and captured tensors are saved too, so that autograd notices a change in place."""
    ctx.first, ctx.last = inputs[3:7], inputs[13:17]
    ctx.save_for_backward(*inputs[:3], *output, *inputs[7:13], *inputs[17] or ())
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, gradient: Any, _: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    options = *ctx.first, *saved[5:11], *ctx.last, list(saved[11:]) or None
    others = ([None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad[3:])
    return *attention_backward(*saved[:5], gradient, *options), *others


attention.register_autograd(_gradients, setup_context=_save)
