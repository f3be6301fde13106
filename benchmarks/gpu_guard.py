"""A pytest plug-in that makes the most of a short time on one GPU.

The most valuable tests go first, and one that runs a kernel of another generation is skipped.

A fault leaves the process's CUDA context unusable, and a hang never returns. Either ends the
worker here, and pytest-xdist starts another for the remaining tests.
"""

import faulthandler
import os
import sys

import pytest

from tilegen import KernelError
from tilegen.runtime import backend
from tilegen.runtime.cuda import driver

HANG_SECONDS = 1800 if "STANDIN_GPUS" in os.environ else 120
#: The driver's calls, on which all else rests; then what users run; then the rest, as it comes.
FIRST = (
    "runtime/",
    "kernels/speed/test_waves",
    "ops/",
    "torch/",
    "examples/llama/",
    "kernels/test_examples",
    "kernels/speed/",
    "kernels/primitives/",
)

_stderr = os.dup(2)


def pytest_collection_modifyitems(items):
    own = backend.default_target().name

    def rank(item):
        places = (n for n, part in enumerate(FIRST) if item.nodeid.startswith(f"tests/{part}"))
        target = item.callspec.params.get("target", own) if hasattr(item, "callspec") else own
        return next(places, len(FIRST)), target != own

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except backend.NoGpuFits as error:
        pytest.skip(error.message.partition("\n")[0])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=_stderr)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_logreport(report):
    # After the other plug-ins, so that the failure has been sent on before the worker ends.
    yield
    if report.failed and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            for gpu in driver.survey().gpus:
                with gpu.current():
                    driver.call("cuCtxSynchronize")
        except KernelError:
            print(f"{report.nodeid} broke its CUDA context", file=sys.stderr, flush=True)
            os._exit(1)
