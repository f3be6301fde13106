"""Packs TVM into packed/tvm.tar.xz, for an x86-64 GPU host with no network. Takes five minutes.

The host brings NumPy, ml_dtypes, typing_extensions, cuda-bindings, NVRTC and pytest, and for the
timing model, cuobjdump and nvdisasm on its PATH. The rest of the pack is this checkout.
"""

import argparse
import lzma
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path, PurePath

ROOT = Path(__file__).resolve().parents[1]
ARCHIVE = ROOT / "packed" / "tvm.tar.xz"
#: Parts of the wheels that generating CUDA text never reads: sources, headers, TVM's own runtime.
UNUSED = (
    *(f"tvm/{name}" for name in ("3rdparty", "cmake", "include", "lib64", "src", "web")),
    "tvm/lib/libtvm_runtime_cuda.so",
    "tvm_ffi/3rdparty",
    "tvm_ffi/src",
    "bin",
)
#: With a dictionary as large as TVM's main library, the archive stays under 60 MiB.
TIGHTEST = {"preset": 9 | lzma.PRESET_EXTREME, "dict_size": 256 << 20}


def fetch(site: str, python_version: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [line for line in project["dependencies"] if line.startswith("apache-tvm")]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={site}"]
    options += [f"--python-version={python_version}"]
    options += [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (27, 28)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True)


def pack(site: Path, archive: Path, compression: dict[str, int]) -> None:
    def keep(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if str(PurePath(member.name)) in UNUSED else member

    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, **compression}]
    archive.parent.mkdir(exist_ok=True)
    partial = archive.with_suffix(".partial")
    with (
        lzma.open(partial, "wb", filters=filters) as stream,
        tarfile.open(fileobj=stream, mode="w|") as tar,
    ):
        tar.add(site, ".", filter=keep)
    partial.replace(archive)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python-version", default="3.12", help="the host's (default: 3.12)")
    parser.add_argument("--quick", action="store_true", help="take seconds, for a larger file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as site:
        fetch(site, options.python_version)
        pack(Path(site), ARCHIVE, {"preset": 0} if options.quick else TIGHTEST)
    print(f"{ARCHIVE}: {ARCHIVE.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
