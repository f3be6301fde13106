"""Runs an MMA emitter inside one warp, on registers that the author fills and empties.

`T.gemm` gives an emitter the block's whole tile. A hand-written loop gives it one small piece at a
time, as a request for one warp with every operand in registers, and moves data by the layouts of
the plan. So any synchronous emitter serves both, and states its fragments once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilegen.emitters.builder import Builder
from tilegen.emitters.mma.operands import Operands, RegisterOperand, SharedOperand
from tilegen.emitters.mma.protocol import (
    Declined,
    GemmRequest,
    InRegisters,
    InShared,
    Matrix,
    MmaEmitter,
    MmaPlan,
    Placement,
    extras_of,
)
from tilegen.emitters.storage import Fragment
from tilegen.emitters.thread.parallel import emit_parallel
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import DTYPES, packed_bits
from tilegen.hardware.targets import TARGETS, WARP_THREADS, WARPGROUP_THREADS, Target
from tilegen.ir.expr import Expr, cast, const, dtype_of, variable
from tilegen.ir.facts import Facts
from tilegen.ir.macros import WarpCopy, WarpMma
from tilegen.ir.nodes import Block, Buffer, Intrinsic, Parallel, Region, Size, Store
from tilegen.layout.algebra import covers_threads
from tilegen.layout.core import REG, Layout


@dataclass(frozen=True)
class WarpPlan:
    """An emitter's plan for one warp, and where the lanes hold A, B, C and any extras."""

    plan: MmaPlan
    places: tuple[Placement, ...]
    layouts: tuple[Layout, ...]


@dataclass(frozen=True)
class _Columns(RegisterOperand):
    """An operand from its column `first` on."""

    first: Size

    def _register(self, row: Size, column: Size) -> Size:
        return super()._register(row, column + self.first)


class _Loaded(SharedOperand):
    """Stands for a shared operand that the author has fetched already."""

    k_major = True

    def __init__(self, fragment: Fragment) -> None:
        self.fragment = fragment

    def fetch(self, layout: Layout, column: Size = 0) -> RegisterOperand:
        return _Columns(self.fragment, self.fragment.layout, column)


class _Probe(SharedOperand):
    """Stands for a shared operand, to learn the layouts in which the emitter would fetch it."""

    k_major = True

    def __init__(self, out: Builder, dtype: str) -> None:
        self.out, self.dtype = out, dtype
        self.asked: set[Layout | None] = set()

    def fetch(self, layout: Layout, column: Size = 0) -> RegisterOperand:
        self.asked.add(layout)
        return RegisterOperand(Fragment(self.out, "probe", self.dtype, layout), layout)

    def load(self, row: Size, column: Size) -> Expr:
        self.asked.add(None)
        return const(0, self.dtype)


