"""Programs that cannot be compiled are refused at the author's line, with values and a remedy."""

import pytest

import tilegen
import tilegen.language as T
from tests.kernels.harness import on_both, refused
from tests.kernels.products import Product

Matrix = T.Tensor((64, 64), "float16")


def compile_product(a=(64, 32), b=(32, 64), c=(64, 64), b_dtype="float16", c_dtype="float32"):
    @T.prim_func
    def product(A: Matrix):
        with T.Kernel(1):
            left, right = T.alloc_shared(a, "float16"), T.alloc_shared(b, b_dtype)
            result = T.alloc_fragment(c, c_dtype)
            T.clear(left)
            T.clear(right)
            T.gemm(left, right, result, clear_accum=True)  # refused
            T.copy(result, A[0, 0])

    tilegen.compile(product)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"b": (48, 64)}, ["32", "48"]),
        ({"c": (64, 40)}, ["40", "64"]),
        ({"b_dtype": "bfloat16"}, ["float16", "bfloat16"]),
        ({"c_dtype": "int32"}, ["float16", "int32"]),
    ],
    ids=["inner sizes", "result shape", "mixed operands", "integer sums of floats"],
)
def test_operands_that_do_not_match(mistake, words):
    with refused(*words):
        compile_product(**mistake)


@on_both
def test_too_much_shared_memory_names_the_tiles_and_the_limit(target):
    @T.prim_func
    def greedy(A: T.Tensor((512, 256), "float16")):
        with T.Kernel(1):
            hoard = T.alloc_shared((512, 256), "float16")
            T.copy(A, hoard)
            for i, j in T.Parallel(512, 256):
                A[i, j] = hoard[511 - i, j]

    with pytest.raises(tilegen.CompileError) as caught:
        tilegen.compile(greedy)
    message = str(caught.value).replace(",", "")
    limit = {"sm_80": 163, "sm_90a": 227}[target]
    assert "test_bad_input.py:" in message and "hoard" in message and target in message
    assert str(limit * 1024) in message or f"{limit} K" in message


def test_stages_count_towards_shared_memory():
    function = Product((128, 128, 4096), (128, 128, 64), stages=4).function()
    with pytest.raises(tilegen.CompileError, match=r"(?s)products\.py:\d+.*shared memory.*stages"):
        tilegen.compile(function, target="sm_86")


@pytest.mark.parametrize("name", ["sm_75", "hopper", {"kind": "hip", "arch": "gfx942"}], ids=str)
def test_an_unknown_target_lists_the_known_ones(name):
    with pytest.raises(tilegen.Error, match="sm_90a"):
        tilegen.compile(Product().function(), target=name)


def test_an_unknown_pass_config():
    with pytest.raises(tilegen.Error, match="enable_warp_drive"):
        tilegen.compile(Product().function(), pass_configs={"tl.enable_warp_drive": True})


def test_a_constant_rebound_under_a_device_condition():
    with refused("z"):

        @T.prim_func
        def rebinding(A: Matrix):
            with T.Kernel(1):
                z = 0
                if T.get_thread_binding() < 5:
                    z = 1  # refused
                A[0, T.get_thread_binding()] = z  # refused

        tilegen.compile(rebinding)


@pytest.mark.parametrize(
    "condition",
    [lambda tx, A: tx % 2 == 0, lambda tx, A: A[0, tx] > 0, lambda tx, A: tx < 48],
    ids=["even threads", "data of each thread", "a warp and a half"],
)
def test_a_tile_operation_under_a_per_thread_condition(condition):
    with refused("thread"):

        @T.prim_func
        def partial(A: Matrix, B: Matrix):
            with T.Kernel(1):
                tile = T.alloc_shared((64, 64), "float16")
                if condition(T.get_thread_binding(), A):  # refused
                    T.copy(A, tile)  # refused
                T.copy(tile, B)

        tilegen.compile(partial)


def test_a_tile_operation_at_a_per_thread_corner():
    with refused("thread"):

        @T.prim_func
        def scattered(A: Matrix, B: Matrix):
            with T.Kernel(1):
                tile = T.alloc_shared((8, 64), "float16")
                T.copy(A[T.get_thread_binding(), 0], tile)  # refused
                T.copy(tile, B[0, 0])

        tilegen.compile(scattered)


@pytest.mark.parametrize("rows", [16, 48])
def test_a_slice_that_does_not_match_its_tile(rows):
    with refused(str(rows), "32"):

        @T.prim_func
        def mismatched(A: Matrix):
            with T.Kernel(1):
                tile = T.alloc_shared((32, 64), "float16")
                T.copy(A[0:rows, :], tile)  # refused
                T.copy(tile, A[32, 0])

        tilegen.compile(mismatched)


def test_a_shared_index_that_is_provably_out_of_range():
    with refused("tile"):

        @T.prim_func
        def one_row_too_far(A: Matrix):
            with T.Kernel(1):
                tile = T.alloc_shared((64, 64), "float16")
                T.copy(A, tile)
                for i, j in T.Parallel(64, 64):
                    A[i, j] = tile[i + 1, j]  # refused

        tilegen.compile(one_row_too_far)


def test_a_barrier_that_part_of_a_warp_reaches():
    with refused():

        @T.prim_func
        def stuck(A: Matrix):
            with T.Kernel(1):
                if T.get_thread_binding() < 48:  # refused
                    T.sync_threads()  # refused
                A[0, 0] = 1

        tilegen.compile(stuck)


def test_a_fragment_far_too_large_for_registers():
    @T.prim_func
    def huge(A: T.Tensor((1024, 2048), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((1024, 2048), "float32")  # refused
            T.copy(A, tile)
            T.copy(tile, A)

    with refused("tile", "65536 bytes"):
        tilegen.compile(huge)
