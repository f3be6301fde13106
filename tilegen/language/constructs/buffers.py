"""Tensors and tiles as authors see them: indexed by element, or sliced into boxes."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

from tilegen.ir import nodes as ir
from tilegen.ir.expr import Expr, constant
from tilegen.language.constructs.vector_access import load_vector, store_vector
from tilegen.language.tracing import host_sizes
from tilegen.language.tracing.indices import Index, as_list, integer, shortened
from tilegen.language.tracing.ranges import length
from tilegen.language.tracing.scalars import all_of, index_to_coordinates
from tilegen.language.tracing.tracer import (
    current_kernel,
    guarded,
    may_raise,
    on_device,
    refuse,
    tracing,
)
from tilegen.language.tracing.values import DType, Value, expression, is_scalar, select
from tilegen.language.tracing.vectors import Ramp, Vector, lanes_of, spread


def describe(dtype: str, shape: Sequence[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The strides of a row-major array, in elements."""
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1]


def _is_negative(index: Index) -> bool:
    """Whether it provably is."""
    if isinstance(index, Value):
        return index.has_minus and tracing("an index").facts.bounds(index.use())[1] < 0
    return index < 0


class _Tile:
    """A buffer or a slice, which refuses to be used as a number or iterated over."""

    def as_scalar(self, *_: object) -> NoReturn:
        refuse(f"{self} is a tile, but one number is needed here", "Index it in a T.Parallel loop.")

    __bool__ = __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __matmul__ = as_scalar
    __radd__ = __rsub__ = __rmul__ = as_scalar

    def __iter__(self) -> NoReturn:
        refuse(f"{self} cannot be iterated over", "Loop over its indices.")

    def __eq__(self, other: object) -> bool:
        return self.as_scalar() if is_scalar(other) else self is other

    __hash__ = object.__hash__

    def _padded(self, items: list[Any], rank: int) -> list[Any]:
        if len(items) > rank:
            refuse(f"{self} has {rank} dimensions, but is given {len(items)} indices")
        return items + [slice(None)] * (rank - len(items))


