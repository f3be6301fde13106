"""Turns a scheduled, allocated and synchronised kernel into thread-level TIR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby, pairwise
from math import prod
from typing import Any

from tvm import tirx

from tilegen.codegen.mma import MmaCode
from tilegen.codegen.rings import RingCode, Slots
from tilegen.codegen.unrolling import unrolling
from tilegen.emitters.asm import Address
from tilegen.emitters.barriers import end_basic_block, fence_proxy, sync_cluster
from tilegen.emitters.builder import FULL_WARP, Builder, TensorMapRecipe
from tilegen.emitters.copy.bulk import emit_explicit_copy, emit_store
from tilegen.emitters.copy.protocol import TmaPlan
from tilegen.emitters.copy.tensor_maps import map_address
from tilegen.emitters.copy.tmem import TensorTile, transfer
from tilegen.emitters.mma.macros import check_same_threads, emit_warp_copy
from tilegen.emitters.mma.registry import blaming
from tilegen.emitters.six_bits import PackedTensor, PackedTile
from tilegen.emitters.storage import Fragment, GlobalTensor, LocalView, SharedTile
from tilegen.emitters.thread import shuffles
from tilegen.emitters.thread.inline_ptx import emit_inline, parameter_for
from tilegen.emitters.thread.intrinsics import set_registers
from tilegen.emitters.thread.parallel import emit_parallel
from tilegen.emitters.thread.statements import ThreadCode
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import WARP_THREADS, WARPGROUP_THREADS, Threads
from tilegen.ir.effects import accesses, writes
from tilegen.ir.expr import Expr, Var, cast, const, dtype_of, variable
from tilegen.ir.inline import InlinePtx, is_dependent
from tilegen.ir.macros import WarpCopy, WarpMma
from tilegen.ir.nodes import Block, Break, Buffer, For, If, Intrinsic, Parallel, Region, Stmt
from tilegen.ir.walk import contains, find, walk
from tilegen.layout.core import Layout
from tilegen.passes.analysis.arithmetic import has_float_pairs
from tilegen.passes.analysis.occupancy import Roles, in_two_blocks, plan_roles
from tilegen.passes.analysis.sites import sites
from tilegen.passes.analysis.statements import (
    NAMED_BARRIERS,
    free_barrier_numbers,
    is_intrinsic,
    is_opaque,
    mbarriers_in,
    rings_in,
    signals,
    split_roles,
)
from tilegen.passes.nodes import (
    AsyncLoop,
    Barrier,
    BulkCopy,
    Fold,
    Mma,
    MmaWait,
    Producer,
    Rearrange,
    Ring,
    RingStep,
    ThreadGroup,
    TileLoop,
    Transfer,
    Turn,
)
from tilegen.passes.plans import Arena
from tilegen.passes.program import Draft, TileProgram
from tilegen.schedule import ASSIST

_MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class DeviceCode:
    """One kernel's TIR, and what its parameters are, in order."""

    #: The program that it was written from, with any workspace that the code itself needs.
    program: TileProgram
    arena: Arena
    body: Any
    tensors: dict[Buffer, tuple[Var, int]]
    tensor_maps: dict[TensorMapRecipe, Var]
    scalars: dict[Var, Var]
    roles: Roles
    cooperative: bool


def write_tir(program: TileProgram, functions: dict[str, str]) -> DeviceCode:
    """`functions` collects the CUDA functions that the module needs: each one's text and name."""
    draft, body, arena = Draft.of(program), program.body, program.arena
    assert arena
    roles = in_two_blocks(draft, alone := plan_roles(draft, body), arena)
    draft.applied.update(["two_blocks"] * (roles != alone))
    has_roles = contains(body, Mma, ThreadGroup, Producer, BulkCopy, Intrinsic)
    out = (Builder if has_roles else _WithoutRoles)(
        draft.target, draft.facts, roles.threads, functions
    )
    if has_float_pairs(program):
        out.pair_type = ".ftz.f32x2" if program.options.fast_math else ".f32x2"
    scalars = {var: out.declare(var) for var in (*draft.symbols, *draft.host_values)}
    code = _KernelCode(out, draft, body, arena)
    code.run(body, roles)
    tensors = {
        buffer: (pointer, max(view.alignment_bytes for view in code.views[buffer]))
        for buffer, pointer in code.pointers.items()
    }
    draft.applied.update(["float_pairs"] * any("f32x2" in text for text in functions))
    draft.requirements.extend((test, why) for why, test in out.requirements.items())
    program, cooperative = draft.finish(body), bool(code.grid_counter)
    return DeviceCode(
        program, arena, out.finish(), tensors, out.tensor_maps, scalars, roles, cooperative
    )


