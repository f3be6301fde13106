"""Latencies within one warp: of MUFU, of mma.sync, and of a taken branch."""

import re

from benchmarks.microbenchmarks.rig import Figure, Rig, Source, assemble, elapsed, median, probe
from tilegen.toolkit import nvrtc

_EXPONENTIALS = Source(
    r"""
PROBE() {
  float x = __uint_as_float(data[threadIdx.x]);
  Timer timer;
  timer.start();
  EACH_TRIP COUNT_TIMES asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  timer.stop();
  timer.report(records, __float_as_uint(x));
}""",
    measures=r"MUFU\.EX2",
)

#: For any kernel that multiplies by mma.sync.
MMA_SYNC = r"""
DEVICE void mma_sync(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}"""

_DEPENDENT_MMAS = Source(
    MMA_SYNC
    + r"""
PROBE() {
  const uint4 a = ((uint4*)data)[threadIdx.x], b = ((uint4*)data)[32 + threadIdx.x];
  float c[4] = {};
  Timer timer;
  timer.start();
  EACH_TRIP COUNT_TIMES mma_sync(c, a, b.x, b.y);
  timer.stop();
  timer.report(records, __float_as_uint(c[0] + c[1] + c[2] + c[3]));
}""",
    measures=r"HMMA\.16816",
)

_SHORT_LOOP = Source(
    r"""
PROBE() {
  float x = value;
  Timer timer;
  timer.start();
  EACH_TRIP asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(x));
  timer.stop();
  timer.report(records, __float_as_uint(x));
}""",
    measures="FFMA",
    count=1,
)


@probe()
def mufu_latency(rig: Rig) -> Figure:
    """A chain of exponentials, each of the one before."""
    return Figure(rig.cost(_EXPONENTIALS))


@probe()
def mma_sync_latency(rig: Rig) -> Figure:
    """A chain of m16n8k16 MMAs into one float32 accumulator."""
    return Figure(rig.cost(_DEPENDENT_MMAS))


@probe()
def branch_latency(rig: Rig) -> Figure:
    """A trip of a loop of one FMA, less the stall counts that ptxas gave the loop."""
    trips = rig.size(8192)
    few, many = (median(elapsed(rig.run(_SHORT_LOOP, n))) for n in (trips, 2 * trips))
    trip, stalls = (many - few) / trips, _loop_stalls(assemble(_SHORT_LOOP, rig.target).cubin)
    return Figure(trip - stalls, {"cycles of a trip": trip, "stall counts": stalls})


def _loop_stalls(cubin: bytes) -> int:
    """The sum of the stall counts from the target of the first backward branch to that branch."""
    pattern = r"/\*(\w{4})\*/ +([^;]*);[^\n]*\n\s*/\* (0x\w{16}) \*/"
    stalls = {}
    for address, text, upper_word in re.findall(pattern, nvrtc.disassemble(cubin)):
        stalls[int(address, 16)] = int(upper_word, 16) >> 41 & 15
        if (branch := re.search(r"BRA.* (0x\w+)", text)) and int(branch[1], 16) in stalls:
            return sum(stall for at, stall in stalls.items() if at >= int(branch[1], 16))
    raise ValueError("the kernel has no loop")
