"""Blocks that take their work from a counter or by cluster launch control, or wait for flags."""

import heapq

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from tests.sim.harness import ptx_of
from tilegen import Launch, sim
from tilegen.hardware.machine import MACHINES

B200 = MACHINES["B200"]
SOURCE = """KERNEL(const int* trips, int* counter, float* out, int tiles) {
  __shared__ uint4 answer; __shared__ u64 ready; __shared__ int next;
  if (T == 0) init(&ready, 1);
  float x = out[T];
  for (int tile = blockIdx.x, phase = 0; tile < tiles; phase ^= 1) {
    #pragma unroll 1
    for (int i = 0; i < trips[tile]; ++i)
      for (int j = 0; j < 64; ++j) asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    proxy(); __syncthreads();
    NEXT
  }
  out[T] = x;
}"""
FIXED = "tile += gridDim.x;"
COUNTER = "if (T == 0) next = gridDim.x + atomicAdd(counter, 1); __syncthreads(); tile = next;"
CANCEL = """if (T == 0) {
    expect(&ready, 16);
    PTX("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
        "[%0], [%1];", "r"(at(&answer)), "r"(at(&ready)));
  }
  wait(&ready, phase); tile = tiles;
  asm volatile("{ .reg .b128 r; .reg .pred p; ld.shared.b128 r, [%1];"
    "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, r;"
    "@p clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, r; }"
    : "+r"(tile) : "r"(at(&answer)) : "memory");"""


def estimate(how, trips):
    """One block fits a multiprocessor."""
    blocks = len(trips) if how is CANCEL else B200.multiprocessors
    args = np.int32(trips), np.zeros(1, np.int32), np.zeros(64, np.float32), np.int32(len(trips))
    ptx = ptx_of(SOURCE.replace("NEXT", how), "sm_100a")
    shape = (blocks, 1, 1), (64, 1, 1)
    return sim.estimate(Launch(ptx, "kernel", *shape, shared_bytes=200_000, args=args))


def running(found):
    return found.cycles - B200.cycles(B200.launch_ns)


@pytest.mark.parametrize("how", [COUNTER, CANCEL], ids=["counter", "cancel"])
def test_each_tile_goes_to_the_block_that_is_free_first(how):
    count = B200.multiprocessors
    trips = np.random.default_rng(0).integers(10, 20, (6, count))
    trips[:, :4] = 60  # A fixed deal gives all the long tiles to four blocks.
    free = [0] * count
    for each in trips.flat:
        heapq.heapreplace(free, free[0] + each)
    fixed, dealt = estimate(FIXED, trips.ravel()), estimate(how, trips.ravel())
    assert running(dealt) / running(fixed) == pytest.approx(max(free) / 360, rel=0.08)
    assert dealt.blocks == count
    assert dealt.usage["MUFU"] * dealt.cycles == pytest.approx(
        fixed.usage["MUFU"] * fixed.cycles, rel=0.05
    )


def test_a_request_to_cancel_takes_its_latency():
    idle = np.zeros(21 * B200.multiprocessors)
    more = running(estimate(CANCEL, idle)) - running(estimate(FIXED, idle))
    assert B200.cancel_latency < more / 21 < 2 * B200.cancel_latency


SPINNING = """DEVICE void work(float& x, int trips) {
  #pragma unroll 1
  for (int i = 0; i < trips; ++i)
    for (int j = 0; j < 64; ++j) asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
}
DEVICE void await(int* flag, int least) {
  for (int seen = -1; T == 0 && seen < least;)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  __syncthreads();
}
DEVICE void count(int* flag) {
  __syncthreads();
  if (T == 0) PTX("red.release.gpu.global.add.s32 [%0], 1;", "l"(flag));
}
KERNEL(int* flags, float* out, int n) { float x = out[T]; int b = blockIdx.x; BODY out[T] = x; }"""


@pytest.mark.parametrize(
    ("body", "path"),
    [
        ("work(x, b ? 0 : n); count(flags); await(flags, 4); work(x, b ? n : 0);", 2),
        ("await(flags, b); work(x, n); count(flags);", 4),
        ("if (b) await(flags + b - 1, 1); work(x, n); count(flags + b);", 4),
        ("count(flags + b); work(x, n); await(flags + (b + 1) % 4, 1);", 1),
    ],
    ids=["a grid's barrier", "a semaphore", "a chain of flags", "flags that are set early"],
)
def test_a_spin_lasts_until_another_block_sets_its_flag(body, path):
    """`path` is how many runs of the work must follow each other."""

    def cycles(body):
        args = np.zeros(4, np.int32), np.zeros(32, np.float32), np.int32(100)
        ptx = ptx_of(SPINNING.replace("BODY", body), "sm_100a")
        return running(sim.estimate(Launch(ptx, "kernel", (4, 1, 1), (32, 1, 1), args=args)))

    assert cycles(body) / cycles("work(x, n);") == pytest.approx(path, rel=0.05)


def test_a_box_of_16_bytes_is_not_taken_for_the_answer_of_cluster_launch_control():
    @T.prim_func
    def scaled(
        A: T.Tensor((512, 64), "float16"),
        Scales: T.Tensor((4, 4), "float32"),
        Trips: T.Tensor((400,), "int32"),
        C: T.Tensor((400, 128, 128), "float32"),
    ):
        with T.Kernel(400, threads=256) as x:
            a, scale = T.alloc_shared((128, 64), "float16"), T.alloc_shared((4,), "float32")
            part, c = (T.alloc_fragment((128, 128), "float32") for _ in range(2))
            T.clear(c)
            for k in T.Pipelined(Trips[x], num_stages=2):
                T.copy(A[k * 128, 0], a)
                T.copy(Scales[k, 0], scale)
                T.gemm(a, a, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, 128):
                    c[i, j] += part[i, j] * scale[i % 4]
            T.copy(c, C[x, 0, 0])

    kernel = tilegen.compile(scaled, -1, "sm_100a", {"tilegen.persistent": True})
    inputs = np.zeros((512, 64), np.float16), np.zeros((4, 4), "f4"), np.full(400, 4, np.int32)
    estimate = kernel.estimate(*inputs)
    assert "clusterlaunchcontrol" in kernel.ptx and "never comes" not in estimate.limit
    assert estimate.flops == pytest.approx(400 * 4 * 2 * 128 * 128 * 64, rel=0.02)
