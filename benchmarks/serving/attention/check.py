"""Layouts, masks and mods against NumPy in the checking simulator, at small ragged sizes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.schedules.request import Request, failure, summary
from benchmarks.serving.attention.reference import Batch

_RNG = np.random.default_rng(2)
_LONGEST, _BATCH, _HEADS = 704, 8, 8
BIAS = _RNG.standard_normal((_HEADS, _LONGEST, _LONGEST)).astype(np.float16)
SLOPES = 2.0 ** -np.arange(3, 3 + _HEADS)
BUCKETS = _RNG.standard_normal(2 * _LONGEST).astype(np.float32)
#: The documents' numbers are in no order.
DOCUMENTS = np.int64([7, 2**40, -3, 5])[
    np.searchsorted([130, 256, 600], np.arange(_LONGEST), "right")
]
PREFIXES = np.int32([150, 0, 7, 300] * 2)
BLOCKS = _RNG.random((_HEADS, _LONGEST // 64, _LONGEST // 64)) < 0.4
DENSE = np.kron(_RNG.integers(3, size=(6, 6)), np.ones((128, 128))) * _RNG.random((768, 768)) > 0.5
DENSE[:128, 128:256] = True

MODS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "cap": lambda T: {"score_mod": lambda s, b, h, q, k: 2 * T.tanh(s / 2)},
    "bias": lambda T: {"score_mod": lambda s, b, h, q, k: s + BIAS[h, q, k]},
    "alibi": lambda T: {"score_mod": lambda s, b, h, q, k: s - SLOPES[h] * T.abs(q - k)},
    "buckets": lambda T: {"score_mod": lambda s, b, h, q, k: -s * BUCKETS[k - q]},
    "huge": lambda T: {
        "score_mod": lambda s, b, h, q, k: T.if_then_else(
            q % 7 == 3, -np.inf, T.if_then_else(k < 135 * (b == 0), -1e9, s)
        )
    },
    "documents": lambda T: {"mask_mod": lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k]},
    "prefix": lambda T: {"mask_mod": lambda b, h, q, k: (k < PREFIXES[b]) | (k <= q - 3)},
    "blocks": lambda T: {"mask_mod": lambda b, h, q, k: BLOCKS[h, q // 64, k // 64]},
    "dense": lambda T: {"mask_mod": lambda b, h, q, k: DENSE[q, k]},
    "sinks": lambda T: {"mask_mod": lambda b, h, q, k: (k < 4) | (k > 200 + 50 * h + q)},
    "dilated": lambda T: {"mask_mod": lambda b, h, q, k: ((q - k) % 3 == 0) & ((k >> 7) & 1 == 0)},
    "both": lambda T: MODS["cap"](T) | MODS["documents"](T),
}

_CAUSAL, _WINDOW = {"causal": True}, {"causal": True, "window": 90}
_PREFILL = Batch(((140, 333), (140, 0), (140, 100)))
_DECODING = Batch(((1, 700), (1, 0), (1, 1), (1, 257)), heads=8, kv_heads=2)
_PACKED = Batch(((5, 5), (0, 9), (270, 300), (7, 0), (130, 64)), "packed", "packed")
_MIXED = Batch(((1, 600), (140, 300), (0, 50), (3, 70), (9, 9), (1, 0)), "packed", 16, heads=4)


def _layouts() -> Iterator[tuple[str, Batch]]:
    for keys in ("padded", 1, 4, 16, 24, 256):
        yield f"prefill-{keys}", replace(_PREFILL, keys=keys, options=_CAUSAL if keys != 16 else {})
        yield f"decoding-{keys}", replace(_DECODING, keys=keys)
    yield "prefill-1000", replace(_PREFILL, keys=1000, dim=40, v_dim=24, options={"window": 70})
    yield "prefill-128-wide", replace(_PREFILL, keys=16, dim=128, heads=1, options=_WINDOW)
    yield "prefill-256-wide", replace(_PREFILL, keys=32, dim=256, heads=1, options=_CAUSAL)
    yield "prefill-float32", replace(_PREFILL, keys=7, dim=18, dtype="float32", heads=1)
    speculative = replace(_DECODING, lengths=((5, 700), (5, 3)), keys=16, options=_WINDOW)
    yield "decoding-5-queries", replace(speculative, dim=128, dtype="bfloat16")
    yield "decoding-120-rows", replace(speculative, heads=24, kv_heads=1, options=_CAUSAL)
    many = tuple((1, n % 5 * 7) for n in range(131))
    yield "decoding-131-sequences", Batch(many, keys=16, dim=32)
    yield "packed", _PACKED
    yield "packed-causal", replace(_PACKED, dim=128, options=_CAUSAL)
    yield "packed-window", replace(_PACKED, kv_heads=2, options={"window": 40})
    yield "packed-131-sequences", Batch(many, "packed", "packed", heads=1, dim=32)
    yield "mixed", replace(_MIXED, options=_CAUSAL)
    yield "mixed-padded", replace(_MIXED, keys="padded", options=_WINDOW)


def _caches() -> Iterator[tuple[str, Batch]]:
    e4m3, paged = "float8_e4m3fn", replace(_DECODING, keys=16, dim=128)
    for scales in ("number", "tensor", "head", "sequence", "key"):
        yield f"fp8-decoding-{scales}", replace(paged, cache_dtype=e4m3, scales=scales)
    yield "fp8-prefill", replace(_PREFILL, keys=16, dim=128, cache_dtype=e4m3, scales="tensor")
    yield "fp8-mixed", replace(_MIXED, cache_dtype="float8_e5m2", scales="key", dtype="bfloat16")
    yield "int8-packed", replace(_PACKED, cache_dtype="int8", scales="head", kv_heads=2)
    # So many heads share these keys that they are widened first.
    wide = {"heads": 8, "cache_dtype": e4m3}
    yield "widened-window", replace(_PREFILL, keys=16, scales="key", options=_WINDOW, **wide)
    yield "widened-padded", replace(_PREFILL, dim=40, v_dim=24, scales="sequence", **wide)
    yield "widened-packed", replace(_PACKED, scales="number", mods=MODS["prefix"], **wide)
    yield "widened-mixed", replace(_MIXED, heads=32, dim=32, cache_dtype="int8", scales="key")


def _mods() -> Iterator[tuple[str, Batch]]:
    dense = Batch(((400, 400),) * 2, keys="dense")
    for name, mods in MODS.items():
        options = _CAUSAL if name in ("documents", "cap") else {}
        yield f"{name}-dense", replace(dense, mods=mods, options=options)
    for name in ("both", "bias", "sinks"):
        yield f"{name}-paged", replace(_PREFILL, keys=16, mods=MODS[name], options=_CAUSAL)
        yield f"{name}-decoding", replace(_DECODING, keys=16, mods=MODS[name])
    yield "both-packed", replace(_PACKED, mods=MODS["both"], options=_WINDOW)
    yield "prefix-mixed", replace(_MIXED, mods=MODS["prefix"])
    yield "blocks-decoding", replace(dense, lengths=((3, 700),), heads=4, mods=MODS["blocks"])


CASES = dict((*_layouts(), *_caches(), *_mods()))


def _row(batch: Batch, target: str, backward: bool) -> tuple[str, bool]:
    try:
        with mock.patch.dict(os.environ, TILEGEN_TARGET=target, TILEGEN_BACKEND="sim"):
            return f"{batch.check(backward=backward):.0%}", True
    except Exception as error:
        return failure(error), False


def run(request: Request) -> bool:
    print(f"{'':44}worst error, of the tolerance")
    rows = []
    for target in request.targets():
        for name, batch in CASES.items():
            has_backward = not batch.cache_dtype and not name.startswith("decoding")
            for label in [name, *[f"{name}, backward"] * has_backward]:
                if request.wants(label):
                    outcome, right = _row(batch, target, label != name)
                    rows.append(right)
                    print(f"{label:35}{target:9}{outcome}")
    return summary(rows, "every element is right, and the checker finds nothing")
