"""What `kernel.get_profiler()` gives: it makes inputs, checks results, and times the kernel."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegen._moved import tilelang_members
from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.runtime.backend import gpu_at, gpu_for, on_host, simulated_sms, why_no_gpu
from tilegen.runtime.call.arrays import (
    PACKED_FLOAT4,
    Array,
    Format,
    hand_over,
    host_empty,
    torch_empty,
    view_of,
)
from tilegen.runtime.call.signature import Signature, Sizes
from tilegen.runtime.cuda import driver
from tilegen.runtime.program import Program, ScalarParameter
from tilegen.runtime.runner import Runner, initialise
from tilegen.runtime.timing import cannot_time, do_bench, substitute, timed_stream

if TYPE_CHECKING:
    from tilegen.runtime.kernel import Kernel


class TensorSupplyType(Enum):
    """What generated inputs hold. Unless it is Zero or One, integer tensors get small integers."""

    #: From -2 to 2, so that products and short sums are exact.
    Integer = 1
    #: From -1 to 1, as is Auto.
    Uniform = 2
    #: The standard normal distribution, as is Randn.
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


class Profiler:
    """Checks and times one kernel, with the methods of TileLang's profiler.

    The inputs that it makes are PyTorch tensors where PyTorch is installed, and else NumPy arrays.
    """

    def __init__(
        self, kernel: Kernel, supply_type: TensorSupplyType = TensorSupplyType.Auto
    ) -> None:
        self.kernel = kernel
        self.supply_type = supply_type
        self._runner = Runner(kernel.program, kernel.sources)

    __getattr__ = tilelang_members("Profiler")

    def __call__(self, *args: Any) -> Any:
        return self.kernel(*args)

    @property
    def func(self) -> Kernel:
        """TileLang's name for the kernel."""
        return self.kernel

    def make_inputs(self, sizes: Mapping[str, float] | None = None, seed: int = 0) -> list[Any]:
        """Seeded arguments for the kernel. `sizes` gives its dynamic sizes and its scalars."""
        sizes = sizes or {}
        gpu = gpu_for(self._runner.target)
        evaluator = Sizes(Signature(Program(self.kernel.program.name, "")), (), (), simulated_sms())
        evaluator.values.update({name: int(value) for name, value in sizes.items()})
        random = np.random.default_rng(seed)
        inputs: list[Any] = []
        for parameter in self._runner.signature.passed:
            try:
                if isinstance(parameter, ScalarParameter):
                    inputs.append(sizes[parameter.name])
                    continue
                array = host_empty(evaluator.format_of(parameter))
            except (KeyError, ArgumentError) as error:
                raise ArgumentError(
                    f"cannot make up argument {parameter.name}\nPass input_tensors, or give every "
                    "dynamic size and scalar in dynamic_symbolic_constraints."
                ) from error
            array.numpy()[...] = _supply(self.supply_type, array.format, random)
            inputs.append(_as_input(array, gpu))
        return inputs

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.kernel)(*self.make_inputs())

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 0.01,
        rtol: float = 0.01,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Raise AssertionError unless the kernel's outputs are the reference's.

        A kernel with no outputs is judged by the arguments that it writes. A NaN where the
        reference has none always fails, since that is what an element left unwritten looks like.
        """
        inputs = list(self.make_inputs() if input_tensors is None else input_tensors)
        copies = [_copy(value) for value in inputs]
        expected = as_list(reference_program(*copies))
        actual = as_list(self.kernel(*inputs))
        names = [parameter.name for parameter in self.kernel.program.output_parameters]
        if not names:
            passed = self._runner.signature.passed
            written = [i for i, p in enumerate(passed) if getattr(p, "written", False)]
            names, actual = [passed[i].name for i in written], [inputs[i] for i in written]
            expected = expected or [copies[i] for i in written]
        if len(actual) != len(expected):
            raise AssertionError(f"{len(actual)} results, but the reference has {len(expected)}")
        for name, ours, theirs in zip(names, actual, expected, strict=True):
            if theirs is not None:
                _compare(name, _values(ours), _values(theirs), atol, rtol, max_mismatched_ratio)

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, float] | None = None,
        device: Any = None,
        early_stop_baseline: float | None = None,
    ) -> Any:
        """The milliseconds of the kernel alone, or of `func` on the same kind of inputs."""
        gpu = gpu_for(self._runner.target)
        if gpu is None and not substitute.get():
            raise cannot_time(why_no_gpu(self._runner.target))
        if input_tensors is None:
            input_tensors = self.make_inputs(dynamic_symbolic_constraints)
        inputs = list(input_tensors)
        func = func or self.kernel
        if func is self.kernel and gpu:
            # Copying, checking and allocating happen once, outside the timed part.
            invocation = self._runner.prepare(inputs)
            initialise(invocation)
            assert invocation.gpu is not None
            gpu, arrays = invocation.gpu, invocation.arrays
            arrays = arrays if invocation.home else [gpu.copy_of(array) for array in arrays]
            device, stream = gpu.ordinal, timed_stream(gpu)
            func, inputs = self._runner.enqueue, [invocation, gpu, arrays, stream]
        return do_bench(
            lambda: func(*inputs),
            warmup,
            rep,
            n_warmup,
            n_repeat,
            quantiles,
            backend,
            return_mode,
            device,
            early_stop_baseline=early_stop_baseline,
        )


def _supply(supply: TensorSupplyType, form: Format, random: np.random.Generator) -> np.ndarray:
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        # 0x22 is two 4-bit ones.
        one = 0x22 if form.dtype == PACKED_FLOAT4 else 1
        return np.array(one if supply is TensorSupplyType.One else 0)
    if form.dtype == PACKED_FLOAT4:
        return random.integers(0, 256, form.shape)
    if form.dtype == "float8_e8m0fnu":
        return np.exp2(random.integers(-2, 2, form.shape))
    kind = DTYPES[form.dtype].kind
    if supply is TensorSupplyType.Integer or kind != "float":
        low, high = {"bool": (0, 1), "uint": (0, 2)}.get(kind, (-2, 2))
        return random.integers(low, high, form.shape, endpoint=True)
    if supply in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        return random.standard_normal(form.shape)
    return random.uniform(-1, 1, form.shape)


def _as_input(array: Array, gpu: driver.Gpu | None) -> Any:
    if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
        return array.numpy()
    import torch

    tensor = torch_empty(array.format, None)
    np.copyto(tensor.raw(), array.raw())
    return tensor.owner.cuda(gpu.ordinal) if gpu and torch.cuda.is_available() else tensor.owner


def as_list(results: Any) -> list[Any]:
    """What a kernel or a reference returned (None, one result or several) as a list."""
    if isinstance(results, list | tuple):
        return list(results)
    return [] if results is None else [results]


def _on_host(value: Any) -> Array:
    return on_host(view_of(value.detach().cpu() if hasattr(value, "detach") else value))


def _copy(value: Any) -> Any:
    if hasattr(value, "clone") or hasattr(value, "copy"):
        return value.clone() if hasattr(value, "clone") else value.copy()
    if not hasattr(value, "__dlpack__"):
        return value
    array, copy = view_of(value), view_of(_on_host(value).numpy().copy())
    return hand_over(copy if array.device is None else gpu_at(array.device).copy_of(copy), array)


def _values(result: Any) -> np.ndarray:
    array = _on_host(result).numpy() if hasattr(result, "__dlpack__") else np.asarray(result)
    return array.astype(np.float64)


def _compare(
    name: str, actual: np.ndarray, expected: np.ndarray, atol: float, rtol: float, ratio: float
) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {actual.shape}, the reference {expected.shape}")
    wrong = ~np.isclose(actual, expected, rtol, atol, equal_nan=True)
    nans = np.isnan(actual) & wrong
    if nans.any() or wrong.sum() > ratio * wrong.size:
        first = tuple(np.argwhere(nans if nans.any() else wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of the {wrong.size} elements of {name} differ from the reference "
            f"(atol {atol}, rtol {rtol}), {nans.sum()} of them NaN; "
            f"{name}{list(first)} is {actual[first]}, not {expected[first]}"
        )
