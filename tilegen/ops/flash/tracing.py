"""Runs a `score_mod` or a `mask_mod` on run-time values, to find its formula.

It may be a lambda, which has no source to rewrite. So where Python asks whether a run-time value is
true, the function is run once for each answer, and the two results are joined by a select.
"""

from __future__ import annotations

import inspect
import os
import traceback
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, NoReturn

from tvm import tirx

import tilegen.language as T
from tilegen.errors import ArgumentError, Span
from tilegen.ir import expr as ex
from tilegen.ir.nodes import Let
from tilegen.language.functions import traced
from tilegen.language.rewriting.builtin_calls import callee
from tilegen.language.tracing.tracer import Frame, is_authors, refuse, tracing
from tilegen.language.tracing.values import Value, derived, expression, is_scalar, scalar, type_of
from tilegen.ops.flash import capture
from tilegen.ops.flash.arguments import Mod
from tilegen.ops.flash.formula import INPUTS, Builder, Formula, Step, parsed

#: A function is run at most this many times, which allows eight independent branches.
_MOST_RUNS = 511
_PACKAGE = os.path.dirname(__file__)
_OPERATORS = {
    **{getattr(tirx, name.title()): name for name in ("add", "sub", "mul", "min", "max")},
    **{getattr(tirx, name.upper()): name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    tirx.FloorDiv: "floordiv",
    tirx.FloorMod: "mod",
    tirx.Div: "truncdiv",
    tirx.Mod: "truncmod",
    tirx.And: "and_",
    tirx.BitwiseAnd: "and_",
    tirx.Or: "or_",
    tirx.BitwiseOr: "or_",
    tirx.BitwiseXor: "xor",
    tirx.LShift: "lshift",
    tirx.RShift: "rshift",
}


def arguments_of(name: str) -> tuple[str, ...]:
    return INPUTS if name == "score_mod" else INPUTS[1:]


def mod_of(name: str, function: Any) -> Mod | None:
    text, arrays = trace(name, function, capture.Reader, formula_of)
    return Mod(parsed(text), arrays) if text else None


def trace(name: str, function: Any, reader: Any, look_up: Any) -> tuple[str | None, list[Any]]:
    """The text of the function's formula, and the arrays that it reads.

    `reader` and `look_up` are `capture.Reader` and `formula_of`, or PyTorch's forms of them.
    """
    if function is None:
        return None, []
    if not callable(function):
        raise ArgumentError(
            f"{name} has the type {type(function).__name__}\nPass a function of "
            f"({', '.join(arguments_of(name))}) that is written with tilegen.language."
        )
    attributes: tuple[str, ...] = ()
    while True:
        reading = reader(attributes)
        text, used, wanted = look_up(name, reading.describe(function))
        if text:
            return text, [reading.arrays[number] for number in used]
        attributes += (wanted,)


@lru_cache(maxsize=1024)
def formula_of(name: str, description: capture.Description) -> tuple[str, tuple[int, ...], str]:
    """The formula's text, and for each of its arrays the number that the description has for it.

    If the description lacks an attribute, there is no text, and the last result is its name.
    """
    explorer = _Explorer(name, description)
    try:
        steps = explorer.builder.needed_by(explorer.explore({}))
    except capture.Wanted as wanted:
        return "", (), wanted.args[0]
    used = tuple(dict.fromkeys(step.detail[0] for step in steps if step.op in ("read", "size")))

    def renumbered(step: Step) -> Step:
        if step.op not in ("read", "size"):
            return step
        return step._replace(detail=(used.index(step.detail[0]), *step.detail[1:]))

    arrays = tuple(explorer.arrays[number] for number in used)
    return Formula(name, tuple(map(renumbered, steps)), arrays).text(), used, ""


def _refuse(*lines: str) -> NoReturn:
    """At the line of the traced function that is running, if it is."""
    frames = [each for each in traceback.extract_stack() if is_authors(each.filename)]
    theirs = [each for each in frames if not each.filename.startswith(_PACKAGE)] or frames
    refuse(*lines, span=Span(theirs[-1].filename, theirs[-1].lineno or 0))


class _Array:
    """Stands for a captured array, or for the part of it that some indices have picked."""

    def __init__(self, number: int, dtype: str, rank: int, indices: tuple[Any, ...] = ()) -> None:
        self._number, self._rank, self._indices = number, rank, indices
        self.dtype, self.ndim = T.dtype(dtype), rank - len(indices)

    @property
    def shape(self) -> tuple[Value, ...]:
        axes = range(len(self._indices), self._rank)
        return tuple(Value(ex.call(f"size {self._number} {axis}", "int32")) for axis in axes)

    def __getitem__(self, key: Any) -> Any:
        given = key if isinstance(key, tuple) else (key,)
        if len(given) > self.ndim or not all(map(_is_index, given)):
            kinds = (type_of(scalar(x)) if is_scalar(x) else type(x).__name__ for x in given)
            _refuse(
                f"a captured array of rank {self.ndim} is given the indices [{', '.join(kinds)}]",
                "Give it an integer for each axis.",
            )
        indices = *self._indices, *map(_from_end, given, self.shape)
        if len(indices) < self._rank:
            return _Array(self._number, self.dtype, self._rank, indices)
        read = ex.call(f"read {self._number}", self.dtype, *map(expression, indices))
        value = derived(read, *indices)
        return T.float32(value) if "float" in self.dtype else value

    def as_scalar(self, *_: object) -> NoReturn:
        _refuse(f"a captured array of rank {self.ndim} is used as a whole", "Index it first.")

    __bool__ = __iter__ = __add__ = __sub__ = __mul__ = __truediv__ = __neg__ = as_scalar
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = as_scalar


def _is_index(value: Any) -> bool:
    return is_scalar(value) and "int" in type_of(scalar(value))


def _from_end(index: Any, size: Value) -> Any:
    """A negative index counts from the end, as in NumPy and FlexAttention."""
    index = scalar(index)
    if not isinstance(index, Value):
        return index + size if index < 0 else index
    if tracing("an index").facts.bounds(index.use())[0] >= 0:
        return index
    return T.if_then_else(index < 0, index + size, index)


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, _Array) else len(value)


