"""Walking and rewriting a block while knowing which threads run each statement."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from tilegen.hardware.targets import Threads
from tilegen.ir.nodes import Block, For, Stmt, While
from tilegen.ir.walk import blocks, map_blocks
from tilegen.passes.nodes import Producer, ThreadGroup


class Site(NamedTuple):
    """A statement, the threads that run it, and the number of loops around it."""

    stmt: Stmt
    threads: Threads
    depth: int


def threads_inside(stmt: Stmt, threads: Threads) -> Threads:
    """The threads that run the statement's blocks, if `threads` run the statement."""
    return (stmt.threads if isinstance(stmt, ThreadGroup | Producer) else None) or threads


def sites(block: Block, threads: Threads) -> Iterator[Site]:
    """In program order, each before those that it holds."""
    stack = [Site(stmt, threads, 0) for stmt in reversed(block)]
    while stack:
        yield (site := stack.pop())
        stmt = site.stmt
        inner = threads_inside(stmt, site.threads)
        for body in reversed(blocks(stmt)):
            depth = site.depth + isinstance(stmt, For | While)
            stack += (Site(child, inner, depth) for child in reversed(body))


def rewrite_sites(
    block: Block, threads: Threads, change: Callable[[Stmt, Threads], Iterable[Stmt] | None]
) -> Block:
    """Replace statements, outermost first. Where `change` gives None, go on inside that one."""
    result: list[Stmt] = []
    for stmt in block:
        if (new := change(stmt, threads)) is None:
            inside = partial(rewrite_sites, threads=threads_inside(stmt, threads), change=change)
            new = [map_blocks(stmt, inside)]
        result += new
    return tuple(result)
