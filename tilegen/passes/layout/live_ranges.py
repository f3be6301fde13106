"""Live-range splitting: gives each value of a reused tile a buffer of its own.

A value is a complete overwrite with everything that can read it, merged where control flow merges.
"""

from __future__ import annotations

from collections import defaultdict

from tilegen.ir.effects import accesses, own_accesses, replaces, touched, writes
from tilegen.ir.nodes import Block, Break, Buffer, Continue, For, If, Parallel, Stmt, While
from tilegen.ir.walk import map_blocks, swap_buffers
from tilegen.passes.analysis.statements import has_signals
from tilegen.passes.nodes import ThreadGroup
from tilegen.passes.program import Draft, TileProgram


class _Value:
    """A write, or a merge of `sources` that counts only if something uses it."""

    def __init__(self, *sources: _Value) -> None:
        self.sources, self.leader = list(sources), self

    def find(self) -> _Value:
        while self.leader.leader is not self.leader:
            self.leader = self.leader.leader
        return self.leader


State = dict[Buffer, _Value]


def split_live_ranges(program: TileProgram) -> TileProgram:
    """Rename a tile wherever it is wholly overwritten, and nothing later can see its old value.

    Needs `decompose_tile_operations`, which shows the overwrites.
    Guarantees that layouts, rings and lifetimes belong to values: a tile that two loops fill is two
    tiles. `origins` leads from each to the author's.

        copy A -> s          copy A -> s
        copy s -> B    =>    copy s -> B
        copy C -> s          copy C -> s.2
        copy s -> D          copy s.2 -> D
    """
    draft, body = Draft.of(program), program.body
    tiles = {buffer for buffer in touched(*body) if buffer.scope in ("shared", "fragment")}
    tiles -= {access.buffer for access in accesses(*body) if access.region.buffer.base}
    if has_signals(*body):
        # Under a schedule of the author's, shared data need not flow in program order.
        tiles = {buffer for buffer in tiles if buffer.scope == "fragment"}
    tracer = _Tracer(tiles)
    tracer.block(body, {tile: _Value() for tile in tiles})
    unmerged = [value for values in tracer.uses.values() for value in values.values()]
    while unmerged:
        value = unmerged.pop()
        while value.sources:
            unmerged.append(source := value.sources.pop())
            source.find().leader = value.find()

    names: dict[Buffer, dict[_Value, Buffer]] = defaultdict(dict)

    def name(buffer: Buffer, value: _Value) -> Buffer:
        known, leader = names[buffer], value.find()
        if leader not in known:
            known[leader] = draft.like(buffer) if known else buffer
            if buffer in draft.layouts:
                draft.layouts[known[leader]] = draft.layouts[buffer]
        return known[leader]

    def rename(stmt: Stmt) -> Stmt:
        new = {buffer: name(buffer, value) for buffer, value in tracer.uses[stmt].items()}
        new = {old: buffer for old, buffer in new.items() if buffer is not old}
        if isinstance(stmt, Parallel):
            return swap_buffers(stmt, new)
        return map_blocks(swap_buffers(stmt, new, deep=False), lambda block: map(rename, block))

    return draft.finish(map(rename, body))


class _Tracer:
    def __init__(self, tiles: set[Buffer]) -> None:
        self._tiles = tiles
        self.uses: dict[Stmt, State] = defaultdict(dict)
        self._loop_heads: list[State] = []

    def block(self, block: Block, state: State) -> None:
        for stmt in block:
            used = accesses(stmt) if isinstance(stmt, Parallel) else own_accesses(stmt)
            state.update((buffer, _Value()) for buffer in replaces(stmt) & self._tiles)
            for buffer in (access.buffer for access in used if access.buffer in self._tiles):
                # A statement that stands in two places has one set of buffers.
                self.uses[stmt].setdefault(buffer, state[buffer]).sources.append(state[buffer])
            if isinstance(stmt, ThreadGroup):
                self.block(stmt.body, state)
            elif isinstance(stmt, If):
                self._branches(stmt, state)
            elif isinstance(stmt, For | While):
                # The loop's head stands for its exits too.
                head = {buffer: _Value(state[buffer]) for buffer in writes(stmt) & self._tiles}
                state.update(head)
                self._loop_heads.append(head)
                self.block((*stmt.body, Continue()), state)
                state.update(self._loop_heads.pop())
            elif isinstance(stmt, Break | Continue):
                for buffer, merge in self._loop_heads[-1].items():
                    merge.sources.append(state[buffer])

    def _branches(self, stmt: If, state: State) -> None:
        before = {buffer: state[buffer] for buffer in writes(stmt) & self._tiles}
        self.block(stmt.then, state)
        then = {buffer: state[buffer] for buffer in before}
        state.update(before)
        self.block(stmt.otherwise, state)
        state.update({buffer: _Value(then[buffer], state[buffer]) for buffer in before})
