"""Graphs of kernel calls, copies and host functions: built once, and launched many times."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.runtime import backend
from tilegen.runtime.call.arrays import Array, stream_handle
from tilegen.runtime.cuda.driver import Gpu
from tilegen.runtime.graph.cuda_graph import CudaGraph, Flags
from tilegen.runtime.graph.nodes import (
    Copy,
    Fill,
    HostCall,
    KernelCall,
    Node,
    Operation,
    Subgraph,
    operations_of,
    run_in_order,
)
from tilegen.runtime.kernel import Kernel, recorder
from tilegen.runtime.runner import one_stream

__all__ = ["Executable", "Graph", "Node"]

After = Node | Iterable[Node]


class Graph:
    """Nodes with explicit dependencies. Adding one checks its arguments, and runs nothing.

    A node comes `after` a node, or several, of the same graph. The graph keeps its arrays alive.
    """

    def __init__(self) -> None:
        self._nodes: dict[Node, None] = {}

    @property
    def nodes(self) -> tuple[Node, ...]:
        """In the order in which they were added."""
        return tuple(self._nodes)

    def call(self, kernel: Kernel, *args: Any, after: After = (), priority: int = 0) -> Node:
        """A kernel's call; the node's `result` holds its outputs. Lower priorities go first."""
        if not isinstance(kernel, Kernel):
            raise ArgumentError(
                f"{kernel!r} is not a compiled kernel\nCall other functions within graph.capture()."
            )
        if type(priority) is not int or not -(2**31) <= priority < 2**31:
            raise ArgumentError(f"priority is {priority!r}\nGive an int, such as -1.")
        runner = kernel._runner
        invocation = runner.prepare(args, kept=True)
        return self._add(KernelCall(runner, invocation, runner.result(invocation), priority), after)

    def memcpy(self, destination: Any, source: Any, *, after: After = ()) -> Node:
        """A copy between arrays, or views of up to three dimensions, on the host or the device."""
        return self._add(Copy.of(destination, source), after)

    def memset(self, destination: Any, value: float = 0, *, after: After = ()) -> Node:
        """Sets each element of an array, or of a view of up to two dimensions."""
        return self._add(Fill.of(destination, value), after)

    def host(self, function: Callable[..., object], *args: Any, after: After = ()) -> Node:
        """Calls `function(*args)`, perhaps on another thread. It must not use the GPU."""
        if not callable(function):
            raise ArgumentError(f"host: {function!r} is not a function")
        return self._add(HostCall(partial(function, *args)), after)

    def child(self, graph: Graph, *, after: After = ()) -> Node:
        """Runs the nodes that another graph has now."""
        if not isinstance(graph, Graph):
            raise ArgumentError(f"child: {graph!r} is not a Graph")
        return self._add(Subgraph(graph.nodes), after)

    def empty(self, *, after: After = ()) -> Node:
        """Does nothing; it joins its dependencies into one."""
        return self._add(Subgraph(), after)

    @contextlib.contextmanager
    def capture(self, *, after: After = ()) -> Iterator[list[Node]]:
        """Makes this thread's kernel calls into a chain of nodes, and gives the list of them.

        The calls return outputs that hold no values until the graph is launched. Only tilegen's
        kernels are captured, so PyTorch operations that compute anything are refused.
        """
        first, nodes = self._earlier(after), list[Node]()

        def record(kernel: Kernel, args: tuple[Any, ...]) -> Any:
            nodes.append(self.call(kernel, *args, after=nodes[-1:] or first))
            return nodes[-1].result

        token = recorder.set(record)
        try:
            with _only_kernels():
                yield nodes
        finally:
            recorder.reset(token)

    def instantiate(
        self,
        *,
        auto_free_on_launch: bool = False,
        upload: bool = False,
        device_launch: bool = False,
        use_node_priority: bool = False,
    ) -> Executable:
        """The nodes so far, ready to launch. The options are `CUgraphInstantiate_flags`."""
        chosen = (auto_free_on_launch, upload, device_launch, use_node_priority)
        flags = Flags(sum(flag for flag, wanted in zip(Flags, chosen, strict=True) if wanted))
        return Executable(self.nodes, flags)

    def _earlier(self, after: After) -> tuple[Node, ...]:
        earlier = tuple(after) if isinstance(after, Iterable) else (after,)
        if not all(isinstance(node, Node) and node in self._nodes for node in earlier):
            raise ArgumentError(f"after is {after!r}\nGive nodes of this graph.")
        return earlier

    def _add(self, operation: Operation, after: After) -> Node:
        self._nodes[node := Node(operation, self._earlier(after))] = None
        return node


def _only_kernels() -> contextlib.AbstractContextManager[Any]:
    if not hasattr(sys.modules.get("torch"), "ops"):
        return contextlib.nullcontext()
    from tilegen.runtime.graph.torch_guard import OnlyKernels

    guard: contextlib.AbstractContextManager[Any] = OnlyKernels()
    return guard


class Executable:
    """An instantiated graph: a CUDA graph on device arrays, and otherwise its nodes one by one."""

    def __init__(self, nodes: Sequence[Node], flags: Flags) -> None:
        self._nodes, self._operations = nodes, dict(operations_of(nodes))
        operations = list(self._operations.values())
        if flags & Flags.DEVICE_LAUNCH:
            _check_device_launch(operations, flags)
        self._gpu = _home(operations)
        self._cuda = None
        calls = [o.invocation for o in operations if isinstance(o, KernelCall)]
        if self._gpu and backend.forced_backend() != "sim" and all(call.gpu for call in calls):
            self._cuda = CudaGraph(self._gpu, flags)
        self._lock = threading.RLock()
        self._arrays: list[Array] = []
        self._stale = self._allocated = True
        self._refresh()

    @property
    def handle(self) -> int | None:
        """The `CUgraphExec`, which an update may replace; None where there is no CUDA graph."""
        with self._lock:
            self._refresh()
            return self._cuda.handle if self._cuda else None

    def launch(self, stream: Any = None) -> None:
        """Run the graph on `stream`, or else where a kernel's call on its arrays would run."""
        handle: int | None = stream_handle(stream)
        with self._lock:
            self._refresh()
            if self._gpu and stream is None:
                handle = one_stream(self._arrays, self._gpu)
            elif self._gpu and self._allocated:
                # New outputs and workspaces are the graph's only from their own stream's end on.
                self._gpu.synchronize(one_stream(self._arrays, self._gpu) or 0)
                self._allocated = False
            if self._cuda:
                self._cuda.launch(handle or 0)
                if handle is None:
                    self._cuda.synchronize()
                return
            if self._gpu:
                self._gpu.synchronize(handle or 0)
            run_in_order(self._nodes, dict(self._operations))

    def synchronize(self) -> None:
        """Wait for every launch so far, and raise what a host node has raised."""
        with self._lock:
            if self._cuda:
                self._cuda.synchronize()

    def update(self, node: Node, *args: Any) -> None:
        """Give a node new arguments for later launches: those after `kernel` or `function` when it
        was added, or all those of a memcpy or a memset. A kernel's outputs stay where they are.
        """
        with self._lock:
            old = self._operations.get(node) if isinstance(node, Node) else None
            new: Operation
            if isinstance(old, KernelCall):
                new = old.with_arguments(args)
                self._allocated |= bool(new.runner.program.workspaces)
            elif isinstance(old, HostCall) and isinstance(old.run, partial):
                new = HostCall(partial(old.run.func, *args))
            elif isinstance(old, Copy | Fill) and len(args) == 2:
                new = old.of(*args)
                if [a.device for a in new.arrays] != [a.device for a in old.arrays]:
                    raise ArgumentError("update: the new arrays are on other devices than the old")
            else:
                raise ArgumentError(
                    f"update: {node!r} cannot take these {len(args)} arguments\nIt must be a "
                    "kernel or host node of this graph, or a memcpy or memset, which take two."
                )
            self._operations[node], self._stale = new, True

    def _refresh(self) -> None:
        """Hand all updates so far to the driver at once."""
        if not self._stale or self._gpu is None:
            return
        arrays = [a for o in self._operations.values() for a in o.arrays if a.device is not None]
        # One array of each kind is enough to find the current streams at a launch.
        kinds = {(a.library, a.stream, _owner_type(a)): a for a in arrays}
        self._arrays = list(kinds.values())
        stream = one_stream(self._arrays, self._gpu) or 0
        if self._cuda:
            self._cuda.load(self._nodes, self._operations, stream)
        self._stale = False


