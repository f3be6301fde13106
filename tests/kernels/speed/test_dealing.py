"""Stream-K and the queue of tiles: each trip is taken once, on a card of any size."""

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from benchmarks.movement.cases import CASES
from examples import gemm_fp8
from tests.kernels.harness import (
    assert_equal,
    assert_rounded,
    blank,
    exact,
    execute,
    integers,
    normal,
    on,
    on_gpu,
    summation_slack,
)
from tests.kernels.speed.programs import Gemm, assert_applied, build
from tilegen.toolkit.nvrtc import disassemble

pytestmark = pytest.mark.numeric


@pytest.mark.parametrize(
    ("target", "threads", "dynamic", "schedule"),
    [
        ("sm_90a", 256, "M", {"cluster": 2}),
        ("sm_90a", 128, "M", {"ping_pong": True}),
        ("sm_100a", 128, "MNK", {"cluster": 2}),
    ],
    indirect=["target"],
)
def test_stream_k_at_run_time_sizes(target, threads, dynamic, schedule, monkeypatch):
    """An odd count of tiles along both axes, a residual that must be added once, and no trips."""
    gemm = Gemm((0, 72, 168), (128, 32, 32), threads=threads, dynamic=dynamic, epilogue="residual")
    kernel = build(gemm.function(), stream_k=True, persistent=True, **schedule)
    assert_applied(kernel, "stream-K")
    shapes = {"4": (264, 72, 168), "10": (264, 72, 168), "16": (8, 72, 168)}
    shapes |= {"2": (136, 72, 0)} if "K" in dynamic else {}
    for sms, shape in shapes.items():
        monkeypatch.setenv("TILEGEN_SIM_SMS", sms)
        gemm.check(kernel, shape, ["shuffled"])


@on("sm_90a")
def test_stream_k_gives_the_same_bits_whichever_block_ends_last(monkeypatch):
    """Five workers share three tiles, in up to three pieces."""
    monkeypatch.setenv("TILEGEN_SIM_SMS", "5")
    gemm = Gemm((72, 136, 328), threads=256, out_dtype="float32")
    kernel = build(gemm.function(), stream_k=True)
    a, b, bias, c = gemm.arguments(draw=normal)
    execute(kernel, a, b, bias, c)
    assert_rounded(c, exact(a) @ exact(b), summation_slack(a, b))
    for order in () if on_gpu() else ([4, 3, 2, 1, 0], [1, 3, 0, 2, 4], [0, 4, 2, 3, 1]):
        (launch,) = kernel.bind(a, b, bias, again := blank(c.shape))
        assert launch.grid == (5, 1, 1)
        monkeypatch.setattr("tilegen.sim.lockstep.Lockstep.leftovers", lambda _, o=order: iter(o))
        assert not tilegen.sim.run(launch).warnings
        assert again.tobytes() == c.tobytes()


@pytest.mark.parametrize(
    ("target", "how"),
    [("sm_100a", {"stream_k": True}), ("sm_90a", {"split_k": 3})],
    indirect=["target"],
)
def test_two_sums_and_an_epilogue_that_loads_and_multiplies(target, how):
    @T.prim_func
    def gated(
        X: T.Tensor((300, 160), "float16"),
        W: T.Tensor((2, 160, 64), "float16"),
        Down: T.Tensor((64, 64), "float16"),
        Y: T.Tensor((300, 64), "float32"),
    ):
        with T.Kernel(3, threads=256) as row:
            x, down = T.alloc_shared((128, 32), "float16"), T.alloc_shared((64, 64), "float16")
            u, v = T.alloc_shared((32, 64), "float16"), T.alloc_shared((32, 64), "float16")
            gate, up, y = (T.alloc_fragment((128, 64), "float32") for _ in range(3))
            hidden = T.alloc_shared((128, 64), "float16")
            T.clear(gate)
            T.clear(up)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(X[row * 128, k * 32], x)
                T.copy(W[0, k * 32, 0], u)
                T.copy(W[1, k * 32, 0], v)
                T.gemm(x, u, gate)
                T.gemm(x, v, up)
            for i, j in T.Parallel(128, 64):
                hidden[i, j] = T.if_then_else(gate[i, j] > 0, up[i, j], 0)
            T.copy(Down, down)
            T.gemm(hidden, down, y, clear_accum=True)
            T.copy(y, Y[row * 128, 0])

    x, w, down = integers((300, 160)), integers((2, 160, 64)), integers((64, 64))
    kernel = build(gated, **how)
    assert_applied(kernel, "in order")
    execute(kernel, x, w, down, y := blank((300, 64)), schedules=["shuffled"])
    gate, up = exact(x) @ exact(w)
    assert_equal(y, (gate > 0) * up @ exact(down))


