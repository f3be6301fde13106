"""Runs an MMA emitter over shapes, dtypes and transposes, against NumPy."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any

import numpy as np

import tilegen.language as T
from tilegen import sim
from tilegen.compiler import api
from tilegen.emitters import emitters, register, unregister
from tilegen.emitters.mma.registry import is_built_in
from tilegen.errors import ArgumentError, PerformanceWarning
from tilegen.hardware.dtypes import DTYPES
from tilegen.passes.mma.selection import NoEmitterError
from tilegen.runtime.backend import forced_backend

_SHAPES = ((128, 64, 64), (64, 128, 32), (48, 24, 40))
_DTYPES = (
    ("float16", "float16", "float32"),
    ("bfloat16", "bfloat16", "float32"),
    ("float16", "float16", "float16"),
    ("float32", "float32", "float32"),
    ("float8_e4m3fn", "float8_e5m2", "float32"),
    ("int8", "uint8", "int32"),
    ("float64", "float64", "float64"),
)
#: The cases take these in turn. There are five, so that each meets each of the four transposes.
_TWISTS = ("plain", "A in registers", "cleared", "negated", "B in registers")


@dataclass(frozen=True)
class _Case:
    shape: tuple[int, int, int]
    dtypes: tuple[str, str, str]
    transposes: str
    twist: str

    def __str__(self) -> str:
        shape, (a, b, c) = " x ".join(map(str, self.shape)), self.dtypes
        return f"{shape}, {a} x {b} into {c}, {self.transposes}, {self.twist}"

    def function(self, emitter: str) -> Any:
        (m, n, k), (a_type, b_type, c_type), twist = self.shape, self.dtypes, self.twist
        flip_a, flip_b = (letter == "t" for letter in self.transposes)
        a_shape, b_shape = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n)
        a_tensor, b_tensor = T.Tensor(a_shape, a_type), T.Tensor(b_shape, b_type)
        c_tensor = T.Tensor((m, n), c_type)

        def check(A: Any, B: Any, C: Any) -> None:
            with T.Kernel(1):
                a = (T.alloc_fragment if twist[0] == "A" else T.alloc_shared)(a_shape, a_type)
                b = (T.alloc_fragment if twist[0] == "B" else T.alloc_shared)(b_shape, b_type)
                c = T.alloc_fragment((m, n), c_type)
                T.copy(A, a)
                T.copy(B, b)
                T.copy(C, c)
                for trip in T.serial(2):
                    clear, negate = twist == "cleared" and trip == 0, twist == "negated"
                    T.gemm(
                        a, b, c, flip_a, flip_b, clear_accum=clear, emitter=emitter, negate_A=negate
                    )
                T.copy(c, C)

        check.__annotations__ = {"A": a_tensor, "B": b_tensor, "C": c_tensor}
        return T.prim_func(check)

    def run(self, kernel: Any) -> None:
        """Every type holds small integers and their sums exactly, so results must be equal."""
        rng, (m, n, k) = np.random.default_rng(0), self.shape
        a, b, c = (
            rng.integers(0 if DTYPES[dtype].kind == "uint" else -2, 3, shape).astype(np.float64)
            for shape, dtype in zip(((m, k), (k, n), (m, n)), self.dtypes, strict=True)
        )
        expected = c * (self.twist != "cleared") + (-2 if self.twist == "negated" else 2) * a @ b
        stored = (
            x.T if t == "t" else x for x, t in zip((a, b, c), self.transposes + "n", strict=True)
        )
        arrays = [
            x.astype(DTYPES[dtype].numpy, order="C")
            for x, dtype in zip(stored, self.dtypes, strict=True)
        ]
        if forced_backend() == "cuda":
            kernel(*arrays)
        else:
            for launch in kernel.bind(*arrays):
                if findings := sim.run(launch).warnings:
                    raise AssertionError("\n".join(map(str, findings)))
        np.testing.assert_array_equal(arrays[2].astype(np.float64), expected)


def check_emitter(
    emitter: Any,
    target: object = None,
    *,
    shapes: Iterable[tuple[int, int, int]] = _SHAPES,
    dtypes: Iterable[tuple[str, str, str]] = _DTYPES,
    transposes: Iterable[str] = ("nn", "nt", "tn", "tt"),
) -> list[str]:
    """Check each combination that an emitter accepts, and return their descriptions.

    `emitter` is a name, a class or an instance; it need not be registered. `shapes` are (M, N, K),
    and `dtypes` those of A, B and C. A wrong result, a warning of the simulator's, or an emitter
    that accepts nothing, is an `AssertionError`.
    """
    combinations = list(product(dtypes, shapes, transposes))
    for types, shape, letters in combinations:
        if letters not in ("nn", "nt", "tn", "tt") or len(types) != 3 or len(shape) != 3:
            raise ArgumentError(
                f"cannot check the shape {shape}, the dtypes {types} and the transposes {letters!r}"
                '\nGive lists of (M, N, K), of three dtypes, and of "nn", "nt", "tn" or "tt".'
            )
    passed, reason = [], "no case was given"
    # The cases are chosen to be awkward, and some spill registers.
    quietly = warnings.catch_warnings(action="ignore", category=PerformanceWarning)
    with _registered(emitter) as name, quietly:
        for (types, shape, letters), twist in zip(combinations, cycle(_TWISTS)):
            case = _Case(shape, types, letters, twist)
            try:
                function = case.function(name)
                case.run(api.compile(function, None, target, {"tilegen.enable_tf32": True}))
                passed.append(str(case))
            except NoEmitterError as error:
                reason = error.message
            except Exception as error:
                error.add_note(f"The emitter {name} was checked with {case}.")
                raise
    if not passed:
        raise AssertionError(f"the emitter {name} declined every case; the last: {reason}")
    return passed


@contextmanager
def _registered(emitter: Any) -> Iterator[str]:
    if isinstance(emitter, str):
        yield emitter
        return
    instance = emitter() if isinstance(emitter, type) else emitter
    earlier = emitters().get(getattr(instance, "name", ""))
    if earlier and is_built_in(earlier) and type(earlier) is type(instance):
        yield earlier.name
        return
    register(instance)
    try:
        yield instance.name
    finally:
        unregister(instance.name)
        if earlier:
            register(earlier)
