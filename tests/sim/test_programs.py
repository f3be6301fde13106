"""Ordinary CUDA C++ through NVRTC: mathematics, control flow, warps, atomics and arguments."""

import math

import numpy as np
import pytest

from tests.sim.harness import COMPLETIONS, cuda, ptx_of
from tilegen import KernelError, Launch, sim

LANE = np.arange(32)
MATHEMATICS = {
    "exp(x)": np.exp,
    "log(fabs(x))": lambda x: np.log(abs(x)),
    "pow(fabs(x), y)": lambda x: abs(x) ** x[::-1],
    "tanh(x)": np.tanh,
    "erf(x)": np.vectorize(math.erf),
    "sin(x)": np.sin,
    "cos(x * 1073741824 * 1024)": lambda x: np.cos(x * 2.0**40),
    "x / y": lambda x: x / x[::-1],
    "rsqrt(fabs(x))": lambda x: abs(x) ** -0.5,
    "sqrt(fabs(x))": lambda x: abs(x) ** 0.5,
    "atan2(x, y)": lambda x: np.arctan2(x, x[::-1]),
    "fmod(x, y)": lambda x: np.fmod(x, x[::-1]),
    "log1p(x * x)": lambda x: np.log1p(x * x),
    "round(x)": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "cbrt(x)": np.cbrt,
}


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8")])
def test_the_mathematical_library(name, dtype):
    x = np.random.default_rng(0).uniform(-6, 6, 64).astype(dtype)
    out = np.zeros((len(MATHEMATICS), 64), dtype)
    body = "".join(f"out[{64 * n} + T] = {text};" for n, text in enumerate(MATHEMATICS))
    cuda(
        f"KERNEL({name}* in, {name}* out) {{ {name} x = in[T], y = in[63 - T]; {body} }}",
        x,
        out,
        threads=64,
    )
    for (text, function), actual in zip(MATHEMATICS.items(), out, strict=True):
        rtol = 5 * np.finfo(dtype).eps
        np.testing.assert_allclose(actual, function(x.astype("f8")), rtol, err_msg=text)


