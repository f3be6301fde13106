"""Random integer expressions at the limits of their types, against Python's exact arithmetic.

TILEGEN_FUZZ_PROGRAMS=2000 pytest tests/fuzz/test_integers.py tries a hundred times as many.
"""

import operator
import os
import random

import numpy as np
import pytest
from tvm import tirx

from tests.kernels.harness import assert_equal, run
from tilegen.ir import nodes
from tilegen.ir.expr import SIGNED, cast, const, dtype_of, variable
from tilegen.ir.facts import Facts
from tilegen.ir.printer import show

EXPRESSIONS = 40 * int(os.environ.get("TILEGEN_FUZZ_PROGRAMS", "20"))
SEED = int(os.environ.get("TILEGEN_FUZZ_SEED", "0"))
POINTS = 24

ARITHMETIC = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    tirx.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    tirx.Min: min,
    tirx.Max: max,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
}
SHIFTS = {tirx.LShift: operator.lshift, tirx.RShift: operator.rshift}
COMPARISONS = {getattr(tirx, name.upper()): getattr(operator, name) for name in ("lt", "le", "eq")}
KINDS = [*ARITHMETIC, *SHIFTS, *list(ARITHMETIC)[:5] * 2, tirx.Select, tirx.Cast, "name", "loop"]


TYPES = ["int32"] * 3 + ["int64", "int64", "uint32", "int8", "uint64"]


def held(dtype):
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def wrapped(value, dtype):
    low, high = held(dtype)
    return (value - low) % (high - low + 1) + low


