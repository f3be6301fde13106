"""A program's launches, worked out for one set of sizes.

A `Plan` holds the grids, the formats of the outputs and workspaces, and each launch's parameters.
It holds no address and no float argument, so all calls with the same sizes share it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES, NIBBLE_INTEGERS
from tilegen.launch import DataType, TensorMap
from tilegen.runtime.call.arrays import Array, Format
from tilegen.runtime.call.descriptors import Described
from tilegen.runtime.call.signature import Signature, Sizes, integer_range
from tilegen.runtime.formula import show
from tilegen.runtime.program import (
    Argument,
    Im2colMapArgument,
    PointerArgument,
    Program,
    ScalarArgument,
    Step,
    TensorMapArgument,
    TensorParameter,
)

#: The most blocks along x, y and z (PTX ISA, "Special Registers: %nctaid").
_MAX_GRID = (2**31 - 1, 65535, 65535)
#: Holds the smallest legal row of any data type, and is a legal stride for all of them.
_SCRATCH = Format("uint8", (128,), (1,), 1)
#: The most that any tensor map asks of its address.
_MAP_ALIGNMENT_BYTES = 32
_SMALLEST_ROW = {DataType.U4_ALIGN8B: 2, DataType.U4_ALIGN16B: 128, DataType.U6_ALIGN16B: 128}


# A slot is one parameter of a launch. `value` is what a `Launch` takes for it, given the plan's
# arrays and the call's floats, and `pack` is what the driver takes, given their addresses.


class Pointer(NamedTuple):
    """The address of one of the plan's tensors."""

    tensor: int

    def value(self, arrays: Sequence[Any], floats: Sequence[np.generic]) -> object:
        return arrays[self.tensor]

    def pack(self, addresses: Sequence[int], floats: Sequence[np.generic]) -> bytes:
        return addresses[self.tensor].to_bytes(8, "little")


class Constant(NamedTuple):
    """A number that follows from the sizes."""

    number: np.generic

    def value(self, arrays: Sequence[Any], floats: Sequence[np.generic]) -> object:
        return self.number

    def pack(self, addresses: Sequence[int], floats: Sequence[np.generic]) -> bytes:
        return self.number.tobytes()


class Float(NamedTuple):
    """One of the call's float arguments. Those often change, so no plan depends on them."""

    position: int
    dtype: np.dtype[Any]

    def value(self, arrays: Sequence[Any], floats: Sequence[np.generic]) -> np.generic:
        number: np.generic = self.dtype.type(floats[self.position])
        return number

    def pack(self, addresses: Sequence[int], floats: Sequence[np.generic]) -> bytes:
        return self.value((), floats).tobytes()


@dataclass(frozen=True)
class Map:
    """A tensor map that lacks only its address. Packing it takes a GPU's driver."""

    tensor: int
    recipe: TensorMapArgument
    dims: tuple[int, ...]
    strides_bytes: tuple[int, ...]

    @cached_property
    def template(self) -> TensorMap:
        """The map over an aligned address, which has met every rule that needs no other."""
        return self.over(Array(None, "dlpack", 0, _SCRATCH))

    def value(self, arrays: Sequence[Any], floats: Sequence[np.generic]) -> object:
        return self.over(arrays[self.tensor])

    def at(self, address: int) -> TensorMap:
        array = Array(None, "dlpack", address, _SCRATCH)
        if address % _MAP_ALIGNMENT_BYTES:
            return self.over(array)
        # Checking the other rules again would take longer than all the rest of a call.
        moved = object.__new__(TensorMap)
        moved.__dict__.update(self.template.__dict__, array=array)
        return moved

    def over(self, array: object) -> TensorMap:
        recipe = self.recipe
        tensor = array, recipe.data_type, self.dims, self.strides_bytes
        modes: dict[str, Any] = {"swizzle": recipe.swizzle, "l2_promotion": recipe.l2_promotion}
        try:
            if not isinstance(recipe, Im2colMapArgument):
                return TensorMap(*tensor, recipe.box, **modes, allow_overlap=True)
            return TensorMap.im2col(
                *tensor,
                pixel_box_lower_corner=recipe.lower_corner,
                pixel_box_upper_corner=recipe.upper_corner,
                channels_per_pixel=recipe.box[0],
                pixels_per_column=recipe.box[1],
                element_strides=recipe.element_strides,
                **modes,
                allow_overlap=True,
            )
        except ArgumentError as error:
            raise ArgumentError(
                f"argument {self.recipe.tensor} cannot be moved by TMA: {error.message}\n"
                "Pass a copy whose address and rows are multiples of 16 bytes."
            ) from None


Slot: TypeAlias = Pointer | Constant | Float | Map | Described


