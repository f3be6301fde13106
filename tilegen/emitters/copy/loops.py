"""The copies that threads share out. `tilegen.emitters.thread` emits their loops."""

from __future__ import annotations

from math import prod

from tilegen.emitters import (
    CopyEmitter,
    CopyPlan,
    CopyRequest,
    Declined,
    Target,
    hardware,
)


def _cycles(copy: CopyRequest, target: Target) -> float:
    """For one pass through the port of L1 and shared memory, where no warp takes under a cycle."""
    bits = prod(copy.shape) * copy.bits
    instructions = bits / copy.vector_bits / hardware.WARP_THREADS
    return max(instructions, bits / 8 / target.machine.shared_bytes_per_cycle)


class CpAsync(CopyEmitter):
    name = "cp.async"
    completion = "group"

    def plan(self, copy: CopyRequest, target: Target) -> CopyPlan | Declined:
        if not copy.is_load:
            return Declined("cp.async only loads", absent=True)
        if copy.vector_bits < hardware.CP_ASYNC_BITS:
            name = copy.tensor.buffer.name
            return Declined(f"its rows in {name} are not known to be whole pieces of 4 bytes")
        return CopyPlan(instruction=self.name, completion="group", cost=_cycles(copy, target))


class ThroughRegisters(CopyEmitter):
    """Takes any copy. Its data passes the port twice."""

    name = "plain"
    completion = "none"

    def plan(self, copy: CopyRequest, target: Target) -> CopyPlan | Declined:
        instruction = "plain loads" if copy.is_load else "plain stores"
        return CopyPlan(instruction=instruction, completion="none", cost=2 * _cycles(copy, target))
