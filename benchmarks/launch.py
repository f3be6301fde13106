"""The host's time for a warm call, a graph's launch, and `import tilegen` with `load`.

    python benchmarks/launch.py

With no GPU it builds a driver whose calls do nothing, which needs `cc`, and where PyTorch is
installed passes CPU tensors that claim to be on the GPU. With a GPU and Triton it times Triton's
launch too. Each figure is this thread's CPU time in the best of many short batches.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tilegen
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.cuda import driver
from tilegen.runtime.graph.api import Graph

GEMM = Path(__file__).resolve().parent.parent / "examples" / "gemm.py"
SIZE = 128
#: Few enough that a real driver's queue of launches never fills.
BATCH, BATCHES = 200, 100
CALL_BUDGET_US, LOAD_BUDGET_S = 10, 0.5
NULL_DRIVER = r"""
#include <stdint.h>
#include <string.h>
static uint64_t next = 1ull << 40;
static int nothing(void) { return 0; }
static int handle(uint64_t *out) { *out = 16; return 0; }
static int one(int *out) { *out = 1; return 0; }
static int version(int *out) { *out = 13000; return 0; }
static int attribute(int *out, int code) { *out = code == 75 ? 9 : code == 16 ? 132 : 0; return 0; }
static int idle(void *stream, int *status) { *status = 0; return 0; }
static int allocate(uint64_t *out) { *out = next += 1 << 24; return 0; }
static int release(uint64_t address) { if (address == next) next -= 1 << 24; return 0; }
int cuTensorMapEncodeTiled(void) { return 0; }
int cuGetProcAddress_v2(const char *name, void **found) {
  const struct { const char *name; void *function; } table[] = {
    {"cuDriverGetVersion", version}, {"cuDeviceGetCount", one}, {"cuDeviceGetAttribute", attribute},
    {"cuDevicePrimaryCtxRetain", handle}, {"cuCtxGetCurrent", handle},
    {"cuStreamGetCaptureInfo", idle}, {"cuStreamIsCapturing", idle},
    {"cuMemAllocFromPoolAsync", allocate}, {"cuMemFreeAsync", release}};
  *found = nothing;
  for (unsigned i = 0; i < sizeof table / sizeof *table; i++)
    if (!strcmp(name, table[i].name)) *found = table[i].function;
  return 0;
}
"""


def microseconds(function: Callable[[], object]) -> float:
    best = float("inf")
    for _ in range(BATCHES):
        started = time.thread_time()
        for _ in range(BATCH):
            function()
        best = min(best, time.thread_time() - started)
        driver.call("cuCtxSynchronize")
    return best / BATCH * 1e6


def torch_matrices(real: bool) -> list[Any]:
    import torch

    if real:
        return [torch.zeros(SIZE, SIZE, dtype=torch.half, device="cuda") for _ in range(3)]

    class OnGpu(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        is_cuda, get_device = True, (0).__int__

    torch._C._cuda_getCurrentRawStream = abs
    return [torch.zeros(SIZE, SIZE, dtype=torch.half).as_subclass(OnGpu) for _ in range(3)]


def triton_launch(a: Any, b: Any, c: Any) -> Callable[[], object]:
    import triton

    @triton.jit
    def idle(a, b, c):  # type: ignore[no-untyped-def]
        pass

    return lambda: idle[(1,)](a, b, c)


def calls(real: bool) -> dict[str, Callable[[], object]]:
    """The example GEMM, whose three matrices all go by tensor map on Hopper."""
    matmul = runpy.run_path(str(GEMM))["matmul"]
    allocating = matmul(SIZE, SIZE, SIZE)
    kernel = tilegen.compile(matmul.get_tir(SIZE, SIZE, SIZE))
    pool = tilegen.Pool()
    a, b, c = (pool.array(np.zeros((SIZE, SIZE), np.float16)) for _ in range(3))
    invocation = kernel._runner.prepare((a, b, c))
    launcher = kernel._runner.launcher(invocation.plan, gpu_at(0))
    (packet,) = launcher.pack([a.address, b.address, c.address], [], 0)
    # More than the kernel remembers, so that each is new to it.
    rows = pool.empty((SIZE + 2048, SIZE), "float16")
    moving = itertools.cycle([rows[row : row + SIZE] for row in range(2048)])
    graph = Graph()
    with graph.capture():
        for _ in range(10):
            kernel(a, b, c)
    cases: dict[str, Callable[[], object]] = {
        "bare cuLaunchKernelEx": lambda: packet.send(),
        "warm call, pool arrays": lambda: kernel(a, b, c),
        "  with its output from the pool": lambda: allocating(a, b),
        "  with a new address, so a new tensor map": lambda: kernel(next(moving), b, c),
        "graph of ten calls": graph.instantiate().launch,
    }
    if importlib.util.find_spec("torch") and (not real or __import__("torch").cuda.is_available()):
        x, y, z = torch_matrices(real)
        cases["warm call, PyTorch tensors"] = lambda: kernel(x, y, z)
        if real:
            cases["  with its output from PyTorch"] = lambda: allocating(x, y)
        if real and importlib.util.find_spec("triton"):
            cases["Triton's launch"] = triton_launch(x, y, z)
    return cases


def load_seconds() -> float:
    """CPU time in a fresh process, the best of five."""
    with tempfile.TemporaryDirectory() as folder:
        runpy.run_path(str(GEMM))["matmul"](SIZE, SIZE, SIZE).save(path := f"{folder}/gemm.tgk")
        script = (
            "import time; started = time.process_time(); import tilegen; "
            f"tilegen.load({path!r}); print(time.process_time() - started)"
        )
        # BLAS's idle threads would count.
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-c", script]
        return min(float(subprocess.check_output(command, env=environment)) for _ in range(5))


def with_null_driver() -> int:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-"]
        command = ["cc", *flags, "-o", f"{folder}/libcuda.so.1"]
        subprocess.run(command, input=NULL_DRIVER, text=True, check=True)
        environment = {**os.environ, "LD_LIBRARY_PATH": folder}
        return subprocess.run([sys.executable, __file__, "--null"], env=environment).returncode


def main() -> int:
    real = "--null" not in sys.argv
    if real and not driver.survey().gpus:
        return with_null_driver()
    print(gpu_at(0) if real else "A null driver; no GPU.")
    with gpu_at(0).current():
        times = {name: microseconds(function) for name, function in calls(real).items()}
    bare, seconds = times["bare cuLaunchKernelEx"], load_seconds()
    for name, value in times.items():
        print(f"{name:44}{value:7.1f} us{value - bare:+8.1f}")
    print(f"{'import tilegen, and load':44}{seconds:7.2f} s")
    warm = max(value for name, value in times.items() if name.startswith("warm"))
    met = warm - bare <= CALL_BUDGET_US and warm < times.get("Triton's launch", float("inf"))
    return 0 if met and seconds < LOAD_BUDGET_S else 1


if __name__ == "__main__":
    sys.exit(main())
