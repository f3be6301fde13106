"""Checks a call of `quantized_gemm`, and chooses its tiles."""

from __future__ import annotations

from math import prod
from typing import Any

from tilegen.hardware.targets import Target
from tilegen.integers import cdiv, next_power_of_2
from tilegen.ops import choice
from tilegen.ops.arrays import Tensor
from tilegen.ops.epilogue import dtype_named
from tilegen.ops.matmul import as_matrix
from tilegen.ops.serving.arguments import by_rows, exactly, refusal, tiling
from tilegen.ops.serving.quantized_kernel import Problem, product

_HALVES = ("float16", "bfloat16")
_FLOATS = (*_HALVES, "float32")
#: The rows that each kernel is chosen for. The last takes any number.
_ROWS = (16, 32, 64, 128, 1024, 4096)
#: Up to here, one tile has all the rows.
_MOST_IN_ONE_TILE = 128
_MOST_SPLITS = 8


def quantized_gemm(
    a: Any, codes: Any, scales: Any, zeros: Any, bias: Any, out_dtype: Any, tune: bool
) -> Any:
    """`ops.quantized_gemm`. The arguments are in the PyTorch operator's order."""
    left, weights = Tensor.of("a", a), Tensor.of("codes", codes)
    if left.dtype not in _HALVES or not left.shape or not left.shape[-1]:
        raise refusal("a", left, "Pass float16 or bfloat16 of the shape [..., K], with K > 0.")
    *leading, K = left.shape
    bits = {"uint8": 4, "int8": 8}.get(weights.dtype)
    if not bits or len(weights.shape) != 2 or 8 * weights.shape[1] != bits * K:
        raise refusal(
            "codes",
            weights,
            f"For a K of {K}, pass int8 [N, K], or uint8 [N, K / 2] with two 4-bit codes in each "
            "byte. quantize_weights makes both.",
        )
    N, rows = weights.shape[0], prod(leading)
    factors = exactly("scales", scales, _FLOATS, N, "groups")
    if not (groups := factors.shape[1]) or K % groups:
        raise refusal("scales", factors, f"Give each row a number of groups that divides {K}.")

    flat = (left.folded() if leading else None) or left.dense().view((rows, K), (K, 1))
    flat, (factors, scales_form) = by_rows(flat), as_matrix(factors)
    tensors, out_dtype = (
        [flat, weights.dense(), factors],
        dtype_named("out_dtype", out_dtype, left.dtype),
    )
    p = Problem(N, K, bits, K // groups, left.dtype, flat.strides[0], scales_form, out_dtype)
    if zeros is not None:
        points, form = as_matrix(exactly("zeros", zeros, weights.dtype, N, groups))
        tensors.append(points)
        p = p._replace(zeros=form)
    if bias is not None:
        tensors.append(exactly("bias", bias, _FLOATS, N).dense())
        p = p._replace(bias_dtype=tensors[-1].dtype)

    usual = next((most for most in _ROWS if rows <= most), _ROWS[-1])
    usual = max(next_power_of_2(max(rows, 1)), _ROWS[0]) if tune else usual
    p = p._replace(most_rows=usual if usual <= _MOST_IN_ONE_TILE else None)

    def space(p: Problem, target: Target) -> list[dict[str, Any]]:
        return _space(p, target, usual) if tune else [_usual(p, target, usual)]

    inputs = [tensor.value for tensor in tensors]
    out = choice.run(product, p, space, inputs, tune=tune, sizes={"rows": usual})
    return out if len(leading) == 1 else Tensor.of("out", out).reshaped((*leading, N), like=left)


def _usual(p: Problem, target: Target, rows: int) -> dict[str, Any]:
    """What the timing model ranks first at production sizes."""
    # 128 bytes of each row's codes.
    deep = 1024 // p.bits
    if not (target.has_wgmma or target.has_tcgen05):
        config = tiling(rows, 128, deep // 2, 4, 128) if rows <= 32 else tiling(64, 128, 64, 4, 128)
        config = tiling(128, 128, 64, 3, 256) if rows > 64 else config
    elif rows >= 128:
        config = tiling(256, 128, 64, 4, 256) if rows > 1024 else tiling(128, 128, 128, 4, 256)
    elif target.has_wgmma:
        config = tiling(rows, 64, deep if rows <= 32 else 128, 4, 128)
    else:
        # Expanding the weights is the limit, and takes all the warps that can be had.
        config = tiling(rows, 128, 2 * deep if rows <= 32 else deep, 3 if rows == 32 else 4, 512)
    # A narrow matrix has too few tiles to keep DRAM busy.
    places = target.multiprocessors * (2 if config["threads"] == 128 else 1)
    tiles, trips = max(cdiv(p.N, config["block_N"]), 1), p.K // config["block_K"]
    parts = min(places // tiles, trips // 2, _MOST_SPLITS) if rows <= 64 else 1
    return config | {"tilegen.split_k": parts} if parts > 1 else config


def _space(p: Problem, target: Target, rows: int) -> list[dict[str, Any]]:
    usual = _usual(p, target, rows)
    heights, depths = ([rows], [128, 256, 512]) if rows <= 64 else ([128, 256], [64, 128])
    others = [
        tiling(m, n, k, 4, threads)
        for m in heights
        for n, threads in [(64, 128), (128, 128), (128, 256)]
        for k in depths
        if m * n <= 128 * threads and k * n <= 256 * threads
    ]
    return [usual, *(config for config in others if config != usual)]
