"""Joins the pieces of a sum that several blocks share, in a fixed order and with no waiting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from tvm import tirx

from tilegen.emitters.copy.tmem import register_layout
from tilegen.errors import CompileError, Span
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.effects import element, own_accesses, replaces, touched, writes
from tilegen.ir.expr import Expr, cast, conjunction, const, constant, substitute, variable
from tilegen.ir.nodes import Block, Buffer, For, If, Intrinsic, Let, Parallel, Region, Stmt, Store
from tilegen.ir.walk import blocks, walk
from tilegen.layout.algebra import corner, everywhere
from tilegen.layout.core import REG, TMEM_COLUMN, Layout
from tilegen.passes.analysis.coalescing import coalesced
from tilegen.passes.analysis.occupancy import fragment_registers, plan_roles
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.analysis.statements import is_intrinsic, is_step, split_roles
from tilegen.passes.grid.clusters import is_handshake
from tilegen.passes.nodes import TileLoop, Transfer, Turn, fill
from tilegen.passes.plans import SharedSum
from tilegen.passes.program import Draft, TileProgram

#: Of a tile in tensor memory, a thread holds so many elements at a time, beside those on their way.
_STRIP_REGISTERS = 64
#: What a thread needs beside its fragments, and the steps in which a piece is read ahead.
_OTHER_REGISTERS, _STEP = 40, 16
#: The shared memory that a join takes, with its alignment, for each of two warpgroups.
JOIN_BYTES = 64


def join_sums(program: TileProgram) -> TileProgram:
    """Let the last block to finish its piece of a tile add the others', and run the epilogue.

    Each piece goes to a workspace in its registers' own order, and counts itself in. One that finds
    all the others there already keeps its sum. No block ever waits for another.

    Needs `schedule_tiles`, for each block's piece, and the end that `split_k` marked.
    Guarantees the same bits in whatever order the blocks finish. A block that skips the epilogue
    still takes its steps in the rings.

        end_of_sum()              store_registers(total, parts[own]); count in
        copy total -> C     =>    if it was the last
                                    for each piece in order: add_registers(total, parts[piece])
                                    copy total -> C
    """
    if not program.shared_sum:
        return program
    draft, (roles, consumer) = Draft.of(program), split_roles(program.body)
    if isinstance(loop := consumer[-1], TileLoop):
        work = tuple(takewhile(lambda stmt: not is_intrinsic(stmt, "receive_tile"), loop.body))
        body = *_joined(draft, work), *loop.body[len(work) :]
        consumer = *consumer[:-1], replace(loop, body=body)
    else:
        consumer = _joined(draft, consumer)
    return draft.finish((*roles, *consumer))


def epilogue_of(block: Block) -> Block:
    """What follows the end of a shared sum."""
    ends = (n for n, stmt in enumerate(block, 1) if is_intrinsic(stmt, "end_of_sum"))
    return block[next(ends, len(block)) :]


def _first_use(block: Block, buffer: Buffer) -> str:
    """Whether the block may "read" the buffer's value, will "replace" it first, or neither."""
    for stmt in (stmt for stmt in block if buffer in touched(stmt)):
        if isinstance(stmt, Parallel) or not blocks(stmt):
            return "replace" if buffer in replaces(stmt) else "read"
        uses = {_first_use(inner, buffer) for inner in blocks(stmt)}
        if "read" in uses or any(access.buffer is buffer for access in own_accesses(stmt)):
            return "read"
        if isinstance(stmt, If) and uses == {"replace"}:
            return "replace"
    return ""


class _Strip(NamedTuple):
    """A part of a sum, with the statements that bring it into registers and put it back."""

    fragment: Buffer
    load: Block = ()
    store: Block = ()


def _strips(draft: Draft, total: Buffer, span: Span | None) -> Iterator[_Strip]:
    warps = draft.block.warps
    if total.scope == "fragment":
        yield _Strip(total)
    elif total.scope == "shared":
        own = draft.like(total, scope="fragment")
        draft.facts.learn([load := fill(own, lambda *at: total.load(at), span)])
        draft.layouts[own] = layout = coalesced(load, warps, draft.facts)
        draft.facts.learn([store := fill(total, lambda *at: own.load(at), span, layout)])
        yield _Strip(own, (replace(load, layout=layout),), (store,))
    else:
        whole, (*rows, columns) = draft.layouts[total], total.whole().extents
        held, width = register_layout(whole, total.dtype, warps).extent(REG), columns
        if [digit.axis for digit in whole.dims[-1]] == [TMEM_COLUMN]:
            widths = (n for n in range(columns, 0, -16) if columns % n == 0 == n % 16)
            width = next((n for n in widths if held * n <= _STRIP_REGISTERS * columns), columns)
        layout = register_layout(corner(whole, (*rows, width)), total.dtype, warps)
        for first in range(0, columns, width):
            own = draft.like(total, scope="fragment", shape=(*rows, width))
            draft.layouts[own] = layout
            box = Region(total, (*[const(0)] * len(rows), const(first)), (*rows, width))
            there, back = (Transfer(box, own, each, span=span) for each in (True, False))
            yield _Strip(own, (there,), (back,))


