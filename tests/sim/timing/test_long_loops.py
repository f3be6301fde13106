"""The tracer skips the trips that repeat, and must still count every one."""

import numpy as np
import pytest

from tests.sim.harness import ptx_of
from tilegen import KernelError, Launch, sim
from tilegen.sim.timing import tracer

#: Each run of it adds 4096 to the estimate's `flops`, which so counts the runs.
WORK = """DEVICE void work(float* d) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3},"
    "{%4, %4, %4, %4}, {%4, %4}, {%0, %1, %2, %3};"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(T));
}
#define LOOP _Pragma("unroll 1") for
KERNEL(const int* trips, const int* table, int* counter, float* out, int tiles) {
  float d[4] = {}; int n = trips[blockIdx.x]; BODY out[T] = d[0];
}"""
TABLE = np.ones(4000, np.int32)
TABLE[[70, 71, 500, 1234]] = 0


def runs_of_work(body, trips, blocks=None, threads=32):
    args = np.int32(trips), TABLE, np.zeros(1, np.int32), np.zeros(64, np.float32)
    shape = (blocks or len(trips), 1, 1), (threads, 1, 1)
    ptx = ptx_of(WORK.replace("BODY", body))
    found = sim.estimate(Launch(ptx, "kernel", *shape, args=(*args, np.int32(len(trips)))))
    assert "never comes" not in found.limit
    return found.flops / 4096


@pytest.fixture
def steps(monkeypatch):
    """The lengths of the traces that are made."""
    lengths, trace = [], tracer.Tracer.trace

    def counted(*args, **options):
        lengths.append(len((found := trace(*args, **options)).order))
        return found

    monkeypatch.setattr(tracer.Tracer, "trace", counted)
    return lengths


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("LOOP (int i = 0; i < n; ++i) if (i % 97 != 96) work(d);", lambda n: n - n // 97),
        ("LOOP (int i = 0; i < n; ++i) if (table[i]) work(d);", lambda n: TABLE[:n].sum()),
        (
            "LOOP (int i = 0, s = 0; i < n; ++i, s = s == 2 ? 0 : s + 1) if (s) work(d);",
            lambda n: np.count_nonzero(np.arange(n) % 3),
        ),
        (
            "LOOP (int i = 0; i < n; i += 1 + (i >= 200)) work(d);",
            lambda n: min(n, 200) + len(range(200, n, 2)),
        ),
        (
            "LOOP (int i = 0; i < 40; ++i) LOOP (int j = 0; j < n / 20 + i; ++j) work(d);",
            lambda n: sum(n // 20 + i for i in range(40)),
        ),
    ],
    ids=["a rare branch", "a branch on data", "a ring's slot", "a step that changes", "a nest"],
)
def test_every_trip_counts_though_few_are_traced(body, count, steps):
    trips = [0, 5, 30, 333, 1000, 1501]
    assert runs_of_work(body, trips) == sum(map(count, trips))
    assert steps[0] < count(max(trips))


def test_an_endless_loop_is_still_reported():
    with pytest.raises(KernelError, match="endless"):
        runs_of_work("LOOP (unsigned i = 0; i != n; i += 2) work(d);", [1])


#: Warp 0 draws tiles and fills a ring of one slot, and warp 1 empties it.
QUEUE = """__shared__ u64 full, empty, told, heard; __shared__ TYPE next;
  if (T == 0) { init(&full, 32); init(&empty, 32); init(&told, 32); init(&heard, 32); }
  __syncthreads();
  int tile = blockIdx.x, p = 0, q = 0;
  if (T < 32) while (tile < tiles) {
    LOOP (int i = 0; i < trips[tile]; ++i, p ^= 1) { wait(&empty, p ^ 1); arrive(&full); }
    if (T == 0) tile = gridDim.x + atomicAdd(counter, 1);
    tile = __shfl_sync(~0u, tile, 0);
    wait(&HEARD, PHASE ^ 1); next = tile; arrive(&TOLD); PHASE ^= 1;
  } else while (tile < tiles) {
    LOOP (int i = 0; i < trips[tile]; ++i, p ^= 1) { wait(&full, p); work(d); arrive(&empty); }
    wait(&TOLD, PHASE); tile = next; arrive(&HEARD); PHASE ^= 1;
  }"""


@pytest.mark.parametrize(
    ("names", "is_cheap"),
    [("int told heard q", True), ("int full empty p", False), ("float told heard q", False)],
    ids=["its own barriers", "the ring's barriers", "a float"],
)
def test_tiles_from_a_queue_reach_the_other_warps_by(names, is_cheap, steps):
    body = QUEUE
    for old, new in zip(("TYPE", "TOLD", "HEARD", "PHASE"), names.split(), strict=True):
        body = body.replace(old, new)
    trips = np.random.default_rng(0).integers(1, 40, 12) * (30 if is_cheap else 1)
    assert runs_of_work(body, trips, blocks=3, threads=64) == trips.sum()
    assert not is_cheap or steps[0] < trips.sum() / 6
