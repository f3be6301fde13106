"""`Builder`: what every emitter writes thread-level TIR with."""

from __future__ import annotations

import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any
from urllib.parse import quote

import tvm_ffi
from tvm import ir, tirx

from tilegen.emitters.asm import Address, InOut, Wrapper, storage_dtype
from tilegen.emitters.scalars import Scalars
from tilegen.errors import Span
from tilegen.hardware.descriptors import SwizzleMode
from tilegen.hardware.dtypes import DTYPES, WORD_INTEGERS
from tilegen.hardware.targets import WARP_THREADS, WARPGROUP_THREADS, Target, Threads
from tilegen.ir.expr import (
    Expr,
    Var,
    as_expr,
    cast,
    const,
    constant,
    dtype_of,
    loads_in,
    variable,
    variables_in,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Buffer, Filter, Size, buffer_of
from tilegen.ir.printer import show

#: A call of this name in the printed CUDA becomes a `#line` directive.
LINE_MARKER = "tg_line"
FULL_WARP = "0xffffffff"
#: NVRTC follows every path through a chain such as `z = z + z // 2` that is used on both sides of
#: a branch: 16 steps took it minutes. So a value with more paths than this is hidden from it.
_MOST_PATHS = 512


@dataclass(frozen=True)
class TensorMapRecipe:
    """A tensor map that the kernel takes as a parameter, and that each launch must encode."""

    tensor: Buffer
    #: The tensor's dimensions that the map has, innermost first, and the box along each.
    dims: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: SwizzleMode
    #: For a map in im2col mode, whose box is (channels, pixels).
    filter: Filter | None = None
    #: Whether each 16 elements of 4 or 6 bits are padded to 16 bytes in shared memory.
    padded: bool = False


def c_name(name: str) -> str:
    """A name that is no keyword, type, macro or function of CUDA: none ends in an underscore."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return f"{plain}_" if plain[:1].isalpha() else f"v{plain}_"


class Builder:
    """Collects the TIR statements of one kernel.

    Expressions are given as tile IR's, and are lowered as they are emitted. `team` is the range of
    threads that runs the code being written: the block, one warp role, or an elected thread.
    """

    def __init__(self, target: Target, facts: Facts, threads: int, functions: dict[str, str]):
        self.target, self.facts = target, facts
        #: Where each buffer but a private array lives; see `tilegen.emitters.storage`.
        self.storage: dict[Buffer, Any] = {}
        self.tensor_maps: dict[TensorMapRecipe, Var] = {}
        #: What each launch must check of its sizes, by the error that it gives otherwise.
        self.requirements: dict[str, Expr] = {}
        self.scalars = Scalars(self)
        #: The CUDA functions that the module needs: each one's text, and its name.
        self._functions = functions
        self._arrays: dict[Buffer, Expr] = {}
        self._names: ChainMap[Var, Expr] = ChainMap()
        self._blocks: list[list[Any]] = [[]]
        self._axes: list[Any] = []
        #: The block and the names just outside the team's outermost loop that is kept rolled.
        self._outside: tuple[list[Any], MutableMapping[Var, Expr]] | None = None
        self._hoisted: dict[str, Var] = {}
        #: For an integer variable: how many paths lead to it from values that are not computed.
        self._paths: dict[Var, int] = {}
        self.span: Span | None = None
        #: How many instructions have been written, by the first two parts of their opcodes.
        self.counts: Counter[str] = Counter()
        self.team = Threads(0, threads)
        #: All of a kernel's tcgen05 instructions are for one block, or all for a pair.
        self.cta_group = 1
        #: The author's mbarriers through which another block may pass what its threads wrote.
        self.publishing_barriers: set[Buffer] = set()
        #: How an instruction on two float32 ends, such as `.ftz.f32x2`, if such may be used.
        self.pair_type: str | None = None
        self._unrolled: set[Var] = set()
        self.thread = self.axis("threadIdx.x", threads)
        self.lane = self.let(self.thread % WARP_THREADS, "lane")
        self._block_warp = variable("warp")
        facts.count(self._block_warp, threads // WARP_THREADS)
        self.bind(self._block_warp, self._warp_number())
        #: The address of the block's shared memory, and the same as a descriptor holds it.
        self.shared = self.let(tirx.call_extern("int32", "tg_shared_base"), "shared")
        self.shared_units = self.let(self.opaque(self.shared // 16 % (1 << 14)), "units")
        #: The warp's number within `team`.
        self.warp = self._block_warp

    def _warp_number(self) -> Expr:
        """The shuffle tells ptxas that the value is the same in a whole warp, so that role branches
        are not divergent and descriptors live in uniform registers."""
        return self.shuffle("idx", self.thread // WARP_THREADS, const(0))

    # Statements

    def emit(self, stmt: Any) -> None:
        self._blocks[-1].append(stmt)

    def mark(self, span: Span | None) -> None:
        """Attribute what follows to the author's line."""
        if span and span != self.span:
            self.span = span
            # TVM prints a string as it is, so any file's name travels in a URL's spelling.
            place = f"{quote(span.file, errors='surrogatepass')}:{span.line}"
            self.emit(tirx.Evaluate(tirx.call_extern("void", LINE_MARKER, place)))

    def evaluate(self, call: Expr) -> None:
        self.emit(tirx.Evaluate(self.scalars.lower(call)))

    def bind(self, var: Var, value: Size) -> None:
        """Give `var` a value to the end of the block, hiding any that it had."""
        dtype = dtype_of(var)
        value = as_expr(value, dtype)
        if dtype in WORD_INTEGERS and constant(value) is None:
            self._paths[var] = sum(self._paths.get(used, 1) for used in _occurrences(value))
            if self._paths[var] > _MOST_PATHS:
                value, self._paths[var] = self.opaque(value), 1
        lowered = self.scalars.lower(value)
        self.emit(tirx.Bind(self.declare(var), lowered))

    def let(self, value: Size, name: str = "t") -> Expr:
        """Evaluate `value` once, here."""
        if constant(value) is not None or isinstance(value, tirx.Var | tirx.FloatImm):
            return as_expr(value)
        var = variable(name, dtype_of(value))
        self.facts.define(var, value)
        self.bind(var, value)
        return var

    def invariant(self, value: Expr) -> Expr:
        """A function of `lane` and `warp` alone, computed before the loops that it stands in.

        Left to itself, the CUDA compiler computes such addresses again on every trip.
        """
        if self._outside is None or constant(value) is not None:
            return value
        if (key := show(value)) not in self._hoisted:
            block, names = self._outside
            var = self._hoisted[key] = variable("own", dtype_of(value))
            names[var] = variable(c_name(var.name), dtype_of(value))
            block.append(tirx.Bind(names[var], self.scalars.lower(self.opaque(value))))
        return self._hoisted[key]

    def start_afresh(self) -> None:
        """Keep what depends on the thread's number from being computed before this point."""
        self._outside = None
        self.bind(self.thread, self.value("mov.u32", "int32", "%%tid.x", pure=False))
        self.bind(self.lane, self.thread % WARP_THREADS)

    def declare(self, var: Var) -> Var:
        """The CUDA variable that stands for `var` from now to the end of the block."""
        self._names[var] = variable(c_name(var.name), storage_dtype(dtype_of(var)))
        return self._names[var]

    def axis(self, tag: str, extent: int) -> Var:
        """A hardware index, such as `blockIdx.x`."""
        var = variable(tag.replace(".", "_"))
        self.facts.count(var, extent)
        self._axes.append(tirx.IterVar(ir.Range(0, extent), var, tirx.IterVar.ThreadIndex, tag))
        return var

    def array(self, name: str, count: int, dtype: str) -> list[Expr]:
        """New registers, as places that can be read, assigned and given to `ptx`."""
        buffer = Buffer(name, (count,), dtype, "local")
        self.private_array(buffer)
        return [buffer.load([index]) for index in range(count)]

    def private_array(self, buffer: Buffer) -> Expr:
        """TIR's buffer for a thread's array. The first call allocates it and keeps it alive."""
        assert buffer.scope == "local", f"{buffer.name} has no storage"
        if buffer not in self._arrays:
            dtype, name = storage_dtype(buffer.dtype), c_name(buffer.name)
            self._arrays[buffer] = tirx.decl_buffer(
                (buffer.size,), dtype, name, scope="local", data_alignment=16, layout=None
            )
        return self._arrays[buffer]

    def assign(self, place: Expr, value: Size) -> None:
        self.store(buffer_of(place), list(place.indices), as_expr(value, dtype_of(place)))

    def store(self, buffer: Buffer, indices: Sequence[Expr], value: Expr) -> None:
        if buffer in self.storage:
            self.storage[buffer].store(indices, value)
        else:
            index = self.scalars.lower(flat_index(buffer, indices))
            array = self.private_array(buffer)
            self.emit(tirx.BufferStore(array, self.scalars.lower(value), [index]))

    # Control flow

    @contextmanager
    def _block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._blocks.append([])
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        body = self._blocks.pop()
        self.span = None
        self.emit(wrap(tirx.stmt_seq(*body) if body else tirx.Evaluate(0)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        lowered = self.scalars.lower(condition)
        with self._block(lambda body: tirx.IfThenElse(lowered, body, None)):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` that has just ended."""
        head = self._blocks[-1].pop()
        with self._block(lambda body: tirx.IfThenElse(head.condition, head.then_case, body)):
            yield

    @contextmanager
    def loop(
        self, extent: Size, var: Var | None = None, *, unroll: bool | None = None
    ) -> Iterator[Var]:
        """Count from 0. If `unroll` is None, NVRTC decides."""
        var = variable("i") if var is None else var
        dtype = dtype_of(var)
        self.facts.count(var, extent)
        rolled, outside = unroll is False, self._outside
        # Even a loop of one trip stays one: ptxas allocates its registers better than a line's.
        trips = self.opaque(as_expr(extent)) if rolled and constant(extent) in (None, 1) else extent
        stop = self.scalars.lower(cast(self.let(trips, "trips"), dtype))
        if rolled and outside is None:
            self._outside, self._hoisted = (self._blocks[-1], self._names.maps[0]), {}
        self._unrolled.update([var] if unroll else [])
        kind = tirx.ForKind.UNROLLED if unroll else tirx.ForKind.SERIAL
        notes = {"disable_unroll": True} if rolled else {}
        with self._block(
            lambda body: tirx.For(counter, const(0, dtype), stop, kind, body, annotations=notes)
        ):
            counter = self.declare(var)
            yield var
        self._outside = outside

    def is_folded(self, value: Size) -> bool:
        """Whether NVRTC will see a constant, once it has unrolled the loops around it."""
        value = as_expr(value)
        return not loads_in(value) and variables_in(value) <= self._unrolled

    @contextmanager
    def in_batches(self, count: Size, size: int, dtype: str) -> Iterator[Var]:
        """A loop that is unrolled `size` times, which must divide `count`."""
        with (
            self.loop(count // size, variable("batch", dtype), unroll=False) as batch,
            self.loop(size, variable("i", dtype), unroll=True) as step,
        ):
            yield self.let(batch * size + step, "i")

    @contextmanager
    def repeat(self, condition: Expr) -> Iterator[None]:
        lowered = self.scalars.lower(condition)
        with self._block(lambda body: tirx.While(lowered, body)):
            yield

    def member_of(self, team: Threads) -> Expr:
        """Whether this thread, known to be in the current team, is in `team`."""
        if team.count == 1:
            return tirx.EQ(self.thread, const(team.start))
        after = self._block_warp >= team.start // WARP_THREADS
        before = self._block_warp < team.stop // WARP_THREADS
        if team.start == self.team.start or team.stop == self.team.stop:
            return before if team.start == self.team.start else after
        return tirx.And(after, before)

    @contextmanager
    def acting_as(self, team: Threads) -> Iterator[None]:
        """Make `team` the current one. The caller has already branched on `member_of(team)`."""
        outer = self.team, self.warp, self._outside, self._hoisted
        self._outside = None
        warp = self._block_warp - team.start // WARP_THREADS
        if team.count % WARPGROUP_THREADS == 0 and team.start % WARPGROUP_THREADS:
            # A warp reaches only the quarter of tensor memory that its number in the block gives.
            warp = warp // 4 * 4 + self._block_warp % 4
        self.team, self.warp = team, variable("warp")
        self.facts.count(self.warp, team.warps)
        self.bind(self.warp, warp)
        yield
        self.team, self.warp, self._outside, self._hoisted = outer

    def one_lane(self) -> Expr:
        """True in one lane of each warp, always the same."""
        if not self.target.has_tma:
            return tirx.EQ(self.lane, const(0))
        code = "{{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 {0}, 1, 0, p; }}"
        return tirx.NE(self.value(code, "uint32", pure=False), const(0, "uint32"))

    @contextmanager
    def elected(self) -> Iterator[None]:
        """One thread of the team, always the same, runs the block."""
        outer = self.team
        if outer.count == 1:
            yield
            return
        chosen = self.one_lane()
        first = self.member_of(Threads(outer.start, WARP_THREADS))
        with self.when(chosen if outer.warps == 1 else tirx.And(first, chosen)):
            self.team = Threads(outer.start, 1)
            yield
            self.team = outer

    # Instructions

    def ptx(self, opcode: str, *operands: Any, guard: Expr | None = None) -> None:
        """One instruction, kept in order with all others.

        An operand is an expression (a boolean one becomes a predicate), an int or a string to
        print as it is, a list for `{a, b}`, an `Address`, or `Out` or `InOut` registers. If the
        opcode holds `{0}`, it is a format string for the operands.
        """
        self.evaluate(self._call(opcode, None, operands, guard, pure=False))

    def value(
        self, opcode: str, dtype: str, *operands: Any, guard: Expr | None = None, pure: bool = True
    ) -> Expr:
        """An instruction's first operand, as an expression. It is 0 where `guard` fails."""
        return self._call(opcode, dtype, operands, guard, pure=pure)

    def opaque(self, value: Expr) -> Expr:
        """The same value, which the CUDA compiler must not take apart and mix with others."""
        dtype = dtype_of(value)
        return self.value(f"mov.b{DTYPES[dtype].bits}", dtype, value)

    def pin(self, registers: list[Expr]) -> None:
        """Keep the CUDA compiler from moving accesses to these registers across this point."""
        self.ptx("", InOut(registers))

    def shuffle(self, mode: str, word: Expr, lane: Expr, width: Size = WARP_THREADS) -> Expr:
        """`shfl.sync` of a 32-bit value."""
        clamp = (WARP_THREADS - width) * 256 + (0 if mode == "up" else 31)
        opcode = f"shfl.sync.{mode}.b32"
        return self.value(opcode, dtype_of(word), word, lane, clamp, FULL_WARP, pure=False)

    def wait_barrier(self, address: Expr, parity: Expr, *, cluster: bool = False) -> None:
        """With `cluster`, it also acquires what other blocks wrote before they arrived."""
        test = "try_wait.parity" if self.target.has_tma else "test_wait.parity"
        test += ".acquire.cluster" * cluster
        code = (
            f"{{{{ .reg .pred done; again: mbarrier.{test}.shared::cta.b64 done, {{0}}, "
            "{1}; @!done bra again; }}"
        )
        self.ptx(code, Address(address), cast(parity, "int32"))

    def _call(
        self,
        opcode: str,
        dtype: str | None,
        operands: Sequence[Any],
        guard: Expr | None,
        *,
        pure: bool,
    ) -> Expr:
        """A call of the CUDA function that wraps the instruction. Equal instructions share one."""
        always = guard is None or constant(guard) == 1
        wrapper = Wrapper(opcode, operands, None if always else guard, dtype)
        found = re.search(r"(?:mbarrier|elect)\.\w+", opcode) or re.match(r"[\w.]*", opcode)
        parts = (found[0] if found else "").split(".")[:2]
        self.counts[".".join(parts)] += 1
        stem = "_".join(parts) or "pin"
        name = f"tg_{stem}_{len(self._functions)}"
        name = self._functions.setdefault(wrapper.source(pure=pure), name)
        return tirx.call_extern(dtype or "void", name, *wrapper.arguments)

    # Lowering

    def lookup(self, var: Var) -> Expr:
        # ChainMap.get would search the blocks twice.
        for names in self._names.maps:
            if (found := names.get(var)) is not None:
                return found
        return var

    def lower_load(self, load: Expr) -> Expr:
        buffer, indices = buffer_of(load), list(load.indices)
        if buffer in self.storage:
            return self.scalars.lower(self.storage[buffer].load(indices))
        index = self.scalars.lower(flat_index(buffer, indices))
        return tirx.BufferLoad(self.private_array(buffer), [index])

    def finish(self) -> Any:
        """The kernel's body."""
        body = tirx.stmt_seq(*map(tirx.AllocBuffer, self._arrays.values()), *self._blocks.pop())
        for axis in reversed(self._axes):
            body = tirx.AttrStmt(axis, "thread_extent", axis.dom.extent, body)
        return body


def _occurrences(expr: Expr) -> list[Var]:
    found: list[Var] = []
    tvm_ffi.structural_walk(expr, (ir.Var, found.append))
    return found


def flat_index(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """The row-major position of an element in a buffer with a fixed shape."""
    if len(indices) == 1:
        return cast(indices[0], "int32")
    position = const(0)
    for dim, index in enumerate(indices):
        position += cast(index, "int32") * prod(buffer.shape[dim + 1 :])
    return position
