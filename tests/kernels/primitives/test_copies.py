"""Bulk copies, tensor maps as parameters, distributed shared memory and dependent launches."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import EVERY_SCHEDULE, assert_equal, blank, call, integers, on, run
from tilegen.launch import Swizzle

pytestmark = pytest.mark.numeric
on_hopper = on("sm_90a")


def through_shared(box, at, dtype="float32", swizzle=0, reduce=None):
    """Loads a box, adds 1 to it, and stores it at the same place in another tensor."""
    size_bytes = int(np.prod(box)) * T.dtype(dtype).bytes
    Map = T.TensorMap(box, dtype, swizzle)

    @T.prim_func
    def move(source: Map, target: Map, Seen: T.Tensor(box, dtype)):
        with T.Kernel(1, threads=64):
            tile, landed = T.alloc_shared(box, dtype), T.alloc_barrier(1)
            if T.get_thread_binding() == 0:
                T.prefetch_tensor_map(source)
                T.mbarrier_arrive_expect_tx(landed, size_bytes)
                T.tensor_load(source, at, tile, landed)
            T.mbarrier_wait_parity(landed, 0)
            for index in T.Parallel(int(np.prod(box))):
                place = tuple(T.index_to_coordinates(index, box))
                Seen[place] = tile[place]
                tile[place] += 1
            if T.get_thread_binding() == 0:
                T.tensor_store(target, at, tile, reduce=reduce)
                T.bulk_commit()
                T.tma_store_wait(0)

    return tilegen.compile(move)


@on_hopper
@pytest.mark.parametrize(
    ("box", "swizzle", "reduce"),
    [
        ((8,), 0, None),
        ((16, 32), 128, "add"),
        ((2, 8, 8), 32, "max"),
        ((2, 3, 2, 4), 0, "xor"),
        ((2, 2, 2, 2, 16), 64, None),
    ],
)
def test_an_authors_maps_move_boxes_of_every_rank_past_the_edge(box, swizzle, reduce):
    shape, at = (*(n + 1 for n in box[:-1]), box[-1] + 4), (*(2 for _ in box[:-1]), 8)
    a, b = integers(shape, "int32", 1, 99), integers(shape, "int32", 1, 99)
    padded = [np.pad(array, [(0, n) for n in box]) for array in (a, b)]
    window = tuple(slice(start, start + n) for start, n in zip(at, box, strict=True))
    combine = {"add": np.add, "max": np.maximum, "xor": np.bitwise_xor}.get(reduce, lambda _, x: x)
    padded[1][window] = combine(padded[1][window], padded[0][window] + 1)
    mode = Swizzle[f"B{swizzle}"] if swizzle else Swizzle.NONE
    maps = [tilegen.TensorMap(array, box_dim=box[::-1], swizzle=mode) for array in (a, b)]
    seen = blank(box, "int32")
    call(through_shared(box, at, "int32", swizzle, reduce), *maps, seen)
    assert_equal(seen, padded[0][window])
    assert_equal(b, padded[1][tuple(map(slice, shape))])


@on_hopper
def test_a_map_that_differs_from_its_parameter_is_refused(tmp_path):
    through_shared((8, 8), (0, 0)).save(tmp_path / "move.tgk")
    kernel, seen = tilegen.load(tmp_path / "move.tgk"), blank((8, 8))
    a, b = np.ones((2, 16, 16), np.float32)
    good = tilegen.TensorMap(b, box_dim=(8, 8))
    for bad, words in [
        (a, "Pass a tilegen.TensorMap"),
        (tilegen.TensorMap(a, box_dim=(8, 4)), r"box is \(8, 4\)"),
        (tilegen.TensorMap(a, box_dim=(8, 8), swizzle=Swizzle.B32), "swizzle is B32"),
        (tilegen.TensorMap(a.view(np.int32), box_dim=(8, 8)), "data type is INT32"),
        (tilegen.TensorMap(a, global_dim=(16, 17), box_dim=(8, 8)), "reaches 1088 bytes"),
    ]:
        with pytest.raises(tilegen.ArgumentError, match=f"(?s)argument source: .*{words}"):
            kernel(bad, good, seen)
    assert kernel.check(tilegen.TensorMap(a, box_dim=(8, 8)), good, seen)
    assert (b == 1).all() and np.isnan(seen).all()


@on_hopper
def test_a_gemm_reads_tiles_that_the_authors_maps_swizzled():
    Map = T.TensorMap((64, 64), "float16", swizzle=128)

    @T.prim_func
    def product(A: Map, B: Map, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total, landed = T.alloc_fragment((64, 64), "float32"), T.alloc_barrier(1)
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive_expect_tx(landed, 2 * 64 * 64 * 2)
                T.tensor_load(A, (0, 0), a, landed)
                T.tensor_load(B, (0, 0), b, landed)
            T.mbarrier_wait_parity(landed, 0)
            T.gemm(a, b, total, clear_accum=True)
            T.copy(total, C)

    a, b, c = integers((64, 64)), integers((64, 64)), blank((64, 64))
    maps = [tilegen.TensorMap(x, box_dim=(64, 64), swizzle=Swizzle.B128) for x in (a, b)]
    assert "wgmma" in run(product, *maps, c).explain()
    assert_equal(c, a.astype(float) @ b.astype(float))


@on("sm_90a", "sm_120a")
def test_bulk_copies_load_store_and_reduce():
    cases = {"add": "float32", "min": "float16", "max": "int64", "inc": "uint32", "or": "uint64"}
    results = {
        "add": np.add,
        "min": np.minimum,
        "max": np.maximum,
        "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
        "or": np.bitwise_or,
    }

    @T.prim_func
    def move(A: T.Tensor((6, 64), "uint8"), B: T.Tensor((6, 64), "uint8")):
        with T.Kernel(1, threads=32):
            tile, landed = T.alloc_shared((6, 64), "uint8"), T.alloc_barrier(1)
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive_expect_tx(landed, 6 * 64)
                T.bulk_copy(A, tile, landed)
                T.mbarrier_wait_parity(landed, 0)
                for row, (operation, dtype) in enumerate([*cases.items(), (None, "uint8")]):
                    source, target = T.view(tile, dtype=dtype), T.view(B, dtype=dtype)
                    T.bulk_copy(source[row, :], target[row, :], reduce=operation)
                T.bulk_commit()
                T.tma_store_wait(0)

    a, b = (
        np.stack(
            [integers(64 // T.dtype(t).bytes, t).view("u1") for t in [*cases.values(), "int8"]]
        )
        for _ in range(2)
    )
    before = b.copy()
    run(move, a, b, schedules=EVERY_SCHEDULE)
    for row, (operation, dtype) in enumerate(cases.items()):
        expected = results[operation](before[row].view(dtype), a[row].view(dtype))
        assert_equal(b[row].view(dtype), expected)
    assert_equal(b[5], a[5])


@on_hopper
def test_blocks_of_a_cluster_reach_each_others_shared_memory():
    Row = T.TensorMap((32,), "int32")

    @T.prim_func
    def exchange(A: T.Tensor((32,), "int32"), rows: Row, Out: T.Tensor((2, 7, 32), "int32")):
        with T.ClusterKernel(2, threads=32, cluster_dims=2) as block:
            tx, peer = T.get_thread_binding(), 1 - block
            mine, got = T.alloc_shared((32,), "int32"), T.alloc_shared((6, 32), "int32")
            landed = T.alloc_barrier(1)
            mine[tx] = 100 * block + tx
            got[1, tx] = 5
            T.fence_proxy("async.shared")
            T.cluster_arrive()
            T.cluster_wait()
            Out[block, 6, tx] = T.cluster_load(mine[31 - tx], peer)
            T.cluster_store(got[0, tx], tx + block, peer)
            T.red("add", got[1, tx], block + 1, scope="cluster", rank=peer)
            T.cluster_store(got[2, tx], tx - block, peer, landed)
            if tx == 0:
                T.mbarrier_arrive_expect_tx(landed, 4 * 128)
                T.bulk_copy(mine, got[3, :], landed, rank=peer)
                if block == 0:
                    T.bulk_copy(A, got[4, :], landed, multicast=3)
                    T.tensor_load(rows, 32, got[5, :], landed, multicast=3)
            T.mbarrier_wait_parity(landed, 0)
            T.cluster_sync()
            for row in range(6):
                Out[block, row, tx] = got[row, tx]

    a, b, out = integers(32, "int32"), integers(64, "int32"), blank((2, 7, 32), "int32")
    run(exchange, a, tilegen.TensorMap(b, box_dim=(32,)), out, schedules=EVERY_SCHEDULE)
    for block, peer in ((0, 1), (1, 0)):
        tx = np.arange(32)
        theirs = 100 * peer + tx
        rows = [tx + peer, 0 * tx + 6 + peer, tx - peer, theirs, a, b[32:], theirs[::-1]]
        assert_equal(out[block], np.stack(rows))


def dependent_gemm(wait_first):
    @T.prim_func
    def product(A: T.Tensor((64, 128), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            if wait_first:
                T.pdl_sync()
            T.copy(C, total)
            if not wait_first:
                T.pdl_sync()
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, total, transpose_B=True)
            T.pdl_trigger()
            T.copy(total, C)

    return product


@on_hopper
def test_a_dependent_kernel_is_launched_early_and_every_role_waits():
    a, c = integers((64, 128)), np.ones((64, 64), np.float32)
    kernel = run(dependent_gemm(True), a, c)
    assert_equal(c, 1 + a.astype(float) @ a.astype(float).T)
    assert kernel.bind(a, c)[0].programmatic
    assert kernel.resources.threads > 128
    (report,) = tilegen.compile(dependent_gemm(False)).check(a, c)
    found = [(warning.kind, warning.span.text) for warning in report.warnings]
    assert found == [("dependent launch", "T.copy(C, total)")]
