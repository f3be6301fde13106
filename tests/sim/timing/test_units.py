"""Small CUDA kernels whose time follows by hand from the table of rates."""

import math

import numpy as np
import pytest

from tilegen import ArgumentError, KernelError, Launch, sim
from tilegen.hardware.machine import MACHINES
from tilegen.toolkit.nvrtc import assemble

H100 = MACHINES["H100"]
LAUNCH = H100.cycles(H100.launch_ns)
OUT = np.zeros(1 << 20, np.float32)


def kernel(body, parameters="float* out, int n", target="sm_90a"):
    """A function from a launch's shape and arguments to its estimate."""
    built = assemble(f'extern "C" __global__ void kernel({parameters}) {{\n{body}\n}}', target)

    def estimate(*args, threads=32, blocks=1, shared_bytes=0, **options):
        args = tuple(np.int32(arg) if isinstance(arg, int) else arg for arg in args)
        shape = (blocks, 1, 1), (threads, 1, 1)
        launch = Launch(built.ptx, "kernel", *shape, shared_bytes=shared_bytes, args=args)
        return sim.estimate(launch, cubin=built.cubin, **options)

    return estimate


def per_trip(estimate, trips, *args, **shape):
    short, long = (estimate(OUT, n, *args, **shape).cycles for n in (trips, 2 * trips))
    return (long - short) / trips


def chains(count, step):
    """A loop whose trip takes `count` independent values through `step`, 64 times in all."""
    return kernel(f"""
        float x[{count}];
        for (int j = 0; j < {count}; ++j) x[j] = out[j];
        #pragma unroll 1
        for (int i = 0; i < n; ++i)
            for (int r = 0; r < {64 // count}; ++r)
                for (int j = 0; j < {count}; ++j) asm volatile("{step};" : "+f"(x[j]));
        for (int j = 0; j < {count}; ++j) out[j * 1024 + threadIdx.x] = x[j];""")


def test_a_dependent_fma_waits_four_cycles_and_other_warps_fill_the_gaps():
    chain = chains(1, "fma.rn.f32 %0, %0, %0, %0")
    assert per_trip(chain, 500) == pytest.approx(64 * 4, rel=0.1)
    assert per_trip(chain, 500, threads=256) == pytest.approx(64 * 4, rel=0.1)
    # Eight warps on each scheduler want more than its one issue slot a cycle.
    assert per_trip(chain, 500, threads=1024) == pytest.approx(8 * 67, rel=0.05)


def test_mufu_takes_sixteen_lanes_a_cycle_and_is_named_as_the_limit():
    exponentials = chains(8, "ex2.approx.ftz.f32 %0, %0")
    assert per_trip(exponentials, 200, threads=512) == pytest.approx(64 * 512 / 16, rel=0.03)
    found = exponentials(OUT, 2000, threads=512, blocks=132)
    assert "MUFU" in found.limit
    assert 0.95 < found.usage["MUFU"] <= 1


@pytest.mark.parametrize(("stride", "ways"), [(1, 1), (2, 2), (8, 8), (32, 32), (33, 1), (0, 1)])
def test_bank_conflicts_multiply_the_time(stride, ways):
    loads = kernel(
        """
        __shared__ volatile float tile[2048];
        float sum = 0;
        #pragma unroll 1
        for (int i = 0; i < n; ++i)
            for (int j = 0; j < 16; ++j) sum += tile[threadIdx.x % 32 * stride + 32 * j];
        out[threadIdx.x] = sum;""",
        "float* out, int n, int stride",
    )
    # The port's time is a bound. The warps run in step, so the last load's latency may show too.
    beyond = per_trip(loads, 100, stride, threads=1024) - 32 * 16 * ways
    assert -1 < beyond < 2 * H100.shared_latency


