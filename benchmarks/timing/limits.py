"""No estimate may beat the card: the examples, streaming kernels and other compilers' kernels.

The work is counted here from each problem's sizes, and not taken from the model. The operations are
those that the result needs. The bytes are those of all the arguments, less what L2 can hold.
"""

from __future__ import annotations

import importlib.util
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tilegen
from benchmarks.timing import streams
from benchmarks.timing.harness import AbsentError, Selection, build, shared_path, verdict, zeros_for
from examples import (
    attention,
    attention_backward,
    attention_blackwell,
    attention_varlen,
    decoding,
    decoding_mla,
    gemm,
    gemm_block_scaled,
    gemm_fp8,
    gemm_grouped,
    gemm_hopper,
    gemm_int4,
    gemm_split_k,
    gemm_tcgen05,
    rms_norm,
    softmax,
)
from tilegen.hardware.machine import Machine, find_machine

TARGETS = {"A100": "sm_80", "H100": "sm_90a", "H200": "sm_90a", "B200": "sm_100a"}
ALL, HOPPER, BLACKWELL = tuple(TARGETS), ("H100", "H200"), ("B200",)
N = 8192
#: One product of attention, for 2 x 16 heads of dimension 128 over N tokens.
PRODUCT = 2 * 2 * 16 * N * N * 128


class Case(NamedTuple):
    name: str
    #: A `jit` function with its arguments, or a function that gives a tile program.
    factory: Callable[..., Any]
    sizes: tuple[Any, ...] = ()
    flops: float = 0
    #: The width of the MMAs' operands, which sets the peak.
    bits: int = 16
    cards: tuple[str, ...] = ALL
    #: The arguments that are not zeros, and the sizes that are given at run time, by name.
    given: Mapping[str, Any] = {}


def _every(count: int, size: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32) * size


