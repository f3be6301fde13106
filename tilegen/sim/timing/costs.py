"""Turns SASS into the operations that the player plays, each with what it asks of the units.

A run of arithmetic becomes one operation. It is timed once, as if its warp were alone, by the
stall counts and scoreboards that ptxas wrote. The player then only adds what other warps cost it.
An instruction that reaches memory, a barrier or an asynchronous engine ends its operation, and
gives it an `action`.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from tilegen.hardware.machine import SCHEDULERS, Machine
from tilegen.sim.plugin import stated_cycles
from tilegen.sim.timing.events import Signal
from tilegen.sim.timing.sass import NO_SCOREBOARD, Instruction

#: A scheduler's own pipes come first, then what the whole multiprocessor shares.
ISSUE, FMA, INTEGER, MUFU, DOUBLE, TENSOR, REGISTERS = range(7)
SHARED, TMEM, TMA, PORT, STORES, L2, DRAM = range(7, 14)
#: As in "waits for ...".
UNIT_NAMES = (
    *("issue slots", "the FMA pipe", "the integer pipe", "MUFU", "the FP64 pipe"),
    *("the tensor cores", "register reads", "shared memory", "tensor memory", "TMA"),
    *("the port from L2", "the port to L2", "L2", "DRAM"),
)
#: A warp may be so many cycles ahead of a pipe, which has a short queue.
PIPE_SLACK = 16
#: A run ends once it has taken so many cycles, so that warps take turns about as on the card.
_LONGEST_RUN = 48

_PIPES = {
    **dict.fromkeys(("FFMA", "FMUL", "FADD", "IMAD", "IDP", "HFMA2", "HMUL2", "HADD2"), FMA),
    **dict.fromkeys(("FFMA2", "FMUL2", "FADD2"), FMA),
    **dict.fromkeys(("MUFU", "F2I", "I2F", "F2F", "FRND", "POPC", "FLO", "BREV", "FCHK"), MUFU),
    **dict.fromkeys(("DFMA", "DMUL", "DADD", "DSETP"), DOUBLE),
    **dict.fromkeys(("HMMA", "IMMA", "QMMA", "OMMA", "DMMA", "BMMA"), TENSOR),
}
_INTEGER = (
    *("IADD", "VIADD", "VIMNMX", "IMNMX", "IABS", "LOP", "PLOP", "SHF", "LEA", "SGXT", "BMSK"),
    *("ISETP", "FSETP", "HSETP", "SEL", "FSEL", "FMNMX", "HMNMX", "PRMT", "MOV"),
    *("F2FP", "I2FP", "F2IP"),
)
_ACTIONS = {
    **dict.fromkeys(
        ("LDS", "LDSM", "STS", "STSM", "ATOMS", "SHFL", "MOVM", "LDL", "STL"), "shared"
    ),
    **dict.fromkeys(("LDG", "LD", "TEX", "TLD", "SULD", "ATOM", "ATOMG"), "load"),
    **dict.fromkeys(("STG", "ST", "RED", "REDG", "SUST"), "store"),
    **dict.fromkeys(("HGMMA", "QGMMA", "IGMMA", "BGMMA"), "wgmma"),
    **dict.fromkeys(("LDTM", "STTM"), "tensor memory"),
    "LDGSTS": "copy",
    "LDGDEPBAR": "commit copies",
    "UTMACMDFLUSH": "commit stores",
    "DEPBAR": "wait for groups",
    "MEMBAR": "fence",
}
_SOURCE = re.compile(r"(?<![U\w])R(\d+)(\.reuse)?")
#: The scoreboard that counts wgmma's groups. The others are numbered as in SASS.
WGMMA_GROUPS = 6


@dataclass(slots=True, eq=False)
class Operation:
    #: Its instructions in the SASS.
    start: int
    stop: int
    #: With no other warp in its way.
    cycles: float = 0
    #: Scoreboards that earlier operations hold, each with the time from the start to its wait.
    waits: list[tuple[int, float]] = field(default_factory=list)
    #: The cycles that it takes of its scheduler's pipes.
    pipes: list[tuple[int, float]] = field(default_factory=list)
    #: Scoreboards that it holds, each with the time from its end to the release, and the unit.
    holds: list[tuple[int, float, str]] = field(default_factory=list)
    #: The name of a method of `units.Multiprocessor`, or an event's kind.
    action: str = ""
    last: Instruction | None = None
    signal: Signal | None = None
    #: The cycles that the action takes of each unit, and its latency beyond them.
    demand: dict[int, float] = field(default_factory=dict)
    latency: float = 0
    starts_loop: bool = False


def action_of(instruction: Instruction) -> str:
    if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
        return "wait for groups"
    return _ACTIONS.get(instruction.name, "")


def time_run(code: list[Instruction], start: int, stop: int, machine: Machine) -> Operation:
    """The first operation of these instructions. The caller sees to the action of its last one."""
    now, operation = 0.0, Operation(start, start)
    busy: Counter[int] = Counter()
    free: dict[int, float] = {}
    held: dict[int, tuple[float, str]] = {}
    waited: dict[int, float] = {}
    banks, reused = [0, 0], set[str]()
    for instruction in code[start:stop]:
        acts = bool(action_of(instruction)) or operation.stop == stop - 1
        # An action reserves shared units, which must not happen long before its time.
        if now >= _LONGEST_RUN or (acts and now > PIPE_SLACK):
            break
        operation.stop += 1
        for board in range(6):
            if instruction.waits >> board & 1:
                now = max(now, held.pop(board, (0, ""))[0])
                waited.setdefault(board, now)
        pipe, cycles = _pipe(instruction, machine)
        begins = max(now, free.get(pipe, 0))
        now, free[pipe] = max(now, begins - PIPE_SLACK), begins + cycles
        busy.update({pipe: cycles} | {ISSUE: 1})
        reused = _count_reads(instruction, banks, reused)
        if not action_of(instruction):
            unit = UNIT_NAMES[pipe] if pipe != ISSUE else "a constant or special register"
            latency = machine.mma_sync_latency if pipe == TENSOR else machine.mufu_latency
            held[instruction.read_scoreboard] = begins + cycles, unit
            held[instruction.write_scoreboard] = begins + latency, unit
        now += max(instruction.stall, 1)
        if action_of(instruction):
            break
    held.pop(NO_SCOREBOARD, None)
    busy[REGISTERS] = max(banks) if machine.wgmma_register_share else 0
    operation.cycles, operation.waits = now, list(waited.items())
    operation.pipes = [(pipe, cycles) for pipe, cycles in busy.items() if cycles]
    operation.holds = [(board, time - now, unit) for board, (time, unit) in held.items()]
    operation.last = code[operation.stop - 1] if stop > start else None
    return operation


def pipe_of(instruction: Instruction) -> int:
    name = instruction.name
    return _PIPES.get(
        name, INTEGER if name.startswith(_INTEGER) and name not in _ACTIONS else ISSUE
    )


def _pipe(instruction: Instruction, machine: Machine) -> tuple[int, float]:
    """The pipe that an instruction takes, and for how many cycles."""
    name, pipe = instruction.name, pipe_of(instruction)
    if pipe == TENSOR:
        return pipe, stated_cycles(instruction.opcode) or _mma_sync_cycles(instruction, machine)
    if pipe == ISSUE:
        return pipe, 1
    lanes = {FMA: machine.fma_lanes, MUFU: machine.mufu_lanes, DOUBLE: machine.double_lanes}
    rate = machine.pack_lanes if name == "F2FP" else lanes.get(pipe, machine.integer_lanes)
    return pipe, 32 * SCHEDULERS / rate * (2 if name in ("FFMA2", "FMUL2", "FADD2") else 1)


def _mma_sync_cycles(instruction: Instruction, machine: Machine) -> float:
    found = re.search(r"\.(16|8)x?8x?(\d+)", instruction.opcode)
    rows, depth = map(int, found.groups()) if found else (16, 16)
    if instruction.name == "DMMA":
        return rows * 8 * depth * SCHEDULERS / machine.tensor_double_fmas
    bits = {"HMMA": 16, "OMMA": 4, "BMMA": 1}.get(instruction.name, 8)
    bits = (
        32
        if "TF32" in instruction.opcode
        else 4
        if re.search(r"\.[SU]4", instruction.opcode)
        else bits
    )
    sparse = 2 if ".SP" in instruction.opcode else 1
    return rows * 8 * depth * bits / 16 / sparse * SCHEDULERS / machine.mma_sync_fmas


def _count_reads(instruction: Instruction, banks: list[int], reused: set[str]) -> set[str]:
    """Adds its reads to the two banks of registers, and gives those that it keeps for the next."""
    if instruction.name.endswith("GMMA"):
        return set()
    sources = _SOURCE.findall(instruction.operands.partition(",")[2])
    for number in {number for number, _ in sources} - reused:
        banks[int(number) % 2] += 1
    return {number for number, keeps in sources if keeps}


def lane_bytes(instruction: Instruction) -> int:
    """What each lane moves in a load or a store."""
    modifiers = instruction.opcode.split(".")[1:]
    if instruction.name in ("LDSM", "STSM"):
        return 4 * int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 4
    if instruction.name in ("LDTM", "STTM"):
        shape = re.search(r"(\d+)dp(\d+)bit", instruction.opcode)
        repeats = re.search(r"\.x(\d+)", instruction.opcode)
        return (int(shape[1]) * int(shape[2]) // 256 if shape else 4) * (
            int(repeats[1]) if repeats else 1
        )
    sizes = (re.fullmatch(r"[US]?(8|16|64|128|256)", modifier) for modifier in modifiers)
    return next((int(size[1]) // 8 for size in sizes if size), 4)
