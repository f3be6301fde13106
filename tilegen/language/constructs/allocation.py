"""Declaring tensors, allocating tiles, and viewing either in another shape."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, Self

from tilegen.hardware.dtypes import packed_bits
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import (
    Buffer,
    Variable,
    VectorBuffer,
    VectorVariable,
    as_box,
    describe,
    size_node,
)
from tilegen.language.tracing.dtypes import name_of
from tilegen.language.tracing.indices import (
    Index,
    as_list,
    integer,
    one_or_tuple,
    simplified,
    static,
)
from tilegen.language.tracing.tracer import current_kernel, here, on_device, refuse, tracing
from tilegen.language.tracing.values import DType, Value, convert, expression, scalar

_SCOPES: dict[str, ir.Scope] = {
    "global": "global",
    "shared": "shared",
    "shared.dyn": "shared",
    "shared.tmem": "tmem",
    "local": "local",
    "local.var": "local",
    "local.fragment": "fragment",
}
#: An mbarrier's count has 20 bits (PTX ISA, "Contents of the mbarrier object").
MAX_ARRIVALS = 2**20 - 1


def _sizes(shape: Any, what: str) -> tuple[Index, ...]:
    sizes = tuple(integer(size, what) for size in as_list(shape))
    if any(isinstance(size, int) and size < 0 for size in sizes):
        refuse(f"{what} is negative in {list(sizes)}")
    return sizes


def _in_lanes(shape: Any, dtype: object) -> tuple[list[Any], DType, int]:
    """An array of vectors as one of their lanes, and the number of those."""
    sizes, name = as_list(shape), DType(dtype)
    if name.lanes > 1:
        sizes = [*sizes[:-1], (sizes[-1] if sizes else 1) * name.lanes]
    return sizes, name.with_lanes(1), name.lanes


def _of_vectors(buffer: Buffer, lanes: int) -> Buffer:
    return VectorBuffer(buffer, lanes) if lanes > 1 else buffer


class _Optional:
    """Lets an annotation be written `T.Tensor(...) | None`."""

    def __or__(self, other: None) -> Self:
        return self

    __ror__ = __or__


@dataclass(frozen=True, eq=False)
class TensorType(_Optional):
    """The annotation of a tensor parameter."""

    shape: tuple[Index, ...]
    dtype: DType
    strides: tuple[Index, ...] | None = None
    #: It was declared with a vector type of so many lanes, which `shape` counts singly.
    lanes: int = 1

    def buffer(self, name: str, **fields: Any) -> Buffer:
        shape = tuple(map(size_node, self.shape))
        strides = self.strides and tuple(map(size_node, self.strides))
        fields.setdefault("span", here())
        node = ir.Buffer(name, shape, str(self.dtype), "global", strides=strides, **fields)
        return _of_vectors(Buffer(node), self.lanes)

    def __repr__(self) -> str:
        return describe(self.dtype, self.shape)


class _Annotation(_Optional):
    """`T.Tensor(shape, dtype)`, or `T.Tensor[shape, dtype]`."""

    def __call__(
        self,
        shape: Any,
        dtype: object = "float32",
        data: Any = None,
        strides: Any = None,
        scope: str | None = None,
    ) -> Any:
        if data is not None:
            return view(data, shape, dtype, strides)
        shape, dtype, lanes = _in_lanes(shape, dtype)
        if lanes > 1 and strides is not None:
            refuse("a tensor of vectors must be dense", f"Declare it as {dtype}, and use T.Ramp.")
        sizes = _sizes(shape, "a tensor's dimension")
        steps = None if strides is None else _sizes(strides, "a tensor's stride")
        if steps is not None and len(steps) != len(sizes):
            refuse(f"a tensor of {len(sizes)} dimensions has {len(steps)} strides")
        return TensorType(sizes, dtype, steps, lanes)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Buffer)

    def __getitem__(self, key: Any) -> Any:
        arguments = key if isinstance(key, tuple) else (key,)
        if all(isinstance(item, int | Value) for item in arguments):
            arguments = (arguments,)
        # `T.Tensor[[int, int], dtype]` gives only a rank: the argument supplies the sizes.
        if any(size is int or size is Ellipsis for size in as_list(arguments[0])):
            return self
        return self(*arguments)


class _StridedAnnotation(_Annotation):
    def __call__(  # type: ignore[override]
        self, shape: Any, strides: Any, dtype: object = "float32", scope: str | None = None
    ) -> Any:
        return super().__call__(shape, dtype, strides=strides)


Tensor = _Annotation()
StridedTensor = _StridedAnnotation()


class Ref:
    """Annotates a macro's parameter that stands for the caller's variable or element."""


@cache
def _size_variable(name: str, dtype: str) -> ex.Var:
    return ex.variable(name, dtype)


def split_names(names: str, what: str) -> list[str]:
    parts = re.findall(r"[^,\s]+", names) if isinstance(names, str) else []
    return parts or refuse(f'{what} takes names, as in {what}("M, N"), not {names!r}')


def dynamic(name: str, dtype: object = "int32") -> Any:
    """A size that each launch reads from its tensors. Equal names are one size."""
    if name_of(dtype) not in ("int32", "int64"):
        refuse(f"a size is int32 or int64, not {dtype}")
    sizes = [Value(_size_variable(n, name_of(dtype))) for n in split_names(name, "T.dynamic")]
    return one_or_tuple(sizes)


def allocate(shape: Any, dtype: object, scope: str, name: str | None = None) -> Buffer:
    if scope not in _SCOPES:
        refuse(f"unknown scope {scope!r}", f"Use one of {', '.join(_SCOPES)}.")
    if scope == "global":
        return alloc_global(shape, dtype)
    name = name or on_device("an allocation").target_name(_SCOPES[scope])
    shape, dtype, lanes = _in_lanes(shape, dtype)
    sizes = tuple(static(size, f"a dimension of {name}", 1) for size in shape)
    return _of_vectors(Buffer(ir.Buffer(name, sizes, str(dtype), _SCOPES[scope], here())), lanes)


def alloc_shared(shape: Any, dtype: object, scope: str = "shared.dyn") -> Buffer:
    """An uninitialised tile in the block's shared memory."""
    return allocate(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: object, scope: str = "local.fragment") -> Buffer:
    """An uninitialised tile spread over the registers of the block's threads."""
    return allocate(shape, dtype, scope)


