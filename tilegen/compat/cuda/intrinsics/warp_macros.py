"""The macros of a hand-written mma.sync loop: load a step of K, multiply, and store."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, Self, TypeVar

import tilegen.language as T
from tilegen.compat.cuda.intrinsics.operands import (
    checked,
    is_in,
    move_registers,
    part,
    private_run,
    spanning,
    warp_copy,
    whole_fragment,
)
from tilegen.emitters import Declined, MmaEmitter, Target, emitters
from tilegen.emitters.mma.macros import WarpPlan, plan_in_warp
from tilegen.emitters.mma.registry import blaming
from tilegen.hardware.atoms import K_BITS
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import TARGETS, WARP_THREADS
from tilegen.ir.macros import WarpMma
from tilegen.language.constructs.buffers import Buffer, as_box
from tilegen.language.constructs.kernel import flat_thread
from tilegen.language.constructs.loops import nested, parallel
from tilegen.language.threads.inline_ptx import intrinsic
from tilegen.language.threads.warp_mma import ABBREVIATIONS
from tilegen.language.tracing.indices import Index, integer, static, unrolled
from tilegen.language.tracing.tracer import cooperative, current_kernel, here, refuse
from tilegen.language.tracing.values import Value, expression
from tilegen.layout.core import REG, WARP, Layout

Plan = TypeVar("Plan")
#: The operands' places among a plan's layouts. E is the metadata of a sparse A.
A, B, C, E = range(4)
_LETTERS = "ABCE"


def lift(value: Any) -> Value:
    """A Python number as a scalar of the language."""
    return value if isinstance(value, Value) else Value(expression(value))


class TensorCoreIntrinEmitter:
    """A block's product, cut among `block_row_warps` x `block_col_warps` warps.

    Each warp owns `warp_row_tiles` x `warp_col_tiles` elements of C, as `warp_rows` x `warp_cols`
    pieces of `micro_size_x` x `micro_size_y`. A step multiplies `micro_size_k` of the `chunk` that
    the shared tiles have along K. With `reduce_k`, so many such grids each take a chunk.
    """

    WARP_SIZE = WARP_THREADS
    #: The name of the emitter whose instructions the macros issue; see `using`.
    emitter = "mma.sync"
    dtype_abbrv = ABBREVIATIONS

    def __init__(
        self,
        a_dtype: Any = T.float16,
        b_dtype: Any = T.float16,
        accum_dtype: Any = T.float16,
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        thread_var: Any = None,
    ) -> None:
        self.a_dtype, self.b_dtype, self.accum_dtype = map(T.dtype, (a_dtype, b_dtype, accum_dtype))
        self.a_transposed, self.b_transposed = bool(a_transposed), bool(b_transposed)
        self.block_row_warps = static(block_row_warps, "block_row_warps", 1)
        self.block_col_warps = static(block_col_warps, "block_col_warps", 1)
        self.warp_row_tiles = static(warp_row_tiles, "warp_row_tiles", 1)
        self.warp_col_tiles = static(warp_col_tiles, "warp_col_tiles", 1)
        self.chunk, self.reduce_k = static(chunk, "chunk", 1), static(reduce_k, "reduce_k", 1)
        self.num_elems_per_byte = static(num_elems_per_byte, "num_elems_per_byte", 1)
        self.is_m_first, self.thread_var = bool(is_m_first), thread_var
        self.threads = WARP_THREADS * self._warps * self.reduce_k
        a, b, self.accum_dtype_abbrv = (self.dtype_abbrv.get(x, x) for x in self._dtypes)
        self.a_dtype_abbrv, self.b_dtype_abbrv = (x.replace("fp32", "tf32") for x in (a, b))
        self._choose_instruction()

    @classmethod
    def using(cls, emitter: Any) -> type[Self]:
        """This class with another registered emitter's instructions. Give its name or its class."""
        name = getattr(emitter, "name", emitter)
        return type(cls.__name__, (cls,), {"emitter": name, "__module__": cls.__module__})

    # Sizes

    @property
    def _warps(self) -> int:
        return self.block_row_warps * self.block_col_warps

    @property
    def _shape(self) -> tuple[int, int]:
        """The block's M and N."""
        rows = self.block_row_warps * self.warp_row_tiles
        return rows, self.block_col_warps * self.warp_col_tiles

    @property
    def _dtypes(self) -> tuple[str, str, str]:
        """What the instruction multiplies and adds."""
        return str(self.a_dtype), str(self.b_dtype), str(self.accum_dtype)

    @property
    def _buffer_dtypes(self) -> tuple[str, ...]:
        """What the author holds each operand as."""
        return self.a_dtype, self.b_dtype, self.accum_dtype

    def _piece_of(self, m: int, n: int) -> list[tuple[str, tuple[int, int]]]:
        """The dtype and the shape of each operand of one step of a piece."""
        k = K_BITS // packed_bits(self._dtypes[A])
        return list(zip(self._dtypes, ((m, k), (n, k), (m, n)), strict=True))

    def _planned(self, ask: Callable[[MmaEmitter, Target], Plan | Declined], name: str) -> Plan:
        """An emitter's answer on the first target that suits it. A trace has no target yet."""
        if (emitter := emitters().get(name)) is None:
            refuse(f"there is no emitter {name!r}", f"Register it, or use {', '.join(emitters())}.")
        refusals = []
        for target in TARGETS.values():
            with blaming(emitter, "plan", here()):
                answer = ask(emitter, target)
            if not isinstance(answer, Declined):
                return answer
            refusals.append(answer)
        reason = min(reversed(refusals), key=lambda refusal: refusal.absent).reason
        a, b, c = self._dtypes
        tile = f"{self.warp_row_tiles} x {self.warp_col_tiles}"
        refuse(f"{name} cannot multiply {a} by {b} into {c}, {tile} in each warp", reason)

    def _choose_instruction(self) -> None:
        self._plan_pieces(self.emitter)

    def _plan_pieces(self, name: str) -> None:
        """A piece is 16 x 16 where that divides the warp's tile, and 8 x 8 for float64."""
        m, n = self.warp_row_tiles, self.warp_col_tiles
        side = 8 if self.a_dtype.bits == 64 else 16
        pieces = [(side, side), (side, 8), (m, n)]

        def ask(emitter: MmaEmitter, target: Target) -> Any:
            for rows, columns in (x for x in pieces if m % x[0] == n % x[1] == 0):
                dtypes, shapes = zip(*self._piece_of(rows, columns), strict=True)
                answer = plan_in_warp(emitter, dtypes, shapes, target)
                if not isinstance(answer, Declined):
                    break
            return answer

        plan: WarpPlan = self._planned(ask, name)
        dtypes = tuple(place.dtype for place in plan.places)
        self._step_of = partial(WarpMma, emitter=name, dtypes=dtypes, layouts=plan.layouts)
        self._set_sizes(plan.layouts)

    def _set_sizes(self, layouts: tuple[Layout, ...]) -> None:
        #: Of one piece, in the dtypes of the author's buffers.
        self._pieces = layouts
        self.M_DIM, self.n_dim = self.micro_size_x, self.micro_size_y = layouts[C].shape
        self.k_dim = self.micro_size_k = layouts[B].shape[1]
        self.local_size_a, self.local_size_b, self.local_size_out = (
            x.extent(REG) for x in layouts[:E]
        )
        self.warp_rows = self.mma_num_inst_m = self.warp_row_tiles // self.micro_size_x
        self.warp_cols = self.mma_num_inst_n = self.warp_col_tiles // self.micro_size_y
        _, (_, k) = self._piece_of(*layouts[C].shape)[B]
        self.mma_prefix = f"m{self.micro_size_x}n8k{k}"
        self._check_chunk()

    def _check_chunk(self) -> None:
        if self.chunk % (step := self.micro_size_k):
            refuse(
                f"chunk is {self.chunk}, but a step of {self.a_dtype} takes {step} along K",
                f"Use a multiple of {step}.",
            )

    # Threads

    def get_thread_binding(self) -> Any:
        """The index by which the macros number lanes and warps."""
        if self.thread_var is not None:
            return self.thread_var
        threads, needed = current_kernel("a macro").threads, WARP_THREADS * self._warps
        if threads[0] < needed or threads[0] % WARP_THREADS or prod(threads) < self.threads:
            given = needed if self.reduce_k == 1 else (needed, self.reduce_k)
            refuse(
                f"the emitter needs {self.threads} threads in whole warps, but has {threads}",
                f"Pass threads={given} to T.Kernel.",
            )
        return T.get_thread_binding()

    def extract_thread_binding(
        self, thread_id: Any, is_m_first: bool | None = None
    ) -> tuple[Any, Any, Any]:
        """The lane, the warp's column and its row. With `is_m_first`, warps count along rows."""
        rows, columns = self.block_row_warps, self.block_col_warps
        lane, warp = thread_id % WARP_THREADS, thread_id // WARP_THREADS
        if self.is_m_first if is_m_first is None else is_m_first:
            return lane, warp % columns, warp // columns % rows
        return lane, warp // rows % columns, warp % rows

    def _place(self) -> tuple[Index, Index]:
        """This warp's row and column in the grid."""
        _, column, row = self.extract_thread_binding(self.get_thread_binding())
        return integer(row, "a warp's row"), integer(column, "a warp's column")

    # Layouts

    def _is_k_major(self, side: int) -> bool:
        return self.b_transposed if side == B else not self.a_transposed

    def _stored(self, side: int, rows: Any, k: Any) -> tuple[Any, Any]:
        """A pair of things in the order of the dimensions of the author's A or B."""
        return (rows, k) if self._is_k_major(side) else (k, rows)

    def _in_warp(self, side: int) -> Layout:
        """One step of A or B, or all of C, in one warp's private arrays."""
        rows = self.warp_cols if side == B else self.warp_rows
        return self._pieces[side].tile(REG, (rows, self.warp_cols if side == C else 1))

    def _in_block(self, side: int, steps: int = 1) -> Layout:
        rows, columns = self.block_row_warps, self.block_col_warps
        down = rows, columns if self.is_m_first else 1, WARP
        across = columns, 1 if self.is_m_first else rows, WARP
        own = self._in_warp(side).tile(REG, (1, steps))
        first, second = own.dims
        if side == C:
            return Layout([[down, *first], [across, *second]], own.replicas)
        along, repeated = (across, down) if side == B else (down, across)
        return Layout(self._stored(side, [along, *first], second), [*own.replicas, repeated])

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Layout:
        """The layout in which `mma` reads a fragment of A or of B, for `T.annotate_layout`."""
        if matrix not in ("A", "B"):
            refuse(f'the matrix is "A" or "B", not {matrix!r}')
        return self._fragment_layout("AB".index(matrix), local_buf)

    def make_mma_store_layout(self, local_buf: Any) -> Layout:
        """The layout in which `mma` keeps a fragment of C, for `T.annotate_layout`."""
        return self._fragment_layout(C, local_buf)

    def _fragment_layout(self, side: int, operand: Any) -> Layout:
        what = f"{_LETTERS[side]} of the emitter"
        fragment = whole_fragment(operand, what, None if side == C else self._buffer_dtypes[side])
        steps = int(fragment.shape[self._is_k_major(side)]) // self._pieces[side].shape[1]
        return self._fitted(self._in_block(side, 1 if side == C else max(steps, 1)), fragment, what)

    def _fitted(self, layout: Layout, fragment: Buffer, what: str) -> Layout:
        if self.reduce_k > 1:
            refuse(
                f"{what} cannot be a fragment with reduce_k={self.reduce_k}",
                "Each grid of warps holds values of its own. Use T.alloc_local.",
            )
        spanning(checked(fragment, what, None, "fragment"), what, layout.shape, exactly=True)
        return layout

    # Macros

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load this warp's rows of A, for step `ki` of chunk `rk`."""
        self._load(A, A_local_buf, A_shared_buf, ki, rk)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load this warp's columns of B, for step `ki` of chunk `rk`."""
        self._load(B, B_local_buf, B_shared_buf, ki, rk)

    def _step(self, ki: Any, rk: Any) -> Index:
        chunks = integer(0 if rk is None else rk, "rk")
        return chunks * (self.chunk // self.micro_size_k) + unrolled(ki, "ki")

    def _load(self, side: int, local: Any, shared: Any, ki: Any, rk: Any) -> None:
        name, dtype = f"ldmatrix_{_LETTERS[side].lower()}", self._buffer_dtypes[side]
        source, target = f"the source of {name}", f"the target of {name}"
        stored, rows = partial(self._stored, side), self._shape[side == B]
        width, steps = self._pieces[side].shape[1], self.chunk * self.reduce_k // self.micro_size_k
        tile = checked(shared, source, dtype, "shared")
        tile, k = spanning(tile, source, stored(rows, steps * width)), self._step(ki, rk) * width
        if is_in(local, "fragment"):
            step = stored(rows, width)
            spanning(checked(local, target, dtype, "fragment"), target, step, exactly=True)
            T.copy(part(tile, stored(0, k), step), local)
            return
        layout = self._in_warp(side)
        first = self._place()[side == B] * layout.shape[0]
        run = private_run(local, target, dtype, layout.extent(REG))
        box = part(tile, stored(first, k), stored(*layout.shape))
        warp_copy(run, box, layout.select(stored(0, 1)), name)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        """`C += A @ B` for one step. `k_inner` picks that step of an operand that is a fragment."""
        a, b, c = self._held([A_local_buf, B_local_buf, C_local_buf], k_inner)
        with nested((self.warp_rows, self.warp_cols), "ij", kind="unroll") as (i, j):
            self.mma_atom(a, b, c, i, j)
        self._put_back(C_local_buf, c)

    def mma_atom(
        self,
        A_local_buf: Any,
        B_local_buf: Any,
        C_local_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        k_inner: Any = 0,
    ) -> None:
        """`mma` for one of the warp's pieces."""
        held = self._held([A_local_buf, B_local_buf, C_local_buf], k_inner)
        self._multiply_piece(
            held, unrolled(inst_m_idx, "an atom's row"), unrolled(inst_n_idx, "an atom's column")
        )
        self._put_back(C_local_buf, held[C])

    def _multiply_piece(self, held: list[Any], i: Index, j: Index) -> None:
        if len(held) != len(self._pieces):
            refuse(f"{self.emitter} takes {len(self._pieces)} operands", "Use mma_sp.")
        regions = []
        for side, operand in enumerate(held):
            what, dtype = f"{_LETTERS[side]} of mma", self._buffer_dtypes[side]
            checked(operand, what, dtype, "local", "fragment")
            run = private_run(operand, what, dtype, self._in_warp(side).extent(REG))
            piece = i * self.warp_cols + j if side == C else j if side == B else i
            size = self._pieces[side].extent(REG)
            regions.append(part(run, [piece * size], [size]).as_region(what))
        cooperative("mma").emit(self._step_of("warp_mma", tuple(regions)))

    def _held(self, operands: list[Any], k_inner: Any) -> list[Any]:
        """The operands as private arrays: of a fragment of several steps, step `k_inner`."""
        held = list(operands)
        for side, operand in enumerate(operands):
            if is_in(operand, "fragment"):
                shift = self.get_thread_binding() - flat_thread()
                intrinsic("same_threads", shift, WARP_THREADS * self._warps)
                layout, size = self._fragment_layout(side, operand), self._in_warp(side).extent(REG)
                held[side] = array = move_registers(operand, layout)
                if layout.extent(REG) > size:
                    first = unrolled(0 if k_inner is None else k_inner, "k_inner") * size
                    held[side] = part(as_box(array, "an operand"), [first], [size])
        return held

    def _put_back(self, given: Any, held: Any) -> None:
        if held is not given:
            move_registers(given, self._fragment_layout(C, given), held)

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Store C to an M x N tile, a tile of pieces, or block (`pid_m`, `pid_n`) of a tensor."""
        source, target = "the source of stmatrix", "the target of stmatrix"
        tile = checked(C_buf, target, None, "shared", "global")
        if (pid_m is None) != (pid_n is None):
            refuse("stmatrix takes both pid_m and pid_n, or neither")
        block = (0, 0) if pid_m is None else (integer(pid_m, "pid_m"), integer(pid_n, "pid_n"))
        piece = self._pieces[C].shape if len(tile.sliced) == 4 else ()

        def cut(both: Any, rest: Any) -> list[Any]:
            """Sizes or indices of the tile, from those of the matrix and those within a piece."""
            return [both[0] // piece[0], both[1] // piece[1], *rest] if piece else list(both)

        # A tensor may end inside the last block.
        is_ragged = tile.buffer.scope() == "global" and bool(tile.sliced)
        tile = spanning(tile, target, cut(((1, 1) if is_ragged else self._shape), piece))
        corner = [at * size for at, size in zip(block, self._shape, strict=True)]
        if is_in(C_local_buf, "fragment"):
            values = checked(C_local_buf, source, None, "fragment")
            values = spanning(values, source, self._shape, exactly=True)
            box = part(tile, cut(corner, (0, 0)), cut(self._shape, piece))
            with parallel(self._shape) as (i, j):
                within = [at % size for at, size in zip((i, j), piece, strict=False)]
                box.buffer.store(box.indices(cut((i, j), within), box.sliced), values[i, j])
            return
        layout = self._in_warp(C)
        own = zip(corner, self._place(), layout.shape, strict=True)
        starts = [first + warp * size for first, warp, size in own]
        box = part(tile, cut(starts, (0, 0)), cut(layout.shape, piece))
        if piece:
            size, one = self.local_size_out, self._pieces[C]
            outer = [[(self.warp_rows, self.warp_cols * size, REG)], [(self.warp_cols, size, REG)]]
            layout = Layout([*outer, *one.dims], one.replicas)
        warp_copy(
            box, private_run(C_local_buf, source, None, layout.extent(REG)), layout, "stmatrix"
        )
