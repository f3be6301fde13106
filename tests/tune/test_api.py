"""The tuner with no GPU: its interface, its estimates, and bad input."""

import json
import pickle
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from examples.attention import attention
from examples.gemm_sparse import matmul_sparse
from tests.kernels.harness import integers
from tests.kernels.test_sparse import matmul as sparse_matmul
from tests.tune import kernels
from tests.tune.kernels import X, accumulate, double, statuses, tuned_double
from tilegen import cli
from tilegen.autotuner import AutoTuner, get_autotune_inputs, set_autotune_inputs
from tilegen.hardware.targets import TARGETS
from tilegen.ir.printer import show
from tilegen.passes.options import Options
from tilegen.sparse import compress, prune
from tilegen.toolkit import nvrtc
from tilegen.tune import Records, Space, TuningError, compiling
from tilegen.tune.traces import Parameters

FACTOR = 2


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")


def test_the_choice_is_simulated_and_called_an_estimate(caplog, tmp_path):
    configs = [{"vice": "large"}, {"vice": "half"}, {"vice": "triple"}, {}]
    tuned = tuned_double(configs, ref_prog=lambda a: 2 * a)
    kernel = tuned()
    assert statuses(kernel.tuning.trials) == {
        "": "simulated",
        "half": "wrong",
        "triple": "wrong",
        "large": "does not fit",
    }
    assert not kernel.tuning.measured and kernel.latency > 0 and kernel.ref_latency is None
    assert "estimate" in kernel.tuning.table() and "estimate" in caplog.text
    assert tuned() is kernel
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(X), 2 * X)
    kernel.tuning.plot(tmp_path / "plot.svg")
    assert ET.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


def test_sparse_metadata_is_not_made_up():
    tuned = tilegen.autotune(configs={"stages": [2]}, workers=0, estimate=False)
    kernel = tuned(tilegen.jit(matmul_sparse.func, out_idx=-1, target="sm_80"))(32, 32, 64, 32, 32)
    assert kernel.awaits == ["E"]
    a, b = prune(integers((32, 64))), integers((32, 64))
    values, metadata = compress(a)
    np.testing.assert_array_equal(kernel(values, metadata.T.copy(), b), a @ b.T)
    assert [trial.status for trial in kernel.tuning.trials] == ["simulated"]
    # Bytes of metadata reach the product through a fragment of words.
    by_bytes = sparse_matmul((32, 32, 64), (32, 32, 64), "int8", "uint8")
    assert Parameters(by_bytes, ()).cannot_make_up({}) == ["E"]


def test_an_eager_kernel_updates_its_argument_once():
    add = tilegen.autotune(configs={"us": [1, 2]})(tilegen.jit(accumulate))
    y = np.ones_like(X)
    add(X, y)
    add(X[:129], y=y[:129])
    np.testing.assert_array_equal(y, 1 + X + X * (X < 129))
    assert [record.key["sizes"] for record in Records()] == [{"n": 256}]


def test_each_shape_and_each_edit_has_its_own_search(monkeypatch):
    @tilegen.jit
    def scale(x, block):
        n = T.const("n")
        x: T.Tensor((n,), "float32")
        y = T.empty((n,), "float32")
        with T.Kernel(T.ceildiv(n, block)) as bx:
            for i in T.Parallel(block):
                y[bx * block + i] = x[bx * block + i] * FACTOR
        return y

    tuned = tilegen.autotune(scale, configs=lambda x: [{"block": len(x)}])
    for x in (X, X[:128]):
        np.testing.assert_array_equal(tuned(x), 2 * x)
        assert tuned.compile(x).config == {"block": len(x)}
    monkeypatch.setitem(globals(), "FACTOR", 5)
    np.testing.assert_array_equal(tuned(X), 5 * X)
    assert sorted(len(record.trials) for record in Records()) == [1, 2]


def test_passing_a_tuned_parameter_skips_the_search(records):
    kernel = tuned_double([{"block": 64}], ref_prog=lambda a: 1 / 0)(block=128)
    assert (kernel.config, kernel.latency) == ({"block": 128}, None) and not records.exists()
    np.testing.assert_array_equal(kernel(X), 2 * X)


