"""Block-scaled MMAs that the saved witnesses lack, in a kernel that Triton compiles here."""

import numpy as np
import pytest

from tilegen import Launch, TensorMap, mx, sim

triton = pytest.importorskip("triton", "3.9")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon._runtime import GluonASTSource  # noqa: E402
from triton.experimental.gluon.language.nvidia import blackwell  # noqa: E402
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma  # noqa: E402

TRIPS = gl.constexpr(2)


@gluon.jit
def in_tensor_memory(chunks, cga_layout: gl.constexpr):
    rows: gl.constexpr = 128 * chunks.shape[1]
    count: gl.constexpr = 4 * chunks.shape[2]
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout(cga_layout)
    scales = blackwell.allocate_tensor_memory(chunks.dtype, [rows, count], layout)
    digits = chunks.reshape((rows // 128, count // 4, 32, 4, 4))
    blackwell.tcgen05_copy(digits.permute((0, 3, 2, 1, 4)).reshape((rows, count)), scales)
    return scales


@gluon.jit
def product(A, B, SA, SB, C, a_type: gl.constexpr, pair: gl.constexpr):
    n: gl.constexpr = A.block_shape[0]
    split: gl.constexpr = ((1, 0),) if pair else ()
    shared: gl.constexpr = ((0, 0),) if pair else ()
    a = gl.allocate_shared_memory(A.dtype, A.block_shape, A.layout)
    b = gl.allocate_shared_memory(B.dtype, B.block_shape, B.layout)
    sa = gl.allocate_shared_memory(SA.dtype, SA.block_shape, SA.layout)
    sb = gl.allocate_shared_memory(SB.dtype, SB.block_shape, SB.layout)
    layout: gl.constexpr = blackwell.TensorMemoryLayout([128, n], 1, split, pair)
    total = blackwell.allocate_tensor_memory(gl.float32, [n, n], layout)
    full, done = mbarrier.allocate_mbarrier(two_ctas=pair), mbarrier.allocate_mbarrier()
    mbarrier.init(full, 1)
    mbarrier.init(done, 1)
    size: gl.constexpr = A.nbytes_per_cta + B.nbytes_per_cta + SA.nbytes_per_cta + SB.nbytes_per_cta
    for k in range(TRIPS):
        mbarrier.expect(full, size)
        tma.async_load(A, [0, k * A.block_shape[1]], full, a)
        tma.async_load(B, [0, k * B.block_shape[1]], full, b)
        tma.async_load(SA, [0, 0, k * SA.block_shape[2], 0, 0], full, sa)
        tma.async_load(SB, [0, 0, k * SB.block_shape[2], 0, 0], full, sb)
        mbarrier.wait(full, k % 2)
        first, second = in_tensor_memory(sa, split), in_tensor_memory(sb, shared)
        blackwell.tcgen05_mma_scaled(
            a, b.permute((1, 0)), total, first, second, a_type, "e2m1", use_acc=k > 0
        )
        blackwell.tcgen05_commit(done)
        mbarrier.wait(done, k % 2)
    result = total.load()
    i = gl.arange(0, n, gl.SliceLayout(1, result.type.layout))
    j = gl.arange(0, n, gl.SliceLayout(0, result.type.layout))
    gl.store(C + i[:, None] * n + j[None, :], result)


def described(array, facts):
    """Triton's parameters for a descriptor: its map, sizes and strides."""
    storage = np.empty(array.size + 32, np.uint8)
    aligned = storage[-storage.ctypes.data % 32 :][: array.size].reshape(array.shape)
    aligned[...] = array.view(np.uint8)
    *outer, inner = array.shape
    tensor_map = TensorMap(
        aligned,
        data_type=TMA_DTYPE_DEVICE_TO_HOST[facts["elem_type"]],
        global_dim=(inner * (1 + facts["fp4_padded"]), *outer[::-1]),
        global_strides=aligned.strides[-2::-1],
        box_dim=tuple(facts["block_size"][::-1]),
        swizzle=facts["swizzle"],
    )
    return [tensor_map, *np.int32(array.shape), *np.int64(aligned.strides)]


@pytest.mark.parametrize(
    ("formats", "n", "k", "sign"),
    [
        (("mxfp8_e4m3", "mxfp4"), 128, 128, "kind::mxf8f6f4"),
        (("nvfp4", "nvfp4"), 256, 256, "tcgen05.cp.cta_group::2"),
    ],
    ids=["padded fp4", "pair"],
)
def test_scales_by_tcgen05_cp(formats, n, k, sign):
    rng, pair, arrays, kinds, values = np.random.default_rng(0), n == 256, {}, {}, []
    for name, format in zip("AB", formats, strict=True):
        elements, scales = mx.quantize(rng.standard_normal((n, TRIPS.value * k)), format)
        values.append(mx.dequantize(elements, scales).astype(float))
        arrays[name] = mx.pack_fp4(elements) if "fp4" in format else elements
        arrays[f"S{name}"] = mx.chunk_scales(scales).reshape(1, n // 128, -1, 2, 256)
        layouts = (
            gl.NVMMASharedLayout(128, 8, 2, False, format == "mxfp4", [[1, 0]] * pair),
            gl.NVMMASharedLayout(0, 8, 5, cga_layout=[[0, int(name == "A"), 0, 0, 0]] * pair),
        )
        for each, layout, along in zip((name, f"S{name}"), layouts, (1, 2), strict=True):
            box = list(arrays[each].shape)
            box[along] //= TRIPS.value
            dtype = "fp8e4nv" if "e4m3" in arrays[each].dtype.name else "u8"
            kinds[each] = f"tensordesc<{dtype}{box},{layout!r}>"
    constants = {"a_type": "e2m1" if pair else "e4m3", "pair": pair}
    kinds = dict(sorted(kinds.items())) | {"C": "*fp32"} | dict.fromkeys(constants, "constexpr")
    source, target = GluonASTSource(product, kinds, constants), GPUTarget("cuda", 100, 32)
    kernel = triton.compile(source, target, {"num_warps": 4, "num_ctas": 1 + pair})
    ptx, facts, out = kernel.asm["ptx"], kernel.metadata, np.zeros((n, n), np.float32)
    maps = map(described, map(arrays.get, sorted(arrays)), facts.tensordesc_meta)
    args = *(arg for each in maps for arg in each), out, None, None
    blocks = 1 + pair, 1, 1
    sim.run(Launch(ptx, facts.name, blocks, (128, 1, 1), blocks, facts.shared, args))
    assert sign in ptx
    np.testing.assert_allclose(out, values[0] @ values[1].T, atol=1e-3)
