"""The macros of a hand-written tcgen05 loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial, wraps
from itertools import product
from typing import Any, NamedTuple, NoReturn, Self, TypeVar, cast

import tilegen.language as T
from tilegen import hardware
from tilegen.compat.cuda.intrinsics.operands import checked, is_in, part
from tilegen.compat.cuda.intrinsics.tile_macros import TileMacros
from tilegen.compat.cuda.intrinsics.warp_macros import lift
from tilegen.emitters import InTensorMemory, side_by_side
from tilegen.errors import ArgumentError
from tilegen.hardware import NoAtom, Tcgen05Atom, select_tcgen05
from tilegen.hardware.atoms import K_BITS, KINDS
from tilegen.hardware.descriptors import BlockScaledDescriptor, InstructionDescriptor
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import Box, as_box
from tilegen.language.tiles.gemm import product_by
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import Value, expression
from tilegen.layout.automatic import Dictated

__all__ = ["SwizzleMode", "TensorCoreIntrinEmitter", "lift"]

Method = TypeVar("Method", bound=Callable[..., None])
_SCALED_KIND = "mxf8f6f4"
#: The scales in a word of tensor memory, of which a scale id picks one.
_SCALE_IDS = 4


class SwizzleMode(IntEnum):
    """The codes of tcgen05's shared-memory descriptor. wgmma's differ."""

    NONE = hardware.SwizzleMode.NONE.tcgen05_code
    SWIZZLE_128B = hardware.SwizzleMode.B128.tcgen05_code
    SWIZZLE_64B = hardware.SwizzleMode.B64.tcgen05_code
    SWIZZLE_32B = hardware.SwizzleMode.B32.tcgen05_code

    @property
    def _mode(self) -> hardware.SwizzleMode:
        return next(mode for mode in hardware.SwizzleMode if mode.tcgen05_code == self)

    def is_none(self) -> bool:
        return self is SwizzleMode.NONE

    def is_swizzle_32b(self) -> bool:
        return self is SwizzleMode.SWIZZLE_32B

    def is_swizzle_64b(self) -> bool:
        return self is SwizzleMode.SWIZZLE_64B

    def is_swizzle_128b(self) -> bool:
        return self is SwizzleMode.SWIZZLE_128B

    def swizzle_byte_size(self) -> int:
        """The bytes in a row of the pattern, or 1 without one."""
        return 1 if self.is_none() else self._mode.width_bytes

    def swizzle_atom_size(self) -> int:
        """The 16-byte pieces in a row of the pattern, or 1 without one."""
        return self._mode.width_bytes // self._mode.atom_bytes

    def tcgen05_layout_type(self) -> int:
        return int(self)

    def wgmma_layout_type(self) -> int | None:
        return self._mode.wgmma_code


class TCGEN05Meta(NamedTuple):
    """One instruction. In a pair, `atom_m` and `atom_n` span both blocks."""

    atom_m: int
    atom_n: int
    atom_k: int
    enable_ws: bool
    enable_2cta: bool

    @property
    def atom_m_per_cta(self) -> int:
        return self.atom_m // (1 + self.enable_2cta)

    @property
    def b_atom_n_per_cta(self) -> int:
        return self.atom_n // (1 + self.enable_2cta)


def _renamed(method: Method) -> Method:
    """Also take the operands by the keywords that TileLang has had since it passes regions."""
    names = {"A_region": "A_buf", "B_region": "B_buf", "C_region": "C_local_buf"}

    @wraps(method)
    def call(*arguments: Any, **keywords: Any) -> None:
        method(*arguments, **{names.get(name, name): value for name, value in keywords.items()})

    return cast(Method, call)


def _or_by_granularity(method: Method) -> Method:
    """Also take the later form of `tcgen05mma_blockscaled`. No granularity is a scale id."""

    @wraps(method)
    def call(self: TensorCoreIntrinEmitter, *arguments: Any, **keywords: Any) -> None:
        second = integer(arguments[7], "a scale id or granularity") if len(arguments) > 7 else 0
        later = "sf_b_granularity_k" in keywords or (type(second) is int and second >= 16)
        (TensorCoreIntrinEmitter._scaled if later else method)(self, *arguments, **keywords)

    return cast(Method, call)


class TensorCoreIntrinEmitter(TileMacros):
    """The warps and their tiles only give the block's M and N. C is in tensor memory.

    One thread issues each macro, whichever threads call it. `mbar` gets one arrival when the
    product is complete, in both blocks of a pair; it may be None.
    """

    emitter = "tcgen05"
    tcgen05_prefix = "tcgen05.mma"
    #: A `TCGEN05Meta`, once `get_tcgen5_mma_meta` has chosen.
    meta: tuple[int, ...] = ()

    def _choose_instruction(self) -> None:
        self.k_dim = self.micro_size_k = K_BITS // max(self.a_dtype.bits, 8)

    # The instruction

    def _select(self, m: int, n: int, k: int, *, pair: bool, ws: bool) -> Tcgen05Atom | NoAtom:
        shape, form = (m * (1 + pair), n, k), {"cta_group": 1 + pair, "weight_stationary": ws}
        return select_tcgen05(*self._dtypes, shape, "sm_100a", **form)  # type: ignore[arg-type]

    def _atom(self, m: int, n: int, k: int, *, pairs: list[bool], ws: bool = True) -> Tcgen05Atom:
        """A short tile takes the weight-stationary form, which uses all lanes of tensor memory."""
        forms = [(pair, False) for pair in pairs]
        if ws and m % 128 and False in pairs:
            forms.insert(-1, (False, True))
        for pair, stationary in forms:
            if not isinstance(atom := self._select(m, n, k, pair=pair, ws=stationary), NoAtom):
                return atom
        refuse(f"tcgen05 cannot multiply {m} x {n} x {k} of {self.a_dtype}", str(atom))

    def get_tcgen5_mma_meta(
        self, m: int, n: int, k: int, disable_2cta: bool, disable_ws: bool = False
    ) -> TCGEN05Meta:
        """Choose the instruction for one block's m x n x k, and keep it in `meta`."""
        m, n, k = (static(size, "a size of the product", 1) for size in (m, n, k))
        atom = self._atom(
            m, n, k, pairs=[False] if disable_2cta else [True, False], ws=not disable_ws
        )
        self.meta, self.tcgen05_prefix = _meta_of(atom), atom.ptx
        return self.tcgen05_meta

    def _meta(self, *, pair: bool = False) -> TCGEN05Meta:
        if self.meta:
            return TCGEN05Meta(*self.meta)  # type: ignore[arg-type]
        return _meta_of(self._atom(*self._shape, self.chunk, pairs=[pair]))

    @property
    def tcgen05_meta(self) -> TCGEN05Meta:
        """`meta`, or if none was chosen, the instruction for one block."""
        return self._meta()

    @property
    def tcgen05_num_inst_m(self) -> int:
        return self._shape[0] // self.tcgen05_meta.atom_m_per_cta

    @property
    def tcgen05_num_inst_n(self) -> int:
        return self._shape[1] // self.tcgen05_meta.atom_n

    @property
    def tcgen05_num_k_atoms(self) -> int:
        return self.chunk // self.micro_size_k

    def _name(self, meta: TCGEN05Meta) -> str:
        return "tcgen05.ws" if meta.enable_ws and self.emitter == "tcgen05" else self.emitter

    # Descriptors

    def _kind(self) -> str:
        for kind in KINDS.values():
            if kind.takes(*self._dtypes):
                return kind.name
        refuse(f"tcgen05 cannot multiply {self.a_dtype} by {self.b_dtype} into {self.accum_dtype}")

    def _encoded(self, form: Any, majors: Any, signs: Any, **fields: Any) -> Value:
        if any(sign not in (1, -1) for sign in signs):
            refuse(f"scale_in_a and scale_in_b are 1 or -1, not {signs}")
        fields |= {"a_mn_major": not majors[0], "b_mn_major": not majors[1]}
        fields |= {"negate_a": bool(signs[0] < 0), "negate_b": bool(signs[1] < 0)}
        try:
            return lift(form(a=self._dtypes[0], b=self._dtypes[1], **fields).encode())
        except ArgumentError as error:
            refuse(error.message)

    def get_tcgen5_instr_desc(
        self,
        atom_m: int,
        atom_n: int,
        atom_k: int,
        a_is_k_major: bool,
        b_is_k_major: bool,
        scale_in_a: int,
        scale_in_b: int,
    ) -> Value:
        """The instruction descriptor's 32 bits. A scale of -1 negates its operand."""
        kind = KINDS[self._kind()]
        if atom_k != kind.k:
            refuse(f"atom_k is {atom_k}, but an instruction of kind::{kind.name} has K = {kind.k}")
        fields = {"kind": kind.name, "m": int(atom_m), "n": int(atom_n), "d": self._dtypes[2]}
        flags = (a_is_k_major, b_is_k_major), (scale_in_a, scale_in_b)
        return self._encoded(InstructionDescriptor, *flags, **fields)

    def get_tcgen5_blockscaled_instr_desc(
        self,
        atom_m: int,
        atom_n: int,
        a_is_k_major: bool,
        b_is_k_major: bool,
        scale_in_a: int,
        scale_in_b: int,
        a_sf_id: int,
        b_sf_id: int,
    ) -> Value:
        """The instruction descriptor of `kind::mxf8f6f4`, with e8m0 scales."""
        fields = {"kind": _SCALED_KIND, "m": int(atom_m), "n": int(atom_n)}
        fields |= {
            "a_scale_id": static(a_sf_id, "a_sf_id"),
            "b_scale_id": static(b_sf_id, "b_sf_id"),
        }
        flags = (a_is_k_major, b_is_k_major), (scale_in_a, scale_in_b)
        return self._encoded(BlockScaledDescriptor, *flags, **fields)

    def compute_tcgen05_instr_desc(self) -> Value:
        return self._signed_descriptor(1, 1)

    def _signed_descriptor(self, *signs: int) -> Value:
        (m, n, k, *_), majors = self.tcgen05_meta, (not self.a_transposed, self.b_transposed)
        return self.get_tcgen5_instr_desc(m, n, k, *majors, *signs)

    # Layouts

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> NoReturn:
        refuse(
            "tcgen05 has no load layout, since none of its operands is in registers",
            "Keep A in shared or tensor memory, and B in shared memory.",
        )

    def make_mma_store_layout(
        self, tmem_buf: Any, *, operand: str = "C", is_ts: bool = False
    ) -> Dictated:
        """The layout in tensor memory of the accumulator, or with `operand="A"`, of A."""
        box = checked(tmem_buf, "the tile of make_mma_store_layout", None, "tmem")
        if operand not in ("A", "C"):
            refuse(f'the operand in tensor memory is "A" or "C", not {operand!r}')
        is_a = operand == "A" or self.a_dtype == box.dtype != self.accum_dtype
        meta, shape = self.tcgen05_meta, [int(size) for size in box.buffer.shape]
        plan = self._plan(self._name(meta), "tensor" if is_a else "shared", "tensor", pair=meta[4])
        place = plan.a if is_a else plan.c
        assert isinstance(place, InTensorMemory)
        one = place.layout.select([*(None,) * (len(shape) - 2), 0, 1])
        if box.dtype != place.dtype or any(a % b for a, b in zip(shape, one.shape, strict=True)):
            refuse(
                f"{box.buffer} is no whole number of {place.dtype}{list(place.layout.shape)}",
                "Check the emitter's dtypes, warps and tiles against the allocation.",
            )
        counts = [size // step for size, step in zip(shape, one.shape, strict=True)]
        return Dictated.of(side_by_side(one, counts, packed_bits(place.dtype)))

    def _assign_a_tmem_layout(self, layout: Any) -> Self:
        self.a_tmem_layout = layout
        return self

    def _assign_c_tmem_layout(self, layout: Any) -> Self:
        self.c_tmem_layout = layout
        return self

    # Macros

    @_renamed
    def tcgen05mma(
        self, A_buf: Any, B_buf: Any, C_local_buf: Any, mbar: Any, clear_accum: Any = False
    ) -> None:
        """Issue `C += A @ B`, with A in shared or in tensor memory."""
        macro = self.tcgen05mma_ts if is_in(A_buf, "tmem") else self.tcgen05mma_ss
        macro(A_buf, B_buf, C_local_buf, mbar, clear_accum)

    @_renamed
    def tcgen05mma_ss(
        self, A_buf: Any, B_buf: Any, C_local_buf: Any, mbar: Any, clear_accum: Any = False
    ) -> None:
        """`tcgen05mma` with A in shared memory."""
        meta, operands = self._operands("tcgen05mma_ss", "shared", A_buf, B_buf, C_local_buf)
        self._issue(meta, operands, clear_accum, mbar=mbar)

    @_renamed
    def tcgen05mma_ts(
        self, A_buf: Any, B_buf: Any, C_local_buf: Any, mbar: Any, clear_accum: Any = False
    ) -> None:
        """`tcgen05mma` with A in tensor memory, packed as a copy from a fragment leaves it."""
        meta, operands = self._operands("tcgen05mma_ts", "tmem", A_buf, B_buf, C_local_buf)
        self._issue(meta, operands, clear_accum, mbar=mbar)

    @_renamed
    @_or_by_granularity
    def tcgen05mma_blockscaled(
        self,
        A_buf: Any,
        B_buf: Any,
        C_local_buf: Any,
        SFA_tmem: Any,
        SFB_tmem: Any,
        mbar: Any,
        clear_accum: Any = False,
        sf_a_id: Any = 0,
        sf_b_id: Any = 0,
    ) -> None:
        """`tcgen05mma_ss` with one scale for each row: byte `sf_a_id` or `sf_b_id` of its word."""
        ids = integer(sf_a_id, "sf_a_id"), integer(sf_b_id, "sf_b_id")
        if any(type(each) is int and each not in range(_SCALE_IDS) for each in ids):
            refuse(f"the scale ids are {ids}", f"Each picks one of a word's {_SCALE_IDS} bytes.")
        operands = A_buf, B_buf, C_local_buf, SFA_tmem, SFB_tmem, mbar
        self._scaled(*operands, *_by_granularity(*ids, self.chunk), clear_accum)

    def _scaled(
        self,
        A_buf: Any,
        B_buf: Any,
        C_local_buf: Any,
        SFA_tmem: Any,
        SFB_tmem: Any,
        mbar: Any,
        sf_k_start: Any,
        sf_a_granularity_k: int,
        sf_b_granularity_k: int,
        clear_accum: Any = False,
    ) -> None:
        what = "tcgen05mma_blockscaled"
        meta, operands = self._operands(what, "shared", A_buf, B_buf, C_local_buf)
        scales = _scales(
            what, SFA_tmem, SFB_tmem, sf_k_start, sf_a_granularity_k, sf_b_granularity_k
        )
        self._issue(meta._replace(enable_ws=False), operands, clear_accum, mbar=mbar, scales=scales)

    def _operands(
        self, what: str, a_scope: str, a: Any, b: Any, c: Any
    ) -> tuple[TCGEN05Meta, list[Box]]:
        """Without a `meta`, a B of half the columns means a pair."""
        self._check_chunk()
        shape = as_box(b, f"B of {what}").extents
        columns = shape[-1 - self.b_transposed] if len(shape) > 1 else None
        meta = self._meta(pair=type(columns) is int and 2 * columns == self._shape[1])
        places = (a, a_scope), (b, "shared"), (c, "tmem")
        what += " in a pair of blocks" * meta.enable_2cta
        return meta, [
            self._operand(side, operand, what, scope, pair=meta.enable_2cta)
            for side, (operand, scope) in enumerate(places)
        ]

    def _issue(self, meta: TCGEN05Meta, operands: list[Box], clear: Any, **fields: Any) -> None:
        flags = self.a_transposed, self.b_transposed, clear
        fields |= {"pair": meta.enable_2cta, "asynchronous": True}
        product_by(self._name(meta), operands[0], operands[1], operands[2], *flags, **fields)

    # One instruction at a time

    def compute_tcgen05_a_desc_params(self, A_buf: Any) -> Box:
        """What `init_tcgen05_a_desc` and the atoms take for this tile."""
        return self._operand(0, A_buf, "tcgen05", "shared")

    def compute_tcgen05_b_desc_params(self, B_buf: Any) -> Box:
        return self._operand(1, B_buf, "tcgen05", "shared", pair=self.tcgen05_meta.enable_2cta)

    def compute_tcgen05_a_tmem_params(self, A_region: Any) -> Box:
        return self._operand(0, A_region, "tcgen05", "tmem")

    def compute_tcgen05_c_tmem_params(self, C_region: Any) -> Box:
        return self._operand(2, C_region, "tcgen05", "tmem")

    def init_tcgen05_a_desc(self, desc_a: Any, A_buf: Any, a_params: Any) -> None:
        self._descriptor(desc_a).point_at(self.compute_tcgen05_a_desc_params(A_buf))

    def init_tcgen05_b_desc(self, desc_b: Any, B_buf: Any, b_params: Any) -> None:
        self._descriptor(desc_b).point_at(self.compute_tcgen05_b_desc_params(B_buf))

    def tcgen05_ss_atom(
        self,
        desc_a: Any,
        desc_b: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: Any,
        b_params: Any,
        c_params: Any,
        instr_desc: Any,
        clear_accum: Any = False,
    ) -> None:
        """Issue one instruction, which clears its part of C only if `ki` is 0."""
        a, at = self._descriptor(desc_a).tile(), (inst_m_idx, inst_n_idx, ki)
        self._one(a, desc_b, c_params, at, clear_accum, **self._negations(instr_desc))

    def tcgen05_ts_atom(
        self,
        desc_b: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: Any,
        b_params: Any,
        c_params: Any,
        instr_desc: Any,
        clear_accum: Any = False,
    ) -> None:
        a, at = self.compute_tcgen05_a_tmem_params(a_params), (inst_m_idx, inst_n_idx, ki)
        self._one(a, desc_b, c_params, at, clear_accum, **self._negations(instr_desc))

    def tcgen05_blockscaled_atom(
        self,
        desc_a: Any,
        desc_b: Any,
        sfa_data: Any,
        sfb_data: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: Any,
        b_params: Any,
        c_params: Any,
        instr_desc: Any,
        clear_accum: Any = False,
    ) -> None:
        """`tcgen05_ss_atom` with block scales, whose ids are those in `instr_desc`."""
        (m, n, *_), majors = self.tcgen05_meta, (not self.a_transposed, self.b_transposed)
        encode = partial(self.get_tcgen5_blockscaled_instr_desc, m, n, *majors)
        choices = product([1], [1], range(_SCALE_IDS), range(_SCALE_IDS))
        remedy = "Use get_tcgen5_blockscaled_instr_desc, with both signs 1."
        _, _, a_id, b_id = _fields_of(instr_desc, encode, choices, remedy)
        position = _by_granularity(a_id, b_id, self.micro_size_k)
        scales = _scales("tcgen05_blockscaled_atom", sfa_data, sfb_data, *position)
        a, at = self._descriptor(desc_a).tile(), (inst_m_idx, inst_n_idx, ki)
        self._one(a, desc_b, c_params, at, clear_accum, scales=scales)

    def _negations(self, instr_desc: Any) -> dict[str, bool]:
        signs = [(1, 1), (-1, 1), (1, -1), (-1, -1)][: 1 if self._kind() == "i8" else 4]
        remedy = "Use compute_tcgen05_instr_desc. Only the signs may differ from that."
        a, b = _fields_of(instr_desc, self._signed_descriptor, signs, remedy)
        return {"negate_a": a < 0, "negate_b": b < 0}

    def _one(self, a: Box, desc_b: Any, c: Any, at: Any, clear: Any, **fields: Any) -> None:
        meta, (i, j, ki) = self.tcgen05_meta, (integer(x, "an atom's index") for x in at)
        m, n = meta.atom_m_per_cta, meta.atom_n
        operands = [
            self._atom_of(0, a, i, m, ki),
            self._atom_of(1, self._descriptor(desc_b).tile(), j, meta.b_atom_n_per_cta, ki),
            part(self.compute_tcgen05_c_tmem_params(c), (i * m, j * n), (m, n)),
        ]
        self._issue(meta, operands, self._clears_atom(clear, ki), **fields)

    def tcgen05_atom_arrive(self, mbar: Any) -> None:
        """`mbar` gets an arrival when the instructions issued so far are complete."""
        T.tcgen05_mma_arrive(mbar, arrive_2cta=self.tcgen05_meta.enable_2cta)


def _fields_of(
    instr_desc: Any, encode: Callable[..., Value], choices: Iterable[tuple[int, ...]], remedy: str
) -> tuple[int, ...]:
    """The arguments for which `encode` gives this instruction descriptor."""
    bits = static(instr_desc, "instr_desc")
    for fields in choices:
        if int(encode(*fields)) == bits:
            return fields
    refuse(f"the instruction descriptor {bits:#x} is not that of this emitter's atom", remedy)


def _by_granularity(a_id: Any, b_id: Any, k: int) -> tuple[Any, int, int]:
    """With blocks of K for A and 4 K for B, the two ids are the digits of one position along K."""
    return (b_id * _SCALE_IDS + a_id % _SCALE_IDS) * k, k, _SCALE_IDS * k


def _scales(what: str, a: Any, b: Any, start: Any, a_block: Any, b_block: Any) -> ir.Scales:
    return ir.Scales(
        checked(a, f"the scales of A of {what}", None, "tmem").as_region(what),
        checked(b, f"the scales of B of {what}", None, "tmem").as_region(what),
        static(a_block, "sf_a_granularity_k", 1),
        static(b_block, "sf_b_granularity_k", 1),
        expression(integer(start, "sf_k_start")),
    )


def _meta_of(atom: Tcgen05Atom) -> TCGEN05Meta:
    return TCGEN05Meta(*atom.shape, atom.weight_stationary, atom.cta_group == 2)
