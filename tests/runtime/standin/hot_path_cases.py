"""Repeated calls against the stand-in: they skip work, but no check, and they leak nothing."""

import builtins
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.runtime import programs
from tests.runtime.standin import driver as standin
from tests.runtime.standin.fixtures import handles, settle, to_host
from tilegen import ArgumentError
from tilegen.runtime import Pool
from tilegen.runtime.backend import gpu_at

X = np.arange(64, dtype=np.float32)


def test_a_warm_call_imports_nothing_and_runs_few_functions(torch, monkeypatch):
    kernel, x, y = programs.axpy(), torch.Tensor(X), torch.Tensor(X)
    standin.calls.clear()
    kernel(x, y, 1.0), kernel(x, y, 1.0)
    files = []
    monkeypatch.setattr(standin.kernels, "run", False)
    with gpu_at(0).current(), monkeypatch.context() as patch:
        patch.setattr(builtins, "__import__", forbidding(builtins.__import__))
        standin.calls.clear()
        sys.setprofile(lambda frame, event, _: files.append((event, frame.f_code.co_filename)))
        kernel(x, y, 1.0)
        sys.setprofile(None)
        assert standin.calls == {"cuCtxGetCurrent": 1, "cuLaunchKernelEx": 1}
    ours = [Path(file).name for event, file in files if event == "call" and "tilegen/run" in file]
    assert ours == ["kernel.py", "fast_path.py", "fast_path.py", "launcher.py"]


def forbidding(original):
    def guarded(name, *args, **kwargs):
        assert name.startswith("tests."), f"{name} was imported"
        return original(name, *args, **kwargs)

    return guarded


