"""`tilegen doctor`: what is installed, and whether a kernel compiles and runs."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata

import tilegen
from tilegen.errors import Error

_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "cuda-bindings", "numpy", "ml_dtypes")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise Error("not installed") from None


def _nvrtc() -> str:
    from tilegen.toolkit import library

    library.load()
    return f"{library.release()} in {library.path()}"


def _disassembler() -> str:
    from tilegen.toolkit import nvrtc

    nvrtc.disassemble(nvrtc.assemble("__global__ void empty() {}", "sm_80").cubin)
    return "cuobjdump and nvdisasm work"


def _gpus() -> str:
    from tilegen.runtime.backend import target_of
    from tilegen.runtime.cuda.driver import survey

    gpus, reason = survey()
    found = [f"{gpu}: {gpu.sms} SMs, target {target_of(gpu) or 'none'}" for gpu in gpus]
    return "\n".join(found) or f"none: {reason}"


def _cache() -> str:
    from tilegen.compiler import cache

    return str(cache.directory() or "off")


def _trial() -> str:
    import numpy as np

    from tilegen.demo import matmul
    from tilegen.runtime.backend import default_target, gpu_for

    a = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(np.float16)
    product = matmul(64, 64, 64, 64, 64, 32, 2, 128, "float16")(a, a)
    where = f"for {default_target()} on {gpu_for(default_target()) or 'the simulator'}"
    if not np.array_equal(product, a.astype(float) @ a.astype(float)):
        raise Error(f"a GEMM {where} is wrong")
    return f"a GEMM {where} is right"


def run(options: argparse.Namespace) -> int:
    settings = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("TILEGEN_")]
    #: Each row's name, what fills it in, and whether tilegen is of no use without it.
    rows: list[tuple[str, Callable[[], str], bool]] = [
        ("tilegen", lambda: f"{tilegen.__version__} in {tilegen.__path__[0]}", True),
        ("Python", lambda: f"{platform.python_version()} on {platform.platform()}", True),
        *((name, partial(_version, name), True) for name in _PACKAGES),
        *((name, partial(_version, name), False) for name in ("torch", "ray")),
        ("NVRTC", _nvrtc, True),
        ("SASS", _disassembler, False),
        ("GPUs", _gpus, False),
        ("cache", _cache, False),
        ("settings", lambda: "\n".join(sorted(settings)) or "none", False),
        ("trial", _trial, True),
    ]
    healthy = True
    for name, find, needed in rows:
        try:
            text = find()
        except (Error, ImportError, OSError) as error:
            text, healthy = f"{'FAILED' if needed else 'optional'}: {error}", healthy and not needed
        print(f"{name:16}" + text.replace("\n", "\n" + " " * 16), flush=True)
    return int(not healthy)
