"""Parameters that describe an array to the hardware: tensor maps, textures and surfaces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from tilegen.ir import nodes as ir
from tilegen.language.constructs.allocation import TensorType
from tilegen.language.constructs.buffers import Buffer
from tilegen.language.threads.inline_ptx import Place, instruction
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.indices import as_list, integer, static
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import DType, convert, scalar, type_of

#: `CUarray_format`.
_TEXEL_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32")
#: What `tex` gives, as PTX and we name it, by the first letter of the texels' type.
_FETCHED_TYPES = {"f": ("f32", "float32"), "i": ("s32", "int32"), "u": ("u32", "uint32")}
_SURFACE_BOUNDARIES = ("trap", "clamp", "zero")


class Descriptor(Buffer):
    """A tensor map, a texture or a surface. It cannot be indexed like a tensor."""

    def access(self) -> NoReturn:
        refuse(
            f"{self.name} is a T.{self.facts[0]}, not a tensor",
            "Use T.tensor_load and T.tensor_store, T.tex, or T.surface_load and T.surface_store.",
        )

    @property
    def facts(self) -> tuple[str, int]:
        """Its kind, such as "TensorMap", and its swizzle in bytes or its number of channels."""
        assert self.node.descriptor is not None
        return self.node.descriptor

    def operand(self, role: str) -> Place:
        return Place(super().access().whole(), role)

    def coordinates(self, indices: Any, what: str) -> list[Any]:
        """In the hardware's order, which is the reverse of an array's."""
        indices = as_list(indices)
        if len(indices) != len(self.shape):
            refuse(
                f"{what} is given {len(indices)} coordinates, but {self.name} has "
                f"{len(self.shape)} dimensions",
                "Give one for each, outermost first.",
            )
        return list(reversed(indices))


@dataclass(frozen=True, eq=False)
class _DescriptorType(TensorType):
    facts: tuple[str, int] = ("", 0)

    def buffer(self, name: str, **fields: Any) -> Buffer:
        shape, dtype = tuple(map(int, self.shape)), str(self.dtype)
        return Descriptor(ir.Buffer(name, shape, dtype, "global", descriptor=self.facts, **fields))


def described(value: Any, kind: str, what: str) -> Descriptor:
    if not isinstance(value, Descriptor) or value.facts[0] != kind:
        refuse(
            f"{what} needs a T.{kind}, not {value!r}", f"Annotate a parameter with T.{kind}(...)."
        )
    return value


def TensorMap(box: Any, dtype: object, swizzle: int = 0) -> Any:
    """Annotates a `tilegen.TensorMap` parameter with tiles of shape `box`; `swizzle` is bytes."""
    shape = tuple(static(size, "a box's size", 1) for size in as_list(box))
    kind = DType(dtype)
    if not 1 <= len(shape) <= 5 or max(shape) > 256 or kind.bits < 8:
        refuse(
            f"no tensor map has a box of {kind}{list(shape)}",
            "It has 1 to 5 sizes of at most 256. Move narrower elements as uint8.",
        )
    row_bytes = shape[-1] * kind.bytes
    if row_bytes % 16 or swizzle not in (0, row_bytes) or swizzle not in (0, 32, 64, 128):
        refuse(
            f"a box's rows have {row_bytes} bytes, and its swizzle is {swizzle}",
            "Rows are a multiple of 16 bytes. A swizzle is 0, or the row's size: 32, 64 or 128.",
        )
    return _DescriptorType(shape, kind, facts=("TensorMap", swizzle))


def _image_type(kind: str, rank: Any, dtype: object, channels: Any) -> Any:
    texel = DType(dtype)
    if rank not in (1, 2, 3) or channels not in (1, 2, 4) or texel not in _TEXEL_TYPES:
        refuse(
            f"no T.{kind} has {rank} dimensions and {channels} channels of {texel}",
            f"It has 1, 2 or 3 dimensions, and 1, 2 or 4 channels of {', '.join(_TEXEL_TYPES)}.",
        )
    return _DescriptorType((1,) * rank, texel, facts=(kind, channels))


def Texture(rank: int, dtype: object = "float32", channels: int = 1) -> Any:
    """Annotates a parameter that takes a `tilegen.Texture`."""
    return _image_type("Texture", rank, dtype, channels)


def Surface(rank: int, dtype: object = "float32", channels: int = 1) -> Any:
    """Annotates a parameter that takes a `tilegen.Surface`."""
    return _image_type("Surface", rank, dtype, channels)


def _padded(coordinates: list[Any]) -> list[Any]:
    """PTX takes three coordinates as a vector of four."""
    return [*coordinates, coordinates[-1]] if len(coordinates) == 3 else coordinates


def tex(texture: Any, *at: Any) -> Any:
    """Fetch a texel as 32-bit values, one for each channel. An integer means a texel's centre."""
    image = described(texture, "Texture", "T.tex")
    coordinates = [
        convert(x, "float32") + (0.0 if is_float(type_of(scalar(x))) else 0.5)
        for x in image.coordinates(at, "T.tex")
    ]
    kind, dtype = _FETCHED_TYPES[image.dtype[0]]
    code = f"tex.{len(at)}d.v4.{kind}.f32 {{$0, $1, $2, $3}}, [$4, $5]"
    operands = image.operand("r"), _padded(coordinates)
    values = instruction("T.tex", code, *operands, returns=[dtype] * 4)[: image.facts[1]]
    return values if len(values) > 1 else values[0]


def _texel_access(what: str, surface: Any, at: Any, boundary: str) -> tuple[Descriptor, str, Any]:
    image = described(surface, "Surface", what)
    if boundary not in _SURFACE_BOUNDARIES:
        refuse(f"{what} has no boundary {boundary!r}", f"Use {', '.join(_SURFACE_BOUNDARIES)}.")
    x, *others = (integer(index, "a coordinate") for index in image.coordinates(at, what))
    channels = image.facts[1]
    coordinates = [convert(c, "int32") for c in (x * channels * image.dtype.bytes, *others)]
    vector = f".v{channels}" if channels > 1 else ""
    modifiers = f"b.{len(coordinates)}d{vector}.b{image.dtype.bits}.{boundary}"
    return image, modifiers, _padded(coordinates)


def surface_load(surface: Any, at: Any, boundary: str = "trap") -> Any:
    """The texel at the indices `at`; a list, if it has several channels."""
    image, modifiers, coordinates = _texel_access("T.surface_load", surface, at, boundary)
    count = image.facts[1]
    results = ", ".join(f"${n}" for n in range(count))
    code = f"suld.{modifiers} {{{results}}}, [${count}, ${count + 1}]"
    operands = image.operand("r"), coordinates
    values = instruction("T.surface_load", code, *operands, returns=[image.dtype] * count)
    return values if count > 1 else values[0]


def surface_store(surface: Any, at: Any, value: Any, boundary: str = "trap") -> None:
    image, modifiers, coordinates = _texel_access("T.surface_store", surface, at, boundary)
    values = as_list(value)
    if len(values) != image.facts[1]:
        refuse(
            f"T.surface_store is given {len(values)} values for {image.facts[1]} channels",
            "Give a list with one for each channel.",
        )
    texel = [convert(each, image.dtype) for each in values]
    code = f"sust.{modifiers} [$0, $1], $2"
    instruction("T.surface_store", code, image.operand("w"), coordinates, texel)
