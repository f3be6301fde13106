"""The depth of the asynchronous MMAs' queue, and the clock while the tensor cores are busy.

Each generation defines the same `Mmas`: `issue(i)` starts the widest MMA of 16-bit floats on random
operands, `drain()` waits for all that were started, and `finish()` gives a word of the result.
"""

from dataclasses import replace

import numpy as np

from benchmarks.microbenchmarks.pipes import MMA_SYNC
from benchmarks.microbenchmarks.rig import Figure, Rig, Source, elapsed, median, probe
from tilegen.hardware.targets import Target

#: A is 128 x 64 and B is 256 x 64, each with K along its rows and the 128-byte swizzle.
_A_BYTES, _OPERAND_BYTES = 16 << 10, 48 << 10

_OPERANDS = rf"""
// Fills shared memory from `data`, and gives the part of a descriptor that holds A's address.
DEVICE u64 stage_operands(const u32* data) {{
  for (u32 n = threadIdx.x; n < {_OPERAND_BYTES // 16}; n += THREADS)
    ((uint4*)dynamic_shared)[n] = ((const uint4*)data)[n];
  PTX("fence.proxy.async.shared::cta;");
  return (shared_address(dynamic_shared) & 0x3ffff) >> 4;
}}
// Groups of 8 rows are 1024 bytes apart, and a step of 16 along K is 32 bytes.
constexpr u64 STRIDES = 1ull << 16 | 64ull << 32, TO_B = {_A_BYTES // 16}, STEP = 2;
"""

_WGMMA = (
    _OPERANDS
    + r"""
struct Mmas {
  float d[128];
  u64 a, b;

  DEVICE Mmas(const u32* data) {
    const u64 first = stage_operands(data) | STRIDES | 1ull << 62;
    a = first + __shfl_sync(~0u, threadIdx.x / 128, 0) * (TO_B / 2);
    b = first + TO_B;
    _Pragma("unroll") for (int n = 0; n < 128; ++n) d[n] = 0;
    __syncthreads();
  }
  DEVICE bool issues() { return true; }
  DEVICE void issue(u32 i) {
    if (i == 0) PTX("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16"
                 " {REGISTERS}, %128, %129, 1, 1, 1, 0, 0;"
                 : ACCUMULATOR : "l"(a + i % 4 * STEP), "l"(b + i % 4 * STEP) : "memory");
    if (i == COUNT - 1) PTX("wgmma.commit_group.sync.aligned;");
  }
  DEVICE void drain() { asm volatile("wgmma.wait_group.sync.aligned 0;" : ACCUMULATOR::"memory"); }
  DEVICE u32 finish() {
    float sum = 0;
    _Pragma("unroll") for (int n = 0; n < 128; ++n) sum += d[n];
    return __float_as_uint(sum);
  }
};""".replace("REGISTERS", ", ".join(f"%{n}" for n in range(128))).replace(
        "ACCUMULATOR", ", ".join(f'"+f"(d[{n}])' for n in range(128))
    )
)

_TCGEN05 = (
    _OPERANDS
    + r"""
// The instruction descriptor: D is float32, A and B are float16, N is 256 and M is 128.
constexpr u32 SHAPE = 1 << 4 | 256 / 8 << 17 | 128 / 16 << 24;

struct Mmas {
  u64 a;
  u32 d, mbarrier, phase = 0;

  DEVICE Mmas(const u32* data) {
    __shared__ u64 done;
    __shared__ u32 columns;
    a = stage_operands(data) | STRIDES | 1ull << 46 | 2ull << 61;
    mbarrier = shared_address(&done);
    if (threadIdx.x == 0) init_mbarrier(mbarrier);
    __syncwarp();
    PTX("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 256;",
        "r"(shared_address(&columns)));
    PTX("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
    PTX("tcgen05.fence::before_thread_sync;");
    __syncthreads();
    PTX("tcgen05.fence::after_thread_sync;");
    d = __shfl_sync(~0u, columns, 0);
  }
  DEVICE bool issues() { return elect(); }
  DEVICE void issue(u32 i) {
    PTX("{ .reg .pred adds; setp.ne.u32 adds, %4, 0;"
        " tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, adds; }",
        "r"(d), "l"(a + i % 4 * STEP), "l"(a + TO_B + i % 4 * STEP), "r"(SHAPE), "r"(i));
  }
  DEVICE void drain() {
    PTX("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];",
        "r"(mbarrier));
    wait(mbarrier, phase++ % 2);
    PTX("tcgen05.fence::after_thread_sync;");
  }
  DEVICE u32 finish() {
    __syncwarp();
    PTX("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 256;", "r"(d));
    return 0;
  }
};"""
)

