"""Calls the CUDA driver through cuda.bindings, and turns its return codes into errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from tilegen.errors import KernelError

_OWN_TARGET = "This driver cannot assemble the kernel's PTX. Compile it for the GPU's own target."
_REMEDIES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some device memory, or use smaller tensors.",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "All blocks must fit at once: use a smaller grid.",
    "CUDA_ERROR_INVALID_PTX": _OWN_TARGET,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _OWN_TARGET,
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": _OWN_TARGET,
    "CUDA_ERROR_JIT_COMPILATION_DISABLED": _OWN_TARGET,
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": (
        "A CUDA graph is being captured. Call each kernel once beforehand, and during the capture "
        "pass only arrays of the capturing library."
    ),
}
_KERNEL_FAULTS = ("ILLEGAL_ADDRESS", "INSTRUCTION", "MISALIGNED", "ASSERT", "LAUNCH_FAILED")


@cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *args: object) -> Any:
    """Call the driver, and return its first result if it has one."""
    results = getattr(api(), name)(*args)
    if results[0]:
        raise failure(name, results[0])
    return results[1] if len(results) > 1 else None


@contextlib.contextmanager
def temporary(kind: str, flags: int = 0) -> Iterator[Any]:
    """An "Event", a "Stream" or a "Graph" of the driver's, which is destroyed afterwards."""
    handle = call(f"cu{kind}Create", flags)
    try:
        yield handle
    finally:
        getattr(api(), f"cu{kind}Destroy")(handle)


def failure(action: str, status: int) -> KernelError:
    code = api().CUresult(status)
    text = api().cuGetErrorString(code)[1] or b"no description"
    lines = [f"{action} failed with {code.name}: {text.decode()}"]
    if code.name in _REMEDIES:
        lines.append(_REMEDIES[code.name])
    elif any(word in code.name for word in _KERNEL_FAULTS):
        lines.append("This kernel or an earlier one faulted, and the process cannot use the GPU.")
        lines.append("Run again with TILEGEN_BACKEND=sim to find the line.")
    return KernelError("\n".join(lines))
