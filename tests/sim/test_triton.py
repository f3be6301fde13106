"""Instructions that the saved witnesses lack, in kernels that Triton compiles here and now."""

import numpy as np
import pytest

from tilegen import Launch, TensorMap, sim
from tilegen.launch import Swizzle

triton = pytest.importorskip("triton", "3.9")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402
from triton.experimental.gluon.language.nvidia import ampere, hopper  # noqa: E402
from triton.experimental.gluon.language.nvidia.blackwell import clc  # noqa: E402
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma  # noqa: E402

RANDOM = np.random.default_rng(0)
KEEP = tl.constexpr(ampere.CachePolicy(l2=ampere.FractionalEvictionPolicy("evict_last", 1.0)))


def run(source, capability, blocks, *args):
    """Triton follows each map with its sizes and strides, and ends with two scratch pointers."""
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 4})
    flat = []
    for arg in args:
        shape = arg.array.shape if isinstance(arg, TensorMap) else ()
        strides = np.floor_divide(arg.array.strides, arg.array.itemsize) if shape else ()
        flat += [arg, *np.int32(shape), *np.int64(strides)]
    ptx, facts = kernel.asm["ptx"], kernel.metadata
    sizes = (blocks, 1, 1), (128, 1, 1), (1, 1, 1), facts.shared
    sim.run(Launch(ptx, facts.name, *sizes, (*flat, None, None)))
    return ptx


@gluon.jit
def patch_matrix(image, out):
    """For a 3x3 filter with stride 2, dilation 2 and padding 1, over 9 x 11 pixels."""
    tile = gl.allocate_shared_memory(image.dtype, image.block_shape, image.layout)
    landed = mbarrier.allocate_mbarrier()
    mbarrier.init(landed, count=1)
    first = gl.program_id(0) * 16
    corner = [first // 20, first // 5 % 4 * 2 - 1, first % 5 * 2 - 1, 0]
    for tap in gl.static_range(9):
        mbarrier.expect(landed, image.block_type.nbytes)
        tma.async_load_im2col(
            image, corner, [tap // 3 * 2, tap % 3 * 2], landed, tile, cache_policy=KEEP
        )
        mbarrier.wait(landed, tap % 2)
        tma.async_store(out, [first, tap * 64], tile)
        tma.store_wait(0)
        gl.barrier()


def test_im2col():
    image, out = RANDOM.standard_normal((3, 9, 11, 64)).astype("f2"), np.zeros((60, 576), "f2")
    layout = gl.NVMMASharedLayout(128, 16, rank=2)
    kinds = {"image": f"tensordesc_im2col<fp16[16,64],input_rank=4,{layout!r}>"}
    kinds["out"] = f"tensordesc<fp16[16,64],{layout!r}>"
    source = TensorMap.im2col(
        image,
        pixel_box_lower_corner=(-1, -1),
        pixel_box_upper_corner=(-3, -3),
        channels_per_pixel=64,
        pixels_per_column=16,
        element_strides=(1, 2, 2, 1),
        swizzle=Swizzle.B128,
    )
    target = TensorMap(out, box_dim=(64, 16), swizzle=Swizzle.B128)
    ptx = run(GluonASTSource(patch_matrix, kinds), 90, 4, source, target)
    assert ".im2col" in ptx
    assert ".L2::cache_hint" in ptx
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (1, 2))
    windows = windows[:, ::2, ::2, :, ::2, ::2].transpose(0, 1, 2, 4, 5, 3)
    np.testing.assert_array_equal(out, windows.reshape(60, 576))


@triton.jit
def doubled_rows(source, target, origins, places):
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)
    tile = source.gather(tl.load(origins + rows, eviction_policy="evict_first"), 64)
    target.scatter(tile + tile, tl.load(places + rows), 0)


def test_gather4_and_scatter4():
    a, out = RANDOM.standard_normal((50, 112)).astype("f2"), np.ones((70, 64), "f2")
    origins, places = RANDOM.integers(-5, 55, 64, "i4"), RANDOM.permutation(80).astype("i4")[:64]
    kinds = dict.fromkeys(("source", "target"), "tensordesc<fp16[1, 64]>")
    kinds |= dict.fromkeys(("origins", "places"), "*i32")
    maps = [TensorMap(x, box_dim=(64, 1), swizzle=Swizzle.B128) for x in (a, out)]
    ptx = run(ASTSource(doubled_rows, kinds), 100, 2, *maps, origins, places)
    assert "tile::gather4" in ptx
    assert "tile::scatter4" in ptx
    expected = np.ones((80, 64), "f2")
    expected[places] = 2 * np.pad(a, [(5, 5), (0, 16)])[origins + 5, 64:]
    np.testing.assert_array_equal(out, expected[:70])


@gluon.jit
def takes_over(visits, workers):
    answer = gl.allocate_shared_memory(gl.int64, [2], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    answered = mbarrier.allocate_mbarrier()
    mbarrier.init(answered, count=1)
    tile, more, phase = gl.program_id(0), gl.to_tensor(True), gl.to_tensor(0)
    while more:
        mbarrier.expect(answered, 16)
        clc.try_cancel(answer, answered)
        gl.atomic_add(visits + tile, 1)
        gl.store(workers + tile, gl.program_id(0))
        mbarrier.wait(answered, phase)
        result = clc.load_result(answer)
        hopper.fence_async_shared()
        more, phase = result.is_canceled(), phase ^ 1
        if more:
            tile = result.program_id(0)


def test_cluster_launch_control():
    visits, workers = np.zeros((2, 15), "i4")
    source = GluonASTSource(takes_over, {"visits": "*i32", "workers": "*i32"})
    assert "try_cancel" in run(source, 100, 15, visits, workers)
    assert (visits == 1).all()
    assert 1 < len(set(workers)) < 15
