"""What a hand-written wgmma or tcgen05 schedule needs besides the products in `tiles.gemm`."""

from __future__ import annotations

from math import prod
from typing import Any

from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import Box, as_box, one_barrier, region_in
from tilegen.language.threads.inline_ptx import intrinsic
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import Frame, on_device, refuse

#: PTX ISA, "setmaxnreg".
_REGISTER_BUDGETS = range(24, 257, 8)
#: PTX ISA, "tcgen05.cp": the shape 32x128b moves this many 32-bit words.
_SCALE_WORDS = 128


class MatrixDescriptor:
    """Names the shared tile that a macro's atoms read. The compiler works out the bits."""

    def __init__(self) -> None:
        self._set: tuple[Box, Frame] | None = None

    def point_at(self, tile: Box) -> None:
        frame = on_device("a descriptor").frames[-1]
        if self._set and self._set[1].is_open and self._set[1] is not frame:
            refuse(
                "a descriptor that was initialised outside this loop or branch changes in it",
                "Allocate another one here.",
            )
        self._set = tile, frame

    def tile(self) -> Box:
        if not (self._set and self._set[1].is_open):
            refuse(
                "this descriptor is not initialised here",
                "Initialise it in this block, or in one around it.",
            )
        return self._set[0]


def alloc_wgmma_desc(dtype: object = None) -> MatrixDescriptor:
    """A descriptor for the `init_*_desc` and `*_atom` methods of the macro classes."""
    return MatrixDescriptor()


def wait_wgmma(id: Any) -> None:
    """Leave at most `id` of the `T.wgmma_gemm`s in flight."""
    intrinsic("wgmma_wait", static(id, "the number of groups left in flight"))


def set_max_nreg(reg_count: Any, is_inc: Any) -> None:
    """Raise or lower the register budget of this warpgroup's threads."""
    if static(reg_count, "reg_count") not in _REGISTER_BUDGETS:
        refuse(f"a budget of {reg_count} registers", "Use a multiple of 8 from 24 to 256.")
    intrinsic("set_max_nreg", int(reg_count), bool(is_inc))


def inc_max_nreg(reg_count: Any) -> None:
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: Any) -> None:
    set_max_nreg(reg_count, False)


def tcgen05_mma_arrive(mbar: Any, arrive_2cta: bool = False) -> None:
    """One arrival when the MMAs issued so far are complete; in both blocks with `arrive_2cta`."""
    intrinsic("tcgen05_commit", one_barrier(mbar, "T.tcgen05_mma_arrive"), bool(arrive_2cta))


def _scale_words(operand: Any, what: str) -> ir.Region:
    region = region_in(operand, f"the source of {what}", "shared")
    box = as_box(operand, what)
    if prod(region.extents) * box.dtype.bits % (_SCALE_WORDS * 32):
        refuse(f"{what} works on runs of {_SCALE_WORDS} 32-bit words, but is given {box}")
    return region


def tcgen05_sf_warp_transpose(smem_src: Any) -> None:
    """One warp reorders each 128 scale words in place, for `T.tcgen05_cp_warpx4`."""
    intrinsic("transpose_scales", _scale_words(smem_src, "T.tcgen05_sf_warp_transpose"))


def tcgen05_cp_warpx4(
    smem_src: Any, tmem_dst: Any, tmem_col_offset: Any = 0, *, use_2cta: bool = False
) -> None:
    """Copy each 128 scale words to four columns of tensor memory."""
    source = _scale_words(smem_src, "T.tcgen05_cp_warpx4")
    target = region_in(tmem_dst, "the target of T.tcgen05_cp_warpx4", "tmem")
    column = integer(tmem_col_offset, "tmem_col_offset")
    intrinsic("tcgen05_copy_scales", source, target, column, bool(use_2cta))
