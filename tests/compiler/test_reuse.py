"""A jit function never gives an old kernel, and traces nothing while nothing has changed."""

import collections
import dataclasses
import enum
import functools
import itertools
import logging
import math
import os
import sys
import types
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.reference.interpreter import interpret
from tilegen.compiler import pipeline
from tilegen.compiler.jit import JITFunction


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Replaces the compiler by the interpreter, and counts traces and compilations."""
    seen, trace = collections.Counter(), JITFunction._trace

    def build(function, *_):
        seen["built"] += 1
        return lambda *arguments: interpret(function, *arguments)

    def counted(*arguments):
        seen["traced"] += 1
        return trace(*arguments)

    monkeypatch.setattr(pipeline, "build", build)
    monkeypatch.setattr(JITFunction, "_trace", counted)
    return seen


def store(A, read, held):
    A: T.Tensor((1,), T.float64)
    with T.Kernel(1, threads=1):
        A[0] = T.float64(float(read(held)))


def stored(kernel, *arguments):
    kernel(A := np.zeros(1), *arguments)
    return A[0]


def follows(read, held, change, counts, *, watched=True):
    """Passed as an argument or held by a closure, `held` gives what Python reads of it."""

    def enclosing(A):
        A: T.Tensor((1,), T.float64)
        with T.Kernel(1, threads=1):
            A[0] = T.float64(float(read(held)))

    passed, closed = tilegen.jit(store), tilegen.jit(enclosing)
    old = float(read(held))
    for _ in range(2):
        assert stored(passed, read, held) == stored(closed) == old
    assert counts == {"built": 2, "traced": 2 if watched else 4}
    change(held)
    assert stored(passed, read, held) == stored(closed) == float(read(held)) != old


@dataclasses.dataclass
class Config:
    x: object
    extra: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Layer:
    scale = 1

    def __init__(self):
        self.x = 2

    @property
    def twice(self):
        return 2 * self.x

    def scaled(self):
        return self.scale * self.x

    @classmethod
    def of_class(cls):
        return cls.scale


class Forwarding:
    def __init__(self):
        self.table = {"x": 1}

    def __getattr__(self, name):
        return getattr(SimpleNamespace(**self.__dict__["table"]), name)


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


Pair = collections.namedtuple("Pair", "first second")


def module(text):
    exec(text, vars(made := types.ModuleType("settings")))
    return made


def subclass():
    return type("Derived", (type("Middle", (Layer,), {}),), {})()


def cyclic():
    (ring := [1]).append(ring)
    return ring


def put(name, value):
    return lambda held: setattr(held, name, value)


def put_first(value):
    return lambda held: held.__setitem__(0, value)


CHANGES = {
    "nested": (lambda c: c.x.x[0], lambda: Config(Config([1])), lambda c: c.x.x.insert(0, 2)),
    "frozen": (lambda c: c.x["k"], lambda: Frozen({"k": 1}), lambda c: c.x.update(k=2)),
    "slots": (lambda s: s.x, lambda: Slotted(1), put("x", 2)),
    "tuple": (lambda p: len(p.second), lambda: Pair(1, [1]), lambda p: p.second.append(1)),
    "set": (sum, lambda: {1, 2}, lambda s: s.add(4)),
    "empty": (len, dict, lambda d: d.update(a=1)),
    "order": (lambda d: min(d, key=d.get), lambda: {1: 0, 2: 0}, lambda d: d.update({1: d.pop(1)})),
    "deque": (lambda d: d[0], lambda: collections.deque([1, 2]), lambda d: d.rotate()),
    "cycle": (lambda r: r[1][1][0], cyclic, put_first(5)),
    "array": (lambda a: a[0][0], lambda: [np.ones(10_000)], lambda a: a[0].fill(3)),
    "shape": (lambda a: a.shape[0], lambda: np.ones((2, 3)), put("shape", (3, 2))),
    "scalar": (lambda c: c.x, lambda: Config(np.float32(1)), put("x", np.float32(2))),
    "bool": (lambda v: v[0] is True, lambda: [1], put_first(True)),
    "float": (lambda v: type(v[0]) is int, lambda: [1], put_first(1.0)),
    "zero": (lambda v: math.copysign(1, v[0]), lambda: [0.0], put_first(-0.0)),
    "fraction": (lambda v: v[0], lambda: [Fraction(1, 2)], put_first(Fraction(1, 4))),
    "enum": (lambda c: c.x.value, lambda: SimpleNamespace(x=Mode.FAST), put("x", Mode.EXACT)),
    "alias": (lambda v: v[0] is v[1], lambda: [[], []], lambda v: v.__setitem__(0, v[1])),
    "property": (lambda o: o.twice, Layer, put("x", 5)),
    "method": (lambda o: o.scaled(), Layer, put("scale", 3)),
    "base": (lambda o: o.scaled(), subclass, lambda o: setattr(type(o).__base__, "scale", 4)),
    "class": (lambda k: k.of_class(), lambda: type(subclass()), put("scale", 4)),
    "patched": (lambda o: o.scaled(), subclass, lambda o: setattr(type(o), "scaled", lambda _: 9)),
    "getattr": (lambda o: getattr(o, "xy"[0]), Layer, put("x", 7)),
    "__getattr__": (lambda o: o.x, Forwarding, lambda o: o.table.update(x=2)),
    "module": (lambda m: m.X, lambda: module("X = 1"), put("X", 2)),
    "helper": (lambda m: m.f(), lambda: module("X = 1\nf = lambda: X"), put("X", 2)),
    "builtin": (lambda m: m.f(), lambda: module("f = lambda: abs(-1)"), put("abs", int)),
    "default": (lambda f: f(), lambda: lambda x=1: x, put("__defaults__", (2,))),
    "code": (lambda f: f(), lambda: lambda: 1, put("__code__", (lambda: 2).__code__)),
    "partial": (lambda f: f(), lambda: functools.partial(sum, [1]), lambda f: f.args[0].append(1)),
    "bound": (lambda f: f(), lambda: Layer().scaled, lambda f: setattr(f.__self__, "x", 6)),
    "lookup": (lambda f: f("k"), lambda: {"k": 1}.get, lambda f: f.__self__.update(k=2)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_what_can_be_watched(kind, counts):
    read, make, change = CHANGES[kind]
    follows(read, make(), change, counts)


def test_a_file_is_read_again(counts, tmp_path):
    (path := tmp_path / "scale").write_text("1")
    follows(lambda p: p.read_text(), path, lambda p: p.write_text("2"), counts, watched=False)


def test_a_large_array_is_traced_again(counts):
    follows(lambda a: a[0][0], [np.ones(1 << 20)], lambda a: a[0].fill(2), counts, watched=False)


def test_a_memoised_object_is_traced_again(counts):
    single = functools.cache(Layer)
    follows(lambda f: f().x, single, lambda f: setattr(f(), "x", 3), counts, watched=False)


def test_the_environment(counts, monkeypatch):
    def change(_):
        monkeypatch.setitem(os.environ, "SCALE", "2")

    follows(lambda name: os.environ.get(name, 1), "SCALE", change, counts)


def test_an_import_in_a_helper(counts, monkeypatch):
    def read(_):
        import numpy.linalg as algebra
        from settings import X

        return algebra.norm([X])

    monkeypatch.setitem(sys.modules, "settings", settings := module("X = 1"))
    follows(read, None, lambda _: setattr(settings, "X", 2), counts)


def test_code_that_changes_what_it_reads():
    kernel, queue, counter = tilegen.jit(store), [3, 2, 1], itertools.count(1)
    assert [stored(kernel, list.pop, queue) for _ in range(3)] == [1, 2, 3]
    assert [stored(kernel, next, counter) for _ in range(3)] == [1, 2, 3]
    assert [stored(kernel, lambda q: q.pop(), [7]) for _ in range(2)] == [7, 7]


def test_short_lived_arguments_that_share_an_address():
    kernel = tilegen.jit(store)
    assert [stored(kernel, lambda s: s.x, Slotted(x)) for x in range(20)] == list(range(20))


def test_equal_arguments_made_anew_are_not_traced(counts):
    kernel = tilegen.jit(store)
    for offset in (1, 1, 2, 1, 2):
        read = lambda c: c.x[0] + offset  # noqa: B023, E731
        assert stored(kernel, read, Config([10], [T.dynamic("n"), T.float16])) == 10 + offset
    assert counts["traced"] == 2


def test_an_argument_that_is_a_global_itself():
    kernel, default = tilegen.jit(store), [1]

    def is_default(held):
        return held is default

    assert [stored(kernel, is_default, v) for v in (default, [1], default)] == [1, 0, 1]


SETTINGS = SimpleNamespace(dtype="float32", gain=2.0, log=logging.getLogger(__name__))
TRACES = []


@T.macro
def amplified(x):
    return x * SETTINGS.gain * math.sqrt(np.log2(16))


def test_an_ordinary_kernel_is_traced_once_and_compiled_once_for_each_program(counts, monkeypatch):
    @tilegen.jit
    def make(n, name="plain"):
        TRACES.append(n)
        SETTINGS.log.debug("tracing %s", name)

        @T.prim_func
        def main(A: "T.Tensor((n,), SETTINGS.dtype)"):
            with T.Kernel(1, name=f"{name}_{n}"):
                for i in T.Parallel(max(n, 1)):
                    A[i] = amplified(A[i])

        return main

    first = make(4)
    assert make(n=4) is first and counts["traced"] == 1
    for gain, dtype in ((3.0, "float32"), (3.0, "float16")):
        monkeypatch.setattr(SETTINGS, "gain", gain)
        monkeypatch.setattr(SETTINGS, "dtype", dtype)
        make(4)(A := np.ones(4, dtype))
        assert A.tolist() == [6] * 4
    monkeypatch.setattr(SETTINGS, "gain", 2.0)
    monkeypatch.setattr(SETTINGS, "dtype", "float32")
    assert make(4) is first and counts["built"] == 3


def test_a_method_watches_only_the_attributes_that_it_uses(counts):
    class Module:
        def __init__(self):
            self.gain, self.calls, self.output = 2, 0, sys.stdout

        @tilegen.jit
        def kernel(self, A):
            A: T.Tensor((1,), T.float64)
            with T.Kernel(1):
                A[0] = self.gain

    layer = Module()
    for layer.calls, layer.gain in enumerate((2, 2, 3, 3)):
        assert stored(layer.kernel) == layer.gain
    assert counts["traced"] == 2


def test_a_scalar_that_is_used_before_it_is_declared(counts):
    @tilegen.jit
    def shifted(A, bias, step):
        A: T.Tensor((1,), T.float64)
        is_zero = bias == 0
        bias: T.float32
        if step is not None:
            step: T.float32
        with T.Kernel(1, threads=1):
            A[0] = step if is_zero else bias + step

    assert [stored(shifted, *pair) for pair in ((0, 1), (0, 2), (3, 1))] == [1, 2, 4]
    assert counts["traced"] == 2


def test_tracing_at_every_call_is_reported(caplog):
    kernel, zeros = tilegen.jit(store), itertools.repeat(0)
    for _ in range(101):
        stored(kernel, next, zeros)
    assert "type repeat" in caplog.text
