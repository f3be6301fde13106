"""Lets code that says `device="cuda"` run on PyTorch's CPU, beside the simulator.

Every tensor lies in host memory. To a program it claims to be on `cuda:0`, unless the program made
it on the CPU or moved it there. PyTorch itself and tilegen are always told the truth.

The functions are replaced, since a `TorchFunctionMode` is off inside `backward` and custom
operators, which is where libraries allocate.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._device

from tilegen.errors import Error
from tilegen.hardware import targets
from tilegen.runtime import backend

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)
#: The attribute of a tensor that the program takes to be on the CPU.
_MARK = "_tilegen_on_host"
_FACTORIES = """arange as_tensor asarray empty empty_permuted empty_strided eye full linspace
    logspace normal ones rand randint randn randperm scalar_tensor tensor tril_indices triu_indices
    zeros bartlett_window blackman_window hamming_window hann_window kaiser_window"""
_LIKE = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_IDLE = """empty_cache init ipc_collect manual_seed manual_seed_all reset_peak_memory_stats
    set_device set_per_process_memory_fraction set_stream synchronize"""


class NeedsGpu(Error):
    """The program asked for something that only a real card has."""


class _State:
    is_installed = False
    defaults_to_cuda = False


def _is_internal() -> bool:
    """Whether the caller's caller belongs to PyTorch or tilegen."""
    module = str(sys._getframe(2).f_globals.get("__name__"))
    return module.partition(".")[0] in ("torch", "tilegen")


def _kind(device: Any) -> str | None:
    if isinstance(device, torch.Tensor):
        return "cpu" if _is_on_host(device) else "cuda"
    if type(device) is int:
        return "cuda"
    return torch.device(device).type if isinstance(device, str | torch.device) else None


def _is_on_host(tensor: Any) -> bool:
    return not tensor.is_cpu or _MARK in vars(tensor)


def _for_programs(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def either(*arguments: Any, **keywords: Any) -> Any:
        return (real if _is_internal() else stand_in)(*arguments, **keywords)

    setattr(owner, name, either)


def _replace_factory(owner: Any, name: str, inherits: bool) -> None:
    """With `inherits`, the result is by default where the first argument is."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def make(*arguments: Any, **keywords: Any) -> Any:
        keywords.pop("pin_memory", None)
        kind = _kind(keywords.get("device"))
        if kind == "cuda":
            keywords["device"] = _CPU
        result = real(*arguments, **keywords)
        source = arguments[0] if arguments else None
        if kind is None and (inherits or name.startswith("as")):
            kind = _kind(source) if isinstance(source, torch.Tensor) else None
        is_on_host = kind == "cpu" if kind else not _State.defaults_to_cuda
        if is_on_host and result is not source and not _is_internal():
            vars(result)[_MARK] = True
        return result

    setattr(owner, name, make)


def _moved(tensor: Any, kind: str) -> Any:
    """A move copies, so that a kernel which writes in place leaves the original alone."""
    if _kind(tensor) != kind:
        tensor = tensor.clone()
    if kind == "cpu":
        vars(tensor)[_MARK] = True
    return tensor


def _replace_tensor() -> None:
    base = torch._C.TensorBase

    def to(self: Any, *arguments: Any, **keywords: Any) -> Any:
        kind = _kind(keywords.get("device", arguments[0] if arguments else None))
        if kind == "cuda" and "device" in keywords:
            keywords["device"] = _CPU
        elif kind == "cuda" and not isinstance(arguments[0], torch.Tensor):
            arguments = (_CPU, *arguments[1:])
        result = base.to(self, *arguments, **keywords)
        return _moved(result, kind) if kind in ("cpu", "cuda") and not _is_internal() else result

    def divide(self: Any, other: Any) -> Any:
        """A card multiplies by a number's reciprocal, and exact tests of quantisers rely on it."""
        is_number = type(other) in (int, float) and other != 0
        if is_number and self.is_floating_point() and not _is_on_host(self):
            return self * (1 / other)
        return base.__truediv__(self, other)

    def claim(name: str, on_gpu: object) -> property:
        real = getattr(base, name).__get__
        return property(lambda self: real(self) if _is_internal() or _is_on_host(self) else on_gpu)

    torch.Tensor.to = to
    torch.Tensor.device, torch.Tensor.is_cuda = claim("device", _CUDA), claim("is_cuda", True)
    torch.Tensor.cuda = lambda self, *_, **__: _moved(self, "cuda")
    torch.Tensor.pin_memory = lambda self, *_: self
    torch.Tensor.record_stream = _nothing
    _for_programs(torch.Tensor, "cpu", lambda self, **_: _moved(self, "cpu"))
    _for_programs(torch.Tensor, "__truediv__", divide)
    _for_programs(torch.Tensor, "get_device", lambda self: -_is_on_host(self))


def _nothing(*arguments: Any, **keywords: Any) -> None:
    pass


class _Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    """Also an event and a device's scope. Simulated work is done when its call returns."""

    cuda_stream, device = 0, _CUDA
    record = synchronize = wait = wait_event = wait_stream = _nothing

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(self)

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> Any:
        return event or _Stream()

    def elapsed_time(self, end: Any) -> float:
        """No card has run, so there is no time to report."""
        return math.nan


def _properties(device: Any = None) -> SimpleNamespace:
    target = backend.default_target()
    major, minor = divmod(target.capability, 10)
    return SimpleNamespace(
        name=f"NVIDIA {target.machine.name} (simulated)",
        major=major,
        minor=minor,
        multi_processor_count=backend.simulated_sms(),
        total_memory=80 << 30,
        L2_cache_size=target.machine.l2_bytes,
        warp_size=targets.WARP_THREADS,
        max_threads_per_block=targets.MAX_BLOCK_THREADS,
        max_threads_per_multi_processor=2048 if target.capability in (80, 90, 100, 103) else 1536,
        regs_per_multiprocessor=targets.REGISTERS_PER_SM,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=target.shared_bytes,
        shared_memory_per_multiprocessor=target.shared_bytes + targets.RESERVED_SHARED_BYTES,
    )


def _no_graphs(*arguments: Any, **keywords: Any) -> None:
    raise NeedsGpu("PyTorch's CUDA graphs need a GPU\nCall the kernels, or use tilegen.Graph.")


def _replace_cuda_module() -> None:
    answers: dict[str, Callable[..., Any]] = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: (_properties().major, _properties().minor),
        "mem_get_info": lambda device=None: (_properties().total_memory,) * 2,
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Stream),
        **dict.fromkeys(_IDLE.split(), _nothing),
    }
    for name, answer in answers.items():
        _for_programs(torch.cuda, name, answer)
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.device = _Stream
    torch.cuda.CUDAGraph = type("CUDAGraph", (), {"__init__": _no_graphs})
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, _nothing)
    # Every number comes from the CPU's generator. `torch.random.fork_rng` calls these too.
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.cuda.profiler.start = torch.cuda.profiler.stop = _nothing


