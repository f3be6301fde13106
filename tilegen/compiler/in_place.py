"""Finds which tensors a caller may pass one array for: one that is read, and one that is written.

The code assumes that a tensor which it only reads never changes: it loads it through the read-only
cache, by TMA, and trips ahead. So the runtime gives it a copy. That changes the result only if the
program reads an element after writing it, and a pair for which it may is left to be refused.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilegen.ir.effects import Access, own_accesses
from tilegen.ir.expr import (
    Expr,
    Var,
    const,
    dtype_of,
    same,
    size_of,
    substitute,
    terms,
    variables_in,
)
from tilegen.ir.nodes import Block, Buffer, For, Function, If, Let, Parallel, Stmt, While
from tilegen.ir.walk import blocks

#: Longer definitions stay names, which makes two indices differ at worst.
_LARGEST_DEFINITION = 200
#: With more pairs of accesses than this, two tensors are not compared.
_MOST_PAIRS = 10_000


class _Site(NamedTuple):
    access: Access
    order: int
    #: The statements around it, each with the number of its block that holds it.
    path: tuple[tuple[Stmt, int], ...]


class _Survey:
    def __init__(self, function: Function) -> None:
        self.sites: dict[Buffer, list[_Site]] = defaultdict(list)
        self._names: dict[Var, Expr] = {}
        self._count = 0
        for kernel in function.kernels:
            self._visit(kernel.body, ())

    def _visit(self, block: Block, path: tuple[tuple[Stmt, int], ...]) -> None:
        for stmt in block:
            self._count += 1
            for access in own_accesses(stmt):
                if access.buffer.scope == "global":
                    self.sites[access.buffer].append(_Site(access, self._count, path))
            if isinstance(stmt, Let) and "int" in dtype_of(stmt.var):
                value = substitute(stmt.value, self._names)
                self._names |= {stmt.var: value} if size_of(value) <= _LARGEST_DEFINITION else {}
            for number, inner in enumerate(blocks(stmt)):
                self._visit(inner, (*path, (stmt, number)))

    def may_follow(self, read: _Site, write: _Site) -> bool:
        """Whether the read may come after the write, at the same element."""
        shared = []
        is_later = read.order > write.order
        for (a, side), (b, other) in zip(read.path, write.path, strict=False):
            if a is not b or side != other:
                is_later &= not (a is b and isinstance(a, If))
                break
            shared.append(a)
        loops = [stmt for stmt in shared if isinstance(stmt, For | While)]
        return is_later or not all(self._moves_on(loop, read, write) for loop in loops)

    def _moves_on(self, loop: For | While, read: _Site, write: _Site) -> bool:
        """Whether each trip reads and writes one part, and it is another part on each trip."""
        a, b = read.access.region, write.access.region
        if isinstance(loop, While) or not same(list(a.buffer.shape), list(b.buffer.shape)):
            return False
        pairs = zip(self._corner(read, loop), self._corner(write, loop), strict=True)
        return any(loop.var in variables_in(x) and same(x, y) for x, y in pairs)

    def _corner(self, site: _Site, loop: For) -> Iterator[Expr]:
        """Where the access starts in the first iteration of each loop within that one."""
        around = [stmt for stmt, _ in site.path]
        inside = [s for s in around[around.index(loop) + 1 :] if isinstance(s, For | Parallel)]
        counters = (var for s in inside for var in (s.vars if isinstance(s, Parallel) else [s.var]))
        zeros = {var: const(0, dtype_of(var)) for var in counters}
        for start in site.access.region.starts:
            corner = substitute(substitute(start, self._names), zeros)
            yield sum((term * factor for factor, term in terms(corner)), const(0, dtype_of(corner)))


def replaceable(function: Function) -> dict[Buffer, list[Buffer]]:
    """For each parameter that is written, the inputs that may be the same array."""
    survey = _Survey(function)
    tensors = [param for param in function.params if isinstance(param, Buffer)]
    writes = {t: [site for site in survey.sites[t] if site.access.writes] for t in tensors}

    def can_share(source: Buffer, target: Buffer) -> bool:
        reads = survey.sites[source]
        if source.descriptor or target.descriptor or len(reads) * len(writes[target]) > _MOST_PAIRS:
            return False
        return not any(survey.may_follow(read, write) for read in reads for write in writes[target])

    return {
        target: [source for source in tensors if not writes[source] and can_share(source, target)]
        for target in tensors
        if writes[target]
    }
