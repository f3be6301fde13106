"""What the stand-in's cases on captures take from cuda.h, tried on whatever driver is here."""

import gc

import numpy as np
import pytest

from tests.kernels.harness import on_gpu
from tests.runtime import programs
from tests.runtime.standin.capture_cases import X, garbage, on_another_thread
from tests.runtime.standin.fixtures import capture, replay
from tilegen.runtime import Pool
from tilegen.runtime.backend import gpu_at
from tilegen.runtime.cuda import driver

pytestmark = [pytest.mark.numeric, pytest.mark.skipif(not on_gpu(), reason="needs a GPU")]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_collector_runs_within_a_capture(native, elsewhere):
    with gpu_at(0).current():
        stream = int(driver.call("cuStreamCreate", 1))
    kernel, pool = programs.axpy(native), Pool()
    x, y, things = pool.array(X, stream), pool.array(X, stream), garbage(stream, native)
    kernel(x, y, 1.0)
    with capture(stream) as graph:
        del things
        on_another_thread(gc.collect) if elsewhere else gc.collect()
        kernel(x, y, 1.0)
    with replay(graph, stream):
        np.testing.assert_array_equal(y, 3 * X)
