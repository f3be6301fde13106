"""What a kernel's code and estimate show of its schedule, whichever pass made it."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from typing import Any

import tilegen
from tilegen.ir.effects import independent
from tilegen.ir.nodes import Function, Gemm
from tilegen.ir.walk import find

#: A product that starts within this many cycles of another's end was issued before that end.
_NO_GAP_CYCLES = 16


def ptxas_notes(kernel: tilegen.Kernel) -> list[str]:
    return sorted(set(re.findall(r"\((C75\d\d)\)", kernel.explain())))


def roles(estimate: Any) -> list[str]:
    return list(dict.fromkeys(row.role for row in estimate.rows))


def is_limited_by_a_unit(estimate: Any) -> bool:
    return re.search("(^The|on those the) limit is (?!the launch)", estimate.limit) is not None


def has_issuer(estimate: Any) -> bool:
    """Whether the warps that issue tcgen05's MMAs leave the reading of the results to others."""

    def roles_with(pattern: str) -> set[str]:
        return {row.role for row in estimate.rows if re.search(pattern, " ".join(row.opcodes))}

    issuers = roles_with(r"UTC\w*MMA")
    return bool(issuers) and issuers.isdisjoint(roles_with("LDTM"))


def has_block_pair(kernel: tilegen.Kernel) -> bool:
    return "tcgen05.mma.cta_group::2" in kernel.ptx


def has_tmem_operand(kernel: tilegen.Kernel) -> bool:
    """An address in brackets, where the descriptor of A would be, is one of tensor memory."""
    return re.search(r"tcgen05\.mma\S*\s+\[[^]]+\],\s*\[", kernel.ptx) is not None


def _lane(estimate: Any, name: str) -> list[Any]:
    return sorted((bar for bar in estimate.timeline if bar.lane == name), key=lambda bar: bar.start)


def exponentials_under_mma(estimate: Any) -> float | None:
    """The share of MUFU's time in the steady loop for which the tensor cores work too."""
    if not (mufu := _lane(estimate, "MUFU")):
        return None
    pairs = itertools.product(mufu, _lane(estimate, "tensor cores"))
    both = sum(max(0, min(a.stop, b.stop) - max(a.start, b.start)) for a, b in pairs)
    return both / sum(bar.stop - bar.start for bar in mufu)


def products_overlap(estimate: Any, function: Function) -> bool:
    """Whether some product mostly follows one that is independent of it with no gap."""
    gemms = (gemm for kernel in function.kernels for gemm in find(kernel.body, Gemm))
    by_line = {gemm.span.line: gemm for gemm in gemms}
    gapless = defaultdict(list)
    for before, after in itertools.pairwise(_lane(estimate, "tensor cores")):
        pair = tuple(bar.span and by_line.get(bar.span.line) for bar in (before, after))
        if all(pair) and independent(*pair):
            gapless[pair].append(after.start - before.stop < _NO_GAP_CYCLES)
    return any(2 * sum(each) > len(each) for each in gapless.values())
