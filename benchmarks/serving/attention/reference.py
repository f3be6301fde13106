"""A batch of sequences in each layout that `ops.attention` takes, and NumPy's results for it.

What the op must not depend on is NaN: keys past a length, unused pages, and packed tokens that
belong to no sequence. Unused entries of a block table are -1 or huge.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

import tilegen.language as T
from tilegen import ops

#: Of an element's size plus its array's root mean square, as in `benchmarks.schedules`.
TOLERANCES = {"float16": 0.004, "bfloat16": 0.03, "float32": 2e-5}
_STEP = 1e-5


class NumPy:
    """Stands in for `T`, so that one definition of a mod serves the reference too."""

    if_then_else, min, max, pow = map(staticmethod, (np.where, np.minimum, np.maximum, np.power))

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


@dataclass(frozen=True)
class Batch:
    #: The queries and the keys of each sequence.
    lengths: tuple[tuple[int, int], ...]
    #: Of q: "dense" or "packed".
    queries: str = "dense"
    #: Of k and v: "dense", "padded" with `key_lengths`, "packed", or the tokens in a page.
    keys: str | int = "padded"
    heads: int = 2
    kv_heads: int = 1
    dim: int = 64
    v_dim: int | None = None
    dtype: str = "float16"
    cache_dtype: str | None = None
    #: The cache's scales are a "number", or arrays by "tensor", "head", "sequence" or "key".
    scales: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    #: From `T` or its stand-in, the keywords `score_mod` and `mask_mod`.
    mods: Callable[[Any], dict[str, Any]] = lambda language: {}

    @cached_property
    def sequences(self) -> list[dict[str, np.ndarray]]:
        """Each one's q, k, v and dout as [heads, tokens, dim], and the scales of its k and v."""
        rng, v_dim, found = np.random.default_rng(0), self.v_dim or self.dim, []

        def normal(heads: int, tokens: int, dim: int, dtype: str) -> np.ndarray:
            spread = 30 if dtype == "int8" else 1
            return (rng.standard_normal((heads, tokens, dim)) * spread).astype(dtype)

        for b, (queries, keys) in enumerate(self.lengths):
            own = {"q": normal(self.heads, queries, self.dim, self.dtype)}
            own["dout"] = normal(self.heads, queries, v_dim, self.dtype)
            for name, dim in ("k", self.dim), ("v", v_dim):
                own[name] = normal(self.kv_heads, keys, dim, self.cache_dtype or self.dtype)
                scale = np.ones((self.kv_heads, keys, 1), np.float32)
                if self.scales == "key":
                    scale *= rng.uniform(0.5, 1.5, scale.shape) * self._unit
                elif self.scales:
                    by_head = np.broadcast_to(self._scale(name), (len(self.lengths), self.kv_heads))
                    scale *= by_head[b, :, None, None]
                own[f"{name}_scale"] = scale
            found.append(own)
        return found

    @property
    def _unit(self) -> float:
        return 1 / 30 if self.cache_dtype == "int8" else 1

    def _scale(self, name: str) -> Any:
        base = {"k": -0.75, "v": 1.5}[name] * self._unit
        shape = {"head": (self.kv_heads,), "sequence": (len(self.lengths), self.kv_heads)}
        steps = np.arange(np.prod(shape.get(self.scales, 1))).reshape(shape.get(self.scales, ()))
        return base if self.scales == "number" else np.array(base * (1 + steps / 4), np.float32)

    @cached_property
    def table(self) -> np.ndarray:
        counts = [-(-keys // self.keys) for _, keys in self.lengths]
        pages = iter(np.random.default_rng(1).permutation(sum(counts) + 2))
        table = np.resize(np.int32([-1, 2**31 - 1, -(2**31)]), (len(counts), max(counts) + 1))
        for row, count in zip(table, counts, strict=True):
            row[:count] = [next(pages) for _ in range(count)]
        return table

    def laid_out(self, parts: list[np.ndarray], layout: str | int, filler: float) -> np.ndarray:
        heads, _, dim = parts[0].shape

        def filled(*shape: int) -> np.ndarray:
            is_integer = parts[0].dtype == np.int8
            return np.full((*shape, dim), 127 if is_integer else filler, parts[0].dtype)

        if layout == "packed":
            return np.concatenate([*(part.swapaxes(0, 1) for part in parts), filled(3, heads)])
        if isinstance(layout, int):
            cache = filled(sum(-(-part.shape[1] // layout) for part in parts) + 2, heads, layout)
            for row, part in zip(self.table, parts, strict=True):
                at = np.arange(part.shape[1])
                cache[row[at // layout], :, at % layout] = part.swapaxes(0, 1)
            return cache
        longest = max(part.shape[1] for part in parts) + 5 * (layout == "padded")
        padded = filled(len(parts), heads, longest)
        for row, part in zip(padded, parts, strict=True):
            row[:, : part.shape[1]] = part
        return padded

    def given(self, name: str, filler: float = np.nan) -> np.ndarray:
        layout = self.queries if name in ("q", "dout") else self.keys
        return self.laid_out([each[name] for each in self.sequences], layout, filler)

    def keywords(self) -> dict[str, Any]:
        queries, keys = np.int32(self.lengths).T.copy()
        found = {**self.options, **self.mods(T)}
        if self.queries == "packed":
            found["cu_seqlens_q"] = np.cumsum([0, *queries], dtype=np.int32)
        if self.keys == "packed":
            found["cu_seqlens_k"] = np.cumsum([0, *keys], dtype=np.int32)
        elif self.keys != "dense":
            found["key_lengths"] = keys
        if isinstance(self.keys, int):
            found["block_table"] = self.table
        for name in ("k", "v") if self.scales else ():
            is_by_key = self.scales == "key"
            found[f"{name}_scale"] = self.given(f"{name}_scale") if is_by_key else self._scale(name)
        return found

    def _exact(self, b: int) -> tuple[np.ndarray, ...]:
        """One sequence's result, log-sum-exp and three gradients."""
        own, group, mods = self.sequences[b], self.heads // self.kv_heads, self.mods(NumPy())
        q, dout = own["q"].astype(float), own["dout"].astype(float)
        k, v = ((own[n].astype(float) * own[f"{n}_scale"]).repeat(group, 0) for n in "kv")
        head, query, key = np.ogrid[: self.heads, : q.shape[1], : k.shape[1]]
        ahead = key - query - (k.shape[1] - q.shape[1])
        seen = abs(ahead) < self.options.get("window", np.inf)
        seen = seen & ((ahead <= 0) | (not self.options.get("causal")))
        seen = seen & (mods.get("mask_mod", lambda *_: True)(b, head, query, key) != 0)
        scale, modify = self.options.get("scale", self.dim**-0.5), mods.get("score_mod")
        scores, slope = q @ k.mT * scale, scale
        if modify:
            less, scores, more = (
                modify(scores + d, b, head, query, key) for d in (-_STEP, 0, _STEP)
            )
            slope = scale * np.nan_to_num((more - less) / (2 * _STEP))
        scores = np.where(seen, scores, -np.inf)
        peak = scores.max(2, keepdims=True, initial=-1e30)
        total = (p := np.exp(scores - peak)).sum(2, keepdims=True)
        p /= np.maximum(total, 1e-300)
        # The backward pass is given the result as it was rounded.
        rounded = (p @ v).astype(self.dtype).astype(float)
        ds = p * (dout @ v.mT - (rounded * dout).sum(2, keepdims=True)) * slope
        dk, dv = (sum(x[g::group] for g in range(group)) for x in (ds.mT @ q, p.mT @ dout))
        return p @ v, peak + np.log(total), ds @ k, dk, dv

    def expected(self) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            out, lse, dq, dk, dv = map(
                list, zip(*map(self._exact, range(len(self.lengths))), strict=True)
            )
        lse = self.laid_out(lse, self.queries, -np.inf)[..., 0]
        out, dq = (self.laid_out(parts, self.queries, 0) for parts in (out, dq))
        dk, dv = (self.laid_out(parts, self.keys, 0) for parts in (dk, dv))
        return [out, lse.T if self.queries == "packed" else lse, dq, dk, dv]

    def check(self, *, backward: bool = False) -> float:
        """A wrong element raises. The result is the worst error over its tolerance."""
        inputs, keywords = [self.given(name) for name in "qkv"], self.keywords()
        results = [*ops.attention_forward(*inputs, **keywords)]
        if backward:
            inputs = self.given("q", 9), *inputs[1:], *results, self.given("dout", 9)
            results += ops.attention_backward(*inputs, **keywords)
        rows = zip(("out", "lse", "dq", "dk", "dv"), results, self.expected(), strict=False)
        return max(error(*row, TOLERANCES[self.dtype]) for row in rows)


def error(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    assert actual.shape == expected.shape, f"{name} is {actual.shape}, not {expected.shape}"
    actual, finite = actual.astype(float), np.nan_to_num(expected, neginf=0)
    squares = finite**2 if finite.size else np.zeros(1)
    typical = np.maximum(squares.mean(-1, keepdims=True), squares.mean()) ** 0.5
    with np.errstate(all="ignore"):
        errors = abs(actual - expected) / (tolerance * (abs(finite) + typical))
    errors = np.where(actual == expected, 0, errors)
    if (wrong := ~(errors <= 1)).any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements of {name} are wrong; "
            f"{first} is {actual[first]:.5g}, not {expected[first]:.5g}"
        )
    return float(errors.max(initial=0))
