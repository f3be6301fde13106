"""Finds a function's program in the disk cache, or compiles and stores it."""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from functools import cache as once
from pathlib import Path
from typing import NamedTuple, TextIO

import tvm

from tilegen.codegen.headers import Headers, headers_of
from tilegen.compiler import cache
from tilegen.compiler.configs import with_functions_own
from tilegen.compiler.reuse import code_digest
from tilegen.emitters.mma.registry import plug_in_fingerprint, plug_ins
from tilegen.errors import PerformanceWarning
from tilegen.hardware.targets import Target
from tilegen.ir.nodes import Function
from tilegen.ir.printer import file_labels, show
from tilegen.passes.options import Options
from tilegen.runtime import Kernel
from tilegen.toolkit import library

_PACKAGE = Path(__file__).parent.parent
#: The packages whose code decides what a traced function compiles to.
_COMPILER = ("codegen", "compiler", "emitters", "hardware", "ir", "layout", "passes", "toolkit")


@once
def compiler_version() -> str:
    """A digest of the compiler's source, which unlike a release number follows every edit."""
    digest = hashlib.sha256(f"{tvm.__version__} {library.release()}".encode())
    files = [file for package in _COMPILER for file in sorted((_PACKAGE / package).rglob("*.py"))]
    for file in (*files, *sorted(_PACKAGE.glob("toolkit/include/*.h")), _PACKAGE / "schedule.py"):
        digest.update(file.read_bytes())
    return digest.hexdigest()


class Identity(NamedTuple):
    """All that a compiled program depends on."""

    text: str
    headers: Headers


def identify(
    function: Function, target: Target, options: Options, outputs: tuple[int, ...]
) -> Identity:
    headers = headers_of((kernel.prelude for kernel in function.kernels), options.nvrtc_flags)
    parts = compiler_version(), plug_in_fingerprint(), target, options, outputs, headers.digest()
    helpers = [code_digest(emitter) for emitter in plug_ins()]
    return Identity(f"{parts!r} {helpers}\n{show(function, spans=True)}", headers)


def dump_folder() -> str | None:
    return os.environ.get("TILEGEN_DUMP_IR")


def build(
    function: Function,
    target: Target,
    options: Options,
    outputs: tuple[int, ...],
    *,
    dump_to: str | None = None,
    times_to: TextIO | None = None,
) -> Kernel:
    """The passes run even for a cached program if their results or their times are wanted."""
    options = with_functions_own(options, getattr(function, "options", None))
    key, headers = identify(function, target, options, outputs)
    dump_to = dump_to or dump_folder()
    program = cache.fetch(key) if headers.are_known and not (dump_to or times_to) else None
    if program is None:
        # A process that only finds its kernels in the cache never loads the passes.
        from tilegen.compiler import backend, dump
        from tilegen.passes.driver import Log

        log = Log(is_kept=bool(dump_to))
        try:
            program = backend.compile_program(function, target, options, outputs, log)
        finally:
            if dump_to:
                dump.write_dump(log, Path(dump_to, _folder_name(function, target, key)))
        if times_to:
            print(dump.time_table(log), file=times_to)
        # A header may have been saved while NVRTC ran.
        if headers.are_current():
            cache.store(key, program)
    for message in program.warnings:
        warnings.warn(message, PerformanceWarning, stacklevel=4)
    sources = {label: file for file, label in file_labels(function).items()}
    kernel = Kernel(program, sources, lambda other: build(function, other, options, outputs))
    kernel.prim_func = function
    return kernel


def _folder_name(function: Function, target: Target, key: str) -> str:
    """Each kernel has a folder of its own in a dump, even if only a size tells two apart."""
    name = re.sub(r"\W", "_", function.name)[:48]
    return f"{name}-{target.name}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:8]}"
