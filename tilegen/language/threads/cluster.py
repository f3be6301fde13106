"""Thread-level instructions, each a thin wrapper over inline PTX. docs/primitives.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from math import prod
from typing import Any

from tilegen.hardware.targets import WARP_THREADS
from tilegen.language.constructs.buffers import Box, as_box
from tilegen.language.threads.inline_ptx import Place, barrier, instruction, place, since
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import cooperative, current_kernel, refuse
from tilegen.language.tracing.values import Value, convert, scalar, type_of

SCOPES = ("cta", "cluster", "gpu", "sys")
_ALL_LANES = "0xffffffff"
_MATRIX_ROW_BITS = 128
#: Makes `peer` the address `$0` in the block whose rank is `$1`.
IN_PEER = ".reg .b32 peer; mapa.shared::cluster.u32 peer, ${0}, ${1}; "


def one_of(choice: Any, options: Collection[Any], what: str) -> Any:
    if isinstance(choice, Value | list) or choice not in options:
        refuse(f"{what} cannot be {choice!r}", f"Use one of {', '.join(map(str, options))}.")
    return choice


def cluster_rank(rank: Any) -> Value:
    blocks, number = prod(current_kernel("a rank").cluster), integer(rank, "`rank`")
    if isinstance(number, int) and not 0 <= number < blocks:
        refuse(f"rank is {number}, but the cluster has {blocks} blocks", "Set cluster_dims.")
    return convert(number, "int32")


def _by_warp(what: str, code: str, *operands: Any, **options: Any) -> list[Value]:
    cooperative(what)
    if (threads := prod(current_kernel(what).threads)) % WARP_THREADS:
        refuse(f"{what} needs whole warps, not {threads} threads", "Launch a multiple of 32.")
    return instruction(what, code, *operands, **options)


# Warps


def _vote(name: str, mode: str, dtype: str) -> Callable[[Any], Any]:
    def function(predicate: Any) -> Any:
        code = f"vote.sync.{mode} $0, $1, {_ALL_LANES}"
        return _by_warp(f"T.{name}", code, convert(predicate, "bool"), returns=[dtype])[0]

    return function


any_sync = _vote("any_sync", "any.pred", "bool")
all_sync = _vote("all_sync", "all.pred", "bool")
uniform_sync = _vote("uniform_sync", "uni.pred", "bool")
ballot_sync = _vote("ballot_sync", "ballot.b32", "uint32")


def match_any_sync(value: Any) -> Any:
    """The mask of the lanes that hold the same bits as this one."""
    value = convert(value, type_of(scalar(value)))
    bits = one_of(value.dtype.bits, (32, 64), "the width of T.match_any_sync")
    code = f"match.any.sync.b{bits} $0, $1, {_ALL_LANES}"
    return _by_warp("T.match_any_sync", code, value, returns=["uint32"])[0]


def elect_sync() -> Any:
    """True in one lane of the warp, always the same."""
    code = f"elect.sync _|$0, {_ALL_LANES}"
    return _by_warp("T.elect_sync", code, returns=["bool"], targets=since(90))[0]


def redux(operation: str, value: Any) -> Any:
    """The reduction of a 32-bit value over the warp, in one instruction."""
    one_of(operation, ("add", "min", "max", "and", "or", "xor"), "the operation of T.redux")
    types = {"int32": "s32", "uint32": "u32"}
    if operation in ("min", "max"):
        types["float32"] = "f32"
    dtype = one_of(type_of(scalar(value)), types, f"the type of T.redux with {operation}")
    kind = "b32" if operation in ("and", "or", "xor") else types[dtype]
    targets = ("sm_100a", "sm_103a") if kind == "f32" else since(80)
    code = f"redux.sync.{operation}.{kind} $0, $1, {_ALL_LANES}"
    what = f"T.redux of {dtype}"
    return _by_warp(what, code, convert(value, dtype), returns=[dtype], targets=targets)[0]


def _matrix_row(start: Any, role: str, what: str) -> Place:
    box = as_box(start, f"the row of {what}")
    extents = (*(1,) * (len(box.starts) - 1), _MATRIX_ROW_BITS // box.dtype.bits)
    return place(Box(box.buffer, box.starts, extents, ()), role, f"the row of {what}", "shared")


def _matrix_shape(count: Any, trans: bool, what: str) -> str:
    one_of(count, (1, 2, 4), f"the number of matrices of {what}")
    return f"sync.aligned.m8n8.x{count}{'.trans' * bool(trans)}.shared.b16"


# Other lanes touch the row that a lane names, which the compiler's barriers do not foresee.
_MEET = f"bar.warp.sync {_ALL_LANES}"


def ldmatrix(row: Any, count: int = 4, trans: bool = False) -> list[Any]:
    """A uint32 of each of `count` 8 x 8 matrices. Lane 8m + r names the start of m's row r."""
    shape = _matrix_shape(count, trans, "T.ldmatrix")
    results = ", ".join(f"${n}" for n in range(count))
    code = f"{_MEET}; ldmatrix.{shape} {{{results}}}, [${count}]; {_MEET}"
    start = _matrix_row(row, "r", "T.ldmatrix")
    return _by_warp("T.ldmatrix", code, start, returns=["uint32"] * count)


