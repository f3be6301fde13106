"""The descriptors of wgmma and tcgen05.mma, as values that encode and decode themselves.

ptxas never looks inside a descriptor, so every rule is checked here.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

from tilegen.errors import ArgumentError
from tilegen.hardware.atoms import E4M3, E8M0, F16, F32, KINDS, S32, Kind, Tcgen05Atom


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


class _Field(NamedTuple):
    """`size` bits from bit `low` up. They hold a count of `unit`s, or one of the `codes`."""

    low: int
    size: int
    unit: int = 1
    codes: Mapping[Any, int] | None = None
    #: What an error about an unknown code calls the field.
    title: str = ""

    def encode(self, value: Any) -> int:
        return (self.codes[value] if self.codes else int(value) // self.unit) << self.low

    def decode(self, bits: int) -> Any:
        code = int(bits) >> self.low & (1 << self.size) - 1
        if not self.codes:
            return code * self.unit
        require_choice(f"the {self.title} code", code, sorted(self.codes.values()))
        return next(value for value, known in self.codes.items() if known == code)


_Fields = Mapping[str, _Field]
_FLAG = {False: 0, True: 1}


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
        "address": _Field(0, 14, unit=16),
        "leading_bytes": _Field(16, 14, unit=16),
        "stride_bytes": _Field(32, 14, unit=16),
        "base_offset": _Field(49, 3),
    }

    def __post_init__(self) -> None:
        for name in ("address", "leading_bytes", "stride_bytes"):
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


@dataclass(frozen=True)
class WgmmaDescriptor(_SharedDescriptor):
    """The 64 bits that tell wgmma where an operand lies (PTX ISA 9.7.15.5.1.2.2).

    >>> hex(WgmmaDescriptor(2048, 16, 1024, SwizzleMode.B128).encode())
    '0x4000004000010080'
    """

    _CODES: ClassVar = {m: m.wgmma_code for m in SwizzleMode if m.wgmma_code is not None}
    _FIELDS: ClassVar[_Fields] = {
        **_SharedDescriptor._FIELDS,
        "swizzle": _Field(62, 2, codes=_CODES, title="swizzle"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("the swizzle of a wgmma descriptor", self.swizzle, self._CODES)

    def encode(self) -> int:
        return _encode(self._FIELDS, vars(self))

    @classmethod
    def decode(cls, bits: int) -> Self:
        _check_reserved(cls._FIELDS, bits, "wgmma descriptor")
        return cls(**_decode(cls._FIELDS, bits))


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
        "absolute_leading": _Field(52, 1, codes=_FLAG),
        "swizzle": _Field(61, 3, codes={m: m.tcgen05_code for m in SwizzleMode}, title="swizzle"),
    }
    _VERSION: ClassVar = _Field(46, 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("absolute_leading", self.absolute_leading, (False, True))
        if self.absolute_leading:
            require_choice("with absolute_leading, swizzle", self.swizzle, [SwizzleMode.B128])
            require_choice("with absolute_leading, base_offset", self.base_offset, [0])

    def encode(self) -> int:
        return _encode(self._FIELDS, vars(self)) | self._VERSION.encode(1)

    @classmethod
    def decode(cls, bits: int) -> Self:
        _check_reserved({**cls._FIELDS, "version": cls._VERSION}, bits, "tcgen05 descriptor")
        version = cls._VERSION.decode(bits)
        require_choice("the constant in bits 46-48 of a tcgen05 descriptor", version, [1])
        return cls(**_decode(cls._FIELDS, bits))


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
        "a_mn_major": _Field(15, 1, codes=_FLAG),
        "b_mn_major": _Field(16, 1, codes=_FLAG),
        "negate_a": _Field(13, 1, codes=_FLAG),
        "negate_b": _Field(14, 1, codes=_FLAG),
        "sparse": _Field(2, 1, codes=_FLAG),
        "a": _Field(7, 3),
        "b": _Field(10, 3),
        "n": _Field(17, 6, unit=8),
        "m": _Field(24, 5, unit=16),
    }
    _TITLE: ClassVar[str]
    _SCALED: ClassVar[bool]

    @classmethod
    def _kind(cls, name: str) -> Kind:
        names = [kind.name for kind in KINDS.values() if bool(kind.scalings) == cls._SCALED]
        require_choice(f"the kind of {cls.__name__}", name, names)
        return KINDS[name]

    def __post_init__(self) -> None:
        kind = self._kind(self.kind)
        for flag in ("a_mn_major", "b_mn_major", "negate_a", "negate_b", "sparse"):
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

    @classmethod
    def _fields(cls, kind: str) -> _Fields:
        """The fields, with that kind's codes for the types of A and B."""
        fields, codes = dict(cls._FIELDS), cls._kind(kind).type_codes
        for name in "ab":
            fields[name] = fields[name]._replace(codes=codes, title=f"kind::{kind} {name} type")
        return fields

    def encode(self) -> int:
        return _encode(self._fields(self.kind), vars(self))

    @classmethod
    def decode(cls, bits: int, kind: str) -> Self:
        _check_reserved(cls._FIELDS, bits, cls._TITLE)
        return cls(kind=kind, **_decode(cls._fields(kind), bits))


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

    _SHIFTS: ClassVar = {0: 0, 8: 1, 16: 2, 32: 3}
    _FIELDS: ClassVar[_Fields] = {
        "sparsity_selector": _Field(0, 2),
        "saturate": _Field(3, 1, codes=_FLAG),
        "d": _Field(4, 2, codes={F16: 0, F32: 1, S32: 2}, title="accumulator type"),
        "max_shift": _Field(30, 2, codes=_SHIFTS),
        **_InstructionDescriptor._FIELDS,
    }
    _TITLE = "dense instruction descriptor"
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
        "b_scale_id": _Field(4, 2),
        "scale": _Field(23, 1, codes={E4M3: 0, E8M0: 1}),
        "a_scale_id": _Field(29, 2),
        "k96": _Field(31, 1, codes=_FLAG),
        **_InstructionDescriptor._FIELDS,
    }
    _TITLE = "block-scaled instruction descriptor"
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


def _encode(fields: _Fields, values: Mapping[str, Any]) -> int:
    return sum(field.encode(values[name]) for name, field in fields.items())


def _decode(fields: _Fields, bits: int) -> dict[str, Any]:
    return {name: field.decode(bits) for name, field in fields.items()}


def _check_reserved(fields: _Fields, bits: int, what: str) -> None:
    if not isinstance(bits, Integral) or bits < 0:
        raise ArgumentError(f"{bits!r} is not a {what}\nGive its bits as an unsigned integer.")
    used = sum((1 << field.size) - 1 << field.low for field in fields.values())
    if stray := int(bits) & ~used:
        raise ArgumentError(
            f"{bits:#x} is not a {what}: the bits {stray:#x} are reserved\n"
            "Clear them, or decode it as another type of descriptor."
        )