def _is_a_roles_loop(loop: For) -> bool:
    """Whether the author's own waits stand between its tile operations."""
    waits = any(is_intrinsic(stmt, "mbarrier_wait") for stmt in loop.body)
    return waits and contains(loop.body, Parallel)


def _load_of(stmt: Stmt) -> object:
    """The same for the parts of one tile's load, which one thread issues in one go."""
    return (stmt.ring, stmt.dst.buffer) if isinstance(stmt, BulkCopy) and stmt.ring else object()


class _WithoutRoles(Builder):
    """Such a kernel's first loads need not wait for a shuffle."""

    def _warp_number(self) -> Expr:
        return self.thread // WARP_THREADS


def _publishing_barriers(body: Block) -> set[Buffer]:
    """Those that other blocks may arrive on, if blocks could exchange data by loads and stores.

    An acquire at the cluster's scope empties L1, so a barrier that only frees a slot goes without.
    """
    calls, stored = find(body, Intrinsic), writes(*body)
    loads = (a.buffer for a in accesses(*body) if a.reads and not a.atomic)
    if not any(map(is_opaque, calls)) and not any(b.scope == "global" for b in stored & {*loads}):
        return set()
    remote = (s for s in calls if is_opaque(s) or (s.name == "mbarrier_arrive" and s.args[1:]))
    return {arg.buffer for stmt in remote for arg in stmt.args if isinstance(arg, Region)}