def test_tilelangs_chain_with_options_in_a_configuration():
    space = Space({"tl.enable_fast_math": True}, block=range(64, 512, 64)).where(
        lambda block, n: n == block
    )
    with set_autotune_inputs([X]):
        assert get_autotune_inputs()[0] is X
        result = (
            AutoTuner.from_kernel(kernel=double, configs=space)
            .set_compile_args(out_idx=[-1], target="sm_80")
            .set_profile_args(supply_type=tilegen.TensorSupplyType.Integer, skip_check=False)
            .run(warmup=3, rep=20, enable_grouped_compile=True)
        )
    assert get_autotune_inputs() is None
    assert result.config == {"block": 256, "pass_configs": {"tl.enable_fast_math": True}}
    assert result.kernel.target == "sm_80" and ".ftz" in result.kernel.ptx


def test_what_cannot_fit_never_reaches_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "assemble", lambda *_: pytest.fail("NVRTC ran"))
    with pytest.raises(TuningError, match=r"block=0\n(.|\n)*vice=large\n.*does not fit") as caught:
        tuned_double([{"vice": "large"}, {"block": 0}])()
    assert len(caught.value.trials) == 2


def test_a_traced_function_reaches_a_worker_whole():
    function = attention.get_tir(1, 2, 1, 150, 200, 64, causal=True)
    sent = compiling.Build(function, (3, 4), TARGETS["sm_80"], Options(panel=4))
    received = compiling.unpack(sent.pack())
    assert show(received.function, spans=True) == show(function, spans=True)
    assert received[1:] == sent[1:]


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        ([], {}, "the search space is empty"),
        ({"block": []}, {}, "block has no values"),
        (Space(block=[64]).where(lambda block: block > 64), {}, "constraint 1 rejects all"),
        (Space(block=[64]).where(lambda blocks: True), {}, "'blocks'\n.*Did you mean 'block'"),
        ([{"blok": 64}], {}, "unknown parameter 'blok'\n.*Did you mean 'block'"),
        ([{"tilegen.clusters": 2}], {}, "Did you mean 'tilegen.cluster'"),
        ([64], {}, "64 is not a dict"),
        ([{}], {"timeout": 0}, "timeout is 0"),
        ([{}], {"budgit": 1}, "Did you mean 'budget'"),
        ([{}], {"do_not_specialize": ["m"]}, "unknown parameter 'm'"),
        ([{}], {"supply_prog": lambda parameters: []}, "takes 1 arguments"),
        ([{}], {"ref_prog": lambda a: (a, a)}, "ref_prog returns 2 results"),
    ],
)
def test_bad_input(configs, options, message):
    with pytest.raises(tilegen.Error, match=message):
        tuned_double(configs, **options)()


def test_the_command(tmp_path, capsys):
    def tune(*args):
        status = cli.main(["tune", *map(str, args)])
        return status, "".join(capsys.readouterr())

    (tmp_path / "mine.py").write_text(
        f"import tilegen, {kernels.__name__} as k\nf = tilegen.jit(k.double, out_idx=-1)\n"
    )
    status, text = tune(
        "run", f"{tmp_path}/mine.py:f", "n=512", "--over", "block=128,256", "--target", "sm_80"
    )
    assert status == 0 and "for sm_80: an estimate" in text and "simulated" in text
    assert "double(n=512) for sm_80" in tune("show")[1]
    assert tune("export", tmp_path / "out.json")[0] == 0
    assert json.loads((tmp_path / "out.json").read_text())["records"] == [], (
        "estimates stay at home"
    )
    for args, message in (
        (("run", f"{tmp_path}/mine.py:f"), "has no search space"),
        (("run", f"{tmp_path}/mine.py:g"), "has no 'g'"),
        (("import", tmp_path / "mine.py"), "is not JSON"),
    ):
        status, text = tune(*args)
        assert status == 1 and message in text