class _Asked(BaseException):
    """Abandons a run, at a condition that has no answer yet."""


class _Explorer:
    def __init__(self, name: str, description: capture.Description) -> None:
        self.builder, self._name, self._description = Builder(), name, description
        #: The dtype and the rank of each captured array.
        self.arrays: dict[int, tuple[str, int]] = {}
        self._runs = 0

    def explore(self, answers: dict[int, bool]) -> int:
        """The step of the result, given that these conditions have these values."""
        self._runs += 1
        try:
            return self._run(answers)
        except _Asked as asked:
            (condition,) = asked.args
        sides = (self.explore(answers | {condition: answer}) for answer in (True, False))
        return self._joined(condition, *sides)

    def _stand_in(self, number: int, dtype: str, rank: int) -> Any:
        self.arrays[number] = dtype, rank
        return _Array(number, dtype, rank) if rank else _Array(number, dtype, rank)[()]

    def _run(self, answers: dict[int, bool]) -> int:
        with traced(self._name) as tracer:
            frame, known, inputs = tracer.open("kernel"), dict[ex.Var, int](), []
            for name in arguments_of(self._name):
                var = ex.variable(name, "float32" if name == "score" else "int32")
                known[var] = self.builder.add(Step(name, ex.dtype_of(var)))
                if name != "score":
                    tracer.facts.count(var, 2**30)
                inputs.append(Value(var, frame))

            def decide(value: Value) -> bool:
                if self._runs > _MOST_RUNS:
                    _refuse(
                        f"{self._name} branches on run-time values too often to follow each way",
                        "Use T.if_then_else, `&` and `|`. A loop needs a constant number of trips.",
                    )
                condition = self._step(expression(value, "bool"), frame, known)
                if condition not in answers:
                    raise _Asked(condition)
                return answers[condition]

            tracer.decide = decide
            return self._step(self._call(inputs), frame, known)

    def _call(self, inputs: list[Value]) -> ex.Expr:
        name, shadowed = self._name, {"len": _length, "int": callee(int), "float": callee(float)}
        function = capture.rebuild(self._description, self._stand_in, shadowed)
        is_described = isinstance(function, FunctionType | partial)
        try:
            inspect.signature(function if is_described else lambda *_: None).bind(*inputs)
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"{name} cannot take its arguments: {error}\n"
                f"Pass a function of ({', '.join(arguments_of(name))})."
            ) from None
        result = function(*inputs)
        dtype = type_of(scalar(result)) if is_scalar(result) else type(result).__name__
        if not is_scalar(result) or ("bool" if name == "score_mod" else "float") in dtype:
            wanted = "the new score" if name == "score_mod" else "whether the query sees the key"
            raise ArgumentError(f"{name} returns a {dtype}\nReturn {wanted}.")
        return expression(result, "float32" if name == "score_mod" else "bool")

    def _step(self, expr: ex.Expr, frame: Frame, known: dict[ex.Var, int]) -> int:
        for statement in frame.block():
            if not isinstance(statement, Let):
                refuse(f"{self._name} does more than compute a value", span=statement.span)
            if statement.var not in known:
                known[statement.var] = self._converted(statement.value, known)
        return self._converted(expr, known)

    def _converted(self, expr: ex.Expr, known: dict[ex.Var, int]) -> int:
        dtype, detail = ex.dtype_of(expr), tuple[int, ...]()
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return self.builder.constant(expr.value, dtype)
        if isinstance(expr, tirx.Var) and expr in known:
            return known[expr]
        if type(expr) in _OPERATORS:
            op, operands = _OPERATORS[type(expr)], [expr.a, expr.b]
            op = "truediv" if op == "truncdiv" and "float" in dtype else op
        elif isinstance(expr, tirx.Not | tirx.BitwiseNot):
            op, operands = "invert", [expr.a]
        elif isinstance(expr, tirx.Cast):
            op, operands = "cast", [expr.value]
        elif isinstance(expr, tirx.Select):
            op, operands = "select", [expr.condition, expr.true_value, expr.false_value]
        elif hasattr(expr, "args"):
            words, operands = ex.called(expr)
            op, detail = words.split()[0], tuple(map(int, words.split()[1:]))
        else:
            _refuse(f"{self._name} reads {expr}", "Use its arguments, numbers and captured arrays.")
        numbers = tuple(self._converted(operand, known) for operand in operands)
        return self.builder.add(Step(op, dtype, numbers, detail))

    def _joined(self, condition: int, a: int, b: int) -> int:
        """`a if condition else b`, with what the two have in common outside the select."""
        builder = self.builder
        first, second = builder.steps[a], builder.steps[b]
        if a == b:
            return a
        # Python's `and` and `or` give back the condition itself where it decides.
        is_false = b == condition or (second.op == "constant" and not second.number)
        if first.dtype == "bool" and is_false:
            is_plain = first.op == "constant" and first.number
            return condition if is_plain else builder.add(Step("and_", "bool", (condition, a)))
        if first.dtype == "bool" and (a == condition or (first.op == "constant" and first.number)):
            return builder.add(Step("or_", "bool", (condition, b)))
        if first._replace(operands=()) == second._replace(operands=()):
            pairs = list(zip(first.operands, second.operands, strict=True))
            (x, y), *others = [(x, y) for x, y in pairs if x != y]
            if not others and builder.steps[x].dtype == builder.steps[y].dtype:
                operands = tuple(self._joined(condition, *pair) for pair in pairs)
                return builder.add(first._replace(operands=operands))
        return builder.add(Step("select", first.dtype, (condition, a, b)))
