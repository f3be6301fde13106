"""Layout conversion: copies a fragment's value between its placements, as seldom as it can."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from tilegen.emitters.copy.tmem import register_layout
from tilegen.emitters.thread.shuffles import shuffle_sources
from tilegen.errors import CompileError, Span
from tilegen.hardware.targets import WARPGROUP_THREADS, Threads
from tilegen.ir.effects import Access, accesses, element, own_accesses, read, replaces, touched
from tilegen.ir.nodes import Block, Break, Buffer, Continue, For, If, Parallel, Stmt, While
from tilegen.ir.walk import blocks
from tilegen.passes.analysis.statements import is_thread_level, jumps_out
from tilegen.passes.layout.placement import Placements
from tilegen.passes.layout.propagation import is_local
from tilegen.passes.nodes import Concurrent, Fold, Rearrange, ThreadGroup, Transfer, fill
from tilegen.passes.program import SLOW, Draft, TileProgram

#: For each fragment that has a value, the placements that hold it.
Valid = dict[Buffer, tuple[Buffer, ...]]


def insert_conversions(program: TileProgram) -> TileProgram:
    """Bring each placement up to date just before a statement needs it.

    A conversion renames registers if it can, else shuffles, else goes through shared memory.
    Whatever a loop only reads is converted before the loop.

    Needs `place_fragments`.
    Guarantees that every statement finds the fragment's current value in the placement it names.

        x[i, j] = A[i, j]            x[i, j] = A[i, j]
        B[i, j] = x.2[j, i]    =>    x.3[i, j] = x[i, j]      (x.3 is in shared memory)
                                     x.2[i, j] = x.3[i, j]
                                     B[i, j] = x.2[j, i]
    """
    draft = Draft.of(program)
    return draft.finish(_Converter(draft).block(program.body, program.block, {}))


class _Converter:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._placements = draft, Placements(draft)
        self._loop_heads: list[dict[Buffer, Buffer]] = []
        #: Warps' partial results, whose trip through shared memory is no surprise.
        self._partial: set[Buffer] = set()
        self._exposed = cache(self._find_exposed)

    def _origin(self, placement: Buffer) -> Buffer:
        return self._draft.placements[placement].fragment

    def _owner(self, placement: Buffer) -> Threads | None:
        """The threads whose registers it is in, if it is in registers."""
        return self._draft.placements[placement].threads

    def _of_fragments(self, used: list[Access]) -> list[Access]:
        return [access for access in used if access.buffer in self._draft.placements]

    def block(self, block: Block, threads: Threads, valid: Valid) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt, threads, valid))

    def _statement(self, stmt: Stmt, threads: Threads, valid: Valid) -> Iterator[Stmt]:
        whole = isinstance(stmt, Parallel) or not blocks(stmt)
        whole |= is_thread_level(stmt) and not jumps_out((stmt,))
        used = self._of_fragments(accesses(stmt) if whole else own_accesses(stmt))
        fresh = replaces(stmt)
        for access in used:
            if access.buffer not in fresh:
                yield from self._ensure(access.buffer, threads, valid, stmt.span)
        valid.update((self._origin(a.buffer), (a.buffer,)) for a in used if a.writes)
        if isinstance(stmt, Fold):
            self._partial.add(stmt.dst)
        if isinstance(stmt, Break | Continue):
            for placement in self._loop_heads[-1].values():
                yield from self._ensure(placement, threads, dict(valid), stmt.span)
        if whole:
            yield stmt
        elif isinstance(stmt, If):
            yield self._branches(stmt, threads, valid)
        elif isinstance(stmt, Concurrent):
            yield from self._concurrent(stmt, threads, valid)
        elif isinstance(stmt, ThreadGroup):
            yield from self._hand_over(stmt, threads, valid)
            yield replace(stmt, body=self.block(stmt.body, stmt.threads, valid))
        elif isinstance(stmt, For | While):
            yield from self._loop(stmt, threads, valid)

    def _find_exposed(self, block: Block) -> dict[Buffer, Buffer]:
        """The fragments whose earlier value the block may need, and where it first does."""
        needed: dict[Buffer, Buffer] = {}
        replaced: set[Buffer] = set()
        for stmt in block:
            fresh = replaces(stmt)
            if isinstance(stmt, Parallel):
                placements = [access.buffer for access in self._of_fragments(accesses(stmt))]
            else:
                placements = [access.buffer for access in self._of_fragments(own_accesses(stmt))]
                placements += [
                    placement
                    for inner in blocks(stmt)
                    for placement in self._exposed(inner).values()
                ]
            for placement in placements:
                if placement not in fresh and self._origin(placement) not in replaced:
                    needed.setdefault(self._origin(placement), placement)
            replaced.update(
                self._origin(placement)
                for placement in fresh
                if placement in self._draft.placements
            )
        return needed

    def _about(self, stmt: Stmt, valid: Valid) -> Valid:
        """A copy of the entries that a statement can need, or a jump out of it."""
        used = [
            self._origin(placement)
            for placement in touched(stmt)
            if placement in self._draft.placements
        ]
        used += self._loop_heads[-1] if self._loop_heads and jumps_out((stmt,)) else ()
        return {buffer: valid[buffer] for buffer in used if buffer in valid}

    def _branches(self, stmt: If, threads: Threads, valid: Valid) -> Stmt:
        other = self._about(stmt, valid)
        then = self.block(stmt.then, threads, valid)
        otherwise = self.block(stmt.otherwise, threads, other)
        for buffer, placements in other.items():
            if buffer in valid and not set(placements) & set(valid[buffer]):
                then += tuple(self._ensure(placements[0], threads, valid, stmt.span))
            valid[buffer] = tuple(
                placement for placement in placements if placement in valid.get(buffer, placements)
            )
        return replace(stmt, then=then, otherwise=otherwise)

    def _reaches(self, threads: Threads, placement: Buffer) -> bool:
        if placement.scope == "tmem":
            return threads.count >= WARPGROUP_THREADS
        return threads.covers(self._owner(placement) or threads)

    def _hand_over(self, stmt: ThreadGroup, threads: Threads, valid: Valid) -> Iterator[Stmt]:
        """The group cannot reach the registers of other threads, so they hand values over first."""
        for buffer, placement in self._exposed(stmt.body).items():
            if buffer in valid and not any(self._reaches(stmt.threads, f) for f in valid[buffer]):
                handed = (
                    placement if placement.scope == "tmem" else self._placements.in_shared(buffer)
                )
                yield from self._ensure(handed, threads, valid, stmt.span)

    def _concurrent(self, stmt: Concurrent, threads: Threads, valid: Valid) -> Iterator[Stmt]:
        """Nothing can be handed over between these roles, so it all is before they start."""
        roles = [role for role in stmt.body if isinstance(role, ThreadGroup)]
        for role in roles:
            yield from self._hand_over(role, threads, valid)
        body = (replace(role, body=self.block(role.body, role.threads, valid)) for role in roles)
        yield replace(stmt, body=tuple(body))

    def _loop(self, loop: For | While, threads: Threads, valid: Valid) -> Iterator[Stmt]:
        """A fragment that the loop changes goes round it in the placement that was written last."""
        used, exposed = self._of_fragments(accesses(*loop.body)), self._exposed(loop.body)
        written = {self._origin(access.buffer): access.buffer for access in used if access.writes}
        jumps = bool(written) and jumps_out(loop.body)
        head = {
            buffer: placement
            for buffer, placement in written.items()
            if buffer in valid or buffer in exposed or jumps
        }
        only_read = (a.buffer for a in used if self._origin(a.buffer) not in written)
        for placement in [*head.values(), *dict.fromkeys(only_read)]:
            yield from self._ensure(placement, threads, valid, loop.span)
        valid.update((buffer, (placement,)) for buffer, placement in head.items())
        inside = self._about(loop, valid)
        self._loop_heads.append(head)
        body = self.block(loop.body, threads, inside)
        for placement in self._loop_heads.pop().values():
            body += tuple(self._ensure(placement, threads, inside, loop.span))
        valid.update((buffer, inside[buffer]) for buffer in written if buffer not in head)
        yield replace(loop, body=body)

    def _ensure(
        self, placement: Buffer, threads: Threads, valid: Valid, span: Span | None
    ) -> Iterator[Stmt]:
        buffer = self._origin(placement)
        if buffer not in valid or placement in valid[buffer]:
            return
        sources = [f for f in valid[buffer] if self._reaches(threads, f)]
        if not sources:
            raise CompileError(
                f"{buffer.name} is held by other threads, where {threads} cannot reach it\n"
                "Pass it through a shared tile, or give each role its own fragment.",
                span,
            )
        steps = [way for source in sources if (way := self._step(source, placement, threads, span))]
        if not steps:
            yield from self._ensure(
                self._stopover(sources, placement, threads, span), threads, valid, span
            )
            yield from self._ensure(placement, threads, valid, span)
            return
        step, owner = min(steps, key=lambda pair: isinstance(pair[0], Rearrange))
        yield step if owner == threads else ThreadGroup(owner, (step,), span=span)
        valid[buffer] = (*valid[buffer], placement)

    def _registers_for(self, tile: Buffer, threads: Threads) -> Buffer:
        """It takes four warps to reach all the lanes of tensor memory."""
        threads = Threads(threads.start, threads.count // WARPGROUP_THREADS * WARPGROUP_THREADS)
        layout = register_layout(self._draft.layouts[tile], tile.dtype, threads.warps)
        return self._placements.in_registers(self._origin(tile), layout, threads)

    def _stopover(
        self, sources: list[Buffer], placement: Buffer, threads: Threads, span: Span | None
    ) -> Buffer:
        """The placement to go through when no source reaches `placement` in one step."""
        if all(source.scope == "tmem" for source in sources):
            owner = self._owner(placement) or threads
            return self._registers_for(sources[0], threads if owner.warps % 4 else owner)
        if placement.scope == "tmem":
            return self._registers_for(placement, threads)
        return self._placements.in_shared(self._origin(placement))

    def _step(
        self, src: Buffer, dst: Buffer, threads: Threads, span: Span | None
    ) -> tuple[Stmt, Threads] | None:
        """One statement that copies `src` to `dst`, and the threads that run it."""
        layouts, held = self._draft.layouts, dst if self._owner(dst) else src
        if not (owner := self._owner(held)) or self._owner(src) not in (None, owner):
            return None
        if "tmem" in (src.scope, dst.scope):
            tile = dst if held is src else src
            if owner.warps % 4 or held is not self._registers_for(tile, owner):
                return None
            return Transfer(tile.whole(), held, held is dst, span=span), owner
        loop = fill(dst, lambda *place: src.load(place), span, layouts[held])
        if dst.scope == "shared" and src not in self._partial:
            self._draft.note(
                SLOW, f"{src.name} goes through shared memory to change its layout", span
            )
        if "shared" in (src.scope, dst.scope):
            return loop, owner
        if is_local(loop, layouts[dst], read(element(src, loop.vars)), layouts[src], {}):
            return loop, owner
        if shuffle_sources(layouts[src], layouts[dst], owner.warps) is None:
            return None
        self._draft.note(SLOW, f"{src.name} is shuffled to {layouts[dst]}", span)
        return Rearrange(src, dst, span=span), owner
