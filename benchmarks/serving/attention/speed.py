"""Each call's estimated time at production sizes, beside that of the plain kernel for its work.

The plain kernels are those of `benchmarks.schedules` and `benchmarks.movement`. An op's time counts
all its launches, and `launches` lists them. Each launch costs an estimated 3.7 microseconds.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tilegen
import tilegen.language as T
from benchmarks.movement import cases as movement
from benchmarks.movement.kernels.waves import offsets
from benchmarks.schedules import cases as schedules
from benchmarks.schedules import signs
from benchmarks.schedules.cases import BLACKWELL, HOPPER
from benchmarks.schedules.kernels.attention import CAP
from benchmarks.schedules.request import Request, failure, summary
from tilegen import ops
from tilegen.runtime.kernel import recorder

WITHIN = 0.1
PLAIN = {**schedules.CASES, **movement.CASES}
BATCH, HEADS, TOKENS, DIM = 2, 16, 8192, 128


class Row(NamedTuple):
    name: str
    call: Callable[[], Any]
    #: On Blackwell, the form of it with FlashAttention-4's tile is taken, if there is one.
    plain: str
    #: Whether the goal applies. If not, the plain kernel does other work, and only gives a scale.
    is_held: bool = True


def zeros(*shape: int, dtype: str = "float16") -> np.ndarray:
    return np.zeros(shape, dtype)


def _paged(q: np.ndarray, lengths: Any, heads: int, page: int, dtype="float16", **options: Any):
    width = -(-max(lengths) // page)
    counts = [-(-length // page) for length in lengths]
    pages = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    table = np.int32([np.pad(own, (0, width - len(own))) for own in pages])
    k = zeros(sum(counts), heads, page, q.shape[-1], dtype=dtype)
    return partial(
        ops.attention, q, k, k, key_lengths=np.int32(lengths), block_table=table, **options
    )


def _serving() -> Iterator[Row]:
    x, whole = zeros(BATCH, HEADS, TOKENS, DIM), [TOKENS] * BATCH
    yield Row("padded", partial(ops.attention, x, x, x, key_lengths=np.int32(whole)), "attention")
    for page, plain in (16, "16-by-pages"), (256, "256-by-pages"), (1, "1-by-elements"):
        yield Row(f"paged-{page}", _paged(x, whole, HEADS, page), f"paged-{plain}")
    yield Row("paged-causal", _paged(x, whole, HEADS, 16, causal=True), "attention-causal")
    fp8 = {"dtype": "float8_e4m3fn", "k_scale": 0.5, "v_scale": 0.5}
    yield Row("paged-fp8", _paged(x, whole, HEADS, 16, **fp8), "paged-16-by-pages")
    for name in ("decoding", "decoding-long", "decoding-64"):
        batch, heads, group, length, dim = PLAIN[name].sizes.values()
        yield Row(
            name, _paged(zeros(batch, heads * group, 1, dim), [length] * batch, heads, 16), name
        )
    # As many keys as "decoding" has, but half of them in one sequence.
    q, even, uneven = zeros(32, 32, 1, DIM), [TOKENS] * 32, [4096] * 30 + [TOKENS * 16, TOKENS]
    yield Row("decoding-uneven", _paged(q, uneven, 8, 16), "decoding")
    packed = partial(_paged, q[:, :, 0], cu_seqlens_q=offsets([1] * 32))
    yield Row("decoding-packed", packed(even, 8, 16), "decoding")
    yield Row("decoding-fp8", _paged(q, even, 8, 16, **fp8), "decoding", False)
    lengths = PLAIN["attention-varlen"].sizes["lengths"]
    x, starts = zeros(sum(lengths), HEADS, DIM), {"cu_seqlens_q": offsets(lengths), "causal": True}
    call = partial(ops.attention, x, x, x, cu_seqlens_k=offsets(lengths), **starts)
    yield Row("varlen", call, "attention-varlen")
    yield Row("varlen-paged", _paged(x, lengths, HEADS, 16, **starts), "attention-varlen")


def _mods() -> Iterator[Row]:
    x, bias = zeros(BATCH, HEADS, TOKENS, DIM), zeros(HEADS, TOKENS, TOKENS)
    one, eight = zeros(BATCH, TOKENS, dtype="int32"), np.int32([np.arange(TOKENS) // 1100] * BATCH)
    saved, slopes = (x, zeros(BATCH, HEADS, TOKENS, dtype="float32"), x), zeros(HEADS, dtype="f")
    forward = partial(partial, ops.attention, x, x, x)
    backward = partial(partial, ops.attention_backward, x, x, x, *saved)

    def cap(score, batch, head, query, key):
        return CAP * T.tanh(score / CAP)

    def documents(ids):
        return lambda b, h, q, k: (q >= k) & (ids[b, q] == ids[b, k])

    yield Row("cap", forward(causal=True, score_mod=cap), "attention-cap")
    yield Row("bias", forward(score_mod=lambda s, b, h, q, k: s + bias[h, q, k]), "attention-bias")
    alibi = forward(causal=True, score_mod=lambda s, b, h, q, k: s + slopes[h] * (k - q))
    yield Row("alibi", alibi, "attention-causal", False)
    yield Row("causal-by-mod", forward(mask_mod=lambda b, h, q, k: q >= k), "attention-causal")
    yield Row("window", forward(causal=True, window=2048), "attention-window")
    window = forward(mask_mod=lambda b, h, q, k: 0 <= q - k < 2048)
    yield Row("window-by-mod", window, "attention-window")
    yield Row("one-document", forward(mask_mod=documents(one)), "attention-documents")
    yield Row("eight-documents", forward(mask_mod=documents(eight)), "attention-documents")
    plain = "backward-128-causal"
    yield Row("backward", backward(), "backward-128")
    yield Row("backward-causal", backward(causal=True), plain)
    yield Row("backward-by-mod", backward(mask_mod=lambda b, h, q, k: q >= k), plain)
    yield Row("backward-cap", backward(causal=True, score_mod=cap), plain, False)
    yield Row("backward-documents", backward(mask_mod=documents(eight)), plain)
    x, starts = zeros(BATCH * TOKENS, HEADS, DIM), offsets([TOKENS] * BATCH)
    saved = x, zeros(HEADS, BATCH * TOKENS, dtype="float32"), x
    packed = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "causal": True}
    yield Row("backward-packed", partial(ops.attention_backward, x, x, x, *saved, **packed), plain)


class _Launching(Exception):
    """Carries a kernel and its arguments out of an op, which then runs nothing."""


def launch_of(call: Callable[[], Any], target: str) -> tuple[tilegen.Kernel, tuple[Any, ...]]:
    def intercept(kernel: tilegen.Kernel, arguments: tuple[Any, ...]) -> None:
        raise _Launching(kernel, arguments)

    token = recorder.set(intercept)
    try:
        with mock.patch.dict(os.environ, TILEGEN_TARGET=target), warnings.catch_warnings():
            warnings.simplefilter("ignore", tilegen.PerformanceWarning)
            call()
    except _Launching as launching:
        return launching.args
    finally:
        recorder.reset(token)
    raise AssertionError("the op launched nothing")


@cache
def plain_seconds(name: str, target: str) -> float:
    case = PLAIN.get(f"{name}-tall" if target == BLACKWELL else name, PLAIN[name])
    return case.estimate(case.compile(target)).seconds


def _report(row: Row, target: str) -> bool:
    kernel, arguments = launch_of(row.call, target)
    found, plain = kernel.estimate(*arguments), plain_seconds(row.plain, target)
    spills, notes = kernel.resources.spill_bytes, signs.ptxas_notes(kernel)
    over = found.seconds / plain - 1
    met = not (spills or notes) and (over <= WITHIN or not row.is_held)
    verdict = "MISSED" if not met else "met" if row.is_held else "-"
    launches = " + ".join(f"{each.seconds * 1e6:.0f}" for each in found.launches or ())
    print(
        f"{row.name:22}{found.seconds * 1e6:8.1f}{plain * 1e6:8.1f}{over:+8.1%}{spills:8}"
        f"{','.join(notes) or '-':>7}  {verdict:8}"
        f"{row.plain:22}{launches}"
    )
    return met


def rows() -> list[Row]:
    return [*_serving(), *_mods()]


def run(request: Request) -> bool:
    results = []
    for target in request.targets([HOPPER, BLACKWELL]):
        print(f"\n{f'{target}, microseconds':22}      op   plain    over  spills  notes", end="")
        print(f"{'':10}{'plain kernel':22}launches")
        for row in (row for row in rows() if request.wants(row.name)):
            try:
                results.append(_report(row, target))
            except Exception as error:
                print(f"{row.name:22}{failure(error)}")
                results.append(False)
    return summary(results, f"no spill, and at most {WITHIN:.0%} longer than the plain kernel")
