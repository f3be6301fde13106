"""Copies a GEMM's operands that are not where, or what, its plan wants."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from tvm import tirx

from tilegen.emitters.protocol import (
    InShared,
    InTensorMemory,
    Matrix,
    MmaEmitter,
    MmaPlan,
    Placement,
)
from tilegen.emitters.scalars import packed_bits
from tilegen.errors import CompileError
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.ir.expr import Expr, cast, const, constant, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, Gemm, Parallel, Region, Scope, Stmt, Store
from tilegen.layout.algebra import side_by_side
from tilegen.layout.core import TMEM_COLUMN, Layout
from tilegen.layout.shared import matrix_view
from tilegen.passes.nodes import Mma
from tilegen.passes.unit import SLOW, Unit


@dataclass(frozen=True)
class Operand:
    """A region as a matrix: rows run along M or N, and columns along K, or along N for C."""

    region: Region
    dims: tuple[int, int]

    @property
    def rows(self) -> int:
        return self.region.extents[self.dims[0]]

    @property
    def columns(self) -> int:
        return self.region.extents[self.dims[1]]

    @property
    def matrix(self) -> Matrix:
        buffer, k_major = self.region.buffer, self.dims[1] > self.dims[0]
        if buffer.scope == "fragment":
            return Matrix(buffer.dtype, "registers", k_major)
        return Matrix(buffer.dtype, "tensor" if buffer.scope == "tmem" else "shared", k_major)

    def indices(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        steps = dict(zip(self.dims, (row, column), strict=True))
        return tuple(
            start + cast(steps[dim], dtype_of(start)) if dim in steps else start
            for dim, start in enumerate(self.region.starts)
        )

    def load(self, row: Expr, column: Expr) -> Expr:
        return self.region.buffer.load(self.indices(row, column))

    def in_buffer_order(self, layout: Layout) -> Layout:
        """A layout over rows and columns, as one over the region's dimensions."""
        rank = len(self.region.extents)
        return layout.select([self.dims.index(d) if d in self.dims else None for d in range(rank)])


def matrices_of(gemm: Gemm) -> list[Operand]:
    """A, B, C and any scales."""
    a, b, c = gemm.dims
    found = [
        Operand(gemm.a, (a[1], a[0]) if gemm.transpose_a else a),
        Operand(gemm.b, b if gemm.transpose_b else (b[1], b[0])),
        Operand(gemm.c, c),
    ]
    for region in (gemm.scales.a, gemm.scales.b) if gemm.scales else ():
        last = len(region.extents) - 1
        rows = next((dim for dim in range(last) if region.extents[dim] > 1), last - 1)
        found.append(Operand(region, (rows, last)))
    return found


def placements_of(plan: MmaPlan) -> list[Placement]:
    return [place for place in (plan.a, plan.b, plan.c, plan.scale_a, plan.scale_b) if place]


def with_operands(gemm: Gemm, operands: list[Operand]) -> dict[str, object]:
    """The fields of `gemm` when it has these operands instead."""
    a, b, c, *scales = operands
    found = {field.name: getattr(gemm, field.name) for field in fields(Gemm)}
    found |= {"a": a.region, "b": b.region, "c": c.region, "dims": (a.dims, b.dims, c.dims)}
    found |= {"transpose_a": False, "transpose_b": True, "scales": None}
    if gemm.scales and scales:
        found["scales"] = replace(gemm.scales, a=scales[0].region, b=scales[1].region)
    return found


