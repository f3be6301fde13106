"""The operands that an MMA emitter is handed: each is rows (m or n) by columns (k, or n for C)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from tilegen.emitters.builder import Builder
from tilegen.emitters.copy.tmem import TensorTile, copy_chunk
from tilegen.emitters.scalars import reinterpret
from tilegen.emitters.storage import Fragment, SharedTile
from tilegen.emitters.thread.parallel import emit_parallel
from tilegen.hardware.descriptors import Tcgen05Descriptor, WgmmaDescriptor
from tilegen.ir.expr import FALSE, Expr, as_expr, cast, const, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, Parallel, Region, Size, Store
from tilegen.layout.core import Layout
from tilegen.layout.shared import CHUNK_ROWS, in_bytes, matrix_view


@dataclass(frozen=True)
class RegisterOperand:
    """An operand in registers.

    All threads run the same code, so a register is named by the element that thread 0 holds in it.
    `get(8, 0)` is that element in thread 0, and in every other thread its own in that register.
    """

    fragment: Fragment
    #: Over rows and columns.
    layout: Layout

    def registers(self, row: Size, column: Size, count: int) -> list[Expr]:
        """The 32- or 64-bit registers that hold `count` elements, from that one on."""
        return self.fragment.words(self._register(row, column), count)

    def words(self, row: Size, column: Size, count: int) -> list[Expr]:
        """`registers`, to be read as untyped bits, which is how instructions take tf32."""
        found = self.registers(row, column, count)
        return [reinterpret(x, "uint32") if dtype_of(x) == "float32" else x for x in found]

    def get(self, row: Size, column: Size) -> Expr:
        return self.fragment.get(self._register(row, column))

    def set(self, row: Size, column: Size, value: Expr) -> None:
        self.fragment.set(self._register(row, column), value)

    def _register(self, row: Size, column: Size) -> Size:
        return self.layout.locate(row, column).get("reg", 0)


@dataclass(frozen=True)
class _Window:
    region: Region
    #: The dimensions of the buffer that hold rows and columns.
    dims: tuple[int, int]

    def indices(self, row: Size, column: Size) -> list[Expr]:
        steps = dict(zip(self.dims, (row, column), strict=True))
        starts = (cast(start, "int32") for start in self.region.starts)
        return [start + steps.get(dim, 0) for dim, start in enumerate(starts)]


@dataclass(frozen=True)
class SharedOperand(_Window):
    tile: SharedTile
    _out: Builder
    _emit: Callable[[Block], None]

    @property
    def k_major(self) -> bool:
        return self.dims[1] > self.dims[0]

    def load(self, row: Size, column: Size) -> Expr:
        """One element. Each thread may ask for its own."""
        return self.region.buffer.load(self.indices(row, column))

    def fetch(self, layout: Layout, column: Size = 0) -> RegisterOperand:
        """Load the columns from `column` on into registers, by ldmatrix where it can."""
        out, source = self._out, self.region.buffer
        buffer = Buffer(f"{source.name}_part", layout.shape, source.dtype, "fragment")
        fragment = out.storage[buffer] = Fragment(out, buffer.name, buffer.dtype, layout)
        i, j = variable("i"), variable("j")
        copy = Store(buffer, (i, j), self.load(i, j + column))
        emit_parallel(Parallel((i, j), layout.shape, (copy,), layout), out, self._emit)
        return RegisterOperand(fragment, layout)

    def descriptor(
        self, kind: type[WgmmaDescriptor | Tcgen05Descriptor], row: Size, column: Size
    ) -> Expr:
        """The 64 bits for an instruction whose operand starts at that element."""
        outer, inner = sorted(self.dims)
        layout, element_bits = self.tile.layout, self.tile.bits
        if self.region.buffer.packed:
            layout, element_bits = in_bytes(layout, element_bits), 8
        view = matrix_view(layout, element_bits, outer, inner)
        assert view, "the compiler gives a described operand one of the plan's layouts"
        bits = kind(0, *view.byte_offsets(not self.k_major), view.mode).encode()
        out, indices = self._out, self.indices(row, column)
        corner = [const(0) if dim in self.dims else index for dim, index in enumerate(indices)]
        steps = {
            outer: view.start_bytes(indices[outer], 0),
            inner: view.start_bytes(0, indices[inner]),
        }
        across, along = (steps[dim] // 16 for dim in self.dims)
        # Kept apart, the warpgroup's part is computed once, and each step of K is one addition.
        fixed = out.opaque(out.shared_units + across + (bits & 0xFFFFFFFF))
        matrix = self.tile.offset(corner) * self.tile.bits // 128
        low = out.opaque(fixed + ((self.tile.base - out.shared) // 16 + matrix)) + along
        return out.value("mov.b64", "uint64", [low, const(bits >> 32, "uint32")])


@dataclass(frozen=True)
class TensorOperand(_Window):
    tile: TensorTile

    @property
    def columns(self) -> int:
        return self.tile.layout.padded_shape[self.dims[1]]

    def address(self, row: Size, column: Size) -> Expr:
        """The lane and column of that element in tensor memory."""
        return self.tile.address(self.indices(as_expr(row), column))


@dataclass(frozen=True)
class ChunkOperand(TensorOperand):
    """Scales in shared memory, and the tile of tensor memory that is theirs for this MMA."""

    source: SharedTile
    _out: Builder

    def copy(self, column: int) -> None:
        """Copy every row's four scales from `column` on. This thread's later MMAs wait for that."""
        out = self._out
        first = out.opaque(out.shared_units + (self.source.base - out.shared) // 16)
        for row in range(0, self.tile.layout.shape[0], CHUNK_ROWS):
            chunk = self.source.offset(self.indices(row, column))
            copy_chunk(out, self.address(row, column), first + chunk // 16)


@dataclass(frozen=True)
class Operands:
    """Each is the kind of operand above that goes with its placement in the plan."""

    a: Any
    b: Any
    c: Any
    #: A boolean: discard the old C.
    clear: Expr = FALSE
    negate_a: bool = False
    negate_b: bool = False
    scale_a: Any = None
    scale_b: Any = None
    #: Where this tile begins along the K that the scales cover.
    k_start: Size = 0
    extras: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def accumulate(self) -> Expr:
        """The opposite of `clear`."""
        return tirx.Not(self.clear)
