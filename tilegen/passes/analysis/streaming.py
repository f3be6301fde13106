"""Whether a launch only streams: many blocks, each of which works alone and multiplies nothing."""

from __future__ import annotations

from math import prod

from tilegen.ir.effects import own_accesses
from tilegen.ir.nodes import Gemm, Intrinsic, Stmt, While
from tilegen.ir.walk import walk
from tilegen.passes.analysis.statements import is_intrinsic, orders_memory, signals
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import TileProgram


def most_tiles(program: TileProgram) -> int:
    return prod(max(program.facts.bounds(extent)[1], 0) for extent in program.kernel.grid)


def only_streams(program: TileProgram) -> bool:
    if most_tiles(program) <= program.target.multiprocessors or not program.options.barriers:
        return False
    return program.kernel.cluster == (1, 1, 1) and all(map(_is_plain, walk(program.body)))


def _is_plain(stmt: Stmt) -> bool:
    if isinstance(stmt, Intrinsic):
        return is_intrinsic(stmt, "atomic") and stmt.result is None and not orders_memory(stmt)
    if any(access.region.buffer.patches for access in own_accesses(stmt)):
        return False
    return not isinstance(stmt, Gemm | ThreadGroup | While) and not signals(stmt)
