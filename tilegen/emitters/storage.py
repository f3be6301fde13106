"""Where elements live: fragments in registers, tiles in shared memory, tensors in global memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from math import prod

from tvm import tirx

from tilegen.emitters.asm import Address, Out, c_type, storage_dtype
from tilegen.emitters.builder import Builder, flat_index
from tilegen.emitters.scalars import reinterpret
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.expr import (
    TRUE,
    Expr,
    as_expr,
    cast,
    conjunction,
    const,
    constant,
    dtype_of,
    equal,
    widened,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Buffer, Region, Size, Store
from tilegen.layout.core import OFFSET, REG, Layout

#: The widest access that one thread can make.
VECTOR_BITS = 128
#: `*{0} = *{0} & {1} | {2}`, atomically. A swap is the only integer atomic of 16 bits.
_MERGE_16_BITS = (
    "{{ .reg .b16 seen, old, merged; .reg .pred lost; mov.b16 seen, 0; again: mov.b16 old, seen; "
    "and.b16 merged, old, {1}; or.b16 merged, merged, {2}; "
    "atom.global.cas.b16 seen, {0}, old, merged; setp.ne.b16 lost, seen, old; @lost bra again; }}"
)


class Registers:
    """A thread's elements. Those narrower than 32 bits are packed in words, low bits first."""

    def __init__(self, out: Builder, name: str, dtype: str, count: int) -> None:
        self._out, self.dtype, self.count = out, dtype, count
        self.bits = packed_bits(dtype)
        self.per_word = max(32 // self.bits, 1)
        word_dtype = dtype if self.per_word == 1 else "uint32"
        self._words = Buffer(name, (-(-count // self.per_word),), word_dtype, "local")
        out.private_array(self._words)

    def word(self, reg: Size) -> Expr:
        """The place of the word that holds element `reg`."""
        return self._words.load([reg // self.per_word])

    def words(self, first: Size = 0, count: int | None = None) -> list[Expr]:
        """The places of the words that hold `count` elements from `first` on."""
        return [self.word(first + reg) for reg in range(0, count or self.count, self.per_word)]

    def _shift(self, reg: Size) -> Expr:
        return cast(as_expr(reg % self.per_word * self.bits), "uint32")

    def get(self, reg: Size) -> Expr:
        if self.per_word == 1:
            return self.word(reg)
        return from_bits(self.word(reg) >> self._shift(reg), self.dtype)

    def setter(self, reg: Size, value: Expr) -> Store:
        if self.per_word > 1:
            shift = self._shift(reg)
            kept = self.word(reg) & ~(const((1 << self.bits) - 1, "uint32") << shift)
            value = kept | (self._out.scalars.pack([value]) << shift)
        return Store(self._words, (as_expr(reg // self.per_word),), value)

    def set(self, reg: Size, value: Expr) -> None:
        store = self.setter(reg, value)
        self._out.store(store.buffer, store.indices, store.value)

    def set_words(self, first: Size, values: Sequence[Expr]) -> None:
        """Set consecutive elements from `first`, which starts a word. The last word is padded."""
        for reg in range(0, len(values), self.per_word):
            run = values[reg : reg + self.per_word]
            word = run[0] if self.per_word == 1 else self._out.scalars.pack(run)
            self._out.assign(self.word(first + reg), word)


def from_bits(word: Expr, dtype: str) -> Expr:
    bits = packed_bits(dtype)
    if bits == 4:
        word &= const(15, dtype_of(word))
    return reinterpret(cast(word, f"uint{max(bits, 8)}"), dtype)


class Fragment(Registers):
    """This thread's share of a tile that `layout` spreads over the threads' registers."""

    def __init__(self, out: Builder, name: str, dtype: str, layout: Layout) -> None:
        super().__init__(out, name, dtype, layout.extent(REG))
        self.layout = layout

    def register(self, indices: Sequence[Size]) -> Size:
        """Which of its owner's registers holds an element."""
        narrowed = [i if isinstance(i, int) else cast(i, "int32") for i in indices]
        return self.layout.locate(*narrowed).get(REG, 0)

    def load(self, indices: Sequence[Expr]) -> Expr:
        return self.get(self.register(indices))

    def store(self, indices: Sequence[Expr], value: Expr) -> None:
        self.set(self.register(indices), value)


class Memory(ABC):
    """A buffer in shared or global memory, whose first byte is at the address `base`."""

    space: str
    #: Nothing writes it while the kernel runs.
    constant = False

    def __init__(self, out: Builder, buffer: Buffer, base: Expr) -> None:
        self._out, self.buffer, self.base = out, buffer, base
        self.bits = packed_bits(buffer.dtype)

    @abstractmethod
    def offset(self, indices: Sequence[Expr]) -> Expr:
        """How many elements lie between `base` and this one."""

    @abstractmethod
    def run(self, indices: Sequence[Expr]) -> tuple[int, int]:
        """The contiguous dimension, and the widest aligned vector that starts at `indices`."""

    def guard(self, indices: Sequence[Expr]) -> Expr:
        """The condition that the element is inside the buffer."""
        return TRUE

    def rely_on_alignment(self, size_bytes: int) -> None:  # noqa: B027
        """Record that `base` must be a multiple of this, so that each launch can check it."""

    def address(self, indices: Sequence[Expr]) -> Expr:
        offset = cast(self.offset(indices), dtype_of(self.base))
        return self.base + (offset // 2 if self.bits == 4 else offset * (self.bits // 8))

    @property
    def hint(self) -> tuple[str, list[Expr]]:
        """The modifier and the last operand that give an access the buffer's eviction policy."""
        if not self.buffer.eviction:
            return "", []
        opcode = f"createpolicy.fractional.L2::{self.buffer.eviction}.b64"
        return ".L2::cache_hint", [self._out.value(opcode, "uint64", "1.0")]

    def _store(self, shape: str, address: Expr, value: Expr, guard: Expr) -> None:
        hint, policy = self.hint
        self._out.ptx(
            f"st.{self.space}{hint}.{shape}", Address(address), value, *policy, guard=guard
        )

    @property
    def _load_opcode(self) -> str:
        return f"ld.{self.space}{'.nc' * self.constant}{self.hint[0]}"

    def load(self, indices: Sequence[Expr]) -> Expr:
        dtype = "uint8" if self.bits <= 8 else self.buffer.dtype
        opcode, where = f"{self._load_opcode}.b{max(self.bits, 8)}", Address(self.address(indices))
        guard, policy = self.guard(indices), self.hint[1]
        value = self._out.value(opcode, dtype, where, *policy, guard=guard, pure=self.constant)
        if self.bits == 4:
            value = cast(value, "uint32") >> cast(self.offset(indices) % 2 * 4, "uint32")
        return value if self.bits > 8 else from_bits(value, self.buffer.dtype)

    def store(self, indices: Sequence[Expr], value: Expr) -> None:
        out = self._out
        indices = [out.let(index, "index") for index in indices]
        address, guard = self.address(indices), self.guard(indices)
        if self.bits == 4:
            code = out.let(out.scalars.pack([value]))
            self._store_nibble(out.let(address, "address"), self.offset(indices), code, guard)
        else:
            value = cast(value, "uint8") if self.buffer.dtype == "bool" else value
            self._store(f"b{self.bits}", address, value, guard)

    def _store_nibble(self, address: Expr, offset: Expr, code: Expr, guard: Expr) -> None:
        """By atomics on its word, since another thread may write the other half of the byte."""
        word, kept, bits = _in_word(address, offset, code, 4)
        self._out.ptx(f"red.{self.space}.and.b32", word, kept, guard=guard)
        self._out.ptx(f"red.{self.space}.or.b32", word, bits, guard=guard)
        self.rely_on_alignment(4)

    def _vector(self, registers: Registers) -> tuple[str, Expr | list[Expr]]:
        words, bits = registers.words(), registers.count * self.bits
        self.rely_on_alignment(bits // 8)
        if len(words) == 1:
            return f"b{bits}", words[0]
        return f"v{len(words)}.b{bits // len(words)}", words

    def load_vector(self, registers: Registers, address: Expr, guard: Expr) -> None:
        """Fill `registers` from an aligned address, or with zeros if `guard` fails."""
        if constant(guard) != 1:
            for word in registers.words():
                self._out.assign(word, const(0, dtype_of(word)))
        shape, words = self._vector(registers)
        opcode, policy = f"{self._load_opcode}.{shape}", self.hint[1]
        self._out.ptx(opcode, Out(words), Address(address), *policy, guard=guard)

    def store_vector(self, registers: Registers, address: Expr, guard: Expr) -> None:
        shape, words = self._vector(registers)
        self._store(shape, address, words, guard)


def _in_word(
    address: Expr, offset: Expr, code: Expr, size_bytes: int
) -> tuple[Address, Expr, Expr]:
    """The word around a 4-bit element, the mask of its other bits, and the code in its place."""
    nibble = cast(address % size_bytes, "int32") * 2 + cast(offset % 2, "int32")
    shift, dtype = cast(nibble * 4, "uint32"), f"uint{8 * size_bytes}"
    kept, bits = ~(const(15, "uint32") << shift), code << shift
    return Address(address // size_bytes * size_bytes), cast(kept, dtype), cast(bits, dtype)


class SharedTile(Memory):
    space = "shared"

    def __init__(self, out: Builder, buffer: Buffer, base: Expr, layout: Layout) -> None:
        super().__init__(out, buffer, base)
        self.layout = layout

    def offset(self, indices: Sequence[Expr]) -> Expr:
        located = self.layout.locate(*(cast(as_expr(index), "int32") for index in indices))
        return as_expr(located.get(OFFSET, 0))

    def run(self, indices: Sequence[Expr]) -> tuple[int, int]:
        layout = self.layout
        for dim, weight, digit in layout.digits():
            if digit.stride == 1 and weight == 1:
                others = [d.stride for *_, d in layout.digits() if d is not digit]
                piece = 1 << layout.swizzle.base if layout.swizzle else 0
                aligned = digit.extent, piece, self._out.facts.divisor(indices[dim]), *others
                return dim, power_dividing(VECTOR_BITS // self.bits, *aligned)
        return len(layout.dims) - 1, 1


def power_dividing(limit: int, *numbers: int) -> int:
    """The largest power of two up to `limit`, itself one, that divides all the numbers."""
    return min([limit, *(number & -number for number in numbers if number)])


def strides_of(buffer: Buffer) -> list[Size]:
    """A global buffer's strides in elements; those that are not constants are 64 bits wide."""
    if buffer.strides is not None:
        return [_wide(stride) for stride in buffer.strides]
    sizes = [_wide(size) for size in buffer.shape]
    return [prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def _wide(size: Size) -> Size:
    known = constant(size)
    return widened(size) if known is None else known


def exact(index: Expr, facts: Facts) -> Expr:
    """An index into a tensor: in 32 bits if they surely hold it, else in 64."""
    low, high = facts.bounds(index)
    if dtype_of(index) == "int32" and max(-low, high) < 2**31:
        return index
    return widened(index)


def global_run(buffer: Buffer, facts: Facts, *, trusted: bool = False) -> tuple[int, int]:
    """The dimension along which a tensor is contiguous, and the widest vector its rows allow.

    The host cannot check an address that the kernel computes. `trusted` takes it to be aligned.
    """
    strides = strides_of(buffer)
    dims = [dim for dim, size in enumerate(buffer.shape) if constant(size) != 1]
    inner = next((dim for dim in reversed(dims) if facts.value(strides[dim]) == 1), None)
    if inner is None or buffer.packed or (buffer.root.address is not None and not trusted):
        return len(strides) - 1, 1
    steps = [facts.divisor(strides[dim]) for dim in dims if dim != inner]
    return inner, power_dividing(VECTOR_BITS // packed_bits(buffer.dtype), *steps)


class GlobalTensor(Memory):
    space = "global"
    #: Whether the code that is being emitted has found a computed address to be aligned.
    is_trusted = False

    def __init__(self, out: Builder, buffer: Buffer, base: Expr, *, written: bool) -> None:
        super().__init__(out, buffer, base)
        self.constant = not written
        self.alignment_bytes = max(self.bits // 8, 1)
        self.strides = strides_of(buffer)
        bounds = out.facts.bounds
        #: The greatest offset of an element, and whether offsets are computed in 32 bits.
        self.reach = sum(
            max(bounds(size)[1] - 1, 0) * bounds(stride)[1]
            for size, stride in zip(buffer.shape, self.strides, strict=True)
        )
        self.is_narrow = self.reach < 2**31 and all(
            isinstance(stride, int) and stride < 2**31 for stride in self.strides
        )

    def rely_on_alignment(self, size_bytes: int) -> None:
        self.alignment_bytes = max(self.alignment_bytes, size_bytes)

    def offset(self, indices: Sequence[Expr]) -> Expr:
        total = const(0, "int32" if self.is_narrow else "int64")
        for index, stride in zip(indices, self.strides, strict=True):
            # An index that passes the guard fits 32 bits if its size does.
            total += self._steps(exact(index, self._out.facts), as_expr(stride, dtype_of(total)))
        return total

    def _steps(self, index: Expr, stride: Expr) -> Expr:
        """`index * stride`. An index that can be any number is a table's, and new at each access.

        NVRTC would widen its stride before the loop, and then multiply in five instructions.
        """
        short = [each.value for each in (index, stride) if type(each) is tirx.Cast]
        is_wide = [dtype_of(each) for each in short] == ["int32"] * 2
        if is_wide and self._out.facts.bounds(index)[0] == -(2**31):
            return self._out.value("mul.wide.s32", "int64", *short)
        return cast(index, dtype_of(stride)) * stride

    def guard(self, indices: Sequence[Expr]) -> Expr:
        tests = []
        for index, size in zip(indices, self.buffer.shape, strict=True):
            above, below = self._out.facts.within(index, size)
            if not (above and below):
                pair = [exact(each, self._out.facts) for each in (index, as_expr(size))]
                unsigned = "uint64" if "int64" in map(dtype_of, pair) else "uint32"
                tests.append(tirx.LT(*(cast(each, unsigned) for each in pair)))
        return conjunction(tests)

    def run(self, indices: Sequence[Expr]) -> tuple[int, int]:
        dim, longest = global_run(self.buffer, self._out.facts, trusted=self.is_trusted)
        return dim, power_dividing(longest, self._out.facts.divisor(indices[dim]))

    def _store_nibble(self, address: Expr, offset: Expr, code: Expr, guard: Expr) -> None:
        """A last word that overhangs the tensor is left alone, for a swap of its first half."""
        out, span = self._out, self._span()
        last, least = out.facts.bounds(offset)[1], out.facts.bounds(span)[0]
        if out.facts.divides(8, span) or last < least // 8 * 8:
            super()._store_nibble(address, offset, code, guard)
            return
        if not (out.facts.divides(4, span) or last < least // 4 * 4):
            self._require_even_bytes(span)
        fits = out.let(address // 4 * 4 + 4 <= self.base + span // 2, "fits")
        super()._store_nibble(address, offset, code, conjunction([guard, fits]))
        with out.when(conjunction([guard, tirx.Not(fits)])):
            out.ptx(_MERGE_16_BITS, *_in_word(address, offset, code, 2))

    def _span(self) -> Expr:
        """How many elements lie from the first to the last."""
        sizes = [_wide(size) for size in self.buffer.shape]
        if self.buffer.strides is None:
            return as_expr(prod(sizes), "int64")
        steps = ((size - 1) * stride for size, stride in zip(sizes, self.strides, strict=True))
        return as_expr(1 + sum(steps), "int64")

    def _require_even_bytes(self, span: Expr) -> None:
        out, buffer = self._out, self.buffer
        why = (
            f"{buffer.name} has an odd number of bytes, and its 4-bit elements are stored singly\n"
            "That takes an atomic, and the narrowest has two bytes. Pad its rows to a multiple of "
            "four elements, or fill a fragment and T.copy that, which stores whole bytes."
        )
        empty = [equal(as_expr(size), 0) for size in buffer.shape if constant(size) is None]
        if constant(span) is not None:
            raise CompileError(why, out.span)
        # The host cannot see the sizes of a tensor whose address the device computes.
        if buffer.root.address is None:
            out.requirements[f"{out.span}: {why}"] = reduce(tirx.Or, empty, equal(span % 4, 0))


class LocalView:
    """A thread's private array, read as another shape or type."""

    def __init__(self, out: Builder, buffer: Buffer) -> None:
        assert buffer.base is not None
        self._out, self._buffer = out, buffer
        self._start = tirx.address_of(buffer.base.load([0] * len(buffer.base.shape)))

    def pointer(self, indices: Sequence[Expr]) -> Expr:
        start = tirx.call_extern("int64", f"({c_type(self._buffer.dtype)}*)", self._start)
        return start + cast(flat_index(self._buffer, indices), "int64")

    def load(self, indices: Sequence[Expr]) -> Expr:
        dtype = self._buffer.dtype
        function, position = f"tg_peek<{c_type(dtype)}>", flat_index(self._buffer, indices)
        bits = tirx.call_extern(storage_dtype(dtype), function, self._start, position)
        return reinterpret(bits, dtype)

    def store(self, indices: Sequence[Expr], value: Expr) -> None:
        function = f"tg_poke<{c_type(self._buffer.dtype)}>"
        position = flat_index(self._buffer, indices)
        self._out.evaluate(tirx.call_extern("void", function, self._start, position, value))


def memory_of(out: Builder, region: Region) -> Memory:
    memory = out.storage[region.buffer]
    assert isinstance(memory, Memory)
    return memory


def address_of(out: Builder, region: Region) -> Expr:
    return memory_of(out, region).address(region.starts)
