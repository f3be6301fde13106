"""Latencies between warps: of a named barrier, of an mbarrier, and across a cluster."""

from dataclasses import replace

from benchmarks.microbenchmarks.rig import Figure, Rig, Source, probe

#: An mbarrier's wait is a load of shared memory on Ampere, and an instruction of its own since.
WAIT = r"SYNCS\.PHASECHK|LDS"

_BARRIERS = Source(
    r"""
PROBE() {
  Timer timer;
  timer.start();
  EACH_TRIP COUNT_TIMES PTX("bar.sync 1, %0;", "n"(THREADS));
  timer.stop();
  timer.report(records, 0);
}""",
    measures=r"BAR\.SYNC",
    threads=128,
)

_NEEDLESS_WAITS = Source(
    r"""
PROBE() {
  __shared__ u64 mbarrier;
  if (threadIdx.x == 0) init_mbarrier(shared_address(&mbarrier));
  __syncthreads();
  Timer timer;
  timer.start();
  // A new mbarrier counts the phase before its first, of parity 1, as over.
  EACH_TRIP COUNT_TIMES wait(shared_address(&mbarrier), 1);
  timer.stop();
  timer.report(records, 0);
}""",
    measures=WAIT,
)

# COUNT is even, so the parity is that of `i`.
_PING_PONG = r"""
DEVICE void play(Record* records, u32 trips, bool serves, u32 own, u32 other) {
  Timer timer;
  if (!serves) {
    EACH_TRIP COUNT_TIMES {
      wait(own, i % 2);
      arrive(other);
    }
    return;
  }
  timer.start();
  EACH_TRIP COUNT_TIMES {
    arrive(other);
    wait(own, i % 2);
  }
  timer.stop();
  timer.report(records, 0, true);
}"""

_BETWEEN_WARPS = Source(
    r"""
DEVICE void arrive(u32 mbarrier) { PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(mbarrier)); }"""
    + _PING_PONG
    + r"""
PROBE() {
  __shared__ u64 mbarriers[2];
  // The shuffle tells ptxas that the whole warp has one value.
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), own = shared_address(&mbarriers[warp]);
  if (elect()) init_mbarrier(own);
  __syncthreads();
  if (elect()) play(records, trips, warp == 0, own, shared_address(&mbarriers[1 - warp]));
}""",
    measures=WAIT,
    threads=64,
)

_BETWEEN_BLOCKS = replace(
    _BETWEEN_WARPS,
    text=r"""
DEVICE void arrive(u32 mbarrier) {
  PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(mbarrier));
}"""
    + _PING_PONG
    + r"""
PROBE() {
  __shared__ u64 mbarrier;
  u32 own = shared_address(&mbarrier), other;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(own), "r"(1 - blockIdx.x));
  if (threadIdx.x == 0) init_mbarrier(own);
  __syncwarp();
  PTX("barrier.cluster.arrive; barrier.cluster.wait;");
  if (elect()) play(records, trips, blockIdx.x == 0, own, other);
  __syncwarp();
  PTX("barrier.cluster.arrive; barrier.cluster.wait;");
}""",
    threads=32,
    cluster=2,
)


@probe()
def barrier_latency(rig: Rig) -> Figure:
    """Four warps, one on each scheduler, pass one barrier after another."""
    return Figure(rig.cost(_BARRIERS))


@probe()
def mbarrier_test_latency(rig: Rig) -> Figure:
    """One wait after another for a phase that is over, each with the branch that tests it."""
    return Figure(rig.cost(_NEEDLESS_WAITS))


@probe()
def mbarrier_latency(rig: Rig) -> Figure:
    """Half of a round trip between two warps, each of which signals once it has been signalled."""
    return Figure(rig.cost(_BETWEEN_WARPS) / 2)


@probe(lambda target: target.has_tma)
def cluster_latency(rig: Rig) -> Figure:
    """The same between the two blocks of a cluster, less what it takes within one block."""
    across, within = rig.cost(_BETWEEN_BLOCKS) / 2, mbarrier_latency(rig).value
    return Figure(across - within, {"between blocks": across, "between warps": within})
