"""The matrix instructions as data, and the choice of one for a tile.

An atom is one instruction: its shape and its types. Types go by their names in `DTYPES`; float32
operands mean tf32. Each `select_*` function gives the largest atom that divides a tile, or a
`NoAtom` that says why none does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.targets import TARGETS, Target, find_target

F16, BF16, F32, F64, S32 = "float16", "bfloat16", "float32", "float64", "int32"
E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
E2M3, E3M2, E2M1 = "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"
INT4, INT8, FP8 = ("uint4", "int4"), ("uint8", "int8"), (E4M3, E5M2)
F8F6F4 = (*FP8, E2M3, E3M2, E2M1)

#: One wgmma or tcgen05.mma reads this much of each operand row (PTX ISA 9.7.15.2, 9.7.16.2.1).
K_BITS = 256
WGMMA_M = 64
MAX_N = 256


class Scaling(NamedTuple):
    """Block scaling: each `block` elements along K share one scale of type `dtype`."""

    dtype: str
    block: int


MX, NVFP4 = Scaling(E8M0, 32), Scaling(E4M3, 16)


@dataclass(frozen=True)
class NoAtom:
    """Why no instruction of a family fits, and the nearest choice that does."""

    reason: str
    remedy: str
    #: The nearest legal tile (M, N, K), when the shape alone is at fault.
    nearest: tuple[int, int, int] | None = None

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}"


@dataclass(frozen=True)
class Atom:
    """D[m, n] += A[m, k] B[n, k], for operands of types `a` and `b` and an accumulator `d`."""

    m: int
    n: int
    k: int
    a: str
    b: str
    d: str

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def _ptx_types(self) -> str:
        operands = ("tf32" if name == F32 else DTYPES[name].ptx for name in (self.a, self.b))
        return ".".join([DTYPES[self.d].ptx, *operands])


@dataclass(frozen=True)
class MmaSyncAtom(Atom):
    """One warp's `mma.sync` (PTX ISA 9.7.14.5.14)."""

    least_target: str = "sm_80"
    kind: str | None = None
    scaling: Scaling | None = None

    @property
    def element_bits(self) -> int:
        """The room that an element of A or B takes in a register."""
        return KINDS[self.kind].element_bits if self.kind else DTYPES[self.a].bits

    @property
    def scales_per_row(self) -> int:
        return self.k // self.scaling.block if self.scaling else 0

    @property
    def ptx(self) -> str:
        parts = [f"mma.sync.aligned.m{self.m}n{self.n}k{self.k}.row.col"]
        if self.kind:
            parts.append(f"kind::{self.kind}")
        if self.scaling:
            parts.append(f"block_scale.scale_vec::{self.scales_per_row}X")
        parts += [self._ptx_types, DTYPES[self.d].ptx]
        if self.scaling:
            parts.append("ue8m0" if self.scaling.dtype == E8M0 else "ue4m3")
        return ".".join(parts)

    @property
    def sparse_ptx(self) -> str:
        """The form with twice the K, of which A stores half (PTX ISA 9.7.14.6.3)."""
        return replace(self, k=2 * self.k).ptx.replace("mma.", "mma.sp::ordered_metadata.")


@dataclass(frozen=True)
class WgmmaAtom(Atom):
    """One warpgroup's `wgmma.mma_async` (PTX ISA 9.7.15.5.2)."""

    @property
    def element_bits(self) -> int:
        return DTYPES[self.a].bits

    @property
    def has_signs(self) -> bool:
        """Whether two operands that can negate A and B follow `scale_d`."""
        return self.d != S32

    @property
    def has_transposes(self) -> bool:
        """Whether shared operands may be MN-major; each then has an operand after the signs."""
        return self.element_bits == 16

    @property
    def ptx(self) -> str:
        return f"wgmma.mma_async.sync.aligned.m{self.m}n{self.n}k{self.k}.{self._ptx_types}"

    @property
    def sparse_ptx(self) -> str:
        """The form with twice the K, of which A stores half (PTX ISA 9.7.15.6.3)."""
        return replace(self, k=2 * self.k).ptx.replace(".sync", ".sp.sync")