def test_a_copy_runs_at_the_bandwidth_of_dram_and_wasted_sectors_count():
    copy = kernel(
        "long i = blockIdx.x * 256L + threadIdx.x; to[i] = from[i * step];",
        "float4* to, const float4* from, int step",
    )
    size = 1 << 28
    to, source = np.zeros(size, np.uint8), np.zeros(4 * size, np.uint8)
    for gpu in ("H100", "H200"):
        found = copy(to, source, 1, threads=256, blocks=size // 4096, gpu=gpu)
        assert found.dram_bytes == pytest.approx(2 * size, rel=0.01)
        assert 0.85 < 2 * size / found.seconds / 1e9 / MACHINES[gpu].dram_bytes_per_ns <= 1
        assert "DRAM" in found.limit
    # Each 16 bytes that are read now bring a sector of 32.
    assert copy(to, source, 4, threads=256, blocks=size // 4096).dram_bytes == pytest.approx(
        3 * size, rel=0.01
    )


def test_what_a_block_reads_again_still_came_from_dram_once():
    """A window slides over each block's rows, so most of a trip's loads repeat the last trip's."""
    slide = kernel(
        "float sum = 0;\n#pragma unroll 1\n"
        "for (int k = 0; k < n; k++) sum += from[blockIdx.x * 1152L + k * 32 + threadIdx.x];"
        "if (sum) *to = sum;",
        "float* to, const float* from, int n",
    )
    source = np.zeros(1152 << 15, np.float32)
    found = slide(OUT, source, 5, threads=1024, blocks=1 << 15)
    assert found.dram_bytes == pytest.approx(source.nbytes, rel=0.05)


def test_blocks_go_in_waves_of_as_many_as_fit():
    chain = chains(1, "fma.rn.f32 %0, %0, %0, %0")

    def waves(blocks, shared_bytes):
        one, many = (chain(OUT, 400, blocks=n, shared_bytes=shared_bytes) for n in (1, blocks))
        return many.resident_blocks, round((many.cycles - LAUNCH) / (one.cycles - LAUNCH), 1)

    assert chain(OUT, 400, blocks=198, shared_bytes=200_000).filled == pytest.approx(0.75)
    assert waves(132, 200_000) == (1, 1)
    assert waves(133, 200_000) == (1, 2)
    assert waves(264, 100_000) == (2, 1)
    assert waves(132 * 2 * 9 + 1, 100_000) == (2, 10)


STEERED = {
    "global memory": "int trips = counts[blockIdx.x];",
    "shared memory": """
        __shared__ int told;
        if (threadIdx.x == 63) told = counts[blockIdx.x];
        __syncthreads();
        int trips = told;""",
    "a shuffle": "int trips = __shfl_sync(~0, counts[(threadIdx.x % 32 == 5) * blockIdx.x], 5);",
    "a vote": """
        int trips = 0;
        while (__syncthreads_or(threadIdx.x == 40 && trips < counts[blockIdx.x])) trips += 100;""",
    "local memory": """
        int mine[8] = {};
        mine[counts[0] % 8] = counts[blockIdx.x];
        int trips = mine[(counts[0] + 8 * counts[1]) % 8];""",
}
WORK = """
    float x = out[0];
    #pragma unroll 1
    for (int i = 0; i < trips; ++i)
        for (int r = 0; r < 64; ++r) asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(x));
    out[threadIdx.x] = x;"""


@pytest.mark.parametrize("way", STEERED)
def test_trip_counts_follow_the_data(way):
    steered = kernel(STEERED[way] + WORK, "float* out, const int* counts")

    def trips(counts):
        found = steered(OUT, np.int32(counts), threads=64, blocks=len(counts), shared_bytes=200_000)
        return (found.cycles - LAUNCH) / 270

    assert trips([500] * 132) == pytest.approx(500, rel=0.05)
    assert trips([100] * 100 + [2000] + [100] * 31) == pytest.approx(2000, rel=0.05)
    # The long block is last in the queue, or first.
    assert trips([500] * 264 + [1000]) == pytest.approx(2000, rel=0.05)
    assert trips([1000] + [500] * 262) == pytest.approx(1000, rel=0.05)


def test_blocks_that_take_their_work_from_a_counter_share_it_and_the_counter_stays():
    body = """
        __shared__ int tile;
        for (int trips = 50;;) {
            __syncthreads();
            if (threadIdx.x == 0) tile = atomicAdd(counter, 1);
            __syncthreads();
            if (tile >= n) break;"""
    queue = kernel(body + WORK + "}", "float* out, int n, int* counter")
    counter = np.zeros(1, np.int32)
    for blocks in (12, 132):
        found = queue(OUT, 1320, counter, threads=64, blocks=blocks)
        assert (found.cycles - LAUNCH) / 270 == pytest.approx(50 * 1320 / blocks, rel=0.1)
    assert counter[0] == 0


def test_both_sides_of_a_diverged_branch_take_their_time():
    side = 'for (int r = 0; r < 64; ++r) asm volatile("{}.rn.f32 %0, %0, %0;" : "+f"(x));'
    branches = kernel(
        f"""
        float x = out[0];
        #pragma unroll 1
        for (int i = 0; i < n; ++i)
            if (threadIdx.x < first) {{ {side.format("add")} }} else {{ {side.format("mul")} }}
        out[threadIdx.x] = x;""",
        "float* out, int n, int first",
    )
    assert per_trip(branches, 100, 16) / per_trip(branches, 100, 32) == pytest.approx(2, rel=0.1)


def test_a_loop_that_ptxas_or_the_compiler_unrolls_costs_each_trip_once():
    loop = kernel("""
        for (int i = 0; i < n; ++i) out[i % 64 * 1024 + threadIdx.x] = exp2f(i + threadIdx.x);""")
    found = loop(OUT, 1003, threads=1024)
    assert found.usage["MUFU"] * found.cycles * 132 == pytest.approx(1003 * 1024 / 16, rel=0.02)


def test_a_spin_on_a_flag_is_taken_to_end_at_once():
    spin = kernel("while (*(volatile float*)out == 0) {} out[1] = n;")
    assert spin(OUT, 1).cycles < LAUNCH + 2000


def test_a_wait_that_nothing_ends_is_named():
    stuck = kernel("""
        if (threadIdx.x < 32) asm volatile("bar.sync 1, 64;"); else asm volatile("bar.sync 2, 64;");
        out[threadIdx.x] = n;""")
    assert "never comes" in stuck(OUT, 1, threads=64).limit


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr("tilegen.sim.timing.tracer.MOST_STEPS", 1000)
    with pytest.raises(KernelError, match="endless"):
        kernel("for (int i = 0; i != n; i += 2) out[i % 64] = i;")(OUT, -1)


def test_the_clock_scales_work_but_not_the_launch():
    chain = chains(1, "fma.rn.f32 %0, %0, %0, %0")
    slow, fast = (chain(OUT, 4000, clock_mhz=clock) for clock in (1000, 2000))
    launch = H100.launch_ns * 1e-9
    assert (slow.seconds - launch) / (fast.seconds - launch) == pytest.approx(2, rel=0.01)
    assert slow.cycles == pytest.approx(slow.seconds * 1e9)


def test_bad_arguments_are_refused():
    store = kernel("out[0] = n;")
    for clock in (0, -1, math.nan, math.inf, "fast", True):
        with pytest.raises(ArgumentError, match="clock_mhz"):
            store(OUT, 1, clock_mhz=clock)
    with pytest.raises(ArgumentError, match="A100, H100, H200, B200"):
        store(OUT, 1, gpu="V100")
    for gpu in ("A100", "B200"):
        with pytest.raises(ArgumentError, match=f"{gpu} cannot run code for sm_90a"):
            store(OUT, 1, gpu=gpu)
    with pytest.raises(ArgumentError, match="takes 2 arguments"):
        store(OUT)
    assert store(OUT, 1, blocks=0).seconds == 0


def test_an_atomic_costs_its_lines_with_or_without_a_guard():
    def adds(guard):
        code = f"{{ .reg .pred p; setp.lt.s32 p, %1, %2; {guard} red.global.add.f32 [%0], 1.0; }}"
        operands = '"l"(out + threadIdx.x * 32 + j), "r"((int)threadIdx.x + j), "r"(n)'
        return kernel(f"""
            #pragma unroll 1
            for (int i = 0; i < n; ++i)
                for (int j = 0; j < 8; ++j) asm volatile("{code}" :: {operands} : "memory");""")

    bare, guarded = (per_trip(adds(guard), 500, threads=256) for guard in ("", "@p"))
    # Each lane has a line of its own, and L1 takes a line in a cycle.
    assert min(bare, guarded) >= 0.95 * 8 * 256


def test_the_loads_that_never_run_before_a_cp_async_do_not_share_its_bank_conflicts():
    """All 32 lanes write to one bank, and ptxas adds three loads under a false predicate."""
    copying = kernel("""
        __shared__ float tile[1024];
        unsigned place = __cvta_generic_to_shared(tile + threadIdx.x % 32 * 32);
        #pragma unroll 1
        for (int i = 0; i < n; ++i) {
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(place), "l"(out));
            out[4096] = ((volatile float*)tile)[1];
        }""")
    assert per_trip(copying, 200, threads=512) == pytest.approx(16 * (32 + 3 + 2), rel=0.15)