class Sampler:
    """Draws expressions, each with its value at some points; None where it has no meaning."""

    def __init__(self, rng, kinds=KINDS):
        self.kinds = kinds
        self.rng, self.facts, self.variables = rng, Facts(), {dtype: [] for dtype in TYPES}
        for dtype, known in self.variables.items():
            known.append((variable("x", dtype), [self.number(dtype) for _ in range(POINTS)]))
            if dtype not in SIGNED:
                continue
            size, factor = variable("n", dtype), rng.choice([1, 1, 8])
            self.facts.multiple(size, factor, size=True)
            sizes = [abs(self.number("int32") + 1) % 2**31 // factor for _ in range(POINTS)]
            known.append((size, [each * factor for each in sizes]))

    def number(self, dtype):
        rng, most = self.rng, held(dtype)[1]
        far = [most, most - 1, -most - 1, -most, most // 2 + 1, most // 3, 65536, 10**9]
        near = [rng.randint(-9, 9), rng.choice([1, 2, 3, 4, 64])]
        return wrapped(rng.choice([*near, rng.choice(far)]), dtype)

    def integer(self, dtype, depth):
        rng = self.rng
        if depth <= 0:
            number = self.number(dtype)
            return rng.choice([(const(number, dtype), [number] * POINTS), *self.variables[dtype]])
        kind, (a, left) = rng.choice(self.kinds), self.integer(dtype, depth - 1)
        if kind in ("name", "loop"):
            return self.named(a, left, kind)
        if kind is tirx.Cast:
            a, left = self.integer(rng.choice(list(self.variables)), depth - 1)
            values = each_point(lambda x: wrapped(x, dtype), dtype, left)
            return (a if dtype_of(a) == dtype else tirx.Cast(dtype, a)), values
        if kind in SHIFTS:
            b, right = self.integer(dtype, 0)
            b, right = (
                tirx.FloorMod(b, const(31, dtype)),
                each_point(lambda x: x % 31, dtype, right),
            )
            if rng.random() < 0.7:
                b, right = const(count := rng.randrange(31), dtype), [count] * POINTS
            return kind(a, b), each_point(SHIFTS[kind], dtype, left, right)
        b, right = self.integer(dtype, rng.randrange(depth))
        if rng.random() < 0.4:
            b, right = const(number := self.number(dtype), dtype), [number] * POINTS
        if kind is tirx.Select:
            test, tests = self.condition(dtype, depth - 1)
            chosen = each_point(lambda t, x, y: x if t else y, dtype, tests, left, right)
            return kind(test, a, b), chosen
        return kind(a, b), each_point(ARITHMETIC[kind], dtype, left, right)

    def named(self, expr, values, kind):
        var = variable("z", dtype_of(expr))
        if kind == "name":
            self.facts.define(var, expr)
        else:
            self.facts.count(var, expr)
            values = [self.rng.choice([0, n - 1]) if n and n > 0 else None for n in values]
        self.variables[dtype_of(expr)].append((var, values))
        return var, values

    def condition(self, dtype, depth):
        kind = self.rng.choice(list(COMPARISONS))
        sides = [self.integer(dtype, depth), self.integer(dtype, self.rng.choice([0, 0, depth]))]
        (a, left), (b, right) = self.rng.sample(sides, 2)
        return kind(a, b), each_point(COMPARISONS[kind], dtype, left, right)


def each_point(function, dtype, *columns):
    def at(arguments):
        try:
            value = None if None in arguments else function(*arguments)
        except ZeroDivisionError:
            return None
        if value is None or wrapped(value, dtype) == value:
            return value
        return None if dtype in SIGNED else wrapped(value, dtype)

    return [at(arguments) for arguments in zip(*columns, strict=True)]


def test_no_fact_is_false():
    claims = 0
    for number in range(EXPRESSIONS):
        rng = random.Random(f"{SEED} {number}")
        sampler, dtype = Sampler(rng), rng.choice(TYPES)
        facts = sampler.facts
        for draw in (sampler.integer, sampler.condition, sampler.condition):
            expr, values = draw(dtype, rng.randint(1, 4))
            (low, high), divisor, known = facts.bounds(expr), facts.divisor(expr), facts.value(expr)
            for value in set(values) - {None}:
                divides = value % divisor == 0 if divisor else value == 0
                holds = low <= value <= high and divides and known in (None, value)
                assert holds, f"expression {number}, {show(expr)}, can be {value}"
                claims += known is not None
    assert claims > EXPRESSIONS // 4


def compiled(sampler, drawn):
    """Each point is a thread, which stores each expression and reads a tensor at it."""
    thread, one = variable("thread"), const(1)
    inputs = [pair for known in sampler.variables.values() for pair in known]
    given = [nodes.Buffer("given", (POINTS,), dtype_of(var), "global") for var, _ in inputs]
    table = nodes.Buffer("table", (64,), "int32", "global")
    defined, results, read = (
        nodes.Buffer(name, (len(drawn), POINTS), dtype, "global")
        for name, dtype in (("defined", "bool"), ("results", "int64"), ("read", "int32"))
    )
    body = [nodes.Let(var, b.load([thread])) for (var, _), b in zip(inputs, given, strict=True)]
    for number, (value, _) in enumerate(drawn):
        place = const(number), thread
        if dtype_of(value) == "bool":
            work = [nodes.If(value, (nodes.Store(results, place, const(1, "int64")),))]
        else:
            index = value if dtype_of(value) != "int8" else cast(value, "int32")
            work = [nodes.Store(results, place, cast(value, "int64"))]
            work.append(nodes.Store(read, place, table.load([index])))
        body.append(nodes.If(tirx.And(thread < POINTS, defined.load(place)), tuple(work)))
    blocks = tuple(variable(name) for name in "xyz")
    kernel = nodes.Kernel("exact", (one, one, one), blocks, 32, thread, tuple(body))
    buffers = (*given, table, defined, results, read)
    arrays = [np.array(values, dtype_of(var)) for var, values in inputs]
    arrays += [np.arange(1, 65, dtype=np.int32), np.not_equal([v for _, v in drawn], None)]
    arrays += [np.zeros((len(drawn), POINTS), dtype) for dtype in (np.int64, np.int32)]
    run(nodes.Function("exact", buffers, (kernel,), buffers=buffers), *arrays)
    return arrays[-2:]


@pytest.mark.parametrize("batch", range(EXPRESSIONS // 400))
def test_compiled_arithmetic_is_exact(batch):
    rng = random.Random(f"{SEED} batch {batch}")
    sampler = Sampler(rng, [kind for kind in KINDS if kind not in ("name", "loop")])
    draws = [sampler.integer, sampler.integer, sampler.condition]
    drawn = [rng.choice(draws)(rng.choice(TYPES), rng.randint(1, 3)) for _ in range(60)]
    drawn = [(expr, values) for expr, values in drawn if set(values) != {None}]
    for (expr, values), result, read in zip(drawn, *compiled(sampler, drawn), strict=True):
        assert_equal(result, [wrapped(value or 0, "int64") for value in values], show(expr))
        inside = [
            value is not None and 0 <= value < 64 and dtype_of(expr) != "bool" for value in values
        ]
        assert_equal(read, [ok and v + 1 for ok, v in zip(inside, values, strict=True)], show(expr))


def test_a_chain_that_doubles_at_each_step_keeps_its_range_and_its_divisor():
    facts, z = Facts(), variable("z")
    facts.count(z, 128)
    for _ in range(300):
        z, value = variable("z"), (z + z // 2) % 32 * 4
        facts.define(z, value)
    assert facts.within(z, 128) == (True, True)
    assert facts.divides(4, z)


def test_a_long_chain_of_increments_stays_exact():
    facts = Facts()
    first = z = variable("z")
    for _ in range(500):
        z, value = variable("z"), z + 64
        facts.define(z, value)
    assert facts.value(z - first) == 500 * 64
