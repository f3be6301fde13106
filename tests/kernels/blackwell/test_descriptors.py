"""The descriptors that compiled kernels compute at run time, against CuTe's.

They are recorded where the simulator receives them, before it interprets a bit.
"""

import importlib
import re
from unittest import mock

import pytest

import tilegen
import tilegen.language as T
from tests.hardware import cute
from tests.kernels.harness import blank, integers
from tilegen.hardware import SwizzleMode
from tilegen.layout.shared import swizzled_tile
from tilegen.sim.isa import tcgen05

DTYPES = {8: "float8_e4m3fn", 16: "float16", 32: "float32"}
KINDS = {8: "f8f6f4", 16: "f16", 32: "tf32"}
#: Shape, bits, tensor-map swizzle code, and whether it is MN-major.
TILES = [
    *(((176, 128), 16, code, False) for code in range(4)),
    *(((64, 128), 16, code, True) for code in range(4)),
]


def multiplying(shape, bits, code, mn_major, rows):
    """B is the tile. A is a fragment, and so has no descriptor."""
    mode = next(mode for mode in SwizzleMode if mode.tensor_map_code == code)
    (n, k), dtype = shape[::-1] if mn_major else shape, DTYPES[bits]

    @T.prim_func
    def main(B: T.Tensor(shape, dtype), C: T.Tensor((rows, n), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_fragment((rows, k), dtype), T.alloc_shared(shape, dtype)
            c = T.alloc_fragment((rows, n), "float32")
            T.annotate_layout({b: swizzled_tile(shape, bits, mode)})
            T.fill(a, 1)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=not mn_major, clear_accum=True)
            T.copy(c, C)

    return main, integers(shape, dtype), blank((rows, n))


@pytest.mark.parametrize(
    "family, shape, bits, code, mn_major",
    [
        *((family, *tile) for family in ("tcgen05", "wgmma") for tile in TILES),
        ("tcgen05", (128, 128), 8, 2, False),
        ("tcgen05", (64, 256), 8, 3, True),
        ("tcgen05", (32, 64), 32, 4, True),
    ],
)
def test_descriptors_equal_cute(family, shape, bits, code, mn_major):
    target, module = "sm_90a", importlib.import_module(f"tilegen.sim.isa.{family}")
    if family == "tcgen05":
        target = "sm_100a"
    function, b, c = multiplying(shape, bits, code, mn_major, rows=64)
    kernel = tilegen.compile(function, None, target, {"tilegen.enable_tf32": True})
    with (
        mock.patch.object(module, "shared_matrix", wraps=module.shared_matrix) as matrices,
        mock.patch.object(tcgen05, "_decode_shape", wraps=tcgen05._decode_shape) as shapes,
    ):
        tilegen.sim.run(*kernel.bind(b, c))
    ours = list(dict.fromkeys(call.args[1] for call in matrices.call_args_list))
    # The simulator decides where dynamic shared memory starts.
    offset = int(re.search(r"memory: b: .* from (\d+)", kernel.explain())[1])
    address = (ours[0] & 0x3FFF) * 16
    assert (address - offset) % 1024 == 0
    assert ours == cute.tile_descriptors(family, shape, bits, code, mn_major, address)
    assert (c == b.astype(float).sum(0 if mn_major else 1)).all()
    if family == "tcgen05":
        name = f"dense kind={KINDS[bits]} a={DTYPES[bits]} b={DTYPES[bits]} d=float32"
        plain, flagged = (
            int(cute.facts()[f"{name} m=128 n=64{flag}"]) for flag in ("", " b_mn_major=1")
        )
        theirs = int(cute.facts()[f"{name} m=64 n={c.shape[1]}"]) | (plain ^ flagged) * mn_major
        assert {call.args[0] for call in shapes.call_args_list} == {theirs}
