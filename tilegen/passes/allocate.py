"""Gives every shared tile, mbarrier and tensor-memory tile its address.

Tiles whose lifetimes do not meet may share memory. `synchronize` runs afterwards, on addresses,
and orders the last use of one before the first of the next.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tilegen.emitters.grid import round_up
from tilegen.emitters.scalars import packed_bits
from tilegen.errors import CompileError
from tilegen.hardware.targets import TMEM_COLUMNS
from tilegen.ir.effects import accesses, own_accesses, replaces, touched
from tilegen.ir.nodes import Block, Buffer, Copy, For, Parallel, Region, Stmt, While
from tilegen.ir.walk import blocks, walk
from tilegen.layout.core import OFFSET
from tilegen.layout.tmem import tmem_columns
from tilegen.passes.infer import default_tensor_layout
from tilegen.passes.nodes import Producer, is_thread_level, rings_in, signals
from tilegen.passes.unit import Unit

#: Sharing the memory of a smaller tile saves little, and costs a barrier.
_SMALL_BYTES = 2048
_BARRIER_BYTES = 8
_LEAST_TMEM_COLUMNS = 32


class OutOfSharedMemory(CompileError):
    """The kernel might fit with a more frugal schedule."""


@dataclass
class Arena:
    #: Where each buffer starts: in bytes of shared memory, or in columns of tensor memory.
    starts: dict[Buffer, int] = field(default_factory=dict)
    #: The size of one version, and of them all.
    strides: dict[Buffer, int] = field(default_factory=dict)
    sizes: dict[Buffer, int] = field(default_factory=dict)
    shared_bytes: int = 0
    tmem_columns: int = 0
    #: Bytes that the kernel's own plumbing uses: the address of tensor memory, and one barrier.
    scratch: int = 0

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        if a.scope != b.scope or a not in self.starts:
            return a is b
        return all(self.starts[x] < self.starts[y] + self.sizes[y] for x, y in ((a, b), (b, a)))


def barriers_in(body: Block) -> list[Buffer]:
    found = [barrier for ring in rings_in(body) for barrier in (ring.full, ring.empty) if barrier]
    for stmt in walk(body):
        regions = (*getattr(stmt, "args", ()), getattr(stmt, "barrier", None))
        found += [
            r.buffer for r in regions if isinstance(r, Region) and r.buffer.scope == "barrier"
        ]
    return list(dict.fromkeys(found))


def allocate(unit: Unit, body: Block) -> Arena:
    arena, lives = Arena(), _lifetimes(body)
    depths = {tile: ring.depth for ring in rings_in(body) for tile in ring.tiles if ring.depth > 1}
    copied = {*depths, *touched(*(stmt for stmt in walk(body) if isinstance(stmt, Copy)))}
    alignments = {}
    for tile in lives:
        bits = packed_bits(tile.dtype)
        if tile.scope == "tmem":
            layout = unit.layouts[tile] = unit.layouts.get(tile) or default_tensor_layout(tile)
            size, alignments[tile] = tmem_columns(layout, bits), 4
        else:
            layout = unit.layouts[tile]
            size = -(-layout.extent(OFFSET) * bits // 8)
            alignments[tile] = 128 if size >= 128 or tile in copied else 16
            if swizzle := layout.swizzle:
                alignments[tile] = max(
                    128, min(1024, bits << (swizzle.base + swizzle.shift + swizzle.bits) >> 3)
                )
        arena.strides[tile] = round_up(size, alignments[tile])
        arena.sizes[tile] = arena.strides[tile] * depths.get(tile, 1)

    tensor = [tile for tile in lives if tile.scope == "tmem"]
    if columns := _pack(arena, tensor, lives, alignments, 0):
        arena.tmem_columns = max(1 << (columns - 1).bit_length(), _LEAST_TMEM_COLUMNS)
    if columns > TMEM_COLUMNS:
        raise CompileError(
            f"this kernel needs {columns} columns of tensor memory, and there are {TMEM_COLUMNS}\n"
            + "".join(
                f"{t.name:<16}{t.dtype}{list(t.shape)}  {arena.sizes[t]} columns\n" for t in tensor
            )
            + "Use narrower accumulators, or fewer at a time.",
            max(tensor, key=arena.sizes.__getitem__).span,
        )
    shared = [tile for tile in lives if tile.scope == "shared"]
    for small in (_SMALL_BYTES, 0):
        end = round_up(_pack(arena, shared, lives, alignments, small), _BARRIER_BYTES)
        for barrier in barriers_in(body):
            arena.starts[barrier], end = end, end + barrier.size * _BARRIER_BYTES
        arena.scratch, arena.shared_bytes = end, end + 2 * _BARRIER_BYTES * bool(tensor)
        if arena.shared_bytes <= unit.target.shared_bytes:
            return arena
    raise OutOfSharedMemory(
        f"this kernel needs {arena.shared_bytes} bytes of shared memory, and {unit.target} has "
        f"{unit.target.shared_bytes}\n"
        + "".join(
            f"{t.name:<16}{t.dtype}{list(t.shape)} x {depths.get(t, 1)}  {arena.sizes[t]} bytes\n"
            for t in shared
        )
        + "Use smaller tiles or fewer stages.",
        max(shared, key=arena.sizes.__getitem__).span,
    )


def _pack(
    arena: Arena,
    tiles: list[Buffer],
    lives: dict[Buffer, list[int]],
    alignments: dict[Buffer, int],
    small: int,
) -> int:
    """First fit, the largest first. Returns the end."""
    placed: list[Buffer] = []

    def clash(a: Buffer, b: Buffer) -> bool:
        meet = lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]
        return meet or min(arena.sizes[a], arena.sizes[b]) < small

    for tile in sorted(tiles, key=lambda tile: (-alignments[tile], -arena.sizes[tile])):
        start = 0
        for other in sorted((t for t in placed if clash(tile, t)), key=arena.starts.__getitem__):
            if start + arena.sizes[tile] > arena.starts[other]:
                start = max(
                    start, round_up(arena.starts[other] + arena.sizes[other], alignments[tile])
                )
        arena.starts[tile] = start
        placed.append(tile)
    return max((arena.starts[tile] + arena.sizes[tile] for tile in tiles), default=0)


def _lifetimes(body: Block) -> dict[Buffer, list[int]]:
    """The first and the last step of the program at which each tile may hold something."""
    lives: dict[Buffer, list[int]] = {}
    #: The block whose statement replaces a tile before anything else touches it, while it is open.
    born_in: dict[Buffer, object] = {}
    produced = {t for stmt in body if isinstance(stmt, Producer) for t in touched(stmt)}
    clock = 0

    def visit(block: Block) -> None:
        nonlocal clock
        token = object()
        open_blocks.append(token)
        for stmt in block:
            clock += 1
            start, whole = clock, isinstance(stmt, Parallel) or is_thread_level(stmt)
            for access in accesses(stmt) if whole else own_accesses(stmt):
                if (tile := access.buffer).scope in ("shared", "tmem"):
                    if (
                        tile not in lives
                        and tile in replaces(stmt)
                        and not getattr(stmt, "ring", None)
                    ):
                        born_in[tile] = token
                    lives.setdefault(tile, [clock, clock])[1] = clock
                    if born_in.get(tile) not in open_blocks:
                        born_in.pop(tile, None)
            for inner in () if whole else blocks(stmt):
                visit(inner)
            if isinstance(stmt, For | While):
                loops.append((start, clock, stmt))
        open_blocks.pop()

    open_blocks: list[object] = []
    loops: list[tuple[int, int, Stmt]] = []
    visit(tuple(stmt for stmt in body if not isinstance(stmt, Producer)))
    for tile in (tile for tile in touched(*body) if tile in produced and tile not in lives):
        if tile.scope in ("shared", "tmem"):
            lives[tile] = [0, clock]
    first = {tile: life[0] for tile, life in lives.items()}
    for start, stop, loop in loops:
        for tile in touched(loop).keys() & lives.keys():
            if tile not in born_in or first[tile] < start:
                lives[tile] = [min(lives[tile][0], start), max(lives[tile][1], stop)]
    by_hand = any(map(signals, walk(body)))
    for tile, life in lives.items():
        life[0] = 0 if by_hand or tile in produced else life[0]
        life[1] = clock if by_hand else life[1]
    return lives
