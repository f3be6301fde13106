"""One run of an example under either compiler: it notes each kernel's call and each comparison."""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils import deterministic

from benchmarks.libraries.examples import recipes, references, stand_ins
from benchmarks.libraries.examples.recipes import Recipe


class _Enough(BaseException):
    """The recipe's last call has been made."""


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def _copy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return value.detach().clone() if isinstance(value, Tensor) else value


class Session:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self.recipe = path, recipe
        #: For each distinct call: its arguments afterwards, and what it returned.
        self.calls: dict[object, tuple[list[Any], Any]] = {}
        self._frames: list[FrameType] = []
        self._mismatches: list[str] = []

    def call(self, kernel: object, run: Callable[[], Any], args: Sequence[Any]) -> Any:
        """Make a call, or repeat the results of the same one, since timing loops make hundreds."""
        contents = [
            hashlib.sha1(_bytes(x).numpy()).digest() if isinstance(x, Tensor) else x for x in args
        ]
        key = (kernel, *contents)
        if key in self.calls:
            for argument, afterwards in zip(args, self.calls[key][0], strict=True):
                if isinstance(argument, Tensor):
                    argument.data.copy_(afterwards)
            return _copy(self.calls[key][1])
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_filename == str(self.path):
                self._frames.append(frame)
        # Outputs are poisoned anyway, and PyTorch cannot fill a tensor of 4-bit floats.
        deterministic.fill_uninitialized_memory = False
        result = run()
        self.calls[key] = _copy(args), _copy(result)
        deterministic.fill_uninitialized_memory = True
        if len(self.calls) == self.recipe.calls:
            raise _Enough
        return result

    def do_bench(self, function: Callable[[], object], *args: Any, **kwargs: Any) -> float:
        """Nothing is timed. Some files call their kernel nowhere else, so the first one is run."""
        if not self.calls:
            function()
        return 1.0

    def _watch_comparisons(self) -> None:
        """Many files catch a failed comparison, or only print it."""
        allclose, assert_close = torch.allclose, torch.testing.assert_close

        def watched_assert(*args: Any, **kwargs: Any) -> None:
            try:
                assert_close(*args, **kwargs)
            except AssertionError as error:
                self._mismatches.append(str(error))
                raise

        def watched_allclose(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> bool:
            if not (is_close := allclose(a, b, *args, **kwargs)):
                self._mismatches.append(f"not allclose: they differ by {(a - b).abs().max():.3g}")
            return is_close

        torch.allclose, torch.testing.assert_close = watched_allclose, watched_assert

    def run(self) -> None:
        """Raises AssertionError if a comparison fails. It leaves the process unfit for another."""
        os.environ["TILEGEN_TARGET"] = self.recipe.target
        os.environ["TILEGEN_SIM_SMS"] = str(self.recipe.multiprocessors)
        stand_ins.install()
        self._watch_comparisons()
        torch.profiler.profile = lambda **_: contextlib.nullcontext(stand_ins.ABSENT)
        torch.manual_seed(0)
        random.seed(0)
        with contextlib.suppress(_Enough):
            names = dict(recipes.execute(self.path, self.recipe, {"ours": references}))
            for frame in self._frames:
                names |= frame.f_locals
            exec(self.recipe.check, names)
        assert not self._mismatches, self._mismatches[0]


def fill_empty_tensors() -> None:
    """`torch.empty` gives NaN from now on, so that runs repeat and an unwritten element shows."""
    # The public function would import Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
