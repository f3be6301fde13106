"""Run-time scalars, and the arithmetic that keeps Python's meaning on them."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from tvm import tirx

from tilegen.errors import Span
from tilegen.hardware.dtypes import DTYPES
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.expr import Expr, constant, dtype_of
from tilegen.ir.facts import Facts
from tilegen.language.tracing import host_sizes
from tilegen.language.tracing.dtypes import (
    Number,
    TypeName,
    holds,
    integer_range,
    is_float,
    is_integer,
    literal,
    name_of,
    promote,
    widened,
)
from tilegen.language.tracing.formatting import text_for
from tilegen.language.tracing.tracer import (
    ACTIVE,
    FloatDivisionError,
    Frame,
    forbid,
    here,
    is_authors,
    may_raise,
    on_device,
    refuse,
)

#: Larger expressions are cut by a `Let`. Plain Python functions name nothing, so a recurrence in
#: one would otherwise grow exponentially, and a long sum deeper than the stack.
_MOST_NODES = 128
_CONSTANTS = (tirx.IntImm, tirx.FloatImm)
_JOINS = (tirx.BitwiseOr, tirx.BitwiseXor, tirx.BitwiseAnd)


class dtype(TypeName):
    """A scalar type. It is its own name as a string, and converts: `T.float16(x)`."""

    __slots__ = ()

    def __call__(self, value: Any) -> Any:
        return convert(value, self)

    def with_lanes(self, lanes: int) -> dtype:
        return dtype(self.element + f"x{lanes}" * (lanes != 1))


#: For code in which `dtype` is the name of a variable.
DType = dtype


def _method(name: str, reflected: bool = False) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Any) -> Any:
        if not is_scalar(other):
            # Python takes what neither side can compare to be unequal.
            is_numeric = isinstance(other, numbers.Number) or hasattr(other, "__array__")
            if (name in ("eq", "ne") and not is_numeric) or hasattr(other, "as_scalar"):
                return NotImplemented
        return binary(name, other, self) if reflected else binary(name, self, other)

    return method


def _methods(name: str) -> tuple[Callable[[Value, Any], Any], Callable[[Value, Any], Any]]:
    return _method(name), _method(name, reflected=True)


class Value:
    """A scalar that is known only when the kernel runs, or a constant with a dtype.

    It wraps a TVM expression. One that reads memory needs care: after `x = [A[0]]; A[0] = 1`,
    `x[0]` must still be the old element. So if memory may have changed since the value was made,
    `use` goes back and inserts a `Let` at that earlier point.
    """

    # NumPy scalars on the left defer to our reflected operators.
    __array_ufunc__ = None

    def __init__(self, expr: Expr, frame: Frame | None = None, reads: bool = False) -> None:
        self.expr = expr
        self.type = dtype_of(expr)
        #: The innermost block that the value needs; None for constants and launch-time values.
        self.frame = frame
        #: About how many nodes the expression has, counting shared ones each time.
        self.nodes = 1
        #: Whether a minus went into it. Without one, it is never provably negative.
        self.has_minus = isinstance(expr, tirx.IntImm) and expr.value < 0
        #: For a launch-time value: the `Tracer.sizes` that already lists the sizes it needs.
        self.known_to: object = None
        #: For one that reads memory: the clock, and the position in `frame`, when it was made.
        self.made: tuple[int, int, Span | None] | None = None
        if reads:
            tracer = on_device("a tensor's element")
            self.frame = tracer.frames[-1]
            self.made = (tracer.clock, len(self.frame.body), here())

    def use(self) -> Expr:
        """The expression that has this value at the current point of the trace."""
        tracer = ACTIVE.get()
        if self.frame is None:
            if tracer and tracer.sizes is not self.known_to and not self.is_constant:
                host_sizes.require(tracer, self.expr)
                self.known_to = tracer.sizes
        elif not self.frame.is_open or tracer is None:
            refuse(
                f"a value computed in the block of {self.frame.span} is used after that block",
                "A run-time value lasts until its loop, branch or kernel ends.",
                "To carry it out, store it in a T.alloc_var made before the block.",
            )
        elif self.made and self.made[0] != tracer.clock:
            _, position, span = self.made
            var = ex.variable("value", self.type)
            self.frame.insert(position, ir.Let(var, self.expr, span=span))
            self.expr, self.made, self.nodes = var, None, 1
        return self.expr

    @property
    def dtype(self) -> DType:
        return DType(self.type)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.expr, _CONSTANTS)

    @property
    def value(self) -> Number:
        """The number, if this is a constant."""
        known = number(self)
        return self._unknown("a Python number") if known is None else known

    def standing_as(self, expr: Expr, frame: Frame | None, reads: bool = False) -> Value:
        """A value like this one, whose expression is `expr`: its own, or a variable bound to it."""
        result = Value(expr, frame, reads)
        result.nodes, result.has_minus = self.nodes if expr is self.expr else 1, self.has_minus
        return result

    def astype(self, dtype: object) -> Value:
        return convert(self, dtype)

    def equal(self, other: Any) -> Value:
        return binary("eq", self, other)

    def same_as(self, other: object) -> bool:
        return isinstance(other, Value) and bool(self.expr.same_as(other.expr))

    def _unknown(self, wanted: str) -> NoReturn:
        forbid(
            f"Python needs {wanted} here, but {self} is known only at run time",
            "The index of a range() loop is a run-time value too; a loop over a list unrolls.",
            "A helper that branches or loops on run-time values needs @T.macro.",
        )

    def __bool__(self) -> bool:
        if (known := number(self)) is not None:
            return bool(known)
        tracer = ACTIVE.get()
        return tracer.decide(self) if tracer and tracer.decide else self._unknown("True or False")

    def __index__(self) -> int:
        known = constant(self.expr)
        return self._unknown("an integer") if known is None else known

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __hash__(self) -> int:
        if (known := number(self)) is not None:
            return hash(known)
        # An eager function is traced again once its constants are known.
        if (tracer := ACTIVE.get()) and not (tracer.call and tracer.call.symbols):
            self._unknown("the key of a dict, a set or a cache")
        return id(self)

    def __deepcopy__(self, memo: object) -> Value:
        return self

    def __round__(self, digits: None = None) -> Value:
        if not is_float(self.type) and not digits:
            return self
        if digits is not None:
            refuse("round() of a run-time value takes no digits", "Scale it, and use T.round.")
        return convert(apply("nearbyint", widened(self.type), self), "int32")

    def __repr__(self) -> str:
        return self._text(sys._getframe(1), "")

    def __format__(self, conversion: str) -> str:
        return self._text(sys._getframe(1), conversion)

    def _text(self, caller: FrameType, conversion: str) -> str:
        if (known := number(self)) is None:
            return text_for(self, self.spelling(), caller, conversion)
        is_theirs = is_authors(caller.f_code.co_filename)
        return format(known, conversion) if is_theirs else self.spelling()

    def spelling(self) -> str:
        return str(self.expr).replace("\n", " ")

    __add__, __radd__ = _methods("add")
    __sub__, __rsub__ = _methods("sub")
    __mul__, __rmul__ = _methods("mul")
    __truediv__, __rtruediv__ = _methods("truediv")
    __floordiv__, __rfloordiv__ = _methods("floordiv")
    __mod__, __rmod__ = _methods("mod")
    __and__, __rand__ = _methods("and_")
    __or__, __ror__ = _methods("or_")
    __xor__, __rxor__ = _methods("xor")
    __lshift__, __rlshift__ = _methods("lshift")
    __rshift__, __rrshift__ = _methods("rshift")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Value, Value]:
        return other // self, other % self

    def __pow__(self, exponent: Any) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Any) -> Value:
        return power(base, self)

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        if isinstance(self.expr, tirx.FloatImm):
            return Value(ex.const(-self.expr.value, self.type))
        # 0 - x would lose the sign of a float zero.
        return binary("mul", self, -1) if is_float(self.type) else binary("sub", 0, self)

    def __abs__(self) -> Value:
        return apply("abs", widened(self.type), self)

    def __invert__(self) -> Value:
        if is_float(self.type):
            refuse(f"~ needs an integer, but {self} is {self.type}", "Use T.reinterpret first.")
        node = tirx.Not if self.type == "bool" else tirx.BitwiseNot
        return derived(node(self.use()), self)


_OPERANDS = (Value, int, float)
_SCALARS = (*_OPERANDS, np.generic, *_CONSTANTS)


def is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS)


def scalar(value: Any) -> Value | Number:
    """`value` as a run-time scalar or a Python number."""
    if isinstance(value, _OPERANDS):
        return value
    if isinstance(value, _CONSTANTS):
        return Value(value)
    if hasattr(value, "as_scalar"):
        return value.as_scalar()  # type: ignore[no-any-return]
    if isinstance(value, np.generic) and isinstance(item := value.item(), int | float):
        return item
    refuse(f"a number is needed here, not {value!r} ({type(value).__name__})")


def number(value: Value | Number) -> Number | None:
    """The value of a constant, else None."""
    if not isinstance(value, Value):
        return value
    return (
        float(value.expr.value) if isinstance(value.expr, tirx.FloatImm) else constant(value.expr)
    )


def derived(expr: Expr, *operands: object) -> Value:
    """Wrap `expr`, built from `operands`. It lasts only as long as the shortest-lived of them."""
    if isinstance(expr, _CONSTANTS):
        return Value(expr)
    frame, reads, nodes = None, False, 1
    has_minus = isinstance(expr, tirx.Sub | tirx.BitwiseNot)
    for operand in operands:
        if isinstance(operand, Value):
            reads, nodes = reads or operand.made is not None, nodes + operand.nodes
            has_minus |= operand.has_minus
            if operand.frame and (frame is None or operand.frame.depth > frame.depth):
                frame = operand.frame
        elif isinstance(operand, int):
            has_minus |= operand < 0
    result, tracer = Value(expr, frame, reads), ACTIVE.get()
    result.nodes, result.has_minus, result.known_to = nodes, has_minus, tracer and tracer.sizes
    if nodes <= _MOST_NODES:
        return result
    if tracer and tracer.frames:
        return named("value", result)
    return result.standing_as(host_sizes.abbreviated(expr), None)


def type_of(value: Value | Number) -> str:
    if isinstance(value, Value):
        return value.type
    if isinstance(value, bool | float):
        return "bool" if isinstance(value, bool) else "float32"
    for name in ("int32", "int64", "uint64"):
        if int(value) in integer_range(name):
            return name
    return "float32"


def expression(value: Any, dtype: str | None = None) -> Expr:
    """`value` for a statement that is about to be emitted, converted to `dtype`."""
    value = scalar(value)
    if not isinstance(value, Value):
        return literal(value, dtype or type_of(value))
    expr = value.use()
    if dtype is None or dtype == value.type:
        return expr
    known = number(value)
    if known is not None and (is_float(dtype) or not is_float(value.type)):
        return literal(known, dtype)
    if dtype == "bool":
        wide = widened(value.type)
        return tirx.NE(ex.cast(expr, wide), ex.const(0, wide))
    if _drops_bits(expr) and is_integer(dtype) and DTYPES[dtype].bits > DTYPES[value.type].bits:
        return ex.cast(_promoted(expr), dtype)
    return tirx.Cast(dtype, expr)


def _drops_bits(expr: Expr) -> bool:
    """Whether it is a left shift of a narrow integer, or joins such shifts bit by bit."""
    if not isinstance(expr, (tirx.LShift, *_JOINS)) or DTYPES[dtype_of(expr)].bits >= 32:
        return False
    return isinstance(expr, tirx.LShift) or _drops_bits(expr.a) or _drops_bits(expr.b)


def _promoted(expr: Expr) -> Expr:
    """In 32 bits, as C computes it. Code that packs fields, `uint32(half << 8)`, relies on that."""
    if _drops_bits(expr):
        return type(expr)(_promoted(expr.a), _promoted(expr.b))
    known = constant(expr)
    return tirx.Cast("int32", expr) if known is None else ex.const(known)


def convert(value: Any, dtype: object) -> Value:
    value, dtype = scalar(value), name_of(dtype)
    expr = expression(value, dtype)
    # A conversion to a shift's own type is how an author asks for it to wrap.
    return derived(tirx.Cast(dtype, expr) if _drops_bits(expr) else expr, value)


def named(name: str, value: Value) -> Value:
    """Evaluate `value` here, once, by binding it to a variable with a `Let`."""
    expr, tracer = value.use(), ACTIVE.get()
    if not (tracer and tracer.frames) or isinstance(expr, tirx.IntImm | tirx.FloatImm | tirx.Var):
        return value.standing_as(expr, value.frame)
    var = ex.variable(name, value.type)
    if value.made is None:
        tracer.learn(Facts.define, var, expr)
    tracer.emit(ir.Let(var, expr, span=here()))
    return value.standing_as(var, tracer.frames[-1])


def common_type(a: Value | Number, b: Value | Number, adapt: bool = False) -> str:
    """With `adapt`, a literal takes the other operand's type wherever that holds it exactly."""
    for typed, other in ((a, b), (b, a)):
        if isinstance(typed, Value) and not isinstance(other, Value) and typed.type != "bool":
            exact = holds(typed.type, other)
            if exact and (adapt or DTYPES[typed.type].bits >= 32):
                return typed.type
            if not exact and is_float(typed.type):
                return promote(typed.type, "float32")
    return promote(type_of(a), type_of(b))


