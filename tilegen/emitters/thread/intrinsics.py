"""Emits the thread-level operations of `tilegen.ir.intrinsics`, apart from block barriers."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from tvm import tirx

from tilegen.emitters.asm import Address, Out, c_type, storage_dtype
from tilegen.emitters.barriers import (
    cluster_rank,
    commit_mmas,
    expect_bytes,
    fence_proxy,
    in_block,
    sync_cluster,
)
from tilegen.emitters.builder import FULL_WARP, Builder
from tilegen.emitters.copy.cp_async import copy_async
from tilegen.emitters.copy.tmem import TensorTile, copy_chunk
from tilegen.emitters.scalars import NARROW_FLOATS, reinterpret
from tilegen.emitters.storage import GlobalTensor, SharedTile, address_of, memory_of
from tilegen.emitters.thread import sharing
from tilegen.emitters.thread.atomics import Atomic
from tilegen.emitters.thread.shuffles import shuffle
from tilegen.errors import CompileError
from tilegen.ir.expr import Expr, cast, const, constant, dtype_of
from tilegen.ir.nodes import Intrinsic, Region
from tilegen.layout.algebra import corner
from tilegen.layout.core import Layout
from tilegen.layout.tmem import tmem_columns

#: What CUDA code of the author's calls the narrow floats.
_CUDA_TYPES = {"float16": "half", "bfloat16": "nv_bfloat16"}
#: What one `tcgen05.cp.32x128b.warpx4` reads and fills (PTX ISA 9.7.16.9.2).
_CHUNK_BYTES, _CHUNK_COLUMNS = 512, 4

#: The intrinsics that are one instruction: its opcode, and any operands before the author's.
_INSTRUCTIONS = {
    "named_arrive": ["bar.arrive"],
    "sync_warp": ["bar.warp.sync", FULL_WARP],
    "mbarrier_arrive_expect": ["mbarrier.arrive.expect_tx.shared::cta.b64", "_"],
    "cp_async_commit": ["cp.async.commit_group"],
    "cp_async_arrive": ["cp.async.mbarrier.arrive.noinc.shared::cta.b64"],
    "clc_try_cancel": [
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
        ".multicast::cluster::all.b128"
    ],
}

Handler = Callable[..., "Expr | None"]
_HANDLERS: dict[str, Handler] = {
    "store_registers": sharing.store_registers,
    "add_registers": sharing.add_registers,
    "load_registers": sharing.load_registers,
    "request_tile": sharing.request_tile,
    "receive_tile": sharing.receive_tile,
}


def _handles(function: Handler) -> Handler:
    """Make `_name` the emitter of the intrinsic `name`."""
    _HANDLERS[function.__name__.removeprefix("_")] = function
    return function


def emit_intrinsic(out: Builder, stmt: Intrinsic) -> None:
    result = _HANDLERS.get(stmt.name, _instruction)(out, stmt, *stmt.args)
    if stmt.result is not None:
        out.bind(stmt.result, cast(result, dtype_of(stmt.result)))


def _instruction(out: Builder, stmt: Intrinsic, *args: Expr | Region) -> None:
    given = [
        Address(address_of(out, x)) if isinstance(x, Region) else cast(x, "int32") for x in args
    ]
    out.ptx(*_INSTRUCTIONS[stmt.name], *given)


def _literal(stmt: Intrinsic, value: Expr, what: str) -> int:
    if (known := constant(value)) is None:
        raise CompileError(f"{what} is not known until run time\nGive a Python integer.", stmt.span)
    return known


def c_string(text: str) -> str:
    """Text with C's escapes, because TVM prints a string between quotes as it is."""
    plain = frozenset(range(32, 127)) - set(b'"\\?')
    return "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode())


@_handles
def _atomic(out: Builder, stmt: Intrinsic, op: str, order: str, place: Region, value: Expr) -> Any:
    if place.buffer.scope == "local":
        raise CompileError(
            f"{place.buffer.name} is private to each thread, so an atomic has no meaning\nUse +=.",
            stmt.span,
        )
    value = cast(value, place.buffer.dtype)
    return Atomic(out, place, order).update(op, value, returns=stmt.result is not None)


@_handles
def _atomic_load(out: Builder, stmt: Intrinsic, order: str, place: Region) -> Expr:
    return Atomic(out, place, order).load()


@_handles
def _atomic_store(out: Builder, stmt: Intrinsic, order: str, place: Region, value: Expr) -> None:
    Atomic(out, place, order).store(cast(value, place.buffer.dtype))


@_handles
def _print(out: Builder, stmt: Intrinsic, text: str, *values: Expr) -> None:
    widened = [cast(v, "float32") if dtype_of(v) in NARROW_FLOATS else v for v in values]
    out.evaluate(tirx.call_extern("void", "printf", c_string(text), *widened))


@_handles
def _assert(out: Builder, stmt: Intrinsic, message: str, condition: Expr) -> None:
    file, _, line = str(stmt.span or ":0").rpartition(":")
    with out.when(tirx.Not(condition)):
        words = c_string(message), c_string(file), int(line), "", 1
        out.evaluate(tirx.call_extern("void", "__assertfail", *words))


