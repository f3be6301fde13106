"""What holds for every test: a private cache, one BLAS thread, verified IR, and no warnings."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# BLAS reads these when NumPy is first imported. Its threads only spin on matrices this small.
for _name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_name] = "1"
os.environ["TILEGEN_VERIFY_IR"] = "1"

KERNELS = Path(__file__).parent / "kernels"


def pytest_configure(config):
    config.addinivalue_line("markers", "numeric: runs kernels, in the simulator or on a GPU")
    config.addinivalue_line("filterwarnings", "error::tilegen.PerformanceWarning")
    if hasattr(config, "workerinput"):
        return  # The workers of pytest-xdist share the cache of the process that started them.
    cache = os.environ["TILEGEN_CACHE_DIR"] = tempfile.mkdtemp(prefix="tilegen-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The folders inside tests/kernels also hold tests for the simulator alone, and mark their own.
    for item in items:
        if item.path.parent == KERNELS:
            item.add_marker("numeric")


@pytest.fixture(autouse=True, scope="module")
def _old_objects_are_left_alone():
    """The collector would otherwise spend a tenth of the run on the tests' cached kernels."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=["sm_80", "sm_90a"])
def target(request, monkeypatch):
    """Makes each of two generations the default target in turn, and gives its name.

    Choose others with `parametrize("target", names, indirect=True)`.
    """
    from tilegen.hardware.targets import TARGETS, find_target
    from tilegen.runtime.backend import forced_backend, gpu_for, why_no_gpu

    chosen = find_target(request.param)
    if forced_backend() == "cuda" and gpu_for(chosen) is None:
        assert any(map(gpu_for, TARGETS.values())), why_no_gpu(chosen)
        pytest.skip(why_no_gpu(chosen))
    monkeypatch.setenv("TILEGEN_TARGET", chosen.name)
    return chosen.name


@pytest.fixture
def native():
    """The target of this machine's GPU, or the simulator's default."""
    from tilegen.runtime import default_target

    return default_target().name


@pytest.fixture(scope="session")
def standin_environment(tmp_path_factory):
    """The environment of a process that loads the stand-in as its CUDA driver."""
    from tests.runtime import standin

    return standin.build(tmp_path_factory.mktemp("standin"))