_ARITHMETIC = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "truediv": tirx.Div,
    "floordiv": tirx.FloorDiv,
    "mod": tirx.FloorMod,
    "truncdiv": tirx.Div,
    "truncmod": tirx.Mod,
    "min": tirx.Min,
    "max": tirx.Max,
}
_BITWISE = {
    "and_": tirx.BitwiseAnd,
    "or_": tirx.BitwiseOr,
    "xor": tirx.BitwiseXor,
    "lshift": tirx.LShift,
    "rshift": tirx.RShift,
}
_LOGICAL = {"and_": tirx.And, "or_": tirx.Or, "xor": tirx.NE}
_COMPARISONS = {name: getattr(tirx, name.upper()) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_NODES = _ARITHMETIC | _BITWISE | _COMPARISONS
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "lshift": 0, "rshift": 0}


def binary(name: str, a: Any, b: Any) -> Value:
    """`a` and `b` combined by the operator `name`, such as "add", "lt" or "min"."""
    a, b = scalar(a), scalar(b)
    dtype = common_type(a, b, adapt=name in _BITWISE or name in ("min", "max"))
    if name == "lshift" and is_integer(dtype) and _outgrows(a, b, dtype):
        dtype = promote(dtype, "int32")
    if dtype == "bool" and name in _LOGICAL:
        return derived(_LOGICAL[name](expression(a, dtype), expression(b, dtype)), a, b)
    dtype = widened(dtype)
    if name in _COMPARISONS and dtype[0] == "u" and (_is_signed(a) or _is_signed(b)):
        # A negative number must not compare as a large one.
        dtype = "int64" if dtype != "uint64" else dtype
    if name.endswith(("div", "mod")) and number(b) is None:
        may_raise(FloatDivisionError if is_float(dtype) else ZeroDivisionError)
    if is_float(dtype):
        return _float_binary(name, a, b, dtype)
    if name == "truediv":
        refuse(f"/ of two integers, {a} and {b}", "Use //, or convert one of them to a float.")
    x, y = expression(a, dtype), expression(b, dtype)
    left, right = constant(x), constant(y)
    if right == 0 and name.endswith(("div", "mod")):
        refuse(f"{a} is divided by zero")
    if right is not None and name.endswith("shift") and not 0 <= right < DTYPES[dtype].bits:
        refuse(f"a {dtype} is shifted by {right} bits", "Convert it to a wider type first.")
    fold = {"min": min, "max": max}.get(name) or getattr(operator, name, None)
    if left is not None and right is not None and fold:
        return Value(literal(fold(left, right), "bool" if name in _COMPARISONS else dtype))
    if right is not None and right == _RIGHT_IDENTITY.get(name):
        return derived(x, a)
    if name in ("add", "mul") and left == _RIGHT_IDENTITY[name]:
        return derived(y, b)
    if (name == "mul" and 0 in (left, right)) or (name == "mod" and right == 1):
        return Value(ex.const(0, dtype))
    return derived(_NODES[name](x, y), a, b)


