"""Takes one call from its arguments to its launches, and runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tilegen.hardware.targets import find_target
from tilegen.launch import Launch
from tilegen.runtime import backend
from tilegen.runtime.arrays import (
    POISON,
    Array,
    current_streams,
    hand_over,
    host_copy,
    host_empty,
    torch_empty,
)
from tilegen.runtime.driver import Gpu, Packet
from tilegen.runtime.formula import show
from tilegen.runtime.plan import Float, Map, Plan, Planner, Pointer, Slot
from tilegen.runtime.program import Program, ScalarArgument, Step
from tilegen.runtime.signature import Signature

if TYPE_CHECKING:
    from tilegen.sim import Report

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
#: For each of a kernel's caches: enough for one set of weights in every layer of a large model.
_CACHE_ENTRIES = 1024


@dataclass(slots=True)
class Invocation:
    """A checked call, with all of its plan's tensors. They are where the caller's arrays are."""

    plan: Plan
    arrays: list[Array]
    floats: list[np.generic]
    #: The GPU that holds the arrays; None for the host.
    home: Gpu | None
    #: The GPU that runs the kernel; None for the simulator.
    gpu: Gpu | None
    #: The caller's, on `home`; None where that is not known.
    stream: int | None


class Runner:
    """Safe to use from several threads: its caches hold values that never change."""

    #: How many calls this process has simulated, so that a timer can refuse to report them.
    simulated_calls = 0

    def __init__(self, program: Program, sources: Mapping[str, str]) -> None:
        self.program = program
        self.target = find_target(program.target)
        self.signature = Signature(program)
        self._sources = sources
        self._plans: dict[object, Plan] = {}
        self._packets: dict[object, list[Packet]] = {}
        self._maps: dict[object, bytes] = {}
        self._functions: dict[tuple[Gpu, Step], Any] = {}

    def prepare(self, args: Sequence[Any], simulated: bool = False) -> Invocation:
        """Check the arguments and allocate the other tensors. Writes to none of the arguments."""
        arrays, integers, floats = self.signature.read(args)
        device = self.signature.device_of(arrays)
        gpu = None if simulated else backend.choose(self.program.name, self.target, device)
        sms = gpu.sms if gpu else backend.simulated_sms()
        key = (tuple([array.format for array in arrays]), integers, sms)
        plan = self._plans.get(key) or _remember(
            self._plans, key, Planner(self.program, self.signature, *key).plan()
        )
        self.signature.check_memory(arrays, plan.spans)
        home = None if device is None else gpu or backend.gpu_at(device)
        stream = None if home is None else _one_stream(arrays, home)
        invocation = Invocation(plan, arrays, floats, home, gpu, stream)
        for index in range(plan.passed, len(plan.tensors)):
            arrays.append(_allocate(invocation, index))
        return invocation

    def outputs(self, invocation: Invocation) -> list[Any]:
        passed, arrays = invocation.plan.passed, invocation.arrays
        like = arrays[0] if passed else None
        return [hand_over(a, like) for a in arrays[passed : passed + len(self.program.outputs)]]

    def bind(self, args: Sequence[Any]) -> list[Launch]:
        invocation = self.prepare(args)
        if invocation.home:
            _zero(invocation.plan, invocation.home, invocation.arrays, invocation.stream or 0)
        return self._launches(invocation, invocation.arrays)

    def _launches(self, invocation: Invocation, arrays: Sequence[Array]) -> list[Launch]:
        values = [
            a.numpy() if a.device is None else a.owner if a.library == "torch" else a
            for a in arrays
        ]

        def argument(slot: Slot) -> object:
            if isinstance(slot, Pointer):
                return values[slot.tensor]
            if isinstance(slot, Map):
                return slot.over(values[slot.tensor])
            return _scalar(slot, invocation)

        return [
            Launch(
                self.program.ptx,
                step.entry,
                grid,
                step.block,
                step.cluster,
                step.shared_bytes,
                tuple(map(argument, slots)),
                step.cooperative,
                self._sources,
                step.programmatic,
            )
            for step, grid, slots in invocation.plan.calls
        ]

    def run(self, invocation: Invocation) -> None:
        gpu, home, plan = invocation.gpu, invocation.home, invocation.plan
        if gpu is None:
            self._simulate(invocation)
        elif home is None:
            self._run_on_copies(invocation, gpu)
        else:
            self.enqueue(invocation, gpu, invocation.arrays, invocation.stream or 0)
            # Only PyTorch's allocator orders the reuse of new memory after the work on a stream.
            ours = len(plan.tensors) > plan.passed and invocation.arrays[0].library != "torch"
            if ours or invocation.stream is None:
                gpu.synchronize(invocation.stream or 0)

    def enqueue(self, invocation: Invocation, gpu: Gpu, arrays: list[Array], stream: int) -> None:
        """Put the call's launches on a stream, without waiting."""
        plan = invocation.plan
        addresses = [array.address for array in arrays]
        key = (plan, gpu, stream, *addresses, *[value.tobytes() for value in invocation.floats])
        packets = self._packets.get(key)
        if packets is None:
            packets = _remember(self._packets, key, self._pack(invocation, gpu, arrays, stream))
        with gpu.current():
            _zero(plan, gpu, arrays, stream)
            for packet in packets:
                packet.launch()

    def _pack(
        self, invocation: Invocation, gpu: Gpu, arrays: list[Array], stream: int
    ) -> list[Packet]:
        def value(slot: Slot) -> bytes:
            if isinstance(slot, Pointer):
                return arrays[slot.tensor].address.to_bytes(8, "little")
            if isinstance(slot, Map):
                array = arrays[slot.tensor]
                key = (gpu, slot, array.address)
                return _cached(self._maps, key, lambda: gpu.encode(slot.over(array)))
            return _scalar(slot, invocation).tobytes()

        def function(step: Step) -> Any:
            cubin = self.program.cubin
            return _cached(self._functions, (gpu, step), lambda: gpu.function(cubin, step))

        return [
            Packet(function(step), step, grid, list(map(value, slots)), stream)
            for step, grid, slots in invocation.plan.calls
        ]

    def _run_on_copies(self, invocation: Invocation, gpu: Gpu) -> None:
        copies = [gpu.copy_of(array) for array in invocation.arrays]
        self.enqueue(invocation, gpu, copies, 0)
        gpu.synchronize(0)
        for index in self._results(invocation.plan):
            # By element, because the gaps in one view may be another's elements.
            np.copyto(invocation.arrays[index].raw(), gpu.download(copies[index]).raw())

    def check(self, args: Sequence[Any], **options: Any) -> list[Report]:
        """Simulate a call on copies of its arrays."""
        invocation = self.prepare(args, simulated=True)
        if home := invocation.home:
            home.synchronize(invocation.stream or 0)
        copies = list(map(home.download if home else host_copy, invocation.arrays))
        return self._run_in_simulator(invocation, copies, **options)

    def _run_in_simulator(
        self, invocation: Invocation, arrays: Sequence[Array], **options: Any
    ) -> list[Report]:
        from tilegen import sim

        reports = []
        launches = self._launches(invocation, arrays)
        for launch, (step, _, _) in zip(launches, invocation.plan.calls, strict=True):
            names = [
                show(item.value) if isinstance(item, ScalarArgument) else item.tensor
                for item in step.arguments
            ]
            buffers = {name: range(first, end) for name, first, end in step.shared_buffers}
            reports.append(sim.run(launch, argument_names=names, shared_buffers=buffers, **options))
        return reports

    def _simulate(self, invocation: Invocation) -> None:
        home, arrays = invocation.home, invocation.arrays
        if home:
            home.synchronize(invocation.stream or 0)
            arrays = [home.download(array) for array in arrays]
        backend.announce_simulator(self.target)
        Runner.simulated_calls += 1
        self._run_in_simulator(invocation, arrays)
        if home:
            for index in self._results(invocation.plan):
                # The gaps are fetched anew, because an earlier result may lie in them.
                merged = home.download(invocation.arrays[index])
                np.copyto(merged.raw(), arrays[index].raw())
                home.upload(merged, invocation.arrays[index])

    def _results(self, plan: Plan) -> list[int]:
        """The tensors whose new contents the caller can see."""
        written = [index for index in range(plan.passed) if plan.tensors[index].written]
        return [*written, *range(plan.passed, plan.passed + len(self.program.outputs))]


