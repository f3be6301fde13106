"""The macros of a hand-written wgmma loop."""

from __future__ import annotations

from typing import Any

import tilegen.language as T
from tilegen.compat.cuda.intrinsics.operands import checked, is_in, whole_fragment
from tilegen.compat.cuda.intrinsics.tile_macros import TileMacros
from tilegen.compat.cuda.intrinsics.warp_macros import lift
from tilegen.emitters import InRegisters, MmaPlan
from tilegen.hardware.atoms import F16, F32, K_BITS, WGMMA_M, NoAtom, select_wgmma
from tilegen.hardware.targets import WARP_THREADS, WARPGROUP_THREADS
from tilegen.language.constructs.buffers import Box, as_box
from tilegen.language.tiles.gemm import product_by
from tilegen.language.tracing.indices import integer, static, unrolled
from tilegen.language.tracing.tracer import on_device, refuse
from tilegen.layout import Layout

__all__ = ["TensorCoreIntrinEmitter", "lift", "select_wgmma_inst_n"]

_GROUP_WARPS = WARPGROUP_THREADS // WARP_THREADS


def select_wgmma_inst_n(warp_col_tiles: int) -> int:
    """The N of the widest 16-bit wgmma that divides so many columns."""
    atom = select_wgmma(F16, F16, F32, (WGMMA_M, warp_col_tiles, K_BITS // 16), "sm_90a")
    return refuse(str(atom)) if isinstance(atom, NoAtom) else atom.n


class TensorCoreIntrinEmitter(TileMacros):
    """Every four of the `block_row_warps` are a warpgroup. C is a fragment."""

    emitter = "wgmma"

    def _choose_instruction(self) -> None:
        if self.block_row_warps % _GROUP_WARPS:
            refuse(
                f"wgmma needs whole warpgroups along M, but block_row_warps={self.block_row_warps}",
                f"Use a multiple of {_GROUP_WARPS}.",
            )
        if self.is_m_first and self.block_col_warps > 1:
            refuse("a warpgroup's warps lie along M", "Leave is_m_first at False.")
        tile = _GROUP_WARPS * self.warp_row_tiles, self.warp_col_tiles, self.chunk
        atom = select_wgmma(*self._dtypes, tile, "sm_90a")
        if isinstance(atom, NoAtom):
            refuse(f"wgmma cannot multiply a warpgroup's tile of {tile}", str(atom))
        # A warp's share of a wgmma is laid out as pieces of mma.sync are.
        self._plan_pieces("mma.sync")
        self.wgmma_inst_m, self.wgmma_inst_n = atom.m, atom.n
        self.wgmma_prefix = f"m{atom.m}n{atom.n}k{atom.k}"
        counts = (size // step for size, step in zip(tile, atom.shape, strict=True))
        self.wgmma_num_inst_m, self.wgmma_num_inst_n, self.wgmma_num_k_atoms = counts

    @property
    def _grid(self) -> tuple[int, int]:
        return self.block_row_warps // _GROUP_WARPS, self.block_col_warps

    def _block_plan(self) -> MmaPlan:
        return self._plan(
            self.emitter, "registers", "registers", warps=self._warps, policy=self._grid
        )

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Layout:
        """The layout in which `wgmma_rs` reads a fragment of A."""
        if matrix != "A":
            refuse(f"wgmma reads only A from registers, not {matrix!r}", "Keep B in shared memory.")
        what, place = "A of the emitter", self._block_plan().a
        assert isinstance(place, InRegisters)
        fragment = whole_fragment(local_buf, what, self.a_dtype)
        return self._fitted(place.layout.select(self._stored(0, 0, 1)), fragment, what)

    def make_mma_store_layout(self, local_buf: Any) -> Layout:
        """The layout in which `wgmma` keeps its accumulator."""
        what = "C of the emitter"
        return self._fitted(
            self._block_plan().c.layout, whole_fragment(local_buf, what, None), what
        )

    def wgmma(
        self,
        A_region: Any,
        B_region: Any,
        C_region: Any,
        clear_accum: Any = False,
        wg_wait: int = 0,
    ) -> None:
        """`C += A @ B`, leaving `wg_wait` products in flight; with -1 it does not wait."""
        if is_in(A_region, "fragment"):
            self.wgmma_rs(A_region, B_region, C_region, clear_accum, wg_wait)
            return
        a = self._operand(0, A_region, "wgmma", "shared", "fragment")
        self._multiply(a, B_region, C_region, clear_accum, wg_wait)

    def wgmma_rs(
        self,
        A_region: Any,
        B_region: Any,
        C_region: Any,
        clear_accum: Any = False,
        wg_wait: int = 0,
    ) -> None:
        """`wgmma` with A in a fragment."""
        a = self._operand(0, A_region, "wgmma_rs", "fragment")
        self._multiply(a, B_region, C_region, clear_accum, wg_wait)

    def _multiply(self, a: Box, b: Any, c: Any, clear: Any, wg_wait: Any) -> None:
        pending = static(wg_wait, "wg_wait", -1)
        # In a pipelined loop the compiler refills the tiles, so it must be the one that waits.
        if any(frame.is_pipelined for frame in on_device("wgmma").frames):
            pending = 0
        # A product that is waited for at once is a T.gemm, which the compiler may pipeline. But
        # only an explicit one rounds float32 to tf32 unasked.
        explicit = pending != 0 or self.a_dtype == F32
        self._issue(a, self._operand(1, b, "wgmma", "shared"), c, clear, explicit=explicit)
        if explicit and pending >= 0:
            self.wgmma_wait(pending)

    def _issue(self, a: Box, b: Box, c: Any, clear: Any, *, explicit: bool) -> None:
        operands = a, b, self._operand(2, c, "wgmma", "fragment")
        flags = self.a_transposed, self.b_transposed, clear
        product_by(self.emitter, *operands, *flags, policy=self._grid, asynchronous=explicit)

    # One step of K at a time

    def compute_wgmma_a_desc_params(self, A_region: Any) -> Box:
        """What `init_wgmma_a_desc` and the atoms take for this tile."""
        return self._operand(0, A_region, "wgmma", "shared")

    def compute_wgmma_b_desc_params(self, B_region: Any) -> Box:
        return self._operand(1, B_region, "wgmma", "shared")

    def init_wgmma_a_desc(self, desc_a: Any, A_region: Any, a_params: Any) -> None:
        self._descriptor(desc_a).point_at(self._operand(0, A_region, "wgmma", "shared"))

    def init_wgmma_b_desc(self, desc_b: Any, B_region: Any, b_params: Any) -> None:
        self._descriptor(desc_b).point_at(self._operand(1, B_region, "wgmma", "shared"))

    def wgmma_ss_atom(
        self,
        desc_a: Any,
        desc_b: Any,
        C_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: Any,
        b_params: Any,
        clear_accum: Any = False,
    ) -> None:
        """Issue step `ki`, which clears C only if it is the first."""
        a, at = self._descriptor(desc_a).tile(), (inst_m_idx, inst_n_idx, ki)
        self._one("wgmma_ss_atom", a, desc_b, C_buf, at, clear_accum)

    def wgmma_rs_atom(
        self,
        A_buf: Any,
        desc_b: Any,
        C_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        b_params: Any,
        clear_accum: Any = False,
    ) -> None:
        """`wgmma_ss_atom` with the whole chunk of A in a fragment. It is complete on return."""
        a = self._operand(0, A_buf, "wgmma_rs_atom", "fragment")
        at = inst_m_idx, inst_n_idx, unrolled(ki, "ki")
        self._one("wgmma_rs_atom", a, desc_b, C_buf, at, clear_accum)

    def _one(self, what: str, a: Box, desc_b: Any, c: Any, at: Any, clear: Any) -> None:
        *place, ki = (integer(index, "an atom's index") for index in at)
        if (counts := (self.wgmma_num_inst_m, self.wgmma_num_inst_n)) != (1, 1):
            refuse(
                f"{what} updates all of a warpgroup's C, but that takes {counts} atoms",
                "Use wgmma, or a smaller tile for each warpgroup.",
            )
        if any(type(index) is int and index for index in place):
            refuse(f"a warpgroup's C is one atom, so it has none at {place}", "Pass 0 and 0.")
        a, b = (
            self._atom_of(side, tile, 0, self._shape[side], ki)
            for side, tile in enumerate((a, self._descriptor(desc_b).tile()))
        )
        if in_registers := is_in(a, "fragment"):
            # A product takes only whole fragments. This one must last until it has been read.
            step = T.alloc_fragment(a.shape, a.dtype)
            T.copy(a, step)
            a = as_box(step, what)
        self._issue(a, b, c, self._clears_atom(clear, ki), explicit=True)
        if in_registers:
            self.wgmma_wait(0)

    def wgmma_wait(self, n: int = 0) -> None:
        T.wait_wgmma(n)

    def wgmma_fence_c(self, C_buf: Any) -> None:
        """The compiler fences the registers of every product and of every wait."""
        checked(C_buf, "what wgmma fences", None, "fragment")

    wgmma_fence_a = wgmma_fence_c

    def wgmma_arrive(self) -> None:
        """Every product already begins with `wgmma.fence`."""

    def wgmma_commit(self) -> None:
        """Every product is already committed as a group of its own."""
