"""One launch: checks its shape, binds its arguments and makes its clusters."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegen.errors import ArgumentError, KernelError, Span
from tilegen.sim import memory
from tilegen.sim.check.checker import Checker
from tilegen.sim.decode import Instruction
from tilegen.sim.lanes import Array, Registers, first_lane
from tilegen.sim.linker import Program, initial_bytes
from tilegen.sim.machine import Block, Cluster, Stateful, Warp
from tilegen.sim.memory import FaultError, Journal, Place, Region, SharedRegion
from tilegen.sim.parser import Variable
from tilegen.sim.structs import Struct
from tilegen.sim.tensor_map import TiledTensor, tensor_of

if TYPE_CHECKING:
    from tilegen.launch import Launch
    from tilegen.sim.check.record import Record

# Shared memory for one block (CUDA programming guide, technical specifications).
_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}
_MOST_SHARED_KIB = 227
_MOST_VARIABLE_BYTES = 1 << 32


@dataclass(frozen=True)
class Options:
    """How to run; see `tilegen.sim.run`."""

    completion: str
    seed: int
    step_limit: int
    argument_names: Sequence[str]
    shared_buffers: Mapping[str, range]
    poison: int = 0xFF
    """Each byte of fresh shared and tensor memory: NaN in every type that has one."""
    prints: bool = True
    lockstep: bool = True
    """Whether clusters may run in batches."""


class Grid(Stateful):
    """What all the clusters of a launch share."""

    def __init__(self, launch: Launch, program: Program, options: Options) -> None:
        self.launch, self.program, self.options = launch, program, options
        self.completion, self.poison = options.completion, options.poison
        self.record: Record | None = None
        self.progress = 0
        """Grows with every change that another warp could notice."""
        self.cluster_shape = self._cluster_shape()
        self.cluster_size = math.prod(self.cluster_shape)
        self.threads_per_block = math.prod(launch.block)
        self.warps_per_block = -(-self.threads_per_block // 32)
        self.shared_end = (
            program.dynamic_start + launch.shared_bytes
            if launch.shared_bytes
            else program.static_end
        )
        self.shared_bytes = self.shared_end - memory.SHARED_START
        self._check_shape()
        self.unstarted: Iterator[int] = iter(range(self.cluster_count))
        self.finished = 0
        """Clusters that have run or been cancelled."""
        self._registers: dict[int, Registers] = {}
        self.places: dict[object, Place] = {}
        self.regions: dict[int, Region] = {}
        self.tensors: dict[bytes, TiledTensor] = {}
        """Tensor maps, by the bytes that stand for them in the kernel's parameters."""
        self.images: dict[int, tuple[Any, Region]] = {}
        """Textures and surfaces, by handle."""
        self.parameters = self._bind_arguments()
        self.workspace = 0
        if launch.cooperative:
            self.workspace = self._map(Region.blank("global", "the grid's barrier", 64))
        self._bind_variables()
        self.journal: Journal = []
        self.undoable = False
        """Whether the journal is kept for the whole launch."""
        self.batched = False
        """Whether a batch has been tried, which changes the order in which clusters run."""
        self.steps = 0

    def _cluster_shape(self) -> tuple[int, ...]:
        given = tuple(self.launch.cluster)
        declared = self.program.entry.directives.get("reqnctapercluster")
        if not declared:
            return given
        required = (*declared, 1, 1)[:3]
        if given not in (required, (1, 1, 1)) or 0 in required:
            raise ArgumentError(f"the cluster is {given}, but the kernel requires {required}")
        return required

    def _check_shape(self) -> None:
        launch, directives = self.launch, self.program.entry.directives
        most = min(math.prod(directives.get("maxntid") or [1024]), 1024)
        required = (*(directives.get("reqntid") or launch.block), 1, 1)[:3]
        number = re.search(r"\d{1,4}", self.program.module.target)
        limit = 1024 * _SHARED_KIB.get(int(number[0]) if number else 0, _MOST_SHARED_KIB)
        if not 0 < self.threads_per_block <= most:
            problem = f"the block has {self.threads_per_block} threads; it may have 1 to {most}"
        elif required != tuple(launch.block):
            problem = f"the block is {launch.block}, but the kernel requires {required}"
        elif any(g % c for g, c in zip(launch.grid, self.cluster_shape, strict=True)):
            problem = f"the grid {launch.grid} is no multiple of the cluster {self.cluster_shape}"
        elif self.cluster_size > 16:
            problem = f"the cluster has {self.cluster_size} blocks; it may have 16"
        elif self.shared_bytes > limit:
            target = self.program.module.target
            problem = f"a block needs {self.shared_bytes} shared bytes; {target} has {limit}"
        else:
            return
        raise ArgumentError(f"cannot launch {launch.entry}: {problem}")

    def _map(self, region: Region) -> int:
        window = memory.FIRST_ARGUMENT + len(self.regions)
        self.regions[window] = region
        return memory.origin(window) + region.first_element

    def _bind_arguments(self) -> Region:
        parameters, args = self.program.parameters, self.launch.args
        if len(args) != len(parameters):
            raise ArgumentError(
                f"{self.launch.entry} takes {len(parameters)} arguments, not {len(args)}"
            )
        blobs = [self._argument(n, args[n], v) for n, (_, v) in enumerate(parameters)]
        size = max((offset + v.size_bytes for offset, v in parameters), default=0)
        region = Region.blank("param", "the kernel's parameters", size)
        for (offset, _), blob in zip(parameters, blobs, strict=True):
            region.data[offset : offset + len(blob)] = np.frombuffer(blob, np.uint8)
        return region

    def _argument(self, n: int, value: Any, parameter: Variable) -> bytes:
        names = self.options.argument_names
        name = names[n] if n < len(names) else f"argument {n}"
        blob, _ = self._encode(name, value)
        if len(blob) != parameter.size_bytes:
            raise ArgumentError(
                f"{name} ({type(value).__name__}) has {len(blob)} bytes, but the parameter "
                f"{parameter.name} has {parameter.size_bytes}"
            )
        return blob

    def _encode(self, name: str, value: Any) -> tuple[bytes, int]:
        """The bytes that stand for an argument or a struct's member, and their least alignment."""
        if value is None:
            return bytes(8), 8
        if isinstance(value, np.ndarray):
            return self._map(Region.of_array(name, value)).to_bytes(8, "little"), 8
        if isinstance(value, np.generic):
            return value.tobytes(), 1
        if isinstance(value, Struct):
            return value.packed(name, self._encode), 1
        if not isinstance(getattr(value, "array", None), np.ndarray):
            raise ArgumentError(
                f"{name} is a {type(value).__name__}\nThe simulator takes NumPy arrays, "
                "NumPy scalars such as np.int32(1), None, Structs, and TensorMaps, Textures and "
                "Surfaces over NumPy arrays."
            )
        region = Region.of_array(name, value.array)
        self._map(region)
        if hasattr(value, "channels"):
            self.images[handle := len(self.images) + 1] = value, region
            return handle.to_bytes(8, "little"), 8
        blob = f"tensor map {len(self.tensors)}".encode().ljust(128, b".")
        self.tensors[blob] = tensor_of(value, region)
        return blob, 64

    def _bind_variables(self) -> None:
        """Makes fresh module variables; an initialiser may bring in more of them."""
        bound: set[str] = set()
        while unbound := self.program.globals.keys() - bound:
            for name in unbound:
                address, variable = self.program.globals[name]
                if variable.size_bytes > _MOST_VARIABLE_BYTES:
                    raise ArgumentError(f"the variable {name} has {variable.size_bytes} bytes")
                region = Region.blank("global", f"the variable {name}", variable.size_bytes)
                data = initial_bytes(self.program, variable)
                region.data[: len(data)] = np.frombuffer(data, np.uint8)
                region.writable = variable.space != "const"
                self.regions[address >> memory.WINDOW_BITS] = region
            bound |= unbound

    def keep_journal(self, keep: bool) -> None:
        """Starts or stops noting what each write to global memory replaces."""
        self.undoable = keep
        for region in self.regions.values():
            region.journal = self.journal if keep else None

    def fresh_registers(self, batch: int) -> Registers:
        if batch not in self._registers:
            self._registers = {batch: self.program.initial_registers(32 * batch)}
        return self._registers[batch]

    def block_position(self, cluster: Any, rank: Any) -> tuple[Any, ...]:
        """The blockIdx of a cluster's block of that rank. Each is a number, or an array."""
        position = []
        for blocks, size in zip(self.launch.grid, self.cluster_shape, strict=True):
            cluster, outer = divmod(cluster, blocks // size)
            rank, inner = divmod(rank, size)
            position.append(outer * size + inner)
        return tuple(position)

    @property
    def cluster_count(self) -> int:
        return math.prod(self.launch.grid) // self.cluster_size

    def start(self, members: Array) -> Cluster:
        """Makes the blocks and warps of the clusters with these numbers, as one batch."""
        start, buffers = self.program.dynamic_start, self.options.shared_buffers
        names = {name: range(start + at.start, start + at.stop) for name, at in buffers.items()}
        names |= self.program.shared
        shared = SharedRegion(len(members), self.cluster_size, self.shared_end, names, self.poison)
        cluster = Cluster(self, members, shared)
        cluster.check = Checker(self.record, cluster) if self.record else None
        for rank in range(self.cluster_size):
            cluster.blocks.append(Block(cluster, rank))
            cluster.warps += cluster.blocks[-1].warps
        return cluster

    def span(self, site: Instruction) -> Span | None:
        return self.program.span(site.position, self.launch.sources)

    def cite(self, site: Instruction) -> str:
        """An instruction for a message: the author's line if there is one, and the PTX."""
        span = self.span(site)
        ptx = f"PTX line {site.line}: {site}"
        if span is None:
            return ptx
        return f"{span}{f' `{span.text}`' if span.text else ''} ({ptx})"

    def error(self, fault: FaultError, warp: Warp, site: Instruction) -> KernelError:
        warp, site = fault.warp or warp, fault.site or site
        lane = first_lane(warp.mask or 1) if fault.lane is None else fault.lane
        return KernelError(
            f"{fault.message}\nIn thread {32 * warp.index + lane} of block {warp.block.position}, "
            f"at PTX line {site.line}: {site}"
            + (f"\nThe other side is {self.cite(fault.other)}" if fault.other else ""),
            self.span(site),
        )
