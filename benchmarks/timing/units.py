"""One unit of a B200 at a time: the rate and the latency of tcgen05.mma, and TMA reading DRAM.

The table of rates was written from these same measurements, so this checks that the model plays
the units as the table means them, and is no test of prediction. Of the MMAs it takes those on
bfloat16. Our latency is the period of a loop, so it includes that loop's branch.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tilegen.language as T
from benchmarks.timing.harness import Selection, build, describe_errors, estimate, measured

#: The clock of the TMA measurements. The others are in cycles.
CLOCK_MHZ = 1965
BLOCKS = 148
MMAS = 1 << 13


def mma_loop(m: int, n: int, blocks: int, a_in_tmem: bool, waits: bool, count: int) -> Any:
    """`count` MMAs in a row, on one block or a pair, with a wait after each or after the last."""
    k, pair = 16 if waits else 64, blocks == 2

    @T.prim_func
    def mmas(C: T.Tensor((m, n), "float32")):
        with T.Kernel(blocks, threads=128, cluster_dims=blocks) as block:
            a = (T.alloc_tmem if a_in_tmem else T.alloc_shared)((m // blocks, k), "bfloat16")
            b = T.alloc_shared((n // blocks, k), "bfloat16")
            total, done = T.alloc_tmem((m // blocks, n), "float32"), T.alloc_barrier([1, 1])
            if T.get_thread_binding() < 32 and block == 0:
                for trip in T.serial(count * 16 // k):
                    signal = done[0] if waits else None
                    T.tcgen05_gemm(a, b, total, transpose_B=True, mbar=signal, use_2cta=pair)
                    if waits:
                        T.mbarrier_wait_parity(done[0], trip % 2)
                T.tcgen05_mma_arrive(done[1], arrive_2cta=pair)
            T.mbarrier_wait_parity(done[1], 0)
            T.copy(total, C[block * (m // blocks), 0])

    return mmas


def tma_stream(stages: int, height: int, boxes: int) -> Any:
    """Each block keeps `stages` unswizzled boxes in flight, until it has read `boxes` of them."""

    @T.prim_func
    def stream(X: T.Tensor((BLOCKS * boxes * height, 128), "float32")):
        with T.Kernel(BLOCKS, threads=32) as block:
            x = T.alloc_shared((stages, height, 128), "float32")
            full = T.alloc_barrier([32] * stages)
            T.annotate_layout({x: T.Layout(x.shape, lambda s, i, j: (s * height + i) * 128 + j)})
            for box in T.serial(boxes + stages):
                lap, slot = divmod(box, stages)
                if lap > 0:
                    T.mbarrier_wait_parity(full[slot], (lap + 1) % 2)
                if box < boxes:
                    row = (block * boxes + box) * height
                    T.tma_copy(X[row, 0], x[slot, :, :], barrier=full[slot])
                    T.mbarrier_arrive(full[slot])

    return stream


class Row(NamedTuple):
    name: str
    #: Gives the kernel for a count of operations.
    function: Callable[[int], Any]
    #: The operations that one block does, and the measured cycles for each.
    count: int
    cycles: float

    def __str__(self) -> str:
        return self.name

    def estimate(self, count: int) -> Any:
        return estimate(build(self.function(count), "sm_100a"), "B200", CLOCK_MHZ)


def _mma_rows(kind: str, file: str, column: str) -> Iterator[Row]:
    for row in measured(file):
        m, n, blocks = (int(row[name]) for name in ("M", "N", "CTAGroup"))
        # Our pairs take an N that is a multiple of 32.
        if row["Format"] == "BF16" and n % (16 * blocks) == 0:
            function = partial(mma_loop, m, n, blocks, row["ABLayout"] == "TS", "latency" in kind)
            name = f"{kind}: {row['ABLayout']} {m}x{n}{' pair' * (blocks == 2)}"
            yield Row(name, function, MMAS, float(row[column]))


def rows() -> Iterator[Row]:
    yield from _mma_rows("MMA interval", "tput_results_max.csv", "CyclesPerMMA")
    yield from _mma_rows("MMA latency", "lat_results_full.csv", "MedianCycles")
    for row in measured("tma2d_tput_results.csv"):
        stages, height, boxes = (
            int(float(row[n])) for n in ("NumStages", "SmemHeight", "TMAAvgOps")
        )
        name = f"TMA interval: {stages} of {512 * height} bytes"
        yield Row(name, partial(tma_stream, stages, height), boxes, float(row["CyclesPerTMA"]))


def run(selection: Selection) -> bool:
    print(f"{'Cycles':36}measured estimated   error")
    errors: dict[str, list[float]] = {}
    for row in selection.of(rows()):
        # The difference between two lengths leaves out the launch and the epilogue.
        found, shorter = row.estimate(row.count), row.estimate(row.count // 2)
        cycles = (found.cycles - shorter.cycles) / (row.count - row.count // 2)
        errors.setdefault(re.sub(":.*", "", row.name), []).append(error := cycles / row.cycles - 1)
        print(f"{row!s:36}{row.cycles:8.0f}{cycles:10.0f}{error:+8.1%}  {found.limit}")
    for kind, some in errors.items():
        print(f"{kind}, {len(some)} rows: {describe_errors(some)}")
    return True
