"""Runs the searches that need GPUs, in processes whose driver is the stand-in."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime import standin

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    made = standin.build(tmp_path_factory.mktemp("standin"))
    return {**made, "PYTHONPATH": os.pathsep.join([str(HERE / "site"), made["PYTHONPATH"]])}


def run_cases(name, environment, **variables):
    # Only this folder's conftest, so that nothing else chooses a back end first.
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--confcutdir={HERE}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, HERE / name],
        env={**environment, **variables, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=standin.ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_searches_on_local_gpus(environment):
    run_cases("gpu_cases.py", environment, STANDIN_GPUS="90,90,80")


@pytest.mark.ray
def test_a_search_on_a_ray_cluster(environment, tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the extra tilegen[ray]")
    guard, log = tmp_path / "loopback.so", tmp_path / "refused"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "loopback.c", "-o", guard, "-ldl"], check=True)
    log.touch()
    run_cases(
        "ray_cases.py",
        environment,
        # Ray keeps the cluster's token there.
        HOME=str(tmp_path),
        LD_PRELOAD=str(guard),
        LOOPBACK_LOG=str(log),
        # Otherwise Ray finds this machine's address by way of a public resolver's.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_enable_metrics_collection="0",
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        # On a busy machine, Ray would kill workers to save memory.
        RAY_memory_monitor_refresh_ms="0",
    )
    assert log.read_text() == ""
