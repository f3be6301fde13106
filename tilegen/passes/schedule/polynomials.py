"""Shares a loop's exponentials between the MUFU and the FMA pipe.

A B200 has twice an H100's tensor cores and DRAM bandwidth, but the same 16 lanes for exponentials.
"""

from __future__ import annotations

from dataclasses import replace

import tvm_ffi
from tvm import ir

from tilegen.emitters.thread.float_pairs import POLYNOMIAL_PERIOD
from tilegen.hardware.atoms import F32
from tilegen.ir.expr import Expr, call, called, dtype_of, variables_in
from tilegen.ir.intrinsics import SHARED_EXP2
from tilegen.ir.nodes import Let, Parallel, Stmt, Store
from tilegen.ir.walk import contains, rewrite
from tilegen.layout.core import REG
from tilegen.passes.analysis.arithmetic import has_float_pairs, pipe_cycles
from tilegen.passes.analysis.sampling import Sampler
from tilegen.passes.nodes import Mma
from tilegen.passes.options import wanted
from tilegen.passes.program import Draft, TileProgram
from tilegen.passes.schedule.costs import loop_instructions

#: A B300's MUFU has twice the lanes for exponentials, by NVIDIA's description of the chip.
_SLOW_MUFU = (100,)
#: With fewer iterations in a thread, a loop of MMAs waits for its handovers between roles, and the
#: polynomial's issue slots would only slow those.
_LONG_RUN = 64


def share_exponentials(program: TileProgram) -> TileProgram:
    """Let a polynomial work out a quarter of the exponentials, in loops that wait for the MUFU.

    Needs fast math and `infer_layouts`, to find the loops whose threads hold runs of elements.
    Guarantees results that are as close as the MUFU's, with the same zeros, infinities and NaNs.

        p[i, j] = exp2(s[i, j] - m[i])    =>    p[i, j] = shared_exp2(s[i, j] - m[i])
    """
    options, machine = program.options, program.target.machine
    if not (options.fast_math and has_float_pairs(program)):
        return program
    if not wanted(options.polynomials, program.target.capability in _SLOW_MUFU):
        return program
    draft, fewest = Draft.of(program), _LONG_RUN * contains(program.body, Mma)

    def cycles(loop: Parallel) -> float:
        return pipe_cycles(loop_instructions(loop, program, Sampler()), 1, machine)

    def change(loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, Parallel) or (shared := _shared(loop)) is loop:
            return [loop]
        assert loop.layout
        pays = cycles(shared) < cycles(loop) and loop.layout.extent(REG) >= fewest
        if not wanted(options.polynomials, pays):
            return [loop]
        draft.applied.add("polynomials")
        draft.note("schedule", "a quarter of the exponentials are polynomials", loop.span)
        return [shared]

    return draft.finish(rewrite(program.body, change))


def _shared(loop: Parallel) -> Parallel:
    """The loop, with the exponentials marked that differ along a run of a thread's iterations."""
    assert loop.layout
    lowest = (each for each in loop.layout.digits() if each[2].axis == REG and each[2].stride == 1)
    moving = {loop.vars[dim] for dim, _, digit in lowest if not digit.extent % POLYNOMIAL_PERIOD}
    marked = []

    def mark(node: Expr) -> Expr:
        name, args = called(node) if dtype_of(node) == F32 else ("", [])
        if name != "exp2" or moving.isdisjoint(variables_in(node)):
            return node
        marked.append(node)
        return call(SHARED_EXP2, F32, *args)

    body = []
    for stmt in loop.body:
        if isinstance(stmt, Let | Store):
            stmt = replace(stmt, value=tvm_ffi.structural_map(stmt.value, (ir.Call, mark)))
        if isinstance(stmt, Let) and not moving.isdisjoint(variables_in(stmt.value)):
            moving.add(stmt.var)
        body.append(stmt)
    return replace(loop, body=tuple(body)) if marked else loop
