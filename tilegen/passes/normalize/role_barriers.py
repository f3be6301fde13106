"""Lets warp roles that each call `T.sync_threads()` meet there, as they would at `__syncthreads()`.

A sync in one role covers that role, and roles otherwise behave as if they ran one after another.
Where several sync and that order would not give each what the others wrote before their syncs,
they share one barrier instead. As in CUDA, a role that has finished no longer holds the rest up.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, groupby

from tilegen.errors import CompileError
from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.effects import independent
from tilegen.ir.expr import as_expr, const, constant
from tilegen.ir.nodes import Block, For, If, Intrinsic, Let, Parallel, Stmt, While
from tilegen.ir.walk import blocks, contains, map_blocks, rewrite, walk
from tilegen.passes.analysis.sites import sites, threads_inside
from tilegen.passes.analysis.statements import (
    free_barrier_numbers,
    has_signals,
    is_intrinsic,
    is_opaque,
    jumps_out,
    signals,
)
from tilegen.passes.analysis.taint import divergence
from tilegen.passes.nodes import Concurrent, RoleBarrier, ThreadGroup
from tilegen.passes.normalize.role_phases import Phases, Use, clashes, may_deadlock, uses
from tilegen.passes.program import Draft, TileProgram

#: Barriers that reach beyond the block, and so mean nothing for a role alone.
_WIDE = ("sync_cluster", "sync_grid")
#: The pieces of a role are joined only up to this length, and across this many other statements.
_MOST_STATEMENTS, _MOST_PASSED = 256, 32


def join_role_barriers(program: TileProgram) -> TileProgram:
    """Give the syncs of roles that exchange data one named barrier.

    Needs `form_thread_groups`.
    Guarantees that roles which wait for each other, in this way or by the author's own signals,
    stand together in a `Concurrent`.

        threads 0-31                concurrent threads 0-63
          sync_threads()              threads 0-31
          Out[tx] = s[tx]     =>        sync_threads(15, 64)
        threads 32-63                   Out[tx] = s[tx]
          s[tx - 32] = 1.0            threads 32-63
          sync_threads()                s[tx - 32] = 1.0
                                        sync_threads(15, 64)
    """
    program = program.with_body(_without_needless_numbers(program))
    if not contains(program.body, ThreadGroup):
        return program
    draft = Draft.of(program)
    return draft.finish(_Joiner(draft).block(program.body, program.block))


def _without_needless_numbers(program: TileProgram) -> Block:
    """A numbered barrier that the whole block always reaches together is the plain one.

    It then no longer counts as a schedule of the author's, which rules out most of ours.
    """
    body, block = program.body, program.block
    named = [s for s in sites(body, block) if is_intrinsic(s.stmt, "sync_threads", "named_arrive")]
    numbered = [(stmt, threads) for stmt, threads, _ in named if stmt.args]  # type: ignore[attr-defined]
    if not numbered or any(is_opaque(stmt) for stmt in walk(body)):
        return body
    controlled = divergence(program, body).controlled

    def is_plain(stmt: Stmt, threads: Threads) -> bool:
        if not is_intrinsic(stmt, "sync_threads") or stmt.result is not None:
            return False
        everyone = [constant(count) for count in stmt.args[1:]] in ([], [block.count])
        return everyone and threads == block and stmt not in controlled

    if not all(is_plain(*site) for site in numbered):
        return body
    return rewrite(body, lambda s: [replace(s, args=()) if is_intrinsic(s, "sync_threads") else s])


def _is_named(stmt: Stmt, *names: str) -> bool:
    return is_intrinsic(stmt, *names) and not stmt.args


def _is_sync(stmt: Stmt) -> bool:
    return _is_named(stmt, "sync_threads", *_WIDE)


def _syncs(stmt: Stmt) -> bool:
    return any(map(_is_sync, walk([stmt])))


def _as_role(stmt: Stmt) -> ThreadGroup | None:
    """A loop or a branch in which only one group does anything is that group's."""
    if not isinstance(stmt, For | While | If):
        return stmt if isinstance(stmt, ThreadGroup) else None
    inside = [inner for block in blocks(stmt) for inner in block if not isinstance(inner, Let)]
    roles = {inner: _as_role(inner) for inner in inside if blocks(inner)}
    ranges = {role and role.threads for role in roles.values()}
    if len(roles) < len(inside) or len(ranges) != 1 or not (threads := ranges.pop()):
        return None

    def unwrapped(block: Block) -> Iterator[Stmt]:
        for inner in block:
            yield from role.body if (role := roles.get(inner)) else [inner]

    return ThreadGroup(threads, (map_blocks(stmt, unwrapped),), span=stmt.span)


