"""Finds and loads NVRTC.

cuda.bindings would take whichever NVRTC the process has loaded already, and a CUDA 12 build of
PyTorch loads its own. So the library of the `nvidia-cuda-nvrtc` package is loaded by its path.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from tilegen.errors import CompileError

_OLDEST = (13, 0)
_INSTALL = "Run `pip install 'nvidia-cuda-nvrtc>=13,<14'`. It can stand beside CUDA 12's packages."


def wheel_folders(name: str) -> list[Path]:
    """The folders of that name, such as `include`, that NVIDIA's CUDA 13 wheels have installed."""
    folders = (Path(entry, "nvidia", "cu13", name) for entry in sys.path if entry)
    return [folder for folder in folders if folder.is_dir()]


@cache
def _packaged() -> Path | None:
    files = (folder.absolute() / "libnvrtc.so.13" for folder in wheel_folders("lib"))
    return next((file for file in files if file.is_file()), None)


@cache
def path() -> str:
    """The package's library; or else that of conda or a toolkit, which is then loaded."""
    if file := _packaged():
        return str(file)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise _unloadable(error) from error


def _unloadable(error: Exception) -> CompileError:
    return CompileError(
        f"NVRTC cannot be loaded: {str(error).partition(os.linesep)[0]}\n{_INSTALL}"
    )


def version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@cache
def load() -> ctypes.CDLL:
    try:
        # NVRTC opens its second half by name, and the loader does not look in a package.
        for builtins in Path(path()).parent.glob("libnvrtc-builtins.so.13*") if _packaged() else ():
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(path())
    except OSError as error:
        raise _unloadable(error) from error
    if (found := version_of(library)) < _OLDEST:
        raise CompileError(
            f"NVRTC is {found[0]}.{found[1]}, from {path()}, and tilegen needs 13.0 or later\n"
            + _INSTALL
        )
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def release() -> str:
    """The version of the NVRTC in use. Loading it to ask would double the time of a cache hit."""
    if file := _packaged():
        beside = metadata.distributions(name="nvidia-cuda-nvrtc", path=[str(file.parents[3])])
        for package in beside:
            return package.version
    return "{}.{}".format(*version_of(load()))
