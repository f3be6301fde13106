"""Inserts the conversions between a fragment's forms, each as late and as seldom as it can.

It tracks which forms hold the current value. A conversion renames registers if it can, else
shuffles, else goes through shared memory; whatever a loop only reads is converted before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from tilegen.emitters.copy.tmem import register_layout
from tilegen.emitters.thread.shuffles import shuffle_sources
from tilegen.errors import CompileError, Span
from tilegen.hardware.targets import WARPGROUP_THREADS, Threads
from tilegen.ir.effects import Access, accesses, own_accesses, replaces, touched
from tilegen.ir.expr import variable
from tilegen.ir.nodes import Block, Break, Buffer, Continue, For, If, Parallel, Stmt, Store, While
from tilegen.ir.walk import blocks
from tilegen.passes.fitting import is_local
from tilegen.passes.forms import Forms
from tilegen.passes.meetings import Concurrent
from tilegen.passes.nodes import Fold, Rearrange, Team, Transfer, is_thread_level, jumps_out
from tilegen.passes.unit import SLOW, Unit

#: For each fragment that has a value, the forms that hold it.
Valid = dict[Buffer, tuple[Buffer, ...]]


def insert_conversions(unit: Unit, body: Block, forms: Forms) -> Block:
    return _Converter(unit, forms).block(body, unit.block, {})


class _Converter:
    def __init__(self, unit: Unit, forms: Forms) -> None:
        self._unit, self._forms, self._origin = unit, forms, forms.origin
        self._loop_heads: list[dict[Buffer, Buffer]] = []
        #: Warps' partial results, whose trip through shared memory is no surprise.
        self._partial: set[Buffer] = set()
        self._exposed = cache(self._find_exposed)

    def _in_forms(self, used: list[Access]) -> list[Access]:
        return [access for access in used if access.buffer in self._origin]

    def block(self, block: Block, team: Threads, valid: Valid) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt, team, valid))

    def _statement(self, stmt: Stmt, team: Threads, valid: Valid) -> Iterator[Stmt]:
        whole = isinstance(stmt, Parallel) or not blocks(stmt)
        whole |= is_thread_level(stmt) and not jumps_out((stmt,))
        used, fresh = (
            self._in_forms(accesses(stmt) if whole else own_accesses(stmt)),
            replaces(stmt),
        )
        for access in used:
            if access.buffer not in fresh:
                yield from self._ensure(access.buffer, team, valid, stmt.span)
        valid.update((self._origin[a.buffer], (a.buffer,)) for a in used if a.writes)
        if isinstance(stmt, Fold):
            self._partial.add(stmt.dst)
        if isinstance(stmt, Break | Continue):
            for form in self._loop_heads[-1].values():
                yield from self._ensure(form, team, dict(valid), stmt.span)
        if whole:
            yield stmt
        elif isinstance(stmt, If):
            yield self._branches(stmt, team, valid)
        elif isinstance(stmt, Concurrent):
            yield from self._concurrent(stmt, team, valid)
        elif isinstance(stmt, Team):
            yield from self._hand_over(stmt, team, valid)
            yield replace(stmt, body=self.block(stmt.body, stmt.threads, valid))
        elif isinstance(stmt, For | While):
            yield from self._loop(stmt, team, valid)

    def _find_exposed(self, block: Block) -> dict[Buffer, Buffer]:
        """The fragments whose earlier value the block may need, each with its first form there."""
        needed: dict[Buffer, Buffer] = {}
        replaced: set[Buffer] = set()
        for stmt in block:
            fresh = replaces(stmt)
            if isinstance(stmt, Parallel):
                forms = [access.buffer for access in self._in_forms(accesses(stmt))]
            else:
                forms = [access.buffer for access in self._in_forms(own_accesses(stmt))]
                forms += [form for inner in blocks(stmt) for form in self._exposed(inner).values()]
            for form in forms:
                if form not in fresh and self._origin[form] not in replaced:
                    needed.setdefault(self._origin[form], form)
            replaced.update(self._origin[form] for form in fresh if form in self._origin)
        return needed

    def _about(self, stmt: Stmt, valid: Valid) -> Valid:
        """A copy of the entries that a statement can need, or a jump out of it."""
        used = [self._origin[form] for form in touched(stmt) if form in self._origin]
        used += self._loop_heads[-1] if self._loop_heads and jumps_out((stmt,)) else ()
        return {buffer: valid[buffer] for buffer in used if buffer in valid}

    def _branches(self, stmt: If, team: Threads, valid: Valid) -> Stmt:
        other = self._about(stmt, valid)
        then = self.block(stmt.then, team, valid)
        otherwise = self.block(stmt.otherwise, team, other)
        for buffer, forms in other.items():
            if buffer in valid and not set(forms) & set(valid[buffer]):
                then += tuple(self._ensure(forms[0], team, valid, stmt.span))
            valid[buffer] = tuple(form for form in forms if form in valid.get(buffer, forms))
        return replace(stmt, then=then, otherwise=otherwise)

    def _reaches(self, team: Threads, form: Buffer) -> bool:
        if form.scope == "tmem":
            return team.count >= WARPGROUP_THREADS
        return team.covers(self._forms.team.get(form, team))

    def _hand_over(self, stmt: Team, team: Threads, valid: Valid) -> Iterator[Stmt]:
        """The team cannot reach the registers of other threads, so they hand values over first."""
        for buffer, form in self._exposed(stmt.body).items():
            if buffer in valid and not any(self._reaches(stmt.threads, f) for f in valid[buffer]):
                handed = form if form.scope == "tmem" else self._forms.get(buffer, "shared")
                yield from self._ensure(handed, team, valid, stmt.span)

    def _concurrent(self, stmt: Concurrent, team: Threads, valid: Valid) -> Iterator[Stmt]:
        """Nothing can be handed over between these roles, so it all is before they start."""
        roles = [role for role in stmt.body if isinstance(role, Team)]
        for role in roles:
            yield from self._hand_over(role, team, valid)
        body = (replace(role, body=self.block(role.body, role.threads, valid)) for role in roles)
        yield replace(stmt, body=tuple(body))

    def _loop(self, loop: For | While, team: Threads, valid: Valid) -> Iterator[Stmt]:
        """A fragment that the loop changes goes round it in the form that was written last."""
        used, exposed = self._in_forms(accesses(*loop.body)), self._exposed(loop.body)
        written = {self._origin[access.buffer]: access.buffer for access in used if access.writes}
        jumps = bool(written) and jumps_out(loop.body)
        head = {
            buffer: form
            for buffer, form in written.items()
            if buffer in valid or buffer in exposed or jumps
        }
        only_read = (a.buffer for a in used if self._origin[a.buffer] not in written)
        for form in [*head.values(), *dict.fromkeys(only_read)]:
            yield from self._ensure(form, team, valid, loop.span)
        valid.update((buffer, (form,)) for buffer, form in head.items())
        inside = self._about(loop, valid)
        self._loop_heads.append(head)
        body = self.block(loop.body, team, inside)
        for form in self._loop_heads.pop().values():
            body += tuple(self._ensure(form, team, inside, loop.span))
        valid.update((buffer, inside[buffer]) for buffer in written if buffer not in head)
        yield replace(loop, body=body)

    def _ensure(
        self, form: Buffer, team: Threads, valid: Valid, span: Span | None
    ) -> Iterator[Stmt]:
        buffer = self._origin[form]
        if buffer not in valid or form in valid[buffer]:
            return
        sources = [f for f in valid[buffer] if self._reaches(team, f)]
        if not sources:
            raise CompileError(
                f"{buffer.name} is held by other threads, where {team} cannot reach it\n"
                "Pass it through a shared tile, or give each role its own fragment.",
                span,
            )
        steps = [way for source in sources if (way := self._step(source, form, team, span))]
        if not steps:
            yield from self._ensure(self._stopover(sources, form, team, span), team, valid, span)
            yield from self._ensure(form, team, valid, span)
            return
        step, owner = min(steps, key=lambda pair: isinstance(pair[0], Rearrange))
        yield step if owner == team else Team(owner, (step,), span=span)
        valid[buffer] = (*valid[buffer], form)

    def _registers_for(self, tile: Buffer, team: Threads) -> Buffer:
        """It takes four warps to reach all the lanes of tensor memory."""
        team = Threads(team.start, team.count // WARPGROUP_THREADS * WARPGROUP_THREADS)
        layout = register_layout(self._unit.layouts[tile], tile.dtype, team.warps)
        return self._forms.in_registers(self._origin[tile], layout, team)

    def _stopover(
        self, sources: list[Buffer], form: Buffer, team: Threads, span: Span | None
    ) -> Buffer:
        """The form to go through when no source reaches `form` in one step."""
        if all(source.scope == "tmem" for source in sources):
            owner = self._forms.team.get(form, team)
            return self._registers_for(sources[0], team if owner.warps % 4 else owner)
        if form.scope == "tmem":
            return self._registers_for(form, team)
        return self._forms.get(self._origin[form], "shared")

    def _step(
        self, src: Buffer, dst: Buffer, team: Threads, span: Span | None
    ) -> tuple[Stmt, Threads] | None:
        """One statement that copies `src` to `dst`, and the threads that run it."""
        owners, layouts = self._forms.team, self._unit.layouts
        held = dst if dst in owners else src
        if held not in owners or owners.get(src, owners[held]) != owners[held]:
            return None
        owner = owners[held]
        if "tmem" in (src.scope, dst.scope):
            tile = dst if held is src else src
            if owner.warps % 4 or held is not self._registers_for(tile, owner):
                return None
            return Transfer(tile.whole(), held, held is dst, span=span), owner
        steps = tuple(variable("i") for _ in src.shape)
        store = Store(dst, steps, src.load(steps), span=span)
        loop = Parallel(steps, layouts[held].shape, (store,), layouts[held], span=span)
        if dst.scope == "shared" and src not in self._partial:
            self._unit.note(
                SLOW, f"{src.name} goes through shared memory to change its layout", span
            )
        if "shared" in (src.scope, dst.scope):
            return loop, owner
        if is_local(loop, layouts[dst], steps, layouts[src], {}, writes=False):
            return loop, owner
        if shuffle_sources(layouts[src], layouts[dst], owner.warps) is None:
            return None
        self._unit.note(SLOW, f"{src.name} is shuffled to {layouts[dst]}", span)
        return Rearrange(src, dst, span=span), owner