def plan_in_warp(
    emitter: MmaEmitter, dtypes: Sequence[str], shapes: Sequence[Sequence[int]], target: Target
) -> WarpPlan | Declined:
    """The plan for a piece with this A, B, C and extras. Its K may be larger than theirs."""
    sides = zip(dtypes, shapes, strict=True)
    a, b, c, *rest = (Matrix(dtype, "registers", shape=(x[0], x[1])) for dtype, x in sides)
    if len(rest) != len(names := list(extras_of(emitter))):
        return Declined(f"its further operands are {names}. Use a class that passes just those.")
    (m, n), k, extras = c.shape, max(a.shape[1], b.shape[1]), dict(zip(names, rest, strict=True))
    plan = emitter.plan(GemmRequest(m, n, k, a, b, c, warps=1, tf32=True, extras=extras), target)
    if isinstance(plan, Declined):
        return plan
    places = plan.a, plan.b, plan.c, *(plan.extras[name] for name in names)
    described = any(isinstance(place, InShared) and place.swizzles for place in places)
    if plan.completion != "none" or described:
        return Declined("it is no synchronous instruction on one warp's registers")
    if (taken := [place.dtype for place in places]) != list(dtypes):
        return Declined(f"it multiplies {taken[0]} by {taken[1]} into {taken[2]} instead")
    columns = [shape[1] * plan.k // k for shape in shapes]
    layouts = _layouts_of(emitter, plan, places, columns, target)
    if layouts is None:
        return Declined("it reads an operand otherwise than by `fetch` in one layout")
    for layout, (rows, _) in zip(layouts, shapes, strict=True):
        if layout.padded_shape != (rows, layout.shape[1]) or not covers_threads(layout, 1):
            return Declined(f"{m} x {n} is not a whole number of its instructions. Try 16 x 16.")
    return WarpPlan(plan, places, tuple(layouts))


def _bundled(emitter: MmaEmitter, operands: Sequence[object]) -> Operands:
    a, b, c, *rest = operands
    return Operands(a, b, c, extras=dict(zip(extras_of(emitter), rest, strict=True)))


def _layouts_of(
    emitter: MmaEmitter,
    plan: MmaPlan,
    places: Sequence[Placement],
    columns: Sequence[int],
    target: Target,
) -> list[Layout] | None:
    """An emitter that loads its own operands names their layouts only in `emit`: rehearse that."""
    out = Builder(target, Facts(), WARP_THREADS, {})
    operands = [
        _Probe(out, place.dtype)
        if isinstance(place, InShared)
        else RegisterOperand(Fragment(out, "probe", place.dtype, place.layout), place.layout)
        for place in places
    ]
    if any(isinstance(operand, _Probe) for operand in operands):
        emitter.emit(plan, _bundled(emitter, operands), out)
    layouts = []
    for operand, count in zip(operands, columns, strict=True):
        if isinstance(operand, RegisterOperand):
            layouts.append(operand.layout)
        elif len(operand.asked) == 1 and (step := operand.asked.pop()):
            layouts.append(step.tile(REG, (1, -(-count // step.shape[1]))))
        else:
            return None
    return layouts


def plan_again(stmt: WarpMma, emitter: MmaEmitter, target: Target) -> WarpPlan:
    """The plan for the kernel's own target, which must have the layouts that the trace assumed."""
    shapes = [layout.shape for layout in stmt.layouts]

    def planned(target: Target) -> WarpPlan | Declined:
        found = plan_in_warp(emitter, stmt.dtypes, shapes, target)
        differs = isinstance(found, WarpPlan) and found.layouts != stmt.layouts
        return Declined("its fragments are laid out otherwise there") if differs else found

    if isinstance(found := planned(target), Declined):
        able = [name for name, other in TARGETS.items() if isinstance(planned(other), WarpPlan)]
        raise CompileError(
            f"{emitter.name} cannot multiply {stmt.dtypes[0]} by {stmt.dtypes[1]} on "
            f"{target}: {found.reason}\nCompile for one of {', '.join(able)}.",
            stmt.span,
        )
    return found


def emit_warp_mma(out: Builder, stmt: WarpMma, emitter: MmaEmitter, found: WarpPlan) -> None:
    runs = _regions(stmt)
    held = [_gathered(out, *each) for each in zip(runs, stmt.dtypes, stmt.layouts, strict=True)]
    operands = [
        RegisterOperand(fragment, fragment.layout)
        if isinstance(place, InRegisters)
        else _Loaded(fragment)
        for fragment, place in zip(held, found.places, strict=True)
    ]
    emitter.emit(found.plan, _bundled(emitter, operands), out)
    _scatter(out, held[2], runs[2])


def emit_warp_copy(out: Builder, stmt: WarpCopy, emit: Callable[[Block], None]) -> None:
    """A parallel loop of one warp, which becomes ldmatrix, stmatrix or vectors where it can."""
    (dst, src), layout = _regions(stmt), stmt.layout
    loads = dst.buffer.scope == "local"
    run, box = (dst, src) if loads else (src, dst)
    name, dtype = run.buffer.name, run.buffer.dtype
    tile = Buffer(name, layout.shape, dtype, "fragment")
    fragment = Fragment(out, name, dtype, layout) if loads else _gathered(out, run, dtype, layout)
    out.storage[tile] = fragment
    steps = tuple(variable("i") for _ in layout.shape)
    place = tuple(
        start + cast(step, dtype_of(start)) for start, step in zip(box.starts, steps, strict=True)
    )
    if loads:
        move = Store(tile, steps, _converted(box.buffer.load(place), dtype))
    else:
        move = Store(box.buffer, place, _converted(tile.load(steps), box.buffer.dtype))
    emit_parallel(Parallel(steps, layout.shape, (move,), layout), out, emit)
    if loads:
        _scatter(out, fragment, run)


def check_same_threads(out: Builder, stmt: Intrinsic, shift: Expr, threads: Expr) -> None:
    """A macro numbers warps by the author's thread index, a fragment by their place in a team."""
    team, count = out.team, int(threads)
    # See `Builder.acting_as`.
    rotated = team.count % WARPGROUP_THREADS == 0 and team.start % WARPGROUP_THREADS
    if team.count != count or rotated or not out.facts.divides(count, shift + team.start):
        raise CompileError(
            f"this macro is for {count} threads that count from 0, but {team} share its fragment\n"
            f"Run it in {count} threads from a multiple of {WARPGROUP_THREADS} on, and pass "
            "thread_var, the thread's index among those. Or use T.alloc_local.",
            stmt.span,
        )


def _regions(stmt: Intrinsic) -> list[Region]:
    return [arg for arg in stmt.args if isinstance(arg, Region)]


def _converted(value: Expr, dtype: str) -> Expr:
    narrow = all(DTYPES[name].bits < 32 for name in (dtype_of(value), dtype))
    by_float32 = narrow and dtype_of(value) != dtype and "float" in dtype
    return cast(cast(value, "float32") if by_float32 else value, dtype)


def _gathered(out: Builder, run: Region, dtype: str, layout: Layout) -> Fragment:
    """A fragment with the bits of a private array. NVRTC makes the two the same registers."""
    fragment = Fragment(out, run.buffer.name, dtype, layout)
    values = [run.buffer.load([run.starts[0] + step]) for step in range(run.extents[0])]
    per_word = max(32 // packed_bits(run.buffer.dtype), 1)
    for number, word in enumerate(fragment.words()):
        part = values[number * per_word : (number + 1) * per_word]
        out.assign(word, out.scalars.pack(part) if per_word > 1 else cast(part[0], dtype_of(word)))
    return fragment


def _scatter(out: Builder, fragment: Fragment, run: Region) -> None:
    for step in range(run.extents[0]):
        out.store(run.buffer, [run.starts[0] + step], fragment.get(step))