class Call(NamedTuple):
    step: Step
    grid: tuple[int, int, int]
    slots: tuple[Slot, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """The launches of a call. `tensors` has the `passed` ones, then outputs, then workspaces."""

    tensors: tuple[TensorParameter, ...]
    formats: tuple[Format, ...]
    spans: tuple[int, ...]
    passed: int
    calls: tuple[Call, ...]


class Planner:
    """Makes one plan, or raises the ArgumentError that says why the sizes will not do."""

    def __init__(
        self,
        program: Program,
        signature: Signature,
        formats: Sequence[Format],
        integers: Sequence[Any],
        sms: int,
    ) -> None:
        self._program = program
        self._floats = [parameter.name for parameter in signature.floats]
        count, described = len(signature.integers), [p for p in signature.tensors if p.descriptor]
        self._settings = dict(zip(described, integers[count:], strict=True))
        self._sizes = Sizes(signature, formats, integers[:count], sms)
        allocated = [*program.output_parameters, *program.workspaces]
        self._tensors = [*signature.tensors, *allocated]
        self._formats = [*formats, *map(self._sizes.format_of, allocated)]
        self._positions = {tensor.name: index for index, tensor in enumerate(self._tensors)}
        self._passed = len(formats)

    def plan(self) -> Plan:
        program, sizes = self._program, self._sizes
        for formula, message in program.requirements:
            if not sizes.evaluate(formula):
                raise ArgumentError(f"{program.name}: {message}{sizes.explain(formula)}")
        calls = []
        for step in program.steps:
            if sizes.evaluate(step.condition) and min(grid := self._grid(step)) > 0:
                calls.append(Call(step, grid, tuple(map(self._slot, step.arguments))))
        spans = tuple(form.span_bytes for form in self._formats)
        return Plan(tuple(self._tensors), tuple(self._formats), spans, self._passed, tuple(calls))

    def _grid(self, step: Step) -> tuple[int, int, int]:
        x, y, z = grid = [max(self._sizes.evaluate(formula), 0) for formula in step.grid]
        if 0 in grid:
            return x, y, z
        if any(size > most for size, most in zip(grid, _MAX_GRID, strict=True)):
            rule = f"The most is {_MAX_GRID}: put the longest axis first, or use larger tiles."
        elif any(size % blocks for size, blocks in zip(grid, step.cluster, strict=True)):
            rule = f"It must be a whole number of clusters of {step.cluster}."
        else:
            return x, y, z
        raise ArgumentError(
            f"{self._program.name}: the grid would be {(x, y, z)}"
            f"{self._sizes.explain(*step.grid)}\n{rule}"
        )

    def _slot(self, argument: Argument) -> Slot:
        if isinstance(argument, PointerArgument):
            tensor = self._tensors[position := self._positions[argument.tensor]]
            if settings := self._settings.get(tensor):
                return Described(position, settings, self._formats[position], tensor.written)
            return Pointer(position)
        if isinstance(argument, ScalarArgument):
            return self._scalar(argument)
        return self._map(argument)

    def _scalar(self, argument: ScalarArgument) -> Slot:
        dtype = DTYPES[argument.dtype]
        if isinstance(argument.value, str) and argument.value in self._floats:
            return Float(self._floats.index(argument.value), dtype.numpy)
        value = self._sizes.evaluate(argument.value)
        if dtype.kind != "float" and value not in integer_range(dtype.name):
            raise ArgumentError(
                f"{self._program.name}: {show(argument.value)} is {value}, which does not fit "
                f"{dtype.name}{self._sizes.explain(argument.value)}\nDeclare it as int64."
            )
        return Constant(DTYPES[NIBBLE_INTEGERS.get(dtype.name, dtype.name)].numpy.type(value))

    def _map(self, recipe: TensorMapArgument) -> Map:
        position = self._positions[recipe.tensor]
        dims = tuple(map(self._sizes.evaluate, recipe.dims))
        data_type = DataType(recipe.data_type)
        if min(dims) <= 0 or 0 in self._formats[position].shape:
            position = len(self._tensors)
            self._tensors.append(TensorParameter("scratch", "uint8", _SCRATCH.shape, zeroed=True))
            self._formats.append(_SCRATCH)
            dims = (_SMALLEST_ROW.get(data_type, 1), *(1 for _ in dims[1:]))
        strides = []
        # cuda.h wants each stride to cover the dimension before it, used or not.
        covered = -(-dims[0] * data_type.bits // 8)
        for size, formula in zip(dims[1:], recipe.strides_bytes, strict=True):
            strides.append(self._sizes.evaluate(formula) if size > 1 else -(-covered // 32) * 32)
            covered = max(covered, strides[-1] * size)
        result = Map(position, recipe, dims, tuple(strides))
        # The rules that do not depend on the address are met here, once.
        result.at(0)
        return result
