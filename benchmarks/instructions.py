"""Counts the SASS instructions in main loops, beside TileLang's and Triton's. Needs no GPU.

    python -m benchmarks.instructions [--peers-python PATH]

The figure is warp instructions per million tensor-core operations, in the leanest loop that holds
MMAs; a separate loading warp's loop is not counted. It is not a speed. TileLang gets our examples
with only the imports changed, and Triton the better of its pointer and TMA kernels.

With an interpreter that has both peers, and nvcc on PATH, their figures are measured anew and
written to instructions.json, which the tests of speed compare against.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import re
import runpy
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import sass
from benchmarks.gpu_pack import ROOT

RECORD = Path(__file__).with_name("instructions.json")
VERSION = 1
SIZE, HEADS, DIM = 8192, 16, 128


class Subject(NamedTuple):
    """A GEMM of `SIZE` cubed, or causal attention over `SIZE` tokens, in float16."""

    example: str
    target: str
    block_M: int
    block_N: int
    stages: int
    threads: int
    block_K: int = 64

    def __str__(self) -> str:
        return f"{self.example} {self.target} {self.block_M}x{self.block_N}"

    def function(self, path: Path | None = None):
        module = runpy.run_path(str(path or ROOT / "examples" / f"{self.example}.py"))
        tile = (self.block_M, self.block_N, self.stages, self.threads)
        if self.example == "gemm":
            return module["matmul"].get_tir(SIZE, SIZE, SIZE, *tile[:2], self.block_K, *tile[2:])
        return module["attention"].get_tir(2, HEADS, HEADS, SIZE, SIZE, DIM, True, *tile)

    def count(self, listing: str) -> dict[str, float]:
        loop = sass.read(listing).main_loop()
        return {
            "instructions": len(loop),
            "mmas": loop.count(sass.MMA),
            "per_megaflop": round(loop.per_megaflop(self.block_N), 2),
        }


SUBJECTS = [
    Subject("gemm", "sm_80", 128, 128, 3, 128),
    Subject("gemm", "sm_90a", 128, 256, 3, 256),
    Subject("gemm", "sm_100a", 128, 256, 3, 256),
    Subject("attention", "sm_80", 128, 64, 2, 256),
    Subject("attention", "sm_90a", 128, 128, 2, 256),
]
FAST_MATH = {"tl.enable_fast_math": True}


def ours(subject: Subject) -> list[str]:
    import tilegen
    from tilegen.toolkit.nvrtc import disassemble

    return [disassemble(tilegen.compile(subject.function(), None, subject.target, FAST_MATH).cubin)]


def tilelang_function(subject: Subject, folder: str | Path):
    source = (ROOT / "examples" / f"{subject.example}.py").read_text()
    (path := Path(folder, "example.py")).write_text(source.replace("tilegen", "tilelang"))
    return subject.function(path)


def by_tilelang(subject: Subject) -> list[str]:
    import tilelang

    with tempfile.TemporaryDirectory() as folder:
        target = {"kind": "cuda", "arch": subject.target}
        # Its export compiles again, with these flags but without the pass_configs.
        options = {"pass_configs": FAST_MATH, "compile_flags": ["--use_fast_math"]}
        kernel = tilelang.compile(tilelang_function(subject, folder), target=target, **options)
        kernel.export_sass(str(listing := Path(folder, "kernel.sass")))
        return [listing.read_text()]


def triton_kernel(subject: Subject, tma: bool):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from benchmarks import triton_peers

    m, n, k = subject.block_M, subject.block_N, subject.block_K
    if subject.example == "gemm":
        kernel = triton_peers.gemm_tma if tma else triton_peers.gemm_pointers
        boxes = {"a": [m, k], "b": [k, n], "c": [m, n]}
        constants = {"bias": None, "BM": m, "BN": n, "BK": k, "GELU": False}
    else:
        kernel = triton_peers.attention_forward
        boxes = {"q": [m, DIM], "k": [n, DIM], "v": [n, DIM]}
        constants = {"BM": m, "BN": n, "DIM": DIM, "CAUSAL": True, "TMA": tma}
    types = {name: f"tensordesc<fp16{box}>" if tma else "*fp16" for name, box in boxes.items()}
    types |= {"result": "*fp16", "scale": "fp32", **dict.fromkeys(constants, "constexpr")}
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    aligned = [i for i, kind in enumerate(signature.values()) if kind in ("i32", "*fp16")]
    return triton.compile(
        ASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned}),
        GPUTarget("cuda", int(re.sub(r"\D", "", subject.target)), 32),
        {"num_warps": subject.threads // 32, "num_stages": subject.stages},
    )


def triton_listing(subject: Subject, tma: bool) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(triton_kernel(subject, tma).asm["cubin"])
        return subprocess.check_output(["cuobjdump", "-sass", file.name], text=True)


def by_triton(subject: Subject) -> list[str]:
    return [triton_listing(subject, tma) for tma in {False, subject.target != "sm_80"}]


def leanest(subject: Subject, listings: list[str]) -> dict[str, float]:
    return min(map(subject.count, listings), key=lambda figures: figures["per_megaflop"])


def peer_versions() -> dict[str, str]:
    nvcc = subprocess.check_output(["nvcc", "--version"], text=True)
    versions = {name: importlib.metadata.version(name) for name in ("tilelang", "triton")}
    return versions | {"nvcc": re.findall(r"V([\d.]+)", nvcc)[0]}


def run_with_peers(python: str, *arguments: str) -> None:
    """Runs the interpreter that has the peers, with NVIDIA's tools on its PATH."""
    from tilegen.toolkit.nvrtc import wheel_folders

    path = os.pathsep.join([*map(str, wheel_folders("bin")), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "TILELANG_DISABLE_CACHE": "1"}
    subprocess.run([python, *arguments], cwd=ROOT, env=environment, check=True)


def record_peers() -> None:
    peers = {"TileLang": by_tilelang, "Triton": by_triton}
    loops = {
        str(subject): {name: leanest(subject, build(subject)) for name, build in peers.items()}
        for subject in SUBJECTS
    }
    record = {"version": VERSION, "compilers": peer_versions(), "loops": loops}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers-python", help="an interpreter with TileLang and Triton")
    options = parser.parse_args()
    if options.peers_python:
        script = "from benchmarks.instructions import record_peers; record_peers()"
        run_with_peers(options.peers_python, "-c", script)
    record = json.loads(RECORD.read_text())
    print("Warp instructions per MFLOP (instructions / MMAs in the loop), with", end=" ")
    print(", ".join(f"{name} {version}" for name, version in record["compilers"].items()))
    for subject in SUBJECTS:
        row = {"tilegen": leanest(subject, ours(subject)), **record["loops"][str(subject)]}
        cells = (
            "{} {per_megaflop} ({instructions}/{mmas})".format(name, **figures)
            for name, figures in row.items()
        )
        print(f"{subject!s:27}" + "".join(f"{cell:28}" for cell in cells))


if __name__ == "__main__":
    main()
