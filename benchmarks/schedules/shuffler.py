"""Random orders of the statements of a pipelined loop that keep the loop's meaning.

It reads only `tilegen.ir`, and so does not share the scheduler's idea of a dependence.
"""

from __future__ import annotations

import random
from dataclasses import replace

from tilegen.ir.effects import independent
from tilegen.ir.nodes import Block, Break, Continue, For, Function, Intrinsic, Stmt
from tilegen.ir.walk import bound_by, contains, free_variables, rewrite


def shuffled(function: Function, seed: int) -> Function:
    """A traced function, with each pipelined loop's body in a random order.

    A loop whose author gave `order` or `stage` stays as it is, since those count statements.
    """
    rng = random.Random(seed)

    def shuffle(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, For) and stmt.stages and stmt.order is None and stmt.stage is None:
            return [replace(stmt, body=random_order(stmt.body, rng))]
        return [stmt]

    kernels = (replace(each, body=rewrite(each.body, shuffle)) for each in function.kernels)
    return replace(function, kernels=tuple(kernels))


def random_order(block: Block, rng: random.Random) -> Block:
    """Any order in which each statement follows those that it depends on may come out."""
    waiting = {
        later: {earlier for earlier in range(later) if _must_precede(block[earlier], block[later])}
        for later in range(len(block))
    }
    order: list[int] = []
    while waiting:
        order.append(rng.choice([n for n, needs in waiting.items() if needs.issubset(order)]))
        del waiting[order[-1]]
    return tuple(block[n] for n in order)


def _must_precede(earlier: Stmt, later: Stmt) -> bool:
    # Barriers, waits and jumps order more than the buffers that they name.
    if contains([earlier, later], Intrinsic, Break, Continue):
        return True
    binds = not free_variables([later]).isdisjoint(bound_by(earlier))
    return binds or not independent(earlier, later)