class _KernelCode(ThreadCode):
    def __init__(self, out: Builder, draft: Draft, body: Block, arena: Arena) -> None:
        super().__init__(out)
        self._draft, self._arena, kernel = draft, arena, draft.kernel
        out.mark(kernel.span)
        out.bind(kernel.thread, out.thread)
        for var, axis in zip(kernel.blocks, "xyz", strict=True):
            out.bind(var, cast(out.axis(f"blockIdx.{axis}", _MOST_BLOCKS), dtype_of(var)))
        if draft.workers is not None and draft.workers not in draft.host_values:
            out.bind(
                draft.workers, out.value("mov.u32", "int32", "%%nctaid.x") // kernel.cluster[0]
            )
        every = list(walk(body))
        out.cta_group = 2 if any(isinstance(s, Mma) and s.pair for s in every) else 1
        out.publishing_barriers = _publishing_barriers(body) if prod(kernel.cluster) > 1 else set()
        self._shared = out.shared
        self._tmem = variable("tmem")
        self._dependent = is_dependent(body)
        self._by_hand = any(map(signals, every))
        self.pointers: dict[Buffer, Var] = {}
        self.views: dict[Buffer, list[GlobalTensor]] = {}
        self._barriers = mbarriers_in(body)
        for buffer in dict.fromkeys([*(a.region.buffer for a in accesses(*body)), *self._barriers]):
            self._house(buffer)
        slots: dict[object, Slots] = {}
        self._rings: dict[Ring, RingCode] = {}
        for ring in (rings := rings_in(body)):
            if (key := (ring.tiles, ring.depth)) not in slots:
                slots[key] = Slots(out, ring, arena)
            self._rings[ring] = RingCode(out, ring, arena, slots[key], rings)
        self._mma = MmaCode(out, self.block, self._shared + arena.scratch)
        #: The accumulators of the author's asynchronous MMAs, and who issues them.
        self._explicit = [
            (stmt.c.buffer, threads)
            for stmt, threads, _ in sites(body, draft.block)
            if isinstance(stmt, Mma) and stmt.asynchronous
        ]
        self._stores_in_bulk = any(
            isinstance(s, BulkCopy) and s.dst.buffer.scope == "global" for s in every
        )
        plans = (s.plan for s in every if isinstance(s, BulkCopy))
        self._maps = dict.fromkeys(plan.recipe for plan in plans if isinstance(plan, TmaPlan))
        self._free_numbers = free_barrier_numbers(body, draft.facts)
        self._numbers = {draft.block: self._free_numbers.pop(0) if self._free_numbers else 0}
        #: Warpgroups that take turns each wait at a named barrier of their own.
        self._groups = draft.block.count // WARPGROUP_THREADS * contains(body, Turn)
        self._first_turn = self._reserve(self._groups)
        #: Where the assist role tells the author's threads that it is done with tensor memory.
        self._assist = next((role for role in split_roles(body)[0] if role.name == ASSIST), None)
        self._joining = self._reserve(bool(self._assist))
        self.grid_counter: Buffer | None = None

    def _reserve(self, count: int) -> int:
        """The first of so many named barriers in a row. No kernel with roles names its own."""
        taken, self._free_numbers = self._free_numbers[:count], self._free_numbers[count:]
        return taken[0] if taken else 0

    def _house(self, buffer: Buffer) -> None:
        out, root, layouts = self.out, buffer.root, self._draft.layouts
        if buffer.scope == "global":
            if root.address is None and root not in self.pointers:
                self.pointers[root] = parameter_for(root)
            base = self.pointers[root] if root.address is None else cast(root.address, "int64")
            # An earlier grid may still be writing, and read-only loads can move above the wait.
            written = self._dependent or root in self._draft.written
            tensor = PackedTensor if buffer.packed else GlobalTensor
            out.storage[buffer] = view = tensor(out, buffer, base, written=written)
            self.views.setdefault(root, []).append(view)
        elif buffer.scope in ("shared", "barrier"):
            layout = layouts.get(buffer) or Layout.dense(buffer.whole().extents)
            tile = PackedTile if buffer.packed and DTYPES[buffer.dtype].bits == 6 else SharedTile
            out.storage[buffer] = tile(out, buffer, self._shared + self._arena.starts[root], layout)
        elif buffer.scope == "fragment":
            out.storage[buffer] = Fragment(out, buffer.name, buffer.dtype, layouts[buffer])
        elif buffer.scope == "tmem":
            out.storage[buffer] = TensorTile(
                self._tmem + self._arena.starts[root], buffer.dtype, layouts[buffer]
            )
        elif buffer.base:
            out.storage[buffer] = LocalView(out, buffer)

    # The kernel's beginning and end

    def run(self, body: Block, roles: Roles) -> None:
        out, block = self.out, self._draft.block
        self._set_up()
        added, consumer = split_roles(body)
        if not added:
            self._consume(body)
            return
        others = Threads(block.count, roles.threads - block.count)
        with out.when(out.member_of(others)), out.acting_as(others):
            self._added_roles([role for role in added if role.name != ASSIST], roles)
        with out.otherwise(), out.acting_as(block):
            if roles.registers:
                set_registers(out, roles.registers[1], more=True)
            self._consume(consumer)

    def _added_roles(self, others: list[Producer], roles: Roles) -> None:
        """The assist role's warpgroup comes first. A role that is a single thread has a warp."""
        out, assist = self.out, self._assist
        with ExitStack() as rest:
            if assist and assist.threads:
                with out.when(out.member_of(assist.threads)), out.acting_as(assist.threads):
                    self._begin_role(roles.assist_registers)
                    self.block(assist.body)
                    self._finish_stores()
                    self._join_assist("bar.arrive")
                    self._leave()
                rest.enter_context(out.otherwise())
                start = assist.threads.stop
                rest.enter_context(out.acting_as(Threads(start, roles.threads - start)))
            self._begin_role(roles.registers[0] if roles.registers else 0)
            self._share_out(others, out.team.start)
            self._leave()

    def _share_out(self, roles: list[Producer], start: int) -> None:
        """In one `if`, or ptxas takes a later role's warp to have diverged in an earlier one."""
        out, (role, *later) = self.out, roles
        warps = role.threads or Threads(start, WARP_THREADS)
        with out.when(out.member_of(warps)), out.acting_as(warps):
            self._run_role(role)
        if later:
            with out.otherwise():
                self._share_out(later, warps.stop)

    def _run_role(self, role: Producer) -> None:
        with nullcontext() if role.threads else self.out.elected():
            self.block(role.body)
        if role.threads:
            self.out.ptx("cp.async.wait_all")

    def _begin_role(self, registers: int) -> None:
        if registers:
            set_registers(self.out, registers, more=False)
        if self._dependent:
            self.out.ptx("griddepcontrol.wait")

    def _finish_stores(self) -> None:
        if self._stores_in_bulk:
            self.out.ptx("cp.async.bulk.wait_group.read", 0)

    def _join_assist(self, opcode: str) -> None:
        """Tensor memory is freed only when the assist role has read the last of it."""
        if self._assist:
            self.out.ptx("tcgen05.fence::before_thread_sync")
            self.out.ptx(opcode, self._joining, self._draft.block.count + WARPGROUP_THREADS)
            self.out.ptx("tcgen05.fence::after_thread_sync")

    def _turn(self, group: Expr, *, takes: bool) -> None:
        whose = group if takes else (group + 1) % self._groups
        opcode = "bar.sync" if takes else "bar.arrive"
        self.out.ptx(opcode, whose + self._first_turn, 2 * WARPGROUP_THREADS)

    @property
    def _in_cluster(self) -> bool:
        return self._draft.kernel.cluster != (1, 1, 1)

    def _set_up(self) -> None:
        out, arena = self.out, self._arena
        counts = [
            (arena.starts[barrier] + 8 * index, count)
            for barrier in self._barriers
            for index, count in enumerate(barrier.arrivals)
        ]
        counts += [(arena.scratch, 1)] if arena.tmem_columns else []
        if not counts:
            return
        with out.elected():
            for recipe in self._maps:
                out.ptx("prefetch.tensormap", Address(map_address(out, recipe)))
            for offset, count in counts:
                out.ptx("mbarrier.init.shared::cta.b64", Address(self._shared + offset), count)
            if out.target.has_tma:
                out.ptx("fence.mbarrier_init.release.cluster")
        slot, group = Address(self._shared + arena.scratch + 8), f"cta_group::{out.cta_group}"
        if arena.tmem_columns:
            if out.cta_group == 2:
                sync_cluster(out)
            with out.when(out.member_of(Threads(0, WARP_THREADS))):
                out.ptx(
                    f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32", slot, arena.tmem_columns
                )
                out.ptx(f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned")
        with self._ordering_tensor_memory():
            sync_cluster(out) if self._in_cluster else out.ptx("bar.sync", 0)
        if arena.tmem_columns:
            out.bind(self._tmem, out.value("ld.shared.b32", "int32", slot, pure=False))

    def _consume(self, body: Block) -> None:
        out, columns = self.out, self._arena.tmem_columns
        # Every turn that is taken has been passed on: the last group passes the first at once.
        if self._groups:
            with out.when(out.warp >= 4 * (self._groups - 1)):
                self._turn(const(self._groups - 1), takes=False)
        self.block(body)
        if self._groups:
            with out.when(out.warp < 4):
                self._turn(const(0), takes=True)
        self._finish_stores()
        self._join_assist("bar.sync")
        self._leave()
        if columns:
            with out.when(tirx.EQ(out.warp, const(0))):
                out.ptx(
                    f"tcgen05.dealloc.cta_group::{out.cta_group}.sync.aligned.b32",
                    self._tmem,
                    columns,
                )

    def _leave(self) -> None:
        """A block must outlive its peers' accesses to its shared and tensor memory."""
        if self._in_cluster and (self._barriers or self._arena.tmem_columns):
            with self._ordering_tensor_memory():
                sync_cluster(self.out)

    @contextmanager
    def _ordering_tensor_memory(self) -> Iterator[None]:
        """`place_tmem_fences` serves our own operations; the author's may still be running."""
        if fenced := self._arena.tmem_columns and self._by_hand:
            self.out.ptx("tcgen05.fence::before_thread_sync")
        yield
        if fenced:
            self.out.ptx("tcgen05.fence::after_thread_sync")

    # Statements

    def block(self, block: Block) -> None:
        """Groups in a row that share no thread are branches of one `if`, as setmaxnreg needs."""
        out = self.out
        done: list[Threads] = []
        with ExitStack() as branches:
            for stmt, *parts in (list(run) for _, run in groupby(block, _load_of)):
                if not isinstance(stmt, ThreadGroup) or any(map(stmt.threads.meets, done)):
                    branches.close()
                    done.clear()
                elif done:
                    branches.enter_context(out.otherwise())
                out.mark(stmt.span)
                if isinstance(stmt, BulkCopy) and stmt.ring and stmt.rows:
                    self._rings[stmt.ring].gather(stmt)
                elif isinstance(stmt, BulkCopy) and stmt.ring:
                    with out.elected():
                        self._rings[stmt.ring].load([stmt, *find(parts, BulkCopy)])
                else:
                    self.statement(stmt)
                done += [stmt.threads] if isinstance(stmt, ThreadGroup) else []

    def _tile(self, body: Block) -> None:
        """Addresses that are worked out once for all tiles take registers from the main loop.

        If it has none to spare, each loop and the code between two work out their own.
        """
        is_held = self.out.team.count > 1 and any(isinstance(stmt, For) for stmt in body)
        self._draft.applied.update(["held_addresses"] * is_held)
        if not is_held or self._draft.options.held_addresses is not False:
            self.block(body)
            return
        for _, part in groupby(body, lambda stmt: isinstance(stmt, For) and stmt):
            self._afresh(tuple(part))

    def _phases(self, body: Block) -> None:
        """Likewise for a loop that is scheduled by hand: each wait starts a phase of its own."""
        self._draft.applied.add("held_addresses")
        if self._draft.options.held_addresses is not False:
            self.block(body)
            return
        starts = [n for n, stmt in enumerate(body) if n and is_intrinsic(stmt, "mbarrier_wait")]
        for start, end in pairwise([0, *starts, len(body)]):
            self._afresh(body[start:end])

    def _afresh(self, block: Block) -> None:
        self.out.start_afresh()
        self.out.bind(self._draft.kernel.thread, self.out.thread)
        self.block(block)

    def statement(self, stmt: Stmt) -> None:
        out, storage = self.out, self.out.storage
        match stmt:
            case ThreadGroup():
                with out.when(out.member_of(stmt.threads)), out.acting_as(stmt.threads):
                    self.block(stmt.body)
            case AsyncLoop() if stmt.ring:
                self._draft.applied.update(["held_rows"] * stmt.ring.is_copied)
                if stmt.ring.is_copied and self._draft.options.held_rows is False:
                    out.start_afresh()
                with self._rings[stmt.ring].copying():
                    emit_parallel(
                        stmt, out, self.block, asynchronous=True, frugal=stmt.ring.is_copied
                    )
            case Parallel():
                # A single warp of the author's has few registers, and many accesses to a tile.
                is_short = self._draft.options.held_addresses is False and out.team.warps == 1
                asynchronous = isinstance(stmt, AsyncLoop)
                emit_parallel(stmt, out, self.block, asynchronous=asynchronous, rolled=is_short)
            case TileLoop() if stmt.until is not None or contains(stmt.body, RingStep):
                with out.loop(stmt.extent, stmt.var, unroll=False):
                    self._tile(stmt.body)
                    self.block(() if stmt.until is None else (If(stmt.until, (Break(),)),))
            case For(kind="serial") if _is_a_roles_loop(stmt):
                with out.loop(stmt.extent, stmt.var, unroll=False):
                    self._phases(stmt.body)
            case For(kind="serial") if (trips := unrolling(stmt, self._draft)) > 1:
                with out.in_batches(stmt.extent, trips, dtype_of(stmt.var)) as trip:
                    out.bind(stmt.var, trip)
                    self.block(stmt.body)
            case For(kind="serial") if contains(stmt.body, RingStep, BulkCopy):
                # Unrolled, a producer's loop would need more registers than its role keeps.
                with out.loop(stmt.extent, stmt.var, unroll=False):
                    self.block(stmt.body)
            case Mma():
                self._mma.issue(stmt)
            case MmaWait():
                self._mma.wait(stmt)
            case Barrier():
                self._barrier(stmt)
            case RingStep():
                getattr(self._rings[stmt.ring], stmt.step)(stmt)
            case Turn():
                self._turn(self.out.warp // 4, takes=stmt.takes)
                if stmt.before_work:
                    end_basic_block(out)
            case BulkCopy() if stmt.leaders and stmt.leaders < out.team.count:
                with out.when(tirx.EQ((out.thread - out.team.start) % stmt.leaders, const(0))):
                    self._bulk_copy(stmt)
            case BulkCopy() if stmt.rows:
                with out.when(out.one_lane()):
                    self._bulk_copy(stmt)
            case BulkCopy():
                with out.elected():
                    self._bulk_copy(stmt)
            case Fold():
                flags = {
                    name: getattr(stmt, name)
                    for name in ("absolute", "propagate_nan", "across_lanes")
                }
                shuffles.fold(
                    out, storage[stmt.src], storage[stmt.dst], stmt.dim, stmt.kind, **flags
                )
            case Rearrange():
                shuffles.rearrange(out, storage[stmt.src], storage[stmt.dst])
            case Transfer():
                tile = storage[stmt.tile.buffer]
                transfer(out, tile, stmt.tile.starts, storage[stmt.fragment], load=stmt.load)
            case WarpCopy():
                emit_warp_copy(out, stmt, self.block)
            case WarpMma():
                self._mma.issue_in_warp(stmt)
            case Intrinsic(name="set_private", args=(Region() as place, value)):
                out.store(place.buffer, place.starts, value)
            case Intrinsic(name="same_threads"):
                check_same_threads(out, stmt, *stmt.args)
            case InlinePtx():
                with self._ordering_tensor_memory() if signals(stmt) else ExitStack():
                    emit_inline(out, stmt)
            case Intrinsic():
                self._intrinsic(stmt)
            case _:
                super().statement(stmt)

    def _intrinsic(self, stmt: Intrinsic) -> None:
        if stmt.name == "sync_grid":
            self._sync_grid()
        elif signals(stmt) or stmt.name == "sync_cluster":
            with self._ordering_tensor_memory():
                super().statement(stmt)
        else:
            super().statement(stmt)
        if stmt.name == "wgmma_wait":
            mine = (c for c, threads in self._explicit if threads.meets(self.out.team))
            self._mma.pin(*dict.fromkeys(mine))

    def _barrier(self, barrier: Barrier) -> None:
        out, threads = self.out, self.out.team
        if barrier.drain:
            out.ptx("cp.async.bulk.wait_group" + ".read" * (barrier.drain == "read"), 0)
        if barrier.proxy_fence:
            fence_proxy(out)
        if threads.warps > 1 and threads not in self._numbers:
            if not self._free_numbers:
                raise CompileError(
                    f"this kernel needs more than {NAMED_BARRIERS} named barriers\n"
                    "Use fewer different ranges of threads.",
                    barrier.span,
                )
            self._numbers[threads] = self._free_numbers.pop()
        with self._ordering_tensor_memory():
            if threads.warps == 1:
                out.ptx("bar.warp.sync", FULL_WARP)
            else:
                out.ptx("bar.sync", self._numbers[threads], threads.count)

    def _bulk_copy(self, copy: BulkCopy) -> None:
        out, plan = self.out, copy.plan
        tensor = copy.dst if copy.dst.buffer.scope == "global" else copy.src
        out.storage[tensor.buffer].rely_on_alignment(16)
        with blaming(plan.by, "emit", copy.span):
            if tensor is copy.dst:
                emit_store(out, plan, copy)
            else:
                emit_explicit_copy(out, copy, plan)

    def _sync_grid(self) -> None:
        """Each block counts itself in, and waits for the count to reach the next multiple."""
        out = self.out
        if self.grid_counter is None:
            self.grid_counter = self._draft.workspace("grid_counter", (1,), "uint32", zeroed=True)
            self._house(self.grid_counter)
        where = Address(self.pointers[self.grid_counter])
        blocks = cast(prod(cast(extent, "int32") for extent in self._draft.kernel.grid), "uint32")
        self._barrier(Barrier())
        with out.elected():
            one = const(1, "uint32")
            before = out.value("atom.acq_rel.gpu.global.add.u32", "uint32", where, one, pure=False)
            goal = out.let((before // blocks + one) * blocks, "goal")
            with out.repeat(
                out.value("ld.acquire.gpu.global.u32", "uint32", where, pure=False) < goal
            ):
                pass
        self._barrier(Barrier())
