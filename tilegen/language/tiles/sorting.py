"""Ordering along one dimension of a tile: `T.argmax`, `T.argmin`, `T.topk` and `T.sort`.

Each is traced as parallel loops and reductions over fragments of integer keys, so it works on any
layout, in registers and shuffles. A larger key comes earlier, and then the lower index. NaN has the
key of the largest number, and -0.0 that of 0.0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilegen.integers import next_power_of_2
from tilegen.language.constructs.allocation import allocate
from tilegen.language.constructs.buffers import Box, Buffer, as_box
from tilegen.language.constructs.loops import counted, parallel
from tilegen.language.tiles.copies import copy, fill
from tilegen.language.tiles.reductions import dimension, reduce
from tilegen.language.tracing.bits import reinterpret
from tilegen.language.tracing.dtypes import integer_range, is_float, is_integer
from tilegen.language.tracing.indices import static
from tilegen.language.tracing.scalars import isnan, max_value, min_value, minimum
from tilegen.language.tracing.tracer import cooperative, guarded, refuse
from tilegen.language.tracing.values import DType, Value, convert, named, select

#: A key of up to 16 bits shares an int32 with an index below this.
_PACKED_INDICES = 1 << 16


class _Ordering:
    """A tile with the dimension to order, and the keys of its elements."""

    def __init__(self, what: str, src: Any, dim: Any, descending: bool) -> None:
        cooperative(what)
        self.what, self.descending = what, bool(descending)
        self.source = self._tile(src, "source")
        self.axis = self.source.sliced.index(dimension(self.source, dim))
        self.shape = [static(extent, f"an extent of {what}", 1) for extent in self.source.shape]
        self.length, dtype = self.shape[self.axis], self.source.dtype
        #: The type that holds an element exactly, and whose bits make its key.
        self.exact = dtype
        if dtype.bits < 16:
            self.exact = DType("bfloat16" if is_float(dtype) else "int16")
        #: The key holds the index too, in its low half, so that no two are equal.
        self.is_packed = self.exact.bits == 16 and self.length < _PACKED_INDICES
        self.key_type = "int64" if self.exact.bits == 64 else "int32"

    def _tile(self, operand: Any, role: str) -> Box:
        box = as_box(operand, f"the {role} of {self.what}")
        if box.buffer.scope() not in ("fragment", "shared", "global"):
            refuse(
                f"the {role} of {self.what} is in {box.buffer.scope()} memory",
                "Use a fragment, a shared tile or a slice of a tensor.",
            )
        box.check_bounds()
        return box

    def result(self, operand: Any, length: int, is_index: bool) -> Box | None:
        """A checked output, which has `length` along the ordered dimension."""
        if operand is None:
            return None
        role = "indices" if is_index else "values"
        box, wanted = self._tile(operand, role), self.resized(length)
        if not box.is_static or box.sizes != [size for size in wanted if size != 1]:
            refuse(f"the {role} of {self.what} are {box}", f"Give them the shape {wanted}.")
        if is_index and not (is_integer(box.dtype) and self.length - 1 in integer_range(box.dtype)):
            refuse(f"{box} cannot hold indices up to {self.length - 1}", "Use int32.")
        return box

    def resized(self, length: int) -> list[int]:
        return self.placed(self.shape, length)

    def placed(self, indices: Sequence[Any], index: Any) -> list[Any]:
        """The same indices, with another along the ordered dimension."""
        return [*indices[: self.axis], index, *indices[self.axis + 1 :]]

    def fragment(self, name: str, shape: Sequence[int], dtype: str = "") -> Buffer:
        return allocate(list(shape), dtype or self.key_type, "local.fragment", name)

    def key(self, indices: Sequence[Any], nan_first: bool = False) -> Value:
        """Of the source's element there."""
        element = self.source.buffer.load(self.source.indices(indices, self.source.sliced))
        value, signed = named("value", convert(element, self.exact)), f"int{self.exact.bits}"
        key = reinterpret(value, signed)
        if is_float(self.exact):
            # Sign and magnitude become two's complement, which makes the two zeros one.
            size = named("size", key & max_value(signed))
            nan = -max_value(signed) if nan_first and not self.descending else max_value(signed)
            key = select(isnan(value), convert(nan, signed), select(key < 0, -size, size))
            key = key if self.descending else -key
        else:
            key = key ^ min_value(signed) if self.exact[0] == "u" else key
            key = key if self.descending else ~key
        key = convert(convert(key, signed), self.key_type)
        return (
            key * _PACKED_INDICES + (_PACKED_INDICES - 1 - indices[self.axis])
            if self.is_packed
            else key
        )

    def value(self, key: Value) -> Any:
        """The element that has this key."""
        signed = f"int{self.exact.bits}"
        key = convert(key >> 16 if self.is_packed else key, signed)
        if is_float(self.exact):
            key = named("key", convert(key if self.descending else -key, signed))
            key = select(key < 0, convert(-key, signed) | min_value(signed), key)
        else:
            key = key if self.descending else ~key
            key = key ^ min_value(signed) if self.exact[0] == "u" else key
        return reinterpret(convert(key, signed), self.exact)

    def index(self, key: Value) -> Any:
        """The index that a packed key holds."""
        return ~key & _PACKED_INDICES - 1


