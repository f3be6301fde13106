"""The choice with no GPU: the first cut, then the timing model."""

import dataclasses

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from examples.attention import attention
from examples.gemm import matmul
from tests.tune.kernels import accumulate, ragged_sums, repeated, statuses, tuned_double
from tilegen import ops
from tilegen.autotuner import set_autotune_inputs
from tilegen.ops import choice
from tilegen.runtime import Kernel
from tilegen.sim.timing.estimate import Estimate
from tilegen.tune import Records
from tilegen.tune.api import retargeted


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")


def pretend(monkeypatch, microseconds):
    """Replace the model by a function of the number in the kernel's name."""

    def estimate(kernel, *args, gpu):
        number = int(kernel.program.steps[0].entry.partition("_us")[2].partition("_")[0])
        return Estimate(microseconds(number) / 1e6, 0, 0, "")

    monkeypatch.setattr(Kernel, "estimate", estimate)


def tuning_of(function, configs, *args, **options):
    return tilegen.autotune(function, configs=configs, budget=0, **options).compile(*args).tuning


def test_the_figure_is_the_models_here_and_in_a_worker(tmp_path):
    function, configs = retargeted(matmul, target="sm_90a"), {"stages": [1, 4]}
    here = tuning_of(function, configs, 1024, 1024, 1024, workers=0, gpu="H200")
    there = tuning_of(function, configs, 1024, 1024, 1024, workers=1, gpu="H200", records=tmp_path)
    assert here.config == {"stages": 4} and here.trials == there.trials
    estimate = here.kernel.estimate(*np.zeros((2, 1024, 1024), np.float16), gpu="H200")
    assert here.latency == pytest.approx(1e3 * estimate.seconds, rel=1e-3)
    assert "an estimate" in here.table() and not here.measured


def test_the_model_sees_what_the_bounds_do_not():
    tuning = tuning_of(tilegen.jit(repeated, out_idx=-1), {"turns": [500, 1]})
    slow = tuning.trials[1]
    # Each turn has at least two dependent instructions, of four cycles or more.
    assert tuning.config == {"turns": 1} and slow.estimate_ms - tuning.latency > 500 * 8 / 1.6e6


def test_only_the_survivors_are_compiled_and_the_ranking_is_recorded(monkeypatch):
    pretend(monkeypatch, lambda us: us)
    configs = [{"us": us} for us in (30, 10, 20, 5)]
    trials = tuned_double(configs, trials=3, budget=0, workers=0)().tuning.trials
    assert [(trial.config["us"], trial.status) for trial in trials] == [
        *((us, "compiled") for us in (10, 20, 30)),
        (5, "untried"),
    ]
    pretend(monkeypatch, lambda us: pytest.fail("the model ran again"))
    assert tuned_double(configs, trials=3, budget=0, workers=0)().latency == 0.01


def test_a_candidate_whose_estimate_fails_stays_on_its_bound(monkeypatch):
    pretend(monkeypatch, lambda us: 100 / us)
    best, failed = tuned_double([{"us": 0}, {"us": 1}], budget=0)().tuning.trials
    assert best.config == {"us": 1}, "a bound flatters, so it does not beat an estimate"
    assert (failed.status, failed.estimate_ms) == ("compiled", failed.bound_ms)
    assert "ZeroDivisionError" in failed.reason
    assert tuned_double([{"us": 0}], budget=0)().latency == failed.bound_ms


def test_lengths_come_from_the_arguments():
    function = tilegen.jit(ragged_sums, out_idx=-1)
    blind = tuning_of(function, {"block": [64]})
    assert "lower bound" in blind.trials[0].reason, "zeros for lengths would estimate no work"

    def latency(length):
        inputs = np.zeros((64, 4096, 64), np.float32), np.full(64, length, np.int32)
        supplied = tuning_of(function, {"block": [64]}, supply_prog=lambda _: inputs, rep=length)
        with set_autotune_inputs(*inputs):
            assert tuning_of(function, {"block": [64]}, rep=length).latency == supplied.latency
        return supplied.latency

    assert latency(4096) > 3 * latency(128)


def test_dynamic_sizes_need_no_arrays():
    function = tilegen.jit(accumulate)
    (trial,) = tuning_of(function, {"us": [1]}, sizes={"n": 1 << 28}).trials
    assert not trial.reason and trial.bound_ms <= trial.estimate_ms < 3 * trial.bound_ms


