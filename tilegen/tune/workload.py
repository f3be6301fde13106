"""The arguments that candidates run on, and the reference's answer for them.

The author's functions run here, in the caller's process, and only ever see copies.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilegen.errors import ArgumentError
from tilegen.runtime import Kernel
from tilegen.runtime.backend import gpu_at, on_host
from tilegen.runtime.call.arrays import POISON, hand_over, torch_empty, view_of
from tilegen.runtime.profiler import as_list
from tilegen.runtime.timing import do_bench
from tilegen.tune.bench import Bench, Outcome, Tensor, written_arguments
from tilegen.tune.settings import Settings
from tilegen.tune.trials import WRONG, digest
from tilegen.tune.workers import Failure, reason_of


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def snapshot(value: Any) -> Tensor:
    array = view_of(value.detach() if hasattr(value, "detach") else value)
    if array.device is not None:
        array = on_host(array)
    elif min(array.format.strides, default=0) < 0:
        array = view_of(array.numpy().copy())
    return Tensor(array.format, array.span().copy())


def _like(tensor: Tensor, original: Any) -> Any:
    """A new array in the library and on the device of `original`."""
    if original is None or isinstance(original, np.ndarray):
        return tensor.restore().numpy()
    model = view_of(original.detach() if hasattr(original, "detach") else original)
    if model.library == "torch":
        copy = torch_empty(tensor.format, None)
        copy.span()[:] = tensor.span
        return copy.owner.to(model.owner.device)
    host = tensor.restore()
    return hand_over(host if model.device is None else gpu_at(model.device).copy_of(host), model)


class Workload:
    """For the candidates that take the same parameters as `kernel`."""

    def __init__(
        self,
        kernel: Kernel,
        inputs: Sequence[Any] | None,
        sizes: Mapping[str, float],
        overwritten: Sequence[int],
        settings: Settings,
        gpu: str | None,
    ) -> None:
        self._settings, passed = settings, list(kernel.program.passed_parameters)
        if inputs is None and settings.supply_prog:
            inputs = settings.supply_prog(passed)
        elif inputs is None:
            inputs = kernel.get_profiler(settings.supply_type).make_inputs(sizes)
        self._originals = list(inputs)
        if len(self._originals) != len(passed):
            raise ArgumentError(
                f"{kernel.program.name} takes {len(passed)} arguments, and the tuner was "
                f"given {len(self._originals)}\nPass {', '.join(p.name for p in passed)}."
            )
        self._arguments = [snapshot(v) if is_array(v) else v for v in self._originals]
        for index in overwritten:
            # What the caller's tensor holds may be the right answer of an earlier call.
            if isinstance(self._arguments[index], Tensor):
                self._arguments[index].span.fill(POISON)
        parts = (a.span if isinstance(a, Tensor) else repr(a).encode() for a in self._arguments)
        self.checksum = digest([zlib.crc32(part) for part in parts])  # type: ignore[arg-type]
        checking, expected = "skip" if settings.skip_check else "sketch", None
        if settings.ref_prog and not settings.skip_check:
            checking = "return" if settings.manual_check_prog else "compare"
            copies = self._copies()
            self._answers = as_list(settings.ref_prog(*copies))
            expected = self._expected(kernel, copies) if checking == "compare" else None
        tolerances = settings.rtol, settings.atol, settings.max_mismatched_ratio
        self.bench = Bench(tuple(self._arguments), expected, checking, *tolerances, gpu)

    def _copies(self) -> list[Any]:
        pairs = zip(self._arguments, self._originals, strict=True)
        return [_like(a, original) if isinstance(a, Tensor) else a for a, original in pairs]

    def _expected(self, kernel: Kernel, copies: list[Any]) -> tuple[Tensor | None, ...]:
        """The outputs, then the written arguments. A reference may return those or write them."""
        answers, written = list(self._answers), written_arguments(kernel)
        outputs = len(kernel.program.outputs)
        if len(answers) == outputs:
            # Beside outputs, an argument that the reference leaves alone may be a scratch buffer.
            for index in written:
                changed = (snapshot(copies[index]).span != self._arguments[index].span).any()
                answers.append(copies[index] if changed or not outputs else None)
        if len(answers) != outputs + len(written):
            raise ArgumentError(
                f"ref_prog returns {len(self._answers)} results, and {kernel.program.name} has "
                f"{outputs} outputs and writes {len(written)} arguments\n"
                "Return the outputs, in order, and either write or return the others."
            )
        arrays = (a if a is None or is_array(a) else np.asarray(a) for a in answers)
        return tuple(None if array is None else snapshot(array) for array in arrays)

    def judge(self, outcome: Outcome) -> Outcome | Failure:
        """Let `manual_check_prog` see the results. It objects by raising, or by returning False."""
        if not outcome.results or self._settings.manual_check_prog is None:
            return outcome
        first = _first_array(self._originals)
        results = [_like(result, first) for result in outcome.results]
        try:
            verdict = self._settings.manual_check_prog(results, self._answers)
        except Exception as error:
            return Failure(WRONG, f"manual_check_prog raised {reason_of(error).strip()}")
        if isinstance(verdict, bool | np.bool_) and not verdict:
            return Failure(WRONG, "manual_check_prog returned False")
        return outcome

    def reference_ms(self) -> float | None:
        """The reference's own time, if it works on a GPU of this machine."""
        reference, copies = self._settings.ref_prog, self._copies()
        device = view_of(first).device if (first := _first_array(copies)) is not None else None
        if reference is None or device is None:
            return None
        budgets = self._settings.warmup, self._settings.rep
        return float(do_bench(lambda: reference(*copies), *budgets, device=device))


def _first_array(values: Sequence[Any]) -> Any:
    return next(filter(is_array, values), None)