def _holders(draft: Draft, shared: SharedSum, before: Block, epilogue: Block) -> list[Buffer]:
    """The buffers in which the loop leaves the sums for the epilogue."""
    roles, _ = split_roles(draft.body)
    if any(b.scope == "global" for b in writes(*roles) - dict(draft.workspaces).keys()):
        raise CompileError(
            "this sum is shared among blocks, but an added role runs part of its epilogue\n"
            "Set tilegen.split_k to 1.",
            shared.span,
        )
    made = {b for b in writes(*roles, *before) if draft.origin(b) in shared.totals}
    assert set(map(draft.origin, made)) == set(shared.totals), "a pass has renamed a sum"
    return [b for b in touched(*epilogue) if b in made and _first_use(epilogue, b) == "read"]


def _joined(draft: Draft, block: Block) -> Block:
    shared = draft.shared_sum
    assert shared
    epilogue = epilogue_of(block)
    before = block[: len(block) - len(epilogue) - 1]
    sums = _holders(draft, shared, before, epilogue)
    waits = [s for s in epilogue if is_step(s, "wait") and set(s.ring.tiles) & set(sums)]
    epilogue = tuple(stmt for stmt in epilogue if stmt not in waits)
    steps: dict[Stmt, Block] = {
        stmt: (stmt,) for stmt in walk(epilogue) if is_handshake(stmt) or isinstance(stmt, Turn)
    }
    join = _Join(draft, shared, [s for total in sums for s in _strips(draft, total, shared.span)])
    names = tuple(takewhile(lambda stmt: isinstance(stmt, Let), before))
    skipping = slice_for(epilogue, steps, private_arrays=True)
    return (
        *names,
        *join.looking_ahead(before),
        *before[len(names) :],
        *waits,
        *join.meeting(),
        If(join.is_complete, epilogue, skipping, span=shared.span),
    )


