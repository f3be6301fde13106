"""A traced `score_mod` or `mask_mod` as plain data: its value in a kernel, and its derivative.

A formula is part of a `Problem`, so equal formulas share a kernel. As text it is an argument of the
PyTorch operators, and so is stored in exported programs.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import tilegen.language as T
from tilegen.errors import ArgumentError
from tilegen.ir.intrinsics import FUNCTIONS
from tilegen.language.tracing.values import apply, binary

_VERSION = 1
INPUTS = ("score", "batch", "head", "query", "key")
#: Factors in this range can be merged with no fear of overflow.
_MODERATE = 1e-9, 1e9


class Step(NamedTuple):
    #: One of `INPUTS` or `FUNCTIONS`, an operator's name as `binary` takes it, or one of
    #: "constant", "read", "size", "cast", "select" and "invert".
    op: str
    dtype: str
    #: The numbers of earlier steps.
    operands: tuple[int, ...] = ()
    #: A constant as text, in which NaN equals itself; or an array's number, and for a size an axis.
    detail: tuple[Any, ...] = ()

    @property
    def number(self) -> Any:
        return (float if "float" in self.dtype else int)(self.detail[0])


class Formula(NamedTuple):
    #: "score_mod" or "mask_mod".
    name: str
    #: The last gives the result.
    steps: tuple[Step, ...]
    #: The dtype and the rank of each array that it reads.
    arrays: tuple[tuple[str, int], ...]

    def text(self) -> str:
        return json.dumps([_VERSION, *self])

    def uses(self, name: str) -> bool:
        return any(step.op == name for step in self.steps)

    def depending_on(self, *names: str) -> set[int]:
        """The steps whose values follow from any of these inputs."""
        found: set[int] = set()
        for number, step in enumerate(self.steps):
            if step.op in names or not found.isdisjoint(step.operands):
                found.add(number)
        return found

    def reads_by(self, *names: str) -> bool:
        """Whether one element that it reads depends on all of these inputs."""
        steps = set.intersection(*map(self.depending_on, names))
        return any(self.steps[number].op == "read" for number in steps)

    def array_name(self, number: int) -> str:
        return f"{self.name}_array_{number}"

    @property
    def is_mask(self) -> bool:
        return self.name == "mask_mod"

    def parameters(self) -> dict[str, Any]:
        """Rows of a run-time length get a second kernel, for when they are not aligned.

        A mask is read too seldom to gain by that, so its arrays have a last axis of 1.
        """
        found = {}
        for number, (dtype, rank) in enumerate(self.arrays):
            name, axes = self.array_name(number), range(max(rank, 1))
            shape = [T.dynamic(f"{name}_size_{axis}") for axis in axes]
            strides = [T.dynamic(f"{name}_stride_{axis}") for axis in axes[:-1]]
            if self.is_mask:
                found[name] = T.Tensor((*shape, 1), dtype)
            else:
                found[name] = T.StridedTensor(shape, (*strides, 1), dtype)
        return found

    def on_products(self, scale: float) -> tuple[Formula, float]:
        """A formula of `q @ k.T` before its scaling, and a positive factor that it leaves out.

        Such a factor keeps the order of the scores, so it can wait for the exponential's FMA.
        """
        builder, new = Builder(), list[int]()
        for step in self.steps:
            number = builder.add(step._replace(operands=tuple(new[n] for n in step.operands)))
            new.append(builder.times(number, scale) if step.op == "score" else number)
        inner, factor = builder.factored(new[-1])
        inner, factor = (inner, factor) if factor > 0 else (new[-1], 1.0)
        return self._replace(steps=builder.needed_by(inner)), factor

    def compute(self, step: Step, operands: Sequence[Any], t: Any) -> Any:
        """One step that is no input. `t` has the kernel's parameters."""
        if step.op in ("read", "size"):
            array = getattr(t, self.array_name(step.detail[0]))
            if step.op == "size":
                return array.shape[step.detail[1]]
            return array[(*operands, 0, 0)[: len(array.shape)]]
        if step.op in ("constant", "cast"):
            return T.cast(operands[0] if operands else step.number, step.dtype)
        if step.op == "reinterpret":
            return T.reinterpret(operands[0], step.dtype)
        if step.op in FUNCTIONS:
            return apply(step.op, operands[0].dtype, *operands, result=step.dtype)
        if step.op == "select":
            return T.if_then_else(*operands)
        return ~operands[0] if step.op == "invert" else binary(step.op, *operands)

    def values(self, t: Any, *inputs: Any) -> list[Any]:
        """Each step's value. `inputs` are the function's arguments."""
        given, found = dict(zip(INPUTS[::-1], inputs[::-1], strict=False)), list[Any]()
        for step in self.steps:
            if step.op in INPUTS:
                found.append(T.cast(given[step.op], step.dtype))
            else:
                found.append(self.compute(step, [found[n] for n in step.operands], t))
        return found

    def value(self, t: Any, *inputs: Any) -> Any:
        return self.values(t, *inputs)[-1]

    def value_and_slope(self, t: Any, *inputs: Any) -> tuple[Any, Any]:
        """The slope is the derivative by the score, and a Python number if it is constant."""
        values, slopes = self.values(t, *inputs), dict[int, Any]()
        for number, step in enumerate(self.steps):
            operands = [values[n] for n in step.operands]
            if step.op == "score":
                slopes[number] = 1.0
            elif "float" in step.dtype and not slopes.keys().isdisjoint(step.operands):
                inner = [slopes.get(n) for n in step.operands]
                slopes[number] = _chained(step.op, values[number], operands, inner)
        return values[-1], slopes.get(len(values) - 1, 0.0)

    def check_differentiable(self) -> None:
        moving = self.depending_on("score")
        if any(self.steps[number].op == "reinterpret" for number in moving):
            raise ArgumentError(
                f"{self.name} reads the score's bits with T.reinterpret, which has no derivative\n"
                "For a backward pass, write it with arithmetic and the functions of floats."
            )