def _first(order: _Ordering, keys: Buffer, places: Buffer | None = None) -> tuple[Buffer, Buffer]:
    """The largest key of each row, and the lowest index that has it. `places` renumbers them."""
    row = order.resized(1)
    best, index = order.fragment("best", row), order.fragment("index", row, "int32")
    reduce(keys, best, "max", order.axis, clear=True)
    if order.is_packed:
        with parallel(row) as at:
            index.store(at, order.index(best.load(at)))
        return best, index
    tied = order.fragment("tied", order.shape, "int32")
    with parallel(order.shape) as at:
        own = at[order.axis] if places is None else places.load(at)
        tied.store(at, select(keys.load(at) == best.load(order.placed(at, 0)), own, order.length))
    reduce(tied, index, "min", order.axis, clear=True)
    return best, index


def _keys(order: _Ordering, nan_first: bool = False) -> Buffer:
    keys = order.fragment("keys", order.shape)
    with parallel(order.shape) as at:
        keys.store(at, order.key(at, nan_first))
    return keys


def _extreme(what: str, src: Any, out: Any, dim: Any, largest: bool) -> None:
    order = _Ordering(what, src, dim, largest)
    target = order.result(as_box(out, f"the result of {what}"), 1, is_index=True)
    copy(_first(order, _keys(order, nan_first=True))[1], target)


def argmax(src: Any, out: Any, dim: int = -1) -> None:
    """The index of the first largest element along `dim`; of the first NaN, if there is one."""
    _extreme("T.argmax", src, out, dim, largest=True)


def argmin(src: Any, out: Any, dim: int = -1) -> None:
    """The index of the first smallest element along `dim`; of the first NaN, if there is one."""
    _extreme("T.argmin", src, out, dim, largest=False)


def _by_rounds(order: _Ordering, count: int, values: Box | None, indices: Box | None) -> None:
    """Take the first of each row, and strike it out, `count` times."""
    keys, places, shape = _keys(order), None, order.resized(count)
    found, where = order.fragment("found", shape), order.fragment("where", shape, "int32")
    fill(found, 0)
    fill(where, 0)
    if is_integer(order.exact) and order.exact.bits >= 32:
        # An element may have the lowest key itself, so a struck one loses its index too.
        places = order.fragment("places", order.shape, "int32")
        with parallel(order.shape) as at:
            places.store(at, at[order.axis])
    with counted("round", count) as step:
        best, index = _first(order, keys, places)
        with parallel(order.shape) as at:
            is_taken = named("taken", at[order.axis] == index.load(order.placed(at, 0)))
            keys.store(at, select(is_taken, min_value(order.key_type), keys.load(at)))
            if places is not None:
                places.store(at, select(is_taken, order.length, places.load(at)))
        with parallel(shape) as at:
            for kept, latest in ((found, best), (where, index)):
                new = latest.load(order.placed(at, 0))
                kept.store(at, select(at[order.axis] == step, new, kept.load(at)))
    with parallel(shape) as at:
        _write(values, shape, at, order.value(found.load(at)))
        _write(indices, shape, at, where.load(at))


def _write(target: Box | None, shape: Sequence[int], at: Sequence[Any], value: Any) -> None:
    if target is not None:
        offsets = [index for index, size in zip(at, shape, strict=True) if size != 1]
        target.buffer.store(target.indices(offsets), value)