@on("sm_90a")
def test_stream_k_shares_a_sum_of_scaled_products():
    M, N, K = 72, 264, 432
    a, b = integers((M, K), "float8_e4m3fn"), integers((N, K), "float8_e4m3fn")
    scales = [np.exp2(integers((rows, 4), "float32")) for rows in (M, 3)]
    kernel = build(gemm_fp8.matmul_fp8.get_tir(M, N, K, stages=2, dtype="float32"), stream_k=True)
    assert_applied(kernel, "stream-K")
    execute(kernel, a, b, *scales, c := blank((M, N)), schedules=["shuffled"])
    assert_equal(c, gemm_fp8.reference(a, b, *scales))


@pytest.mark.parametrize(
    ("target", "name"),
    [("sm_100a", "gemm-grouped"), ("sm_90a", "attention-varlen")],
    indirect=["target"],
)
def test_tiles_whose_lengths_come_from_a_tensor_are_queued(target, name):
    """Some groups and sequences are empty, and some tiles have no trips."""
    case = CASES[name]
    small = {"block_N": 64} | ({"dim": 64} if "attention" in name else {"N": 136, "K": 200})
    kernel = case.compile(target, True, {"tilegen.persistent": True}, **small)
    assert ("UGETNEXTWORKID" if target == "sm_100a" else "ATOMG") in disassemble(kernel.cubin)
    _, (report,) = case.simulate(kernel, "shuffled", **small)
    assert not report.warnings


@on("sm_90a")
def test_the_parts_of_a_split_sum_are_queued_too():
    @T.prim_func
    def prefixes(
        A: T.Tensor((192, 256), "float16"),
        Trips: T.Tensor((3,), "int32"),
        C: T.Tensor((192, 64), "float32"),
    ):
        with T.Kernel(3) as row:
            a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(Trips[row], num_stages=2):
                T.copy(A[row * 64, k * 32], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C[row * 64, 0])

    a, trips = integers((192, 256)), np.int32([8, 0, 2])
    kernel = build(prefixes, persistent=True, split_k=3)
    assert_applied(kernel, "next tile", "split")
    execute(kernel, a, trips, c := blank((192, 64)), schedules=["shuffled"])
    parts = (rows[:, : 32 * n] for rows, n in zip(np.split(exact(a), 3), trips, strict=True))
    assert_equal(c, np.concatenate([part @ part.T for part in parts]))


@on("sm_90a", "sm_100a")
def test_a_block_sparse_loop_is_queued():
    @T.prim_func
    def sparse(
        A: T.Tensor((896, 256), "float16"),
        B: T.Tensor((256, 64), "float16"),
        Mask: T.Tensor((7, 4), "int32"),
        C: T.Tensor((896, 64), "float32"),
    ):
        with T.Kernel(7) as row:
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((128, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=3):
                if Mask[row, k] != 0:
                    T.copy(A[row * 128, k * 64], a)
                    T.copy(B[k * 64, 0], b)
                    T.gemm(a, b, c)
            T.copy(c, C[row * 128, 0])

    a, b, mask = integers((896, 256)), integers((256, 64)), integers((7, 4), "int32", 0, 1)
    mask[[0, 5]], kernel = 0, build(sparse, persistent=True)
    assert_applied(kernel, "next tile")
    execute(kernel, a, b, mask, c := blank((896, 64)), schedules=["late", "shuffled"])
    assert_equal(c, exact(a) * np.kron(mask, np.ones((128, 64))) @ exact(b))