def stmatrix(row: Any, words: list[Any], trans: bool = False) -> None:
    """The reverse of `ldmatrix`."""
    code = f"{_MEET}; stmatrix.{_matrix_shape(len(words), trans, 'T.stmatrix')} [$0], $1; {_MEET}"
    for word in words:
        one_of(type_of(scalar(word)), ("uint32", "int32"), "the type of a word of T.stmatrix")
    start, data = _matrix_row(row, "w", "T.stmatrix"), [convert(word, "uint32") for word in words]
    _by_warp("T.stmatrix", code, start, data, targets=since(90))


# Fences, clusters and grids

#: PTX ISA, "membar/fence".
_PROXY_FENCES = {
    "async": "fence.proxy.async",
    "async.global": "fence.proxy.async.global",
    "async.shared": "fence.proxy.async.shared::cta",
    "mbarrier_init": "fence.mbarrier_init.release.cluster",
}


def scope_targets(scope: str, what: str) -> tuple[str, ...]:
    return since(90 if one_of(scope, SCOPES, f"the scope of {what}") == "cluster" else 80)


def fence(scope: str = "gpu", order: str = "acq_rel") -> None:
    """Order this thread's accesses, as seen by the threads of `scope`."""
    targets = scope_targets(scope, "T.fence")
    code = f"fence.{one_of(order, ('acq_rel', 'sc'), 'the order of T.fence')}.{scope}"
    instruction(f"T.fence of a {scope}", code, kind="atomic_ordering", targets=targets)


def fence_proxy(kind: str = "async") -> None:
    """Order this thread's accesses with those of copy engines and tensor cores."""
    code = _PROXY_FENCES[one_of(kind, _PROXY_FENCES, "the kind of T.fence_proxy")]
    instruction("T.fence_proxy", code, kind="atomic_ordering", targets=since(90))


def _handshake(what: str, code: str, *operands: Any, lowest: int = 90, **options: Any) -> Any:
    values = instruction(what, code, *operands, kind="handshake", targets=since(lowest), **options)
    return values[0] if values else None


def cluster_arrive(relaxed: bool = False) -> None:
    """The first half of `T.cluster_sync`. Unless `relaxed`, it releases this thread's writes."""
    cooperative("T.cluster_arrive")
    _handshake("T.cluster_arrive", "barrier.cluster.arrive" + ".relaxed" * bool(relaxed))


def cluster_wait() -> None:
    cooperative("T.cluster_wait")
    _handshake("T.cluster_wait", "barrier.cluster.wait")


def _remote_element(element: Any, role: str, what: str) -> tuple[Place, Box]:
    box = as_box(element, f"the place of {what}")
    if box.dims or box.dtype.bits < 8 or box.dtype == "bool":
        refuse(f"{what} moves one number of whole bytes, not {box}", "Index or view the tile.")
    return place(element, role, f"the place of {what}", "shared"), box


