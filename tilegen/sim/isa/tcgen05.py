"""tcgen05.mma, tcgen05.cp and tcgen05.commit (PTX ISA 9.7.16.9 to 9.7.16.12).

Tensor memory has four quarters of 32 lanes. Each quarter computes its own piece of D, and takes
A and the scale factors from its own lanes, so a missing replica shows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tilegen.sim import numbers
from tilegen.sim.check.clocks import Ticket
from tilegen.sim.decode import Decoder, Instruction, Run, UnsupportedError, decodes
from tilegen.sim.isa import mbarrier, mma, sparse
from tilegen.sim.isa.descriptors import SharedMatrix, shared_matrix
from tilegen.sim.isa.ldmatrix import PADDED_BITS
from tilegen.sim.isa.tmem import (
    ALL_BANDS,
    COLUMNS,
    CTA_GROUPS,
    TensorMemory,
    bands_of,
    blocks_of,
    footprint,
)
from tilegen.sim.lanes import LANE, Array, Registers
from tilegen.sim.machine import Block, Operation, Warp
from tilegen.sim.memory import FaultError, Place

_SMALL = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_KINDS = {
    "kind::f16": ({0: "f16", 1: "bf16"}, 16, ("f16", "f32")),
    "kind::tf32": ({2: "tf32"}, 8, ("f32",)),
    "kind::f8f6f4": (_SMALL, 32, ("f16", "f32")),
    "kind::i8": ({0: "u8", 1: "s8"}, 32, ("s32",)),
    "kind::mxf8f6f4": (_SMALL, 32, ("f32",)),
    "kind::mxf4": ({1: "e2m1"}, 64, ("f32",)),
    "kind::mxf4nvf4": ({1: "e2m1"}, 64, ("f32",)),
}
"""The codes of the input types, K, and the types of D."""
_PADDED = {"e2m3": 6, "e3m2": 6, "e2m1": 4}
_QUARTER = np.arange(4)[:, None]


@dataclass(frozen=True)
class _Shape:
    """A decoded instruction descriptor (PTX ISA 9.7.16.4.2). `rows` counts within one block."""

    rows: int
    n: int
    k: int
    types: tuple[str, str]
    d_type: str
    mn_major: tuple[bool, bool]
    negates: bool
    saturates: bool
    scale_type: str
    scale_ids: tuple[int, int]
    pieces: int
    """Into how many pieces N is split over the quarters."""
    selector: int | None
    """None for a dense A. A sparse one has `k` stored elements in a row, and B has twice that."""

    @property
    def lanes(self) -> int:
        """How many lanes of each quarter hold D."""
        return self.rows * self.pieces // 4


def _shape_problem(kind: str, m: int, n: int, blocks: int, stationary: bool) -> str:
    if stationary:
        legal = m in (32, 64, 128) and n in (64, 128, 256)
        return "" if legal else ".ws has M of 32, 64 or 128, and N of 64, 128 or 256"
    heights = (128, 256) if blocks == 2 else (128,) if "mx" in kind else (64, 128)
    step = 8 * blocks * (2 if kind == "kind::i8" and (blocks == 2 or n > 32) else 1)
    if m not in heights or n % step or not 0 < n <= 256:
        return f"M must be one of {heights}, and N a multiple of {step} up to 256"
    return ""


@lru_cache(maxsize=256)
def _decode_shape(descriptor: int, kind: str, blocks: int, stationary: bool, scales: int) -> _Shape:
    def field(at: int, bits: int = 1) -> int:
        return descriptor >> at & (1 << bits) - 1

    (codes, k, d_types), m, n = _KINDS[kind], field(24, 5) << 4, field(17, 6) << 3
    a, b = codes.get(field(7, 3), ""), codes.get(field(10, 3), "")
    d_type = "f32" if scales else ("f16", "f32", "s32", "")[field(4, 2)]
    mn_major, ids = (bool(field(15)), bool(field(16))), (field(29, 2), field(4, 2))
    rules = {
        _shape_problem(kind, m, n, blocks, stationary): True,
        "the simulator has no K of 96 and no .ws shift": field(31) or (not scales and field(30)),
        "the simulator has sparse MMAs only of 128 rows in each block, without scales": field(2)
        and (m != 128 * blocks or scales),
        "the sparsity selector must be 0, or 1 for a sparse A of 16 or 32 bits": field(0, 2)
        > (field(2) and k < 32),
        "its type codes do not fit the kind": not (a and b and d_type in d_types),
        "f16 and bf16 do not mix, and bf16 needs an f32 D": "bf16" in (a, b)
        and (a != b or d_type != "f32"),
        "reserved bits are set": field(6) or (field(3) if scales else field(23) or field(29)),
        "integers cannot be negated": kind == "kind::i8" and field(13, 2),
        "4- and 6-bit operands must be K-major": (a in _PADDED and mn_major[0])
        or (b in _PADDED and mn_major[1]),
        f"an MN-major 8-bit B needs N in steps of {16 * blocks}": k == 32
        and mn_major[1]
        and n % (16 * blocks),
        f"scale ids must be multiples of {scales}": scales and any(i % scales for i in ids),
        "ue4m3 scales need blocks of 16": scales in (1, 2) and not field(23),
    }
    for rule, broken in rules.items():
        if rule and broken:
            raise FaultError(
                f"the instruction descriptor {descriptor:#010x} (M = {m}, N = {n}) is illegal for "
                f"{kind} with {blocks} block{'s' * (blocks > 1)}\nThe rule: {rule}."
            )
    rows = m // blocks
    pieces = 128 // rows if stationary or blocks == 2 else 1
    negates, scale_type = field(13) != field(14), "ue8m0" if field(23) else "ue4m3"
    types, saturates, selector = (a, b), bool(field(3)), field(0, 2) if field(2) else None
    return _Shape(
        rows, n, k, types, d_type, mn_major, negates, saturates, scale_type, ids, pieces, selector
    )


def _matrix(block: Block, descriptor: int, *shape: Any) -> SharedMatrix:
    """`shared_matrix`, after a check of the bits that tcgen05 adds to wgmma's descriptor."""
    if descriptor >> 46 & 7 != 1:
        raise FaultError(f"bits 46 to 48 of the matrix descriptor {descriptor:#018x} must be 001")
    if descriptor >> 52 & 1:
        raise FaultError("the simulator has no descriptors with an absolute leading address")
    return shared_matrix(block, descriptor, *shape)