class _Join:
    def __init__(self, draft: Draft, shared: SharedSum, strips: list[_Strip]) -> None:
        assert shared.piece
        self._draft, self._piece, self._strips, self._span = (
            draft,
            shared.piece,
            strips,
            shared.span,
        )
        piece, name = shared.piece, shared.totals[0].name
        self._rows = self._workspaces(f"{name}_parts")
        counts = draft.workspace(f"{name}_counts", (piece.counters,), "int32", zeroed=True)
        self._count = element(counts, [piece.counter])
        self._told = draft.keep(Buffer("arrived", (1,), "int32", "shared", shared.span))
        draft.layouts[self._told] = Layout.dense((1,))
        #: How many other pieces the block has yet to hear of.
        self._missing = draft.keep(Buffer("missing", (1,), "int32", "local"))
        self.is_complete = tirx.EQ(self._missing.load([0]), const(0))
        self._shares = conjunction([piece.is_present, piece.is_part])
        #: For some strips, the private array into which the second piece is read ahead.
        self._ahead: dict[_Strip, Buffer] = {}

    def _workspaces(self, name: str) -> dict[_Strip, Region]:
        """Each strip's part of the first slot. There is one workspace for each dtype."""
        draft, ends, places = self._draft, Counter[str](), {}
        for strip in self._strips:
            size = draft.layouts[strip.fragment].extent(REG) * draft.block.count
            places[strip] = ends[dtype := strip.fragment.dtype], size
            ends[dtype] += size
        shapes = {dtype: (self._piece.slots, end) for dtype, end in ends.items()}
        made = {t: draft.workspace(name, shape, t, zeroed=False) for t, shape in shapes.items()}
        return {
            strip: Region(made[strip.fragment.dtype], (const(0), const(start)), (1, size))
            for strip, (start, size) in places.items()
        }

    def _row(self, strip: _Strip, piece: Expr) -> Region:
        row, slot = self._rows[strip], substitute(self._piece.slot, {self._piece.nth: piece})
        return replace(row, starts=(slot, row.starts[1]))

    def _when(self, condition: Expr, *block: Stmt) -> Block:
        return block if constant(condition) == 1 else (If(condition, block, span=self._span),)

    def _lacks(self, count: Expr) -> Stmt:
        return Store(self._missing, (const(0),), count, span=self._span)

    def _hear(self, name: str, *args: Expr | Region | str) -> Block:
        """One thread learns from an atomic how many other pieces are in, and tells the block."""
        found, span = variable("found"), self._span
        asking = Intrinsic(name, args, found, span=span)
        telling = Store(self._told, (const(0),), found, span=span)
        return (
            Parallel((), (), (asking, telling), everywhere((), self._draft.block.warps), span=span),
            self._lacks(self._piece.count - 1 - self._told.load([0])),
        )

    def _peek(self) -> Block:
        is_first = tirx.EQ(self._piece.number, const(0))
        return self._when(is_first, *self._hear("atomic_load", "acquire", self._count))

    def looking_ahead(self, loop: Block) -> Iterator[Stmt]:
        """If the others are in before the first piece starts, spare registers take the second."""
        draft, piece = self._draft, self._piece
        is_whole = conjunction([piece.is_present, tirx.Not(piece.is_part)])
        yield self._lacks(tirx.Select(is_whole, const(0), const(1)))
        if not piece.peeks:
            return
        yield from self._when(self._shares, *self._peek())
        roles = plan_roles(draft, draft.body)
        spare = (
            roles.registers[1] if roles.registers else roles.entry_registers
        ) - _OTHER_REGISTERS
        joining = (fragment_registers(draft, *strip.load) for strip in self._strips)
        spare -= fragment_registers(draft, *loop) + max(joining, default=0)
        for strip in self._strips:
            dtype, held = strip.fragment.dtype, draft.layouts[strip.fragment].extent(REG)
            words = packed_bits(dtype) // 32
            if (count := min(held, spare // words) // _STEP * _STEP) > 0:
                spare -= count * words
                array = self._ahead[strip] = draft.keep(Buffer("ahead", (count,), dtype, "local"))
                is_there = tirx.And(self._shares, self.is_complete)
                args = array.whole(), self._row(strip, const(1)), is_there
                yield Intrinsic("load_registers", args, span=self._span)

    def meeting(self) -> Block:
        """Add the other pieces if they are in. Else leave this one, which may prove the last."""
        own, span, leaving = variable("piece"), self._span, list[Stmt]()
        for strip in self._strips:
            args = strip.fragment.whole(), self._row(strip, own)
            leaving += *strip.load, Intrinsic("store_registers", args, span=span)
        leaving += self._hear("atomic", "add", "acq_rel", self._count, const(1))
        adding = (stmt for strip in self._strips for stmt in self._adding(strip, own))
        if self._piece.peeks:
            leaving = [*self._peek(), *self._when(tirx.Not(self.is_complete), *leaving)]
        body: Block = (
            Let(own, self._piece.number, span=span),
            *leaving,
            *self._when(self.is_complete, *adding),
        )
        if self._piece.peeks:
            adding = (stmt for strip in self._strips for stmt in self._adding_to_first(strip))
            body = (If(self.is_complete, tuple(adding), body, span=span),)
        return self._when(self._shares, *body)

    def _add(self, strip: _Strip, piece: Expr, *ahead: Region) -> Stmt:
        args = strip.fragment.whole(), self._row(strip, piece), *ahead
        return Intrinsic("add_registers", args, span=self._span)

    def _adding_to_first(self, strip: _Strip) -> Block:
        step, ahead = variable("step"), [self._ahead[strip].whole()] if strip in self._ahead else []
        rest = For(step, self._piece.count - 2, (self._add(strip, step + 2),), span=self._span)
        return *strip.load, self._add(strip, const(1), *ahead), rest, *strip.store

    def _adding(self, strip: _Strip, own: Expr) -> Block:
        """Either of the first two pieces may start from its own sum, since `a + b == b + a`."""
        step, fragment, keeps = variable("step"), strip.fragment, cast(own < 2, "int32")
        zero = const(0 if fragment.dtype == "int32" else -0.0, fragment.dtype)
        clear = fill(fragment, lambda *_: zero, self._span, self._draft.layouts[fragment])
        self._draft.facts.learn([clear])
        other = tirx.Select(tirx.EQ(step, const(0)), keeps * (1 - own), step + keeps)
        loop = For(step, self._piece.count - keeps, (self._add(strip, other),), span=self._span)
        return *strip.load, *self._when(own >= 2, clear), loop, *strip.store