def test_divergent_loops_calls_and_local_arrays():
    source = """
    __constant__ int weights[4] = {3, 5, 7, 11};
    __device__ __noinline__ int2 collatz(long long n, int* visits) {
      int steps = 0;
      for (; n != 1; ++steps) { n = n % 2 ? 3 * n + 1 : n / 2; visits[n % 7]++; }
      return make_int2(steps, weights[steps % 4]);
    }
    KERNEL(int* out, long long divisor) {
      int visits[7] = {};
      if (T % 5 == 4) return;
      int2 r = collatz((T + 1) * 10000000000ll / divisor, visits);
      out[T] = r.x * r.y + 1000 * visits[T % 7];
    }"""
    expected = np.full(40, -1)
    for t in (t for t in range(40) if t % 5 != 4):
        path = [(t + 1) * 10**10 // 9999999]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        steps = len(path) - 1
        expected[t] = steps * [3, 5, 7, 11][steps % 4] + 1000 * sum(
            n % 7 == t % 7 for n in path[1:]
        )
    out = np.full(40, -1, "i4")
    cuda(source, out, np.int64(9999999), threads=40)
    np.testing.assert_array_equal(out, expected)


def test_printf_assert_and_trap(capsys):
    source = """KERNEL(int n) {
      if (T < 2) printf("%d: %5.2f %s %llx %c%%\\n", T - 1, T * 1.5f, "text", 1ull << 40, 'x');
      assert(n != 1);
      if (n == 2) __trap();
    }"""
    cuda(source, np.int32(0))
    assert (
        capsys.readouterr().out == "-1:  0.00 text 10000000000 x%\n0:  1.50 text 10000000000 x%\n"
    )
    for n, message in (
        (1, "author.py:3: assertion failed: n != 1"),
        (2, "author.py:4: .* trapped"),
    ):
        with pytest.raises(KernelError, match=message):
            cuda(source, np.int32(n))


def test_exchanges_within_a_warp():
    cases = {
        "__shfl_up_sync(~0, v, 3, 8)": np.where(LANE % 8 < 3, LANE, LANE - 3) ** 2,
        "__shfl_down_sync(~0, v, 5, 16)": np.where(LANE % 16 > 10, LANE, LANE + 5) ** 2,
        "__shfl_xor_sync(~0, v, 9)": (LANE ^ 9) ** 2,
        "__shfl_sync(~0, v, T * 3, 4)": (LANE // 4 * 4 + LANE * 3 % 4) ** 2,
        "__ballot_sync(~0, v < 20)": 31,
        "__any_sync(~0, v == 49) + 2 * __all_sync(~0, v > 0)": 1,
        "__reduce_add_sync(~0, v)": sum(LANE**2),
        "__reduce_max_sync(T < 16 ? 0xffff : 0xffff0000, v)": np.where(LANE < 16, 225, 961),
        "__match_any_sync(~0, T / 2)": np.int64(3) << LANE // 2 * 2,
        "T % 2 ? __shfl_xor_sync(0xaaaaaaaa, v, 2) : 0": LANE % 2 * (LANE ^ 2) ** 2,
        "__syncthreads_count(v % 3 == 0)": 11,
        "__syncthreads_and(v < 961) + 2 * __syncthreads_or(v == 961)": 2,
    }
    out = np.zeros((len(cases), 32), "u4")
    body = "".join(f"out[{32 * n} + T] = {text};" for n, text in enumerate(cases))
    cuda(f"KERNEL(u32* out) {{ u32 v = T * T; {body} }}", out)
    for (text, expected), actual in zip(cases.items(), out, strict=True):
        np.testing.assert_array_equal(actual, expected, text)


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_atomics_from_many_blocks(completion):
    source = """KERNEL(int* i, u32* u, float* f, double* d, u32* h, u64* tickets) {
      __shared__ int sum;
      int n = blockIdx.x * 64 + T;
      if (T == 0) sum = 0;
      __syncthreads();
      atomicAdd(&sum, n);
      __syncthreads();
      if (T == 0) atomicAdd(i, sum);
      atomicMin(i + 1, 50 - n); atomicMax(i + 2, n % 77); atomicXor(i + 3, n * n);
      atomicInc(u, 6); atomicDec(u + 1, 9); atomicOr(u + 2, 1 << n % 20);
      for (u32 seen = u[3], old; (old = atomicCAS(u + 3, seen, seen + 2)) != seen;) seen = old;
      atomicAdd(f + n % 2, 0.5f); atomicAdd(d, 0.25); atomicAdd((float2*)f + 1, make_float2(1, 2));
      PTX("red.global.add.noftz.f16x2 [%0], %1;", "l"(h), "r"(0x40003c00));
      tickets[1 + atomicAdd(tickets, 1)] = 1;
    }"""
    i, u, f, d = np.zeros(4, "i4"), np.zeros(4, "u4"), np.zeros(4, "f4"), np.zeros(1)
    h, tickets, n = np.zeros(2, "f2"), np.zeros(129, "u8"), np.arange(128)
    cuda(source, i, u, f, d, h, tickets, threads=64, blocks=2, completion=completion)
    assert i.tolist() == [n.sum(), -77, 76, np.bitwise_xor.reduce(n * n)]
    assert u.tolist() == [128 % 7, -128 % 10, 2**20 - 1, 256]
    assert (f.tolist(), d[0], h.tolist()) == ([32, 32, 128, 256], 32, [128, 256])
    assert tickets.tolist() == [128] + [1] * 128


@pytest.mark.parametrize("cooperative", [False, True])
def test_a_block_can_wait_for_a_later_one(cooperative):
    source = """KERNEL(int* flags, int* data) {
      int b = blockIdx.x, ready = b == gridDim.x - 1;
      while (T == 0 && !ready) {
        asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(ready) : "l"(flags + b + 1) : "memory");
        __nanosleep(20);
      }
      __syncthreads();
      data[64 * b + T] = data[64 * (b + 1) + 63 - T] + b;
      __syncthreads();
      if (T == 0) PTX("st.release.gpu.b32 [%0], 1;", "l"(flags + b));
    }"""
    data = np.zeros((7, 64), "i4")
    data[6] = np.arange(64)
    cuda(source, np.zeros(7, "i4"), data, threads=64, blocks=6, cooperative=cooperative)
    np.testing.assert_array_equal(data[0], np.arange(64) + 15)


def test_lanes_of_one_warp_take_a_lock_in_turn():
    source = """KERNEL(int* lock, int* total) {
      while (atomicCAS(lock, 0, 1)) {}
      __threadfence(); *total += T; __threadfence();
      atomicExch(lock, 0);
    }"""
    total = np.zeros(1, "i4")
    cuda(source, np.zeros(1, "i4"), total, threads=40, blocks=2)
    assert total[0] == 2 * sum(range(40))


COPY = "KERNEL(const int* a, int* b, long long step) { b[T] = a[T * step]; }"


def test_arguments_may_be_views_of_any_size():
    out, base = np.zeros(32, "i4"), np.arange(200, dtype="i4")
    cuda(COPY, base[3::5][:32], out, np.int64(5))
    np.testing.assert_array_equal(out, 3 + 5 * LANE)
    cuda(COPY, base[::-1][:32], out, np.int64(-1))
    np.testing.assert_array_equal(out, 199 - LANE)
    huge = np.zeros(31 * 2**26 + 1, "i4")
    huge[:: 2**26] = LANE
    cuda(COPY, huge, huge[1:33], np.int64(2**26))
    np.testing.assert_array_equal(huge[1:33], LANE)


def test_bad_accesses_name_the_line_and_the_element():
    a, out = np.zeros(64, "i4"), np.zeros(32, "i4")
    for args, message in [
        ((a[:31], out, np.int64(1)), "author.py:1: stray access to element 31 of argument 0"),
        ((a[8:], out, np.int64(-1)), "stray access to element -1 of argument 0"),
        ((a[:0], out, np.int64(0)), "stray access to element 0 of argument 0"),
        ((None, out, np.int64(1)), "null pointer"),
        ((a.view("u1")[2:], out, np.int64(1)), "misaligned"),
        ((a, np.broadcast_to(out, 32), np.int64(1)), "argument 1, which is read-only"),
    ]:
        with pytest.raises(KernelError, match=message):
            cuda(COPY, *args, check=False)
    source = """KERNEL(int* out, int shared, int local) {
      __shared__ int tile[32]; int own[8];
      for (int n = 0; n < 8; ++n) own[n] = tile[T] = n;
      out[T] = tile[T + shared] + own[local];
    }"""
    for indices, space in (((1, 0), "128 of shared"), ((0, 8), "32 of local")):
        with pytest.raises(KernelError, match=f"author.py:4: stray access to byte {space}"):
            cuda(source, out, *map(np.int32, indices), check=False)


def test_an_inlined_fault_is_reported_at_its_caller():
    source = """DEVICE void put(int* p) { *p = 1; }
    DEVICE void put_next(int* p) { put(p + 1); }
    KERNEL(int* out) {
      put_next(out);
    }"""
    with pytest.raises(KernelError) as caught:
        cuda(source, np.zeros(1, "i4"), threads=1)
    assert caught.value.span.line == 4


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        ("while (!*(volatile int*)p) {}", "deadlock(.|\n)*a change of element 0 of argument 0"),
        ('while (n) RUN("");', "deadlock(.|\n)*endless loop"),
        ('for (u64 i = 0; i != 1; i += 2 * n) PTX("", "l"(i));', "looks endless"),
    ],
)
def test_endless_loops_end(loop, message):
    with pytest.raises(KernelError, match=f"author.py:2: .*{message}"):
        cuda(
            f"KERNEL(int* p, int n) {{\n{loop} *p = 2; }}",
            np.zeros(1, "i4"),
            np.int32(1),
            step_limit=150_000,
        )


