"""A product's result that the author passes to the next product through a shared tile."""

import numpy as np
import pytest

import tilegen.language as T
from tests.kernels import harness
from tests.kernels.harness import blank, exact, integers, on
from tests.passes.harness import around
from tilegen.ir.nodes import Gemm
from tilegen.ir.walk import find
from tilegen.passes.mma.forwarding import forward_operands

ROWS, COLUMNS = T.GemmWarpPolicy.FullRow, T.GemmWarpPolicy.FullCol
TOKENS, HIDDEN = 200, 320


def two_layers(use=None, policy=ROWS):
    """`relu(X @ Up.T) @ Down`. With a `use`, `Last` gets the hidden values of the last trip."""

    @T.prim_func
    def main(
        X: T.Tensor((TOKENS, 64), "float16"),
        Up: T.Tensor((HIDDEN, 64), "float16"),
        Down: T.Tensor((HIDDEN, 64), "float16"),
        Y: T.Tensor((TOKENS, 64), "float32"),
        Last: T.Tensor((TOKENS, 64), "float16"),
    ):
        with T.Kernel(T.ceildiv(TOKENS, 128), threads=256) as b:
            x, hidden = (T.alloc_shared((128, 64), "float16") for _ in range(2))
            up, down = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            s, y = (T.alloc_fragment((128, 64), "float32") for _ in range(2))
            T.copy(X[b * 128, 0], x)
            T.clear(y)
            for k in T.Pipelined(HIDDEN // 64, num_stages=2):
                T.copy(Up[k * 64, 0], up)
                T.gemm(x, up, s, transpose_B=True, clear_accum=True, policy=policy)
                for i, j in T.Parallel(128, 64):
                    hidden[i, j] = T.max(s[i, j], 0.0)
                T.copy(Down[k * 64, 0], down)
                T.gemm(hidden, down, y, policy=policy)
            T.copy(y, Y[b * 128, 0])
            if use:
                T.copy(T.view(hidden, (128, 64)) if use == "view" else hidden, Last[b * 128, 0])

    return main


def carrier(function, target):
    _, after = around(forward_operands, function, target)
    return find(after.body, Gemm)[1].a.buffer.scope


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_forward_operands_keeps_a_warps_rows_out_of_shared_memory(target):
    assert carrier(two_layers(), target) == "fragment"


@pytest.mark.parametrize("change", [{"use": "tile"}, {"use": "view"}, {"policy": COLUMNS}])
def test_forward_operands_leaves_a_tile_that_others_read(change):
    assert carrier(two_layers(**change), "sm_80") == "shared"


@pytest.mark.numeric
@on("sm_80", "sm_90a", "sm_100a")
def test_a_forwarded_operand_gives_numpys_result():
    x, up, down = integers((TOKENS, 64)), integers((HIDDEN, 64)), integers((HIDDEN, 64))
    y = blank((TOKENS, 64))
    harness.run(two_layers(), x, up, down, y, blank((TOKENS, 64), "float16"))
    harness.assert_equal(y, np.maximum(exact(x) @ exact(up).T, 0) @ exact(down))
