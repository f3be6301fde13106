"""Finds a function's program in the disk cache, or compiles and stores it."""

from __future__ import annotations

import hashlib
import importlib
import os
import warnings
from functools import cache as once
from importlib import metadata
from pathlib import Path

import tvm

from tilegen.codegen import nvrtc
from tilegen.compiler import cache
from tilegen.emitters.registry import plug_in_fingerprint
from tilegen.errors import PerformanceWarning
from tilegen.hardware.targets import Target
from tilegen.ir.nodes import Function
from tilegen.ir.printer import show
from tilegen.ir.walk import walk
from tilegen.passes.options import Options
from tilegen.runtime import Kernel

_PACKAGE = Path(__file__).parent.parent
#: The packages whose code decides what a traced function compiles to.
_COMPILER = ("codegen", "compiler", "emitters", "hardware", "ir", "layout", "passes")


def _nvrtc_version() -> object:
    """Loading NVRTC to ask it would take as long as the rest of a cache hit."""
    try:
        return metadata.version("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        return nvrtc.version()


@once
def compiler_version() -> str:
    """A digest of the compiler's source, which unlike a release number follows every edit."""
    digest = hashlib.sha256(f"{tvm.__version__} {_nvrtc_version()}".encode())
    for package in _COMPILER:
        for file in sorted((_PACKAGE / package).glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def build(function: Function, target: Target, options: Options, outputs: tuple[int, ...]) -> Kernel:
    parts = compiler_version(), plug_in_fingerprint(), target, options, outputs
    key = f"{parts!r}\n{show(function, spans=True)}"
    program = cache.fetch(key)
    if program is None:
        # A process that only finds its kernels in the cache never loads the passes.
        backend = importlib.import_module("tilegen.compiler.backend")
        program = backend.compile_program(function, target, options, outputs)
        cache.store(key, program)
    for message in program.warnings:
        warnings.warn(message, PerformanceWarning, stacklevel=4)
    spans = [stmt.span for kernel in function.kernels for stmt in walk(kernel.body)]
    files = {span.file for span in (*spans, *(k.span for k in function.kernels)) if span}
    sources = {os.path.basename(file): file for file in files}
    return Kernel(program, sources, rebuild=lambda other: build(function, other, options, outputs))
