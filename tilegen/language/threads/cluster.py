"""Thread block clusters: their barrier, distributed shared memory and cluster launch control."""

from __future__ import annotations

from math import prod
from typing import Any

from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import Box, as_box, one_barrier, region_in
from tilegen.language.threads.inline_ptx import Place, barrier, handshake, intrinsic, one_of, place
from tilegen.language.tracing.indices import integer
from tilegen.language.tracing.tracer import cooperative, current_kernel, refuse
from tilegen.language.tracing.values import Value, convert

#: Makes `peer` the address `$0` in the block whose rank is `$1`.
IN_PEER = ".reg .b32 peer; mapa.shared::cluster.u32 peer, ${0}, ${1}; "


def cluster_rank(rank: Any) -> Value:
    blocks, number = prod(current_kernel("a rank").cluster), integer(rank, "`rank`")
    if isinstance(number, int) and not 0 <= number < blocks:
        refuse(f"rank is {number}, but the cluster has {blocks} blocks", "Set cluster_dims.")
    return convert(number, "int32")


def block_rank_in_cluster() -> Any:
    """The block's place in its cluster, x first."""
    kernel = current_kernel("T.block_rank_in_cluster")
    places = [
        Value(var, kernel.frame) % n for var, n in zip(kernel.blocks, kernel.cluster, strict=True)
    ]
    return sum(place * prod(kernel.cluster[:dim]) for dim, place in enumerate(places))


def cluster_sync() -> None:
    cooperative("T.cluster_sync")
    intrinsic("sync_cluster")


def cluster_arrive(relaxed: bool = False) -> None:
    """The first half of `T.cluster_sync`. Unless `relaxed`, it releases this thread's writes."""
    cooperative("T.cluster_arrive")
    handshake("T.cluster_arrive", "barrier.cluster.arrive" + ".relaxed" * bool(relaxed))


def cluster_wait() -> None:
    cooperative("T.cluster_wait")
    handshake("T.cluster_wait", "barrier.cluster.wait")


def _remote_element(element: Any, role: str, what: str) -> tuple[Place, Box]:
    box = as_box(element, f"the place of {what}")
    if box.dims or box.dtype.bits < 8 or box.dtype == "bool":
        refuse(f"{what} moves one number of whole bytes, not {box}", "Index or view the tile.")
    return place(element, role, f"the place of {what}", "shared"), box


def cluster_load(element: Any, rank: Any) -> Any:
    """Read an element of a shared tile in block `rank` of the cluster."""
    where, box = _remote_element(element, "r", "T.cluster_load")
    code = IN_PEER.format(1, 2) + f"ld.shared::cluster.b{box.dtype.bits} $0, [peer]"
    return handshake("T.cluster_load", code, where, cluster_rank(rank), returns=[box.dtype])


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
    handshake(what, code, *operands)


def _answer(result: Any) -> ir.Region:
    region = region_in(result, "the answer of cluster launch control", "shared")
    box = as_box(result, "the answer")
    if prod(region.extents) * box.dtype.bits != 128:
        refuse(f"the answer of cluster launch control takes 16 bytes, not {box}", "Use 4 uint32.")
    return region


def clc_try_cancel_multicast(result: Any, mbarrier: Any) -> None:
    """Try to take over a cluster that has not started. Every block gets the answer's 16 bytes."""
    answer = _answer(result)
    intrinsic("clc_try_cancel", answer, one_barrier(mbarrier, "T.clc_try_cancel_multicast"))


def clc_is_canceled(result: Any) -> Any:
    """1 if the cluster was taken over, else 0."""
    return intrinsic("clc_is_canceled", _answer(result), result="int32")


def clc_get_first_ctaid_x(result: Any) -> Any:
    """The x index of the first block of the cluster that was taken over."""
    return intrinsic("clc_first_block", _answer(result), result="int32")
