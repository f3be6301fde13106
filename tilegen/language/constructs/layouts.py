"""`T.Layout` and `T.Fragment`, which give a layout as a Python function of the indices.

The compiler's layouts are lists of digits `(extent, stride, axis)`, like CuTe's modes; see
docs/layouts.md. So the function is evaluated at every index, and digits are fitted to that table.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilegen import layout as digits
from tilegen._moved import tilelang_members
from tilegen.errors import CompileError, PerformanceWarning
from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import Buffer, size_node
from tilegen.language.tracing.indices import as_list, integer, simplified, static
from tilegen.language.tracing.tracer import current_kernel, here, refuse, tracing
from tilegen.language.tracing.values import Value, expression
from tilegen.layout.automatic import Automatic
from tilegen.layout.core import LANE, OFFSET, REG, WARP

Table = np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class Layout:
    """Maps the indices of a buffer to those of a dense array, which may have another rank."""

    shape: Sequence[Any]
    forward_fn: Callable[..., Any]

    __getattr__ = tilelang_members("Layout")

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        return as_list(self.forward_fn(*indices))

    def __call__(self, *indices: Any) -> list[Any]:
        return self.map_forward_index(indices)


class _Replicas(int):
    """A fragment's `replicate` is a count, and in TileLang also a method that multiplies it."""

    fragment: Any

    def __call__(self, replicate: int) -> Fragment:
        old, count = self.fragment, int(self)
        threads = old.get_thread_size()

        def place(*indices: Any) -> tuple[Any, list[Any]]:
            *own, copy = indices if count * replicate > 1 else (*indices, 0)
            thread, *register = old.place(*own, copy % count)
            return thread + copy // count * threads, register

        return Fragment(old.shape, place, replicate=count * replicate)


@dataclass(frozen=True, eq=False)
class Fragment:
    """Maps the indices of a tile, and a replica's number, to a thread and its register."""

    shape: Sequence[Any]
    forward_fn: Callable[..., Any] | None = None
    forward_thread_fn: Callable[..., Any] | None = None
    replicate: int = 1
    forward_index_fn: Callable[..., Any] | None = None

    __getattr__ = tilelang_members("Fragment")

    def __post_init__(self) -> None:
        count = _Replicas(static(self.replicate, "replicate", 1))
        count.fragment = self
        object.__setattr__(self, "replicate", count)

    def place(self, *indices: Any) -> list[Any]:
        """The thread and then the register's indices, for indices that end with the replica."""
        own = indices[:-1]
        arguments = indices if self.replicate > 1 else own
        if self.forward_fn:
            thread, register = self.forward_fn(*arguments)
        elif self.forward_thread_fn:
            thread = self.forward_thread_fn(*arguments)
            register = self.forward_index_fn(*own) if self.forward_index_fn else own
        else:
            refuse("T.Fragment needs `forward_fn` or `forward_thread_fn`")
        return [thread, *as_list(register)]


def tables(function: Callable[..., Any], shape: Sequence[int]) -> list[Table]:
    """Each result of `function` at every index."""
    try:
        results = [np.broadcast_to(r, shape) for r in as_list(function(*np.indices(shape)))]
    except (ValueError, TypeError, CompileError):
        # It branches on its arguments, or calls a function of scalars.
        rows = [[int(r) for r in as_list(function(*index))] for index in np.ndindex(*shape)]
        results = [column.reshape(shape) for column in np.array(rows).T]
    if any(result.dtype.kind not in "iu" or result.min() < 0 for result in results):
        refuse("a layout's function must give integers that are not negative")
    return results


def _flat(tables: Sequence[Table]) -> Table:
    return np.asarray(np.ravel_multi_index(tuple(tables), [t.max() + 1 for t in tables]))


def _fit(tables: Mapping[str, Table]) -> list[list[tuple[int, int, str]]] | None:
    """For each dimension, the digits that give these positions, if there are any."""
    stacked = np.stack(list(tables.values()), axis=-1)
    shape, dims = stacked.shape[:-1], []
    for dim, size in enumerate(shape):
        line = stacked[tuple(slice(None) if d == dim else 0 for d in range(len(shape)))]
        found: list[tuple[int, int, str]] = []
        while len(line) > 1:
            (moved,) = np.nonzero(line[1])
            if len(moved) != 1:
                return None
            steady = (line == np.arange(len(line))[:, None] * line[1]).all(axis=1)
            extent = len(line) if steady.all() else int(steady.argmin())
            if extent < 2:
                return None
            found.insert(0, (extent, int(line[1, moved[0]]), list(tables)[moved[0]]))
            line = line[::extent]
        assert prod(extent for extent, _, _ in found) >= size
        dims.append(found)
    fitted = digits.Layout(dims, shape=shape).table()
    return dims if all(np.all(fitted.get(axis, 0) == t) for axis, t in tables.items()) else None


def _check_distinct(positions: Table, what: str) -> None:
    if np.unique(positions).size != positions.size:
        refuse(f"the layout of {what} puts two elements in one place")


def _check_shape(layout: Any, shape: Sequence[Any], what: str) -> None:
    sizes = as_list(layout.shape)
    differences = [simplified(integer(a - b, "a size")) for a, b in zip(sizes, shape, strict=False)]
    if len(sizes) != len(shape) or any(isinstance(d, Value) or d for d in differences):
        refuse(f"a layout of shape {sizes} is given for {what}, whose shape is {list(shape)}")


