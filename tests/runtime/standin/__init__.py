"""A stand-in for NVIDIA's driver, which cuda.bindings loads as it would the real one."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tilegen.toolkit.nvrtc import wheel_folders

ROOT = Path(__file__).parents[3]


def build(folder):
    """Build the library, and return the environment of a process that will load it."""
    includes = [path for path in wheel_folders("include") if (path / "cuda.h").exists()]
    if not shutil.which("cc") or not includes:
        pytest.skip("the stand-in driver needs a C compiler and cuda.h")
    source, library = Path(__file__).with_name("libcuda.c"), folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{includes[0]}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TILEGEN_", "PYTEST_"))}
    for name, first in (("LD_LIBRARY_PATH", folder), ("PYTHONPATH", ROOT)):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    return {**environment, "TILEGEN_CACHE_DIR": str(folder / "cache")}
