"""CuTe as an outside oracle for layouts and descriptors. It needs g++, but no GPU or toolkit.

Any test may import this module. Each function skips the calling test if the oracle cannot be built.
"""

import ast
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

SOURCE = Path(__file__).with_name("oracle.cpp")
PACKAGES = Path(sysconfig.get_path("purelib"))
#: Each include directory, with a header whose contents tell its version.
INCLUDES = {
    PACKAGES / "tvm/3rdparty/cutlass/include": "cutlass/version.h",
    PACKAGES / "nvidia/cu13/include": "cuda_runtime_api.h",
    PACKAGES / "nvidia/cu13/include/cccl": "cuda/std/__cccl/version.h",
}
#: The shared address of the tiles whose descriptors the oracle holds.
TILE_ADDRESS = 2048


@cache
def program():
    """The oracle, built once for each source and set of headers, however many processes ask."""
    headers = [directory / header for directory, header in INCLUDES.items()]
    if not shutil.which("g++"):
        pytest.skip("the CuTe oracle needs g++")
    for header in (*headers, PACKAGES / "nvidia/cu13/include/crt/host_defines.h"):
        if not header.exists():
            pytest.skip(f"the CuTe oracle needs {header.name}, which tilegen[dev] installs")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (SOURCE, *headers)))
    folder = Path(tempfile.gettempdir(), f"tilegen-cute-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    binary = folder / digest.hexdigest()[:16]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not binary.exists():
            partial = binary.with_suffix(".partial")
            flags = ["-std=c++17", "-O0", "-w", *(f"-I{directory}" for directory in INCLUDES)]
            build = subprocess.run(["g++", *flags, SOURCE, "-o", partial], capture_output=True)
            assert build.returncode == 0, build.stderr.decode()[:4000]
            partial.rename(binary)
    return binary


def run(*arguments):
    return subprocess.check_output([program(), *map(str, arguments)], text=True)


@cache
def facts():
    return dict(line.split("\t") for line in run().splitlines())


def named(prefix):
    """The words that follow `prefix` in the name of each fact that starts with it."""
    found = [name[len(prefix) :].split() for name in facts() if name.startswith(f"{prefix} ")]
    assert found, f"the oracle has no facts about {prefix}"
    return found


def modes(*words):
    """The (shape, stride) of a CuTe layout, as nested lists."""
    text = re.sub(r"cute::C<(-?\d+)>", r"\1", facts()[" ".join(map(str, words))])
    text = re.sub(r"cute::\w+<", "[", text[text.index("cute::Layout<") : -1])
    return ast.literal_eval(text.replace(">", "]"))


def values(shape, stride):
    """A layout's value at each index; its first mode varies fastest."""
    if isinstance(shape, int):
        return np.arange(shape) * stride
    result = np.zeros(1, int)
    for mode in zip(shape, stride, strict=True):
        result = np.add.outer(values(*mode), result).ravel()
    return result


def table(shape, stride):
    """A layout's values with one array dimension for its first mode, and one for the others."""
    return np.add.outer(values(shape[0], stride[0]), values(shape[1:], stride[1:]))


def tile_offsets(shape, element_bits, swizzle_code):
    """The offset in elements of each element of a rows x columns tile of whole swizzle atoms.

    `swizzle_code` is the tensor map's: none 0, 32B 1, 64B 2, 128B 3, 128B with 32-byte atoms 4.
    """
    bits = np.array(run("tile", element_bits, swizzle_code, *shape).split(), int)
    return bits.reshape(shape) // element_bits


def scale_offsets(rows, scales):
    """The byte of each block scale in CUTLASS's chunked order."""
    return np.array(run("scales", rows, scales).split(), int).reshape(rows, scales)


def descriptor_tiles():
    """The (shape, element_bits, swizzle_code, mn_major) that `tile_descriptors` knows.

    CuTe makes descriptors from compile-time shapes, so a new tile needs a line in oracle.cpp.
    """
    keys = {tuple(map(int, words[:5])) for words in named("shared")}
    return [((rows, cols), bits, code, bool(mn)) for bits, code, mn, rows, cols in sorted(keys)]


def tile_descriptors(family, shape, element_bits, swizzle_code, mn_major, address=TILE_ADDRESS):
    """The "wgmma" or "tcgen05" descriptor of each instruction along K, for a tile at `address`.

    The tile's second dimension is contiguous: it is M or N if `mn_major`, and otherwise K.
    """
    prefix = f"shared {element_bits} {swizzle_code} {int(mn_major)} {shape[0]} {shape[1]}"
    column = ["tcgen05", "wgmma"].index(family)
    found = [facts()[f"{prefix} {step}"].split()[column] for (step,) in named(prefix)]
    return [int(bits) + (address - TILE_ADDRESS) // 16 for bits in found]