def _replace_scopes() -> None:
    """The default device, `with torch.device(...)`, autocast and generators."""
    scope = torch.utils._device.DeviceContext
    start, enter, leave, cast = (
        scope.__init__,
        scope.__enter__,
        scope.__exit__,
        torch.autocast.__init__,
    )

    def start_scope(self: Any, device: Any) -> None:
        self.is_cuda = _kind(device) == "cuda"
        start(self, _CPU if self.is_cuda else device)

    def enter_scope(self: Any) -> Any:
        self.was_cuda, _State.defaults_to_cuda = _State.defaults_to_cuda, self.is_cuda
        return enter(self)

    def leave_scope(self: Any, *exception: Any) -> Any:
        _State.defaults_to_cuda = self.was_cuda
        return leave(self, *exception)

    def start_cast(self: Any, device_type: str, dtype: Any = None, *rest: Any, **more: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        cast(self, device_type, dtype, *rest, **more)

    scope.__init__, scope.__enter__, scope.__exit__ = start_scope, enter_scope, leave_scope
    torch.autocast.__init__ = start_cast
    real = torch.Generator

    class AnyGenerator(type):
        def __call__(cls, device: Any = "cpu") -> Any:
            return real()

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    torch.Generator = AnyGenerator("Generator", (), {})


def _uncompiled(model: Any = None, **options: Any) -> Any:
    """`torch.compile` would see through the claims, and build C++ for the CPU."""
    return _uncompiled if model is None else model


def install() -> None:
    """Does nothing where PyTorch has a GPU."""
    if _State.is_installed or torch.cuda.is_available():
        return
    _State.is_installed = True
    # PyTorch remembers its factories on first use, and must know the real ones.
    torch.utils._device._device_constructors()
    for name in _FACTORIES.split():
        _replace_factory(torch, name, inherits=False)
    for owner, names in ((torch, _LIKE), (torch.Tensor, _METHODS)):
        for name in names.split():
            _replace_factory(owner, name, inherits=True)
    _replace_tensor()
    _replace_cuda_module()
    _replace_scopes()
    torch.compile = _uncompiled
