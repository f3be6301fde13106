"""NumPy helpers for the block-scaled formats MXFP8, MXFP6, MXFP4 and NVFP4.

Each block of elements along the last axis shares one scale. The MX formats follow the OCP
Microscaling Formats specification 1.0.

>>> elements, scales = quantize(np.linspace(-24, 24, 32), "mxfp4")
>>> float(scales[0]), dequantize(elements, scales)[:4].tolist()
(4.0, [-24.0, -24.0, -24.0, -16.0])
"""

from __future__ import annotations

from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilegen.errors import ArgumentError
from tilegen.hardware.atoms import E2M1, E2M3, E3M2, E4M3, E5M2, F8F6F4, MX, NVFP4
from tilegen.hardware.descriptors import require_choice
from tilegen.hardware.dtypes import DTYPES
from tilegen.layout.core import OFFSET
from tilegen.layout.shared import scale_chunks

__all__ = [
    "chunk_scales",
    "dequantize",
    "nvfp4_tensor_scale",
    "pack_fp4",
    "pack_fp6",
    "quantize",
    "unchunk_scales",
    "unpack_fp4",
]

_Array = NDArray[Any]
_FORMATS = {
    "mxfp8_e4m3": (E4M3, MX),
    "mxfp8_e5m2": (E5M2, MX),
    "mxfp6_e2m3": (E2M3, MX),
    "mxfp6_e3m2": (E3M2, MX),
    "mxfp4": (E2M1, MX),
    "nvfp4": (E2M1, NVFP4),
}
_BLOCKS = dict([MX, NVFP4])
#: An e8m0 scale is a power of two whose exponent is no further than this from 0.
_MAX_SCALE_EXPONENT = 127


def quantize(values: ArrayLike, format: str, tensor_scale: float = 1.0) -> tuple[_Array, _Array]:
    """The elements and the scales that stand for `values / tensor_scale`.

    `format` is "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4" or "nvfp4".
    Elements keep the shape of `values`, one to a byte; there is a scale for each 32 along the last
    axis, or each 16 in NVFP4, and the last block may be short. Elements round to nearest, ties to
    even, and saturate. A block with a NaN or an infinity gets a NaN scale.
    """
    require_choice("format", format, _FORMATS)
    element, scaling = _FORMATS[format]
    real = _real(values)
    *leading, length = real.shape
    count = -(-length // scaling.block)
    blocks = np.zeros((*leading, count * scaling.block))
    blocks[..., :length] = real / _positive(tensor_scale)
    blocks = blocks.reshape(*leading, count, scaling.block)
    finite = np.isfinite(blocks).all(-1, keepdims=True)
    blocks = np.where(finite, blocks, 0.0)
    largest = np.abs(blocks).max(-1, keepdims=True)
    if scaling == NVFP4:
        scales = _round(largest / _largest(element), scaling.dtype)
    else:
        # Section 6.3: the block's largest power of two, over the element type's.
        exponent = np.where(largest > 0, _exponent(largest), -np.inf) - _exponent(_largest(element))
        scales = np.exp2(np.clip(exponent, -_MAX_SCALE_EXPONENT, _MAX_SCALE_EXPONENT))
    scaled = np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0)
    elements = _round(scaled, element).reshape(*leading, count * scaling.block)[..., :length]
    scales = np.where(finite, scales, np.nan)[..., 0]
    return elements.astype(DTYPES[element].numpy), scales.astype(DTYPES[scaling.dtype].numpy)


