"""Times the demo's GEMM on a GPU beside cuBLAS, which it reaches through PyTorch.

Both multiply the same random float16 matrices into a given output, with L2 flushed before each run.
They take turns over several rounds, since a card slows as it warms; the table gives medians.
"""

import argparse
import importlib.util
import statistics
import sys
from functools import partial

import numpy as np

import tilegen
from tilegen.profiler import do_bench
from tilegen.runtime import default_target
from tilegen.runtime.backend import gpu_for, why_no_gpu

#: block_M, block_N, block_K, stages, threads.
TILES = [(128, 128, 64, 3, 128), (128, 128, 64, 4, 256), (128, 256, 64, 4, 256)]
#: For the targets with 99 KiB of shared memory.
SMALL_TILES = [(128, 128, 32, 3, 128), (128, 128, 64, 3, 256)]
#: With float32 sums, an element is off by little more than its rounding to float16.
RELATIVE_ERROR = 2**-10


def cuda_torch():
    """PyTorch, if it is installed and has CUDA."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def is_right(c, expected, depth):
    # Sums near zero keep the error of their larger terms, which grows as the root of K.
    slack = RELATIVE_ERROR * np.sqrt(depth) / 8
    return bool(np.allclose(c, expected, rtol=RELATIVE_ERROR, atol=slack))


def contenders(size, tiles, factory, torch):
    """Each contender's timer, or why it has none."""
    random = np.random.default_rng(size)
    inputs = [random.standard_normal((size, size), np.float32).astype(np.float16) for _ in "ab"]
    expected = np.matmul(*inputs, dtype=np.float32)
    timers = {}
    if torch:
        a, b = (torch.from_numpy(array).cuda() for array in inputs)
        timers["cuBLAS"] = partial(do_bench, partial(torch.mm, a, b, out=torch.empty_like(a)))
    for tile in tiles:
        name = "{}x{}x{}, {} stages, {} threads".format(*tile)
        try:
            kernel = factory(size, size, size, *tile, "float16")
        except tilegen.CompileError as error:
            timers[name] = f"does not compile: {error}"
            continue
        if not is_right(kernel(*inputs), expected, size):
            timers[name] = "WRONG RESULT"
            continue
        timers[name] = partial(kernel.get_profiler().do_bench, input_tensors=inputs)
    return timers


def report(size, timers, rounds, milliseconds):
    """Print one size's rows, and say whether every contender had a time."""
    times = {name: [] for name, timer in timers.items() if callable(timer)}
    for _ in range(rounds):
        for name, found in times.items():
            found.append(timers[name](warmup=0, rep=milliseconds, return_mode="median"))
    medians = {name: statistics.median(found) for name, found in times.items()}
    for name, timer in timers.items():
        row = timer
        if median := medians.get(name):
            spread = (max(times[name]) - min(times[name])) / median
            row = (
                f"{median:8.4f} ms {2 * size**3 / median / 1e9:7.1f} TFLOP/s  spread {spread:3.0%}"
            )
            if "cuBLAS" in medians:
                row += f"  {medians['cuBLAS'] / median:4.0%} of cuBLAS"
        print(f"{size:6}  {name:36}{row}", flush=True)
    return len(times) == len(timers)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[2048, 4096, 8192], help="M = N = K"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--milliseconds", type=float, default=100, help="for each timing")
    options = parser.parse_args(argv)
    target = default_target()
    if (gpu := gpu_for(target)) is None:
        print(f"Timing needs a GPU, but {why_no_gpu(target)}.")
        return 2

    from tilegen.demo import matmul

    torch = cuda_torch()
    print(f"float16 GEMM for {target} on {gpu}")
    if torch is None:
        print("cuBLAS is not timed: that needs a CUDA build of PyTorch in this environment.")
    tiles = TILES if target.shared_bytes > 200 * 1024 else SMALL_TILES
    complete = [
        report(size, contenders(size, tiles, matmul, torch), options.rounds, options.milliseconds)
        for size in options.sizes
    ]
    return int(not all(complete))


if __name__ == "__main__":
    sys.exit(main())