@pytest.mark.parametrize(
    ("producer", "consumer", "message"),
    [(40, 232, None), (56, 232, "deadlock(.|\n)*more registers"), (176, 232, "has 168")],
)
def test_setmaxnreg_shares_a_fixed_pool(producer, consumer, message):
    source = f"""extern "C" __global__ void __launch_bounds__(384, 1) kernel(int* out) {{
      if (T < 128) RUN("setmaxnreg.dec.sync.aligned.u32 40;");
      else RUN("setmaxnreg.inc.sync.aligned.u32 {consumer};");
      out[T] = 1;
    }}"""
    out = np.zeros(384, "i4")
    ptx = ptx_of(source).replace("u32 40;", f"u32 {producer};")
    launch = Launch(ptx, "kernel", block=(384, 1, 1), args=[out])
    if message:
        with pytest.raises(KernelError, match=message):
            sim.run(launch)
    else:
        assert not sim.run(launch).warnings
        assert out.all()


@pytest.mark.parametrize("completion", COMPLETIONS)
def test_clusters_take_over_those_that_have_not_started(completion):
    source = """KERNEL(int* visits, int* workers) {
      __shared__ uint4 response; __shared__ u64 ready;
      if (T == 0) init(&ready, 1);
      for (u32 first = blockIdx.x & ~1, phase = 0, more = 1; more; phase ^= 1) {
        proxy(); cluster_sync();
        if (T == 0) {
          visits[first + blockIdx.x % 2]++; workers[first + blockIdx.x % 2] = blockIdx.x;
          expect(&ready, 16);
          if (blockIdx.x % 2 == 0) PTX("clusterlaunchcontrol.try_cancel.async.shared::cta"
            ".mbarrier::complete_tx::bytes.multicast::cluster::all.b128 [%0], [%1];",
            "r"(at(&response)), "r"(at(&ready)));
        }
        wait(&ready, phase);
        asm volatile("{ .reg .b128 r; .reg .pred p; ld.shared.b128 r, [%2];"
          "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, r; selp.u32 %0, 1, 0, p;"
          "@p clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %1, r; }"
          : "=r"(more), "+r"(first) : "r"(at(&response)) : "memory");
      }
    }"""
    visits, workers = np.zeros((2, 20), "i4")
    cuda(source, visits, workers, target="sm_100a", blocks=20, cluster=2, completion=completion)
    assert (visits == 1).all()
    assert 2 < len(set(workers)) < 20