def _without_common_numbers(roles: list[ThreadGroup]) -> list[ThreadGroup]:
    """`T.sync_threads(n)` with the same n in several roles is one barrier, like the plain one."""

    def number(stmt: Stmt) -> int | None:
        args = stmt.args if is_intrinsic(stmt, "sync_threads") else ()
        return constant(args[0]) if len(args) == 1 else None

    used = [set(map(number, walk([role]))) - {None} for role in roles]
    common = set().union(*(a & b for a, b in combinations(filter(None, used), 2)))

    def change(stmt: Stmt) -> list[Stmt]:
        return [Intrinsic("sync_threads", span=stmt.span) if number(stmt) in common else stmt]

    return [replace(role, body=rewrite(role.body, change)) for role in roles] if common else roles


@dataclass
class _Run:
    """Neighbouring roles that share no thread, and the statements that can go ahead of them."""

    ahead: list[Stmt]
    roles: list[ThreadGroup]
    #: The position in the block after the last of them.
    stop: int


def _run_from(block: Block, start: int) -> _Run:
    run, passed = _Run([], [], start + 1), list[Stmt]()
    for position in range(start, len(block)):
        stmt = block[position]
        if (role := _as_role(stmt)) is None:
            acts = any(isinstance(s, Intrinsic | ThreadGroup) or signals(s) for s in walk([stmt]))
            if acts or jumps_out((stmt,)) or not run.roles or len(passed) == _MOST_PASSED:
                break
            if not all(independent(stmt, earlier) for earlier in run.roles):
                break
            passed.append(stmt)
            continue
        met = [n for n, earlier in enumerate(run.roles) if earlier.threads.meets(role.threads)]
        if not met:
            run.roles.append(role)
        elif run.roles[met[0]].threads.covers(role.threads) and _is_open(run.roles):
            old = run.roles[met[0]]
            more = role.body if role.threads == old.threads else (role,)
            run.roles[met[0]] = replace(old, body=(*old.body, *more))
        else:
            break
        run.ahead, run.stop, passed = [*run.ahead, *passed], position + 1, []
    return run


def _is_open(roles: list[ThreadGroup]) -> bool:
    """Whether some sync so far may find its partner in a later piece of another role."""
    if sum(len(role.body) for role in roles) > _MOST_STATEMENTS:
        return False
    counts = [count for role in roles if (count := Phases(role, _is_sync).total)[1]]
    return len(counts) == 1 or len(set(counts)) > 1


def _order_is_wrong(roles: list[Phases], found: list[tuple[Use, Use]]) -> bool:
    """Whether the syncs ask for another order than that of the text, and can have it."""
    if any(a.certain and b.certain and a.phases[0] == b.phases[0] for a, b in found):
        return False  # Side by side they would race, so each role's syncs must be its own.
    backward = [(a, b) for a, b in found if b.phases[0] < a.phases[1]]
    if max(role.total[0] for role in roles) <= min(role.total[1] for role in roles):
        return bool(backward)
    # Their numbers differ, which leaves only a read that the text puts before its write.
    return any(not a.writes for a, _ in backward)


