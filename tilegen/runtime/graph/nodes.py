"""What a graph's nodes do. Each operation holds its arrays, and can also run by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.call.arrays import Array, numpy_dtype, view_of
from tilegen.runtime.runner import Invocation, Runner


class Pitched(NamedTuple):
    """Where a region's rows lie: bytes from row to row, and rows from slice to slice."""

    pitch_bytes: int
    slice_rows: int


@dataclass(frozen=True)
class KernelCall:
    runner: Runner
    invocation: Invocation
    result: Any
    priority: int = 0

    @property
    def arrays(self) -> Sequence[Array]:
        return self.invocation.arrays

    def run(self) -> None:
        self.runner.run(self.invocation)
        self.invocation.wait()

    def with_arguments(self, args: Sequence[Any]) -> KernelCall:
        """The same call on other arguments. It keeps its outputs, which later nodes may read."""
        old, new = self.invocation, self.runner.prepare(args, kept=True)
        name, first = self.runner.program.name, old.plan.passed
        if (new.home, new.gpu) != (old.home, old.gpu):
            raise ArgumentError(f"{name}: the new arrays are on another device than the old ones")
        for index in range(first, first + len(self.runner.program.outputs)):
            if new.plan.formats[index] != old.plan.formats[index]:
                raise ArgumentError(
                    f"{name}: output {old.plan.tensors[index].name} would change from shape "
                    f"{old.plan.formats[index].shape} to {new.plan.formats[index].shape}\n"
                    "A graph's outputs stay in place. Compile without out_idx, and pass the output."
                )
            new.arrays[index] = output = old.arrays[index]
            if any(_meet(output, array) for array in new.arrays[:first]):
                raise ArgumentError(f"{name}: a node cannot take its own output\nPass a copy.")
        return KernelCall(self.runner, new, self.result, self.priority)


@dataclass(frozen=True)
class Copy:
    destination: Array
    source: Array
    #: Bytes in a row, rows in a slice, and slices.
    extent: tuple[int, int, int]
    layouts: tuple[Pitched, ...]

    @classmethod
    def of(cls, destination: Any, source: Any) -> Copy:
        to, origin = _array("memcpy", destination, True), _array("memcpy", source, False)
        if (to.format.dtype, to.shape) != (origin.format.dtype, origin.shape):
            raise ArgumentError(
                f"memcpy: the destination is {to.format.dtype}{list(to.shape)}, but the source is "
                f"{origin.format.dtype}{list(origin.shape)}\nA copy changes neither."
            )
        if to.device == origin.device and _meet(to, origin):
            raise ArgumentError("memcpy: the destination overlaps the source\nCopy in two steps.")
        return cls(to, origin, *_region("memcpy", [to, origin], 3))

    @property
    def arrays(self) -> Sequence[Array]:
        return self.destination, self.source

    def run(self) -> None:
        source = self.source
        on_host = source if source.device is None else gpu_at(source.device).download(source)
        _write(on_host.raw(), self.destination)


@dataclass(frozen=True)
class Fill:
    destination: Array
    #: One element's bytes.
    element: bytes
    #: The 1, 2 or 4 bytes that the driver repeats.
    pattern: bytes
    extent: tuple[int, int, int]
    layout: Pitched

    @classmethod
    def of(cls, destination: Any, value: Any) -> Fill:
        array = _array("memset", destination, True)
        try:
            with np.errstate(over="raise"):
                element = np.array(value, numpy_dtype(array.format.dtype)).reshape(())
            exact = element.dtype.kind not in "iub" or element == value
        except (ArithmeticError, TypeError, ValueError):
            exact = False
        if not exact or value is None:
            raise ArgumentError(f"memset: {value!r} is not a {array.format.dtype}\nPass a number.")
        data = element.tobytes()
        if data[:4] != data[-4:]:
            raise ArgumentError(
                f"memset: the two halves of {value!r} as {array.format.dtype} differ\n"
                "The driver repeats at most 4 bytes. Fill with 0, or use memcpy."
            )
        extent, (layout,) = _region("memset", [array], 2)
        return cls(array, data, data[:4], extent, layout)

    @property
    def arrays(self) -> Sequence[Array]:
        return (self.destination,)

    def run(self) -> None:
        _write(np.frombuffer(self.element, f"u{len(self.element)}")[0], self.destination)