def cluster_load(element: Any, rank: Any) -> Any:
    """An element of a shared tile, from block `rank` of the cluster."""
    where, box = _remote_element(element, "r", "T.cluster_load")
    code = IN_PEER.format(1, 2) + f"ld.shared::cluster.b{box.dtype.bits} $0, [peer]"
    return _handshake("T.cluster_load", code, where, cluster_rank(rank), returns=[box.dtype])


def cluster_store(element: Any, value: Any, rank: Any, mbarrier: Any = None) -> None:
    """Store in block `rank`. With `mbarrier`, the bytes count on that block's copy of it."""
    what = "T.cluster_store"
    where, box = _remote_element(element, "w", what)
    operands, code = [where, cluster_rank(rank), convert(value, box.dtype)], IN_PEER.format(0, 1)
    if mbarrier is None:
        code += f"st.shared::cluster.b{box.dtype.bits} [peer], $2"
    else:
        bits = one_of(box.dtype.bits, (32, 64), f"the width of {what} with an mbarrier")
        operands.append(barrier(mbarrier, what))
        code += (
            ".reg .b32 done; mapa.shared::cluster.u32 done, $3, $1; "
            f"st.async.shared::cluster.mbarrier::complete_tx::bytes.b{bits} [peer], $2, [done]"
        )
    _handshake(what, code, *operands)


def pdl_trigger() -> None:
    """Let the stream's next kernel start, if it calls `T.pdl_sync`."""
    instruction("T.pdl_trigger", "griddepcontrol.launch_dependents", targets=since(90))


def pdl_sync() -> None:
    """Wait for the stream's earlier kernels. A kernel that calls this may start before they end."""
    instruction("T.pdl_sync", "griddepcontrol.wait", targets=since(90))


# mbarriers


def _count(value: Any, what: str) -> Value:
    return convert(integer(value, what), "int32")


def mbarrier_init(mbarrier: Any, count: Any) -> None:
    """Start a barrier anew, after `T.mbarrier_inval`. Allocation does the first initialisation."""
    what = "T.mbarrier_init"
    if not 1 <= static(count, "`count`") < 2**20:
        refuse(f"a barrier cannot count {count} arrivals", "Give 1 to 2^20 - 1.")
    code = f"mbarrier.init.shared::cta.b64 [$0], {int(count)}"
    _handshake(what, code, barrier(mbarrier, what), lowest=80)


def mbarrier_inval(mbarrier: Any) -> None:
    what = "T.mbarrier_inval"
    _handshake(what, "mbarrier.inval.shared::cta.b64 [$0]", barrier(mbarrier, what), lowest=80)


def mbarrier_arrive_drop(mbarrier: Any) -> None:
    """Arrive, and expect one arrival fewer in every later phase."""
    what, code = "T.mbarrier_arrive_drop", "mbarrier.arrive_drop.shared::cta.b64 _, [$0]"
    _handshake(what, code, barrier(mbarrier, what), lowest=80)


def mbarrier_arrive_count(mbarrier: Any, count: Any) -> None:
    what, code = "T.mbarrier_arrive_count", "mbarrier.arrive.shared::cta.b64 _, [$0], $1"
    _handshake(what, code, barrier(mbarrier, what), _count(count, "`count`"))


def mbarrier_complete_tx(mbarrier: Any, tx: Any) -> None:
    """Count `tx` bytes as landed, as a copy would."""
    what, code = "T.mbarrier_complete_tx", "mbarrier.complete_tx.shared::cta.b64 [$0], $1"
    _handshake(what, code, barrier(mbarrier, what), _count(tx, "`tx`"))


def _poll(name: str, lowest: int) -> Callable[[Any, Any], Any]:
    def function(mbarrier: Any, parity: Any) -> Any:
        """Whether the phase of that parity is over."""
        what, code = f"T.mbarrier_{name}", f"mbarrier.{name}.parity.shared::cta.b64 $0, [$1], $2"
        operands = barrier(mbarrier, what), _count(parity, "a parity") % 2
        return _handshake(what, code, *operands, lowest=lowest, returns=["bool"])

    return function


mbarrier_test_wait, mbarrier_try_wait = _poll("test_wait", 80), _poll("try_wait", 90)
