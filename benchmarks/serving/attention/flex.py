"""For `make bench`: attention with a `score_mod` or a `mask_mod`, beside FlexAttention and SDPA.

FlexAttention's block mask is made once, outside its time. The op lists its tiles in every call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn import functional

import tilegen.language as T
from benchmarks.cases import OPS
from benchmarks.movement.gpu_cases import WINDOW, documents
from benchmarks.schedules.kernels.attention import CAP
from benchmarks.workloads import Problem, ready
from tilegen import ops


def by_position(attend: Callable[..., torch.Tensor], *tensors: torch.Tensor, **options: Any):
    """Calls an attention that takes heads first, on tensors [batch, position, head, dim]."""
    return attend(*(tensor.transpose(1, 2) for tensor in tensors), **options).transpose(1, 2)


def _mods(variant: str, extra: torch.Tensor, tanh: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        "cap": {
            "score_mod": lambda s, b, h, q, k: CAP * tanh(s / CAP),
            "mask_mod": lambda b, h, q, k: q >= k,
        },
        "bias": {"score_mod": lambda s, b, h, q, k: s + extra[h, q, k]},
        "window": {"mask_mod": lambda b, h, q, k: (q >= k) & (q - k < WINDOW)},
        "documents": {"mask_mod": lambda b, h, q, k: (q >= k) & (extra[b, q] == extra[b, k])},
    }[variant]


def problem(variant: str, batch: int, heads: int, tokens: int, dim: int) -> Problem:
    q, k, v, out = torch.randn(4, batch, tokens, heads, dim).half()
    extra = torch.tensor(documents(batch, tokens)) if variant == "documents" else torch.zeros(1)
    if variant == "bias":
        extra = torch.randn(heads, tokens, tokens).half()
    theirs, expected = _mods(variant, extra, torch.tanh), torch.empty(q.shape)
    places = torch.arange(tokens)[:, None], torch.arange(tokens)
    seen = theirs["mask_mod"](0, 0, *places) if "mask_mod" in theirs else None
    for b, head in product(range(batch), range(heads)):
        scores = q[b, :, head].float() @ k[b, :, head].float().T * dim**-0.5
        scores = theirs.get("score_mod", lambda s, *_: s)(scores, b, head, *places)
        scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
        expected[b, :, head] = scores.softmax(1) @ v[b, :, head].float()

    def flex() -> partial[torch.Tensor]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        options = {"score_mod": theirs.get("score_mod")}
        if seen is not None:
            sizes = batch, None, tokens, tokens
            options["block_mask"] = create_block_mask(theirs["mask_mod"], *sizes, device=q.device)
        attend = torch.compile(flex_attention, dynamic=False) if q.is_cuda else flex_attention
        return partial(by_position, attend, q, k, v, **options)

    ours = ready(by_position, ops.attention, q, k, v, **_mods(variant, extra, T.tanh))
    peers = {("flex", "compiled"): flex, (OPS, "attention"): ours}
    if variant != "cap":
        sdpa, mask = functional.scaled_dot_product_attention, extra[None] if seen is None else seen
        peers["SDPA", "a dense mask"] = ready(by_position, sdpa, q, k, v, attn_mask=mask)
    return Problem([q, k, v, extra, out], out, expected, peers)