def _unfitted(what: str) -> None:
    message = f"{here()}: the layout of {what} is not made of digits; tilegen chooses its own"
    warnings.warn(message, PerformanceWarning, stacklevel=2)


def _shared_layout(layout: Layout, shape: Sequence[int], what: str) -> digits.Layout | None:
    offsets = _flat(tables(layout.forward_fn, shape))
    _check_distinct(offsets, what)
    swizzles = [digits.Swizzle(0, 0)] + [
        digits.Swizzle(bits, base, shift)
        for shift in (3, 4, 5, 2, 1)
        for bits in range(1, shift + 1)
        for base in range(5)
    ]
    for swizzle in swizzles:
        if (dims := _fit({OFFSET: swizzle(offsets)})) is not None:
            return digits.Layout(dims, swizzle=swizzle, shape=shape)
    _unfitted(what)
    return None


def thread_layout(layout: Any, shape: Sequence[Any], what: str) -> digits.Layout | None:
    """The layout of a fragment or a parallel loop."""
    if not isinstance(layout, Fragment | digits.Layout):
        refuse(f"the layout of {what} must be a T.Fragment, not {layout!r}")
    _check_shape(layout, shape, what)
    sizes = [static(size, f"an extent of {what}") for size in shape]
    if isinstance(layout, digits.Layout):
        return layout
    thread, *register = tables(layout.place, [*sizes, static(layout.replicate, "replicate", 1)])
    threads = prod(current_kernel("a layout").threads)
    if thread.max() >= threads:
        refuse(f"the layout of {what} uses thread {thread.max()}, but there are {threads} threads")
    flat = _flat(register) if register else np.zeros_like(thread)
    _check_distinct(_flat([thread, flat]), what)
    # Each thread's registers are numbered in the author's order, without gaps.
    order = np.lexsort((flat.ravel(), thread.ravel()))
    ranks, owners = np.empty_like(order), thread.ravel()[order]
    ranks[order] = np.arange(order.size) - np.searchsorted(owners, owners)
    warp, lane = np.divmod(thread, WARP_THREADS)
    dims = _fit({REG: ranks.reshape(thread.shape), LANE: lane, WARP: warp})
    if dims is None:
        _unfitted(what)
        return None
    return digits.Layout(dims[:-1], dims[-1], shape=sizes)


def _stored_shape(buffer: Buffer, layout: Layout, indices: Sequence[Value]) -> list[Any]:
    """The shape that the layout maps to. A dynamic extent is taken at the last index."""
    facts = tracing("a layout").facts
    for index, size in zip(indices, buffer.shape, strict=True):
        if isinstance(size, int):
            facts.count(index.expr, max(size, 1))
    last = layout.map_forward_index([size - 1 for size in buffer.shape])
    shape = []
    for result, end in zip(layout.map_forward_index(indices), last, strict=True):
        most = facts.bounds(expression(result))[1]
        shape.append(most + 1 if isinstance(end, int) or most < 2**16 else end + 1)
    return shape


def _reorder(buffer: Buffer, layout: Layout) -> None:
    """Store a global tensor's elements where the layout says, for the rest of this kernel."""
    kernel, node = current_kernel("T.annotate_layout"), buffer.node
    probes = [Value(ex.variable("index"), kernel.frame) for _ in buffer.shape]
    results = layout.map_forward_index(probes)
    if len(results) == len(probes) and all(a is b for a, b in zip(results, probes, strict=True)):
        return
    if node in kernel.accessed or node.strides is not None:
        refuse(f"a layout for {buffer} must come before its first use, and the tensor be dense")
    shape = _stored_shape(buffer, layout, probes)
    size, room = prod(shape), prod(buffer.shape)
    if isinstance(size, int) and isinstance(room, int) and size != room:
        refuse(
            f"the layout spreads {buffer} over {shape}: {size} elements instead of {room}",
            "Pad the tensor to whole tiles of the layout.",
        )
    extents = tuple(size_node(integer(extent, "an extent")) for extent in shape)
    stored = ir.Buffer(node.name, extents, node.dtype, "global", here(), base=node.root)
    tracing("a layout").declare(stored)
    kernel.reordered[node] = stored, lambda *indices: layout.map_forward_index(indices)


def annotate_layout(layout_map: Mapping[Buffer, Any]) -> None:
    """Pin the layouts of tiles, or change where a global tensor's elements are stored."""
    kernel = current_kernel("T.annotate_layout")
    for buffer, layout in layout_map.items():
        if not isinstance(buffer, Buffer):
            refuse(f"T.annotate_layout takes whole buffers, not {buffer!r}")
        if isinstance(layout, Automatic) or buffer.scope() == "local":
            continue  # Each thread has the whole of a private array, whatever is said of it.
        if callable(layout) and not isinstance(layout, Layout):
            layout = Layout(buffer.shape, layout)
        scope, fitted = buffer.scope(), None
        if scope == "fragment":
            fitted = thread_layout(layout, buffer.shape, buffer.name)
        elif isinstance(layout, Layout) and scope in ("global", "shared"):
            _check_shape(layout, buffer.shape, buffer.name)
            if scope == "global":
                _reorder(buffer, layout)
            else:
                fitted = _shared_layout(layout, list(map(int, buffer.shape)), buffer.name)
        elif isinstance(layout, digits.Layout) and scope == "shared":
            _check_shape(layout, buffer.shape, buffer.name)
            fitted = layout
        else:
            refuse(f"{buffer} is in {scope} memory, and cannot take the layout {layout!r}")
        if fitted is not None:
            kernel.layouts[buffer.node] = fitted