def dequantize(elements: ArrayLike, scales: ArrayLike, tensor_scale: float = 1.0) -> _Array:
    """Each element times its block's scale and `tensor_scale`, as float32.

    The type of `scales` gives the length of a block: 32 for e8m0 and 16 for e4m3.
    """
    elements, scales = _typed("elements", elements, F8F6F4), _typed("scales", scales, (*_BLOCKS,))
    block, length = _BLOCKS[scales.dtype.name], elements.shape[-1]
    shape = (*elements.shape[:-1], -(-length // block))
    if scales.shape != shape:
        raise ArgumentError(
            f"scales has the shape {scales.shape}, and elements {elements.shape}\n"
            f"Give one scale for each {block} elements along the last axis: the shape {shape}."
        )
    factors = np.repeat(scales.astype(np.float64) * _positive(tensor_scale), block, axis=-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return (elements.astype(np.float64) * factors[..., :length]).astype(np.float32)


def nvfp4_tensor_scale(values: ArrayLike) -> float:
    """The float32 factor that gives the largest finite value NVFP4's largest block scale."""
    real = _real(values)
    largest = np.abs(real[np.isfinite(real)]).max(initial=0.0)
    limits = np.finfo(np.float32)
    scale = np.clip(largest / (_largest(E2M1) * _largest(E4M3)), limits.tiny, limits.max)
    return float(np.float32(scale)) if largest else 1.0


def pack_fp4(elements: ArrayLike) -> _Array:
    """e2m1 elements as uint8, two to a byte along the last axis, the first in the low bits."""
    codes = _typed("elements", elements, (E2M1,)).view(np.uint8)
    if codes.shape[-1] % 2:
        raise ArgumentError(
            f"cannot pack rows of {codes.shape[-1]} elements two to a byte\n"
            "Pad the last axis to an even length."
        )
    return codes[..., 0::2] & 15 | codes[..., 1::2] << 4


def unpack_fp4(packed: ArrayLike) -> _Array:
    """The inverse of `pack_fp4`."""
    pairs = _typed("packed", packed, ("uint8", "int8")).view(np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
    return codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(DTYPES[E2M1].numpy)


def pack_fp6(elements: ArrayLike) -> _Array:
    """6-bit floats as uint8, four to three bytes along the last axis, the first in the low bits."""
    codes = _typed("elements", elements, (E2M3, E3M2)).view(np.uint8)
    if codes.shape[-1] % 4:
        raise ArgumentError(
            f"cannot pack rows of {codes.shape[-1]} elements four to three bytes\n"
            "Pad the last axis to a multiple of 4."
        )
    a, b, c, d = (codes[..., n::4] & 63 for n in range(4))
    triples = np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=-1)
    return triples.reshape(*codes.shape[:-1], codes.shape[-1] // 4 * 3)


def chunk_scales(scales: ArrayLike) -> _Array:
    """Scales of shape [..., rows, count] in the tensor cores' order, as [..., bytes].

    Each chunk of 512 bytes holds 128 rows of 4 scales. Padding is zero bytes.
    """
    scales = _typed("scales", scales, (*_BLOCKS, "uint8"), rank=2)
    offsets, size = _chunk_offsets(*scales.shape[-2:])
    chunks = np.zeros((*scales.shape[:-2], size), np.uint8)
    chunks[..., offsets] = scales.view(np.uint8)
    return chunks.view(scales.dtype)


def unchunk_scales(chunks: ArrayLike, rows: int, count: int) -> _Array:
    """The inverse of `chunk_scales`, for `rows` rows of `count` scales."""
    chunks = _typed("chunks", chunks, (*_BLOCKS, "uint8"))
    offsets, size = _chunk_offsets(rows, count)
    if chunks.shape[-1] != size:
        raise ArgumentError(
            f"chunks has {chunks.shape[-1]} bytes along its last axis\n"
            f"{rows} rows of {count} scales take {size}; give the shape that was chunked."
        )
    return np.take(chunks, offsets, axis=-1)


def _chunk_offsets(rows: int, count: int) -> tuple[_Array, int]:
    layout = scale_chunks(rows, count)
    return layout.table()[OFFSET], layout.extent(OFFSET)


def _largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(DTYPES[dtype].numpy).max)


def _exponent(values: _Array | float) -> Any:
    """floor(log2(abs(values))), exactly."""
    return np.frexp(values)[1] - 1


def _round(values: _Array, dtype: str) -> _Array:
    """The nearest finite values of `dtype`, in float64. A cast would round twice, via float32."""
    limits = ml_dtypes.finfo(DTYPES[dtype].numpy)
    values = np.clip(values, -_largest(dtype), _largest(dtype))
    spacing = np.ldexp(1.0, np.maximum(_exponent(values), limits.minexp) - limits.nmant)
    rounded: _Array = np.rint(values / spacing) * spacing
    return rounded


def _real(values: ArrayLike) -> _Array:
    return _typed("values", values, (*DTYPES,)).astype(np.float64)


def _typed(name: str, values: ArrayLike, dtypes: tuple[str, ...], rank: int = 1) -> _Array:
    array = np.asarray(values)
    require_choice(f"the dtype of {name}", array.dtype.name, dtypes)
    if array.ndim < rank:
        raise ArgumentError(f"{name} has the shape {array.shape}\nGive it {rank} or more axes.")
    return array


def _positive(tensor_scale: object) -> float:
    if not isinstance(tensor_scale, Real) or not 0 < float(tensor_scale) < np.inf:
        raise ArgumentError(f"tensor_scale is {tensor_scale!r}\nGive a positive, finite number.")
    return float(tensor_scale)
