"""Builds and runs a graph's nodes as a CUDA graph.

It calls the driver itself: cuda.core's nodes take neither clusters nor pitched copies.
"""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable, Mapping, Sequence
from enum import IntFlag
from typing import Any

from tilegen.runtime.cuda.bindings import api, call, failure, temporary
from tilegen.runtime.cuda.driver import Gpu
from tilegen.runtime.cuda.finalizers import host_node
from tilegen.runtime.graph.nodes import Copy, Fill, KernelCall, Node, Operation, Subgraph

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


class Flags(IntFlag):
    """`CUgraphInstantiate_flags`."""

    AUTO_FREE_ON_LAUNCH = 1
    UPLOAD = 2
    DEVICE_LAUNCH = 4
    USE_NODE_PRIORITY = 8


class _Builder:
    """Adds nodes to a `CUgraph`. Each becomes some of the driver's, perhaps none."""

    def __init__(self, owner: CudaGraph, operations: Mapping[Node, Operation], stream: int) -> None:
        self._gpu, self._flags, self._errors = owner.gpu, owner.flags, owner.errors
        self._operations, self._stream = operations, stream
        #: What must outlive every launch of the graph.
        self.held: list[object] = list(operations.values())

    def add_all(self, graph: Any, nodes: Sequence[Node]) -> bool:
        """Whether that added anything."""
        ends: dict[Node, list[Any]] = {}
        for node in nodes:
            after = {int(end): end for earlier in node.after for end in ends[earlier]}
            ends[node] = self._add(graph, self._operations[node], list(after.values()))
        return any(ends.values())

    def _add(self, graph: Any, operation: Operation, after: list[Any]) -> list[Any]:
        """The driver's nodes whose end is the operation's."""
        place, context = (graph, after, len(after)), self._gpu.context
        if isinstance(operation, KernelCall):
            return self._capture(graph, operation, after)
        if isinstance(operation, Subgraph):
            with temporary("Graph") as child:
                if self.add_all(child, operation.nodes):
                    return [call("cuGraphAddChildGraphNode", *place, child)]
            # A graph that the device may launch cannot hold empty nodes.
            launchable = self._flags & Flags.DEVICE_LAUNCH
            return after if launchable else [call("cuGraphAddEmptyNode", *place)]
        if isinstance(operation, Copy | Fill) and not operation.extent[0]:
            return after
        if isinstance(operation, Copy):
            return [call("cuGraphAddMemcpyNode", *place, _memcpy(operation), context)]
        if isinstance(operation, Fill) and operation.destination.device is not None:
            return [call("cuGraphAddMemsetNode", *place, _memset(operation), context)]
        return [call("cuGraphAddHostNode", *place, self._host(operation.run))]

    def _capture(self, graph: Any, operation: KernelCall, after: list[Any]) -> list[Any]:
        """Capture, unlike adding a kernel node, keeps every attribute of a launch."""
        invocation, stream = operation.invocation, self._stream
        launcher = operation.runner.launcher(invocation.plan, self._gpu)
        addresses = [array.address for array in invocation.arrays]
        packets = launcher.pack(addresses, invocation.floats, stream, operation.priority)
        if not packets:
            return after
        self.held.append(packets)
        # Relaxed, so that other threads and other libraries' finalizers may go on as usual.
        mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        # Zeros mean ordinary edges. So does None, but cuda-bindings 13.0 refuses that.
        edges = [api().CUgraphEdgeData() for _ in after]
        call("cuStreamBeginCaptureToGraph", stream, graph, after, edges, len(after), mode)
        try:
            launcher.send(packets)
            status, _, _, _, ends, *_ = api().cuStreamGetCaptureInfo(stream)
            if status:
                raise failure("cuStreamGetCaptureInfo", status)
            # The list is the driver's, and good only until the stream's next call.
            ends = [api().CUgraphNode(int(end)) for end in ends]
        except BaseException:
            api().cuStreamEndCapture(stream)
            raise
        call("cuStreamEndCapture", stream)
        return list(ends)

    def _host(self, function: Callable[[], object]) -> Any:
        errors = self._errors

        def guarded(_: object) -> None:
            token = host_node.set(True)
            try:
                function()
            except Exception as error:
                errors.append(error)
            finally:
                host_node.reset(token)

        self.held.append(callback := _HostFunction(guarded))
        parameters = api().CUDA_HOST_NODE_PARAMS()
        parameters.fn = ctypes.cast(callback, ctypes.c_void_p).value
        return parameters


