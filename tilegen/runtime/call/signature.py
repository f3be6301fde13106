"""Checks a call's arguments against a program's parameters, and finds its dynamic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.runtime.call.arrays import (
    ABSENT,
    FLOAT4,
    NO_MEMORY,
    PACKED_FLOAT4,
    Array,
    Format,
    host_copy,
    row_major,
    view_of,
)
from tilegen.runtime.call.descriptors import split
from tilegen.runtime.formula import SM_COUNT, Formula, compiled, show, show_all, solve, symbols
from tilegen.runtime.program import Program, ScalarParameter, TensorParameter

_Read = TypeVar("_Read")
#: What an argument may be, where that is not just the parameter's dtype.
_STORAGE = {
    FLOAT4: (PACKED_FLOAT4, "uint8", "int8"),
    "int4": ("int8", "uint8"),
    "uint4": ("uint8", "int8"),
    "float6_e2m3fn": ("float6_e2m3fn", "uint8"),
    "float6_e3m2fn": ("float6_e3m2fn", "uint8"),
}


def _is_packed(parameter: TensorParameter) -> bool:
    return DTYPES[parameter.dtype].bits == 4


#: Bounds NumPy's exact overlap test, which is exponential at worst.
_OVERLAP_WORK = 100_000
#: What `malloc` guarantees.
_HOST_ALIGNMENT_BYTES = 16


class Signature:
    """Checks arguments against the parameters that a caller passes, which are all but outputs."""

    def __init__(self, program: Program) -> None:
        self.name = program.name
        self.passed = program.passed_parameters
        self.tensors = [p for p in self.passed if isinstance(p, TensorParameter)]
        scalars = [p for p in self.passed if isinstance(p, ScalarParameter)]
        self.integers = [p for p in scalars if DTYPES[p.dtype].kind != "float"]
        self.floats = [p for p in scalars if DTYPES[p.dtype].kind == "float"]
        self._outputs = [program.parameters[index].name for index in program.outputs]
        self._float_positions = [self.passed.index(p) for p in self.floats]
        touched = {getattr(item, "tensor", None) for s in program.steps for item in s.arguments}
        #: The tensors that no launch is given, for which None will do.
        self.optional = {p.name for p in self.tensors if not (p.name in touched or p.descriptor)}
        self._pairs = [
            (i, j)
            for i, a in enumerate(self.tensors)
            for j, b in enumerate(self.tensors)
            if a.written and (j > i or (j < i and not b.written)) and b.name not in self.optional
        ]

    def error(self, parameter: TensorParameter | ScalarParameter, text: str) -> ArgumentError:
        return ArgumentError(f"{self.name}: argument {parameter.name}: {text}")

    def read(self, args: Sequence[Any]) -> tuple[list[Array], tuple[Any, ...], list[np.generic]]:
        """The arguments by kind: tensors, integers followed by descriptors' settings, floats."""
        if len(args) != len(self.passed):
            names = ", ".join(parameter.name for parameter in self.passed)
            hint = f"\nLeave out {', '.join(self._outputs)}: outputs are allocated and returned."
            raise ArgumentError(
                f"{self.name} takes {len(self.passed)} arguments ({names}), not {len(args)}"
                + (hint if self._outputs and len(args) > len(self.passed) else "")
            )
        arrays, integers, settings = [], [], []
        for parameter, value in zip(self.passed, args, strict=True):
            if value is None and parameter.name in self.optional:
                arrays.append(Array(None, "numpy", 0, ABSENT))
            elif isinstance(parameter, TensorParameter) and parameter.descriptor:
                array, described = self._named(parameter, split, parameter, value)
                arrays.append(array)
                settings.append(described)
            elif isinstance(parameter, TensorParameter):
                arrays.append(self._named(parameter, view_of, value))
            elif DTYPES[parameter.dtype].kind != "float":
                integers.append(self._named(parameter, _integer, value, parameter.dtype))
        return _placed(arrays), (*integers, *settings), self.read_floats(args)

    def read_floats(self, args: Sequence[Any]) -> list[np.generic]:
        pairs = zip(self.floats, self._float_positions, strict=True)
        return [self._named(p, _float, args[position], p.dtype) for p, position in pairs]

    def _named(
        self, parameter: TensorParameter | ScalarParameter, read: Callable[..., _Read], *args: Any
    ) -> _Read:
        """What `read` gives, with the parameter's name in its error."""
        try:
            return read(*args)
        except ArgumentError as error:
            raise self.error(parameter, error.message) from error.__cause__

    def device_of(self, arrays: list[Array]) -> int | None:
        """The one GPU that holds all the arrays, or None if the host does."""
        for parameter, array in zip(self.tensors, arrays, strict=True):
            if array.device != arrays[0].device:
                here, there = (
                    "the host" if a.device is None else f"GPU {a.device}"
                    for a in (array, arrays[0])
                )
                raise self.error(
                    parameter,
                    f"it is on {here}, but {self.tensors[0].name} is on {there}\n"
                    "Move all tensors to one device.",
                )
        return arrays[0].device if arrays else None

    def realigned(self, arrays: list[Array]) -> list[Array]:
        """With a copy of each input on the host that needs more alignment than NumPy gives."""

        def is_short(parameter: TensorParameter, array: Array) -> bool:
            excess = array.address % parameter.alignment_bytes
            is_input = array.device is None and not parameter.written
            return is_input and excess > 0 and excess % _HOST_ALIGNMENT_BYTES == 0

        pairs = zip(self.tensors, arrays, strict=True)
        return [host_copy(array) if is_short(tensor, array) else array for tensor, array in pairs]

    def overwritten(self, arrays: list[Array]) -> set[int]:
        """The inputs that are also passed as an output, and that a copy can stand in for."""
        return {
            j
            for i, j in self._pairs
            if _same_elements(arrays[i], arrays[j])
            if self.tensors[j].name in self.tensors[i].replaces
        }

    def check_memory(self, arrays: list[Array], spans: Sequence[int], copies: bool = False) -> None:
        """The checks that depend on addresses, and so are made on every call.

        `copies` says that the call will copy the inputs that are `overwritten`.
        """
        for parameter, array, span in zip(self.tensors, arrays, spans, strict=False):
            if parameter.written and not array.writable:
                text = "it is read-only, but the kernel writes it\nPass a writable copy."
                raise self.error(parameter, text)
            if span and not array.address:
                raise self.error(parameter, NO_MEMORY)
            if span and (excess := array.address % parameter.alignment_bytes):
                raise self.error(
                    parameter,
                    f"its address is {excess} bytes past a multiple of {parameter.alignment_bytes}"
                    f"\nThe kernel needs it aligned to {parameter.alignment_bytes} bytes. "
                    "Pass a copy, or start the slice at an aligned element.",
                )
        for i, j in self._pairs:
            a, b = arrays[i], arrays[j]
            near = a.address < b.address + spans[j] and b.address < a.address + spans[i]
            if (
                near
                and not (copies and j in self.overwritten(arrays))
                and _overlap(a.raw(), b.raw())
            ):
                other = self.tensors[j]
                raise self.error(
                    self.tensors[i],
                    f"the kernel writes it, and it overlaps {other.name}\n"
                    f"{self._why_apart(i, j, arrays)}, so pass a copy of one of them.",
                )

    def _why_apart(self, i: int, j: int, arrays: list[Array]) -> str:
        target, other = self.tensors[i], self.tensors[j]
        if other.written or not _same_elements(arrays[i], arrays[j]):
            return "Blocks run in any order"
        if other.name in target.replaces:
            return "A graph cannot copy its input as a call does"
        return f"It may read {other.name} after it has written there"


