"""Times one launch: traces it, plays a few of its clusters, and scales that to the card."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.machine import Machine, find_machine, usual_machine
from tilegen.sim.grid import Grid, Options
from tilegen.sim.lanes import Array
from tilegen.sim.linker import link
from tilegen.sim.timing import card, costs, findings, sass
from tilegen.sim.timing.estimate import Estimate
from tilegen.sim.timing.player import Play, Player
from tilegen.sim.timing.programs import Pricer
from tilegen.sim.timing.route import Router
from tilegen.sim.timing.shortcuts import ShortcutError
from tilegen.sim.timing.tracer import Tracer

if TYPE_CHECKING:
    from tilegen.launch import Launch

#: Clusters whose weights are within this share of the heaviest's count as equal to it.
_EVEN = 0.03
#: So many rounds of resident blocks are played. The middle one stands for all the others.
_ROUNDS = 3
#: A unit that is this busy is the limit, and a card that is this empty.
_SATURATED, _UNDERFILLED = 0.85, 0.7
_USAGE = {"tensor cores": costs.TENSOR, "MUFU": costs.MUFU, "issue slots": costs.ISSUE}
_USAGE |= {"shared memory": costs.SHARED, "TMA": costs.TMA}


def choose_machine(target: str, gpu: object, clock_mhz: object) -> Machine:
    """The card that `gpu` names, or else the target's usual one. It must run that code."""
    found = re.fullmatch(r"(?:sm|compute)_(\d+)([af]?)", target)
    if found is None:
        raise ArgumentError(
            f"the PTX is for {target or 'no target'!r}\nIt needs a line such as `.target sm_90a`."
        )
    capability = int(found[1])
    machine = usual_machine(capability) if gpu is None else find_machine(gpu)
    same_family = found[2] == "f" and machine.capability // 10 == capability // 10
    if gpu is not None and (
        machine.capability < capability
        or (found[2] and machine.capability != capability and not same_family)
    ):
        raise ArgumentError(
            f"the {machine.name} cannot run code for {target}\n"
            f"Compile for that card, or ask for the {usual_machine(capability).name}."
        )
    if clock_mhz is None:
        return machine
    if (
        isinstance(clock_mhz, bool)
        or not isinstance(clock_mhz, Real)
        or not 0 < float(clock_mhz) < math.inf
    ):
        raise ArgumentError(f"clock_mhz is {clock_mhz!r}\nGive a positive number, such as 1500.")
    return replace(machine, clock_mhz=float(clock_mhz))


def _code(launch: Launch, target: str, machine: Machine, cubin: bytes | None) -> sass.Sass:
    """For a newer card, the driver would assemble the PTX again."""
    capability = int(re.sub(r"\D", "", target))
    if capability // 10 != machine.capability // 10 and target[-1].isdigit():
        return sass.of_ptx(launch.ptx, launch.entry, f"sm_{machine.capability}")
    if cubin:
        return sass.of_cubin(cubin, launch.entry, launch.ptx)
    return sass.of_ptx(launch.ptx, launch.entry, target.replace("compute", "sm"))


class _Sample(NamedTuple):
    """One cluster, played with as many copies of itself as share its multiprocessors."""

    play: Play
    roles: list[findings.Role]
    #: What it takes of each unit of its first multiprocessor.
    demands: Array


