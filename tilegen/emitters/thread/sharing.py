"""The instructions by which blocks share work: partial sums, and a queue of tiles."""

from __future__ import annotations

from collections.abc import Iterator

from tvm import tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.barriers import fence_proxy
from tilegen.emitters.builder import FULL_WARP, Builder
from tilegen.emitters.scalars import reinterpret
from tilegen.emitters.storage import VECTOR_BITS, Registers, address_of, memory_of, power_dividing
from tilegen.emitters.thread.atomics import Atomic
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.expr import TRUE, Expr, cast, const, constant, dtype_of
from tilegen.ir.nodes import Intrinsic, Region

#: What a reader of the queue gets when cluster launch control has no more tiles.
NO_TILE = 2**31 - 1
_ANSWER_BYTES = 16


def _vectors(out: Builder, row: Region, count: int) -> Iterator[tuple[int, Registers, Expr]]:
    """For each vector of a thread's first `count` registers: its first, room for it, its address.

    Neighbouring threads' vectors are neighbours in the row, whatever the fragment's layout.
    """
    dtype, threads = row.buffer.dtype, out.team.count
    width = power_dividing(VECTOR_BITS // packed_bits(dtype), row.extents[1] // threads)
    size = width * packed_bits(dtype) // 8
    start = out.let(address_of(out, row) + cast((out.thread - out.team.start) * size, "int64"))
    for first in range(0, count, width):
        yield first, Registers(out, "part", dtype, width), start + first // width * size * threads


def store_registers(out: Builder, stmt: Intrinsic, fragment: Region, row: Region) -> None:
    own = out.storage[fragment.buffer]
    for first, vector, address in _vectors(out, row, own.count):
        for n in range(vector.count):
            vector.set(n, own.get(first + n))
        memory_of(out, row).store_vector(vector, address, TRUE)


def load_registers(out: Builder, stmt: Intrinsic, array: Region, row: Region, test: Expr) -> None:
    """The zeros end the life of the array's last values."""
    buffer = array.buffer
    with out.when(test):
        for first, vector, address in _vectors(out, row, buffer.size):
            memory_of(out, row).load_vector(vector, address, TRUE)
            for n in range(vector.count):
                out.assign(buffer.load([first + n]), vector.get(n))
    with out.otherwise():
        for n in range(buffer.size):
            out.assign(buffer.load([n]), const(0, buffer.dtype))


def add_registers(
    out: Builder, stmt: Intrinsic, fragment: Region, row: Region, array: Region | None = None
) -> None:
    own, loaded = out.storage[fragment.buffer], array.buffer.size if array else 0
    for first, vector, address in _vectors(out, row, own.count):
        if array and first < loaded:
            terms = [array.buffer.load([first + n]) for n in range(vector.count)]
        else:
            memory_of(out, row).load_vector(vector, address, TRUE)
            terms = vector.words()
        for n, term in enumerate(terms, first):
            own.set(n, _sum(own.get(n), term))


def _sum(a: Expr, b: Expr) -> Expr:
    """A part of an integer sum may wrap where the whole does not."""
    if dtype_of(a) != "int32":
        return tirx.Add(a, b)
    return reinterpret(tirx.Add(reinterpret(a, "uint32"), reinterpret(b, "uint32")), "int32")


def request_tile(
    out: Builder,
    stmt: Intrinsic,
    slot: Region,
    full: Region,
    empty: Region,
    parity: Expr,
    counter: Region | None = None,
) -> None:
    """Put the counter's next number in the slot. With no counter, ask cluster launch control."""
    with out.elected():
        place, filled = (Address(address_of(out, region)) for region in (slot, full))
        out.wait_barrier(address_of(out, empty), parity ^ 1)
        if counter:
            ticket = Atomic(out, counter, "relaxed").update("add", const(1), returns=True)
            out.ptx("st.shared.b32", place, ticket)
            out.ptx("mbarrier.arrive.shared::cta.b64", "_", filled)
        else:
            out.ptx("mbarrier.arrive.expect_tx.shared::cta.b64", "_", filled, _ANSWER_BYTES)
            signal = "mbarrier::complete_tx::bytes"
            out.ptx(
                f"clusterlaunchcontrol.try_cancel.async.shared::cta.{signal}.b128", place, filled
            )


def receive_tile(
    out: Builder,
    stmt: Intrinsic,
    slot: Region,
    full: Region,
    empty: Region,
    parity: Expr,
    is_answer: Expr,
) -> Expr:
    """A single thread frees the slot with one arrival; any other role has one for each warp."""
    code, query = "ld.shared.b32", "clusterlaunchcontrol.query_cancel"
    if constant(is_answer):
        code = (
            "{{ .reg .b128 answer; .reg .pred p; ld.shared.b128 answer, {1}; "
            f"{query}.is_canceled.pred.b128 p, answer; mov.b32 {{0}}, {NO_TILE}; "
            f"@p {query}.get_first_ctaid::x.b32.b128 {{0}}, answer; }}}}"
        )
    out.wait_barrier(address_of(out, full), parity)
    number = out.let(out.value(code, "int32", Address(address_of(out, slot)), pure=False), "next")
    if constant(is_answer):
        fence_proxy(out)  # The next answer must not overtake this read.
    arrives = TRUE
    if out.team.count > 1:
        # After a shuffle, ptxas knows that all the lanes have the same tile.
        number, arrives = out.let(out.shuffle("idx", number, const(0)), "next"), out.lane < 1
        out.ptx("bar.warp.sync", FULL_WARP)
    out.ptx("mbarrier.arrive.shared::cta.b64", "_", Address(address_of(out, empty)), guard=arrives)
    return number