def _filled(matrix: SharedMatrix, bits: int) -> Place:
    """Its bytes without the padding that follows each 16 elements of so many bits, if not 0."""
    if not bits:
        return matrix.place
    return Place(np.add.outer(matrix.place.offsets, range(0, 2 * bits, 4)).ravel(), 4)


def _enqueue(warp: Warp, site: Instruction, blocks: list[Block], work: Callable[[], None]) -> None:
    tensors = [block.state(TensorMemory) for block in blocks]
    operation = Operation(warp, site, work, [tensor.last for tensor in tensors if tensor.last])
    for tensor in tensors:
        tensor.last = operation
    operation.start()


class _Multiplication:
    """One issued tcgen05.mma."""

    def __init__(self, form: _Form, warp: Warp, lane: int) -> None:
        def value(slot: int) -> int:
            return warp.value(slot, lane)

        self.form, self.warp, self.blocks = form, warp, blocks_of(warp, form.group)
        self.shape = shape = _decode_shape(
            value(form.descriptor), form.kind, len(self.blocks), form.stationary, form.scales
        )
        self.keeps, self.disabled = value(form.keeps), [value(slot) for slot in form.disabled]
        if form.zero_columns is not None and value(form.zero_columns):
            raise FaultError("the simulator has no zero-column masks")
        self.lane, self.column = divmod(warp.address(form.d, lane), 1 << 16)
        addresses = [warp.address(pointer, lane) for pointer in form.scale_addresses]
        self.scale_columns = [address & 0xFFFF for address in addresses]
        size, a_lane, self.a_column = max(32 // shape.k, 1), self.lane, 0
        self.a: list[SharedMatrix] = []
        if isinstance(form.a, int):
            a = value(form.a)
            self.a = [_matrix(b, a, shape.rows, size, shape.mn_major[0]) for b in self.blocks]
        elif shape.mn_major[0]:
            raise FaultError("A in tensor memory must be K-major")
        else:
            a_lane, self.a_column = divmod(warp.address(form.a, lane), 1 << 16)
        rows = shape.n // len(self.blocks)
        self.metadata, self.depth = self._metadata(lane), shape.k * (1 + bool(form.metadata))
        b = value(form.b), rows, size, shape.mn_major[1], 32 * self.depth // shape.k
        self.b = [_matrix(block, *b) for block in self.blocks]
        if self.lane not in (0, 32 - shape.lanes) or a_lane != self.lane:
            raise FaultError(
                f"D starts at lane {self.lane} of tensor memory, and A at {a_lane}\n"
                "Both must start at lane 0, or both at 16 when M is 64 in one block."
            )
        self.width = shape.n // shape.pieces

    def _metadata(self, lane: int) -> range:
        """The columns that hold it."""
        pointer, selector = self.form.metadata, self.shape.selector
        if (pointer is None) != (selector is None):
            raise FaultError("the sparsity bit of the instruction descriptor must agree with .sp")
        if pointer is None or selector is None:
            return range(0)
        first_lane, column = divmod(self.warp.address(pointer, lane), 1 << 16)
        if first_lane or column % 2:
            raise FaultError(
                f"the sparsity metadata starts at lane {first_lane} and column {column}\n"
                "It must start at lane 0 of an even column. The selector picks an odd one."
            )
        return range(column + selector, column + selector + 1 + (self.shape.k == 32))

    def claim(self, ticket: Ticket | None) -> None:
        """Checks every operand's columns, and tells the checker of every access."""
        shape, check = self.shape, self.warp.check
        bands = bands_of(q + self.lane + n for q in (0, 32, 64, 96) for n in (0, shape.lanes - 1))
        reads = [] if self.a else [(bands, self.a_column, 8)]
        if self.metadata:
            reads.append((ALL_BANDS, self.metadata.start, len(self.metadata)))
        for column, rows in zip(self.scale_columns, (shape.rows, self.width), strict=False):
            reads.append((ALL_BANDS, column, -(-rows // 32)))
        for block in self.blocks:
            tensor = block.state(TensorMemory)
            for _, first, count in (*reads, (bands, self.column, self.width)):
                tensor.require_columns(first, count)
            if check and ticket:
                for read in reads:
                    check.tensor.access(ticket, tensor, footprint(*read), True, False)
                place = footprint(bands, self.column, self.width)
                check.tensor.access(ticket, tensor, place, bool(self.keeps), True)
        if check and ticket:
            for matrices, kind in zip((self.a, self.b), shape.types, strict=True):
                bits = _PADDED.get(kind, 0) * (shape.k == 32)
                for matrix in matrices:
                    check.engine_read(ticket, self.warp.cluster.shared, _filled(matrix, bits))
            check.count_flops(ticket.site, 2 * shape.rows * len(self.blocks) * shape.n * self.depth)

    def _shared_values(self, matrix: SharedMatrix, kind: str) -> Array:
        region = self.warp.cluster.shared
        if kind not in _PADDED:
            return matrix.values(region, kind)
        data = matrix.read(region)
        if self.shape.k == 32:
            return numbers.decode(kind, numbers.unpad(data, _PADDED[kind]))
        return mma.element_values(kind, data, self.shape.k == 64)

    def _scales(self, quarters: Array, operand: int, index: Array) -> Array:
        """The scale of each element, for the rows of A or B that each quarter has at `index`."""
        count, first = self.form.scales, self.shape.scale_ids[operand]
        words = quarters[:, _QUARTER, index % 32, self.scale_columns[operand] + index // 32]
        codes = np.ascontiguousarray(words)[..., None].view(np.uint8)[..., first : first + count]
        values = numbers.decode(self.shape.scale_type, codes).astype(np.float64)
        return values.repeat(self.shape.k // count, -1)

    def compute(self) -> None:
        shape, lanes = self.shape, slice(self.lane, self.lane + self.shape.lanes)
        parts = [self._shared_values(matrix, shape.types[1]).mT for matrix in self.b]
        b = np.concatenate(parts, 2) if len(parts) > 1 else parts[0]
        # By cluster, quarter, K and column.
        b = b.reshape(-1, self.depth, shape.pieces, self.width).swapaxes(1, 2)
        if shape.pieces == 2:
            b = b.repeat(2, 1)
        rows = (_QUARTER * shape.lanes + LANE[: shape.lanes]) % shape.rows
        for n, block in enumerate(self.blocks):
            quarters = block.state(TensorMemory).words.reshape(-1, 4, 32, COLUMNS)
            if self.a:
                left = self._shared_values(self.a[n], shape.types[0]).take(rows, 1)
            else:
                data = quarters[:, :, lanes, self.a_column : self.a_column + 8].copy()
                left = mma.element_values(shape.types[0], data, shape.k == 64)
            right = b
            if self.form.scales:
                left = left * self._scales(quarters, 0, rows)
                right = b * self._scales(quarters, 1, np.arange(self.width)).mT
            left = -left if shape.negates else left
            if self.metadata:
                chosen = sparse.codes_in_tensor_memory(quarters[..., self.metadata], 256 // shape.k)
                product = sparse.multiply(left, chosen, right, sparse.TCGEN05_CODES)
            else:
                product = np.matmul(left, right)
            target = quarters[:, :, lanes, self.column : self.column + self.width]
            codes = self._accumulate(product.astype(np.float32, copy=False), target)
            if any(self.disabled):
                off = np.array(self.disabled[4 * n : 4 * n + 4])[:, None] >> LANE[lanes] & 1
                codes = np.where(off[..., None], target, codes)
            target[...] = codes

    def _accumulate(self, product: Array, target: Array) -> Array:
        kind, old = self.shape.d_type, None
        if self.keeps:
            old = mma.accumulator_values(
                kind, target.astype(np.uint16) if kind == "f16" else target
            )
            old = old * np.float32(2.0**-self.form.shift) if self.form.shift else old
        return mma.accumulator_codes(kind, mma.accumulate(kind, product, old, self.shape.saturates))


class _Form:
    """The static part of one tcgen05.mma."""

    def __init__(self, d: Decoder) -> None:
        if "ashift" in d.modifiers:
            raise UnsupportedError("it has no shifting tcgen05.mma")
        d.ignore("collector::")
        self.group, self.kind, self.stationary = (
            d.choose(CTA_GROUPS),
            d.choose(_KINDS),
            d.take("ws"),
        )
        self.scales = self._scale_count(d) if d.take("block_scale") else 0
        if bool(self.scales) != ("mx" in self.kind) or (
            self.stationary and (self.scales or self.group != CTA_GROUPS[0])
        ):
            raise ValueError("its kind and modifiers do not go together")
        self.metadata = d.pointer(3, "tensor") if d.take("sp") else None
        at = 5 if self.metadata else 4
        self.d, self.b = d.pointer(0, "tensor"), d.source(2, "b64")
        self.descriptor = d.source(at - 1)
        self.a = d.source(1, "b64") if isinstance(d.operands[1], str) else d.pointer(1, "tensor")
        self.scale_addresses = [d.pointer(n, "tensor") for n in (at, at + 1) if self.scales]
        masked = not self.scales and len(d.vector(at)) > 1
        self.disabled = d.sources(at, 4 * int(self.group[-1])) if masked else []
        at += masked + len(self.scale_addresses)
        self.keeps, extra = d.source(at, "pred"), len(d.operands) > at + 1
        self.zero_columns = d.source(at + 1, "b64") if extra and self.stationary else None
        self.shift = d.literal(at + 1) if extra and not self.stationary else 0

    def _scale_count(self, d: Decoder) -> int:
        k = _KINDS[self.kind][1]
        counts = {f"scale_vec::{n}X": n for n in (1, 2, 4)} | {
            "block16": k // 16,
            "block32": k // 32,
        }
        count = counts[d.choose(counts, None if self.kind == "kind::mxf4nvf4" else "block32")]
        if count != k // 32 and (count != 4 or self.kind != "kind::mxf4nvf4"):
            raise ValueError(f"{self.kind} does not take {count} scales for each row")
        return count


@decodes("tcgen05.mma")
def _multiply(d: Decoder) -> Run:
    form, site = _Form(d), d.site

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            this = _Multiplication(form, warp, lane)
            this.claim(warp.check.tensor.issue(warp, site) if warp.check else None)
            _enqueue(warp, site, this.blocks, this.compute)

    return run


_EVERY_LANE = np.arange(128)
_COPIES = {
    ("128x256b", ""): (_EVERY_LANE, _EVERY_LANE),
    ("128x128b", ""): (_EVERY_LANE, _EVERY_LANE),
    ("4x256b", ""): (_EVERY_LANE[::32], _EVERY_LANE[:4]),
    ("64x128b", "warpx2::02_13"): (_EVERY_LANE, _EVERY_LANE % 64),
    ("64x128b", "warpx2::01_23"): (_EVERY_LANE, _EVERY_LANE // 64 * 32 + _EVERY_LANE % 32),
    ("32x128b", "warpx4"): (_EVERY_LANE, _EVERY_LANE % 32),
}
"""The lanes written, and the row of the source that each gets."""


@decodes("tcgen05.cp")
def _copy(d: Decoder) -> Run:
    group, shape = d.choose(CTA_GROUPS), d.choose([shape for shape, _ in _COPIES])
    lanes, rows = _COPIES[shape, d.choose([name for _, name in _COPIES], "")]
    bits = PADDED_BITS[d.choose(PADDED_BITS)] if d.take("b8x16") else 0
    target, descriptor, site = d.pointer(0, "tensor"), d.source(1, "b64"), d.site
    height, width, bands = int(rows.max()) + 1, int(shape[-4:-1]) // 8, bands_of(lanes.tolist())

    def issue(warp: Warp, column: int, source: int) -> None:
        blocks, region, check = blocks_of(warp, group), warp.cluster.shared, warp.check
        parts = [
            (block.state(TensorMemory), _matrix(block, source, height, 1, False, width))
            for block in blocks
        ]
        ticket = check.tensor.issue(warp, site) if check else None
        for tensor, matrix in parts:
            tensor.require_columns(column, width // 4)
            if check and ticket:
                check.engine_read(ticket, region, _filled(matrix, bits))
                check.tensor.access(
                    ticket, tensor, footprint(bands, column, width // 4), False, True
                )

        def work() -> None:
            for tensor, matrix in parts:
                data = matrix.read(region)
                if bits:  # A 4-bit value goes to bits 2 to 5 of its byte.
                    data = numbers.unpad(data, bits) << 6 - bits
                words = data.view(np.uint32).take(rows, 1)
                tensor.words[:, lanes, column : column + width // 4] = words

        _enqueue(warp, site, blocks, work)

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            first_lane, column = divmod(warp.address(target, lane), 1 << 16)
            if first_lane:
                raise FaultError(f"tcgen05.cp must start at lane 0, not {first_lane}")
            issue(warp, column, warp.value(descriptor, lane))

    return run


@decodes("tcgen05.commit.mbarrier::arrive::one")
def _commit(d: Decoder) -> Run:
    d.choose(CTA_GROUPS)
    d.type()
    pointer, site = d.pointer(0, d.space()), d.site
    ranks = d.source(1, "b16", wider=True) if d.take("multicast::cluster") else None

    def signal(warp: Warp, barrier: mbarrier.Mbarrier) -> None:
        clock = warp.check.tensor.commit(warp) if warp.check else None
        _enqueue(warp, site, [warp.block], lambda: barrier.update(1, 0, clock))
        barrier.signals += filter(None, [warp.block.state(TensorMemory).last])

    def run(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            mask = None if ranks is None else warp.value(ranks, lane)
            for offset in mbarrier.multicast(warp, mbarrier.offset_of(warp, pointer, lane), mask):
                signal(warp, mbarrier.barrier_at(warp, site, offset))

    return run