def test_a_programmatic_launch_must_wait_before_using_memory():
    source = 'KERNEL(int* out, int n) { if (n) RUN("griddepcontrol.wait;"); out[T] = 1; }'
    for waits, kinds in ((1, []), (0, ["dependent launch"])):
        report = cuda(source, np.zeros(32, "i4"), np.int32(waits), programmatic=True)
        assert [warning.kind for warning in report.warnings] == kinds


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ("ask(); wait(&ready, 0); out[0] = is_cancelled(); proxy();", "saw a request fail"),
        ("if (blockIdx.x) return; for (int i = 0; i < 9; ++i) __syncthreads();", "exited"),
    ],
    ids=["after a failure", "after a block has exited"],
)
def test_a_request_to_cancel_that_is_undefined(before, words):
    source = """__shared__ uint4 response; __shared__ u64 ready;
    DEVICE void ask() {
      expect(&ready, 16);
      if (blockIdx.x == 0) PTX("clusterlaunchcontrol.try_cancel.async.shared::cta"
        ".mbarrier::complete_tx::bytes.multicast::cluster::all.b128 [%0], [%1];",
        "r"(at(&response)), "r"(at(&ready)));
    }
    DEVICE u32 is_cancelled() {
      u32 yes;
      asm volatile("{ .reg .b128 r; .reg .pred p; ld.shared.b128 r, [%1];"
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, r; selp.u32 %0, 1, 0, p; }"
        : "=r"(yes) : "r"(at(&response)) : "memory");
      return yes;
    }
    KERNEL(int* outs) {
      int* out = outs + blockIdx.x;
      init(&ready, 1); cluster_sync();
      BEFORE ask(); wait(&ready, 1);
    }""".replace("BEFORE", before)
    with pytest.raises(KernelError, match=words):
        cuda(source, np.zeros(2, "i4"), target="sm_100a", threads=1, blocks=2, cluster=2)
