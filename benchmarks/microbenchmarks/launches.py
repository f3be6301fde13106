"""What it costs to start a kernel, and to start a block in another's place."""

from dataclasses import replace

import numpy as np

from benchmarks.microbenchmarks.rig import RECORD, Figure, Rig, Source, median, probe

_NOTHING = Source("PROBE() {}", measures="", threads=128, count=0)

_BUSY = Source(
    r"""
PROBE() {
  Timer timer = {};
  timer.record.start_cycle = cycles();
  float x = value;
  EACH_TRIP COUNT_TIMES asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(x));
  __syncthreads();
  timer.record.stop_cycle = cycles();
  timer.report(records, __float_as_uint(x));
}""",
    measures="FFMA",
    threads=128,
)


@probe()
def launch_ns(rig: Rig) -> Figure:
    """The time between two events around an empty kernel, as `make bench` would take it."""
    if rig.gpu is None:
        rig.run(_NOTHING, 1)
        return Figure(np.nan)
    profiler = rig.kernel(_NOTHING, rig.multiprocessors, 1, 0).get_profiler()
    runs = {"n_warmup": 1, "n_repeat": rig.size(200), "return_mode": "median"}
    arguments = [rig.filled(RECORD.itemsize), rig.filled(RECORD.itemsize)]
    return Figure(1e6 * profiler.do_bench(input_tensors=arguments, **runs))


@probe()
def block_launch_cycles(rig: Rig) -> Figure:
    """The gap between a block's last reading of its multiprocessor's clock and the next's first.

    Each block takes most of shared memory, so that no two are resident together.
    """
    source = replace(_BUSY, shared_bytes=rig.target.shared_bytes * 3 // 4)
    gaps = []
    for records in rig.run(source, rig.size(128), blocks=rig.size(16) * rig.multiprocessors):
        ordered = np.sort(records, order=["multiprocessor", "start_cycle"])
        before, after = ordered[:-1], ordered[1:]
        same = before["multiprocessor"] == after["multiprocessor"]
        gaps += (after["start_cycle"] - before["stop_cycle"])[same].tolist()
    return Figure(median(gaps), {"least": min(gaps), "most": max(gaps)})