@dataclass(frozen=True)
class Kind:
    """A `.kind::` of tcgen05.mma (PTX ISA 9.7.16.2.1 and 9.7.16.4.2)."""

    name: str
    #: The room that an element takes in tensor memory, and on average in shared memory.
    element_bits: int
    #: The operand types, with their codes in the instruction descriptor.
    type_codes: Mapping[str, int]
    accumulators: tuple[str, ...]
    scalings: tuple[Scaling, ...] = ()

    @property
    def k(self) -> int:
        return K_BITS // self.element_bits

    def takes(self, a: str, b: str, d: str, scaling: Scaling | None = None) -> bool:
        if self.name == "f16" and (a != b or (a, d) == (BF16, F16)):
            return False
        operands = a in self.type_codes and b in self.type_codes
        return operands and d in self.accumulators and scaling in (self.scalings or (None,))

    def allows_mn_major(self, dtype: str) -> bool:
        return dtype in self.type_codes and DTYPES[dtype].bits >= 8

    def legal_m(self, cta_group: int = 1, weight_stationary: bool = False) -> tuple[int, ...]:
        if weight_stationary:
            return () if self.scalings or cta_group != 1 else (32, 64, 128)
        return {1: (128,) if self.scalings else (64, 128), 2: (128, 256)}.get(cta_group, ())

    def legal_n(
        self, cta_group: int = 1, weight_stationary: bool = False, b_mn_major: bool = False
    ) -> tuple[int, ...]:
        """Every N that the manual allows."""
        if weight_stationary:
            return 64, 128, 256
        if self.name == "i8" and cta_group == 1 and not b_mn_major:
            return 8, 16, 24, *range(32, MAX_N + 1, 16)
        wide = self.name == "i8" or (b_mn_major and self.element_bits == 8)
        step = (16 if wide else 8) * cta_group
        return tuple(range(step, MAX_N + 1, step))

    def safe_n(
        self, m: int, cta_group: int = 1, weight_stationary: bool = False, b_mn_major: bool = False
    ) -> tuple[int, ...]:
        """The legal N on which the manual, CUTLASS and TVM all agree."""
        legal = self.legal_n(cta_group, weight_stationary, b_mn_major)
        step = 8 if m == 64 else 16 * cta_group
        return tuple(n for n in legal if n % step == 0 and (self.name, n) != ("i8", 24))


_NARROW_CODES = {E4M3: 0, E5M2: 1, E2M3: 3, E3M2: 4, E2M1: 5}
#: Where two kinds take the same types, the faster stands first.
KINDS = {
    kind.name: kind
    for kind in (
        Kind("f16", 16, {F16: 0, BF16: 1}, (F32, F16)),
        Kind("tf32", 32, {F32: 2}, (F32,)),
        Kind("f8f6f4", 8, _NARROW_CODES, (F32, F16)),
        Kind("i8", 8, {"uint8": 0, "int8": 1}, (S32,)),
        Kind("mxf4", 4, {E2M1: 1}, (F32,), (MX,)),
        Kind("mxf4nvf4", 4, {E2M1: 1}, (F32,), (MX, NVFP4, Scaling(E8M0, 16))),
        Kind("mxf8f6f4", 8, _NARROW_CODES, (F32,), (MX,)),
    )
}


@dataclass(frozen=True)
class Tcgen05Atom(Atom):
    """One `tcgen05.mma` (PTX ISA 9.7.16.10.9). With `cta_group` 2, `m` and `n` span the pair."""

    kind: str
    cta_group: int = 1
    weight_stationary: bool = False
    a_mn_major: bool = False
    b_mn_major: bool = False
    scaling: Scaling | None = None

    @property
    def element_bits(self) -> int:
        return KINDS[self.kind].element_bits

    @property
    def scales_per_row(self) -> int:
        return self.k // self.scaling.block if self.scaling else 0

    def scale_id(self, step: int) -> int:
        """The first byte of its scales' columns that the `step`th instruction along K reads."""
        return step * self.scales_per_row % 4

    @property
    def ptx(self) -> str:
        form = ".ws" if self.weight_stationary else ""
        # `.scale_vec::` says the same as `.block`, but the manual grants it to sm_100a alone.
        scaled = f".block_scale.block{self.scaling.block}" if self.scaling else ""
        return f"tcgen05.mma{form}.cta_group::{self.cta_group}.kind::{self.kind}{scaled}"

    @property
    def sparse_ptx(self) -> str:
        """The form with twice the K, of which A stores half (PTX ISA 9.7.16.10.9.2)."""
        return self.ptx.replace(".cta_group", ".sp.cta_group")


