"""Finds the warp roles that an author wrote as branches on the thread index."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx

from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import Expr, conjunction, conjuncts, const, dtype_of, variables_in
from tilegen.ir.nodes import Block, If, Parallel, Stmt
from tilegen.ir.walk import free_variables, map_blocks, map_operands
from tilegen.passes.analysis.statements import jumps_out
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import TileProgram

Mask = np.ndarray[Any, Any]


def form_thread_groups(program: TileProgram) -> TileProgram:
    """Turn each branch that selects consecutive whole warps, or one thread, into a `ThreadGroup`.

    Needs `simplify`, so that conditions are written in terms of the thread index itself.
    Guarantees that any branch on the thread index that remains is one that a group cannot express.

        if tx < 128             threads 0-127
          copy A -> a     =>      copy A -> a
        else                    threads 128-255
          copy B -> b             copy B -> b
    """
    if program.kernel.thread not in free_variables(program.body):
        return program
    everyone = np.ones(program.block.count, bool)
    return program.with_body(_Grouper(program).block(program.body, everyone))


def _as_threads(mask: Mask) -> Threads | None:
    members = np.flatnonzero(mask)
    threads = Threads(int(members[0]), len(members))
    whole = threads.start % WARP_THREADS == threads.count % WARP_THREADS == 0
    return threads if members[-1] == threads.stop - 1 and (whole or threads.count == 1) else None


class _Grouper:
    def __init__(self, program: TileProgram) -> None:
        self._thread = program.kernel.thread
        # The threads that fill up the last warp go where the author's last one does.
        self._every = np.minimum(np.arange(program.block.count), program.kernel.threads - 1)

    def _values(self, expr: Expr) -> Mask | None:
        """The expression in each thread, if it depends on nothing but the thread."""
        if variables_in(expr) != {self._thread}:
            return None
        try:
            return np.asarray(evaluate(expr, {self._thread: self._every}))
        except NotStaticError:
            return None

    def _specialize(self, expr: Expr, mask: Mask) -> Expr:
        """A warp's or a warpgroup's number is a constant to a group within it."""

        def fold(node: Expr) -> Expr:
            values = self._values(node)
            if values is None or len(np.unique(values[mask])) > 1:
                return node
            return const(int(values[mask][0]), dtype_of(node))

        return tvm_ffi.structural_map(expr, ((tirx.FloorDiv, tirx.RShift), fold))

    def block(self, block: Block, mask: Mask) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt, mask))

    def _statement(self, stmt: Stmt, mask: Mask) -> Iterator[Stmt]:
        if isinstance(stmt, If) and (roles := self._roles(stmt, mask, mask)) is not None:
            yield from roles
            return
        stmt = map_operands(stmt, lambda expr: self._specialize(expr, mask))
        yield (
            stmt if isinstance(stmt, Parallel) else map_blocks(stmt, lambda b: self.block(b, mask))
        )

    def _roles(self, stmt: If, mask: Mask, outer: Mask) -> list[Stmt] | None:
        """The branch as the threads of `mask` see it, if each side is some groups."""
        tests = [(part, self._values(part)) for part in conjuncts(stmt.condition)]
        selections = [values for _, values in tests if values is not None]
        if not selections or jumps_out((stmt,)):
            return None
        chosen = mask & np.all(selections, axis=0)
        rest = [part for part, values in tests if values is None]
        then = (replace(stmt, condition=conjunction(rest)),) if rest else stmt.then
        first = self._side(then, chosen, outer, stmt)
        second = self._side(stmt.otherwise, mask & ~chosen, outer, stmt)
        return None if first is None or second is None else [*first, *second]

    def _side(self, block: Block, mask: Mask, outer: Mask, stmt: If) -> list[Stmt] | None:
        if not block or not mask.any():
            return []
        if (mask == outer).all():
            return list(self.block(block, mask))
        only = block[0] if len(block) == 1 else None
        if isinstance(only, If) and (roles := self._roles(only, mask, outer)) is not None:
            return roles
        if (threads := _as_threads(mask)) is None:
            return None
        return [ThreadGroup(threads, self.block(block, mask), span=stmt.span)]