class Stager:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        #: The swizzles that suit every GEMM so far that reads the tile.
        self._swizzles: dict[Buffer, tuple[SwizzleMode, ...]] = {}

    def _temporary(
        self,
        like: Operand,
        shape: tuple[int, int],
        element: Callable[[Expr, Expr], Expr],
        scope: Scope,
        gemm: Gemm,
        *,
        k_major: bool = True,
    ) -> tuple[Operand, Stmt]:
        i, j = variable("i"), variable("j")
        value = element(i, j) if k_major else element(j, i)
        shape = shape if k_major else (shape[1], shape[0])
        name = f"{like.region.buffer.name}_staged"
        buffer = self._unit.keep(Buffer(name, shape, dtype_of(value), scope, gemm.span))
        fill = Parallel(
            (i, j), shape, (Store(buffer, (i, j), value, span=gemm.span),), span=gemm.span
        )
        return Operand(buffer.whole(), (0, 1) if k_major else (1, 0)), fill

    def dequantized(self, gemm: Gemm) -> Block:
        """The same product without scales. bfloat16 holds each scaled value exactly."""
        assert gemm.scales
        a, b, c, scale_a, scale_b = matrices_of(gemm)

        def scaled(values: Operand, scales: Operand, block: int) -> tuple[Operand, Stmt]:
            def element(row: Expr, k: Expr) -> Expr:
                factors = values.load(row, k), scales.load(row, k // block)
                return cast(tirx.Mul(*(cast(x, "float32") for x in factors)), "bfloat16")

            shape, k_major = (values.rows, values.columns), values.matrix.k_major
            return self._temporary(values, shape, element, "shared", gemm, k_major=k_major)

        a, first = scaled(a, scale_a, gemm.scales.block_a)
        b, second = scaled(b, scale_b, gemm.scales.block_b)
        return first, second, Gemm(**with_operands(gemm, [a, b, c]))

    def staged(self, gemm: Gemm, emitter: MmaEmitter, plan: MmaPlan) -> list[Stmt]:
        operands, before, after = matrices_of(gemm), [], []
        negated = [gemm.negate_a and not plan.negates, gemm.negate_b and not plan.negates]
        for position, (old, place) in enumerate(zip(operands, placements_of(plan), strict=True)):
            negate = position < 2 and negated[position]
            columns = plan.k if position < 2 else old.columns
            if position > 2 and old.matrix.space != "tensor":
                columns = place.layout.shape[1]
            aliased = (
                position != 2
                and old.region.buffer is gemm.c.buffer
                and old.matrix.space != "tensor"
            )
            reason = "is negated" if negate else "is also the result" if aliased else ""
            reason = reason or self._misfit(old, place, columns, is_scale=position > 2)
            if not reason:
                continue
            self._report(gemm, emitter, old, reason, quiet=position > 2)
            operands[position], fill = self._copy(gemm, old, place, columns, negate, position > 2)
            if position != 2 or constant(gemm.clear) != 1:
                before.append(fill)
            if position == 2:
                after.append(_copy_back(operands[position], old, gemm))
        modes = [self._modes(*pair) for pair in zip(operands[:2], (plan.a, plan.b), strict=True)]
        signs = {
            "negate_a": gemm.negate_a and plan.negates,
            "negate_b": gemm.negate_b and plan.negates,
        }
        mma = Mma(
            **with_operands(gemm, operands) | signs, plan=plan, by=emitter, swizzles=tuple(modes)
        )
        return [*before, mma, *after]

    def _report(
        self, gemm: Gemm, emitter: MmaEmitter, operand: Operand, reason: str, *, quiet: bool
    ) -> None:
        text = f"{operand.region.buffer.name} {reason}"
        if gemm.asynchronous or operand.matrix.space == "tensor":
            raise CompileError(
                f"{emitter.name} cannot use this operand as it is: {text}\n"
                "Operands of an explicit MMA, and tiles in tensor memory, are never copied.\n"
                "Store it as the instruction needs it, or use T.gemm on shared tiles and fragments.",
                gemm.span,
            )
        if not quiet:
            self._unit.note(SLOW, f"{text}, so it is copied for {emitter.name}", gemm.span)

    def _copy(
        self, gemm: Gemm, old: Operand, place: Placement, columns: int, negate: bool, scale: bool
    ) -> tuple[Operand, Stmt]:
        def element(row: Expr, column: Expr) -> Expr:
            value = old.load(row, column)
            if negate:
                value = tirx.Mul(value, const(-1, dtype_of(value)))
            if dtype_of(value) != place.dtype and "float" in place.dtype:
                value = cast(value, "float64" if place.dtype == "float64" else "float32")
            value = cast(value, place.dtype)
            if columns == old.columns:
                return value
            return tirx.Select(column < old.columns, value, const(int(scale), place.dtype))

        if isinstance(place, InShared):
            shape = old.rows, columns
            return self._temporary(old, shape, element, "shared", gemm, k_major=place.k_major)
        return self._temporary(old, (old.rows, columns), element, "fragment", gemm)

    def _misfit(self, operand: Operand, place: Placement, columns: int, *, is_scale: bool) -> str:
        """Why the operand cannot be used where it is, or nothing."""
        buffer = operand.region.buffer
        if is_scale and buffer.scope == "tmem":
            return ""
        if buffer.dtype != place.dtype:
            return f"must be converted to {place.dtype}"
        if columns != operand.columns:
            return f"must be padded to K = {columns}"
        if isinstance(place, InShared):
            if buffer.scope != "shared":
                return "must be in shared memory"
            if operand.matrix.k_major != place.k_major:
                return "must be transposed to have K as its last dimension"
            if place.swizzles and not self._modes(operand, place):
                return "has a layout or a corner that descriptors cannot express"
            return ""
        if buffer.scope == "tmem" and isinstance(place, InTensorMemory):
            return self._pin(operand, place)
        if buffer.scope != "fragment":
            return "must be in registers"
        return "" if operand.region.is_whole and not buffer.base else "is a slice of a fragment"

    def _modes(self, operand: Operand, place: Placement) -> tuple[SwizzleMode, ...]:
        if not isinstance(place, InShared) or not place.swizzles:
            return ()
        region, facts, buffer = operand.region, self._unit.facts, operand.region.buffer
        outer, inner = sorted(operand.dims)
        bits = packed_bits(buffer.dtype)
        if buffer.base or not facts.divides(8, region.starts[outer]):
            return ()
        start_bits = facts.divisor(region.starts[inner]) * bits
        # Along K an instruction takes 32 bytes of a swizzle row; along M or N, whole rows.
        modes = [
            mode
            for mode in place.swizzles
            if start_bits % (8 * min(mode.width_bytes, 32 if place.k_major else 128)) == 0
        ]
        if pinned := self._unit.layouts.get(buffer):
            view = matrix_view(pinned, bits, outer, inner)
            return (view.mode,) if view and view.mode in modes else ()
        if (outer, inner) != (len(buffer.shape) - 2, len(buffer.shape) - 1):
            return ()
        whole = [
            mode for mode in modes if int(buffer.shape[-1]) * bits % (8 * mode.width_bytes) == 0
        ]
        usable = tuple(m for m in whole or modes[-1:] if m in self._swizzles.get(buffer, modes))
        if usable:
            self._swizzles[buffer] = usable
        return usable

    def _pin(self, operand: Operand, place: InTensorMemory) -> str:
        """Lay out a whole tile of tensor memory so that this region is as the plan says."""
        region, buffer = operand.region, operand.region.buffer
        layout = operand.in_buffer_order(place.layout)
        *rows, columns = layout.dims
        if not operand.matrix.k_major:
            return "must have K as its last dimension"
        if len(columns) == 1 and all(d.axis != TMEM_COLUMN for dim in rows for d in dim):
            widened = columns[0]._replace(extent=int(buffer.shape[-1]))
            layout = Layout([*rows, [widened]], layout.replicas)
        sizes = list(zip(map(int, buffer.shape), layout.shape, region.starts, strict=True))
        for size, step, start in sizes:
            if size % step or (size > step and not self._unit.facts.divides(step, start)):
                return f"is not a whole number of {region.shape} tiles, of which this is one"
        whole = side_by_side(
            layout, [size // step for size, step, _ in sizes], packed_bits(buffer.dtype)
        )
        if self._unit.layouts.setdefault(buffer, whole) != whole:
            return "has another layout in another MMA"
        return ""


def _copy_back(temporary: Operand, result: Operand, gemm: Gemm) -> Stmt:
    i, j = variable("i"), variable("j")
    buffer = result.region.buffer
    store = Store(
        buffer, result.indices(i, j), cast(temporary.load(i, j), buffer.dtype), span=gemm.span
    )
    return Parallel((i, j), (result.rows, result.columns), (store,), span=gemm.span)
