"""Prints TIR as CUDA with TVM's code generator."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import tvm
from tvm import ir

from tilegen.codegen import prelude
from tilegen.emitters.builder import LINE_MARKER
from tilegen.hardware.targets import Target

_HEADER_HOOK = "tirx.intrinsics.cuda.header_generator"
#: Without it, TVM compiles the source itself wherever a CUDA driver is installed.
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
#: Lines that make no code: blank ones, directives, and declarations with no value.
_NO_CODE = re.compile(r"\s*(#.*|(alignas\(\d+\) )?[\w*]+ [\w* ]+(\[\d+\])?;)?\s*")
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Entry:
    name: str
    parameters: Sequence[Any]
    body: Any
    resident_blocks: int


@contextmanager
def _source_only() -> Iterator[None]:
    """Both settings are global to the process, so they are put back."""
    with _LOCK:
        header, before = tvm.get_global_func(_HEADER_HOOK), os.environ.get(_SOURCE_ONLY)
        tvm.register_global_func(_HEADER_HOOK, lambda tags: "", override=True)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            yield
        finally:
            tvm.register_global_func(_HEADER_HOOK, header, override=True)
            os.environ.pop(_SOURCE_ONLY)
            os.environ.update({} if before is None else {_SOURCE_ONLY: before})


def _print(entry: Entry, target: Target) -> str:
    device = tvm.target.Target({"kind": "cuda", "arch": target.name})
    attributes = {
        "global_symbol": entry.name,
        "target": device,
        "calling_conv": ir.CallingConv.DEVICE_KERNEL_LAUNCH,
        "tirx.launch_bounds_min_blocks_per_sm": entry.resident_blocks,
    }
    function = tvm.tirx.PrimFunc(entry.parameters, entry.body, ir.TupleType([])).with_attr(
        attributes
    )
    with _source_only():
        built = tvm.get_global_func("target.build.cuda")(
            tvm.IRModule({entry.name: function}), device
        )
    return str(built.inspect_source())


def _with_lines(code: str, labels: Mapping[str, str]) -> str:
    """Attribute every line that follows a marker to the author's line that it names."""
    lines, directive = [], ""
    for line in code.splitlines():
        if found := re.fullmatch(rf'\s*{LINE_MARKER}\("(.*):(\d+)"\);', line):
            file = unquote(found[1], errors="surrogatepass")
            name = labels.get(file) or re.sub(
                r"[^\w.-]", "_", os.path.basename(file), flags=re.ASCII
            )
            directive = f'#line {found[2]} "{name}"'
            lines.append(directive)
        elif directive and lines[-1] != directive and not _NO_CODE.fullmatch(line):
            # The compiler counts on from a directive, so each line needs one of its own.
            lines += [directive.rpartition(' "')[0], line]
        else:
            lines.append(line)
    return "\n".join(lines) + "\n"


def _as_source(text: str) -> str:
    """An author's CUDA, perhaps read from a file, made fit to stand between other lines."""
    whole = re.sub(r"(?m)^\ufeff", "", text).replace("\0", "\\000")
    # The empty line ends a last line that has a backslash.
    return whole.encode(errors="backslashreplace").decode() + "\n\n"


def module_source(
    entries: Sequence[Entry],
    target: Target,
    functions: Mapping[str, str],
    authors_text: Sequence[str],
    labels: Mapping[str, str],
) -> str:
    """`functions` maps each text, with NAME for its name, to that name.

    `labels` gives the name that line information has for each of the author's files.
    """
    kernels = "".join(_with_lines(_print(entry, target), labels) for entry in entries)
    helpers = [text for name, text in prelude.FUNCTIONS.items() if name in kernels]
    used = set(re.findall(r"\btg_\w+", kernels))
    wrappers = [
        text.replace("NAME", name, 1) + "\n" for text, name in functions.items() if name in used
    ]
    foreign = [prelude.FOR_AUTHORS, *map(_as_source, authors_text)] if authors_text else []
    if foreign and re.search(r"\b(__nv_\w*fp8|fp8_e[45]_t)", "".join([*authors_text, kernels])):
        foreign.insert(1, prelude.FP8_FOR_AUTHORS)
    return "".join([prelude.BASIC, *helpers, *wrappers, *foreign, kernels])
