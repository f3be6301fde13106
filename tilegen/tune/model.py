"""An analytic model of a launch's time, from counts of its work and the rates of a card.

A multiprocessor has four resources that work at once: tensor cores, shared memory, the path to L2,
and the arithmetic units. A wave of resident blocks takes as long as the busiest of them, or as one
block's chain of waits if that is longer. The whole launch also waits for DRAM.

The model only has to put the good candidates near the top. Its times are not speeds to quote.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, sqrt
from typing import NamedTuple

from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import (
    MAX_THREAD_REGISTERS,
    REGISTERS_PER_SM,
    RESERVED_SHARED_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    Target,
)
from tilegen.passes.options import Options
from tilegen.tune.cards import Card

_SHARED_BYTES_PER_CYCLE = 128
_FUNCTIONS_PER_CYCLE = 16
#: Each of a multiprocessor's quarters has its own tensor core, and needs a warp to use it.
_QUARTERS = 4
_MOST_RESIDENT_BLOCKS = 16
#: Round figures: a load from L2 or DRAM, a barrier or a reduction's shuffles, and a launch.
_LOAD_CYCLES, _EXCHANGE_CYCLES, _LAUNCH_NS = 900, 50, 2000
#: One multiprocessor can draw this much from an L2 that the others leave idle.
_MOST_L2_BYTES_PER_CYCLE = 64
#: Registers for addresses and operands, with and without descriptors to do that work.
_SPARE_REGISTERS = {True: 24, False: 56}
#: From Hopper on, mma.sync reaches about this share of Hopper's peak (arXiv 2402.13499).
_MMA_SYNC_SHARE = 0.62
#: The share of the less busy resources' time that is not hidden behind the busiest.
_FRICTION = 0.06


class Product(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str
    times: float
    a_in_registers: bool
    policy: str
    emitter: str | None


@dataclass
class Phase:
    """One block's work in all the trips of one loop, without its inner loops; or outside any."""

    trips: float
    stages: int
    parent: Phase | None = None
    products: list[Product] = field(default_factory=list)
    global_bytes: float = 0
    shared_bytes: float = 0
    operations: float = 0
    #: Exponentials and the like.
    functions: float = 0
    exchanges: float = 0


@dataclass(frozen=True)
class Launch:
    blocks: int
    threads: int
    #: The least that any schedule needs at one moment.
    shared_bytes: int
    fragment_bytes: int
    phases: list[Phase]
    #: For each global tensor: the bytes that one block moves, and its size.
    tensors: list[tuple[float, float]]


def misfit(launches: Sequence[Launch], target: Target) -> str:
    """Why the tiles cannot fit on the target under any schedule, or "" if they might."""
    for launch in launches:
        if launch.shared_bytes > target.shared_bytes:
            return (
                f"its tiles and stages need {launch.shared_bytes} bytes of shared memory, and "
                f"{target} has {target.shared_bytes}"
            )
        # Tensor memory is as large again, and the compiler may keep accumulators there.
        room = 4 * REGISTERS_PER_SM * (2 if target.has_tcgen05 else 1)
        if launch.fragment_bytes > room:
            return f"its fragments need {launch.fragment_bytes} bytes, and {target} holds {room}"
    return ""


def is_small(launches: Sequence[Launch]) -> bool:
    """Whether the simulator would finish in seconds."""
    steps = 0.0
    for launch in launches:
        for phase in launch.phases:
            fmas = sum(p.m * p.n * p.k * p.times for p in phase.products)
            work = fmas / 64 + phase.global_bytes + phase.operations + phase.functions
            steps += launch.blocks * (work + 4 * launch.threads * phase.trips)
    return steps < 1 << 22


def estimate_ms(launches: Sequence[Launch], target: Target, card: Card, options: Options) -> float:
    return sum(_Model(launch, target, card, options).nanoseconds() for launch in launches) / 1e6


