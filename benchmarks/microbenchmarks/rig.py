"""Compiles and runs the microbenchmarks' kernels, on a GPU or, to rehearse, in the simulator."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilegen import sim
from tilegen.hardware.targets import Target
from tilegen.launch import DataType
from tilegen.runtime import Kernel
from tilegen.runtime.backend import gpu_for, on_host
from tilegen.runtime.call.arrays import Format, host_copy, host_empty, view_of
from tilegen.runtime.program import (
    PointerArgument,
    Program,
    ScalarArgument,
    Step,
    TensorMapArgument,
    TensorParameter,
)
from tilegen.toolkit import nvrtc

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()
#: What one block reports: `Record` of prelude.cuh.
RECORD = np.dtype(
    [
        (name, np.int64)
        for name in ("start_cycle", "stop_cycle", "start_ns", "stop_ns", "multiprocessor", "result")
    ]
)
#: The bytes in a row of the tensor that a kernel's tensor map describes.
MAP_ROW_BYTES = 256
#: Several times any card's L2.
_FLUSH_BYTES = 512 << 20
#: After one launch to warm up, a time is the median of this many.
_LAUNCHES = 5


@dataclass(frozen=True)
class Source:
    """A kernel. It is written with the macros of prelude.cuh, and its entry is `PROBE()`."""

    text: str = field(repr=False)
    #: A regular expression for the SASS that is measured. A test finds it `count` times between the
    #: two readings of the clock.
    measures: str
    threads: int = 32
    #: `COUNT` in the text: how often the measured instruction stands in one trip of the loop.
    count: int = 8
    cluster: int = 1
    #: Of dynamic shared memory.
    shared_bytes: int = 0
    #: The bytes in a row and the rows of a box, if the kernel takes a tensor map over `data`.
    box: tuple[int, int] | None = None

    @property
    def cuda(self) -> str:
        """What follows the prelude."""
        return f"#define COUNT {self.count}\n#define THREADS {self.threads}\n{self.text}\n"


class Figure(NamedTuple):
    value: float
    #: What else the probe saw, which helps to judge the value.
    details: dict[str, float] | None = None


class Probe(NamedTuple):
    measure: Callable[[Rig], Figure]
    #: Whether a generation has what the probe measures.
    suits: Callable[[Target], bool]


#: By the row of `tilegen.hardware.machine` that each measures.
PROBES: dict[str, Probe] = {}


def probe(suits: Callable[[Target], bool] = lambda target: True) -> Callable[..., Any]:
    """Register a function under its own name."""

    def register(measure: Callable[[Rig], Figure]) -> Callable[[Rig], Figure]:
        PROBES[measure.__name__] = Probe(measure, suits)
        return measure

    return register


@cache
def assemble(source: Source, target: Target) -> nvrtc.Assembly:
    return nvrtc.assemble(PRELUDE + source.cuda, target)


class Rig:
    """Runs kernels on the GPU that suits `target`, or with none in the checking simulator.

    A `small` rig shrinks every size to what the simulator gets through in a moment. Its figures
    mean nothing.
    """

    def __init__(self, target: Target, small: bool = False) -> None:
        self.target, self.small = target, small
        self.gpu = gpu_for(target)
        self.multiprocessors = self.gpu.sms if self.gpu else target.machine.multiprocessors

    def size(self, real: int, small: int = 2) -> int:
        return small if self.small else real

    def array(self, values: np.ndarray) -> Any:
        """A copy of 32-bit words, where the kernels run."""
        view = view_of(values.view(np.uint32))
        return self.gpu.copy_of(view) if self.gpu else host_copy(view)

    def filled(self, size_bytes: int, byte: int = 0) -> Any:
        form = Format("uint32", (size_bytes // 4,), (1,), 4)
        if self.gpu is None:
            (array := host_empty(form)).span().fill(byte)
        else:
            self.gpu.fill(array := self.gpu.empty(form), byte, 0)
        return array

    def synchronize(self) -> None:
        """Raise if a kernel has left the GPU unusable."""
        if self.gpu:
            self.gpu.synchronize(0)

    def kernel(self, source: Source, blocks: int, trips: int, value: int) -> Kernel:
        """A kernel that takes the records and the data."""
        tensors = [TensorParameter(n, "uint32", (f"{n}_words",), written=True) for n in "rd"]
        arguments: list[Any] = [PointerArgument("r"), PointerArgument("d")]
        arguments += [ScalarArgument(trips, "uint32"), ScalarArgument(value, "uint32")]
        if source.box:
            dims = (MAP_ROW_BYTES, ("//", "d_words", MAP_ROW_BYTES // 4))
            arguments += [TensorMapArgument("d", DataType.UINT8, dims, dims[:1], source.box)]
        step = Step(
            "probe",
            grid=(blocks, 1, 1),
            threads=source.threads,
            cluster=(source.cluster, 1, 1),
            shared_bytes=source.shared_bytes,
            arguments=tuple(arguments),
        )
        built = assemble(source, self.target)
        program = Program("probe", self.target.name, tuple(tensors), steps=(step,))
        return Kernel(replace(program, ptx=built.ptx, cubin=built.cubin))

    def run(
        self,
        source: Source,
        trips: int,
        data: Any = None,
        value: int = 0,
        blocks: int = 1,
        launches: int = _LAUNCHES,
        cold: bool = False,
    ) -> np.ndarray:
        """The records, by launch and block. With `cold`, each launch finds none of `data` in L2."""
        kernel = self.kernel(source, blocks * source.cluster, trips, value)
        records = self.filled(blocks * source.cluster * RECORD.itemsize)
        data = self.filled(1024) if data is None else data
        flush = self.filled(self.size(_FLUSH_BYTES, 1024)) if cold else None
        found = []
        for _ in range(self.size(1 + launches, 1)):
            if self.gpu:
                if flush:
                    self.gpu.fill(flush, 0, 0)
                kernel(records, data)
            else:
                sim.run(*kernel.bind(records, data))
            found.append(on_host(records).numpy().view(RECORD).copy())
        return np.array(found[-launches:])

    def cost(self, source: Source, unit: str = "cycle", trips: int = 512, **options: Any) -> float:
        """The cycles, or with `unit="ns"` the time, that one more of the measured instruction adds.

        The kernel is run with its own count and with three times as many. The difference leaves out
        the loop's branch, the readings of the clock, and whatever else a trip does only once.
        """
        trips = self.size(trips)
        few, many = (
            median(elapsed(self.run(replace(source, count=count), trips, **options), unit)[:, 0])
            for count in (source.count, 3 * source.count)
        )
        return (many - few) / (2 * source.count * trips)


def elapsed(records: np.ndarray, unit: str = "cycle") -> np.ndarray:
    return records[f"stop_{unit}"] - records[f"start_{unit}"]


def median(values: Any) -> float:
    return float(statistics.median(np.ravel(values)))
