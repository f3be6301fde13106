"""Asks the timing model about a compiled candidate, in the tuner's process or in a worker."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tilegen.hardware.dtypes import DTYPES
from tilegen.hardware.machine import Machine
from tilegen.runtime import Kernel
from tilegen.runtime.call.arrays import Format, host_empty, view_of
from tilegen.runtime.call.signature import Signature, Sizes
from tilegen.runtime.formula import SM_COUNT, symbols
from tilegen.runtime.program import Program, ScalarParameter
from tilegen.tune.bench import Tensor
from tilegen.tune.samples import NOMINAL_SIZE
from tilegen.tune.workload import is_array, snapshot

#: Lengths, indices and masks steer a kernel, so the model needs their contents. Larger arrays of
#: other types are operands, and zeros stand in for them, so that no worker is sent a copy.
_STEERING, _SMALL_BYTES = ("int32", "int64", "uint32", "uint64", "bool"), 4 << 20


@cache
def model_version() -> str:
    """A digest of the code that ranks candidates, so that a recorded ranking follows its edits."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("sim/timing/*.py"), *package.glob("tune/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def portable(value: Any) -> Any:
    """An argument as a worker gets it: a scalar, a copy of an array, or only an array's format."""
    if not is_array(value):
        return value
    form = view_of(value.detach() if hasattr(value, "detach") else value).format
    is_plain = min(form.strides, default=0) >= 0
    is_operand = form.dtype not in _STEERING and form.span_bytes > _SMALL_BYTES
    return form if is_plain and is_operand else snapshot(value)


class Question(NamedTuple):
    """How long would a kernel take on this card, with these arguments?"""

    machine: Machine
    #: Each one `portable`. With None, the arrays are zero and `sizes` gives their shapes.
    arguments: Sequence[Any] | None
    sizes: Mapping[str, float]

    def milliseconds(self, kernel: Kernel) -> float:
        given = self._made_up(kernel.program) if self.arguments is None else self.arguments
        return 1e3 * kernel.estimate(*map(_restored, given), gpu=self.machine).seconds

    def _made_up(self, program: Program) -> list[Any]:
        empty = Signature(Program(program.name, ""))
        evaluator = Sizes(empty, (), (), self.machine.multiprocessors)
        evaluator.values.update({name: int(size) for name, size in self.sizes.items()})
        made: list[Any] = []
        for parameter in program.passed_parameters:
            if isinstance(parameter, ScalarParameter):
                is_float = DTYPES[parameter.dtype].kind == "float"
                made.append(self.sizes.get(parameter.name, 1.0 if is_float else NOMINAL_SIZE))
                continue
            for name in {name for size in parameter.shape for name in symbols(size)} - {SM_COUNT}:
                evaluator.values.setdefault(name, NOMINAL_SIZE)
            made.append(evaluator.format_of(parameter))
        return made


def _restored(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.restore().numpy()
    return host_empty(argument, zeroed=True).numpy() if isinstance(argument, Format) else argument