class _Model:
    def __init__(self, launch: Launch, target: Target, card: Card, options: Options) -> None:
        self.launch, self.target, self.card, self.options = launch, target, card, options
        self.warps = ceil(launch.threads / WARP_THREADS)
        products = [product for phase in launch.phases for product in phase.products]
        self.by_rows = any(product.a_in_registers for product in products)
        by_descriptor = all(self._family(product) in ("wgmma", "tcgen05") for product in products)
        wanted = launch.fragment_bytes / 4 / launch.threads + _SPARE_REGISTERS[by_descriptor]
        producer = (
            target.has_tma and options.warp_roles and any(p.stages > 1 for p in launch.phases)
        )
        # A producer warpgroup keeps 24 registers a thread, and the rest move in steps of 8.
        reserved = 24 * WARPGROUP_THREADS * producer
        limit = min((REGISTERS_PER_SM - reserved) // launch.threads, MAX_THREAD_REGISTERS) // 8 * 8
        self.spilled_bytes = 4 * max(wanted - limit, 0) * launch.threads
        self.resident = max(
            1,
            min(
                int(REGISTERS_PER_SM / (min(wanted, limit) * launch.threads + reserved)),
                (target.shared_bytes + RESERVED_SHARED_BYTES)
                // (launch.shared_bytes + RESERVED_SHARED_BYTES),
                card.resident_threads // (launch.threads + WARPGROUP_THREADS * producer),
                _MOST_RESIDENT_BLOCKS,
            ),
        )

    def nanoseconds(self) -> float:
        card, split = self.card, self.options.split_k or 1
        blocks = self.launch.blocks * split
        if not blocks:
            return 0
        l2_rate = min(card.l2_rate * max(card.sms / blocks, 1), _MOST_L2_BYTES_PER_CYCLE)
        busy = chain = 0.0
        for phase in self.launch.phases:
            own_busy, own_chain = self._cycles(phase, l2_rate)
            share = 1 / split if phase.parent else 1
            busy, chain = busy + own_busy * share, chain + own_chain * share
        waves, rest = divmod(ceil(blocks / card.sms), self.resident)
        cycles = waves * _overlapped(self.resident * busy, chain)
        cycles += _overlapped(rest * busy, chain) if rest else 0
        dram_ns = self._dram_bytes() / card.dram_bytes_per_ns
        return _LAUNCH_NS + _overlapped(cycles / card.gigahertz, dram_ns)

    def _cycles(self, phase: Phase, l2_rate: float) -> tuple[float, float]:
        """How long the phase keeps the multiprocessor busy, and how long it takes alone."""
        tensor, shared = 0.0, phase.shared_bytes
        for product in phase.products:
            cycles, operand_bytes = self._product(product)
            tensor, shared = tensor + cycles * product.times, shared + operand_bytes * product.times
        # A spilled register is stored and loaded again on every trip, mostly through L2.
        moved = phase.global_bytes + 2 * self.spilled_bytes * phase.trips
        moved *= 0.75 if self.options.cluster == 2 and phase.products else 1
        arithmetic = max(phase.operations / self.card.fmas, phase.functions / _FUNCTIONS_PER_CYCLE)
        memory = shared / _SHARED_BYTES_PER_CYCLE, moved / l2_rate
        busy = _overlapped(tensor, arithmetic, *memory)

        # One warp's products and arithmetic take turns; a second warp in the quarter fills gaps.
        turns = _overlapped(tensor, arithmetic) if self.warps > _QUARTERS else tensor + arithmetic
        alone = _overlapped(turns * _QUARTERS / min(self.warps, _QUARTERS), *memory)
        alone += _EXCHANGE_CYCLES * (phase.exchanges + phase.trips * len(phase.products))
        if phase.global_bytes:
            # A stage is away for a load's latency, for its own trip, and in a pipeline for most of
            # the next trip's first product. The stages go round together.
            held = 1 + 0.75 / len(phase.products) if phase.stages > 1 and phase.products else 1
            alone = max(alone, (phase.trips * _LOAD_CYCLES + held * alone) / phase.stages)
            alone += _LOAD_CYCLES * (phase.parent.trips if phase.parent else 0)
        return busy, alone

    def _family(self, product: Product) -> str:
        target, groups = self.target, self.launch.threads % WARPGROUP_THREADS == 0
        if product.emitter == "fma" or (product.dtype == "float32" and not self.options.tf32):
            return "fma"
        wide = product.m % 64 == 0 and groups and product.dtype != "float64"
        for family, present in (("tcgen05", target.has_tcgen05), ("wgmma", target.has_wgmma)):
            allowed = family not in self.options.disabled_emitters
            if present and wide and allowed and product.emitter in (None, family):
                return family
        return "mma.sync"

    def _product(self, product: Product) -> tuple[float, float]:
        """The cycles of one product, and the bytes that it reads from shared memory."""
        card, family, dtype = self.card, self._family(product), DTYPES[product.dtype]
        narrowest = card.narrowest_float_bits if dtype.kind == "float" else 8
        rate = card.tensor_fmas * 16 / max(dtype.bits, narrowest)
        if dtype.bits == 64 or family == "fma":
            rate = card.double_fmas if dtype.bits == 64 else card.fmas
        elif family == "mma.sync" and card.tensor_fmas > 1024:
            rate *= _MMA_SYNC_SHARE * 2048 / card.tensor_fmas
        if family == "tcgen05":
            units, m, n = 1, ceil(product.m / 128) * 128, product.n
        else:
            units = self.warps // _QUARTERS if family == "wgmma" else self.warps
            m, n = self._piece(product, units, 64 if family == "wgmma" else 16)
        # Each instruction that works from descriptors reads B anew for its own rows.
        passes = {"wgmma": m // 64, "tcgen05": m // 128}.get(family, 1)
        elements = units * (m * (not product.a_in_registers) + n * passes) * product.k
        depth = max(product.k, 256 // dtype.bits) if family != "fma" else product.k
        return units * m * n * depth / rate, elements * dtype.bits / 8

    def _piece(self, product: Product, units: int, rows: int) -> tuple[int, int]:
        """The part of the result that each warp or warpgroup owns, with padding."""
        pieces = [
            (ceil(product.m / down / rows) * rows, ceil(product.n / (units // down) / 8) * 8)
            for down in range(1, units + 1)
            if units % down == 0
        ]
        # Warpgroups are stacked by rows where they can be, as the wgmma emitter has them.
        stacked = product.policy == "square" and (self.by_rows or rows == 64)
        policy = "full_row" if stacked else product.policy
        weights = {"square": (1, 1), "full_row": (1, 0), "full_col": (0, 1)}[policy]
        return min(pieces, key=lambda p: (p[0] * p[1], p[0] * weights[0] + p[1] * weights[1], p[0]))

    def _dram_bytes(self) -> float:
        launch = self.launch
        once = [min(moved * launch.blocks, size) for moved, size in launch.tensors]
        # The blocks of a wave cover a patch of the grid, and share what its rows or columns load.
        sharers = sqrt(min(launch.blocks, self.resident * self.card.sms))
        sharers /= 2 if self.options.panel == 0 else 1
        missed = max(0, 1 - self.card.l2_bytes / max(sum(once), 1))
        again = [moved * launch.blocks / sharers for moved, _ in launch.tensors]
        return sum(a + missed * max(b - a, 0) for a, b in zip(once, again, strict=True))


def _overlapped(*times: float) -> float:
    return max(times) + _FRICTION * (sum(times) - max(times))