def _by_network(order: _Ordering, count: int, values: Box | None, indices: Box | None) -> None:
    """Batcher's bitonic sort, of rows padded to a power of two. The first `count` are kept.

    The ordered dimension is split into one of extent 2 for each bit of its index. An element finds
    its partner by a reduction with xor over one of those, which is at most one shuffle.
    """
    bits, axis = next_power_of_2(order.length).bit_length() - 1, order.axis
    shape = [*order.shape[:axis], *[2] * bits, *order.shape[axis + 1 :]]

    def joined(at: Sequence[Any]) -> list[Any]:
        index = sum(bit * 2**n for n, bit in enumerate(reversed(at[axis : axis + bits])))
        return [*at[:axis], index, *at[axis + bits :]]

    planes = [order.fragment("keys", shape)]
    if indices is not None and not order.is_packed:
        planes.append(order.fragment("places", shape, "int32"))
    with parallel(shape) as at:
        whole = joined(at)
        inside = order.placed(whole, minimum(whole[axis], order.length - 1))
        is_real = whole[axis] < order.length
        planes[0].store(at, select(is_real, order.key(inside), min_value(order.key_type)))
        for places in planes[1:]:
            places.store(at, whole[axis])
    for size in range(1, bits + 1):
        for step in reversed(range(size)):
            above = axis + bits - 1 - size if size < bits else None
            _exchange(order, planes, axis + bits - 1 - step, above)
    with parallel(shape) as at, guarded(convert((whole := joined(at))[axis] < count, "bool").use()):
        key, kept = planes[0].load(at), order.resized(count)
        _write(values, kept, whole, order.value(key))
        _write(indices, kept, whole, order.index(key) if order.is_packed else planes[-1].load(at))


def _exchange(order: _Ordering, planes: list[Buffer], dim: int, above: int | None) -> None:
    """Order the pairs along `dim`: forwards, but backwards where the index along `above` is 1."""
    shape = [int(size) for size in planes[0].shape]
    pair = [1 if d == dim else size for d, size in enumerate(shape)]
    sums = [order.fragment("pair", pair, plane.dtype) for plane in planes]
    for plane, both in zip(planes, sums, strict=True):
        reduce(plane, both, "xor", dim, clear=True)
    with parallel(shape) as at:
        first = [0 if d == dim else index for d, index in enumerate(at)]
        own = [named("own", plane.load(at)) for plane in planes]
        other = [named("other", both.load(first) ^ x) for both, x in zip(sums, own, strict=True)]
        leads = own[0] > other[0]
        if len(planes) > 1:
            leads |= (own[0] == other[0]) & (own[1] < other[1])
        stays = named("stays", leads == (at[dim] == (0 if above is None else at[above])))
        for plane, mine, theirs in zip(planes, own, other, strict=True):
            plane.store(at, select(stays, mine, theirs))


def _take(order: _Ordering, count: int, values: Any, indices: Any) -> None:
    if values is None and indices is None:
        refuse(f"{order.what} has nowhere to put its result", "Give `values`, `indices` or both.")
    outputs = order.result(values, count, False), order.result(indices, count, True)
    bits = (order.length - 1).bit_length()
    # A round and a step of the network each cost a few instructions for each element.
    if count == 1 or (count <= bits * (bits + 1) // 2 and count < order.length):
        _by_rounds(order, count, *outputs)
    else:
        _by_network(order, count, *outputs)


def topk(
    src: Any, k: Any, values: Any = None, indices: Any = None, dim: int = -1, largest: bool = True
) -> None:
    """The `k` largest or smallest elements along `dim`, in order, and their indices."""
    order, count = _Ordering("T.topk", src, dim, largest), static(k, "the k of T.topk", 1)
    if count > order.length:
        refuse(f"T.topk takes {count} of {order.length} elements", "Lower `k`, or change `dim`.")
    _take(order, count, values, indices)


def sort(
    src: Any, dst: Any = None, indices: Any = None, dim: int = -1, descending: bool = False
) -> None:
    """A stable sort along `dim`, in place without `dst`. `indices` gets where each element was."""
    order = _Ordering("T.sort", src, dim, descending)
    _take(order, order.length, src if dst is None else dst, indices)