def alloc_local(shape: Any, dtype: object, scope: str = "local") -> Buffer:
    """An uninitialised array for each thread. As in TileLang, the size 0 gives one element."""
    return allocate(1 if type(shape) is int and shape == 0 else shape, dtype, scope)


def alloc_buffer(shape: Any, dtype: object = "float32", scope: str = "global") -> Buffer:
    return allocate(shape, dtype, scope)


def alloc_tmem(shape: Any, dtype: object) -> Buffer:
    """An uninitialised tile in tensor memory."""
    if len(as_list(shape)) < 2:
        refuse("a tile in tensor memory needs two dimensions, lanes and columns")
    return allocate(shape, dtype, "shared.tmem")


def alloc_var(dtype: object, *args: Any, scope: str = "local.var", init: Any = None) -> Any:
    """A mutable scalar or vector for each thread, set here to `init` or to 0."""
    values = [value for value in (*args, init) if not (value is None or isinstance(value, str))]
    if len(values) > 1:
        refuse("T.alloc_var is given more than one initial value")
    for given in (scope, *(value for value in args if isinstance(value, str))):
        if _SCOPES.get(given) != "local":
            refuse(
                f"T.alloc_var makes a scalar for each thread, and cannot be in {given!r}",
                "Use T.alloc_shared((1,), dtype) for one that the block shares.",
            )
    buffer = allocate(1, dtype, "local")
    if isinstance(buffer, VectorBuffer):
        buffer[0] = values[0] if values else 0
        return VectorVariable(buffer.elements, tracing("T.alloc_var").targets)
    buffer.store([0], values[0] if values else 0)
    return Variable(buffer, made_for=tracing("T.alloc_var").targets)


def _barriers(arrive_count: Any, cluster: bool) -> Buffer:
    name = on_device("T.alloc_barrier").target_name("barrier")
    counts = tuple(static(count, "a count of arrivals", 1) for count in as_list(arrive_count))
    if not counts or max(counts) > MAX_ARRIVALS:
        refuse(f"T.alloc_barrier needs counts from 1 to {MAX_ARRIVALS}, not {list(counts)}")
    node = ir.Buffer(
        name, (len(counts),), "uint64", "barrier", here(), arrivals=counts, cluster=cluster
    )
    return Buffer(node)


def alloc_barrier(arrive_count: Any) -> Buffer:
    """One mbarrier for each count of arrivals."""
    return _barriers(arrive_count, cluster=False)


def alloc_cluster_barrier(arrive_count: Any) -> Buffer:
    """mbarriers for a pair of blocks: the TMA loads of both signal the first block's barrier."""
    return _barriers(arrive_count, cluster=True)


def alloc_global(shape: Any, dtype: object, scope: str = "global") -> Buffer:
    """An uninitialised workspace that the function's launches share."""
    if scope != "global":
        return allocate(shape, dtype, scope)
    tracer = tracing("T.alloc_global")
    buffer: Buffer = Tensor(shape, dtype).buffer(tracer.target_name("workspace"))
    tracer.workspaces.append(buffer.node)
    return buffer