class _Joiner:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._signals = draft, sum(map(signals, walk(draft.body)))
        self._numbers: dict[frozenset[int], int] = {}
        #: Number 0 is left to the whole block.
        self._free = set(free_barrier_numbers(draft.body, draft.facts)) - {0}

    def block(self, block: Block, threads: Threads) -> Block:
        result: list[Stmt] = []
        position, alone = 0, list[ThreadGroup]()
        while position < len(block):
            run = _run_from(block, position)
            common = _without_common_numbers(run.roles)
            if self._must_meet(common):
                result += [*run.ahead, self._meeting(common, threads)]
                alone = []
            else:
                kept = block[position : run.stop] if common is run.roles else (*run.ahead, *common)
                result += _by_signals([self._inside(stmt, threads) for stmt in kept], threads)
                self._check_apart(alone, common)
                waits = not common and (_syncs(block[position]) or has_signals(block[position]))
                alone = [] if waits else [*alone, *filter(_syncs, common)][-8:]
            position = run.stop
        return tuple(result)

    def _inside(self, stmt: Stmt, threads: Threads) -> Stmt:
        if isinstance(stmt, Parallel):
            return stmt
        inner = threads_inside(stmt, threads)
        return map_blocks(stmt, lambda block: self.block(block, inner))

    def _check_apart(self, earlier: list[ThreadGroup], later: list[ThreadGroup]) -> None:
        """Without automatic barriers, nothing orders roles whose syncs could not be joined."""
        for second in (
            () if self._draft.options.barriers or self._signals else filter(_syncs, later)
        ):
            for first in (role for role in earlier if not role.threads.meets(second.threads)):
                if any(clashes(*(uses(self._draft, Phases(r, _is_sync)) for r in (first, second)))):
                    raise CompileError(
                        f"this sync of {second.threads} cannot meet that of {first.threads}\n"
                        "The two roles share data, and other statements stand between them.\n"
                        "Make them branches of one `if`, or use T.sync_threads(number, threads).",
                        next(filter(_is_sync, walk([second]))).span,
                    )

    def _must_meet(self, roles: list[ThreadGroup]) -> bool:
        syncing = [Phases(role, _is_sync) for role in roles if len(roles) > 1 and _syncs(role)]
        if any(len(_calling(name, roles)) > 1 for name in _WIDE):
            return True
        if len(syncing) < 2 or any(_calling(name, roles) for name in _WIDE):
            return False
        used = [uses(self._draft, role) for role in syncing]
        found = [pair for a, b in combinations(used, 2) for pair in clashes(a, b)]
        # The compiler orders roles one after another, unless the author has taken that over.
        if self._draft.options.barriers and not all(has_signals(p.role) for p in syncing):
            if not _order_is_wrong(syncing, found):
                return False
        elif not found and not any(map(is_opaque, walk(roles))):
            return False
        own = sum(map(signals, walk(p.role for p in syncing)))
        if may_deadlock(syncing, others_signal=self._signals > own):
            text = "each role syncs by itself, since one may wait for what another signals later"
            self._draft.note("schedule", text, syncing[0].role.span)
            return False
        return True

    def _meeting(self, roles: list[ThreadGroup], enclosing: Threads) -> Concurrent:
        places = [site for site in sites(tuple(roles), enclosing) if _is_sync(site.stmt)]
        warps = frozenset(warp for site in places for warp in _warps(site.threads))
        if warps not in self._numbers:
            if not self._free:
                raise CompileError(
                    "these roles have no named barrier left to meet at\n"
                    "Use fewer numbers in T.sync_threads, and keep them constant.",
                    places[0].stmt.span,
                )
            self._numbers[warps] = max(self._free)
            self._free.remove(self._numbers[warps])
        args = const(self._numbers[warps]), const(len(warps) * WARP_THREADS)
        totals = {Phases(role, _is_sync).total for role in roles if _syncs(role)}
        first_on_grid = _calling("sync_grid", roles)[:1]
        in_step = len(totals) == 1 and len(set(*totals)) == 1 and not first_on_grid

        def meet(stmt: Stmt, *, finished: bool = False) -> RoleBarrier:
            vote = () if in_step else (as_expr(finished),)
            return RoleBarrier("sync_threads", (*args, *vote), span=stmt.span)

        def joined(role: ThreadGroup) -> ThreadGroup:
            def change(stmt: Stmt) -> list[Stmt]:
                if _is_named(stmt, "sync_grid"):  # One role counts the block in.
                    return [meet(stmt), *[stmt] * (role in first_on_grid), meet(stmt)]
                if _is_named(stmt, "sync_cluster"):
                    return [stmt, meet(stmt)]
                return [meet(stmt) if _is_sync(stmt) else stmt]

            body = list(self.block(rewrite(role.body, change), role.threads))
            for present, group in groupby(
                () if in_step else _warps(role.threads), warps.__contains__
            ):
                members = list(group)
                threads = Threads(members[0] * WARP_THREADS, len(members) * WARP_THREADS)
                body += [ThreadGroup(threads, (meet(role, finished=True),))] * present
            return replace(role, body=tuple(body))

        return Concurrent(enclosing, tuple(map(joined, roles)), span=roles[0].span)


def _calling(name: str, roles: list[ThreadGroup]) -> list[ThreadGroup]:
    return [role for role in roles if any(_is_named(stmt, name) for stmt in walk([role]))]


def _warps(threads: Threads) -> range:
    return range(threads.start // WARP_THREADS, threads.stop // WARP_THREADS)


def _by_signals(block: list[Stmt], enclosing: Threads) -> list[Stmt]:
    """Groups neighbouring roles that each signal or wait. The author orders those."""
    runs: list[list[Stmt]] = []
    taken: list[Threads] = []
    for stmt in block:
        threads = stmt.threads if type(stmt) is ThreadGroup and has_signals(stmt) else None
        if not threads or not taken or any(map(threads.meets, taken)):
            runs.append([])
            taken = []
        runs[-1].append(stmt)
        taken += [threads] if threads else []
    return [
        Concurrent(enclosing, tuple(run), span=run[0].span) if run[1:] else run[0] for run in runs
    ]
