"""Takes one call from its arguments to its launches, and runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegen.hardware.targets import find_target
from tilegen.launch import Launch
from tilegen.runtime import backend
from tilegen.runtime.call.arrays import (
    ABSENT,
    POISON,
    Array,
    current_streams,
    default_like,
    framework_empty,
    hand_over,
    host_copy,
    host_empty,
)
from tilegen.runtime.call.plan import Plan, Planner
from tilegen.runtime.call.signature import Signature
from tilegen.runtime.cuda.driver import Gpu
from tilegen.runtime.cuda.launcher import Launcher, Packet
from tilegen.runtime.cuda.textures import lend_images
from tilegen.runtime.fast_path import Shortcuts
from tilegen.runtime.formula import show
from tilegen.runtime.memo import Memo
from tilegen.runtime.pools import DeviceArray, default_pool
from tilegen.runtime.program import Program, ScalarArgument

if TYPE_CHECKING:
    from tilegen.sim import Estimate, Report


@dataclass(slots=True)
class Invocation:
    """A checked call with all its tensors. Outputs and workspaces lie where the arguments do."""

    plan: Plan
    arrays: list[Array]
    floats: list[np.generic]
    #: The GPU that holds the arrays; None for the host.
    home: Gpu | None
    #: The GPU that runs the kernel; None for the simulator.
    gpu: Gpu | None
    #: The caller's, on `home`; None where that is not known.
    stream: int | None
    #: Some input is also an output, so `arrays` has a copy of it.
    has_copies: bool = False
    #: The caller's first array, whose library new ones are of.
    like: Array | None = None

    def wait(self) -> None:
        """Wait for the work that has been queued on the arrays."""
        if self.home:
            self.home.synchronize(self.stream or 0)

    def host_copies(self) -> list[Array]:
        self.wait()
        return list(map(self.home.download if self.home else host_copy, self.arrays))


class Runner:
    """Runs one program's calls. Threads may share it, since what it caches never changes."""

    #: How many calls this process has simulated, so that a timer can refuse to report them.
    simulated_calls = 0

    def __init__(self, program: Program, sources: Mapping[str, str]) -> None:
        self.program = program
        self.target = find_target(program.target)
        self.signature = Signature(program)
        self.shortcuts = Shortcuts(self.signature, len(program.outputs))
        self._sources = sources
        self._plans: Memo[Plan] = Memo()
        self._launchers: Memo[Launcher] = Memo()
        self._packets: Memo[list[Packet]] = Memo()
        self._maps: Memo[bytes] = Memo()

    def call(self, args: Sequence[Any]) -> Any:
        invocation = self.prepare(args)
        self.run(invocation)
        if invocation.gpu and invocation.stream is not None and not invocation.has_copies:
            launcher = self.launcher(invocation.plan, invocation.gpu)
            self.shortcuts.learn(args, invocation.arrays, launcher)
        return self.result(invocation)

    def prepare(
        self, args: Sequence[Any], simulated: bool = False, runs: bool = True, kept: bool = False
    ) -> Invocation:
        """Check the arguments and allocate the other tensors. Writes to none of the arguments.

        A call that is `kept` to run later must see changes to its inputs, so it copies none.
        """
        arrays, integers, floats = self.signature.read(args)
        arrays = arrays if kept else self.signature.realigned(arrays)
        like = next((array for array in arrays if array.format is not ABSENT), None)
        device, sources = self.signature.device_of(arrays), arrays
        if not arrays and (like := default_like()):
            device, sources = like.device, [like]
        if simulated:
            gpu = None
        elif runs or device is not None:
            gpu = backend.choose(self.program.name, self.target, device)
        else:
            gpu = backend.gpu_for(self.target)
        sms = gpu.sms if gpu else backend.simulated_sms()
        plan = self._plan(arrays, integers, sms, copies=not kept)
        home = None if device is None else gpu or backend.gpu_at(device)
        stream = None if home is None else one_stream(sources, home)
        invocation = Invocation(plan, arrays, floats, home, gpu, stream, like=like)
        for index in range(plan.passed, len(plan.tensors)):
            arrays.append(_allocate(invocation, index))
        for index in self.signature.overwritten(arrays):
            arrays[index], invocation.has_copies = _snapshot(invocation, index), True
        return invocation

    def _plan(self, arrays: list[Array], integers: Any, sms: int, copies: bool = True) -> Plan:
        key = (tuple([array.format for array in arrays]), integers, sms)
        plan = self._plans.get(key) or self._plans.keep(
            key, Planner(self.program, self.signature, *key).plan()
        )
        self.signature.check_memory(arrays, plan.spans, copies)
        return plan

    def result(self, invocation: Invocation) -> Any:
        """What the call returns: one output, a list of them, or None."""
        passed, arrays = invocation.plan.passed, invocation.arrays
        like = invocation.like
        outputs = [hand_over(a, like) for a in arrays[passed : passed + len(self.program.outputs)]]
        return outputs[0] if len(outputs) == 1 else outputs or None

    def bind(self, args: Sequence[Any]) -> list[Launch]:
        invocation = self.prepare(args, runs=False)
        initialise(invocation)
        return self._launches(invocation, invocation.arrays)

    def _launches(self, invocation: Invocation, arrays: Sequence[Array]) -> list[Launch]:
        values = [
            a.numpy() if a.device is None else a.owner if a.library == "torch" else a
            for a in arrays
        ]
        return [
            Launch(
                self.program.ptx,
                step.entry,
                grid,
                step.block,
                step.cluster,
                step.shared_bytes,
                tuple(slot.value(values, invocation.floats) for slot in slots),
                step.cooperative,
                self._sources,
                step.programmatic,
            )
            for step, grid, slots in invocation.plan.calls
        ]

    def run(self, invocation: Invocation) -> None:
        gpu, home = invocation.gpu, invocation.home
        if gpu is None or home is None:
            initialise(invocation)
        if gpu is None:
            self._simulate(invocation)
        elif home is None:
            self._run_on_copies(invocation, gpu)
        else:
            self.enqueue(invocation, gpu, invocation.arrays, invocation.stream or 0)
            if invocation.stream is None:
                gpu.synchronize(0)

    def launcher(self, plan: Plan, gpu: Gpu) -> Launcher:
        if found := self._launchers.get((plan, gpu)):
            return found
        backend.announce_older_target(self.target, gpu)
        return self._launchers.keep((plan, gpu), Launcher(self.program, plan, gpu, self._maps))

    def enqueue(self, invocation: Invocation, gpu: Gpu, arrays: list[Array], stream: int) -> None:
        """Put the call's launches on a stream, without waiting."""
        launcher, floats = self.launcher(invocation.plan, gpu), invocation.floats
        addresses = [array.address for array in arrays]
        if launcher.has_images:
            with lend_images(gpu, stream) as image_for:
                return launcher.send(launcher.pack(addresses, floats, stream, 0, image_for))
        key = (launcher, stream, *addresses, *[value.tobytes() for value in floats])
        packets = self._packets.get(key)
        if packets is None:
            packets = self._packets.keep(key, launcher.pack(addresses, floats, stream))
        launcher.send(packets)

    def _run_on_copies(self, invocation: Invocation, gpu: Gpu) -> None:
        copies = [gpu.copy_of(array) for array in invocation.arrays]
        self.enqueue(invocation, gpu, copies, 0)
        gpu.synchronize(0)
        for index in self._results(invocation.plan):
            # By element, because the gaps in one view may be another's elements.
            np.copyto(invocation.arrays[index].raw(), gpu.download(copies[index]).raw())

    def check(self, args: Sequence[Any], **options: Any) -> list[Report]:
        """Simulate a call on copies of its arrays."""
        from tilegen.sim.host_arrays import left_unchanged

        invocation = self.prepare(args, simulated=True)
        initialise(invocation)
        with left_unchanged():
            return self._run_in_simulator(invocation, invocation.host_copies(), **options)

    def estimate(self, args: Sequence[Any], gpu: object, clock_mhz: object) -> Estimate:
        """Time a call in the model, with the grids that it would have on that card."""
        from tilegen import sim
        from tilegen.sim.timing import model

        machine = model.choose_machine(self.target.name, gpu, clock_mhz)
        arrays, integers, floats = self.signature.read(args)
        arrays = self.signature.realigned(arrays)
        device = self.signature.device_of(arrays)
        plan = self._plan(arrays, integers, machine.multiprocessors)
        if device is not None:
            home = backend.gpu_at(device)
            home.synchronize(one_stream(arrays, home) or 0)
            arrays = [
                home.download(a) if _may_steer(a) else host_empty(a.format, True) for a in arrays
            ]
        arrays += [host_empty(form, True) for form in plan.formats[plan.passed :]]
        invocation = Invocation(plan, arrays, floats, None, None, None)
        parts: list[Estimate] = []
        simulated = 0
        for n in range(len(plan.calls)):
            launch = self._launches(invocation, arrays)[n]
            part, steering = model.estimate_launch(launch, machine, self.program.cubin)
            # Its trip counts may be an earlier launch's results, so those up to that one must run.
            needed = [m for m in range(simulated, n) if self._steers(plan, m, arrays, steering)]
            if needed:
                if not simulated:
                    arrays = [
                        host_copy(a) if t.written else a
                        for a, t in zip(arrays, plan.tensors, strict=True)
                    ]
                launches = self._launches(invocation, arrays)
                for other in launches[simulated : needed[-1] + 1]:
                    sim.run(other, check=False)
                simulated = needed[-1] + 1
                part, _ = model.estimate_launch(launches[n], machine, self.program.cubin)
            parts.append(part)
        return model.combine(self.program.name, parts, machine)

    def _steers(self, plan: Plan, n: int, arrays: Sequence[Array], steering: Sequence[Any]) -> bool:
        """Whether the nth launch may write integers into any of the arrays `steering`."""
        names = dict(zip(self.program.steps, self.program.writes, strict=False)).get(
            plan.calls[n].step
        )
        return any(
            np.may_share_memory(array.numpy(), other)
            for array, tensor in zip(arrays, plan.tensors, strict=True)
            if tensor.written
            and "float" not in tensor.dtype
            and (names is None or tensor.name in names)
            for other in steering
        )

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
        home = invocation.home
        arrays = invocation.host_copies() if home else invocation.arrays
        backend.announce_simulator(self.target)
        Runner.simulated_calls += 1
        self._run_in_simulator(invocation, arrays)
        if home:
            for index in self._results(invocation.plan):
                home.store(arrays[index].raw(), invocation.arrays[index])

    def _results(self, plan: Plan) -> list[int]:
        """The tensors whose new contents the caller can see."""
        written = [index for index in range(plan.passed) if plan.tensors[index].written]
        return [*written, *range(plan.passed, plan.passed + len(self.program.outputs))]


