"""Warpgroup MMA (PTX ISA 9.7.15).

Each warp issues its quarter; the product is computed once, for all four, when the operation
finishes, and only then are the shared operands read. Until a wait, the accumulator registers hold
placeholders.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import numpy as np

from tilegen.sim.check.clocks import Clock, Ticket
from tilegen.sim.decode import Decoder, Run, UnsupportedError, decodes
from tilegen.sim.in_flight import InFlight, Source, computed
from tilegen.sim.isa import mma, sparse
from tilegen.sim.isa.descriptors import SharedMatrix, shared_matrix
from tilegen.sim.isa.fp8_accumulation import FP8, short_sum
from tilegen.sim.lanes import Array, Registers, by_register, by_warp
from tilegen.sim.machine import Operation, Wait, Warp
from tilegen.sim.memory import FaultError

_UNUSED_BITS = 1 << 61  # Of a descriptor: the swizzle field is one bit narrower than tcgen05's.


class _Accumulator(Source):
    """One warp's accumulator through a chain of MMAs, from the first issue to the last wait."""

    def __init__(self, form: _Form, inputs: list[Any]) -> None:
        super().__init__(form.site)
        self.form, self.inputs, self.slots = form, inputs, [0]
        self.cells = [InFlight(self, row) for row in range(len(inputs))]
        self.sums: Array | None = None
        """By cluster, row and column, once an MMA of the chain has run."""
        self.rows: Array | None = None
        self.values = self._rows

    def _rows(self) -> Array:
        if self.rows is None and self.sums is not None:
            codes = mma.accumulator_codes(self.form.d_type, self.sums).reshape(len(self.sums), -1)
            self.rows = by_register(codes.take(self.form.to_registers, 1).view(np.uint32))
        elif self.rows is None:
            self.rows = np.array([computed(value) for value in self.inputs])
        return self.rows

    def matrix(self, form: _Form) -> Array:
        if self.sums is not None and form.d_type == self.form.d_type:
            return self.sums
        return mma.accumulator_values(form.d_type, by_warp(self._rows())).take(form.to_matrix, 1)

    def replace(self, form: _Form, sums: Array) -> None:
        self.form, self.sums, self.rows, self.inputs = form, sums, None, []


@dataclass
class _Mma:
    """One instruction, as the warps of a warpgroup issue it."""

    form: _Form
    operands: tuple[int, ...]
    accumulators: dict[int, _Accumulator] = field(default_factory=dict)
    fragments: dict[int, list[Any]] = field(default_factory=dict)
    metadata: dict[int, Array] = field(default_factory=dict)
    clocks: list[Clock] = field(default_factory=list)
    operation: Operation | None = None
    stamp: int = 0


@dataclass
class _Warpgroup:
    gathering: dict[int, _Mma] = field(default_factory=dict)
    """The instructions that only some warps have issued, by their number in program order."""
    last: Operation | None = None


class _Warpgroups(dict[int, _Warpgroup]):
    """A block's warpgroups, by index."""


class _Queue:
    """The wgmmas that one warp has issued and not yet waited for, in their commit groups."""

    def __init__(self) -> None:
        self.issued = 0
        self.open: list[tuple[_Mma, _Accumulator]] = []
        self.groups: deque[list[tuple[_Mma, _Accumulator]]] = deque()
        self.held: deque[tuple[_Mma, list[Array]]] = deque()
        """The unwaited MMAs that take A from registers, with what those held at the issue."""
        self.fenced: Registers | None = None
        """When checking, the registers as they were at the last wgmma.fence."""
        self.delivered: set[int] = set()
        """The registers that have been given results since then."""