_WARP_MMA = (
    MMA_SYNC
    + r"""
struct Mmas {
  float d[8][4] = {};
  uint4 operands[8];

  DEVICE Mmas(const u32* data) {
    _Pragma("unroll") for (int n = 0; n < 8; ++n)
      operands[n] = ((const uint4*)data)[n * THREADS + threadIdx.x];
  }
  DEVICE bool issues() { return true; }
  DEVICE void issue(u32 i) {
    const uint4 b = operands[(i + i / 8 + 1) % 8];
    mma_sync(d[i % 8], operands[i % 8], b.x, b.y);
  }
  DEVICE void drain() {}
  DEVICE u32 finish() {
    float sum = 0;
    _Pragma("unroll") for (int n = 0; n < 32; ++n) sum += d[n / 4][n % 4];
    return __float_as_uint(sum);
  }
};"""
)

_STEADY = r"""
PROBE() {
  Mmas mmas(data);
  Timer timer = {};
  const bool issues = mmas.issues();
  if (issues) {
    timer.start();
    EACH_TRIP {
      COUNT_TIMES mmas.issue(i);
      mmas.drain();
    }
    timer.stop();
  }
  timer.report(records, mmas.finish(), issues && (THREADS == 32 || threadIdx.x == 0));
}"""

# The last trip's times are kept, when the instructions are in their cache.
_ISSUE_ONLY = r"""
PROBE() {
  Mmas mmas(data);
  Timer timer = {};
  const bool issues = mmas.issues();
  if (issues) EACH_TRIP {
    timer.record.start_cycle = cycles();
    COUNT_TIMES mmas.issue(i);
    timer.record.stop_cycle = cycles();
    mmas.drain();
  }
  timer.report(records, mmas.finish(), issues && (THREADS == 32 || threadIdx.x == 0));
}"""


def _source(target: Target, kernel: str, count: int) -> Source:
    """With the fewest warps that keep all four tensor cores busy."""
    if target.has_tcgen05:
        return Source(_TCGEN05 + kernel, "UTCHMMA", 32, count, shared_bytes=_OPERAND_BYTES)
    if target.has_wgmma:
        return Source(_WGMMA + kernel, "HGMMA", 128, count, shared_bytes=_OPERAND_BYTES)
    return Source(_WARP_MMA + kernel, "HMMA", 256, count)


def _operands(rig: Rig):
    normal = np.random.default_rng(0).standard_normal(_OPERAND_BYTES // 2)
    return rig.array(normal.astype(np.float16))


@probe(lambda target: target.has_wgmma or target.has_tcgen05)
def async_mma_queue(rig: Rig) -> Figure:
    """From idle, a warp issues more MMAs than any queue holds, and reads the clock before it waits.

    The last one has been accepted by then. Those that cannot have finished in that time fill the
    queue, in which the one that is running counts too.
    """
    count, data = rig.size(64, 4), _operands(rig)
    each = rig.cost(_source(rig.target, _STEADY, rig.size(8)), trips=64, data=data)
    issuing = median(elapsed(rig.run(_source(rig.target, _ISSUE_ONLY, count), rig.size(4), data)))
    details = {"cycles of an MMA": each, f"cycles to issue {count}": issuing}
    return Figure(count - issuing / each, details)


@probe()
def clock_mhz(rig: Rig) -> Figure:
    """Cycles over time, once every multiprocessor has multiplied random data for some seconds.

    A GEMM also moves its operands, which takes more power. Its clock may be lower than this one.
    """
    source = _source(rig.target, _STEADY, rig.size(64, 8))
    if rig.target.has_wgmma:
        # A second warpgroup fills the gaps while the first one drains.
        source = replace(source, threads=256)
    # Each launch is of about 2 ** 26 cycles, or 40 ms.
    trip_cycles = source.count * {"HGMMA": 256, "UTCHMMA": 128, "HMMA": 16}[source.measures]
    trips, blocks = rig.size(2**26 // trip_cycles, 1), rig.size(rig.multiprocessors)
    records = rig.run(source, trips, _operands(rig), blocks=blocks, launches=80)
    clocks = 1e3 * elapsed(records) / elapsed(records, "ns")
    details = {
        "MHz at first": median(clocks[0]),
        "cycles of a trip": median(elapsed(records)) / trips,
    }
    return Figure(median(clocks[len(clocks) // 2 :]), details | {"at full rate": trip_cycles})
