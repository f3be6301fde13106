"""A pytest plug-in that keeps one bad kernel from costing the rest of a GPU run.

A fault leaves the process's CUDA context unusable, and a hang never returns. Either ends the
worker here, and pytest-xdist starts another for the remaining tests.
"""

import faulthandler
import os
import sys

import pytest

from tilegen import KernelError
from tilegen.runtime import driver

HANG_SECONDS = 60

_stderr = os.dup(2)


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