def _one_stream(arrays: list[Array], gpu: Gpu) -> int | None:
    streams = current_streams(arrays, gpu.ordinal)
    if len(streams) == 1:
        return streams.pop()
    # Libraries on different streams: wait for them all now, and for the kernel afterwards.
    for stream in streams:
        gpu.synchronize(stream or 0)
    return None


def _zero(plan: Plan, gpu: Gpu, arrays: list[Array], stream: int) -> None:
    for index in range(plan.passed, len(arrays)):
        if plan.tensors[index].zeroed:
            gpu.fill(arrays[index], 0, stream)


def _allocate(invocation: Invocation, index: int) -> Array:
    plan, home = invocation.plan, invocation.home
    form, byte = plan.formats[index], 0 if plan.tensors[index].zeroed else POISON
    if plan.passed and invocation.arrays[0].library == "torch":
        array = torch_empty(form, home.ordinal if home else None)
    else:
        array = home.empty(form) if home else host_empty(form)
    if home is None:
        array.span().fill(byte)
    elif invocation.gpu is None:
        home.fill(array, byte, invocation.stream or 0)
    return array


def _scalar(slot: Float | np.generic, invocation: Invocation) -> np.generic:
    return invocation.floats[slot.position].astype(slot.dtype) if isinstance(slot, Float) else slot


def _remember(cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    # Starting afresh needs no lock and no bookkeeping on a hit, unlike dropping the oldest.
    if len(cache) >= _CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


def _cached(cache: dict[_Key, _Value], key: _Key, make: Callable[[], _Value]) -> _Value:
    found = cache.get(key)
    return _remember(cache, key, make()) if found is None else found
