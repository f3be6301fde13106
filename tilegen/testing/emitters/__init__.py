"""`check_emitter`: runs an emitter against NumPy, on inputs that leave a fault nowhere to hide.

`cases` chooses the products to compile, and `kernels` compiles and runs one. `probes` makes its
inputs from the codes of `values`, and says what they should give; `extras` does so where only the
emitter knows what its operands mean. After a wrong result, `diagnosis` finds the element that went
astray, and `pictures` draws the layout around it. `copies` checks copy plug-ins.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np

from tilegen.compiler.api import resolve_target
from tilegen.emitters.mma.registry import copy_plug_ins
from tilegen.errors import ArgumentError, PerformanceWarning
from tilegen.hardware.dtypes import DTYPES
from tilegen.testing.emitters.cases import TRANSPOSES, Case, Chooser
from tilegen.testing.emitters.copies import check_copies
from tilegen.testing.emitters.diagnosis import diagnose
from tilegen.testing.emitters.extras import ExtrasProber
from tilegen.testing.emitters.kernels import Harness, registered
from tilegen.testing.emitters.probes import Prober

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
    and `dtypes` those of A, B and C. If either is left out, the check adds others to the default
    ones. A wrong result, a warning of the simulator's, or an emitter that accepts nothing, is an
    `AssertionError`.
    """
    more = {"more_shapes": shapes is _SHAPES, "more_dtypes": dtypes is _DTYPES}
    types, sizes, letters = _validated(list(dtypes), list(shapes), list(transposes))
    chosen = resolve_target(target)
    # The cases are chosen to be awkward, and some spill registers.
    quietly = warnings.catch_warnings(action="ignore", category=PerformanceWarning)
    with registered(emitter) as name, quietly, np.errstate(all="ignore"):
        for each in copy_plug_ins():
            if each.name == name:
                return check_copies(each, chosen, sizes, types)
        return _check_products(Chooser(name, chosen, types, sizes, letters, **more))


def _check_products(chooser: Chooser) -> list[str]:
    name, checked = chooser.name, list[Case]()
    for chosen in chooser.cases():
        for case in filter(chooser.answer, dict.fromkeys((chosen, chosen.plainly))):
            try:
                if _check(case, chooser, checked):
                    checked.append(case)
                    break
            except Exception as error:
                error.add_note(f"The emitter {name} was checked with {case}.")
                raise
    if not checked:
        raise AssertionError(f"the emitter {name} declined every case; the last: {chooser.reason}")
    for fault in chooser.bad_plans[:1]:
        warnings.warn(fault, stacklevel=3)
    passed: dict[str, list[str]] = {}
    for case in checked:
        passed.setdefault(case.combination, []).append(case.situation)
    return [f"{combination}, {'; '.join(each)}" for combination, each in passed.items()]


def _check(case: Case, chooser: Chooser, earlier: list[Case]) -> bool:
    """Whether the case ran. The compiler may still find that it cannot place an operand."""
    harness = Harness.build(case, chooser.name, chooser.target)
    if isinstance(harness, str):
        chooser.reason = harness
        return False
    prober = (ExtrasProber if case.describer else Prober)(case, chooser.target, seed=len(earlier))
    is_first = all((x.dtypes, x.scaling) != (case.dtypes, case.scaling) for x in earlier)
    once, twice = prober.once(is_first=is_first), prober.twice()
    # A race says more than the wrong result that it leads to, and one trip more than two.
    after_two = harness.run(twice, is_checked=True)
    for probes, results in ((once, harness.run(once)), (twice, after_two)):
        if probes.wrong(results).any():
            answer = chooser.answer(case)
            assert answer
            raise AssertionError(diagnose(harness, answer.emitter, probes, results))
    return True


def _validated(
    dtypes: list[Any], shapes: list[Any], transposes: list[str]
) -> tuple[list[Any], list[Any], list[str]]:
    for types, shape, letters in product(dtypes, shapes, transposes):
        sound = letters in TRANSPOSES and np.shape(types) == np.shape(shape) == (3,)
        if not sound or not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
            raise ArgumentError(
                f"cannot check the shape {shape}, the dtypes {types} and the transposes {letters!r}"
                '\nGive lists of (M, N, K), of three dtypes, and of "nn", "nt", "tn" or "tt".'
            )
        if unknown := [name for name in types if name not in DTYPES]:
            raise ArgumentError(f"there is no dtype {unknown[0]!r}\nUse {', '.join(DTYPES)}.")
    return [tuple(map(str, x)) for x in dtypes], [tuple(map(int, x)) for x in shapes], transposes
