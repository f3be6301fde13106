"""A GEMM of block-scaled operands: MXFP8, MXFP6, MXFP4 and NVFP4."""

# An eager kernel declares its tensors by annotating its parameters again.
# mypy: disable-error-code="no-redef, valid-type"

from __future__ import annotations

from numbers import Real
from typing import Any, NamedTuple, no_type_check

import tilegen
import tilegen.language as T
from tilegen import mx
from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target
from tilegen.ops import choice
from tilegen.ops.arrays import Tensor
from tilegen.ops.epilogue import dtype_named
from tilegen.tune.space import Space

_FLOAT4 = "float4_e2m1fn"
_PACKED = ("uint8", "int8", "float4_e2m1fn_x2")
_WIDER = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn")


class Problem(NamedTuple):
    M: int
    N: int
    K: int
    a_dtype: str
    b_dtype: str
    scale_dtype: str
    #: The elements that share a scale.
    block: int
    out_dtype: str


@tilegen.jit
@no_type_check
def scaled_product(A, B, ScaleA, ScaleB, alpha, problem, block_M, block_N, block_K, stages):
    p, scales = problem, block_K // problem.block
    A: T.Tensor((p.M, p.K), p.a_dtype)
    B: T.Tensor((p.N, p.K), p.b_dtype)
    ScaleA: T.Tensor((p.M, p.K // p.block), p.scale_dtype)
    ScaleB: T.Tensor((p.N, p.K // p.block), p.scale_dtype)
    alpha: T.float32
    Out = T.empty((p.M, p.N), p.out_dtype)

    grid, threads = (T.ceildiv(p.N, block_N), T.ceildiv(p.M, block_M)), max(128, block_N)
    with T.Kernel(*grid, threads=threads) as (bx, by):
        a = T.alloc_shared((block_M, block_K), p.a_dtype)
        b = T.alloc_shared((block_N, block_K), p.b_dtype)
        scale_a = T.alloc_shared((block_M, scales), p.scale_dtype)
        scale_b = T.alloc_shared((block_N, scales), p.scale_dtype)
        total = T.alloc_fragment((block_M, block_N), "float32")

        T.clear(total)
        for k in T.Pipelined(T.ceildiv(p.K, block_K), num_stages=stages):
            T.copy(A[by * block_M, k * block_K], a)
            T.copy(B[bx * block_N, k * block_K], b)
            T.copy(ScaleA[by * block_M, k * scales], scale_a)
            T.copy(ScaleB[bx * block_N, k * scales], scale_b)
            T.gemm_scaled(a, b, total, scale_a, scale_b, transpose_B=True)
        for i, j in T.Parallel(block_M, block_N):
            total[i, j] *= alpha
        T.copy(total, Out[by * block_M, bx * block_N])
    return Out


def scaled_gemm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    alpha: float = 1,
    out_dtype: Any = "bfloat16",
    tune: bool = False,
) -> Any:
    """`alpha * (a * scale_a) @ (b * scale_b).T`, for operands as `tilegen.mx.quantize` gives them.

    `a` is [M, K] and `b` is [N, K]; their scales are [M, K / block] and [N, K / block]. Bytes are
    read as pairs of 4-bit floats. For NVFP4, `alpha` is the product of the two tensor scales.
    """
    (left, a_dtype, K), (right, b_dtype, depth) = _elements("a", a), _elements("b", b)
    first, second = Tensor.of("scale_a", scale_a).dense(), Tensor.of("scale_b", scale_b).dense()
    if depth != K:
        raise ArgumentError(f"a has {K} elements in a row and b has {depth}\nPass b as [N, K].")
    if not isinstance(alpha, Real):
        raise ArgumentError(f"alpha is {alpha!r}\nPass a number.")
    narrow = a_dtype == b_dtype == _FLOAT4
    block = {"float8_e8m0fnu": 32, "float8_e4m3fn": 16 * narrow}.get(first.dtype)
    if not block or first.dtype != second.dtype:
        raise ArgumentError(
            f"the scales are {first.dtype} and {second.dtype}, for {a_dtype} and {b_dtype}\n"
            "Use float8_e8m0fnu for the MX formats, or float8_e4m3fn with 4-bit floats for NVFP4."
        )
    M, N = left.shape[0], right.shape[0]
    if K % block or (first.shape, second.shape) != ((M, K // block), (N, K // block)):
        raise ArgumentError(
            f"the scales have shapes {first.shape} and {second.shape}, and K is {K}\n"
            f"K must be a multiple of {block}, and they [{M}, K / {block}] and [{N}, K / {block}]."
        )
    out = dtype_named("out_dtype", out_dtype)
    problem = Problem(M, N, K, a_dtype, b_dtype, first.dtype, block, out)
    inputs = left.value, right.value, first.value, second.value, alpha
    return choice.run(scaled_product, problem, _space, inputs, tune=tune)


def _elements(name: str, value: Any) -> tuple[Tensor, str, int]:
    """The operand as the kernel takes it, its type, and the elements in a row."""
    tensor = Tensor.of(name, value)
    if len(tensor.shape) != 2 or tensor.dtype not in (*_WIDER, *_PACKED, _FLOAT4):
        raise ArgumentError(
            f"{name} is {tensor.dtype}{list(tensor.shape)}\n"
            "Pass a matrix of 8-, 6- or 4-bit floats, such as tilegen.mx.quantize gives."
        )
    if tensor.dtype == _FLOAT4:
        tensor = Tensor.of(name, mx.pack_fp4(tensor.array.numpy()))
    if tensor.dtype in _PACKED:
        return tensor.dense(), _FLOAT4, 2 * tensor.shape[1]
    return tensor.dense(), tensor.dtype, tensor.shape[1]


def _space(problem: Problem, target: Target) -> Space:
    # tcgen05 takes scales for 128 rows at a time. Elsewhere the operands are widened in shared
    # memory, which leaves room for a shallower tile only.
    native = target.capability >= 100
    rows = [128] if target.has_tcgen05 else [64, 128]
    narrow = problem.a_dtype == problem.b_dtype == _FLOAT4
    return Space(
        block_M=rows,
        block_N=[*rows, 256] if target.has_tcgen05 else rows,
        block_K=([256, 128] if narrow else [128]) if native else [64],
        stages=[4, 3, 2],
    )
