"""Clusters that run in batches give the results, the report and the faults of those run in turn."""

import numpy as np
import pytest

from tests.sim.harness import cuda, load_witness, witness_names
from tilegen import KernelError, TensorMap, sim
from tilegen.sim import lockstep
from tilegen.sim.check import checker
from tilegen.sim.grid import Grid


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that is started."""
    sizes, start = [], Grid.start

    def counting(grid, members):
        sizes.append(len(members))
        return start(grid, members)

    monkeypatch.setattr(Grid, "start", counting)
    return sizes


def in_turn(monkeypatch, function):
    with monkeypatch.context() as patch:
        patch.setattr(lockstep, "_MOST_WARPS", 1)
        return function()


def findings(report):
    return report.instructions, report.lines, {(w.kind, w.span) for w in report.warnings}


@pytest.mark.parametrize("name", witness_names())
def test_other_compilers_kernels_run_the_same_either_way(name, monkeypatch):
    def run():
        witness, launch = load_witness(name)
        return findings(sim.run(launch)), witness.tensors[witness.output].tobytes()

    assert run() == in_turn(monkeypatch, run)


X = np.arange(64 * 64, dtype="i4").reshape(64, 64) * 7919 % 1009 - 500
ROW, COLUMN = np.indices(X.shape)
# Block B of 64 has row `x` of X, 64 shared integers `s`, and its row `y` of the result.
AGREEING = {
    "shared memory": ("s[T] = x[T]; __syncthreads(); y[T] = s[63 - T];", X[:, ::-1]),
    "shuffles by data": (
        "y[T] = __shfl_sync(~0, x[T], x[T]);",
        X[ROW, COLUMN & 32 | X & 31],
    ),
    "votes": (
        "y[T] = __popc(__ballot_sync(~0, x[T] > 0)) + __syncthreads_count(x[T] & 1);",
        (X > 0).reshape(64, 2, 32).sum(2).repeat(32, 1) + (X & 1).sum(1)[:, None],
    ),
    "matches and reductions": (
        "y[T] = __popc(__match_any_sync(~0, x[T] & 3)) + __reduce_max_sync(~0, x[T]);",
        (X.reshape(64, 2, 32, 1) & 3 == X.reshape(64, 2, 1, 32) & 3).sum(3).reshape(64, 64)
        + X.reshape(64, 2, 32).max(2).repeat(32, 1),
    ),
    "local memory indexed by data": (
        "volatile int a[8]; for (int n = 0; n < 8; ++n) a[n] = n * B; y[T] = a[x[T] & 7];",
        (X & 7) * ROW,
    ),
    "some lanes": (
        "if (T % 3 == 0) y[T] = __byte_perm(x[T], 0, 0x4440);",
        (X & 255) * (COLUMN % 3 == 0),
    ),
    "shared atomics": (
        "s[T] = 0; __syncthreads(); atomicAdd(s + T % 4, x[T]); __syncthreads(); y[T] = s[T % 4];",
        np.tile(X.reshape(64, 16, 4).sum(1), 16),
    ),
    "global atomics": ("atomicAdd(out + T, x[T]);", X.sum(0) * (ROW == 0)),
    "in place": ("y[T] += x[T]; __syncthreads(); y[63 - T] *= 2;", 2 * X),
}
# Each writes before its blocks part ways, and must not do so twice.
PARTING = {
    "an edge": (
        "y[T] += 1; if (64 * B + T < 4000) y[T] += x[T];",
        1 + X * (64 * ROW + COLUMN < 4000),
    ),
    "trips by block": (
        'y[T] += 1; _Pragma("unroll 1") for (int n = 0; n < B % 8; ++n) { y[T] += n; RUN(""); }',
        1 + ROW % 8 * (ROW % 8 - 1) // 2,
    ),
    "branches by data": (
        'y[T] += 1; if (x[T] > 0) { RUN(""); y[T] += x[T]; }',
        1 + np.maximum(X, 0),
    ),
    "shared addresses by data": (
        "y[T] += 1; s[T] = T * B; __syncthreads(); y[T] += s[x[T] & 63];",
        1 + (X & 63) * ROW,
    ),
    "every block stores one value": ("out[T] = 9;", 9 * (ROW == 0)),
    "some wait for the next": (
        "volatile int* f = out; if (T == 0) { y[1] += 1;"
        "while (B < 3 && !f[64 * B + 64]); f[64 * B] = 1; }",
        COLUMN < 2,
    ),
}


def run_rows(body, blocks=64, **options):
    out = np.zeros_like(X)
    source = f"""KERNEL(int* in, int* out) {{ __shared__ int s[64];
      const int B = blockIdx.x + gridDim.x * blockIdx.y; int *x = in + 64 * B, *y = out + 64 * B;
      {body} }}"""
    return out, cuda(source, X.copy(), out, threads=64, blocks=blocks, **options)


@pytest.mark.parametrize("name", AGREEING)
def test_blocks_that_differ_only_in_data_run_as_one(name, batches, monkeypatch):
    body, expected = AGREEING[name]
    out, report = run_rows(body)
    np.testing.assert_array_equal(out, expected)
    assert batches == [64]
    assert findings(report) == findings(in_turn(monkeypatch, lambda: run_rows(body))[1])


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("name", PARTING)
def test_blocks_that_part_ways_leave_no_trace_of_the_attempt(name, check, monkeypatch):
    body, expected = PARTING[name]
    out, report = run_rows(body, check=check)
    np.testing.assert_array_equal(out, expected)
    if "waits" not in name:  # How often a block polls depends on the schedule.
        alone = in_turn(monkeypatch, lambda: run_rows(body, check=check))[1]
        assert findings(report) == findings(alone)


def test_a_loop_whose_length_follows_one_axis_is_not_retried_trip_by_trip(batches):
    out, _ = run_rows(PARTING["trips by block"][0].replace("B % 8", "blockIdx.x"), blocks=(8, 8))
    np.testing.assert_array_equal(out, PARTING["trips by block"][1])
    assert batches.count(8) == 8
    assert len(batches) <= 11


def test_a_batch_with_too_much_to_judge_is_made_smaller(batches, monkeypatch):
    monkeypatch.setattr(checker, "_BACKLOG_RUNS", 6000)
    out, _ = run_rows(AGREEING["in place"][0])
    np.testing.assert_array_equal(out, 2 * X)
    assert batches == [64, *[16] * 4]


@pytest.mark.parametrize(
    "body",
    [
        "y[T] = x[T + 1];",
        "y[T] = out[(64 * B + 64 + T) % 4096] + 1;",
        "out[T] = B;",
        "y[T] = 1; __syncthreads(); out[(64 * B + 64 + T) % 4096] = 2;",
        "y[T] = in[T]; __syncthreads(); if (B == 63) in[T] = -1;",
        "y[T] = in[T] + in[T ^ 32]; __syncthreads(); x[T] = -1;",
        # Only one block's data makes a race of it.
        "s[T] = 0; __syncthreads(); s[T % 32] = B == 41 && T > 31; __syncthreads(); y[T] = s[T];",
        "if (T < 32) s[T] = 1; __syncthreads(); y[T] = B == 41 ? s[T] : 0;",
        "y[T] = 1; if (B == 41) __trap();",
        'if (T < 32) RUN("bar.sync 1, 64;"); else __syncthreads();',
    ],
)
def test_a_fault_is_the_same_either_way(body, monkeypatch):
    def message():
        with pytest.raises(KernelError) as caught:
            run_rows(body)
        return str(caught.value)

    assert message() == in_turn(monkeypatch, message)


TILES = """KERNEL(MAP from, MAP to) {{
  __shared__ __align__(128) int tile[64]; __shared__ u64 full;
  const int B = blockIdx.x;
  init(&full, 1); expect(&full, 256);
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {{0, %2}}], [%3];", "r"(at(tile)), "l"(&from), "r"({0}), "r"(at(&full)));
  wait(&full, 0);
  PTX("{2}.bulk_group [%1, {{0, %2}}], [%0];", "r"(at(tile)), "l"(&to), "r"({1}));
  RUN("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;");
}}"""
STORE = "cp.async.bulk.tensor.2d.global.shared::cta"
ADD = "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add"


def copy_rows(source, target, opcode, in_place=False):
    out = X.copy()
    maps = [TensorMap(x, box_dim=(64, 1)) for x in (out if in_place else X, out)]
    cuda(TILES.format(source, target, opcode), *maps, threads=1, blocks=64)
    return out


def test_tensor_copies_in_a_batch(batches):
    np.testing.assert_array_equal(copy_rows("B", "63 - B", STORE), X[::-1])
    np.testing.assert_array_equal(copy_rows("B", "B", ADD, in_place=True), 2 * X)
    sums = np.pad(X.reshape(16, 4, 64).sum(1), ((0, 48), (0, 0)))
    np.testing.assert_array_equal(copy_rows("B", "B / 4", ADD), X + sums)
    assert batches == [64] * 3
    np.testing.assert_array_equal(copy_rows("B - 3", "B", STORE), np.pad(X[:-3], ((3, 0), (0, 0))))
    assert batches[3:] == [64, 3, 61]


@pytest.mark.parametrize("rows", [("B", "B / 2", STORE), ("B", "63 - B", ADD, True)])
def test_tensor_copies_of_a_batch_race_with_each_other(rows):
    with pytest.raises(KernelError, match="race on element"):
        copy_rows(*rows)


def test_each_block_prints_once(capsys):
    run_rows('if (T == 0) printf("%d ", B); if (B % 2) y[T] = 1;', blocks=8)
    assert capsys.readouterr().out.split() == list("01234567")
