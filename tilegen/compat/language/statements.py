"""TileLang's and TVM's spellings of statements: control flow, accesses, barriers and hints."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from math import prod
from typing import Any

import tilegen.language as T
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import Pointer, as_box
from tilegen.language.constructs.early_exit import jump
from tilegen.language.constructs.kernel import flat_thread, hint
from tilegen.language.constructs.layouts import Fragment
from tilegen.language.constructs.loops import nested
from tilegen.language.threads.cluster import IN_PEER, cluster_rank
from tilegen.language.threads.extern import pointed_at
from tilegen.language.threads.inline_ptx import barrier, handshake, instruction, one_of, place
from tilegen.language.tiles.copies import each_pair, paired
from tilegen.language.tracing.indices import static
from tilegen.language.tracing.tracer import (
    Frame,
    cooperative,
    current_kernel,
    guarded,
    on_device,
    refuse,
    tracing,
)
from tilegen.language.tracing.values import DType, Value, convert, expression
from tilegen.language.tracing.vectors import Ramp
from tilegen.layout.automatic import Automatic, make_swizzled_layout

# Control flow

#: The sides so far of the innermost `T.If`.
_SIDES: ContextVar[dict[str, Frame] | None] = ContextVar("sides", default=None)


@contextmanager
def If(condition: Any) -> Iterator[None]:
    """`with T.If(c), T.Then():` and perhaps `with T.Else():`."""
    tracer, test, sides = on_device("T.If"), expression(condition, "bool"), dict[str, Frame]()
    frame, token = tracer.frames[-1], _SIDES.set(sides)
    count = len(frame.body)
    try:
        yield
    finally:
        _SIDES.reset(token)
    if "Then" not in sides or any(not isinstance(s, ir.Let) for s in frame.body[count:]):
        refuse("T.If has no T.Then, or a statement outside it", "Use an `if` statement.")
    otherwise = sides["Else"].block() if "Else" in sides else ()
    tracer.emit(ir.If(test, sides["Then"].block(), otherwise))


@contextmanager
def _side(name: str) -> Iterator[None]:
    tracer, sides = on_device(f"T.{name}"), _SIDES.get()
    if sides is None or name in sides:
        refuse(f"T.{name} has no T.If of its own", "Use an `if` statement.")
    frame = sides[name] = tracer.open("branch")
    if name == "Else" and "Then" in sides:
        sides["Then"].otherwise = frame
    yield
    tracer.close(frame)


Then, Else = partial(_side, "Then"), partial(_side, "Else")
loop_break = break_loop = partial(jump, True)
continue_loop = partial(jump, False)
WarpSpecialize, inline = T.ws, T.macro


def meta_class(cls: type) -> type:
    """Make a macro of each of a class's methods but the special ones."""
    for name, member in list(vars(cls).items()):
        if (
            inspect.isfunction(member)
            and not name.startswith("__")
            and not hasattr(member, "__wrapped__")
        ):
            setattr(cls, name, T.macro(member))
    return cls


def Assert(condition: Any, message: Any = "", **_: Any) -> AbstractContextManager[None]:
    T.device_assert(condition, str(message))
    return nullcontext()


def buffer_store(buffer: Any, value: Any, indices: Any) -> None:
    buffer[tuple(indices) if isinstance(indices, list) else indices] = value


# The launch


def get_thread_extents() -> list[int]:
    return [T.get_thread_extent(dim) for dim in range(3)]


def get_block_extents() -> list[Any]:
    return [T.get_block_extent(dim) for dim in range(3)]


def get_cluster_dims() -> list[int]:
    return list(current_kernel("a question about the cluster").cluster)


def get_cluster_size() -> int:
    return prod(get_cluster_dims())


def get_cluster_id(dim: int = 0) -> Any:
    return T.get_block_binding(dim) // get_cluster_dims()[dim]


def get_cluster_ids() -> list[Any]:
    return [get_cluster_id(dim) for dim in range(current_kernel("T.get_cluster_ids").rank)]


def get_cluster_extent(dim: int = 0) -> Any:
    return T.ceildiv(T.get_block_extent(dim), get_cluster_dims()[dim])


def get_cluster_extents() -> list[Any]:
    return [get_cluster_extent(dim) for dim in range(3)]


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Options for this function. Those given to `jit` or `compile` come first."""
    options = tracing("T.annotate_pass_configs").options
    options["pass_configs"] = {str(key): value for key, value in configs.items()}


def annotate_compile_flags(flags: Any) -> None:
    tracing("T.annotate_compile_flags").options["compile_flags"] = flags


# Addresses, and accesses of a set width


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any) -> Pointer:
    return T.access_ptr(
        data if DType(ptype) == data.dtype else T.view(data, None, ptype), offset=offset
    )


def make_tensor_from_addr(
    addr: Any,
    shape: Any,
    dtype: object = "float32",
    strides: Any = None,
    storage_scope: str = "global",
) -> Any:
    one_of(storage_scope, ("global",), "the scope of T.make_tensor_from_addr")
    return T.make_tensor(addr, shape, dtype, strides)


def _run_of(operand: Any, bits: int) -> tuple[Any, tuple[Any, ...], DType]:
    """A buffer, the key of so many bits from an operand's first element, and their type."""
    box = pointed_at(operand, f"the place of an access of {bits} bits")
    if bits % box.dtype.bits:
        refuse(f"{bits} bits are no whole number of {box.dtype}", "Use a wider access, or T.view.")
    *row, first = box.starts
    count = bits // box.dtype.bits
    key = *row, Ramp(first, 1, count) if count > 1 else first
    return box.buffer, key, box.dtype.with_lanes(count)


