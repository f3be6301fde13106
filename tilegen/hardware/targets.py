"""The GPU generations that tilegen compiles for, and their limits."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tilegen.errors import CompileError
from tilegen.hardware.machine import Machine, usual_machine

WARP_THREADS = 32
WARPGROUP_THREADS = 128
MAX_BLOCK_THREADS = 1024
REGISTERS_PER_SM = 65536
MAX_THREAD_REGISTERS = 255
TMEM_COLUMNS = 512
#: The least that cp.async can move (PTX ISA 9.7.9.25.3.1).
CP_ASYNC_BITS = 32
#: The longest side of a TMA box, in elements (cuTensorMapEncodeTiled).
LONGEST_BOX = 256
#: Shared memory that the driver keeps for itself in each resident block.
RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Threads:
    """Consecutive threads of a block that work together: whole warps, or a single thread."""

    start: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def warps(self) -> int:
        return -(-self.count // WARP_THREADS)

    def covers(self, other: Threads) -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def meets(self, other: Threads) -> bool:
        return self.start < other.stop and other.start < self.stop

    def __str__(self) -> str:
        return f"threads {self.start}-{self.stop - 1}"


@dataclass(frozen=True)
class Target:
    name: str
    #: The compute capability times ten.
    capability: int
    #: The most shared memory that one block may use.
    shared_bytes: int
    #: Of the generation's usual card. Schedules are chosen for it, and run on any.
    multiprocessors: int

    def __str__(self) -> str:
        return self.name

    @property
    def machine(self) -> Machine:
        """The rates and latencies of its usual card."""
        return usual_machine(self.capability)

    @property
    def has_tma(self) -> bool:
        """Bulk copies, and with them clusters, stmatrix and setmaxnreg."""
        return self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_tcgen05(self) -> bool:
        return self.capability in (100, 103)

    @property
    def has_short_fp8_sums(self) -> bool:
        """Its FP8 tensor cores keep about 14 bits of a running sum (arXiv 2412.19437, 3.3.2)."""
        return self.capability in (89, 90)

    def runs_on(self, capability: int) -> bool:
        """Whether a GPU of that compute capability loads this target's cubins."""
        if self.name.endswith("a"):
            return capability == self.capability
        return capability // 10 == self.capability // 10 and capability >= self.capability


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 80, 163 * 1024, usual_machine(80).multiprocessors),
        Target("sm_86", 86, 99 * 1024, usual_machine(86).multiprocessors),
        # This and sm_120a are scheduled for the RTX 4090 and 5090, which the table does not have.
        Target("sm_89", 89, 99 * 1024, 128),
        Target("sm_90a", 90, 227 * 1024, usual_machine(90).multiprocessors),
        Target("sm_100a", 100, 227 * 1024, usual_machine(100).multiprocessors),
        Target("sm_103a", 103, 227 * 1024, usual_machine(103).multiprocessors),
        Target("sm_120a", 120, 99 * 1024, 170),
    )
}


def find_target(spelling: object) -> Target:
    """The target for `"sm_90a"`, `"sm_90"`, `"cuda -arch=sm_90a"` or `{"arch": "sm_90a"}`."""
    if isinstance(spelling, Target):
        return spelling
    arch = spelling
    if isinstance(spelling, Mapping) and spelling.get("kind", "cuda") == "cuda":
        arch = spelling.get("arch")
    if isinstance(arch, str):
        name = re.sub(r"^cuda\s+-arch=", "", arch.strip())
        if target := TARGETS.get(name) or TARGETS.get(f"{name}a"):
            return target
    raise CompileError(f"unknown target {spelling!r}\nUse one of {', '.join(TARGETS)}.")