class _Form:
    """The static part of one wgmma.mma_async."""

    def __init__(self, d: Decoder) -> None:
        m, self.n, self.k = mma.shape_of(d)
        self.site, self.saturates = d.site, d.take("satfinite")
        self.d_type = d.choose(("f16", "f32", "s32"))
        self.a_type, self.b_type = (d.choose(mma.ELEMENT_BITS) for _ in "ab")
        self.bits = mma.ELEMENT_BITS[self.a_type]
        step = 16 if self.d_type == "s32" and self.n > 24 else 8
        is_sparse = d.take("sp")
        self.stored = self.k // (1 + is_sparse)
        if m != 64 or self.stored * self.bits != 256 or self.n % step or not 0 < self.n <= 256:
            raise ValueError(f"{self.a_type} has no shape m{m}n{self.n}k{self.k}")
        packing = 1 + (self.d_type == "f16")
        self.to_matrix, self.to_registers = mma.accumulator_order(16, self.n, packing)
        self.results = d.results(0, self.n // 2 // packing)
        self.fragment = d.sources(1, 4) if isinstance(d.operands[1], tuple) else None
        self.descriptors = [d.source(n, "b64") for n in ((2,) if self.fragment else (1, 2))]
        self.metadata = d.source(3) if is_sparse else None
        self.selector = d.literal(4) if is_sparse else 0
        if is_sparse and self.selector not in sparse.selectors(self.k, self.bits):
            raise ValueError(f"{self.a_type} has no sparsity selector {self.selector}")
        at = 5 if is_sparse else 3
        keeps = d.names.find(d.scalar(at))
        self.keeps = d.source(at, "b32" if isinstance(keeps, int) and d.bits(keeps) > 1 else "pred")
        flags = [d.literal(n) for n in range(at + 1, len(d.operands))]
        transposes = len(self.descriptors) if self.bits == 16 else 0
        if len(flags) != (0 if self.d_type == "s32" else 2 + transposes):
            raise ValueError("it has the wrong number of sign and transpose operands")
        self.negates = flags[:2].count(-1) == 1
        self.mn_major = [bool(flag) for flag in flags[2:]] or [False] * len(self.descriptors)

    def matrices(self, warp: Warp, descriptors: tuple[int, ...]) -> list[SharedMatrix]:
        shapes, size = [(64, self.stored), (self.n, self.k)][-len(descriptors) :], self.bits // 8
        return [
            shared_matrix(warp.block, value & ~_UNUSED_BITS, rows, size, major, k * size)
            for value, (rows, k), major in zip(descriptors, shapes, self.mn_major, strict=True)
        ]

    def compute(self, warp: Warp, this: _Mma, matrices: list[SharedMatrix]) -> None:
        region = warp.cluster.shared
        right = matrices[-1].values(region, self.b_type).mT
        if self.fragment:
            data = np.stack([by_warp(this.fragments[w]) for w in range(4)], 1)
            order = mma.operand_order(16, self.stored, self.bits)
            left = mma.element_values(self.a_type, data).take(order, 2).reshape(len(data), 64, -1)
        else:
            left = matrices[0].values(region, self.a_type)
        left, targets = -left if self.negates else left, [this.accumulators[w] for w in range(4)]
        old = [target.matrix(self) for target in targets] if this.operands[-1] else []

        def product(left: Array, right: Array) -> Array:
            if self.a_type not in FP8:
                return np.asarray(left @ right)
            before = np.concatenate(old, 1) if old else None
            return short_sum(left, right, before, self.a_type, self.b_type, self.d_type)

        if self.metadata is None:
            total = product(left, right)
        else:
            words = np.stack([by_warp([this.metadata[w]]) for w in range(4)], 1)
            codes = sparse.codes_in_registers(words, self.k, self.bits, self.selector)
            codes = codes.reshape(len(codes), 64, -1)
            total = sparse.multiply(left, codes, right, sparse.DISTINCT_CODES, product)
        for w, target in enumerate(targets):
            part = total[:, 16 * w : 16 * w + 16]
            if self.a_type not in FP8:
                part = mma.accumulate(self.d_type, part, old[w] if old else None, self.saturates)
            target.replace(self, part)


def _check_fence(warp: Warp, form: _Form, slots: list[int]) -> None:
    """Registers that ordinary instructions wrote must have been there at the last fence."""
    fenced, r = warp.state(_Queue).fenced, warp.registers
    if fenced is None:
        raise FaultError("the first wgmma has no wgmma.fence before it")
    changed = [r[s] for s in slots if r[s] is not fenced[s] and type(r[s]) is not InFlight]
    if changed and not set(map(id, changed)) <= set(map(id, fenced)):
        message = "a wgmma's registers were written after the last wgmma.fence; ptxas will add one"
        warp.warn("wgmma fence", form.site, message)


def _accumulator(warp: Warp, form: _Form, keeps: bool) -> _Accumulator:
    """Continues the chain that the registers already hold, or starts one."""
    r, slots = warp.registers, form.results
    inputs = [r[slot] for slot in slots]
    chain = inputs[0].source if type(inputs[0]) is InFlight else None
    if not (
        isinstance(chain, _Accumulator)
        and chain.unwaited
        and len(chain.cells) == len(inputs)
        and all(map(is_, inputs, chain.cells))
    ):
        if warp.check:
            _check_fence(warp, form, slots if keeps else [])
            if not keeps and not warp.state(_Queue).delivered.isdisjoint(slots):
                message = "a wgmma overwrites earlier results, with no wgmma.fence after their use"
                warp.warn("wgmma fence", form.site, message)
        chain = _Accumulator(form, inputs)
        for slot, cell in zip(slots, chain.cells, strict=True):
            r[slot] = cell
    chain.unwaited += 1
    chain.site, chain.slots = form.site, slots
    return chain


def _columns(warp: Warp) -> tuple[int, int, int]:
    """The clock columns of the warpgroup's reads of B and of A, and of this warp's waits."""
    assert warp.check
    check, first = warp.check, warp.number - warp.index % 4
    b, a = (check.column((operand, first)) for operand in "BA")
    if b not in check.warpgroups:
        check.warpgroups[b] = [check.column(("wgmma", first + n)) for n in range(4)]
    return b, a, check.warpgroups[b][warp.index % 4]


def _start(warp: Warp, form: _Form, this: _Mma, group: _Warpgroup) -> None:
    matrices = form.matrices(warp, this.operands[:-1])
    if check := warp.check:
        this.stamp, clock = check.tick(form.site), check.common(this.clocks)
        for matrix, column in zip(matrices[::-1], _columns(warp), strict=False):
            ticket = Ticket(warp, form.site, this.stamp + column, clock)
            check.engine_read(ticket, warp.cluster.shared, matrix.place)
        check.count_flops(form.site, 2 * 64 * form.n * form.k)
    after = [group.last] if group.last else []
    operation = Operation(warp, form.site, lambda: form.compute(warp, this, matrices), after)
    this.operation = group.last = operation.start()


@decodes("wgmma.mma_async")
def _multiply(d: Decoder) -> Run:
    if "b1" in d.modifiers:
        raise UnsupportedError("it has no 1-bit wgmma")
    d.aligned()
    form = _Form(d)
    d.site.fixed, d.site.writes = True, []  # All lanes run it, so there is nothing to put back.

    def run(warp: Warp, r: Registers) -> None:
        warp.require_all_lanes()
        queue, groups = warp.state(_Queue), warp.block.state(_Warpgroups)
        group = groups.get(warp.index // 4) or groups.setdefault(warp.index // 4, _Warpgroup())
        operands = tuple(warp.uniform(s, "an operand") for s in (*form.descriptors, form.keeps))
        this = group.gathering.get(queue.issued)
        if this is None:
            this = group.gathering[queue.issued] = _Mma(form, operands)
        elif this.form is not form or this.operands != operands:
            raise FaultError(
                "the warps of a warpgroup issue different wgmma instructions or descriptors\n"
                "All four must run the same one.",
                other=this.form.site,
            )
        if form.fragment:
            this.fragments[warp.index % 4] = [np.asarray(r[slot]) for slot in form.fragment]
            queue.held.append((this, [r[slot] for slot in form.fragment]))
            if warp.check:
                _check_fence(warp, form, form.fragment)
        if form.metadata is not None:
            this.metadata[warp.index % 4] = np.asarray(r[form.metadata])
        this.accumulators[warp.index % 4] = chain = _accumulator(warp, form, bool(operands[-1]))
        queue.open.append((this, chain))
        if warp.check:
            this.clocks.append(warp.check.view(warp))
        if len(this.accumulators) == 4:
            del group.gathering[queue.issued]
            _start(warp, form, this, group)
        queue.issued += 1

    return run


@decodes("wgmma.fence")
def _fence(d: Decoder) -> Run:
    d.aligned()
    d.site.fixed = True

    def run(warp: Warp, r: Registers) -> None:
        warp.require_all_lanes()
        if warp.check:
            queue = warp.state(_Queue)
            queue.fenced, queue.delivered = r.copy(), set()

    return run


@decodes("wgmma.commit_group")
def _commit(d: Decoder) -> Run:
    d.aligned()

    def run(warp: Warp, r: Registers) -> None:
        warp.require_all_lanes()
        queue = warp.state(_Queue)
        queue.groups.append(queue.open)
        queue.open = []

    return run


def _deliver(warp: Warp, chain: _Accumulator) -> None:
    """Replaces a finished chain's placeholders; copies of them give the value when used."""
    r, fenced = warp.registers, warp.state(_Queue).fenced
    for slot, cell, value in zip(chain.slots, chain.cells, chain.values(), strict=True):
        if r[slot] is cell:
            r[slot] = value
            if fenced:
                fenced[slot] = value
    chain.cells = []
    warp.state(_Queue).delivered.update(chain.slots)


def _release_fragments(warp: Warp, due: list[_Mma]) -> None:
    """An MMA reads its A registers at any time up to its wait (PTX ISA 9.7.15.7.1)."""
    held = warp.state(_Queue).held
    for this in due:
        if held and held[0][0] is this:
            for slot, value in zip(this.form.fragment or (), held.popleft()[1], strict=True):
                if warp.registers[slot] is not value:
                    writers = [site for site in warp.grid.program.code if slot in site.writes]
                    later = [site for site in writers if site.index > this.form.site.index]
                    raise FaultError(
                        "a register is overwritten while a wgmma is still reading it as A\n"
                        "Commit that wgmma and wait for its group first.",
                        site=next(iter(later or writers), None),
                        other=this.form.site,
                    )


@decodes("wgmma.wait_group")
def _wait(d: Decoder) -> Run:
    d.aligned()
    keep, d.site.plain = d.literal(0), False

    def run(warp: Warp, r: Registers) -> Wait | None:
        warp.require_all_lanes()
        groups, due = warp.state(_Queue).groups, []
        while len(groups) > max(keep, 0):
            due += groups.popleft()
        if not due:
            return None
        last = due[-1][0]
        _release_fragments(warp, [this for this, _ in due])

        def then() -> None:
            for _, chain in due:
                chain.unwaited -= 1
                if not chain.unwaited:
                    _deliver(warp, chain)
            if warp.check:
                warp.check.learn(warp, *(last.stamp + column for column in _columns(warp)))

        return Wait(
            lambda: bool(last.operation and last.operation.done),
            lambda: f"a wgmma that {len(last.accumulators)} of its warpgroup's 4 warps have issued",
            then,
            lambda: [last.operation] if last.operation and not last.operation.done else [],
        )

    return run
