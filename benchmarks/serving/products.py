"""The serving products beside plain kernels, by the timing model's estimates. Needs no GPU.

    python -m benchmarks.serving.products [PART ...] [--target TARGET] [--only PATTERN]

| Part | What it shows |
|---|---|
| speed | Each op's estimated time, with all its launches, beside that of its plain kernel |
| check | Each agrees with NumPy in the checking simulator, at small ragged sizes |
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tilegen
from benchmarks.movement.cases import CASES as MOVEMENT
from benchmarks.schedules.cases import BLACKWELL, HOPPER
from benchmarks.schedules.cases import CASES as SCHEDULES
from benchmarks.schedules.request import Request, failure, parser_for, run_parts, summary
from benchmarks.serving import product_checks
from tilegen import ops
from tilegen.hardware.machine import find_machine
from tilegen.runtime.kernel import recorder

#: An op may take so much longer than its plain kernel.
WITHIN = 0.1
FP8, BLOCK = product_checks.FP8, product_checks.BLOCK
PLAIN = SCHEDULES | MOVEMENT


class Row(NamedTuple):
    call: Callable[[], Any]
    #: The useful operations, and the bytes that must come from DRAM.
    flops: float
    size_bytes: float
    #: A case of `benchmarks.movement` or `benchmarks.schedules`, and the sizes that it takes here.
    plain: str | None
    sizes: dict[str, Any]


class _Captured(Exception):
    pass


def captured(call: Callable[[], Any]) -> tuple[tilegen.Kernel, tuple[Any, ...]]:
    """The kernel that a call of an op would run, and its arguments."""

    def record(kernel: tilegen.Kernel, arguments: tuple[Any, ...]) -> None:
        raise _Captured(kernel, arguments)

    token = recorder.set(record)
    try:
        call()
    except _Captured as found:
        return found.args
    finally:
        recorder.reset(token)
    raise ValueError("the call ran no kernel")


def _zeros(*shape: int, dtype: str = "float16") -> np.ndarray:
    return np.zeros(shape, dtype)


def _shuffled(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(np.prod(shape)).astype(np.int32).reshape(shape)


def _routed(rows: int, groups: int) -> tuple[int, ...]:
    rng = np.random.default_rng(0)
    return tuple(rng.multinomial(rows, rng.dirichlet([4] * groups)).tolist())


def _grouped(sizes: Sequence[int], N: int, K: int, plain: str | None, kind: str = "") -> Row:
    rows, groups, dtype, options = sum(sizes), len(sizes), FP8 if "fp8" in kind else "float16", {}
    a, b = _zeros(rows, K, dtype=dtype), _zeros(groups, N, K, dtype=dtype).mT
    b = b if kind else _zeros(groups, K, N)
    if "blocks" in kind:
        options["scale_a"] = _zeros(rows, K // BLOCK, dtype="f4")
        options["scale_b"] = _zeros(groups, N // BLOCK, K // BLOCK, dtype="f4").mT
    elif "fp8" in kind:
        options = {"scale_a": _zeros(rows, dtype="f4"), "scale_b": _zeros(groups, N, dtype="f4")}
    options |= {name: _shuffled(rows) for name in ("gather", "scatter") if name in kind}
    theirs = {"lengths": tuple(sizes)} if plain == "gemm-grouped" else {"M": rows}
    return Row(
        lambda: ops.grouped_gemm(a, b, np.int32(sizes), **options),
        2 * rows * N * K,
        np.count_nonzero(sizes) * b[0].nbytes + a.nbytes,
        plain,
        theirs | {"N": N, "K": K},
    )


def _quantized(M: int, N: int, K: int, plain: str) -> Row:
    bits, group, dtype = (8, 64, "bfloat16") if "int8" in plain else (4, 128, "float16")
    codes = _zeros(N, K * bits // 8, dtype="int8" if bits == 8 else "uint8")
    tensors = [_zeros(M, K, dtype=dtype), codes, _zeros(K // group, N, dtype=dtype).T]
    tensors += [_zeros(K // group, N, dtype="uint8").T] * ("gptq" in plain)
    size = sum(tensor.nbytes for tensor in tensors)
    sizes = {"M": M, "N": N, "K": K}
    return Row(lambda: ops.quantized_gemm(*tensors), 2 * M * N * K, size, plain, sizes)


def _mla(lengths: Sequence[int], heads: int, page: int = 64) -> Row:
    """The plain kernel has no pages, and gives every sequence the average length."""
    batch, tokens = len(lengths), sum(lengths)
    table = _shuffled(batch, -(-max(lengths) // page))
    q, cache = _zeros(batch, heads, 1, 576), _zeros(table.size, page, 576)
    return Row(
        lambda: ops.mla_decode(q, cache, key_lengths=np.int32(lengths), block_table=table),
        2 * heads * tokens * (576 + 512),
        2 * 576 * tokens,
        f"mla-{heads}",
        {"batch": batch, "tokens": tokens // batch},
    )


_SIXTEEN = MOVEMENT["gemm-grouped"].sizes["lengths"]
ROWS: dict[str, Callable[[], Row]] = {
    "grouped-16": lambda: _grouped(_SIXTEEN, 4096, 1024, "gemm-grouped"),
    "grouped-16-gathered": lambda: _grouped(_SIXTEEN, 4096, 1024, "gemm-grouped", "gather"),
    "grouped-16-scattered": lambda: _grouped(_SIXTEEN, 4096, 1024, "gemm-grouped", "scatter"),
    "grouped-128": lambda: _grouped(_routed(16384, 128), 1536, 2048, "gemm-grouped"),
    "grouped-8-decoding": lambda: _grouped(_routed(32, 8), 14336, 4096, "gemm-grouped"),
    "grouped-256-decoding": lambda: _grouped(_routed(256, 256), 1536, 2048, "gemm-grouped"),
    "grouped-fp8": lambda: _grouped([1024] * 8, 4096, 4096, "gemm-scaled", "fp8"),
    "grouped-fp8-blocks": lambda: _grouped([1024] * 8, 4096, 4096, "gemm-scaled", "fp8 blocks"),
    "grouped-fp8-decoding": lambda: _grouped(
        _routed(64, 256), 4096, 7168, None, "fp8 blocks gather"
    ),
    "int4": lambda: _quantized(4096, 8192, 8192, "int4"),
    "int4-zeros": lambda: _quantized(2048, 8192, 4096, "gptq"),
    "int8": lambda: _quantized(2048, 8192, 4096, "int8-weights"),
    "int4-16-rows": lambda: _quantized(16, 53248, 16384, "int4-16-rows"),
    "int4-zeros-16-rows": lambda: _quantized(16, 53248, 16384, "gptq-16-rows"),
    "int8-16-rows": lambda: _quantized(16, 53248, 16384, "int8-weights-16-rows"),
    "int4-1-row-small": lambda: _quantized(1, 4096, 4096, "int4-16-rows"),
    "mla-128": lambda: _mla([4096] * 128, 128),
    "mla-16": lambda: _mla([4096] * 128, 16),
    "mla-128-pages-of-16": lambda: _mla([4096] * 64, 128, 16),
    "mla-16-uneven": lambda: _mla(_routed(128 * 4096, 128), 16),
    "mla-128-one-sequence": lambda: _mla([32768], 128),
}


@contextmanager
def _on(target: str) -> Iterator[None]:
    """Spills are reported with the rows."""
    variables = {"TILEGEN_TARGET": target, "TILEGEN_BACKEND": "sim"}
    with mock.patch.dict(os.environ, variables), warnings.catch_warnings():
        warnings.simplefilter("ignore", tilegen.PerformanceWarning)
        yield


def _timed(row: Row, target: str) -> tuple[str, bool]:
    kernel, arguments = captured(row.call)
    ours, spills = kernel.estimate(*arguments), kernel.resources.spill_bytes
    dram = row.size_bytes / ours.seconds / find_machine(ours.gpu).dram_bytes_per_ns / 1e9
    peak = ours.tensor_use * row.flops / ours.flops
    text, met = f"{ours.seconds * 1e6:9.1f}{peak:7.0%}{dram:7.0%}{spills:8}", not spills
    if row.plain:
        case = PLAIN[row.plain]
        plain = case.compile(target, **row.sizes)
        theirs = plain.estimate(*case.arguments(plain, **row.sizes)).seconds
        over = ours.seconds / theirs - 1
        text, met = f"{text}{theirs * 1e6:9.1f}{over:+8.1%}  {row.plain}", met and over <= WITHIN
    return text + "  MISSED" * (not met), met


def _outcomes(
    request: Request, target: str, names: Any, run: Callable[[str], tuple[str, bool]]
) -> Iterator[bool]:
    for name in filter(request.wants, names):
        try:
            with _on(target):
                text, met = run(name)
        except Exception as error:
            text, met = failure(error), False
        print(f"{name:24}{target:8}{text}")
        yield met


def speed(request: Request) -> bool:
    """Estimated microseconds, and the shares of the tensor cores' peak and of DRAM's bandwidth."""
    print(f"{'':32}{'op':>9}{'peak':>7}{'DRAM':>7}{'spills':>8}{'plain':>9}{'longer':>8}")
    rows: list[bool] = []
    for target in request.targets([HOPPER, BLACKWELL]):
        rows += _outcomes(request, target, ROWS, lambda name, t=target: _timed(ROWS[name](), t))
    return summary(rows, f"each op is within {WITHIN:.0%} of its plain kernel, with no spills")


def check(request: Request) -> bool:
    """Each op against NumPy in the checking simulator."""

    def run(name: str) -> tuple[str, bool]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", tilegen.PerformanceWarning)
            product_checks.CASES[name]()
        return "; ".join(["right", *(str(each.message) for each in caught)]), True

    rows: list[bool] = []
    for target in request.targets():
        rows += _outcomes(request, target, product_checks.CASES, run)
    return summary(rows, "every element is right, and the checker finds nothing")


def main(arguments: list[str] | None = None) -> int:
    parts: dict[str, Any] = {
        part.__name__: SimpleNamespace(run=part, __doc__=part.__doc__) for part in (speed, check)
    }
    options = parser_for(sys.modules[__name__], parts).parse_args(arguments)
    return run_parts(parts, options.parts, Request(options.target, options.only))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
