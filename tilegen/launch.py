"""One kernel launch and its tensor maps, as the GPU back end and the simulator both take them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilegen import dlpack
from tilegen.errors import ArgumentError

__all__ = ["DataType", "Interleave", "L2Promotion", "Launch", "OobFill", "Swizzle", "TensorMap"]

_Code = TypeVar("_Code", bound=IntEnum)
#: The bits of an im2col map's corners and of an instruction's offsets, by rank (PTX ISA 5.5.4.1).
IM2COL_BITS = {3: 16, 4: 8, 5: 5}


class DataType(IntEnum):
    """`CUtensorMapDataType`. The driver spells the last three 16U4_ALIGN8B and so on."""

    UINT8 = 0
    UINT16 = 1
    UINT32 = 2
    INT32 = 3
    UINT64 = 4
    INT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9
    FLOAT32_FTZ = 10
    TFLOAT32 = 11
    TFLOAT32_FTZ = 12
    U4_ALIGN8B = 13
    U4_ALIGN16B = 14
    U6_ALIGN16B = 15

    @property
    def bits(self) -> int:
        """The size of one element in global memory."""
        return (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)[self]

    @property
    def is_float(self) -> bool:
        return DataType.FLOAT16 <= self <= DataType.TFLOAT32_FTZ

    @property
    def is_padded(self) -> bool:
        """Whether 16 values take 16 bytes of shared memory, whatever their size."""
        return self >= DataType.U4_ALIGN16B


class Interleave(IntEnum):
    """`CUtensorMapInterleave`."""

    NONE = 0
    B16 = 1
    B32 = 2


class Swizzle(IntEnum):
    """`CUtensorMapSwizzle`. Matrix descriptors number the same modes differently."""

    NONE = 0
    B32 = 1
    B64 = 2
    B128 = 3
    B128_ATOM_32B = 4
    B128_ATOM_32B_FLIP_8B = 5
    B128_ATOM_64B = 6

    @property
    def width_bytes(self) -> int:
        """The span within which pieces change places; 0 for no swizzle."""
        return (0, 32, 64, 128, 128, 128, 128)[self]


class L2Promotion(IntEnum):
    """`CUtensorMapL2promotion`: the size of each fetch from DRAM."""

    NONE = 0
    L2_64B = 1
    L2_128B = 2
    L2_256B = 3


class OobFill(IntEnum):
    """`CUtensorMapFloatOOBfill`: what a load gives outside the tensor. NONE gives zeros."""

    NONE = 0
    NAN_REQUEST_ZERO_FMA = 1


@dataclass(frozen=True, eq=False, init=False)
class TensorMap:
    """The arguments of `cuTensorMapEncodeTiled`, innermost dimension first, checked with no GPU.

    `array` is a host or device array whose first element is the tensor's. `global_strides` are in
    bytes, for dimensions 1 and up. `data_type`, `global_dim` and `global_strides` default to the
    array's own.

    cuda.h asks that each stride cover the dimension before it. Drivers take the dimensions in any
    order, so only strides that make elements overlap are refused, unless `allow_overlap` is set.

    `TensorMap.im2col` makes the other kind of map, for convolutions.
    """

    array: Any = field(repr=False)
    data_type: DataType
    global_dim: tuple[int, ...]
    global_strides: tuple[int, ...]
    box_dim: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: Interleave
    swizzle: Swizzle
    l2_promotion: L2Promotion
    oob_fill: OobFill
    allow_overlap: bool
    #: Empty, unless the map is for im2col.
    pixel_box_lower_corner: tuple[int, ...] = ()
    pixel_box_upper_corner: tuple[int, ...] = ()
    is_im2col: bool = False

    def __init__(
        self,
        array: Any,
        data_type: int | None = None,
        global_dim: Iterable[int] | None = None,
        global_strides: Iterable[int] | None = None,
        box_dim: Iterable[int] = (),
        element_strides: Iterable[int] | None = None,
        interleave: int = Interleave.NONE,
        swizzle: int = Swizzle.NONE,
        l2_promotion: int = L2Promotion.NONE,
        oob_fill: int = OobFill.NONE,
        allow_overlap: bool = False,
    ) -> None:
        view = _view_of(array)
        code = _code(DataType, "data_type", _data_type(view) if data_type is None else data_type)
        dims = _integers("global_dim", view.shape[::-1] if global_dim is None else global_dim)
        if global_strides is None:
            own = global_dim is None
            global_strides = _strides_of(view) if own else _dense_strides(dims, code.bits)
        if element_strides is None:
            element_strides = (1,) * len(dims)
        self.__dict__.update(
            array=array,
            data_type=code,
            global_dim=dims,
            global_strides=_integers("global_strides", global_strides),
            box_dim=_integers("box_dim", box_dim),
            element_strides=_integers("element_strides", element_strides),
            interleave=_code(Interleave, "interleave", interleave),
            swizzle=_code(Swizzle, "swizzle", swizzle),
            l2_promotion=_code(L2Promotion, "l2_promotion", l2_promotion),
            oob_fill=_code(OobFill, "oob_fill", oob_fill),
            allow_overlap=allow_overlap,
        )
        self._check_ranges()
        self._check_alignment(view.address)
        self._check_overlap()
        self._check_modes()
        self._check_packed_types()

    @classmethod
    def im2col(
        cls,
        array: Any,
        data_type: int | None = None,
        global_dim: Iterable[int] | None = None,
        global_strides: Iterable[int] | None = None,
        *,
        pixel_box_lower_corner: Iterable[int],
        pixel_box_upper_corner: Iterable[int],
        channels_per_pixel: int,
        pixels_per_column: int,
        element_strides: Iterable[int] | None = None,
        interleave: int = Interleave.NONE,
        swizzle: int = Swizzle.NONE,
        l2_promotion: int = L2Promotion.NONE,
        oob_fill: int = OobFill.NONE,
        allow_overlap: bool = False,
    ) -> TensorMap:
        """The arguments of `cuTensorMapEncodeIm2col`, for an NWC, NHWC or NDHWC array.

        The corners list W first. A filter's first tap visits the pixels from the lower corner to
        the last pixel plus the upper corner. `box_dim` becomes (channels, pixels).
        """
        made = object.__new__(cls)
        made.__dict__.update(
            is_im2col=True,
            pixel_box_lower_corner=_integers("pixel_box_lower_corner", pixel_box_lower_corner),
            pixel_box_upper_corner=_integers("pixel_box_upper_corner", pixel_box_upper_corner),
        )
        tensor = array, data_type, global_dim, global_strides
        modes = interleave, swizzle, l2_promotion, oob_fill
        box = channels_per_pixel, pixels_per_column
        TensorMap.__init__(made, *tensor, box, element_strides, *modes, allow_overlap=allow_overlap)
        return made

    @property
    def rank(self) -> int:
        return len(self.global_dim)

    @property
    def box_row_bytes(self) -> int:
        """The shared memory that the box's innermost dimension takes."""
        return self.box_dim[0] * (8 if self.data_type.is_padded else self.data_type.bits) // 8

    def _require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            value = getattr(self, name)
            shown = value.name if isinstance(value, IntEnum) else value
            raise ArgumentError(f"tensor map: {name} is {shown}\nThe rule: {rule}.")

    def _check_ranges(self) -> None:
        rank, require = self.rank, self._require
        least = 3 if self.is_im2col else 1
        require(least <= rank <= 5, "global_dim", f"the rank is {least} to 5")
        require(
            len(self.global_strides) == rank - 1,
            "global_strides",
            f"rank {rank} takes {rank - 1} strides, in bytes, for dimensions 1 and up",
        )
        limits = {"global_dim": 2**32, "box_dim": 256, "element_strides": 8}
        if self.is_im2col:
            del limits["box_dim"]
            self._check_pixel_box()
        for name, most in limits.items():
            values = getattr(self, name)
            require(len(values) == rank, name, f"rank {rank} takes {rank} entries")
            rule = f"each entry is 1 to {'2^32' if most == 2**32 else most}"
            require(all(1 <= value <= most for value in values), name, rule)
        require(
            all(0 <= stride < 2**40 for stride in self.global_strides),
            "global_strides",
            "each stride is at least 0 and below 2^40",
        )

    def _check_pixel_box(self) -> None:
        require, (channels, pixels) = self._require, self.box_dim
        require(max(self.global_dim) <= 2**31, "global_dim", "each entry is 1 to 2^31")
        require(1 <= channels <= 256, "box_dim", "channels_per_pixel is 1 to 256")
        require(1 <= pixels <= 1024, "box_dim", "pixels_per_column is 1 to 1024")
        sizes, half = self.global_dim[1:-1], 1 << IM2COL_BITS[self.rank] - 1
        for name in ("pixel_box_lower_corner", "pixel_box_upper_corner"):
            corner = getattr(self, name)
            require(len(corner) == len(sizes), name, f"rank {self.rank} takes {len(sizes)} entries")
            rule = f"at rank {self.rank}, each entry is {-half} to {half - 1}"
            require(all(-half <= at < half for at in corner), name, rule)
        sides = zip(sizes, self.pixel_box_lower_corner, self.pixel_box_upper_corner, strict=True)
        require(
            all(lower < size + upper for size, lower, upper in sides),
            "pixel_box_upper_corner",
            f"the box holds a pixel, so each of the sizes {sizes} plus its upper corner is "
            f"greater than its lower corner {self.pixel_box_lower_corner}",
        )

    def _check_alignment(self, address: int) -> None:
        multiple, cause = 16, ""
        if self.interleave == Interleave.B32:
            multiple, cause = 32, " with 32-byte interleave"
        elif self.data_type.is_padded:
            multiple, cause = 32, f" for data type {self.data_type.name}"
        if address % multiple:
            raise ArgumentError(
                f"tensor map: the array's address is {address % multiple} bytes past a multiple "
                f"of {multiple}\nThe rule: the address is aligned to {multiple} bytes{cause}."
            )
        self._require(
            all(stride % multiple == 0 for stride in self.global_strides),
            "global_strides",
            f"each stride is a multiple of {multiple} bytes{cause}",
        )

    def _check_overlap(self) -> None:
        covered = -(-self.global_dim[0] * self.data_type.bits // 8)
        for stride, extent in sorted(zip(self.global_strides, self.global_dim[1:], strict=True)):
            if extent > 1 and not self.allow_overlap:
                self._require(
                    stride >= covered,
                    "global_strides",
                    f"each stride covers the dimensions inside it, here {covered} bytes. "
                    "Count strides in bytes, or pass allow_overlap=True",
                )
                covered += stride * (extent - 1)

    def _check_modes(self) -> None:
        require = self._require
        if self.interleave == Interleave.NONE:
            row_bits = self.box_dim[0] * self.data_type.bits
            rule = f"the box's innermost dimension, here {row_bits / 8:g} bytes,"
            require(row_bits % 128 == 0, "box_dim", f"{rule} is a multiple of 16 bytes")
            width = self.swizzle.width_bytes
            fits = not width or self.box_row_bytes <= width
            require(fits, "box_dim", f"{rule} is at most the swizzle width of {width}")
            # The hardware ignores this entry, so any other value would silently mean 1.
            rule = "entry 0 is 1 unless the map is interleaved"
            require(self.element_strides[0] == 1, "element_strides", rule)
        else:
            require(self.rank >= 3, "global_dim", "an interleaved map has a rank of at least 3")
        if self.interleave == Interleave.B32:
            rule = "32-byte interleave needs the 32-byte swizzle"
            require(self.swizzle == Swizzle.B32, "swizzle", rule)
        require(
            self.oob_fill == OobFill.NONE or self.data_type.is_float,
            "oob_fill",
            f"NaN fill needs a floating-point data type, not {self.data_type.name}",
        )

    def _check_packed_types(self) -> None:
        require, kind = self._require, f"data type {self.data_type.name}"
        if self.data_type == DataType.U4_ALIGN8B:
            require(self.global_dim[0] % 2 == 0, "global_dim", f"entry 0 is even for {kind}")
        if not self.data_type.is_padded:
            return
        rule = f"entry 0 is a multiple of 128 for {kind}"
        require(self.global_dim[0] % 128 == 0, "global_dim", rule)
        require(self.box_dim[0] == 128, "box_dim", f"entry 0 is 128 for {kind}")
        modes = [Swizzle.NONE, Swizzle.B128, Swizzle.B128_ATOM_32B]
        if self.data_type == DataType.U6_ALIGN16B:
            modes.append(Swizzle.B128_ATOM_64B)
            require(self.interleave == Interleave.NONE, "interleave", f"{kind} cannot interleave")
        rule = f"{kind} takes swizzle {', '.join(mode.name for mode in modes)}"
        require(self.swizzle in modes, "swizzle", rule)


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of one PTX entry.

    `grid` counts blocks, also with clusters. `shared_bytes` is the dynamic part. `args` follows the
    PTX parameters: arrays, NumPy scalars, None for a null pointer, and `TensorMap`s. `sources` maps
    the base names in the PTX's line information to the author's files. A `programmatic` launch may
    start before the stream's previous kernel ends, and waits for it with `griddepcontrol.wait`.
    """

    ptx: str = field(repr=False)
    entry: str
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    cluster: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    args: tuple[Any, ...] = field(default=(), repr=False)
    cooperative: bool = False
    sources: Mapping[str, str] = field(default_factory=dict, repr=False)
    programmatic: bool = False

    def __post_init__(self) -> None:
        for name, least in (("grid", 0), ("block", 1), ("cluster", 1)):
            sizes = _integers(name, getattr(self, name))
            if len(sizes) != 3 or min(sizes) < least:
                raise ArgumentError(f"{name} is {sizes}\nGive three sizes, each {least} or more.")
            object.__setattr__(self, name, sizes)
        object.__setattr__(self, "args", tuple(self.args))
        if any(blocks % size for blocks, size in zip(self.grid, self.cluster, strict=True)):
            raise ArgumentError(
                f"grid {self.grid} is not a whole number of clusters of {self.cluster}\n"
                "The grid counts blocks: round it up to a multiple of the cluster."
            )
        if self.shared_bytes < 0:
            raise ArgumentError(f"shared_bytes is {self.shared_bytes}\nGive 0 or more.")


def _integers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise ArgumentError(f"{name} is {values!r}\nGive a sequence of integers.") from None


def _code(enum: type[_Code], name: str, value: int) -> _Code:
    try:
        return enum(operator.index(value))
    except (TypeError, ValueError):
        codes = ", ".join(f"{member.name} {member.value}" for member in enum)
        raise ArgumentError(
            f"tensor map: {name} is {value!r}\nThe rule: it is one of {codes}."
        ) from None


class _View(NamedTuple):
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    #: In bytes; None for row-major.
    strides: tuple[int, ...] | None


def _view_of(array: Any) -> _View:
    """Where an array lies. It may be any that a kernel takes, or have an array interface."""
    if hasattr(array, "data_ptr") and hasattr(array, "format"):  # Our own arrays.
        name, shape, steps, size = array.format
        return _View(array.data_ptr(), name, size, shape, tuple(step * size for step in steps))
    if hasattr(array, "data_ptr") and hasattr(array, "stride"):  # PyTorch's.
        size = array.element_size()
        steps = tuple(step * size for step in array.stride())
        return _View(array.data_ptr(), str(array.dtype), size, tuple(array.shape), steps)
    for protocol in ("__array_interface__", "__cuda_array_interface__"):
        if found := getattr(array, protocol, None):
            dtype = np.dtype(getattr(array, "dtype", found["typestr"]))
            return _View(
                found["data"][0], str(dtype), dtype.itemsize, found["shape"], found.get("strides")
            )
    if not hasattr(array, "__dlpack__"):
        raise ArgumentError(
            f"tensor map: array is a {type(array).__name__}\n"
            "Pass a NumPy array, a PyTorch tensor, or any array with DLPack."
        )
    seen = dlpack.describe(array, None)
    strides = seen.strides and tuple(stride * seen.itemsize for stride in seen.strides)
    return _View(seen.address, seen.dtype, seen.itemsize, seen.shape, strides)


def _data_type(view: _View) -> DataType:
    """The array's type, or for one that the driver lacks, an unsigned integer of its size."""
    name = view.dtype.removeprefix("torch.").upper()
    return DataType.__members__.get(name) or DataType[f"UINT{8 * min(view.itemsize, 8)}"]


def _dense_strides(dims: tuple[int, ...], bits: int) -> list[int]:
    strides = []
    for extent in dims[:-1]:
        bits *= extent
        strides.append(bits // 8)
    return strides


def _strides_of(view: _View) -> list[int]:
    if view.strides is None:
        return _dense_strides(view.shape[::-1], 8 * view.itemsize)
    strides = list(view.strides)
    if strides and strides[-1] != view.itemsize and view.shape[-1] > 1:
        raise ArgumentError(
            f"tensor map: the array's last dimension has a stride of {strides[-1]} bytes\n"
            "The rule: the innermost dimension is contiguous."
        )
    return strides[-2::-1]
