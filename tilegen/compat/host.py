"""TileLang's functions for the host: compiling many kernels, targets, inputs and test marks."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tvm.target import Target

import tilegen
from tilegen.compiler.api import resolve_target
from tilegen.compiler.configs import options_from
from tilegen.compiler.jit import JITFunction
from tilegen.errors import Error
from tilegen.language import Fragment, GemmWarpPolicy, Layout, PrimFunc, prim_func  # noqa: F401
from tilegen.runtime import Kernel, backend
from tilegen.runtime.profiler import Profiler, TensorSupplyType
from tilegen.runtime.program import Program, TensorParameter
from tilegen.testing import requires_cuda, torch_assert_close  # noqa: F401
from tilegen.tune.api import TunedFunction
from tilegen.tune.report import Tuning

JITImpl, AutoTuneImpl, AutotuneResult, KernelParam = (
    JITFunction,
    TunedFunction,
    Tuning,
    TensorParameter,
)
#: The imports above that TileLang's modules have too.
PASSED_ON = (
    *("Fragment", "GemmWarpPolicy", "Layout", "PrimFunc", "Profiler", "Target", "prim_func"),
    "torch_assert_close",
)
logger = logging.getLogger("tilegen")
IS_CUDA, IS_NPU, IS_MPS = True, False, False


def par_compile(
    funcs: Iterable[Any],
    out_idx: Any = None,
    *,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: str = "thread",
    **options: Any,
) -> list[Kernel | None]:
    """`tilegen.compile` of each function in turn. With `ignore_error`, a failure gives None."""

    def compiled(function: Any) -> Kernel | None:
        with contextlib.suppress(*[Error] * ignore_error):
            return tilegen.compile(function, out_idx, **options)  # type: ignore[no-any-return]
        return None

    return list(map(compiled, funcs))


def cached(func: Any, out_idx: Any = None, **options: Any) -> Any:
    return tilegen.compile(func, out_idx, **options)


def is_cache_enabled() -> bool:
    return os.environ.get("TILEGEN_DISABLE_CACHE", "0") in ("", "0")


@contextlib.contextmanager
def without_kernel_cache() -> Iterator[None]:
    was_enabled = is_cache_enabled()
    tilegen.disable_cache()
    try:
        yield
    finally:
        if was_enabled:
            tilegen.enable_cache()


def normalize_pass_configs(pass_configs: Mapping[Any, Any] | None) -> dict[str, Any]:
    options_from(pass_configs)
    return {str(key): value for key, value in (pass_configs or {}).items()}


def deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> Any:
    """A decorator that warns at each call."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def warning(*arguments: Any, **keywords: Any) -> Any:
            warnings.warn(f"{method_name} is now {new_method_name}", DeprecationWarning, 2)
            return function(*arguments, **keywords)

        return warning

    return decorate


def get_available_cpu_count() -> int:
    return len(os.sched_getaffinity(0))


# Targets and devices. Without a GPU, the simulator stands in for one of the default target.


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The target as a dict that `compile` takes, or as TVM's object."""
    spelling = {"kind": "cuda", "arch": resolve_target(target).name}
    return Target(spelling) if return_object else spelling


def auto_detect_target() -> Any:
    return determine_target(return_object=True)


normalize_cuda_target = functools.partial(determine_target, return_object=True)


def _is_between(low: int, high: int = 1000) -> Callable[..., bool]:
    return lambda target=None, **_: low <= resolve_target(target).capability < high


target_is_cuda = check_cuda_availability = target_has_async_copy = _is_between(0)
target_has_ldmatrix = target_is_cuda
target_is_ampere, target_is_hopper = _is_between(80, 90), _is_between(90, 100)
target_has_stmatrix = target_has_bulk_copy = _is_between(90)
target_is_sm120 = _is_between(120, 130)
target_is_volta = target_is_turing = target_is_cdna = target_is_gfx950 = _is_between(0, 0)
default_target_is_cutedsl = ascend_backend_compiled = target_is_volta


def get_current_device() -> Any:
    """Where PyTorch should put a kernel's inputs."""
    torch = importlib.import_module("torch")
    return torch.cuda.current_device() if torch.cuda.is_available() else "cpu"


def device_synchronize(device: Any = None) -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        torch.cuda.synchronize(device)


def get_max_dynamic_shared_memory(device: Any = None) -> int:
    return backend.default_target().shared_bytes


# Inputs and tests


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Any:
    """A function that makes an input for a parameter of a fixed shape."""
    seeds = np.random.default_rng(0)

    def supply(param: TensorParameter) -> Any:
        program = Program("the kernel", backend.default_target().name, (param,))
        return Profiler(Kernel(program), supply_type).make_inputs(seed=int(seeds.integers(2**32)))[
            0
        ]

    return supply


def is_float8_dtype(dtype: object) -> bool:
    return "float8" in str(dtype)


def fp8_remove_negative_zeros_(tensor: Any) -> None:
    bits = tensor.view(importlib.import_module("torch").uint8)
    bits[bits == 0x80] = 0


@contextlib.contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def requires_rocm(test: Any) -> Any:
    return importlib.import_module("pytest").mark.skip(reason="needs another back end")(test)


requires_metal = requires_llvm = requires_ascend = requires_cutedsl = requires_rocm
requires_cdna = requires_gfx950 = requires_rocm
requires_cuda_or_cdna = requires_cuda