def _outgrows(a: Value | Number, count: Value | Number, dtype: str) -> bool:
    """Whether a left shift clearly is not meant to stay within a narrow type."""
    return not isinstance(a, Value) or (number(count) or 0) >= DTYPES[dtype].bits


def _is_signed(value: Value | Number) -> bool:
    known = number(value)
    return type_of(value).startswith("int") if known is None else known < 0


def _float_binary(name: str, a: Value | Number, b: Value | Number, dtype: str) -> Value:
    if name in _BITWISE or name.startswith("trunc"):
        refuse(
            f"this operator needs integers, not {type_of(a)} and {type_of(b)}",
            "Use T.cast for the value, or T.reinterpret for its bits.",
        )
    if name in ("floordiv", "mod"):
        # CPython's steps, which also settle infinities and the signs of zeros.
        a, b = convert(a, dtype), convert(b, dtype)
        rest = apply("fmod", dtype, a, b)
        is_short = (rest != 0) & ((rest < 0) != (b < 0))
        if name == "mod":
            return apply("copysign", dtype, select(is_short, rest + b, rest), b)
        whole = apply("floor", dtype, (a - rest) / b + 0.5) - convert(is_short, dtype)
        return apply("copysign", dtype, whole, a / b)
    return derived(_NODES[name](expression(a, dtype), expression(b, dtype)), a, b)