class Buffer(_Tile):
    """A global tensor, a tile, a thread's private array, or an array of barriers."""

    def __init__(self, node: ir.Buffer) -> None:
        tracer = tracing("a buffer")
        self.node = tracer.declare(node)
        self.name, self.dtype = node.name, DType(node.dtype)
        self.shape = tuple(size if isinstance(size, int) else Value(size) for size in node.shape)
        self._tracer = tracer
        #: The launch that it belongs to, if it is not a parameter or a workspace.
        self._kernel = tracer.kernel if node.scope != "global" else None
        #: For a tensor over a computed address: that address, which lasts as long as any value.
        self.address: Value | None = None

    @property
    def strides(self) -> tuple[Any, ...]:
        if self.node.strides is not None:
            return tuple(s if isinstance(s, int) else Value(s) for s in self.node.strides)
        return dense_strides(self.shape)[: len(self.shape)]

    @property
    def data(self) -> Buffer:
        """What `T.Tensor(shape, dtype, data)` takes to view this buffer anew."""
        return self

    def scope(self) -> str:
        return self.node.scope

    def __repr__(self) -> str:
        return f"{self.name} ({describe(self.dtype, self.shape)})"

    def access(self) -> ir.Buffer:
        """The IR's buffer, for a statement of the current kernel."""
        kernel = current_kernel(f"the buffer {self.name}")
        if self._tracer.kernel is not kernel or self._kernel not in (None, kernel):
            refuse(
                f"{self.name} belongs to another kernel, where {self.node.span} made it",
                "On-chip memory lasts for one launch; pass data on in a T.alloc_global.",
            )
        if self.address is not None:
            self.address.use()
        kernel.accessed.add(self.node)
        return self.node

    @property
    def is_reordered(self) -> bool:
        return self.node in current_kernel(f"the buffer {self.name}").reordered

    @property
    def safe_value(self) -> Any:
        """What a load outside the tensor gives, if `T.annotate_safe_value` has said."""
        return current_kernel(f"the buffer {self.name}").safe_values.get(self.node.root)

    def contains(self, indices: Sequence[Index]) -> Value:
        return all_of([(i >= 0) & (i < size) for i, size in zip(indices, self.shape, strict=True)])

    def access_ptr(self, access_mask: Any = "r", *_: Any, offset: Any = 0, **__: Any) -> Pointer:
        """The address of the element at a row-major position."""
        return Pointer(as_box(self, "a buffer").moved(offset))

    def vload(self, begin: Any, dtype: object = None) -> Any:
        *row, first = as_list(begin)
        lanes = DType(dtype or self.dtype).lanes
        return self[(*row, Ramp(first, 1, lanes) if lanes > 1 else first)]

    def vstore(self, begin: Any, value: Any) -> None:
        *row, first = as_list(begin)
        self[(*row, Ramp(first, 1, len(value)) if isinstance(value, Vector) else first)] = value

    def place(self, indices: Sequence[Index]) -> tuple[ir.Buffer, Sequence[Index], Value | None]:
        """The IR buffer and the indices at which an element is stored, and a bounds check or None.

        Only a global tensor with a `T.annotate_layout` is stored elsewhere and needs that check.
        """
        node, kernel = self.access(), self._tracer.kernel
        if not kernel or node not in kernel.reordered:
            return node, indices, None
        stored, forward = kernel.reordered[node]
        return stored, forward(*indices), self.contains(indices)

    def load(self, indices: Sequence[Index]) -> Value:
        node, stored, inside = self.place(indices)
        value = Value(node.load([expression(index) for index in stored]), reads=True)
        if (safe := self.safe_value) is not None:
            return select(self.contains(indices), value, self.dtype(safe))
        return value if inside is None else select(inside, value, self.dtype(0))

    def store(self, indices: Sequence[Index], value: Any) -> None:
        self.check_addressable()
        node, stored, inside = self.place(indices)
        store = ir.Store(node, tuple(map(expression, stored)), expression(value, node.dtype))
        with nullcontext() if inside is None else guarded(inside.use()):
            on_device("a store").emit(store)

    def check_addressable(self) -> None:
        if self.node.scope == "tmem":
            refuse(f"{self.name} is in tensor memory", "T.copy it to or from a fragment.")
        if self.node.scope == "barrier":
            refuse(
                f"{self.name} holds barriers", "Use T.mbarrier_arrive or T.mbarrier_wait_parity."
            )

    def _from_end(self, index: Any, dim: int) -> Index:
        result = shortened(integer(index, f"an index of {self.name}"))
        may_raise(IndexError)
        return integer(result + self.shape[dim], "an index") if _is_negative(result) else result

    def _items(self, key: Any) -> list[Any]:
        items = as_list(key)
        for position, item in enumerate(items):
            if item is Ellipsis:
                missing = len(self.shape) - len(items) + 1
                items[position : position + 1] = [slice(None)] * missing
                break
        return self._padded(items, len(self.shape))

    def _locate(self, key: Any) -> list[Index] | Box:
        starts: list[Index] = []
        extents: list[Index] = []
        sliced = []
        for dim, item in enumerate(self._items(key)):
            if not isinstance(item, slice):
                starts.append(self._from_end(item, dim))
                extents.append(1)
                continue
            if item.step is not None and not (isinstance(item.step, int) and item.step == 1):
                refuse(
                    f"a slice of {self.name} has the step {item.step}",
                    "Slices are contiguous. Index the elements in a T.Parallel loop.",
                )
            start = 0 if item.start is None else self._from_end(item.start, dim)
            stop = self.shape[dim] if item.stop is None else self._from_end(item.stop, dim)
            starts.append(start)
            extents.append(length(start, stop))
            sliced.append(dim)
        if not sliced and self.node.scope != "barrier":
            return starts
        return Box(self, tuple(starts), tuple(extents), tuple(sliced))

    def __getitem__(self, key: Any) -> Any:
        if any(isinstance(index, Vector) for index in as_list(key)):
            return load_vector(self, as_list(key))
        where = self._locate(key)
        return where if isinstance(where, Box) else Element(self, where)

    def __setitem__(self, key: Any, value: Any) -> None:
        if any(isinstance(index, Vector) for index in as_list(key)):
            store_vector(self, as_list(key), value)
        elif not isinstance(where := self._locate(key), Box):
            self.store(where, value)
        elif isinstance(value, Vector):
            store_vector(self, where.vector_indices(), value)
        else:
            self._tracer.assign_slice(where, value)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __deepcopy__(self, memo: object) -> Buffer:
        return self