def cannot_run_ahead(stages):
    """Each trip loads what the last one stored, so the compiler gives the tile one stage."""

    @T.prim_func
    def main(X: T.Tensor((9 * 128, 128), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((128, 128), "float32")
            for k in T.Pipelined(8, num_stages=stages):
                T.copy(X[k * 128, 0], tile)
                T.copy(tile, X[k * 128 + 128, 0])

    return main


def test_only_the_compiler_says_what_does_not_fit(monkeypatch):
    monkeypatch.setattr(Kernel, "estimate", lambda *_, gpu: Estimate(1e-5, 0, 0, ""))
    tuning = tuning_of(tilegen.jit(cannot_run_ahead), {"stages": [8, 1]})
    assert [trial.status for trial in tuning.trials] == ["compiled"] * 2
    tuning = tuned_double([{"vice": "large"}, {}], budget=0)().tuning
    assert statuses(tuning.trials) == {"": "compiled", "large": "does not fit"}


def test_an_element_wise_temporary_is_not_held_whole():
    def logits(columns):
        @T.prim_func
        def main(X: T.Tensor((4096, 64), "float16"), Y: T.Tensor((128,), "float32")):
            with T.Kernel(1, threads=256):
                x, w = (T.alloc_shared((n, 64), "float16") for n in (128, columns))
                s, hit = (T.alloc_fragment((128, columns), "float32") for _ in range(2))
                total, peak = (T.alloc_fragment((128,), "float32") for _ in range(2))
                T.copy(X[0, 0], x)
                T.copy(X[128, 0], w)
                T.gemm(x, w, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(128, columns):
                    hit[i, j] = s[i, j] if i == j else 0.0
                T.reduce_sum(hit, total, dim=1)
                T.reduce_max(s, peak, dim=1)
                for i in T.Parallel(128):
                    Y[i] = total[i] - peak[i]

        return main

    function = tilegen.jit(logits, target="sm_90a")
    configs = [{"columns": 256}, {"columns": 512}]
    tuning = tuning_of(function, configs, estimate=False)
    assert tuning.config == {"columns": 256} and not tuning.kernel.resources.spill_bytes
    assert "does not fit" not in tuning.table()


def test_a_plain_op_estimates_nothing_but_uses_an_earlier_ranking(monkeypatch):
    def chosen(**options):
        monkeypatch.setattr(choice, "_KERNELS", {})
        np.testing.assert_array_equal(ops.gemm(a, a, **options), 64)
        return next(iter(choice._KERNELS.values())).config

    a = np.ones((64, 64), np.float16)
    monkeypatch.setattr(Kernel, "estimate", lambda *_, gpu: pytest.fail("the model ran"))
    plain = chosen()
    assert not list(Records())

    def estimate(kernel, *args, gpu):
        return Estimate(1e-5 * (1 + (f"x{plain['block_N']}x" in kernel.ptx)), 0, 0, "")

    monkeypatch.setattr(Kernel, "estimate", estimate)
    assert chosen(tune=True) == chosen() != plain


def test_the_best_tile_is_tried_with_the_next_best_schedules(monkeypatch):
    function, sizes = retargeted(attention, target="sm_90a"), (1, 1, 1, 1024, 1024, 64)
    configs = [{"block_M": 64, "block_N": 32, "threads": 128}]
    second = retargeted(function, pass_configs=function.pass_configs | {"tilegen.schedule_rank": 1})
    favourite = second(*sizes, **configs[0]).schedules

    def estimate(kernel, *args, gpu):
        return Estimate(1e-5 if kernel.schedules == favourite else 2e-5, 0, 0, "")

    monkeypatch.setattr(Kernel, "estimate", estimate)
    for _ in ("searched", "recalled"):
        tuning = tuning_of(function, configs, *sizes, workers=0)
        assert tuning.config["pass_configs"] == {"tilegen.schedule_rank": 1}
        assert tuning.kernel.schedules == favourite and len(tuning.trials) == 3
    (plain,) = tuning_of(function, configs, *sizes, workers=0, schedule=False).trials
    assert plain.estimate_ms == 0.02


def test_schedules_can_be_the_values_of_an_axis():
    @tilegen.jit(out_idx=-1, target="sm_90a")
    def product(schedule=None):
        @T.prim_func
        def main(A: T.Tensor((64, 2048), "float16"), C: T.Tensor((64, 64), "float32")):
            with T.Kernel(1):
                a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
                T.clear(c)
                for k in T.Pipelined(32, num_stages=2, schedule=schedule):
                    T.copy(A[0, 64 * k], a)
                    T.gemm(a, a, c, transpose_B=True)
                T.copy(c, C)

        return main

    (own,) = product().schedules
    shallow, deep = (dataclasses.replace(own, depths={"a": depth}) for depth in (2, 6))
    for _ in ("searched", "recalled"):
        tuning = tuning_of(product, {"schedule": [shallow, deep]}, workers=1)
        assert (
            tuning.config == {"schedule": deep} and tuning.kernel.schedules[0].depths == deep.depths
        )
        assert tilegen.Schedule(**tuning.trials[1].config["schedule"]) == shallow