def _same_elements(a: Array, b: Array) -> bool:
    """Whether they are one array, which may be seen in two shapes or types if it has no gaps."""
    x, y = a.format, b.format
    is_dense = all(form.span_bytes == math.prod(form.shape) * form.itemsize for form in (x, y))
    is_alike = x[1:] == y[1:] or (is_dense and x.span_bytes == y.span_bytes)
    return a.address == b.address and x.span_bytes > 0 and is_alike


def _placed(arrays: list[Array]) -> list[Array]:
    """Each None takes the library and the device of a real argument, as the outputs will."""
    like = next((array for array in arrays if array.format is not ABSENT), None)
    place = like.owner if like else np.empty(0, np.uint8), like.library if like else "numpy"
    device, stream = (like.device, like.stream) if like else (None, None)
    return [
        Array(*place, 0, ABSENT, device, True, stream) if a.format is ABSENT else a for a in arrays
    ]


class Sizes:
    """The values of a program's symbols in one call, and the check of every tensor's format."""

    def __init__(
        self, signature: Signature, formats: Sequence[Format], integers: Sequence[int], sms: int
    ) -> None:
        self._signature = signature
        self.values = {p.name: value for p, value in zip(signature.integers, integers, strict=True)}
        self._origins = {name: f"argument {name}" for name in self.values}
        self.values[SM_COUNT] = sms
        tensors = [
            (p, self._logical(p, f))
            for p, f in zip(signature.tensors, formats, strict=True)
            if not p.descriptor and f != ABSENT
        ]
        facts = [fact for parameter, form in tensors for fact in _facts(parameter, form)]
        # Bare symbols first, then `n + 1` and the like for as long as those give anything new.
        known = -1
        while known < len(self.values):
            known = len(self.values)
            for formula, value, origin in sorted(facts, key=lambda f: isinstance(f[0], tuple)):
                for name, found in solve(formula, value, self.values).items():
                    if found >= 0:
                        self.values[name], self._origins[name] = found, origin
        for parameter, _ in tensors:
            for axis, stride in enumerate(parameter.strides or (), 1):
                if isinstance(stride, str):
                    self.values.setdefault(stride, int(axis == len(parameter.shape)))
        for parameter, form in tensors:
            self._check_shape(parameter, form)
            self._check_strides(parameter, form)

    def evaluate(self, formula: Formula) -> int:
        try:
            return compiled(formula)(self.values)
        except KeyError as error:
            raise ArgumentError(
                f"{self._signature.name}: no argument gives a value to {error.args[0]}\n"
                "Use it as a size of an input tensor, or make it a scalar parameter."
            ) from None
        except (ArithmeticError, ValueError) as error:
            raise ArgumentError(
                f"{self._signature.name}: cannot compute {show(formula)}: {error}"
                + self.explain(formula)
            ) from None

    def explain(self, *formulas: Formula) -> str:
        """A line for each of the formulas' symbols, with its value and where that came from."""
        names = sorted(set().union(*map(symbols, formulas)) & self._origins.keys())
        return "".join(f"\n{n} is {self.values[n]}, from {self._origins[n]}." for n in names)

    def format_of(self, parameter: TensorParameter) -> Format:
        """The format in which to allocate an output or a workspace."""
        if parameter.descriptor:
            raise self._signature.error(parameter, "it cannot be returned\nTake it out of out_idx.")
        shape = tuple(map(self.evaluate, parameter.shape))
        strides = row_major(shape)
        if parameter.strides is not None:
            for formula, dense in zip(parameter.strides, strides, strict=True):
                self.values.update(solve(formula, dense, self.values))
            strides = tuple(map(self.evaluate, parameter.strides))
        problem = "is negative" if min((*shape, *strides), default=0) < 0 else ""
        dtype = _STORAGE.get(parameter.dtype, (parameter.dtype,))[0]
        if _is_packed(parameter):
            if not shape or strides[-1] != 1 or any(n % 2 for n in (shape[-1], *strides[:-1])):
                problem = "does not fill whole bytes with two elements each"
            else:
                shape = (*shape[:-1], shape[-1] // 2)
                strides = (*(stride // 2 for stride in strides[:-1]), 1)
        if problem:
            raise ArgumentError(
                f"{self._signature.name}: {parameter.name} would have shape {shape} and strides "
                f"{strides}, which {problem}{self.explain(*parameter.shape)}"
            )
        return Format(dtype, shape, strides, DTYPES[parameter.dtype].bytes)

    def _logical(self, parameter: TensorParameter, form: Format) -> Format:
        """Check the dtype and rank, and count packed elements singly."""
        error = self._signature.error
        if form.dtype not in _STORAGE.get(parameter.dtype, (parameter.dtype,)):
            remedy = "Convert it, or compile the kernel for that dtype."
            if _is_packed(parameter):
                remedy = "Pack two to a byte, low nibble first, as uint8 with half the last size."
            text = f"its dtype is {form.dtype}, but the kernel takes {parameter.dtype}\n{remedy}"
            raise error(parameter, text)
        if len(form.shape) != len(parameter.shape):
            raise error(
                parameter,
                f"its shape {form.shape} has rank {len(form.shape)}, but the kernel takes shape "
                f"{show_all(parameter.shape)}\nReshape it.",
            )
        if not _is_packed(parameter) or not form.shape:
            return form
        if form.shape[-1] > 1 and form.strides[-1] != 1 and 0 not in form.shape:
            text = f"its last stride is {form.strides[-1]}\nPacked rows must be contiguous."
            raise error(parameter, text)
        shape = (*form.shape[:-1], 2 * form.shape[-1])
        return form._replace(shape=shape, strides=(*(2 * s for s in form.strides[:-1]), 1))

    def _check_shape(self, parameter: TensorParameter, form: Format) -> None:
        expected = tuple(map(self.evaluate, parameter.shape))
        wrong = [f for f, a, b in zip(parameter.shape, expected, form.shape, strict=True) if a != b]
        if wrong:
            note = ", with two elements in each byte" if _is_packed(parameter) else ""
            raise self._signature.error(
                parameter,
                f"its shape is {form.shape}{note}, but the kernel takes "
                f"{show_all(parameter.shape)}{self.explain(*wrong)}\n"
                f"Pass shape {expected}, or compile the kernel for these sizes.",
            )

    def _check_strides(self, parameter: TensorParameter, form: Format) -> None:
        axes = _used_axes(form)
        formulas = row_major(form.shape) if parameter.strides is None else parameter.strides
        remedy = "Pass a contiguous copy"
        if any(form.strides[axis] < 0 for axis in axes):
            problem = "and none may be negative"
        elif wrong := [formulas[a] for a in axes if self.evaluate(formulas[a]) != form.strides[a]]:
            problem = f"but the kernel takes {show_all(formulas)}{self.explain(*wrong)}"
            if parameter.strides is None:
                remedy += ", or declare the parameter as a T.StridedTensor"
            else:
                remedy = "Pass an array with those strides, or compile the kernel for these"
        elif parameter.written and _overlaps_itself(form):
            problem = "so its elements share memory, and the kernel writes them"
        else:
            return
        text = f"its strides are {form.strides} elements, {problem}\n{remedy}."
        raise self._signature.error(parameter, text)


def _used_axes(form: Format) -> list[int]:
    """The axes whose strides enter some element's address."""
    return [] if 0 in form.shape else [axis for axis, size in enumerate(form.shape) if size > 1]


def _facts(parameter: TensorParameter, form: Format) -> list[tuple[Formula, int, str]]:
    name = parameter.name
    facts = [(f, form.shape[a], f"{name}.shape[{a}]") for a, f in enumerate(parameter.shape)]
    if strides := parameter.strides:
        facts += [(strides[a], form.strides[a], f"{name}.strides[{a}]") for a in _used_axes(form)]
    return facts


def _overlaps_itself(form: Format) -> bool:
    """Errs towards yes, but only for interleavings that slicing and transposing cannot make."""
    covered = 1
    for stride, size in sorted((form.strides[a], form.shape[a]) for a in _used_axes(form)):
        if stride < covered:
            return True
        covered += stride * (size - 1)
    return False


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, _OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@cache
def integer_range(dtype: str) -> range:
    kind, bits = DTYPES[dtype].kind, DTYPES[dtype].bits
    if kind == "int":
        return range(-(1 << bits - 1), 1 << bits - 1)
    return range(2 if kind == "bool" else 1 << bits)


def _integer(value: Any, dtype: str) -> int:
    try:
        number = int(value if isinstance(value, np.bool_) else operator.index(value))
    except TypeError:
        text = f"it is a {type(value).__name__}, but the kernel takes {dtype}\nPass an int."
        raise ArgumentError(text) from None
    if number not in (allowed := integer_range(dtype)):
        raise ArgumentError(
            f"{number} does not fit {dtype}\nPass {allowed[0]} to {allowed[-1]}, or widen the type."
        )
    return number


def _float(value: Any, dtype: str) -> np.generic:
    if not hasattr(value, "__float__") or getattr(value, "shape", None) or isinstance(value, str):
        text = f"it is a {type(value).__name__}, but the kernel takes {dtype}\nPass a float."
        raise ArgumentError(text)
    try:
        exact = float(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise ArgumentError(f"it cannot be a {dtype}: {error}") from None
    kind, largest = _float_type(dtype)
    # Only near the limit does rounding decide, and silencing NumPy costs more than all the rest.
    if abs(exact) <= largest:
        return kind(exact)
    with np.errstate(over="ignore"):
        number = kind(exact)
    if math.isfinite(exact) and not math.isfinite(number.item()):
        raise ArgumentError(f"{value} does not fit {dtype}\nScale it, or widen the type.")
    return number


@cache
def _float_type(dtype: str) -> tuple[Callable[[float], np.generic], float]:
    kind = DTYPES[dtype].numpy.type
    return kind, float(ml_dtypes.finfo(kind).max)
