"""Copies, converts, transposes and pads a GEMM's operands until they are as its plan wants them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from tvm import tirx

from tilegen.emitters.mma.protocol import (
    InChunks,
    InShared,
    InTensorMemory,
    MmaEmitter,
    MmaPlan,
    Placement,
)
from tilegen.errors import CompileError
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.expr import Expr, cast, const, constant, dtype_of, variable
from tilegen.ir.nodes import Block, Buffer, Gemm, Parallel, Scope, Stmt, Store
from tilegen.layout.algebra import side_by_side
from tilegen.layout.core import TMEM_COLUMN, Layout
from tilegen.layout.shared import matrix_view
from tilegen.layout.tmem import tmem_columns
from tilegen.passes.analysis.coalescing import spread
from tilegen.passes.mma.matrices import Operand, axes_of, matrices_of, placements_of, with_operands
from tilegen.passes.nodes import Mma
from tilegen.passes.program import SLOW, Draft

#: The accumulator's place among a GEMM's operands: A and B come before, scales or extras after.
_C = 2
_TMEM_LANES = 128


class Stager:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        #: The swizzles that suit every GEMM so far that reads the tile.
        self._swizzles: dict[Buffer, tuple[SwizzleMode, ...]] = {}
        #: The copies that one line makes, when it is unrolled, count as values of one tile.
        self._first: dict[object, Buffer] = {}

    def _temporary(
        self,
        like: Operand,
        shape: tuple[int, int],
        element: Callable[[Expr, Expr], Expr],
        scope: Scope,
        gemm: Gemm,
        *,
        k_major: bool = True,
    ) -> tuple[Operand, Parallel]:
        i, j = variable("i"), variable("j")
        value = element(i, j) if k_major else element(j, i)
        shape = shape if k_major else (shape[1], shape[0])
        name = f"{like.region.buffer.name}_staged"
        buffer = self._draft.keep(Buffer(name, shape, dtype_of(value), scope, gemm.span))
        self._draft.origins[buffer] = self._first.setdefault((name, gemm.span), buffer)
        loop = Parallel(
            (i, j), shape, (Store(buffer, (i, j), value, span=gemm.span),), span=gemm.span
        )
        return Operand(buffer.whole(), (0, 1) if k_major else (1, 0)), loop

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

    def staged(self, gemm: Gemm, emitter: MmaEmitter, plan: MmaPlan, warps: int) -> list[Stmt]:
        """The MMA, with the copies that must come before and after it."""
        operands = matrices_of(gemm)
        result, fresh = operands[_C], constant(gemm.clear) == 1
        before: list[Stmt] = []
        after: list[Stmt] = []
        k, places = max(operands[0].columns, operands[1].columns), placements_of(plan)
        blanks = (plan.blanks.get(extra.name, 0) for extra in gemm.extras)
        pads = [0, 0, 0, *([1, 1] if gemm.scales else blanks)]
        every = zip(operands, places, axes_of(gemm, emitter), strict=True)
        for position, (old, place, axes) in enumerate(every):
            columns = -(-old.columns * plan.k // k) if "k" in axes else old.columns
            is_small = position > _C and not isinstance(place, InShared)
            if position > _C and not isinstance(place, InShared):
                if isinstance(place, InChunks):
                    continue  # `stage_scales` sees to those.
                if old.matrix.space == "tensor":
                    _check_raw_scales(old, place.layout, gemm)
                    continue
                columns = place.layout.shape[1]
            reason = self._misfit(old, place, columns)
            aliased = old.region.buffer.root is result.region.buffer.root
            if position != _C and old.matrix.space != "tensor" and aliased:
                reason = "is also the result"
            if not reason:
                continue
            self._report(gemm, emitter, old, reason, quiet=is_small)
            operands[position], loop = self._copy(gemm, old, place, columns, pad=pads[position])
            if isinstance(place, InShared) and packed_bits(place.dtype) == 4:
                # A thread that holds whole bytes stores them without atomics.
                loop = replace(loop, layout=spread(loop.extents, warps, 1, 32, 4))
            before += [] if position == _C and fresh else [loop]
            after += [_assign(old, operands[_C].load, gemm)] if position == _C else []
        if not plan.negates:
            if gemm.negate_a != gemm.negate_b:
                # C - A B is -(-C + A B), even for integers that have no negative of their own.
                text = f"{emitter.name} cannot negate an operand, so C is negated twice"
                self._draft.note(SLOW, text, gemm.span)
                before += [] if fresh else [_negate(operands[_C], gemm)]
                after.insert(0, _negate(operands[_C], gemm))
            gemm = replace(gemm, negate_a=False, negate_b=False)
        modes = tuple(map(self._modes, operands, places))
        mma = Mma(**with_operands(gemm, operands), plan=plan, by=emitter, swizzles=modes)
        return [*before, mma, *after]

    def _report(
        self, gemm: Gemm, emitter: MmaEmitter, operand: Operand, reason: str, *, quiet: bool
    ) -> None:
        text = f"{operand.region.buffer.name} {reason}"
        if gemm.asynchronous or operand.matrix.space == "tensor":
            raise CompileError(
                f"{emitter.name} cannot use this operand as it is: {text}\n"
                "Operands of an explicit MMA, and tiles in tensor memory, are never copied.\n"
                "Store it as the instruction needs, or use T.gemm on shared tiles and fragments.",
                gemm.span,
            )
        if not quiet:
            self._draft.note(SLOW, f"{text}, so it is copied for {emitter.name}", gemm.span)

    def _copy(
        self, gemm: Gemm, old: Operand, place: Placement, columns: int, *, pad: float
    ) -> tuple[Operand, Parallel]:
        def element(row: Expr, column: Expr) -> Expr:
            value = old.load(row, column)
            if dtype_of(value) != place.dtype and "float" in place.dtype:
                value = cast(value, "float64" if place.dtype == "float64" else "float32")
            value = cast(value, place.dtype)
            if columns == old.columns:
                return value
            return tirx.Select(column < old.columns, value, const(pad, place.dtype))

        shape = old.rows, columns
        if isinstance(place, InShared):
            return self._temporary(old, shape, element, "shared", gemm, k_major=place.k_major)
        return self._temporary(old, shape, element, "fragment", gemm)

    def _misfit(self, operand: Operand, place: Placement, columns: int) -> str:
        """Why the operand cannot be used where it is, or nothing."""
        buffer = operand.region.buffer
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
        region, facts, buffer = operand.region, self._draft.facts, operand.region.buffer
        outer, inner = sorted(operand.dims)
        bits = packed_bits(buffer.dtype)
        if buffer.base or not facts.divides(8, region.starts[outer]):
            return ()
        start_bits = facts.divisor(region.starts[inner]) * bits
        # Along K an instruction takes a part of a swizzle row; along M or N, whole rows.
        step_bytes = place.step_bytes if place.k_major else 128
        modes = [
            mode
            for mode in place.swizzles
            if start_bits % (8 * min(mode.width_bytes, step_bytes)) == 0
        ]
        if pinned := self._draft.layouts.get(buffer):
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
            if size % step or (size > step and not self._draft.facts.divides(step, start)):
                return f"is not a whole number of {region.shape} tiles, of which this is one"
        whole = side_by_side(
            layout, [size // step for size, step, _ in sizes], packed_bits(buffer.dtype)
        )
        if self._draft.layouts.setdefault(buffer, whole) != whole:
            return "has another layout in another MMA"
        return ""


def _check_raw_scales(scales: Operand, layout: Layout, gemm: Gemm) -> None:
    buffer, (*rows, columns) = scales.region.buffer, scales.region.extents
    held = -(-prod(rows) // _TMEM_LANES) * columns * packed_bits(buffer.dtype) // 32
    if held < (needed := tmem_columns(layout, 8)):
        raise CompileError(
            f"{buffer.name} has {held} columns of tensor memory, and these scales take {needed}\n"
            "Four scales for each of 128 rows take 4 columns.\n"
            f'Use T.alloc_tmem(({_TMEM_LANES}, {needed}), "uint32").',
            gemm.span,
        )


def _assign(target: Operand, element: Callable[[Expr, Expr], Expr], gemm: Gemm) -> Stmt:
    i, j = variable("i"), variable("j")
    buffer = target.region.buffer
    store = Store(buffer, target.indices(i, j), cast(element(i, j), buffer.dtype), span=gemm.span)
    return Parallel((i, j), (target.rows, target.columns), (store,), span=gemm.span)


def _negate(result: Operand, gemm: Gemm) -> Stmt:
    zero = const(0, result.region.buffer.dtype)
    return _assign(result, lambda i, j: tirx.Sub(zero, result.load(i, j)), gemm)
