"""Refuses a kernel that is too large to compile."""

from __future__ import annotations

from tilegen.ir.limits import check_kernel
from tilegen.passes.program import TileProgram


def check_limits(program: TileProgram) -> TileProgram:
    """Refuse tiles and unrolled loops past the limits of docs/limits.md.

    Needs `simplify`, which removes dead code and decides which loops are unrolled.
    Guarantees that no later pass meets a tile or an unrolled loop that would take it minutes.

        for i < 1000000 kind='unroll'    =>    refused: unrolled, this makes 1000000 statements
    """
    check_kernel(program.kernel, program.body)
    return program
