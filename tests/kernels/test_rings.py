"""Tiles that pass through a ring are the same tiles to whatever else touches them."""

import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, integers, on_both, run


@on_both
def test_a_view_of_a_pipelined_tile_follows_its_versions():
    @T.prim_func
    def flatten(A: T.Tensor((80, 16), "float16"), B: T.Tensor((5, 256), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 16), "float16")
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[k * 16, 0], tile)
                T.copy(T.reshape(tile, (256,)), B[k, :])

    a, b = integers((80, 16)), blank((5, 256), "float32")
    run(flatten, a, b)
    assert_equal(b, a.reshape(5, 256))