@_handles
def _assume(out: Builder, stmt: Intrinsic, condition: Expr) -> None:
    """Emits nothing. The compiler uses only assumptions that each launch can check."""


def _cuda_argument(out: Builder, arg: Expr | Region | str) -> Expr:
    """A value or a generic pointer, in the type that CUDA code has for it."""
    if isinstance(arg, str):
        return c_string(arg)
    dtype = arg.buffer.dtype if isinstance(arg, Region) else dtype_of(arg)
    typed = _CUDA_TYPES.get(dtype, c_type(dtype))
    if not isinstance(arg, Region):
        recast = dtype in _CUDA_TYPES
        return tirx.call_extern(dtype, f"tg_bit_cast<{typed}>", arg) if recast else arg
    memory = out.storage.get(arg.buffer)
    if memory is None:
        pointer = tirx.address_of(arg.buffer.load(arg.starts))
    elif isinstance(memory, GlobalTensor):
        memory.rely_on_alignment(16)
        pointer = memory.address(arg.starts)
    elif isinstance(memory, SharedTile):
        pointer = tirx.call_extern("int64", "__cvta_shared_to_generic", memory.address(arg.starts))
    else:
        pointer = memory.pointer(arg.starts)
    return tirx.call_extern("int64", f"({typed}*)", pointer)


@_handles
def _extern(out: Builder, stmt: Intrinsic, name: str, *args: Expr | Region) -> Expr | None:
    arguments = [_cuda_argument(out, arg) for arg in args]
    if stmt.result is None:
        out.evaluate(tirx.call_extern("void", name, *arguments))
        return None
    dtype = dtype_of(stmt.result)
    result = tirx.call_extern(storage_dtype(dtype), name, *arguments)
    if dtype in NARROW_FLOATS:
        result = tirx.call_extern(storage_dtype(dtype), f"tg_bit_cast<{c_type(dtype)}>", result)
    return reinterpret(result, dtype)


@_handles
def _shuffle(
    out: Builder, stmt: Intrinsic, mode: str, value: Expr, lane: Expr, width: Expr
) -> Expr:
    return shuffle(out, mode, value, cast(lane, "int32"), cast(width, "int32"))


@_handles
def _sync_threads(
    out: Builder,
    stmt: Intrinsic,
    number: Expr,
    count: Expr | None = None,
    finished: Expr | None = None,
) -> None:
    """A role that has `finished` goes on arriving until all the others have too."""
    operands = (
        cast(number, "int32"),
        const(out.team.count) if count is None else cast(count, "int32"),
    )
    if finished is None:
        out.ptx("bar.sync", *operands)
        return
    vote = "bar.red.and.pred all, {0}, {1}, {2};"
    code = f"again: {vote} @!all bra again;" if constant(finished) else vote
    out.ptx(f"{{{{ .reg .pred all; {code} }}}}", *operands, finished)


@_handles
def _sync_cluster(out: Builder, stmt: Intrinsic) -> None:
    sync_cluster(out)


@_handles
def _cluster_rank(out: Builder, stmt: Intrinsic) -> Expr:
    return cluster_rank(out)


@_handles
def _mbarrier_arrive(
    out: Builder, stmt: Intrinsic, barrier: Region, rank: Expr | None = None
) -> None:
    address = address_of(out, barrier)
    if rank is None:
        out.ptx("mbarrier.arrive.shared::cta.b64", "_", Address(address))
    else:
        opcode = "mbarrier.arrive.release.cluster.shared::cluster.b64"
        out.ptx(opcode, "_", Address(in_block(out, address, rank)))


@_handles
def _mbarrier_expect(out: Builder, stmt: Intrinsic, barrier: Region, size: Expr) -> None:
    expect_bytes(out, address_of(out, barrier), cast(size, "int32"))


@_handles
def _mbarrier_wait(out: Builder, stmt: Intrinsic, barrier: Region, parity: Expr) -> None:
    cluster = barrier.buffer in out.publishing_barriers
    out.wait_barrier(address_of(out, barrier), cast(parity, "int32") % 2, cluster=cluster)


@_handles
def _fence_proxy_async(out: Builder, stmt: Intrinsic) -> None:
    fence_proxy(out)


@_handles
def _cp_async(
    out: Builder, stmt: Intrinsic, dst: Region, src: Region, size: Expr, wanted: Expr
) -> None:
    source = memory_of(out, src)
    count = 8 * _literal(stmt, size, "the size of a cp.async") // source.bits
    copy_async(out, address_of(out, dst), source, src.starts, count, wanted)


@_handles
def _cp_async_wait(out: Builder, stmt: Intrinsic, pending: Expr) -> None:
    out.ptx("cp.async.wait_group", _literal(stmt, pending, "the number of groups"))


@_handles
def _bulk_wait(out: Builder, stmt: Intrinsic, pending: Expr, reads_only: Expr) -> None:
    opcode = "cp.async.bulk.wait_group" + ".read" * _literal(stmt, reads_only, "`read`")
    out.ptx(opcode, _literal(stmt, pending, "the number of groups"))


