"""How long compiling takes: beside TileLang, from the cache, and as a program grows.

    python benchmarks/compile_time.py [--tilelang-python PATH] [--targets sm_90a sm_80]

Each compile runs in a fresh process and goes from the Python function to a cubin; it needs no GPU.
TileLang gets the same source with only its imports changed, and needs nvcc. CPU time includes child
processes, and imports are timed apart. Each figure is the median of `--repeats` runs. Both
compilers have their Python's byte code, as they do when pip has installed them.
"""

from __future__ import annotations

import argparse
import compileall
import gc
import importlib
import json
import os
import re
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
Figures = dict[str, float]

LAYERS = """\
import tilegen
import tilegen.language as T

@tilegen.jit(out_idx=[-1])
def layers(count):
    @T.prim_func
    def network(
        X: T.Tensor((4096, 256), "float16"),
        W: T.Tensor((count, 256, 64), "float16"),
        Y: T.Tensor((count, 4096, 64), "float16"),
    ):
        with T.Kernel(64) as bx:
            x, w = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            y, peak = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            for layer in list(range(count)):
                T.clear(y)
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(X[bx * 64, k * 64], x)
                    T.copy(W[layer, k * 64, 0], w)
                    T.gemm(x, w, y, policy=T.GemmWarpPolicy.FullRow)
                T.reduce_max(y, peak, dim=1)
                for i, j in T.Parallel(64, 64):
                    y[i, j] -= peak[i]
                T.copy(y, Y[layer, bx * 64, 0])

    return network
"""


@dataclass(frozen=True)
class Job:
    source: str
    #: An expression that makes the source's factory compile.
    call: str
    target: str
    package: str = "tilegen"
    python: str = sys.executable


def clocks() -> tuple[float, float]:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages), time.perf_counter()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compile_here(package: str, path: str, call: str) -> None:
    """The child's side: prints its figures as one line of JSON."""
    start = clocks()
    importlib.import_module(f"{package}.language")
    factories = runpy.run_path(path)
    gc.collect()  # Or the imports' garbage would be charged to the compile.
    imported, megabytes = clocks(), peak_megabytes()
    kernel = eval(call, factories)
    done = clocks()
    assert "__global__" in kernel.get_kernel_source()
    figures = {"megabytes": peak_megabytes() - megabytes}
    for index, clock in enumerate(("cpu", "wall")):
        figures[f"import {clock}"] = imported[index] - start[index]
        figures[clock] = done[index] - imported[index]
    print(json.dumps(figures))


def compile_apart(job: Job, folder: Path, cached: bool) -> Figures:
    target = {"kind": "cuda", "arch": job.target}
    source = re.sub(r"\btilegen\b", job.package, job.source)
    path = folder / "kernel.py"
    path.write_text(source.replace(".jit(", f".jit(target={target}, "))
    environment = {
        **os.environ,
        "TILEGEN_CACHE_DIR": str(folder / "cache"),
        "TILEGEN_DISABLE_CACHE": "" if cached else "1",
        "TILELANG_DISABLE_CACHE": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [job.python, __file__, "--child", job.package, str(path), job.call]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job.package} failed on {job.call}:\n{done.stderr}")
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def measure(jobs: list[Job], repeats: int, cached: bool = False) -> list[Figures]:
    """The jobs take turns, so that a change in the machine's load touches them alike."""
    with tempfile.TemporaryDirectory() as name:
        rounds = [
            [compile_apart(job, Path(name), cached) for job in jobs]
            for _ in range(repeats + cached)
        ][cached:]
    return [
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in zip(*rounds, strict=True)
    ]


def show(label: str, figures: Figures, unit: str = "s") -> None:
    columns = ("cpu", "wall", "import cpu", "import wall")
    cells = "".join(f"{figures[column]:11.3f} {unit}" for column in columns)
    print(f"  {label:26}{cells}{figures['megabytes']:11.1f} {'MB' if unit == 's' else unit}")


def compare(label: str, ours: Figures, base: Figures, goal: str) -> None:
    show(label, base)
    show(f"ratio ({goal})", {key: ours[key] / max(base[key], 1e-9) for key in ours}, "x")


def report(target: str, peer: str | None, repeats: int) -> None:
    titles = ("CPU", "wall", "import CPU", "import wall", "added memory")
    print(f"\n{target:28}" + "".join(f"{title:>13}" for title in titles))
    for file, call in [
        ("gemm.py", "matmul(4096, 4096, 4096, 128, 128, 64)"),
        ("attention.py", "attention(4, 16, 16, 4096, 4096, 64, causal=True)"),
        ("attention.py", "attention(4, 16, 16, 4096, 4096, 128, causal=True, block_N=128)"),
    ]:
        print(call)
        job = Job((EXAMPLES / file).read_text(), call, target)
        peers = [Job(job.source, call, target, "tilelang", peer)] if peer else []
        ours, *others = measure([job, *peers], repeats)
        show("tilegen", ours)
        for theirs in others:
            compare("TileLang", ours, theirs, "goal: 0.25")
        show("cache hit (goal: 0.030)", measure([job], repeats, cached=True)[0])

    print("layers(count): a pipelined GEMM, a reduction and a store for each")
    long, short = measure([Job(LAYERS, f"layers({n})", target) for n in (20, 2)], repeats)
    show("20 layers", long)
    compare("2 layers", long, short, "goal: 10")


def write_byte_code() -> None:
    """A checkout has none where PYTHONDONTWRITEBYTECODE is set."""
    compileall.compile_dir(EXAMPLES.parent / "tilegen", quiet=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tilelang-python", metavar="PATH", help="a Python that has TileLang")
    parser.add_argument("--targets", nargs="+", default=["sm_90a", "sm_80"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        compile_here(*options.child)
        return
    write_byte_code()
    for target in options.targets:
        report(target, options.tilelang_python, options.repeats)


if __name__ == "__main__":
    main()
