"""Ordinary loads: the latency of each level of memory, and the bandwidths of L2 and DRAM."""

from benchmarks.microbenchmarks.rig import Figure, Rig, Source, elapsed, median, probe

_SHARED_CHASE = Source(
    r"""
PROBE() {
  __shared__ u32 cells[32];
  // Each cell holds its own address. `value` is 0, which ptxas cannot know.
  u32 address = shared_address(&cells[threadIdx.x]);
  cells[threadIdx.x] = address + value;
  __syncthreads();
  Timer timer;
  timer.start();
  EACH_TRIP COUNT_TIMES asm volatile("ld.shared.u32 %0, [%0];" : "+r"(address)::"memory");
  timer.stop();
  timer.report(records, address);
}""",
    measures="LDS",
)

_L1_CHASE = Source(
    r"""
PROBE() {
  u64 address = __cvta_generic_to_global(data);
  *(u64*)data = address + value;
  __syncthreads();
  Timer timer;
  timer.start();
  EACH_TRIP COUNT_TIMES asm volatile("ld.global.ca.u64 %0, [%0];" : "+l"(address)::"memory");
  timer.stop();
  timer.report(records, address);
}""",
    measures=r"LDG\.E\.64",
    threads=1,
)

#: Wider than any prefetch, and an odd number of lines, so that the loads visit every slice of L2.
_STRIDE_BYTES = 9 * 128
_WALK = Source(
    rf"""
PROBE() {{
  u64 address = __cvta_generic_to_global(data);
  Timer timer;
  timer.start();
  EACH_TRIP {{
    // The data is zero. Adding it to the next address makes that load wait, for a few cycles more.
    COUNT_TIMES {{
      u32 zero;
      asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(zero) : "l"(address + i * {_STRIDE_BYTES}));
      address += zero;
    }}
    address += COUNT * {_STRIDE_BYTES};
  }}
  timer.stop();
  timer.report(records, address);
}}""",
    measures="LDG",
    threads=1,
)

_STREAM = Source(
    r"""
PROBE() {
  // The grid reads round and round the first `value + 1` vectors, which is a power of two.
  const u32 step = gridDim.x * THREADS;
  u32 index = blockIdx.x * THREADS + threadIdx.x, mixed = 0;
  Timer timer;
  __syncthreads();
  timer.start();
  EACH_TRIP {
    uint4 read[COUNT];
    COUNT_TIMES {
      asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(read[i].x), "=r"(read[i].y), "=r"(read[i].z), "=r"(read[i].w)
                   : "l"(__cvta_generic_to_global((uint4*)data + (index & value))));
      index += step;
    }
    COUNT_TIMES mixed ^= read[i].x ^ read[i].y ^ read[i].z ^ read[i].w;
  }
  mixed = __syncthreads_count(mixed);
  timer.stop();
  timer.report(records, mixed);
}""",
    measures=r"LDG\.E\.128",
    threads=1024,
)
_STREAM_TRIP_BYTES = 16 * _STREAM.threads * _STREAM.count


@probe()
def shared_latency(rig: Rig) -> Figure:
    """A chain of loads, each of which gives the next one's address."""
    return Figure(rig.cost(_SHARED_CHASE))


@probe()
def l1_latency(rig: Rig) -> Figure:
    """The same from one word of global memory, which stays in L1."""
    return Figure(rig.cost(_L1_CHASE))


def walk(rig: Rig, unit: str, cold: bool = False) -> float:
    """The latency of a load that bypasses L1, over some thousands of lines."""
    trips = rig.size(256)
    data = rig.filled(3 * _WALK.count * trips * _STRIDE_BYTES)
    return rig.cost(_WALK, unit, trips, data=data, cold=cold)


@probe()
def l2_latency_ns(rig: Rig) -> Figure:
    """A chain of loads of lines that the launch before left in L2."""
    return Figure(walk(rig, "ns"), {"cycles": walk(rig, "cycle")})


@probe()
def dram_latency_ns(rig: Rig) -> Figure:
    """The same after L2 has been overwritten."""
    return Figure(walk(rig, "ns", cold=True), {"cycles": walk(rig, "cycle", cold=True)})


def _stream(rig: Rig, footprint_bytes: int, blocks: int, trips: int):
    footprint_bytes = rig.size(footprint_bytes, 1 << 16)
    data = rig.filled(footprint_bytes, 0x5A)
    return rig.run(_STREAM, trips, data, footprint_bytes // 16 - 1, blocks)


@probe()
def port_bytes(rig: Rig) -> Figure:
    """One block of 32 warps reads 4 MiB that is in L2, with 128 KiB in flight."""
    trips = rig.size(512, 1)
    return Figure(trips * _STREAM_TRIP_BYTES / median(elapsed(_stream(rig, 4 << 20, 1, trips))))


def _bandwidth(rig: Rig, footprint_bytes: int) -> float:
    """Bytes for each nanosecond, from the first block's start to the last one's end."""
    blocks, trips = rig.size(rig.multiprocessors), rig.size(1024, 1)
    records = _stream(rig, footprint_bytes, blocks, trips)
    nanoseconds = records["stop_ns"].max(axis=1) - records["start_ns"].min(axis=1)
    return blocks * trips * _STREAM_TRIP_BYTES / median(nanoseconds)


@probe()
def l2_bytes_per_ns(rig: Rig) -> Figure:
    """Every multiprocessor reads a region of at most a quarter of L2, again and again."""
    quarter = rig.target.machine.l2_bytes // 4
    return Figure(_bandwidth(rig, 1 << quarter.bit_length() - 1))


@probe()
def dram_bytes_per_ns(rig: Rig) -> Figure:
    """The same with 4 GiB. Nothing is written, so a copy gets somewhat less."""
    return Figure(_bandwidth(rig, 4 << 30))
