"""The descriptors of wgmma and tcgen05.mma, as values that encode and decode themselves.

ptxas never looks inside a descriptor, so every rule is checked here.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from typing import Any, ClassVar, Self, TypeVar

from tilegen.errors import ArgumentError
from tilegen.hardware.atoms import E4M3, E8M0, F16, F32, KINDS, S32, Kind, Tcgen05Atom

_Key = TypeVar("_Key")
#: A descriptor's fields by name: the lowest bit of each, and how many bits it has.
_Fields = Mapping[str, tuple[int, int]]


class SwizzleMode(Enum):
    """A swizzle of shared memory, and the three ways in which the hardware numbers it."""

    NONE = 16, 16, 0, 0, 0
    B32 = 32, 16, 1, 3, 6
    B64 = 64, 16, 2, 2, 4
    B128 = 128, 16, 3, 1, 2
    #: What tcgen05 asks of MN-major 32-bit operands, and allows for no others.
    B128_ATOM32 = 128, 32, 4, None, 1

    def __init__(
        self, width: int, atom: int, tensor_map: int, wgmma: int | None, tcgen05: int
    ) -> None:
        #: The length of a row; without a swizzle, the row of an 8 x 16 byte core matrix.
        self.width_bytes = width
        #: The pieces of a row that change places.
        self.atom_bytes = atom
        #: `CUtensorMapSwizzle` in cuda.h.
        self.tensor_map_code = tensor_map
        #: PTX ISA 9.7.15.5.1.2.2; None if wgmma lacks the mode.
        self.wgmma_code = wgmma
        #: PTX ISA 9.7.16.4.1.
        self.tcgen05_code = tcgen05

    def __repr__(self) -> str:
        return f"SwizzleMode.{self.name}"

    @classmethod
    def from_width(cls, width_bytes: int) -> SwizzleMode:
        """The mode with rows of 32, 64 or 128 bytes; 0 and 16 give `NONE`."""
        require_choice("the swizzle width in bytes", width_bytes, (0, 16, 32, 64, 128))
        return next(mode for mode in cls if mode.width_bytes >= width_bytes)

    @classmethod
    def widest(cls, row_bytes: int) -> SwizzleMode:
        """The widest swizzle that divides a row, or else `NONE`."""
        return cls.from_width(next((w for w in (128, 64, 32) if row_bytes % w == 0), 0))

    @property
    def group_rows(self) -> int:
        """The rows after which the pattern repeats; descriptors step over such groups."""
        return 128 // self.atom_bytes

    @property
    def alignment_bytes(self) -> int:
        """A tile at a multiple of this starts the pattern, and suits TMA."""
        return 8 * self.width_bytes


@dataclass(frozen=True)
class _SharedDescriptor:
    #: The unswizzled shared address of the operand's first element.
    address: int
    #: The leading and the stride dimension byte offsets, LBO and SBO.
    leading_bytes: int
    stride_bytes: int
    swizzle: SwizzleMode = SwizzleMode.NONE
    #: `(address >> 7) & 7` of a tile that is not aligned to its swizzle pattern, else 0.
    base_offset: int = 0

    _FIELDS: ClassVar[_Fields] = {
        "address": (0, 14),
        "leading_bytes": (16, 14),
        "stride_bytes": (32, 14),
        "base_offset": (49, 3),
    }
    _BYTE_COUNTS: ClassVar = ("address", "leading_bytes", "stride_bytes")

    def __post_init__(self) -> None:
        for name in self._BYTE_COUNTS:
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) not in range(0, 1 << 18, 16):
                raise ArgumentError(
                    f"{name} is {value!r}, which a shared-memory descriptor cannot hold\n"
                    f"Give a multiple of 16 bytes from 0 to {(1 << 18) - 16}."
                )
        require_choice("swizzle", self.swizzle, list(SwizzleMode))
        require_choice("base_offset", self.base_offset, range(8))
        if self.base_offset and self.swizzle is SwizzleMode.NONE:
            raise ArgumentError(
                f"base_offset is {self.base_offset}, but there is no swizzle\nLeave it at 0."
            )

    def _pack(self, **others: int) -> int:
        counts = {name: getattr(self, name) >> 4 for name in self._BYTE_COUNTS}
        return _pack(self._FIELDS, base_offset=self.base_offset, **counts, **others)


@dataclass(frozen=True)
class WgmmaDescriptor(_SharedDescriptor):
    """The 64 bits that tell wgmma where an operand lies (PTX ISA 9.7.15.5.1.2.2).

    >>> hex(WgmmaDescriptor(2048, 16, 1024, SwizzleMode.B128).encode())
    '0x4000004000010080'
    """

    _FIELDS: ClassVar[_Fields] = {**_SharedDescriptor._FIELDS, "swizzle": (62, 2)}
    _CODES: ClassVar = {m: m.wgmma_code for m in SwizzleMode if m.wgmma_code is not None}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("the swizzle of a wgmma descriptor", self.swizzle, self._CODES)

    def encode(self) -> int:
        return self._pack(swizzle=self._CODES[self.swizzle])

    @classmethod
    def decode(cls, bits: int) -> Self:
        field = _unpack(cls._FIELDS, bits, "wgmma descriptor")
        address, leading, stride = (field[name] << 4 for name in cls._BYTE_COUNTS)
        swizzle = _by_code("swizzle", field["swizzle"], cls._CODES)
        return cls(address, leading, stride, swizzle, field["base_offset"])


@dataclass(frozen=True)
class Tcgen05Descriptor(_SharedDescriptor):
    """The 64 bits that tell tcgen05.mma or tcgen05.cp where an operand lies (PTX ISA 9.7.16.4.1).

    >>> hex(Tcgen05Descriptor(2048, 16, 1024, SwizzleMode.B128).encode())
    '0x4000404000010080'
    """

    #: Makes `leading_bytes` an address, for K = 96 on sm_103a.
    absolute_leading: bool = False

    _FIELDS: ClassVar[_Fields] = {
        **_SharedDescriptor._FIELDS,
        "version": (46, 3),
        "absolute_leading": (52, 1),
        "swizzle": (61, 3),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("absolute_leading", self.absolute_leading, (False, True))
        if self.absolute_leading:
            require_choice("with absolute_leading, swizzle", self.swizzle, [SwizzleMode.B128])
            require_choice("with absolute_leading, base_offset", self.base_offset, [0])

    def encode(self) -> int:
        swizzle = self.swizzle.tcgen05_code
        return self._pack(version=1, absolute_leading=self.absolute_leading, swizzle=swizzle)

    @classmethod
    def decode(cls, bits: int) -> Self:
        field = _unpack(cls._FIELDS, bits, "tcgen05 descriptor")
        require_choice("the constant in bits 46-48 of a tcgen05 descriptor", field["version"], [1])
        address, leading, stride = (field[name] << 4 for name in cls._BYTE_COUNTS)
        swizzle = _by_code("swizzle", field["swizzle"], {m: m.tcgen05_code for m in SwizzleMode})
        absolute = bool(field["absolute_leading"])
        return cls(address, leading, stride, swizzle, field["base_offset"], absolute)


@dataclass(frozen=True, kw_only=True)
class _InstructionDescriptor:
    #: The instruction's `.kind::`. It is not among the bits, but gives the type codes a meaning.
    kind: str
    m: int
    n: int
    a: str
    b: str
    a_mn_major: bool = False
    b_mn_major: bool = False
    negate_a: bool = False
    negate_b: bool = False
    sparse: bool = False

    _FIELDS: ClassVar[_Fields] = {
        "sparse": (2, 1),
        "a": (7, 3),
        "b": (10, 3),
        "negate_a": (13, 1),
        "negate_b": (14, 1),
        "a_mn_major": (15, 1),
        "b_mn_major": (16, 1),
        "n": (17, 6),
        "m": (24, 5),
    }
    _FLAGS: ClassVar = ("a_mn_major", "b_mn_major", "negate_a", "negate_b", "sparse")
    _SCALED: ClassVar[bool]

    @classmethod
    def _kind(cls, name: str) -> Kind:
        names = [kind.name for kind in KINDS.values() if bool(kind.scalings) == cls._SCALED]
        require_choice(f"the kind of {cls.__name__}", name, names)
        return KINDS[name]

    def __post_init__(self) -> None:
        kind = self._kind(self.kind)
        for flag in self._FLAGS:
            require_choice(flag, getattr(self, flag), (False, True))
        for name, dtype in (("a", self.a), ("b", self.b)):
            self._require(name, kind.type_codes)
            if not kind.allows_mn_major(dtype):
                require_choice(
                    f"for {dtype}, {name}_mn_major", getattr(self, f"{name}_mn_major"), [False]
                )
        # The bits do not say which form will read them, so any form's shape is accepted.
        forms = [(1, False), (2, False), (1, True)]
        self._require("m", sorted({m for form in forms for m in kind.legal_m(*form)}))
        forms = [form for form in forms if self.m in kind.legal_m(*form)]
        widths = {n for form in forms for n in kind.legal_n(*form, self.b_mn_major)}
        require_choice(f"for kind::{self.kind} with m = {self.m}, n", self.n, sorted(widths))

    def _require(self, name: str, legal: Collection[object]) -> None:
        require_choice(f"for kind::{self.kind}, {name}", getattr(self, name), legal)

    def _pack(self, **others: int) -> int:
        codes = KINDS[self.kind].type_codes
        flags = {flag: getattr(self, flag) for flag in self._FLAGS}
        shape = {"m": self.m >> 4, "n": self.n >> 3}
        return _pack(self._FIELDS, a=codes[self.a], b=codes[self.b], **shape, **flags, **others)

    @classmethod
    def _rebuild(cls, kind: str, field: Mapping[str, int], **others: Any) -> Self:
        codes = cls._kind(kind).type_codes
        a, b = (_by_code(f"kind::{kind} {name} type", field[name], codes) for name in "ab")
        flags = {flag: bool(field[flag]) for flag in cls._FLAGS}
        return cls(kind=kind, m=field["m"] << 4, n=field["n"] << 3, a=a, b=b, **flags, **others)


@dataclass(frozen=True, kw_only=True)
class InstructionDescriptor(_InstructionDescriptor):
    """The 32 bits that give a tcgen05.mma without scales its shape and types (PTX ISA 9.7.16.4.2).

    >>> descriptor = InstructionDescriptor(kind="f16", m=128, n=256, a="float16", b="float16")
    >>> hex(descriptor.encode())
    '0x8400010'
    """

    d: str = F32
    saturate: bool = False
    sparsity_selector: int = 0
    #: How far the weight-stationary form may shift B to reuse it.
    max_shift: int = 0

    _FIELDS: ClassVar[_Fields] = {
        **_InstructionDescriptor._FIELDS,
        "sparsity_selector": (0, 2),
        "saturate": (3, 1),
        "d": (4, 2),
        "max_shift": (30, 2),
    }
    _ACCUMULATORS: ClassVar = {F16: 0, F32: 1, S32: 2}
    _SHIFTS: ClassVar = (0, 8, 16, 32)
    _SCALED = False

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = KINDS[self.kind]
        if self.kind == "f16":
            require_choice(f"with a = {self.a}, b", self.b, [self.a])
        legal = [d for d in kind.accumulators if kind.takes(self.a, self.b, d)]
        require_choice(f"for {self.a} operands, d", self.d, legal)
        self._require("saturate", (False, True) if self.kind == "i8" else [False])
        if self.kind == "i8":
            self._require("negate_a", [False])
            self._require("negate_b", [False])
        selectors = range(4 if self.sparse else 1)
        require_choice(
            f"with sparse={self.sparse}, sparsity_selector", self.sparsity_selector, selectors
        )
        require_choice("max_shift", self.max_shift, self._SHIFTS)

    def encode(self) -> int:
        return self._pack(
            d=self._ACCUMULATORS[self.d],
            saturate=self.saturate,
            sparsity_selector=self.sparsity_selector,
            max_shift=self._SHIFTS.index(self.max_shift),
        )

    @classmethod
    def decode(cls, bits: int, kind: str) -> Self:
        field = _unpack(cls._FIELDS, bits, "dense instruction descriptor")
        return cls._rebuild(
            kind,
            field,
            d=_by_code("accumulator type", field["d"], cls._ACCUMULATORS),
            saturate=bool(field["saturate"]),
            sparsity_selector=field["sparsity_selector"],
            max_shift=cls._SHIFTS[field["max_shift"]],
        )


@dataclass(frozen=True, kw_only=True)
class BlockScaledDescriptor(_InstructionDescriptor):
    """The 32-bit instruction descriptor of a block-scaled tcgen05.mma (PTX ISA 9.7.16.4.2)."""

    scale: str = E8M0
    #: The first byte that is read from each column of A's and of B's scales.
    a_scale_id: int = 0
    b_scale_id: int = 0
    #: K is 96 in place of 64, for packed e2m1 on sm_103a.
    k96: bool = False

    _FIELDS: ClassVar[_Fields] = {
        **_InstructionDescriptor._FIELDS,
        "b_scale_id": (4, 2),
        "scale": (23, 1),
        "a_scale_id": (29, 2),
        "k96": (31, 1),
    }
    _SCALES: ClassVar = (E4M3, E8M0)
    _SCALED = True

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = KINDS[self.kind]
        packed = kind.element_bits == 4
        self._require("scale", sorted({scaling.dtype for scaling in kind.scalings}))
        self._require("k96", (False, True) if packed and not self.sparse else [False])
        # ue4m3 scales come four to an instruction, and so fill the column.
        step = 4 if self.scale == E4M3 and not self.k96 else 2 if packed else 1
        for name in ("a_scale_id", "b_scale_id"):
            what = f"for kind::{self.kind} with {self.scale} scales, {name}"
            require_choice(what, getattr(self, name), range(0, 4, step))

    def encode(self) -> int:
        ids = {"a_scale_id": self.a_scale_id, "b_scale_id": self.b_scale_id}
        return self._pack(scale=self._SCALES.index(self.scale), k96=self.k96, **ids)

    @classmethod
    def decode(cls, bits: int, kind: str) -> Self:
        field = _unpack(cls._FIELDS, bits, "block-scaled instruction descriptor")
        ids = {name: field[name] for name in ("a_scale_id", "b_scale_id")}
        scale = cls._SCALES[field["scale"]]
        return cls._rebuild(kind, field, scale=scale, k96=bool(field["k96"]), **ids)


def instruction_descriptor(
    atom: Tcgen05Atom, *, negate_a: bool = False, negate_b: bool = False, step: int = 0
) -> InstructionDescriptor | BlockScaledDescriptor:
    """The descriptor of an atom. `step` counts instructions along K, which gives the scale ids."""
    names = ("kind", "m", "n", "a", "b", "a_mn_major", "b_mn_major")
    common = {name: getattr(atom, name) for name in names}
    common |= {"negate_a": negate_a, "negate_b": negate_b}
    if atom.scaling is None:
        return InstructionDescriptor(d=atom.d, **common)
    first = atom.scale_id(step)
    return BlockScaledDescriptor(
        scale=atom.scaling.dtype, a_scale_id=first, b_scale_id=first, **common
    )


def require_choice(what: str, value: object, legal: Collection[object]) -> None:
    """Raise an `ArgumentError` that lists the legal values, unless `value` is one of them."""
    choices = list(legal)
    if isinstance(value, Integral | str | Enum) and value in choices:
        return
    shown = [repr(choice) for choice in choices]
    if len(shown) > 8:
        shown[5:-1] = ["..."]
    remedy = f"Use {', '.join(shown[:-1])} or {shown[-1]}." if shown[1:] else f"Use {shown[0]}."
    raise ArgumentError(f"{what} cannot be {value!r}\n{remedy}")


def _by_code(what: str, code: int, codes: Mapping[_Key, int]) -> _Key:
    require_choice(f"the {what} code", code, sorted(codes.values()))
    return next(key for key, value in codes.items() if value == code)


def _pack(fields: _Fields, **values: int) -> int:
    return sum(int(values[name]) << low for name, (low, _) in fields.items())


def _unpack(fields: _Fields, bits: int, what: str) -> dict[str, int]:
    if not isinstance(bits, Integral) or bits < 0:
        raise ArgumentError(f"{bits!r} is not a {what}\nGive its bits as an unsigned integer.")
    values = {name: int(bits) >> low & (1 << size) - 1 for name, (low, size) in fields.items()}
    if stray := int(bits) ^ _pack(fields, **values):
        raise ArgumentError(
            f"{bits:#x} is not a {what}: the bits {stray:#x} are reserved\n"
            "Clear them, or decode it as another type of descriptor."
        )
    return values
