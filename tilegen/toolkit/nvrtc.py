"""From CUDA text to PTX and a cubin by NVRTC, with what ptxas reports. Needs no driver."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilegen.errors import CompileError, Error
from tilegen.toolkit import library
from tilegen.toolkit.library import wheel_folders

#: The name that line information gives to lines that no `#line` directive covers.
SOURCE_NAME = "tilegen.cu"
_MOST_ERROR_LINES = 8


class Usage(NamedTuple):
    """What each thread of one entry needs. `spill_bytes` counts the stores."""

    registers: int
    spill_bytes: int
    stack_bytes: int


@dataclass(frozen=True)
class Assembly:
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    entries: Mapping[str, Usage]
    #: ptxas's C75xx lines: it serialised an MMA pipeline or dropped an instruction, and went on.
    notes: tuple[str, ...]


def version() -> tuple[int, int]:
    """NVRTC's major and minor version."""
    return library.version_of(_nvrtc())


def assemble(source: str, target: object, flags: Iterable[str] = ()) -> Assembly:
    """Compile `source` for a target, or for its name."""
    name = str(target)
    options = [
        f"-arch={name}",
        "-std=c++17",
        "-lineinfo",
        "--ptxas-options=-v",
        # Beside a driver NVRTC would start it and use its cache, whose hits skip ptxas's report.
        "--no-cache",
        *(f"-I{folder}" for folder in include_folders()[:-1]),
        *flags,
        f"-I{include_folders()[-1]}",
    ]
    encoded = [os.fsencode(option) for option in options]
    if any(b"\0" in option for option in encoded):
        raise CompileError(f"a flag for NVRTC has a NUL character: {list(flags)!r}")
    program = ctypes.c_void_p()
    text = _anchored(source).encode(), SOURCE_NAME.encode()
    _call("nvrtcCreateProgram", ctypes.byref(program), *text, 0, None, None)
    try:
        array = (ctypes.c_char_p * len(encoded))(*encoded)
        status = _nvrtc().nvrtcCompileProgram(program, len(encoded), array)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC cannot compile this for {name}\n{_essentials(log, status)}")
        ptx = _read(program, "PTX").rstrip(b"\0").decode(errors="replace")
        cubin = _read(program, "CUBIN")
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
    notes = tuple(line.strip() for line in log.splitlines() if re.search(r"\(C75\d\d\)", line))
    return Assembly(ptx, cubin, _usage(log), notes)


def _anchored(source: str) -> str:
    """NVRTC puts the working folder before a file's name, and writes it into the PTX unescaped."""
    with contextlib.suppress(FileNotFoundError):
        if not re.search(r'[^ -~]|["\\]', os.getcwd()):
            return source
    return re.sub(r'(?m)^(#line \d+ ")(?!/)', r"\1/", f'#line 1 "{SOURCE_NAME}"\n{source}')


def assemble_ptx(ptx: str, target: object) -> bytes:
    """A cubin, with line information, from any compiler's PTX.

    NVRTC holds ptxas but takes no PTX. So the module goes in as the inline assembly of an empty
    kernel: it closes that kernel first, and at its end opens a function for the last brace.
    """
    body = re.sub(r"(?m)^[ \t]*\.(version|target|address_size|file|loc)\b.*", "", ptx)
    body = re.sub(r"\.section\s[^{}]*\{[^{}]*\}", "", body)
    text = f"ret; }} // The module starts here.\n{body}\n.func tilegen_closer() {{"
    source = f'extern "C" __global__ void tilegen_opener() {{ asm volatile(R"PTX({text})PTX"); }}'
    return assemble(source, target).cubin


def disassemble(cubin: bytes) -> str:
    """The SASS of a cubin."""
    return _run_on(cubin, "cuobjdump", "-sass")


def disassemble_with_lines(cubin: bytes) -> str:
    """The SASS with its encodings, its labels, and the line of PTX behind each instruction."""
    return _run_on(cubin, "nvdisasm", "--print-code", "-hex", "--print-line-info-ptx", "-ndf")


def _run_on(cubin: bytes, name: str, *flags: str) -> str:
    # cuobjdump runs nvdisasm, which it looks for on PATH.
    path = os.pathsep.join([*map(str, wheel_folders("bin")), os.environ.get("PATH", os.defpath)])
    tool = shutil.which(name, path=path)
    if tool is None or shutil.which("nvdisasm", path=path) is None:
        raise Error(
            "reading SASS needs cuobjdump and nvdisasm\n"
            "Run `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`, or put them on PATH."
        )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        done = subprocess.run(
            [tool, *flags, file], capture_output=True, text=True, env={**os.environ, "PATH": path}
        )
    if done.returncode:
        raise Error(f"{name} failed\n{done.stderr.strip()}")
    return done.stdout


def include_folders() -> list[Path]:
    """NVIDIA's headers where they are installed, and else ours for the narrow floats."""
    return [
        *wheel_folders("include"),
        *wheel_folders("include/cccl"),
        Path(__file__).with_name("include"),
    ]


def _nvrtc() -> ctypes.CDLL:
    return library.load()


def _name(status: int) -> str:
    return str(_nvrtc().nvrtcGetErrorString(status).decode())


def _call(name: str, *args: object) -> None:
    if status := getattr(_nvrtc(), name)(*args):
        raise CompileError(f"{name} failed with {_name(status)}")


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw[: size.value]


def _essentials(log: str, status: int) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\b(error|fatal)\s*(#[\w-]+)?:", line)]
    errors = list(dict.fromkeys(errors or lines or [_name(status)]))
    hidden = len(errors) - _MOST_ERROR_LINES
    return "\n".join(errors[:_MOST_ERROR_LINES] + [f"... and {hidden} more"] * (hidden > 0))


def _usage(log: str) -> dict[str, Usage]:
    entries = {}
    for name, report in re.findall(
        r"Compiling entry function '([^']+)'(.*?)(?=Compiling entry function|\Z)", log, re.DOTALL
    ):
        registers = re.search(r"Used (\d+) registers", report)
        # The entry's own frame comes first, then those of the functions that it calls.
        frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        if not registers or not frames:
            raise CompileError(f"cannot read ptxas's report on {name}\n{report.strip()}")
        spill_bytes = sum(int(spills) for _, spills in frames)
        entries[name] = Usage(int(registers[1]), spill_bytes, int(frames[0][0]))
    return entries
