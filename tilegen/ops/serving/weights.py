"""Quantises a matrix of weights on the host, and packs it for `quantized_gemm`."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.ops.arrays import Tensor
from tilegen.ops.epilogue import dtype_named
from tilegen.ops.serving.arguments import exactly
from tilegen.runtime.backend import on_host

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def quantize_weights(
    weights: Any,
    bits: int = 4,
    group: int | None = 128,
    *,
    zero_points: bool = False,
    dtype: Any = None,
) -> tuple[Any, ...]:
    """`codes` and `scales` for `quantized_gemm`, and with `zero_points` also `zeros`.

    `weights` is [N, K]. Each `group` weights of a row share a scale, or with None all of them, and
    each rounds to the nearest code. The scales are `dtype`: by default the weights' own type if
    that has 16 bits, else float16. A PyTorch tensor gives tensors on its device, and any other
    array gives NumPy's.
    """
    tensor = exactly("weights", weights, _FLOATS, "N", "K")
    (N, K), own = tensor.shape, tensor.dtype if DTYPES[tensor.dtype].bits == 16 else "float16"
    group, dtype = K if group is None else group, dtype_named("dtype", dtype, own)
    if bits not in (4, 8) or K * bits % 8:
        raise ArgumentError(f"bits is {bits!r}, and K is {K}\nPass 8, or 4 with an even K.")
    if not isinstance(group, Integral) or group < 1 or K % group:
        raise ArgumentError(f"group is {group!r}\nPass a number that divides K = {K}, or None.")
    if dtype not in _FLOATS[:3]:
        raise ArgumentError(f"dtype is {dtype}\nPass one of {', '.join(_FLOATS[:3])}.")
    values = on_host(tensor.array).numpy().astype(np.float32).reshape(N, K // group, group)
    codes, scales, zeros = _quantized(values, bits, zero_points, dtype)
    stored = np.int8 if bits == 8 else np.uint8
    codes = codes.reshape(N, K).astype(stored)
    codes = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    # Stored by groups, so that what a tile needs is contiguous.
    tables = scales[..., 0], *[zeros[..., 0].astype(stored)] * bool(zero_points)
    return _like(tensor, codes), *(_like(tensor, table.T).T for table in tables)


def _quantized(values: Any, bits: int, zero_points: bool, dtype: str) -> tuple[Any, Any, Any]:
    """Codes, scales and zero points for groups that lie along the last axis."""
    lowest, highest = (0, 15) if bits == 4 else (-128, 127)
    low, high = (extreme(values, -1, keepdims=True, initial=0) for extreme in (np.min, np.max))
    middle = (lowest + highest + 1) // 2
    with np.errstate(over="ignore", invalid="ignore"):
        exact = np.maximum(high, -low) / (highest - middle)
        exact = (high - low) / (highest - lowest) if zero_points else exact
        scales = exact.astype(DTYPES[dtype].numpy)
        # Rounded up, so that the codes reach the extremes even where a scale has few bits.
        whole = scales.view(f"u{scales.itemsize}")
        whole += scales.astype(np.float32) < exact
    if not np.isfinite(steps := scales.astype(np.float32)).all():
        raise ArgumentError(
            f"weights has a value that is not finite, or too large for a scale of {dtype}\n"
            'Pass finite weights, and if they are large, dtype="bfloat16".'
        )
    steps[steps == 0] = 1
    zeros = lowest + np.rint(-low / steps) if zero_points else np.float32(middle)
    return (
        np.clip(np.rint(values / steps) + zeros, lowest, highest),
        scales,
        np.broadcast_to(zeros, steps.shape),
    )


def _like(tensor: Tensor, array: Any) -> Any:
    if tensor.array.library != "torch":
        return np.ascontiguousarray(array)
    import torch

    bits = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(tensor.value.device)
