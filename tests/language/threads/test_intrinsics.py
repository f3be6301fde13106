"""Thread-level operations reach the IR with the arguments that its table promises."""

import tilegen.language as T
from tests.language.harness import table, trace
from tilegen.cuda.intrinsics import TensorCoreIntrinEmitter
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.intrinsics import INTRINSICS
from tilegen.ir.walk import find


def every_operation(A):
    words, answer = T.alloc_shared((2, 128), T.uint32), T.alloc_shared(4, T.uint32)
    tile, scales = T.alloc_shared((4, 4), A.dtype), T.alloc_tmem((128, 4), T.uint32)
    barriers = T.alloc_barrier([1, 32])
    ready = barriers[T.get_thread_binding() // 32]
    T.atomic_store(A[0, 0], T.atomic_load(A[0, 1]) + T.atomic_min(A[0, 2], 1, return_prev=True))
    T.print(T.warp_reduce_sum(A[0, 0]), "100%")
    T.assume(T.block_rank_in_cluster() < A[0, 0])
    assert A[0, 0] > 0
    T.call_extern("float32", "unused", T.access_ptr(tile, "w", offset=5), 1)
    A[0, 0] = T.call_extern("float32", "used", tile)
    for function in [T.sync_threads, T.sync_warp, T.sync_grid, T.cluster_sync]:
        function()
    for function in [T.fence_proxy_async, T.ptx_commit_group, T.tma_store_wait]:
        function()
    for function in [T.mbarrier_arrive, T.cp_async_barrier_noinc, T.tcgen05_mma_arrive]:
        function(ready)
    for function in [T.mbarrier_arrive_expect_tx, T.mbarrier_expect_tx, T.mbarrier_wait_parity]:
        function(ready, 1)
    T.named_barrier_arrive(1, 64)
    T.ptx_cp_async(T.access_ptr(tile[1, 0], "w"), T.access_ptr(A[2, 0], "r"), 4)
    T.ptx_wait_group(0)
    T.wait_wgmma(0)
    T.set_max_nreg(40, 0)
    T.tcgen05_sf_warp_transpose(words[1, :])
    T.tcgen05_cp_warpx4(words[1, :], scales)
    T.clc_try_cancel_multicast(answer, ready)
    A[0, 0] = T.clc_is_canceled(answer) + T.clc_get_first_ctaid_x(answer)
    macros = TensorCoreIntrinEmitter(
        block_row_warps=2, block_col_warps=1, warp_row_tiles=16, warp_col_tiles=16, chunk=16
    )
    a, b, c = T.alloc_fragment((32, 16), T.float16), *(T.alloc_local(8, T.float16) for _ in "bc")
    macros.ldmatrix_b(b, T.alloc_shared((16, 16), T.float16), 0)
    macros.mma(a, b, c)


def intrinsics():
    function, _ = trace(every_operation, table(4, 4), threads=64)
    return find(function.kernels[0].body, ir.Intrinsic)


def test_arguments_have_their_roles():
    statements = intrinsics()
    # A block's rank follows from its index, so the front end never asks the hardware.
    # Inline PTX brings its own roles, so its kinds promise no arguments.
    inline = {"instruction", "atomic_ordering", "ptx", "handshake", "bulk"}
    added = {"end_of_sum", "request_tile", "receive_tile"}
    added |= {f"{verb}_registers" for verb in ("store", "load", "add")}
    assert {s.name for s in statements} == INTRINSICS.keys() - {"cluster_rank", *inline, *added}
    for statement in statements:
        for position, argument in enumerate(statement.args):
            role = INTRINSICS[statement.name].role(position)
            is_region = isinstance(argument, ir.Region)
            assert isinstance(argument, str) == (role == "t"), statement.name
            assert role == "v" or is_region == (role in "rwxab"), statement.name
            assert (is_region and argument.buffer.scope == "barrier") == (role == "b")


def test_external_calls():
    unused, used = (each for each in intrinsics() if each.name == "extern")
    assert unused.result is None and ex.dtype_of(used.result) == "float32"
    assert [ex.constant(start) for start in unused.args[1].starts] == [1, 1]