def apply(name: str, dtype: str, *arguments: Any, result: str | None = None) -> Value:
    """A pure function of arguments that are converted to `dtype`."""
    values = [scalar(argument) for argument in arguments]
    converted = [expression(value, dtype) for value in values]
    return derived(ex.call(name, result or dtype, *converted), *values)


def _is_negative(value: Value | Number) -> bool:
    """Whether an integer is written as a negation, or may be negative and cannot be positive."""
    if not isinstance(value, Value):
        return value < 0
    expr, tracer = value.use(), ACTIVE.get()
    low, high = tracer.facts.bounds(expr) if tracer else (0, 0)
    return low < 0 and (high <= 0 or (isinstance(expr, tirx.Sub) and constant(expr.a) == 0))


def power(base: Any, exponent: Any) -> Value:
    base, exponent = scalar(base), scalar(exponent)
    dtype = widened(common_type(base, exponent))
    if isinstance(exponent, int) and 0 <= exponent <= (64 if is_integer(dtype) else 4):
        result = convert(base if exponent else 1, dtype)
        for _ in range(exponent - 1):
            result = result * base
        return result
    if is_float(dtype):
        return apply("pow", dtype, base, exponent)
    if _is_negative(exponent):  # As in Python, the result is then a float.
        return apply("pow", "float32", base, exponent)
    if number(base) != 2:
        refuse("an integer power needs a constant exponent or the base 2", "Convert to a float.")
    return binary("lshift", 1, exponent)


def select(condition: Any, a: Any, b: Any) -> Value:
    condition, a, b = scalar(condition), scalar(a), scalar(b)
    dtype = common_type(a, b, adapt=True)
    test = expression(condition, "bool")
    if constant(test) is not None:
        return convert(a if constant(test) else b, dtype)
    return derived(tirx.Select(test, expression(a, dtype), expression(b, dtype)), condition, a, b)
