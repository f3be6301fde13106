"""Storage in which a 6-bit float takes six bits, and so may straddle bytes. See `Buffer.packed`."""

from __future__ import annotations

from collections.abc import Sequence

from tilegen.emitters.asm import Address
from tilegen.emitters.builder import Builder
from tilegen.emitters.scalars import reinterpret
from tilegen.emitters.storage import GlobalTensor, Registers, SharedTile
from tilegen.errors import CompileError
from tilegen.ir.expr import Expr, cast, const
from tilegen.ir.nodes import Buffer
from tilegen.layout.shared import PADDED_RUN


def _word(value: int) -> Expr:
    return const(value, "uint32")


class PackedTensor(GlobalTensor):
    """It is meant for TMA. Threads read it an element at a time."""

    def __init__(self, out: Builder, buffer: Buffer, base: Expr, *, written: bool) -> None:
        super().__init__(out, buffer, base, written=written)
        self.bits = 6

    def load(self, indices: Sequence[Expr]) -> Expr:
        out, guard = self._out, self.guard(indices)
        bit = cast(self.offset(indices), "int64") * 6
        opcode, pure = f"{self._load_opcode}.b8", self.constant
        low, high = (
            out.value(opcode, "uint8", Address(self.base + at // 8), guard=guard, pure=pure)
            for at in (bit, bit + 5)
        )
        both = cast(low, "uint32") | cast(high, "uint32") << _word(8)
        code = both >> cast(bit % 8, "uint32") & _word(63)
        return reinterpret(cast(code, "uint8"), self.buffer.dtype)

    def address(self, indices: Sequence[Expr]) -> Expr:
        raise CompileError(
            f"the elements of {self.buffer.name} share bytes, so they can only be read\n"
            "Write to the tensor that it is a view of.",
            self._out.span,
        )


class PackedTile(SharedTile):
    """An operand that only tensor cores read. Addresses are as if each element had a byte."""

    def store(self, indices: Sequence[Expr], value: Expr) -> None:
        raise AssertionError(f"{self.buffer.name} is stored in runs of {PADDED_RUN}")

    def store_vector(self, registers: Registers, address: Expr, guard: Expr) -> None:
        assert registers.count == PADDED_RUN
        out = self._out
        a, b, c, d = (out.let(_squeezed(out, word)) for word in registers.words())
        joins = (a, b, 0x4210), (b, c, 0x5421), (c, d, 0x6542)
        words = [out.value("prmt.b32", "uint32", *join) for join in joins]
        out.ptx("st.shared.v4.b32", Address(address), [*words, words[-1]], guard=guard)


def _squeezed(out: Builder, word: Expr) -> Expr:
    """The low six bits of each byte, side by side in the low three bytes."""

    def merged(low: Expr, high: Expr, mask: int) -> Expr:
        """The bits of `mask` come from `low`, and all others from `high`."""
        return out.let(out.value("lop3.b32", "uint32", low, high, mask, 0xE4))

    word = out.let(word)
    pairs = merged(word, word >> _word(2), 0x003F003F)
    return merged(pairs, pairs >> _word(4), 0x00000FFF)
