"""Copies a product's large operands to rows that TMA and cp.async can address.

Rows that start anywhere must be loaded an element at a time. Doing that once, in a launch of its
own, is much quicker than doing it in every block that reads them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import NamedTuple

from tvm import tirx

from tilegen.emitters.storage import global_run
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import accesses, touched, writes
from tilegen.ir.expr import Expr, as_expr, cast, ceildiv, conjunction, const, variable, widened
from tilegen.ir.facts import Facts
from tilegen.ir.inline import is_dependent
from tilegen.ir.nodes import Buffer, Copy, For, Gemm, Kernel, Let, Parallel, Store
from tilegen.ir.walk import contains, find, swap_buffers
from tilegen.passes.analysis.taint import Taint

#: cp.async keeps up with rows that are aligned to this.
_ALIGNED_BYTES = 8
#: A copy's rows are whole lines of L2. Short rows would grow too much.
_LINE_BYTES, _SHORTEST_ROW_BYTES = 128, 256
#: Less than this gains less than the launches cost.
_FEWEST_BYTES = 512 << 10
#: A copy triples the traffic of what is read once, so several blocks must read each tile.
_FEWEST_READERS = 4
#: What one block copies.
_ROWS, _ROW_BYTES, _THREADS = 16, 512, 128


class Padding(NamedTuple):
    #: The launch, reading the copies.
    kernel: Kernel
    #: Each copy, and the launch that fills it.
    fills: dict[Buffer, Kernel]
    #: When that is worth doing.
    condition: Expr


def is_unaligned(tensor: Buffer, facts: Facts) -> bool:
    return global_run(tensor, facts)[1] * packed_bits(tensor.dtype) < 8 * _ALIGNED_BYTES


def unaligned_operands(kernel: Kernel, facts: Facts) -> list[Buffer]:
    """The tensors that a loop of products goes through, and that several blocks read."""
    loops = [each for each in find(kernel.body, For) if each.stages and contains(each.body, Gemm)]
    loads = [copy for copy in find(loops, Copy) if _can_copy(copy.src.buffer, facts)]
    if not loads or is_dependent(kernel.body):
        return []
    viewed = {a.buffer for a in accesses(*kernel.body) if a.region.buffer is not a.buffer}
    excluded, readers = viewed | writes(*kernel.body), _Readers(kernel, facts)
    tensors = (load.src.buffer for load in loads if readers.share_all_of(load))
    return [tensor for tensor in dict.fromkeys(tensors) if tensor not in excluded]


def _can_copy(tensor: Buffer, facts: Facts) -> bool:
    is_odd = tensor.base or tensor.patches or tensor.descriptor or tensor.address is not None
    if tensor.scope != "global" or is_odd or tensor.packed or packed_bits(tensor.dtype) < 8:
        return False
    is_by_rows = global_run(tensor, facts)[0] == len(tensor.shape) - 1 > 0
    is_long = facts.bounds(tensor.shape[-1])[1] * _bytes(tensor) >= _SHORTEST_ROW_BYTES
    return is_by_rows and is_long and is_unaligned(tensor, facts)


class _Readers:
    def __init__(self, kernel: Kernel, facts: Facts) -> None:
        body, counters = kernel.body, (loop.var for loop in find(kernel.body, For))
        self._moving = Taint(body, [*kernel.blocks, *counters], [], lambda stmt: False)
        tables = (buffer for buffer in touched(*body) if buffer.scope != "local")
        self._looked_up = Taint(body, [], tables, lambda stmt: False)
        self._axes = [
            (Taint(body, [var], [], lambda stmt: False), facts.bounds(extent)[1])
            for var, extent in zip(kernel.blocks, kernel.grid, strict=True)
        ]
        self._facts = facts

    def share_all_of(self, load: Copy) -> bool:
        """A tile that a table or a parameter picks may be a small part of its tensor."""
        box = load.src
        for start, extent, size in zip(box.starts, box.extents, box.buffer.shape, strict=True):
            is_whole = self._facts.bounds(size)[1] <= extent
            if not is_whole and (self._looked_up.of(start) or not self._moving.of(start)):
                return False
        others = (count for axis, count in self._axes if not any(map(axis.of, box.starts)))
        return prod(others) >= _FEWEST_READERS


def _bytes(tensor: Buffer) -> int:
    return packed_bits(tensor.dtype) // 8


def padded(kernel: Kernel, tensors: list[Buffer]) -> Padding:
    copies = {tensor: _copy_of(tensor) for tensor in tensors}
    sizes = [[widened(as_expr(size)) for size in tensor.shape] for tensor in tensors]
    widths = [size[-1] * _bytes(tensor) for tensor, size in zip(tensors, sizes, strict=True)]
    total = sum(prod(size[:-1]) * width for size, width in zip(sizes, widths, strict=True))
    tests = [total >= _FEWEST_BYTES, *(width >= _SHORTEST_ROW_BYTES for width in widths)]
    tests += (width < 2**30 for width in widths)
    body = tuple(swap_buffers(stmt, copies) for stmt in kernel.body)
    fills = {copy: _fill(kernel, tensor, copy) for tensor, copy in copies.items()}
    return Padding(replace(kernel, body=body), fills, conjunction(tests))


def _copy_of(tensor: Buffer) -> Buffer:
    """Its further columns are zeros, which is what a load past a row's end gives."""
    line, columns = _LINE_BYTES // _bytes(tensor), tensor.shape[-1]
    if isinstance(columns, int):
        width = -(-columns // line) * line
    else:
        width = ceildiv(tirx.min(columns, 2**30), line) * line
    shape = *tensor.shape[:-1], width
    return Buffer(f"{tensor.name}_padded", shape, tensor.dtype, "global", tensor.span)


def _fill(kernel: Kernel, tensor: Buffer, copy: Buffer) -> Kernel:
    tile, span = (_ROWS, _ROW_BYTES // _bytes(tensor)), kernel.span
    steps = *[1] * (len(copy.shape) - 2), *tile
    counts = [ceildiv(as_expr(size), step) for size, step in zip(copy.shape, steps, strict=True)]
    blocks, places = (variable("x"), variable("y"), variable("z")), [variable("at") for _ in steps]

    def corner() -> Iterator[Let]:
        rest = blocks[0]
        for place, count in zip(places[::-1], counts[::-1], strict=True):
            count = tirx.max(cast(count, "int32"), 1)
            yield Let(place, rest % count, span=span)
            rest = rest // count

    i, j = variable("i"), variable("j")
    at = *places[:-2], places[-2] * tile[0] + i, places[-1] * tile[1] + j
    loop = Parallel((i, j), tile, (Store(copy, at, tensor.load(at), span=span),), span=span)
    grid = prod(cast(count, "int32") for count in counts), const(1), const(1)
    name, body = f"pad_{tensor.name}", (*corner(), loop)
    return Kernel(name, grid, blocks, _THREADS, variable("thread"), body, span=span)