@lru_cache(maxsize=256)
def parsed(text: str) -> Formula:
    version, *fields = json.loads(text)
    if version != _VERSION:
        raise ArgumentError(
            f"a traced score_mod or mask_mod has version {version}, and this tilegen reads "
            f"{_VERSION}\nUpgrade tilegen, or export the program again."
        )
    name, rows, arrays = fields
    steps = (Step(op, dtype, tuple(used), tuple(detail)) for op, dtype, used, detail in rows)
    return Formula(name, tuple(steps), tuple((dtype, rank) for dtype, rank in arrays))


class Builder:
    """Numbers steps so that equal ones have one number, and merges constant factors."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        if step.dtype == "float32" and step.op in ("mul", "truediv"):
            a, b = step.operands
            if factor := self._factor(b):
                return self.times(a, factor if step.op == "mul" else 1 / factor)
            if step.op == "mul" and (factor := self._factor(a)):
                return self.times(b, factor)
        return self._number(step)

    def constant(self, value: float, dtype: str) -> int:
        return self._number(Step("constant", dtype, (), (repr(value),)))

    def times(self, number: int, factor: float) -> int:
        inner, earlier = self.factored(number)
        if earlier * factor == 1:
            return inner
        return self._number(
            Step("mul", "float32", (inner, self.constant(earlier * factor, "float32")))
        )

    def factored(self, number: int) -> tuple[int, float]:
        """A step as another one times a constant."""
        step = self.steps[number]
        is_product = step.op == "mul" and step.dtype == "float32"
        factor = self._factor(step.operands[1]) if is_product else None
        return (step.operands[0], factor) if factor else (number, 1.0)

    def needed_by(self, result: int) -> tuple[Step, ...]:
        needed = {result}
        for number in range(result, -1, -1):
            needed.update(self.steps[number].operands if number in needed else ())
        new = {old: position for position, old in enumerate(sorted(needed))}
        steps = (self.steps[old] for old in new)
        return tuple(s._replace(operands=tuple(new[n] for n in s.operands)) for s in steps)

    def _factor(self, number: int) -> float | None:
        step, (least, most) = self.steps[number], _MODERATE
        return step.number if step.op == "constant" and least < abs(step.number) < most else None

    def _number(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]


def _sign(x: Any) -> Any:
    return T.if_then_else(x > 0, 1.0, T.if_then_else(x < 0, -1.0, 0.0))


#: From a step's result and operands, its derivative by each operand.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "cast": lambda y, x: (1.0,),
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "truediv": lambda y, a, b: (1 / b, -y / b),
    "fma": lambda y, a, b, c: (b, a, 1.0),
    "fmod": lambda y, a, b: (1.0, -T.trunc(a / b)),
    "pow": lambda y, a, b: (b * T.pow(a, b - 1), y * T.log(a)),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "copysign": lambda y, a, b: (_sign(a) * _sign(y), 0.0),
    "abs": lambda y, x: (_sign(x),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "exp10": lambda y, x: (y * math.log(10),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (1 / math.log(2) / x,),
    "log10": lambda y, x: (1 / math.log(10) / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "rsqrt": lambda y, x: (-0.5 * y / x,),
    "erf": lambda y, x: (T.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sin": lambda y, x: (T.cos(x),),
    "cos": lambda y, x: (-T.sin(x),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: (T.rsqrt(1 - x * x),),
    "acos": lambda y, x: (-T.rsqrt(1 - x * x),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "sinh": lambda y, x: (T.cosh(x),),
    "cosh": lambda y, x: (T.sinh(x),),
    "tanh": lambda y, x: (1 - y * y,),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "nearbyint"), lambda y, x: (0.0,)),
}


def _chained(op: str, result: Any, operands: Sequence[Any], slopes: Sequence[Any]) -> Any:
    """The chain rule for one step. A slope of None is that of a value which the score leaves be."""
    if op in ("select", "min", "max"):
        first, second = (0.0 if slope is None else slope for slope in slopes[-2:])
        takes_first = operands[0] if op == "select" else result == operands[0]
        is_same = isinstance(first, float) and isinstance(second, float) and first == second
        return first if is_same else T.if_then_else(takes_first, first, second)
    result, *wide = (T.cast(value, "float32") for value in (result, *operands))
    terms = []
    for partial, slope in zip(_PARTIALS[op](result, *wide), slopes, strict=True):
        if slope is not None:
            terms.append(_product(getattr(partial, "is_constant", False), partial, slope))
    return sum(terms[1:], terms[0])


def _product(is_constant: bool, partial: Any, slope: Any) -> Any:
    """A factor of zero wins over infinity, as in the tails of `1 / (1 + exp(-x))`."""
    partial = partial.value if is_constant else partial
    if isinstance(partial, float) or isinstance(slope, float):
        return partial * slope
    return T.if_then_else((partial == 0) | (slope == 0), 0.0, partial * slope)