def _owner_type(array: Array) -> type:
    return type(array.owner[0] if isinstance(array.owner, tuple) else array.owner)


def _home(operations: Sequence[Operation]) -> Gpu | None:
    """The one GPU that holds the graph's device arrays, if it has any."""
    devices = sorted({a.device for o in operations for a in o.arrays if a.device is not None})
    if len(devices) > 1:
        raise ArgumentError(f"the graph has arrays on GPUs {devices}\nMake one graph for each GPU.")
    for operation in operations if devices else ():
        if isinstance(operation, KernelCall) and operation.invocation.home is None:
            raise ArgumentError(
                f"the graph is on GPU {devices[0]}, but {operation.runner.program.name} takes no "
                "device array\nBring host arrays to the device with memcpy nodes."
            )
    return backend.gpu_at(devices[0]) if devices else None


def _check_device_launch(operations: Sequence[Operation], flags: Flags) -> None:
    """cuda.h's rules, met here so that the simulator refuses what the driver would."""
    if flags & Flags.AUTO_FREE_ON_LAUNCH:
        fault = "cannot be combined with auto_free_on_launch"
    elif any(isinstance(operation, HostCall) for operation in operations):
        fault = "allows no host node"
    elif all(isinstance(operation, Subgraph) for operation in operations):
        fault = "needs a kernel, a memcpy or a memset"
    else:
        return
    raise ArgumentError(f"device_launch {fault}")
