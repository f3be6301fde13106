"""The eviction policy that an author gives a copy."""

import re

import tilegen.language as T
from tests.kernels.harness import assert_equal, blank, integers, on, refused, run


def policies(kernel, opcode):
    """The policy of each instruction whose opcode matches, or None."""
    made = re.findall(r"createpolicy\.fractional\.L2::(\w+)\.b64 (%\w+)", kernel.ptx)
    named = {register: policy for policy, register in made}
    return [named.get(last) for last in re.findall(rf"{opcode}[^;]*?([^ ;]+);", kernel.ptx)]


@on("sm_80", "sm_90a")
def test_every_way_of_copying_carries_the_authors_policy(target):
    @T.prim_func
    def main(
        A: T.Tensor((100, 192), "float16"),
        Image: T.Tensor((1, 10, 10, 192), "float16"),
        Bias: T.Tensor((100, 63), "float32"),
        Out: T.Tensor((100, 64), "float16"),
    ):
        with T.Kernel(2) as bx:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(Bias[bx * 64, 0], total, eviction_policy="evict_first")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[bx * 64, k * 64], a, annotations={"eviction_policy": "evict_last"})
                T.im2col(Image, b, 0, k, 1, 1, 1, 0, eviction_policy="evict_last")
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, Out[bx * 64, 0], eviction_policy="evict_first")

    a, image, bias = (
        integers((100, 192)),
        integers((1, 10, 10, 192)),
        integers((100, 63), "float32"),
    )
    kernel = run(main, a, image, bias, out := blank((100, 64), "float16"))
    expected = a.astype("f4") @ image.reshape(100, 192)[:64].T
    expected[:, :63] += bias
    assert_equal(out, expected)
    load, store = r"cp\.async\.cg", r"st\.global"
    if target == "sm_90a":
        load, store = r"tensor\.\dd\.shared", r"tensor\.\dd\.global"
    assert set(policies(kernel, load)) == {"evict_last"}
    assert set(policies(kernel, store)) == set(policies(kernel, r"ld\.global")) == {"evict_first"}


def test_an_unknown_policy_is_refused():
    with refused("evict_soon", "evict_first"):

        @T.prim_func
        def main(A: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                T.copy(A, T.alloc_shared((8,), "float32"), eviction_policy="evict_soon")  # refused