def empty(*shape: Any, dtype: object = "float32") -> Buffer:
    """An uninitialised output, which the function must return."""
    tracer = tracing("T.empty")
    if len(shape) > 1 and not isinstance(shape[-1], int | Value) and not hasattr(shape[-1], "item"):
        shape, dtype = shape[:-1], shape[-1]
    declared = Tensor(shape[0] if len(shape) == 1 else shape, dtype)
    buffer: Buffer = declared.buffer(tracer.target_name("out"))
    tracer.outputs.append(buffer.node)
    return buffer


def make_tensor(ptr: Any, shape: Any, dtype: object = "float32", strides: Any = None) -> Buffer:
    """A global tensor at an address that the kernel has read or computed."""
    tracer = on_device("T.make_tensor")
    name, address = tracer.target_name("tensor"), integer(ptr, "an address")
    if isinstance(address, Value) and address.dtype.bits != 64:
        refuse(f"an address has 64 bits, but {address} is {address.type}", "Store it as T.ptr.")
    var = ex.variable(f"{name}_address", "uint64")
    tracer.emit(ir.Let(var, expression(convert(address, "uint64"))))
    buffer: Buffer = Tensor(shape, dtype, strides=strides).buffer(name, address=var)
    buffer.address = as_box(buffer, name).buffer.address = Value(var, tracer.frames[-1])
    return buffer


def view(src: Buffer, shape: Any = None, dtype: object = None, strides: Any = None) -> Buffer:
    """Reinterpret a buffer's row-major bits with another shape or dtype, without a copy."""
    if not isinstance(src, Buffer) or src.node.scope == "barrier":
        refuse(f"only a whole tensor or tile can be viewed anew, not {src!r}")
    if strides is not None or src.node.strides is not None:
        refuse("a view and its source must both be dense", "Index the source instead.")
    new = DType(src.dtype.with_lanes(getattr(src, "lanes", 1)) if dtype is None else dtype)
    new, lanes = new.with_lanes(1), new.lanes
    sizes: list[Any] = [integer(s, "a dimension") for s in as_list(shape or src.shape)]
    if shape and not (isinstance(sizes[-1], int) and sizes[-1] == -1):
        sizes[-1] *= lanes
    # A 6-bit float takes a byte, unless it is read out of a tensor of another type.
    root = src.node.root
    if root.scope == "local" and new != root.dtype and 4 in (new.bits, DType(root.dtype).bits):
        refuse(
            f"{src} cannot be viewed as {new}: a thread's array has a byte for each 4-bit element",
            "View a shared tile or a fragment, or shift and mask the words.",
        )
    packed = new.bits == 6 and root.scope == "global" and DType(root.dtype).bits != 6
    bits = prod(src.shape) * (6 if src.node.packed else packed_bits(str(src.dtype)))
    new_bits = 6 if packed else packed_bits(str(new))
    free = [dim for dim, size in enumerate(sizes) if isinstance(size, int) and size == -1]
    if len(free) == 1 or (shape is None and sizes):
        dim = free[0] if free else len(sizes) - 1
        sizes[dim] = bits // (prod(sizes[:dim] + sizes[dim + 1 :]) * new_bits)
    difference = simplified(bits - prod(sizes) * new_bits)
    is_ragged = lanes > 1 and isinstance(sizes[-1], int) and sizes[-1] % lanes
    if isinstance(difference, Value) or difference or is_ragged:
        refuse(
            f"{src} cannot be viewed as {describe(new, sizes)}",
            f"It has {bits} bits, and the view {prod(sizes) * new_bits}; the two must be equal.",
        )
    name, node = tracing("T.view").target_name(f"{src.name}_view"), src.node
    extents = tuple(size_node(size) for size in _sizes(sizes, "a dimension"))
    result = Buffer(
        ir.Buffer(name, extents, str(new), node.scope, here(), base=root, packed=packed)
    )
    result.address = src.address
    return _of_vectors(result, lanes)


def reshape(src: Buffer, shape: Any) -> Buffer:
    return view(src, shape)


def annotate_safe_value(safe_value_map: Mapping[Buffer, Any]) -> None:
    """From here on, this kernel's loads outside each of these tensors give its value, not zero."""
    for buffer, value in safe_value_map.items():
        if not isinstance(buffer, Buffer) or buffer.scope() != "global":
            refuse(
                f"T.annotate_safe_value takes global tensors, not {buffer!r}",
                "Only those may be read past their edge. Name the source of the copy.",
            )
        current_kernel("T.annotate_safe_value").safe_values[buffer.node.root] = scalar(value)