@_handles
def _wgmma_wait(out: Builder, stmt: Intrinsic, pending: Expr) -> None:
    out.ptx("wgmma.wait_group.sync.aligned", _literal(stmt, pending, "the number of groups"))


def set_registers(out: Builder, count: int, *, more: bool) -> None:
    out.ptx(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32", count)


@_handles
def _set_max_nreg(out: Builder, stmt: Intrinsic, count: Expr, more: Expr) -> None:
    registers = _literal(stmt, count, "the number of registers")
    if registers not in range(24, 257, 8) or out.team.start % 128 or out.team.count % 128:
        raise CompileError(
            f"{out.team} cannot be given {registers} registers each\n"
            "Whole warpgroups take a multiple of 8, from 24 to 256.",
            stmt.span,
        )
    set_registers(out, registers, more=bool(_literal(stmt, more, "`is_inc`")))


@_handles
def _tcgen05_commit(out: Builder, stmt: Intrinsic, barrier: Region, pair: Expr) -> None:
    with out.elected():
        commit_mmas(out, address_of(out, barrier), both_blocks=bool(constant(pair)))


def _chunks(out: Builder, stmt: Intrinsic, words: Region) -> list[Expr]:
    """The address of each chunk of a region of scales."""
    tile = out.storage[words.buffer]
    count = prod(words.extents)
    first = next((dim for dim, extent in enumerate(words.extents) if extent > 1), 0)
    whole_rows = words.extents[first + 1 :] == words.buffer.shape[first + 1 :]
    aligned = out.facts.divides(128 // tile.bits, tile.offset(words.starts))
    if not (whole_rows and aligned) or tile.layout != Layout.dense(tile.layout.shape):
        raise CompileError(
            f"these scales in {words.buffer.name} are not one run of bytes from a multiple of 16\n"
            "Slice only the leading dimensions of the tile, and give it no layout.",
            stmt.span,
        )
    start = out.let(tile.address(words.starts), "scales")
    return [start + step for step in range(0, count * tile.bits // 8, _CHUNK_BYTES)]


@_handles
def _tcgen05_copy_scales(
    out: Builder, stmt: Intrinsic, words: Region, tile: Region, column: Expr, pair: Expr
) -> None:
    storage, chunks = out.storage[tile.buffer], _chunks(out, stmt, words)
    assert isinstance(storage, TensorTile)
    room = tmem_columns(corner(storage.layout, tile.extents), storage.bits)
    needed = max(out.facts.bounds(column)[0], 0) + _CHUNK_COLUMNS * len(chunks)
    if needed > room:
        raise CompileError(
            f"these scales need {needed} columns of {tile.buffer.name}, which has {room}\n"
            f"Allocate {_CHUNK_COLUMNS} columns for each {_CHUNK_BYTES} bytes.",
            stmt.span,
        )
    if bool(constant(pair)) != (out.cta_group == 2):
        raise CompileError(
            "this copy and the kernel's MMAs differ in use_2cta\nGive them all the same.", stmt.span
        )
    first = storage.address(tile.starts) + cast(column, "int32")
    with out.elected():
        out.ptx("tcgen05.fence::after_thread_sync")
        for number, chunk in enumerate(chunks):
            copy_chunk(out, first + _CHUNK_COLUMNS * number, chunk // 16 % (1 << 14))


@_handles
def _transpose_scales(out: Builder, stmt: Intrinsic, words: Region) -> None:
    """Word `32 * i + lane` of each chunk goes to `4 * lane + i`."""
    if out.team.count == 1:
        raise CompileError("one thread cannot transpose scales\nLet a whole warp.", stmt.span)
    with out.when(tirx.EQ(out.warp, const(0))):
        for chunk in _chunks(out, stmt, words):
            held = out.array("scales", 4, "uint32")
            for i, word in enumerate(held):
                out.ptx("ld.shared.b32", Out(word), Address(chunk + 4 * (32 * i + out.lane)))
            out.ptx("bar.warp.sync", FULL_WARP)
            out.ptx("st.shared.v4.b32", Address(chunk + 16 * out.lane), held)


def _query(out: Builder, answer: Region, question: str) -> Expr:
    """Decode the answer to a `try_cancel`.

    The fence keeps the next answer, which is written asynchronously, behind this read.
    """
    read = "ld.shared.b128 answer, {1}; fence.proxy.async.shared::cta"
    code = f"{{{{ .reg .b128 answer; .reg .pred p; {read}; {question}; }}}}"
    return out.value(code, "int32", Address(address_of(out, answer)), pure=False)


@_handles
def _clc_is_canceled(out: Builder, stmt: Intrinsic, answer: Region) -> Expr:
    test = "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer"
    return _query(out, answer, f"{test}; selp.u32 {{0}}, 1, 0, p")


@_handles
def _clc_first_block(out: Builder, stmt: Intrinsic, answer: Region) -> Expr:
    return _query(
        out, answer, "clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 {0}, answer"
    )
