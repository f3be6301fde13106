"""Atomic operations on global and shared memory (PTX ISA 9.7.13.5 and 9.7.13.6)."""

from __future__ import annotations

from tvm import tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.builder import Builder
from tilegen.emitters.scalars import reinterpret
from tilegen.emitters.storage import VECTOR_BITS, Memory, Registers, memory_of
from tilegen.emitters.thread.shuffles import combine
from tilegen.hardware.dtypes import DTYPES, WORD_INTEGERS
from tilegen.ir.expr import TRUE, Expr, cast, const, dtype_of
from tilegen.ir.nodes import Region


def widest_add(memory: Memory, capability: int) -> int:
    """How many adjacent elements one `red` can add to."""
    dtype = memory.buffer.dtype
    if memory.space != "global" or dtype not in ("float16", "bfloat16", "float32"):
        return 1
    return VECTOR_BITS // memory.bits if capability >= 90 else 2 if dtype == "float16" else 1


def add_vector(out: Builder, registers: Registers, address: Expr, guard: Expr) -> None:
    """Add whole words of elements at an aligned global address, each of them atomically."""
    words, kind = registers.words(), DTYPES[registers.dtype].ptx
    vector = f".v{len(words)}" if len(words) > 1 else ""
    suffix = f"{vector}.f32" if kind == "f32" else f".noftz{vector}.{kind}x2"
    value = words if vector else words[0]
    out.ptx(f"red.relaxed.gpu.global.add{suffix}", Address(address), value, guard=guard)


class Atomic:
    """Atomic access to one element. `order` is a C++ memory order, such as "acquire"."""

    def __init__(self, out: Builder, place: Region, order: str) -> None:
        memory = memory_of(out, place)
        self._out, self._memory, self._dtype = out, memory, place.buffer.dtype
        indices = [out.let(index, "index") for index in place.starts]
        self._address = out.let(memory.address(indices), "address")
        self._guard = memory.guard(indices)
        self._scope = "gpu" if memory.space == "global" else "cta"
        self._order = {"seq_cst": "acq_rel", "consume": "acquire"}.get(order, order)
        if order == "seq_cst":
            out.ptx(f"fence.sc.{self._scope}")

    def _qualifiers(self, order: str) -> str:
        return f"{order}.{self._scope}.{self._memory.space}"

    def load(self) -> Expr:
        order, bits = "relaxed" if self._order == "relaxed" else "acquire", self._memory.bits
        opcode = f"ld.{self._qualifiers(order)}.b{bits}"
        return self._out.value(
            opcode, self._dtype, Address(self._address), guard=self._guard, pure=False
        )

    def store(self, value: Expr) -> None:
        order = "relaxed" if self._order == "relaxed" else "release"
        opcode = f"st.{self._qualifiers(order)}.b{self._memory.bits}"
        self._out.ptx(opcode, Address(self._address), value, guard=self._guard)

    def _native(self, operation: str) -> str | None:
        dtype, info = self._dtype, DTYPES[self._dtype]
        if operation in ("and", "or", "xor", "exch"):
            return f"{operation}.b{info.bits}" if info.bits >= 32 else None
        if dtype in WORD_INTEGERS:
            return f"{operation}.{'u64' if (operation, dtype) == ('add', 'int64') else info.ptx}"
        if operation == "add" and dtype in ("float32", "float64"):
            return f"add.{info.ptx}"
        halves = ("float16", "bfloat16") if self._out.target.capability >= 90 else ("float16",)
        return f"add.noftz.{info.ptx}" if operation == "add" and dtype in halves else None

    def update(self, operation: str, value: Expr, *, returns: bool) -> Expr | None:
        out, where, guard = self._out, Address(self._address), self._guard
        native = self._native(operation)
        if native is None:
            return self._by_swapping(operation, out.let(value))
        opcode = f"{self._qualifiers(self._order)}.{native}"
        if returns or operation == "exch" or self._order in ("acquire", "acq_rel"):
            return out.let(
                out.value(f"atom.{opcode}", self._dtype, where, value, guard=guard, pure=False)
            )
        out.ptx(f"red.{opcode}", where, value, guard=guard)
        return None

    def _by_swapping(self, operation: str, value: Expr) -> Expr:
        """A compare-and-swap loop on the element's word, for what PTX has no instruction for."""
        out, bits = self._out, max(self._memory.bits, 8)
        size = max(bits, 16)
        word, narrow = f"uint{size}", f"uint{bits}"
        self._memory.rely_on_alignment(size // 8)
        where = Address(out.let(self._address // (size // 8) * (size // 8)))
        shift = cast(self._address % (size // 8) * 8, word)
        (seen,) = out.array("seen", 1, word)
        out.assign(seen, const(0, word))
        with out.when(self._guard), out.repeat(TRUE):
            assumed = out.let(seen, "assumed")
            old = reinterpret(cast(assumed >> shift, narrow), self._dtype)
            kind = "sum" if operation == "add" else operation
            new = value if operation == "exch" else combine(kind, old, value)
            change = cast(reinterpret(old, narrow) ^ reinterpret(new, narrow), word) << shift
            opcode = f"atom.{self._qualifiers(self._order)}.cas.b{size}"
            out.assign(seen, out.value(opcode, word, where, assumed, assumed ^ change, pure=False))
            with out.when(tirx.EQ(seen, assumed)):
                out.emit(tirx.Break())
        return reinterpret(cast(seen >> shift, narrow), dtype_of(value))