@cache
def mma_sync_atoms() -> tuple[MmaSyncAtom, ...]:
    """Every dense `mma.sync` on our types; of two with one shape, the plainer stands first."""
    plain = [
        ((F16,), (F32, F16), [(16, 8), (16, 16)], "sm_80"),
        ((BF16,), (F32,), [(16, 8), (16, 16)], "sm_80"),
        ((F32,), (F32,), [(16, 4), (16, 8)], "sm_80"),
        (INT8, (S32,), [(8, 16), (16, 16), (16, 32)], "sm_80"),
        (INT4, (S32,), [(8, 32), (16, 32), (16, 64)], "sm_80"),
        (FP8, (F32, F16), [(16, 16), (16, 32)], "sm_89"),
        ((F64,), (F64,), [(8, 4)], "sm_80"),
        ((F64,), (F64,), [(16, 4), (16, 8), (16, 16)], "sm_90a"),
    ]
    atoms = [
        MmaSyncAtom(m, 8, k, a, b, d, least)
        for operands, accumulators, shapes, least in plain
        for a, b, d, (m, k) in product(operands, operands, accumulators, shapes)
    ]
    for kind in (KINDS[name] for name in ("f8f6f4", "mxf4", "mxf4nvf4", "mxf8f6f4")):
        types = product(kind.type_codes, kind.type_codes, kind.accumulators)
        # ue8m0 scales for blocks of 16 are left out: they need PTX ISA 9.1, which NVRTC 13.0 lacks.
        scalings = [scaling for scaling in kind.scalings if scaling in (MX, NVFP4)]
        for (a, b, d), scaling in product(types, scalings or (None,)):
            atoms.append(MmaSyncAtom(16, 8, kind.k, a, b, d, "sm_120a", kind.name, scaling))
    return tuple(atoms)


def wgmma_n(a: str, b: str, d: str) -> tuple[int, ...]:
    """Every N that wgmma takes for these types: none, if it does not take the types.

    Its types and widths are those of one block's unscaled tcgen05.mma, less 6- and 4-bit floats.
    """
    kind = next((kind for kind in KINDS.values() if kind.takes(a, b, d)), None)
    return kind.legal_n() if kind and min(DTYPES[a].bits, DTYPES[b].bits) >= 8 else ()


def select_mma_sync(
    a: str,
    b: str,
    d: str,
    shape: Sequence[int],
    target: Target | str,
    *,
    scaling: Scaling | None = None,
    kind: str | None = None,
) -> MmaSyncAtom | NoAtom:
    """The largest `mma.sync` that divides one warp's tile (M, N, K)."""
    capability = find_target(target).capability
    family = [x for x in mma_sync_atoms() if kind in (None, x.kind)]
    typed = [x for x in family if (x.a, x.b, x.d, x.scaling) == (a, b, d, scaling)]
    if not typed:
        others = [x.d for x in family if (x.a, x.b, x.scaling) == (a, b, scaling)]
        return _wrong_types(a, b, d, scaling, kind, others)
    present = [x for x in typed if TARGETS[x.least_target].capability <= capability]
    if not present:
        least = typed[0].least_target
        what = f"{a} x {b}{' with block scales' if scaling else ''}"
        return NoAtom(f"{what} needs {least}", f"Compile for {least}, or convert to float16.")
    fitting = [x for x in present if _misfit(shape, x.shape) is None]
    if fitting:
        return max(fitting, key=lambda x: x.m * x.k)
    refusal = _misfit(shape, min(present, key=lambda x: x.m * x.k).shape)
    assert refusal
    return refusal


#: The registers that ptxas wants beside a wgmma's operands.
BESIDE_A_WGMMA = 26


def wgmma_registers(n: int, d: str) -> int:
    """The fewest registers at launch with which ptxas 13.0 assembles a wgmma.

    An A in registers needs 4 more.
    """
    return n // 2 * DTYPES[d].bits // 32 + BESIDE_A_WGMMA


def select_wgmma(
    a: str,
    b: str,
    d: str,
    shape: Sequence[int],
    target: Target | str,
    *,
    a_mn_major: bool = False,
    b_mn_major: bool = False,
    registers: int = 255,
) -> WgmmaAtom | NoAtom:
    """The widest wgmma that divides a warpgroup's tile (M, N, K), and fits a thread at launch."""
    if not find_target(target).has_wgmma:
        return NoAtom("needs sm_90a", "Compile for sm_90a.")
    widths = wgmma_n(a, b, d)
    if not widths:
        return _wrong_types(a, b, d, None, None, [x for x in DTYPES if wgmma_n(a, b, x)])
    bits = DTYPES[a].bits
    if bits != 16 and (a_mn_major or b_mn_major):
        return _wrong_major(*(("A", a) if a_mn_major else ("B", b)))
    k = K_BITS // bits
    fitting = [n for n in widths if n == widths[0] or wgmma_registers(n, d) <= registers]
    return _misfit(shape, (WGMMA_M, min(widths), k)) or WgmmaAtom(
        WGMMA_M, _largest_divisor(shape[1], fitting), k, a, b, d
    )


