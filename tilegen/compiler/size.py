"""Refuses a function that is too large before its passes have spent minutes on it.

Only a function that repeats its lines, by macros or by loops over lists, can be that large. So a
sample with the first few statements from each line is compiled, and each line's CUDA is multiplied.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from tilegen.errors import CompileError
from tilegen.ir.expr import Var, variables_in
from tilegen.ir.limits import MOST_CUDA_BYTES, check_cuda, check_kernel
from tilegen.ir.nodes import Block, Function, Gemm, If, Intrinsic, Kernel, Let, Stmt, Store
from tilegen.ir.walk import bound_by, expressions, map_blocks, walk

_SAMPLES = 3
#: More CUDA than one statement makes, which says whether a function needs a closer look.
_BYTES_OF_GEMM, _BYTES_OF_OTHERS = 128 << 10, 8 << 10


def check_size(function: Function, to_cuda: Callable[[Function], str]) -> None:
    preludes = sum(map(len, {kernel.prelude for kernel in function.kernels}))
    check_cuda(preludes, function.span)
    every = list(_parts(function))
    most = sum(_BYTES_OF_GEMM if isinstance(part, Gemm) else _BYTES_OF_OTHERS for part in every)
    if preludes + most <= MOST_CUDA_BYTES:
        return
    for kernel in function.kernels:
        check_kernel(kernel, tuple(_unconditional(kernel.body)))
    sample = _Sampler(function).function()
    counts, sampled = (Counter(map(_line, parts)) for parts in (every, _parts(sample)))
    if 2 * sampled.total() > counts.total():
        return
    sizes: Counter[int] = Counter()
    with suppress(CompileError):  # A sample need not be a valid program.
        sizes = _bytes_by_line(to_cuda(sample))
    scaled = {line: sizes[line] * counts[line] // sampled[line] for line in sampled}
    worst = max(scaled, key=scaled.__getitem__)
    span = next(part.span for part in every if _line(part) == worst)
    check_cuda(preludes + sum(scaled.values()), span)


def _parts(function: Function) -> Iterator[Kernel | Stmt]:
    for kernel in function.kernels:
        yield kernel
        yield from walk(kernel.body)


def _line(part: Kernel | Stmt) -> int:
    return part.span.line if part.span else 0


def _unconditional(block: Block) -> Iterator[Stmt]:
    """What no simplification can remove."""
    for stmt in block:
        if not isinstance(stmt, If | Let):
            yield stmt if isinstance(stmt, Store | Intrinsic) else map_blocks(stmt, _unconditional)


def _bytes_by_line(cuda: str) -> Counter[int]:
    """Arrays are declared and set up ahead of the statements, so each line has a share of that."""
    sizes: Counter[int] = Counter()
    head, *pieces = re.split(r'^(?=#line \d+ ")', cuda, flags=re.MULTILINE)
    for piece in pieces:
        sizes[int(piece.split(maxsplit=2)[1])] += len(piece)
    ahead = re.findall(r"^  (?:alignas.*|\w+\[\d\] = 0;)\n", head + "".join(pieces[:1]), re.M)
    shared, total = sum(map(len, ahead)), sizes.total()
    return Counter({line: size + size * shared // total for line, size in sizes.items()})


class _Sampler:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._seen: Counter[object] = Counter()
        #: The variables whose statements were left out.
        self._lost: set[Var] = set()

    def _is_wanted(self, part: Kernel | Stmt) -> bool:
        self._seen[part.span, type(part)] += 1
        return self._seen[part.span, type(part)] <= _SAMPLES

    def function(self) -> Function:
        kernels = filter(self._is_wanted, self._function.kernels)
        kept = (replace(kernel, body=tuple(self._block(kernel.body))) for kernel in kernels)
        return replace(self._function, kernels=tuple(kept))

    def _block(self, block: Iterable[Stmt]) -> Iterator[Stmt]:
        for stmt in block:
            used = map(variables_in, expressions(stmt))
            if self._is_wanted(stmt) and all(map(self._lost.isdisjoint, used)):
                yield map_blocks(stmt, self._block)
            else:
                self._lost.update(bound_by(stmt))