_VARLEN = {"q_starts": _every(3, N), "kv_starts": _every(3, N), "most_queries": N}
_VARLEN |= {"q_rows": 2 * N, "kv_rows": 2 * N}
_LENGTHS = {"lengths": np.full(128, N, np.int32)}
_CUBE, _ATTENTION = (N, N, N), (2, 16, 16, N, N, 128)
CASES = [
    Case("gemm", gemm.matmul, _CUBE, 2 * N**3),
    Case("gemm 128x256", gemm.matmul, (*_CUBE, 128, 256, 64, 3, 256), 2 * N**3),
    Case("gemm, ragged", gemm.matmul, (5000, 3000, 4104), 2 * 5000 * 3000 * 4104),
    Case("gemm, 16 rows", gemm.matmul, (16, 4 * N, 2 * N, 64), 16 * 16 * N * N),
    Case("gemm, short K", gemm.matmul, (2 * N, 2 * N, 64), 8 * 64 * N * N),
    Case("gemm_hopper", gemm_hopper.matmul, _CUBE, 2 * N**3, cards=HOPPER),
    Case("gemm_tcgen05", gemm_tcgen05.matmul, (*_CUBE, True), 2 * N**3, cards=BLACKWELL),
    Case("gemm_fp8", gemm_fp8.matmul_fp8, _CUBE, 2 * N**3, bits=8),
    Case("gemm_block_scaled", gemm_block_scaled.matmul, (*_CUBE, "mxfp8_e4m3"), 2 * N**3, bits=8),
    Case(
        "nvfp4 by hand", gemm_block_scaled.matmul_by_hand, (*_CUBE, "nvfp4"), 2 * N**3, 4, BLACKWELL
    ),
    Case("gemm_int4", gemm_int4.matmul_int4, (64, 4 * N, 2 * N), 64 * 16 * N * N),
    Case("gemm_split_k", gemm_split_k.matmul_split_k, (256, 256, 64 * N, 32), 2 * 256**2 * 64 * N),
    Case(
        "gemm_grouped",
        gemm_grouped.matmul_grouped,
        (8, N, N),
        2 * N**3,
        given={"M": N, "starts": _every(9, N // 8)},
    ),
    Case("attention", attention.attention, _ATTENTION, 2 * PRODUCT),
    Case("attention, causal", attention.attention, (*_ATTENTION, True), PRODUCT),
    Case("attention_backward", attention_backward.attention_backward, _ATTENTION, 5 * PRODUCT),
    Case(
        "attention_blackwell",
        attention_blackwell.attention,
        (2, 16, N, 128),
        2 * PRODUCT,
        cards=BLACKWELL,
    ),
    Case(
        "attention_varlen",
        attention_varlen.attention_varlen,
        (16, 16, 128),
        2 * PRODUCT,
        given=_VARLEN,
    ),
    Case(
        "decoding", decoding.decode, (128, 4, 8, N, 128, 4), 4 * 128 * 32 * N * 128, given=_LENGTHS
    ),
    Case(
        "decoding_mla",
        decoding_mla.decode_mla,
        (128, 128, N, 0.1),
        2 * 128**2 * N * 1088,
        cards=ALL[:3],
        given=_LENGTHS,
    ),
    Case("rms_norm", rms_norm.rms_norm, (4096,), given={"M": 8 * N}),
    Case("softmax", softmax.softmax, (8 * N, 4096)),
    Case("copy", streams.copy, (64, 128)),
    Case("fill", streams.fill),
    Case("add", streams.add),
    Case("transpose", streams.transpose),
    Case("row sums", streams.row_sums),
    Case("gather", streams.gather, given={"order": _every(streams.SIDE, 4099) % streams.SIDE}),
]


class Work(NamedTuple):
    estimate: Any
    flops: float
    bits: int
    bytes: int

    def shares(self, card: Machine) -> tuple[float, float]:
        """Of the tensor cores' peak and of DRAM's bandwidth."""
        narrowest = card.narrowest_float_bits
        peak = card.peak_flops * 16 / max(self.bits, min(narrowest, 8))
        moved, seconds = max(self.bytes - card.l2_bytes, 0), self.estimate.seconds
        return self.flops / peak / seconds, moved / (card.dram_bytes_per_ns * 1e9) / seconds


class Row(NamedTuple):
    name: str
    card: str
    work: Callable[[], Work]

    def __str__(self) -> str:
        return f"{self.name} {self.card}"


def _ours(case: Case, card: str) -> Work:
    function = getattr(case.factory, "func", case.factory)(*case.sizes)
    kernel = build(function, TARGETS[card], getattr(case.factory, "pass_configs", None))
    arguments = zeros_for(kernel, case.given)
    size = sum(each.nbytes for each in arguments if isinstance(each, np.ndarray))
    return Work(kernel.estimate(*arguments, gpu=card), case.flops, case.bits, size)


def _theirs(witnesses: Any, name: str, card: str) -> Work:
    found = witnesses.load(shared_path("witnesses", f"{name}.json"))
    is_map = [isinstance(each, witnesses.TensorMap) for each in found.args]
    args = [
        tilegen.TensorMap(**vars(a)) if m else a for a, m in zip(found.args, is_map, strict=True)
    ]
    shape = found.grid, found.block, found.cluster, found.shared_bytes
    launch, tensors = tilegen.Launch(found.ptx, found.entry, *shape, args), found.tensors
    flops, bits = 0.0, 16
    if "A" in tensors:
        packed = 2 if "e2m1" in found.computes else 1
        flops = 2 * tensors["A"].size * packed * tensors["C"].shape[1]
        bits = 8 * tensors["A"].itemsize // packed
    elif "Q" in tensors:
        flops = 2 * math.prod(tensors["Q"].shape) * tensors["K"].shape[-2]
    size = sum(each.nbytes for each in tensors.values())
    return Work(tilegen.sim.estimate(launch, card), flops, bits, size)


def _witness_rows() -> Iterator[Row]:
    path = shared_path("witnesses", "witness.py")
    spec = importlib.util.spec_from_file_location("witness", path)
    sys.modules[spec.name] = witnesses = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(witnesses)
    for name in witnesses.names(path.parent):
        target = re.findall(r"sm_\w+", name)[0]
        # The only other target is sm_89.
        for card in [card for card in TARGETS if TARGETS[card] == target] or ["L40S"]:
            yield Row(name, card, partial(_theirs, witnesses, name, card))


def rows() -> list[Row]:
    found = [Row(c.name, card, partial(_ours, c, card)) for c in CASES for card in c.cards]
    try:
        return found + list(_witness_rows())
    except AbsentError as reason:
        print(f"Other compilers' kernels are skipped: {reason}.")
        return found


def run(selection: Selection) -> bool:
    print(f"{'Estimates':36}microseconds  of the peak  of DRAM")
    shares, faults = [], 0
    for row in selection.of(rows()):
        try:
            work = row.work()
        except tilegen.Error as error:
            print(f"{row!s:42}FAILED: {str(error).splitlines()[0]}")
            faults += 1
            continue
        shares.append(pair := work.shares(find_machine(row.card)))
        faults += (over := bool(max(*pair, work.estimate.tensor_use) > 1))
        print(
            f"{row!s:38}{work.estimate.seconds * 1e6:10.1f}{pair[0]:13.0%}{pair[1]:9.0%}  "
            f"{'OVER THE LIMIT. ' * over}{work.estimate.limit}"
        )
    peak, bandwidth = (max((pair[n] for pair in shares), default=0) for n in range(2))
    print(
        f"{len(shares)} estimates reach at most {peak:.1%} of the peak and {bandwidth:.1%} of DRAM."
    )
    return verdict(not faults, "every kernel is estimated, and none above the card's limits")
