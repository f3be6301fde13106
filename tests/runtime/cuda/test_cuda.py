"""The CUDA back end, in processes whose libcuda is the stand-in."""

import subprocess
import sys

import pytest

from tests.runtime.standin import ROOT


def python(environment, *args, **variables):
    return subprocess.run(
        [sys.executable, *args],
        env={**environment, **variables},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.parametrize(
    "files",
    [
        ["standin/cases.py"],
        ["standin/hot_path_cases.py"],
        [
            "standin/graph_cases.py",
            "standin/capture_cases.py",
            "graph/test_graphs.py",
            "test_pools.py",
        ],
    ],
    ids=lambda files: files[0],
)
def test_every_case_passes_against_the_stand_in(standin_environment, files):
    # No conftest, so that nothing there can choose a back end or touch the driver first.
    pytest_args = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    done = python(
        standin_environment,
        *pytest_args,
        *["-p", "tests.runtime.standin.fixtures", "-W", "error"],
        *[f"tests/runtime/{name}" for name in files],
        STANDIN_GPUS="90,80,100",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"STANDIN_GPUS": ""}, "cuInit failed with CUDA_ERROR_NO_DEVICE"),
        ({"STANDIN_VERSION": "12080"}, "the driver supports CUDA 12.8"),
        ({"STANDIN_GPUS": "75"}, "sm_90a does not run on GPU 0"),
    ],
)
def test_an_unusable_gpu_means_the_simulator_which_says_why_once(
    standin_environment, variables, reason
):
    script = (
        "from tests.runtime.programs import sm_count\n"
        "from tilegen.runtime import default_target\n"
        "kernel = sm_count(default_target().name)\n"
        "print(kernel(), kernel())"
    )
    done = python(standin_environment, "-c", script, **variables)
    assert done.stdout == "[132] [132]\n", done.stderr
    assert done.stderr.count(f"running in the simulator, because {reason}") == 1