class _Launch:
    def __init__(self, tracer: Tracer, machine: Machine, code: sass.Sass) -> None:
        grid = tracer.grid
        self.tracer, self.grid, self.machine = tracer, grid, machine
        self.resident = card.resident_blocks(grid, code.registers, machine)
        self.places = card.places_for_clusters(grid, machine)
        self.census = card.take_census(self.tracer, self.places * self.resident, machine)
        self.totals, supply = card.count_traffic(self.tracer, self.census, machine)
        router = Router(self.tracer.flow, self.tracer.events, code, self.census.runs)
        self.pricer = Pricer(self.tracer, router, machine, supply)
        #: The clusters that the busiest multiprocessor gets, if they are all alike.
        self.each = -(-self.census.clusters // self.places)

    def _sample(self, weight: float, clusters: int) -> _Sample:
        programs = self.pricer.programs(*self.census.find(weight, self.tracer))
        roles = findings.find_roles(self.pricer, programs)
        player = Player(
            self.pricer,
            programs,
            {warp for role in roles for warp in role.lanes},
            clusters,
            self.resident,
        )
        own = programs[: self.grid.warps_per_block]
        demands = (
            sum(np.bincount(p.array, minlength=len(player.demands)) for p in own) @ player.demands
        )
        ends = self.census.ends
        return _Sample(player.run(bool(ends and ends.is_dealt)), roles, demands)

    def _in_turn(self, weight: float) -> tuple[float, _Sample]:
        """The cycles in which a multiprocessor gets through its share of such clusters."""
        each, resident = self.each, self.resident
        rounds = 1 if resident == 1 else _ROUNDS
        played = (
            each
            if each <= rounds * resident
            else (rounds - 1) * resident + (each - 1) % resident + 1
        )
        sample = self._sample(weight, played)
        ends = sample.play.ends
        if resident == 1:
            period = ends[0] + self.machine.block_launch_cycles
        else:
            period = (sum(ends[resident : 2 * resident]) - sum(ends[:resident])) / resident**2
        period = max(period, float(sample.demands.max()))
        return max(ends) + (each - played) * period, sample

    def time(self) -> tuple[float, _Sample, float]:
        """The cycles of the launch, its heaviest cluster, and the mean weight over that one's."""
        weights = self.census.weights
        if ends := self.census.ends:
            nearest = np.abs(ends.traced - ends.together.max()).argmin()
            cycles, sample = self._in_turn(weight := float(weights[nearest]))
            longest = float(ends.together.max() / ends.traced[nearest])
            return cycles * longest, sample, float(weights.mean()) / weight
        lightest, heaviest = float(weights.min()), float(self.census.traced_weights.max())
        cycles, sample = self._in_turn(heaviest)
        share = float(weights.mean()) / heaviest
        if lightest >= heaviest * (1 - _EVEN):
            return cycles, sample, share
        points = sorted(
            {lightest, float(weights[np.abs(weights - weights.mean()).argmin()])} - {heaviest}
        )
        if self.each == 1:  # The heaviest has a multiprocessor to itself, and nothing follows it.
            return cycles, sample, share
        turns = [*(self._in_turn(weight)[0] for weight in points), cycles]
        each = np.interp(weights, [*points, heaviest], np.maximum.accumulate(turns) / self.each)
        alone = max(self._sample(heaviest, 1).play.ends) if self.resident > 1 else 0
        queued = card.makespan(each, each * 0 + alone, self.census.clusters, self.places)
        return queued, sample, share


def estimate_launch(
    launch: Launch, machine: Machine, cubin: bytes | None = None
) -> tuple[Estimate, list[Array]]:
    """A launch's estimate, and the arrays whose values steer it.

    A `cubin` of the same PTX, with line information, saves assembling that again.
    """
    with np.errstate(all="ignore"):
        program = link(launch.ptx, launch.entry, tuple(launch.sources.items()))
        grid = Grid(launch, program, Options("late", 0, 0, (), {}))
        if not grid.cluster_count:
            return combine(launch.entry, [], machine), []
        code = _code(launch, program.module.target, machine, cubin)
        try:
            found = _describe(_Launch(tracer := Tracer(grid), machine, code))
        except ShortcutError:
            found = _describe(_Launch(tracer := Tracer(grid, shortcuts=False), machine, code))
        regions = [grid.regions[window] for window in tracer.steered_by if window in grid.regions]
        return found, [region.array for region in regions if region.array is not None]


def _describe(launch: _Launch) -> Estimate:
    machine, totals, grid = launch.machine, launch.totals, launch.grid
    played, sample, share = launch.time()
    blocks = launch.census.clusters * grid.cluster_size
    busy = sample.demands * share * blocks / machine.multiprocessors
    busy[costs.TENSOR] = totals.tensor_cycles / machine.multiprocessors
    busy[costs.L2] = machine.cycles(totals.l2_bytes / machine.l2_bytes_per_ns)
    busy[costs.DRAM] = machine.cycles(totals.dram_bytes / machine.dram_bytes_per_ns)
    running = max(
        float(played), *(float(busy[unit]) for unit in (*_USAGE.values(), costs.L2, costs.DRAM))
    )
    cycles = running + machine.cycles(machine.launch_ns)
    usage = {
        name: float(busy[unit]) / cycles
        for name, unit in (_USAGE | {"L2": costs.L2, "DRAM": costs.DRAM}).items()
    }
    reader = findings.Reader(launch.pricer, sample.play, sample.roles)
    rows = tuple(reader.rows())
    filled = card.busy_multiprocessors(grid, launch.census, machine)
    loss = findings.largest_loss(rows, sample.roles[0])
    return Estimate(
        cycles / machine.clock_mhz / 1e6,
        cycles,
        usage["tensor cores"],
        _limit(launch, sample, busy / running, running / cycles, filled, loss),
        grid.launch.entry,
        machine.name,
        machine.clock_mhz,
        usage,
        float(totals.flops),
        float(totals.dram_bytes),
        blocks,
        launch.resident,
        rows,
        tuple(reader.timeline()),
        filled=filled / machine.multiprocessors,
    )


def _limit(
    launch: _Launch, sample: _Sample, usage: Array, running: float, filled: float, loss: str
) -> str:
    """`usage` is of the whole card while the kernel runs, and `running` that time's share."""
    machine = launch.machine
    if sample.play.stuck:
        return "A warp waits for something that never comes, so check the kernel in the simulator."
    if running < 0.5:
        return f"The limit is the launch itself, which takes {1 - running:.0%} of so short a time."
    unit = max((costs.DRAM, costs.L2), key=usage.__getitem__)
    if usage[unit] >= max(_SATURATED, usage[costs.TENSOR]):
        memory = costs.UNIT_NAMES[unit]
        close = ", with the tensor cores close behind" * bool(usage[costs.TENSOR] >= _SATURATED)
        used = usage[unit] * running
        return f"The limit is the bandwidth of {memory}, of which {used:.0%} is used{close}."
    local = np.minimum(usage[: costs.L2] * machine.multiprocessors / filled, 1)
    unit = int(local.argmax())
    unit = costs.TENSOR if local[costs.TENSOR] >= _SATURATED else unit
    if local[unit] >= _SATURATED:
        cause = (
            f"the limit is {costs.UNIT_NAMES[unit]}, busy {local[unit] * running:.0%} of the time"
        )
    else:
        unit = costs.TENSOR if sample.roles[0].multiplies else int(usage.argmax())
        shown = running * (local[unit] if unit < costs.L2 else usage[unit])
        cause = f"no unit is the limit, with {costs.UNIT_NAMES[unit]} {shown:.0%} busy: {loss}"
    if filled < _UNDERFILLED * machine.multiprocessors:
        return (
            f"Much of the card is idle: the blocks fill {filled:.0f} of its "
            f"{machine.multiprocessors} multiprocessors on average, and on those {cause}."
        )
    return f"{cause[0].upper()}{cause[1:]}."


def combine(name: str, parts: Sequence[Estimate], machine: Machine) -> Estimate:
    """The estimate of a call whose launches run one after another."""
    if len(parts) == 1:
        return parts[0]
    cycles = sum(part.cycles for part in parts)
    if not cycles:
        return Estimate(0, 0, 0, "Nothing is launched.", name, machine.name, machine.clock_mhz)
    longest = max(parts, key=lambda part: part.cycles)
    usage: Mapping[str, float] = {
        unit: sum(part.usage.get(unit, 0) * part.cycles for part in parts) / cycles
        for unit in longest.usage
    }
    return replace(
        longest,
        seconds=sum(part.seconds for part in parts),
        cycles=cycles,
        tensor_use=usage["tensor cores"],
        name=name,
        usage=usage,
        flops=sum(part.flops for part in parts),
        dram_bytes=sum(part.dram_bytes for part in parts),
        launches=tuple(parts),
        filled=sum(part.filled * part.cycles for part in parts) / cycles,
    )