def _loader(bits: int) -> Callable[..., Any]:
    def function(src: Any, pred: Any = None) -> Any:
        """So many bits as uint32 words; zeros if `pred` fails."""
        (buffer, key, _), words = (
            _run_of(src, bits),
            T.alloc_local(1, T.uint32.with_lanes(bits // 32)),
        )
        words[0] = 0
        with guarded(expression(True if pred is None else pred, "bool")):
            words[0] = T.reinterpret(buffer[key], T.uint32.with_lanes(bits // 32))
        return words[0]

    return function


def _storer(bits: int) -> Callable[..., None]:
    def function(dst: Any, value: Any, pred: Any = None) -> None:
        buffer, key, dtype = _run_of(dst, bits)
        with guarded(expression(True if pred is None else pred, "bool")):
            buffer[key] = T.reinterpret(value, dtype)

    return function


ldg32, ldg64, ldg128, ldg256 = map(_loader, (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = map(_storer, (32, 64, 128, 256))
lds32, lds64, lds128, sts32, sts64, sts128 = ldg32, ldg64, ldg128, stg32, stg64, stg128


def _prefetcher(level: str) -> Callable[..., None]:
    def function(addr: Any, eviction_policy: str | None = None) -> None:
        one_of(eviction_policy, (None, "evict_normal", "evict_last"), "a prefetch's policy")
        box = pointed_at(addr, "the place of a prefetch").row(1)
        if box.buffer.scope() == "global":
            cache = f"L2::{eviction_policy}" if eviction_policy else level
            with guarded(box.buffer.contains(box.starts).use()):
                instruction("a prefetch", f"prefetch.global.{cache} [$0]", place(box, "r", "it"))

    return function


prefetch_l1 = prefetchu_l1 = _prefetcher("L1")
prefetch_l2 = _prefetcher("L2")


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: Any = None,
    remote_barrier: Any = None,
    **options: Any,
) -> None:
    """With `dst_block`, into that block's tile; its `remote_barrier` gets one arrival for it.

    Without it, this is `T.copy`: each block loads for itself, where TileLang would multicast.
    """
    if dst_block is None:
        return T.copy(src, dst, **options)
    source, target = paired(src, dst, "T.copy_cluster")
    if remote_barrier is None:
        with each_pair("T.copy_cluster", source, target) as (value, indices):
            T.cluster_store(target.buffer[tuple(indices)], value, dst_block)
        return None
    *rows, length = (static(size, "an extent of T.copy_cluster") for size in source.sizes)
    size_bytes = prod(rows) * length * source.dtype.bits // 8
    code = IN_PEER.format(0, 1) + "mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64"
    signal = barrier(remote_barrier, "T.copy_cluster"), cluster_rank(dst_block)
    T.sync_threads()
    with guarded((flat_thread() == 0).use()):
        handshake("T.copy_cluster", f"{code} _, [peer], {size_bytes}", *signal)
        with nested(rows, ()) as row:
            ours, theirs = (box.at([*row, 0]).row(length) for box in (source, target))
            T.bulk_copy(ours, theirs, remote_barrier, rank=dst_block)
    return None


# Warps and barriers


def activemask() -> Value:
    code = "activemask.b32 $0"
    return convert(instruction("T.activemask", code, returns=["uint32"])[0], "uint64")


def tvm_warp_activemask() -> Value:
    return convert(activemask(), "uint32")


def ballot(predicate: Any) -> Value:
    return convert(T.ballot_sync(predicate), "uint64")


def tvm_warp_shuffle_up(mask: Any, value: Any, offset: Any, width: Any, warp_size: Any) -> Any:
    return T.shfl_up(value, offset, width, mask)


def tvm_warp_shuffle_down(mask: Any, value: Any, offset: Any, width: Any, warp_size: Any) -> Any:
    return T.shfl_down(value, offset, width, mask)


def shuffle_elect(thread_extent: Any) -> Any:
    """True in the first thread of each group of that many, or with 0 of the block."""
    count, thread = static(thread_extent, "thread_extent"), flat_thread()
    return thread % T.align_up(count, 32) == 0 if count else thread == 0


def syncthreads_count(predicate: Any) -> Value:
    """A block barrier that gives the number of threads in which `predicate` holds."""
    cooperative("T.syncthreads_count")
    threads = prod(current_kernel("T.syncthreads_count").threads)
    votes, total = T.alloc_fragment(threads, "int32"), T.alloc_fragment(1, "int32")
    votes[flat_thread()] = convert(predicate, "bool")
    T.sync_threads()
    T.reduce_sum(votes, total)
    T.sync_threads()
    return total.load([0])


def syncthreads_and(predicate: Any) -> Value:
    return convert(syncthreads_count(T.Not(predicate)) == 0, "int32")


def syncthreads_or(predicate: Any) -> Value:
    return convert(syncthreads_count(predicate) != 0, "int32")


def tvm_storage_sync(storage_scope: str) -> None:
    scopes: dict[str, Any] = {
        "warp": T.sync_warp,
        "shared": T.sync_threads,
        "shared.dyn": T.sync_threads,
    }
    scopes["global"] = T.sync_grid
    scopes[one_of(storage_scope, scopes, "the scope of T.tvm_storage_sync")]()


ptx_arrive_barrier = ptx_arrive_cluster_barrier = T.mbarrier_arrive
ptx_arrive_barrier_expect_tx, ptx_wait_barrier = T.mbarrier_arrive_expect_tx, T.mbarrier_wait_parity
tma_store_arrive = T.bulk_commit
cluster_arrive_relaxed = partial(T.cluster_arrive, relaxed=True)
ptx_fence_barrier_init = partial(T.fence_proxy, "mbarrier_init")


def clc_try_cancel(result: Any, mbarrier: Any) -> None:
    if get_cluster_size() > 1:
        refuse("T.clc_try_cancel answers one block of a cluster", "Use T.clc_try_cancel_multicast.")
    T.clc_try_cancel_multicast(result, mbarrier)


# Tensor cores

wgmma_mma, tcgen05_mma = T.wgmma_gemm, T.tcgen05_gemm
tcgen05_mma_blockscaled = T.tcgen05_gemm_blockscaled


def alloc_descriptor(kind: str = "wgmma", dtype: object = None) -> Any:
    one_of(kind, ("wgmma", "tcgen05_smem"), "the kind of T.alloc_descriptor")
    return T.alloc_wgmma_desc()


def gemm_blockscaled(
    A: Any,
    B: Any,
    C: Any,
    SFA: Any,
    SFB: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: T.GemmWarpPolicy = T.GemmWarpPolicy.Square,
    clear_accum: Any = False,
    *,
    mbar: Any = None,
    use_2cta: bool = False,
    sf_layout: str | None = None,
    annotations: Any = None,
    **scales: Any,
) -> None:
    """`T.tcgen05_gemm_blockscaled` into tensor memory, and else `T.mma_gemm_blockscaled`."""
    operands = A, B, C, SFA, SFB, transpose_A, transpose_B
    if as_box(C, "C of a gemm").buffer.scope() == "tmem":
        T.tcgen05_gemm_blockscaled(*operands, clear_accum, 0, mbar, use_2cta=use_2cta, **scales)
    else:
        T.mma_gemm_blockscaled(*operands, policy, clear_accum, sf_layout=sf_layout, **scales)


# The compiler places these fences, commits and frees itself, with each product, copy or tile.
warpgroup_arrive = warpgroup_commit_batch = warpgroup_fence_operand = hint
tcgen05_before_thread_sync = tcgen05_after_thread_sync = deallocate_tmem = hint


# Layouts

make_volta_swizzled_layout = make_swizzled_layout


def make_blockscaled_gemm_layout(C: Any, A: Any, transpose_A: bool = False) -> Automatic:
    return Automatic()


def make_gemm_fragment_8x8() -> Fragment:
    """Where `mma.sync` and `ldmatrix` hold an 8 x 8 matrix."""
    return Fragment((8, 8), lambda i, j: (4 * i + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    return Fragment((8, 8), lambda i, j: (4 * j + i // 2, i % 2))


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    shape = tuple(buffer.shape)
    if threads == 1:
        return Fragment(shape, lambda *indices: (0, list(indices)))
    return Fragment(shape, lambda *indices: (indices[-1], list(indices[:-1])), replicate=threads)


# Hints. A `WSSchedule` says how to run a plain program with warp roles, which tilegen works out.

WSID = "tl.ws_op_id"
annotate_ws_schedule = annotate_ws_pipeline_depth = func_attr = reads = writes = hint
WSSyncKind = enum.Enum(
    "WSSyncKind", "PRODUCER_ACQUIRE PRODUCER_COMMIT CONSUMER_WAIT CONSUMER_RELEASE"
)


def ws_op(*_: Any, **__: Any) -> AbstractContextManager[None]:
    return nullcontext()


sblock = ws_op


class _Record:
    """A part of a `WSSchedule`. It keeps what it is given."""

    ROOT = "root"

    def __init__(self, *arguments: Any, **fields: Any) -> None:
        vars(self).update(fields, arguments=arguments)

    producer_acquire = producer_commit = consumer_wait = consumer_release = staticmethod(hint)


WSRole = WSPipeline = WSSync = WSScope = WSSchedule = _Record
