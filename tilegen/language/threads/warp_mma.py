"""One `mma.sync` or `ldmatrix` on a thread's private arrays, with TileLang's signatures."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from tilegen.hardware.atoms import MmaSyncAtom, mma_sync_atoms
from tilegen.hardware.dtypes import DTYPES, NIBBLE_INTEGERS
from tilegen.hardware.targets import TARGETS, WARP_THREADS
from tilegen.language.constructs.buffers import Buffer
from tilegen.language.threads.extern import pointed_at
from tilegen.language.threads.inline_ptx import one_of, since
from tilegen.language.threads.warp import by_warp, ldmatrix
from tilegen.language.tracing.indices import Index, integer, static, unrolled
from tilegen.language.tracing.scalars import index_to_coordinates, reinterpret
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import Value, convert

#: The names by which `ptx_mma` knows the dtypes.
ABBREVIATIONS = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    **{name: name for name in ("int4", "uint4", "int8", "uint8", "int32")},
}
_DTYPES = {short: name for name, short in ABBREVIATIONS.items()} | {"tf32": "float32"}
_WORD_BITS = 32


class _Registers:
    """`count` registers' worth of `dtype` in a private array, from `offset` past `start` on.

    The array has that dtype. Or it packs narrower elements, in words or, for 4-bit ones, in bytes.
    """

    def __init__(self, start: Any, offset: Any, dtype: str, count: int, what: str) -> None:
        box = pointed_at(start, what)
        self.array: Buffer = box.buffer
        if (scope := self.array.scope()) != "local":
            refuse(
                f"{what} must be in local memory, but {self.array} is in {scope} memory",
                "Use T.alloc_local. For fragments, use the macros of TensorCoreIntrinEmitter.",
            )
        carriers = [dtype, *("int8", "uint8") * (dtype in NIBBLE_INTEGERS)]
        carriers += ("int32", "uint32") * (DTYPES[dtype].bits < _WORD_BITS)
        if box.dtype not in carriers:
            refuse(
                f"{what} holds {dtype}, but is {self.array}",
                f"Allocate it as {' or '.join(carriers)}.",
            )
        self.bits, self.count = box.dtype.bits, count
        self.per_word = max(_WORD_BITS // self.bits, 1)
        steps = zip(box.starts, self.array.strides, strict=True)
        first = sum(at * stride for at, stride in steps) + integer(offset, f"the index of {what}")
        self.first, needed = unrolled(first, what), count * self.per_word
        known = self.first if isinstance(self.first, int) else 0
        if not 0 <= known <= self.array.node.size - needed:
            refuse(
                f"{what} takes {needed} elements from {self.first} on, which {self.array} lacks",
                "Check the instruction's shape and the index against the allocation.",
            )

    def _places(self, word: int) -> list[Sequence[Index]]:
        first = self.first + word * self.per_word
        return [index_to_coordinates(first + i, self.array.shape) for i in range(self.per_word)]

    def _packed(self, word: int) -> Value:
        values = [self.array.load(place) for place in self._places(word)]
        if self.per_word == 1:
            return values[0]
        codes = (convert(reinterpret(x, f"uint{self.bits}"), "uint32") for x in values)
        shifted: list[Value] = [code << i * self.bits for i, code in enumerate(codes)]
        return reduce(or_, shifted)

    def read(self) -> list[Value]:
        return [self._packed(word) for word in range(self.count)]

    def write(self, words: Sequence[Value]) -> None:
        for number, word in enumerate(words):
            for i, place in enumerate(self._places(number)):
                is_whole = self.per_word == 1
                code = word if is_whole else convert(word >> i * self.bits, f"uint{self.bits}")
                self.array.store(place, reinterpret(code, self.array.dtype))


def ptx_ldmatrix(trans: Any, num: Any, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """`T.ldmatrix` of `num` matrices, into a private array from the element that is named on."""
    row = pointed_at(src_access_ptr, "the source of T.ptx_ldmatrix")
    if row.dtype.bits not in (4, 8, 16, _WORD_BITS):
        refuse(f"T.ptx_ldmatrix cannot load {row.buffer}", "Use elements of 4, 8, 16 or 32 bits.")
    count = static(num, "the number of matrices of T.ptx_ldmatrix")
    words = ldmatrix(row, count, bool(static(trans, "`trans` of T.ptx_ldmatrix")))
    _Registers(dst_access_ptr, 0, row.dtype, count, "the target of T.ptx_ldmatrix").write(words)


def _atom(shape: str, names: Sequence[str]) -> MmaSyncAtom:
    a, b, d = (
        name if name in ABBREVIATIONS else _DTYPES[one_of(name, _DTYPES, "a dtype of T.ptx_mma")]
        for name in map(str, names)
    )
    typed = [atom for atom in mma_sync_atoms() if (atom.a, atom.b, atom.kind) == (a, b, None)]
    shapes = {f"m{atom.m}n{atom.n}k{atom.k}": atom for atom in typed if atom.d == d}
    if not shapes:
        sums = " or ".join(sorted({atom.d for atom in typed}))
        refuse(
            f"mma.sync cannot multiply {a} by {b} into {d}",
            f"Accumulate in {sums}." if sums else "Give A and B one dtype, other than int32.",
        )
    return shapes[one_of(shape, shapes, f"the shape of T.ptx_mma for {a}")]


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: Any,
    a_index: Any,
    multiplicand_b: Any,
    b_index: Any,
    accumulator: Any,
    c_index: Any,
    saturate: Any,
    operator: str | None = None,
) -> None:
    """`C += A @ B` by one `mma.sync`, on each array from its index on. `dtype` is not read."""
    atom, saturates = _atom(shape, (A_dtype, B_dtype, C_dtype)), static(saturate, "`saturate`")
    if (A_layout, B_layout) != ("row", "col"):
        refuse(f"{shape} cannot be {A_layout!r}, {B_layout!r}", 'Its layouts are "row", "col".')
    if operator is not None:
        refuse("`operator` is for 1-bit operands, which tilegen lacks", "Leave it out.")
    if saturates and atom.d != "int32":
        refuse(f"a sum of {atom.d} cannot saturate", "Pass False for `saturate`.")

    def held(letter: str, array: Any, index: Any, name: str, elements: int) -> _Registers:
        count = elements // WARP_THREADS // max(_WORD_BITS // DTYPES[name].bits, 1)
        return _Registers(array, index, name, count, f"{letter} of T.ptx_mma")

    a = held("A", multiplicand_a, a_index, atom.a, atom.m * atom.k).read()
    b = held("B", multiplicand_b, b_index, atom.b, atom.n * atom.k).read()
    c = held("C", accumulator, c_index, atom.d, atom.m * atom.n)
    if atom.a == "float32":
        a, b = ([reinterpret(x, "uint32") for x in words] for words in (a, b))
    before, count = c.read(), c.count
    opcode = atom.ptx.replace(".row.col", ".row.col" + ".satfinite" * bool(saturates))
    results = ", ".join(f"${n}" for n in range(count))
    code = f"{opcode} {{{results}}}, ${count}, ${count + 1}, ${count + 2}"
    what, types = f"T.ptx_mma of {shape} and {atom.a}", [word.dtype for word in before]
    targets = since(TARGETS[atom.least_target].capability)
    c.write(by_warp(what, code, a, b, before, returns=types, targets=targets))