def _may_steer(array: Array) -> bool:
    """Whether a device array is worth fetching for an estimate. Large ones of floats are not."""
    return "float" not in array.format.dtype or array.format.span_bytes <= 1 << 24


def one_stream(arrays: Sequence[Array], gpu: Gpu) -> int | None:
    """The stream that all the arrays use. None means: run on the default stream, then wait."""
    streams = current_streams(arrays, gpu.ordinal)
    if len(streams) == 1:
        return streams.pop()
    # Libraries on different streams: wait for them all now, and for the kernel afterwards.
    for stream in streams:
        gpu.synchronize(stream or 0)
    return None


def _allocate(invocation: Invocation, index: int) -> Array:
    form, home = invocation.plan.formats[index], invocation.home
    like = invocation.like
    if like and (array := framework_empty(form, like)):
        return array
    if home is None:
        return host_empty(form)
    if isinstance(like, DeviceArray) and like.stream == invocation.stream:
        return like.sibling(form)
    return default_pool(home.ordinal).allocate(form, invocation.stream)


def _snapshot(invocation: Invocation, index: int) -> Array:
    """A copy of an argument as it is when the stream reaches this call."""
    source, copy = invocation.arrays[index], _allocate(invocation, index)
    if invocation.home:
        invocation.home.duplicate(source, copy, invocation.stream or 0)
    else:
        np.copyto(copy.span(), source.span())
    return copy


def initialise(invocation: Invocation) -> None:
    """Zero the allocated tensors that must start so, and poison the others."""
    plan, home = invocation.plan, invocation.home
    for index in range(plan.passed, len(plan.tensors)):
        array, byte = invocation.arrays[index], 0 if plan.tensors[index].zeroed else POISON
        if home:
            home.fill(array, byte, invocation.stream or 0)
        else:
            array.span().fill(byte)