def _memcpy(copy: Copy) -> Any:
    parameters, kinds = api().CUDA_MEMCPY3D(), api().CUmemorytype
    parameters.WidthInBytes, parameters.Height, parameters.Depth = copy.extent
    for side, array, layout in zip(("dst", "src"), copy.arrays, copy.layouts, strict=True):
        place = "Host" if array.device is None else "Device"
        setattr(parameters, f"{side}MemoryType", getattr(kinds, f"CU_MEMORYTYPE_{place.upper()}"))
        setattr(parameters, f"{side}{place}", array.address)
        # A pitch must be below 2 GiB, and a linear copy need not be.
        if copy.extent[1] > 1:
            setattr(parameters, f"{side}Pitch", layout.pitch_bytes)
            setattr(parameters, f"{side}Height", layout.slice_rows)
    return parameters


def _memset(fill: Fill) -> Any:
    parameters = api().CUDA_MEMSET_NODE_PARAMS()
    parameters.dst, parameters.pitch = fill.destination.address, fill.layout.pitch_bytes
    parameters.value = int.from_bytes(fill.pattern, "little")
    parameters.elementSize = len(fill.pattern)
    parameters.width, parameters.height = fill.extent[0] // len(fill.pattern), fill.extent[1]
    return parameters


class _State:
    """The driver objects of a `CudaGraph`, kept apart so that its finalizer can hold them."""

    def __init__(self) -> None:
        self.executable: Any = None
        #: For each version of the graph that may still be running, the newest last: an event after
        #: its last launch, and what it uses.
        self.versions: collections.deque[tuple[Any, list[object]]] = collections.deque()

    def release(self) -> None:
        try:
            for event, _ in self.versions:
                call("cuEventSynchronize", event)
                call("cuEventDestroy", event)
            if self.executable is not None:
                call("cuGraphExecDestroy", self.executable)
        finally:
            self.versions.clear()


class CudaGraph:
    """A `CUgraphExec`, and all that its launches use. It is not thread-safe; `Executable` locks."""

    def __init__(self, gpu: Gpu, flags: Flags) -> None:
        self.gpu, self.flags = gpu, flags
        #: The last that a host node has raised.
        self.errors: collections.deque[Exception] = collections.deque(maxlen=1)
        self._state = _State()
        self._steps: object = None
        # This also runs at exit, because a host node cannot run once Python has gone.
        gpu.releases.after(self, self._state.release, at_exit=True)

    @property
    def handle(self) -> int:
        return int(self._state.executable)

    def load(
        self, nodes: Sequence[Node], operations: Mapping[Node, Operation], stream: int
    ) -> None:
        """Make later launches run these operations. An upload goes on `stream`."""
        state, calls = self._state, [o for o in operations.values() if isinstance(o, KernelCall)]
        # Other steps may have other clusters, and cuda.h does not say that an update takes those.
        steps = [[step for step, _, _ in o.invocation.plan.calls] for o in calls]
        with (
            self.gpu.releases.paused(),
            self.gpu.current(),
            temporary("Stream", _NON_BLOCKING) as private,
            temporary("Graph") as graph,
        ):
            builder = _Builder(self, operations, int(private))
            builder.add_all(graph, nodes)
            updated = steps == self._steps and self._update(graph)
            if not updated:
                self._instantiate(graph, stream)
            self._steps = steps
            no_timing = api().CUevent_flags.CU_EVENT_DISABLE_TIMING
            state.versions.append((call("cuEventCreate", no_timing), builder.held))
            if updated and self.flags & (Flags.UPLOAD | Flags.DEVICE_LAUNCH):
                call("cuGraphUpload", state.executable, stream)
            self._drop_finished()

    def _update(self, graph: Any) -> bool:
        status = api().cuGraphExecUpdate(self._state.executable, graph)[0]
        if status and status != api().CUresult.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE:
            raise failure("cuGraphExecUpdate", status)
        return not status

    def _instantiate(self, graph: Any, stream: int) -> None:
        parameters, state = api().CUDA_GRAPH_INSTANTIATE_PARAMS(), self._state
        parameters.flags, parameters.hUploadStream = int(self.flags), stream
        # The driver orders the launches of one executable, but not those of two.
        for event, _ in state.versions:
            call("cuEventSynchronize", event)
        made = call("cuGraphInstantiateWithParams", graph, parameters)
        state.executable, old = made, state.executable
        if old is not None:
            call("cuGraphExecDestroy", old)

    def _drop_finished(self) -> None:
        versions = self._state.versions
        while len(versions) > 1 and not api().cuEventQuery(versions[0][0])[0]:
            call("cuEventDestroy", versions.popleft()[0])

    def launch(self, stream: int) -> None:
        with self.gpu.current():
            call("cuGraphLaunch", self._state.executable, stream)
            call("cuEventRecord", self._state.versions[-1][0], stream)

    def synchronize(self) -> None:
        with self.gpu.current():
            for event, _ in self._state.versions:
                call("cuEventSynchronize", event)
            self._drop_finished()
        if self.errors:
            raise self.errors.pop()