class VectorBuffer(Buffer):
    """A buffer declared with a vector type. Its last index counts vectors.

    In all else, its `shape` and `dtype` too, it is the buffer of their lanes, laid end to end.
    """

    def __init__(self, elements: Buffer, lanes: int) -> None:
        vars(self).update(vars(elements))
        self.elements, self.lanes = elements, lanes

    def _key(self, key: Any) -> tuple[Any, ...]:
        *row, last = self._items(key)
        if isinstance(last, slice):
            start, stop = (
                end if end is None else end * self.lanes for end in (last.start, last.stop)
            )
            return *row, slice(start, stop, last.step)
        first = self._from_end(last * self.lanes, -1)
        is_sliced = any(isinstance(index, slice) for index in row)
        return *row, slice(first, first + self.lanes) if is_sliced else Ramp(first, 1, self.lanes)

    def __getitem__(self, key: Any) -> Any:
        return self.elements[self._key(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.elements[self._key(key)] = value


class VectorVariable(Vector):
    """A mutable vector, from `T.alloc_var`. Like a `Variable`, it is read afresh at each use."""

    def __init__(self, buffer: Buffer, made_for: Sequence[str]) -> None:
        self.buffer, self.unclaimed = buffer, made_for

    @property
    def lanes(self) -> tuple[Value, ...]:
        return tuple(self.buffer.load([lane]) for lane in range(len(self)))

    def __len__(self) -> int:
        return len(self.buffer)

    def __setitem__(self, lane: Any, value: Any) -> None:
        self.buffer[lane] = value

    def assign(self, value: Any) -> None:
        self.buffer[:] = spread(lanes_of(value), len(self))


class Element(Value):
    """`buffer[indices]`: a value, a place to update, or the corner of a box."""

    def __init__(self, buffer: Buffer, indices: Sequence[Index]) -> None:
        super().__init__(buffer.load(indices).expr, reads=True)
        self.buffer, self.indices = buffer, tuple(indices)
        self.nodes += sum(index.nodes for index in indices if isinstance(index, Value))

    def use(self) -> Expr:
        self.buffer.check_addressable()
        return super().use()

    def spelling(self) -> str:
        return f"{self.buffer.name}[{', '.join(map(str, self.indices))}]"


class Variable(Element):
    """A mutable scalar, from `T.alloc_var`. Assigning to its name stores, and reading it loads."""

    def __init__(
        self, buffer: Buffer, indices: Sequence[Index] = (0,), made_for: Sequence[str] | None = None
    ) -> None:
        super().__init__(buffer, indices)
        #: The names that it was allocated for. Any other name that it is assigned to gets a copy.
        self.unclaimed = made_for or ()
        #: What `T.alloc_var` returned reads afresh at each use, so that containers can hold it.
        self._follows = made_for is not None

    def assign(self, value: Any) -> None:
        self.buffer.store(self.indices, value)

    def current(self) -> Variable:
        return Variable(self.buffer, self.indices)

    def use(self) -> Expr:
        if self._follows:
            Element.__init__(self, self.buffer, self.indices)
        return super().use()

    def __getitem__(self, key: Any) -> Any:
        return self.buffer[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.buffer[key] = value

    def __iter__(self) -> Iterator[Any]:
        refuse(f"{self.buffer.name} is one number, and cannot be iterated over")

    def spelling(self) -> str:
        return self.buffer.name


class _Range(NamedTuple):
    """One dimension of a slice, as TVM's regions give it."""

    min: Index
    extent: Index


@dataclass(frozen=True, eq=False)
class Box(_Tile):
    """A slice of a buffer. Unlike the IR's regions, it may have run-time extents."""

    buffer: Buffer
    starts: tuple[Index, ...]
    extents: tuple[Index, ...]
    #: The dimensions that the author sliced rather than indexed.
    sliced: tuple[int, ...]
    #: Dimensions of extent 1 that count all the same, since a copy's other side may be longer.
    kept: tuple[int, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(self.extents[dim] for dim in self.sliced)

    @property
    def dims(self) -> list[int]:
        """The dimensions whose extent is not 1. A copy pairs these up with the other side's."""
        sizes = enumerate(self.extents)
        return [d for d, size in sizes if isinstance(size, Value) or size != 1 or d in self.kept]

    @property
    def sizes(self) -> list[Index]:
        """The extents of `dims`."""
        return [self.extents[dim] for dim in self.dims]

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, int) for extent in self.extents)

    def indices(self, offsets: Sequence[Index], dims: Sequence[int] | None = None) -> list[Index]:
        """The buffer's indices for offsets along `dims`."""
        indices = list(self.starts)
        for dim, offset in zip(self.dims if dims is None else dims, offsets, strict=True):
            indices[dim] = indices[dim] + offset
        return indices

    def at(self, offsets: Sequence[Index]) -> Box:
        """The one element at these offsets along `dims`."""
        return Box(self.buffer, tuple(self.indices(offsets)), (1,) * len(self.starts), ())

    def row(self, count: int) -> Box:
        """The first element and those after it in its row, `count` in all."""
        rank = len(self.starts)
        return Box(self.buffer, self.starts, (*(1,) * (rank - 1), count)[:rank], ())

    def moved(self, offset: Any) -> Box:
        """The element that is so many places after the first one, in row-major order."""
        offset = integer(offset, "`offset`")
        if isinstance(offset, int) and not offset:
            return self
        if self.buffer.node.strides is not None:
            refuse(f"`offset` needs a dense buffer, but {self.buffer.name} has strides")
        terms = zip(self.starts, self.buffer.strides, strict=True)
        flat = sum(start * stride for start, stride in terms) + offset
        starts = tuple(index_to_coordinates(flat, self.buffer.shape))
        return Box(self.buffer, starts, (1,) * len(starts), ())

    def vector_indices(self) -> list[Any]:
        """The indices, one of them a ramp, of a slice that stands for a vector."""
        if len(self.dims) != 1 or not self.is_static:
            refuse(f"{self} is not a vector", "Slice one dimension, to a constant length.")
        indices: list[Any] = list(self.starts)
        indices[self.dims[0]] = Ramp(self.starts[self.dims[0]], 1, self.sizes[0])
        return indices

    def as_vector(self) -> Vector:
        return load_vector(self.buffer, self.vector_indices())

    def __getitem__(self, key: Any) -> Any:
        return self.buffer[self._key(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.buffer[self._key(key)] = value

    def _key(self, key: Any) -> tuple[Any, ...]:
        items = self._padded(list(key) if isinstance(key, tuple) else [key], len(self.sliced))
        result: list[Any] = list(self.starts)
        for dim, item in zip(self.sliced, items, strict=True):
            start, extent = self.starts[dim], self.extents[dim]
            if isinstance(item, slice):
                first = 0 if item.start is None else self._offset(item.start, extent, True)
                stop = extent if item.stop is None else self._offset(item.stop, extent, True)
                result[dim] = slice(start + first, start + stop, item.step)
            else:
                result[dim] = start + self._offset(item, extent, False)
        return tuple(result)

    def _offset(self, index: Any, extent: Index, clamps: bool) -> Index:
        """An index into the slice, or a bound of a slice of it, by Python's rules."""
        offset = integer(index, f"an index of {self.buffer.name}")
        offset = offset + extent if _is_negative(offset) else offset
        if isinstance(offset, int) and isinstance(extent, int):
            if clamps:
                return min(max(offset, 0), extent)
            if not 0 <= offset < extent:
                refuse(f"the index {index} is outside {self}", "Index the buffer itself.")
        return offset

    def check_bounds(self) -> None:
        buffer = self.buffer
        for dim, (start, extent) in enumerate(zip(self.starts, self.extents, strict=True)):
            if isinstance(extent, int) and extent <= 0 and buffer.node.scope != "global":
                refuse(f"{self} is empty", "A slice's stop must be greater than its start.")
            if buffer.node.scope == "global" or not isinstance(extent, int):
                continue
            first = start if isinstance(start, int) else 0
            if first < 0 or first + extent > buffer.shape[dim]:
                refuse(
                    f"{self} reaches outside {buffer}, in dimension {dim}",
                    "Only global tensors may be accessed past their edge. Shrink the slice.",
                )

    @property
    def region(self) -> list[_Range]:
        """Each dimension's start and extent, for helpers that were written for TVM's slices."""
        return list(map(_Range, self.starts, self.extents))

    def as_region(self, what: str) -> ir.Region:
        """The slice as an IR region, which needs constant extents."""
        if not self.is_static:
            refuse(
                f"{what} needs extents known at compile time, but {self} has run-time ones",
                "Write the slice as `start : start + size`, with a constant size.",
            )
        if self.buffer.is_reordered:
            refuse(f"{what} cannot use {self.buffer.name}, which has a layout", "T.copy it first.")
        self.check_bounds()
        starts = tuple(expression(start) for start in self.starts)
        return ir.Region(self.buffer.access(), starts, tuple(map(int, self.extents)))

    def __repr__(self) -> str:
        return f"{self.buffer.name} ({describe(self.dtype, self.shape)})"


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of a box's first element."""

    box: Box


def as_box(operand: Any, what: str) -> Box:
    """A buffer, a slice or one element."""
    if isinstance(operand, Box):
        return operand
    if isinstance(operand, Buffer):
        rank = len(operand.shape)
        operand = operand.elements if isinstance(operand, VectorBuffer) else operand
        return Box(operand, (0,) * rank, operand.shape, tuple(range(rank)))
    if isinstance(operand, Element):
        return Box(operand.buffer, operand.indices, (1,) * len(operand.indices), ())
    refuse(
        f"{what} must be a buffer, a slice or an element of one, not {operand!r}",
        "A name bound to an element holds only its value; write the element in place.",
    )


def region_in(operand: Any, what: str, *scopes: str) -> ir.Region:
    """An operand as an IR region, which must be in one of these memory spaces."""
    box = as_box(operand, what)
    if scopes and box.buffer.node.scope not in scopes:
        refuse(
            f"{what} must be in {' or '.join(scopes)} memory, "
            f"but {box} is in {box.buffer.node.scope} memory",
            "T.copy it to a tile of that kind first.",
        )
    return box.as_region(what)


def one_barrier(operand: Any, what: str) -> ir.Region:
    if not isinstance(operand, Buffer | Box) or as_box(operand, what).buffer.scope() != "barrier":
        refuse(f"{what} needs a barrier, not {operand!r}", "Make one with T.alloc_barrier.")
    region = as_box(operand, what).as_region(what)
    if region.shape:
        refuse(f"{what} needs one barrier, but is given {region.shape[0]}", "Index the array.")
    return region


def size_node(size: Index) -> ir.Size:
    """A dimension or stride as the IR holds it."""
    if isinstance(size, int):
        return size
    if size.frame is not None:
        refuse(
            f"the size {size} is computed on the device",
            "A tensor's shape depends only on constants, T.dynamic sizes and scalar parameters.",
        )
    known = constant(size.use())
    return host_sizes.spelt_out(size.expr) if known is None else known
