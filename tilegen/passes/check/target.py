"""Refuses an operation that the target does not have."""

from __future__ import annotations

from tilegen.errors import CompileError, Span
from tilegen.hardware.targets import TARGETS, Target
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.nodes import Copy, Intrinsic
from tilegen.ir.walk import walk
from tilegen.passes.program import TileProgram


def check_target(program: TileProgram) -> TileProgram:
    """Refuse clusters, explicit TMA copies and intrinsics on a GPU that is too old for them.

    Needs `simplify`, so that a branch which is never taken may hold anything.
    Guarantees that the target has every operation that the author named.

        sync_cluster()    =>    refused on sm_80: this operation needs sm_90a
    """
    target, kernel = program.target, program.kernel
    if kernel.cluster != (1, 1, 1):
        _require(target, 90, "a cluster of blocks", kernel.span)
    for stmt in walk(program.body):
        if isinstance(stmt, Intrinsic):
            _require(target, INTRINSICS[stmt.name].capability, "this operation", stmt.span)
        if isinstance(stmt, Copy) and stmt.asynchronous:
            _require(target, 90, "a TMA copy", stmt.span)
    return program


def _require(target: Target, capability: int, what: str, span: Span | None) -> None:
    if not (target.has_tcgen05 if capability == 100 else target.capability >= capability):
        least = next(name for name, t in TARGETS.items() if t.capability >= capability)
        raise CompileError(f"{what} needs {least}, not {target}\nCompile for {least}.", span)