def test_warm_calls_follow_new_tensors_scalars_and_streams(torch, new_stream):
    kernel, streams = programs.sixfold(), [new_stream(), new_stream()]
    for turn in range(5):
        torch.stream = streams[turn % 2]
        result = kernel(torch.Tensor(turn * X[: 64 - turn // 3]))
        assert standin.launches[-1].stream == torch.stream
        gpu_at(0).synchronize(torch.stream)
        np.testing.assert_array_equal(to_host(result.array), 6 * turn * X[: 64 - turn // 3])


def test_warm_calls_tell_scalars_apart():
    kernel, x = programs.axpy(), Pool().array(X)
    y = Pool().array(X)
    values = [0.0, 0.0, -0.0, 1.5, 2, 2, 3, True, np.float32(4), np.float32(5), float("inf")]
    for value in values:
        kernel(x, y, value)
    assert [launch.raw[2] for launch in standin.launches] == [
        np.float32(value).tobytes() for value in values
    ]


def test_a_tensor_that_stands_for_a_scalar_is_read_on_every_call(torch):
    class Scalar(torch.Tensor):
        def __float__(self):
            return self.value

    kernel, x, y, scale = programs.axpy(), Scalar(X), Scalar(X), Scalar(np.ones((), "f4"))
    for value in (1.0, 2.0, 3.0):
        scale.value = value
        kernel(x, y, scale)
    gpu_at(0).synchronize(torch.stream)
    np.testing.assert_array_equal(to_host(y.array), 7 * X)


def test_warm_calls_may_be_in_place_or_leave_a_tensor_out(torch):
    spare, y = programs.vector("spare"), programs.vector("y", written=True, replaces=("x",))
    parameters = [spare, programs.vector("x"), y]
    kernel = programs.kernel("axpy", parameters, [programs.axpy_step("x", "y", 2)], "sm_90a")
    x, y = Pool().array(X), Pool().array(X)
    standin.calls.clear()
    for source in (x, x, y, y, x):
        kernel(None, source, y)
    np.testing.assert_array_equal(to_host(y), 47 * X)
    assert standin.calls["cuMemcpyDtoDAsync"] == 2


def test_warm_calls_make_every_check(torch, monkeypatch):
    kernel, pool = programs.axpy(), Pool()
    x, y = pool.array(np.tile(X, 2)), pool.array(X)
    kernel(x[:64], y, 1.0), kernel(x[:64], y, 1.0)
    a, b = torch.Tensor(X), torch.Tensor(X)
    kernel(a, b, 1.0), kernel(a, b, 1.0)
    negated, hollow = torch.Tensor(X), torch.Tensor(X)
    negated.is_neg, hollow.data_ptr = lambda: True, lambda: 0
    for args, message in [
        ((x[1:65], y, 1.0), "4 bytes past a multiple of 16"),
        ((x[:64], x[32:96], 1.0), "it overlaps x"),
        ((x[::2], y, 1.0), "its strides are"),
        ((x[:64], y, 1e300), "does not fit float32"),
        ((x[:64], y), "takes 3 arguments"),
        ((x[:64], Pool(1).array(X), 1.0), "it is on GPU 1"),
        ((negated, b, 1.0), "lazily negated"),
        ((hollow, b, 1.0), "no memory of its own"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(*args)
    monkeypatch.setenv("TILEGEN_BACKEND", "sim")
    kernel(x[:64], y, 1.0)
    assert len(standin.launches) == 4
    np.testing.assert_array_equal(y, 4 * X)


def test_warm_calls_encode_a_map_only_for_a_new_address_or_shape():
    kernel, x = programs.tile(), Pool().array(X.reshape(8, 8))
    views = [x[:4], x[:4], x[4:], x[:4], x[4:], x[:2], x[:4]]
    results = [kernel(view) for view in views]
    assert standin.calls["cuTensorMapEncodeTiled"] == 3
    for view, result in zip(views, results, strict=True):
        np.testing.assert_array_equal(result[: view.shape[0]], view)


def test_a_kernel_keeps_none_of_its_arguments_alive(torch):
    kernel, pool, tensor = programs.sixfold(), Pool(), torch.Tensor(X)
    for _ in range(3):
        kernel(pool.array(X)), kernel(tensor)
    reference, tensor = weakref.ref(tensor), None
    assert (pool.used_bytes, reference()) == (0, None)


def test_threads_share_kernels_across_streams_and_devices(new_stream):
    kernels, pools = [programs.sixfold(), programs.sixfold("sm_80")], [Pool(0), Pool(1)]

    def work(turn):
        device = turn % 3 // 2
        x = pools[device].array(turn * X, None if device else new_stream())
        return [np.asarray(kernels[device](x)) for _ in range(6)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(work, range(6)))
    sys.setswitchinterval(interval)
    np.testing.assert_array_equal(results, [[6 * turn * X] * 6 for turn in range(6)])


def resident_bytes():
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


def test_100_000_calls_leak_nothing(monkeypatch):
    """A tenth of them allocate, bring a float never seen before, or come from a new Kernel."""
    monkeypatch.setattr(standin.kernels, "run", False)
    pool = Pool(release_threshold=1 << 20)
    axpy, tile = programs.axpy(), programs.tile()
    x, y, matrix = pool.array(X), pool.array(X), pool.array(X.reshape(8, 8))

    def usage_after(rounds):
        for turn in rounds:
            for _ in range(921):
                axpy(x, y, 1.0)
            for step in range(64):
                axpy(x, y, turn + step / 64 + 2)
            for _ in range(14):
                tile(matrix)
            programs.axpy()(x, y, 1.0)
            x.wait()
        gc.collect()
        driver = (handles(), len(standin.allocations), pool.used_bytes, pool.reserved_bytes)
        return driver, sys.getallocatedblocks(), resident_bytes()

    # 16 rounds bring as many floats as the kernel remembers, so its cache is as full after each.
    with gpu_at(0).current():
        before, after = usage_after(range(20)), usage_after(range(20, 100))
    settle()
    assert standin.calls["cuLaunchKernelEx"] == 100_000
    assert after[0] == before[0]
    assert after[1] - before[1] < 1000
    assert after[2] - before[2] < 1 << 20
