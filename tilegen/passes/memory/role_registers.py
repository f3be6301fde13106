"""Shares a block's registers out among its roles, and records that in its schedules."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilegen.errors import CompileError
from tilegen.hardware.targets import WARP_THREADS, WARPGROUP_THREADS
from tilegen.passes.analysis.occupancy import Roles, plan_roles
from tilegen.passes.analysis.statements import split_roles
from tilegen.passes.program import Draft, TileProgram
from tilegen.schedule import ASSIST, COMPUTE, Role

#: What setmaxnreg can ask for (PTX ISA 9.7.19.5).
_COUNTS = range(24, 257, 8)


def share_registers(program: TileProgram) -> TileProgram:
    """Give each schedule the block's roles, with the warps and the registers that each will have.

    Needs every role to be in place.
    Guarantees that the counts which an author's schedule asks for can be had. No statement changes.

        Schedule(roles=[])    =>    Schedule(roles=[("compute", 8, 240), ("load", 1, 24)])
    """
    if not program.schedules:
        return program
    block, (added, _) = plan_roles(program, program.body), split_roles(program.body)
    producer, consumer = block.registers or (block.entry_registers,) * 2
    roles = [Role(COMPUTE, program.block.warps, consumer)]
    for role in added:
        registers = block.assist_registers if role.name == ASSIST else producer
        roles.append(Role(role.name, role.threads.warps if role.threads else 1, registers))
    if block.registers and any(schedule.roles for schedule in program.schedules):
        _check_counts(program, block)
    warps_of = {role.name: role.warps for role in roles}
    for wished in (role for schedule in program.schedules for role in schedule.roles):
        authors = -(-program.source.threads // WARP_THREADS) if wished.name == COMPUTE else 0
        if wished.warps not in (authors, warps := warps_of.get(wished.name, wished.warps)):
            raise CompileError(
                f"this schedule gives the {wished.name} role {wished.warps} warps, and it has "
                f"{warps}\nOnly the compute role's can change, by `threads` in T.Kernel.",
                program.kernel.span,
            )
    schedules = [replace(schedule, roles=tuple(roles)) for schedule in program.schedules]
    draft = Draft.of(program)
    for choice in ("roomy_producer", "lean_producer"):
        off: dict[str, Any] = {choice: False}
        other = replace(program, options=replace(program.options, **off))
        draft.applied.update([choice] * (plan_roles(other, other.body) != block))
    return draft.finish(program.body, schedules=schedules)


def _check_counts(program: TileProgram, block: Roles) -> None:
    assert block.registers
    (producer, consumer), entry = block.registers, block.entry_registers
    groups = (block.threads - program.block.count) // WARPGROUP_THREADS
    others = [producer, block.assist_registers or producer][:groups]
    terms = [(program.block.count, consumer), *((WARPGROUP_THREADS, count) for count in others)]
    total, pool = sum(threads * count for threads, count in terms), entry * block.threads
    fault = ""
    if odd := [count for _, count in terms if count not in _COUNTS]:
        fault = f"{odd[0]} registers are no multiple of 8 from 24 to 256"
    elif total > pool:
        spelled = " + ".join(f"{threads} x {count}" for threads, count in terms)
        fault = f"its roles need {spelled} = {total} registers, and the block has {pool}"
    elif not max(others) <= entry <= consumer:
        fault = f"every thread starts with {entry} registers, and only the compute role can gain"
    if fault:
        raise CompileError(
            f"this schedule cannot run: {fault}\nChange the counts in `roles`, or leave it out.",
            program.kernel.span,
        )