def select_tcgen05(
    a: str,
    b: str,
    d: str,
    shape: Sequence[int],
    target: Target | str,
    *,
    cta_group: int = 1,
    weight_stationary: bool = False,
    a_mn_major: bool = False,
    b_mn_major: bool = False,
    scaling: Scaling | None = None,
    kind: str | None = None,
) -> Tcgen05Atom | NoAtom:
    """The largest safe tcgen05.mma that divides the tile (M, N, K) of a block or of a pair.

    `kind` forces a kind: "mxf8f6f4" reads e2m1 a byte each, where "mxf4" reads it packed.
    """
    target = find_target(target)
    if not target.has_tcgen05:
        return NoAtom("needs sm_100a or sm_103a", "Compile for sm_100a.")
    family = [x for x in KINDS.values() if kind in (None, x.name)]
    found = next((x for x in family if x.takes(a, b, d, scaling)), None)
    if found is None:
        others = [other for x in family for other in DTYPES if x.takes(a, b, other, scaling)]
        return _wrong_types(a, b, d, scaling, kind, others)
    if found.name == "i8" and target.capability == 103:
        return NoAtom("sm_103a has no kind::i8", "Compile for sm_100a, or use float8 operands.")
    for operand, dtype, mn_major in (("A", a, a_mn_major), ("B", b, b_mn_major)):
        if mn_major and not found.allows_mn_major(dtype):
            return _wrong_major(operand, dtype)
    if cta_group not in (1, 2):
        return NoAtom(f"cta_group is {cta_group!r}", "Use 1 for one block, or 2 for a pair.")
    heights = found.legal_m(cta_group, weight_stationary)
    if not heights:
        reason = "the weight-stationary form takes one block and no block scales"
        return NoAtom(reason, "Use the ordinary form.")
    form = cta_group, weight_stationary
    for m in reversed(heights):
        widths = found.safe_n(m, *form, b_mn_major)
        refusal = _misfit(shape, (m, min(widths), found.k))
        if refusal is None:
            n = _largest_divisor(shape[1], widths)
            majors = a_mn_major, b_mn_major
            return Tcgen05Atom(m, n, found.k, a, b, d, found.name, *form, *majors, scaling)
    assert refusal
    return refusal


def _largest_divisor(extent: int, legal: Sequence[int]) -> int:
    return max(size for size in legal if extent % size == 0)


def _misfit(shape: Sequence[int], least: Sequence[int]) -> NoAtom | None:
    """Why a tile (M, N, K) is not a whole number of instructions of the `least` shape."""
    reasons, remedies, nearest = [], [], []
    for name, extent, step in zip("MNK", shape, least, strict=True):
        below = max(extent // step, 1) * step
        if extent != below:
            choices = [below, below + step] if extent > below else [below]
            reasons.append(f"{name} = {extent} is not a multiple of {step}")
            remedies.append(f"{name} = {' or '.join(map(str, choices))}")
        nearest.append(below + step if 2 * (extent - below) >= step else below)
    if not reasons:
        return None
    return NoAtom(
        "; ".join(reasons), f"Try {', '.join(remedies)}.", (nearest[0], nearest[1], nearest[2])
    )


def _wrong_types(
    a: str, b: str, d: str, scaling: Scaling | None, kind: str | None, accumulators: Sequence[str]
) -> NoAtom:
    operands = f"{a} x {b}"
    if scaling:
        operands += f" with one {scaling[0]} scale for each {scaling[1]} elements"
    if accumulators:
        choices = " or ".join(dict.fromkeys(accumulators))
        return NoAtom(f"{operands} cannot accumulate in {d}", f"Accumulate in {choices}.")
    remedy = "Convert both operands to float16 or bfloat16."
    if scaling:
        remedy = f"Use 8-, 6- or 4-bit floats with {E8M0} per 32, or {E2M1} with {E4M3} per 16."
    form = f"form of kind::{kind}" if kind else "form"
    return NoAtom(f"no {form} multiplies {operands}", remedy)


def _wrong_major(operand: str, dtype: str) -> NoAtom:
    return NoAtom(
        f"{operand} is MN-major, which is not possible for {dtype}",
        f"Store {operand} with K as its last dimension.",
    )