@dataclass(frozen=True)
class HostCall:
    run: Callable[[], object]
    arrays = ()


@dataclass(frozen=True)
class Subgraph:
    """A child graph. With no nodes, it is an empty node."""

    nodes: tuple[Node, ...] = ()
    arrays = ()


Operation: TypeAlias = KernelCall | Copy | Fill | HostCall | Subgraph


@dataclass(frozen=True, eq=False)
class Node:
    """One node of a `Graph`, which runs once those that it comes `after` have finished."""

    operation: Operation = field(repr=False)
    after: tuple[Node, ...] = field(repr=False)

    @property
    def result(self) -> Any:
        """What a kernel's call returns. Every launch of the graph writes these same arrays."""
        return self.operation.result if isinstance(self.operation, KernelCall) else None


def operations_of(nodes: Sequence[Node]) -> Iterator[tuple[Node, Operation]]:
    """Every node with its operation, those of child graphs too."""
    for node in nodes:
        yield node, node.operation
        if isinstance(node.operation, Subgraph):
            yield from operations_of(node.operation.nodes)


def run_in_order(nodes: Sequence[Node], operations: Mapping[Node, Operation]) -> None:
    """Run the nodes one by one, each as early as its dependencies let it, the last added first.

    The order in which they were added would hide a dependency that the author forgot.
    """
    done: set[Node] = set()
    pending = list(nodes)
    while pending:
        if waiting := [node for node in pending[-1].after if node not in done]:
            pending += waiting
        elif (node := pending.pop()) not in done:
            done.add(node)
            if isinstance(operation := operations[node], Subgraph):
                run_in_order(operation.nodes, operations)
            else:
                operation.run()


def _array(action: str, value: Any, written: bool) -> Array:
    role = "destination" if written else "source"
    try:
        array = view_of(value)
        numpy_dtype(array.format.dtype)
    except ArgumentError as error:
        raise ArgumentError(f"{action}: the {role}: {error.message}") from None
    except KeyError as error:
        raise ArgumentError(f"{action}: the {role}'s dtype {error} is none of tilegen's") from None
    if written and not array.writable:
        raise ArgumentError(f"{action}: the destination is read-only\nPass a writable array.")
    return array


def _meet(a: Array, b: Array) -> bool:
    return bool(np.shares_memory(a.raw(), b.raw()))


def _write(values: Any, destination: Array) -> None:
    if destination.device is None:
        np.copyto(destination.raw(), values)
    else:
        gpu_at(destination.device).store(values, destination)


def _region(
    action: str, arrays: Sequence[Array], most: int
) -> tuple[tuple[int, int, int], tuple[Pitched, ...]]:
    """Arrays of one shape as rows of bytes, in at most `most` dimensions."""
    shape, itemsize = arrays[0].shape, arrays[0].format.itemsize
    if 0 in shape:
        return (0, 1, 1), (Pitched(0, 1),) * len(arrays)
    # Innermost first. An axis joins the one before it wherever it follows on in every array.
    sizes, strides = [itemsize], [[1] * len(arrays)]
    for axis in sorted(range(len(shape)), key=lambda axis: arrays[0].format.strides[axis]):
        steps = [array.format.strides[axis] * itemsize for array in arrays]
        if steps == [step * sizes[-1] for step in strides[-1]]:
            sizes[-1] *= shape[axis]
        elif shape[axis] > 1:
            sizes.append(shape[axis])
            strides.append(steps)
    width, rows, slices = [*sizes, 1, 1][:3]
    pitches = strides[1] if rows > 1 else [width] * len(arrays)
    planes = strides[2] if slices > 1 else [pitch * rows for pitch in pitches]
    pairs = list(zip(pitches, planes, strict=True))
    if len(sizes) > most or any(p < width or q % p or q < p * rows for p, q in pairs):
        shown = " and ".join(str(array.format.strides) for array in arrays)
        raise ArgumentError(
            f"{action}: shape {shape} with strides {shown} is not a pitched region\n"
            f"That is contiguous rows at even distances, in at most {most} dimensions. "
            "Use a kernel for this one."
        )
    return (width, rows, slices), tuple(Pitched(p, q // p) for p, q in pairs)
