"""Gives the stand-in driver, in every process of a test, a clock that tells kernels apart.

A kernel's name holds its instructions: `us123` is its time in microseconds, and `crash`, `hang`
and `fault` are what it does in place of running. Each first launch is logged in STANDIN_LOG.
"""

import importlib.util
import os
import re
import signal
import sys
import time

DRIVER = "tests.runtime.standin.driver"


def extend(driver):
    launch, fill, seen = driver.cuLaunchKernelEx, driver.cuMemsetD8Async, set()

    def cuLaunchKernelEx(address, handle, parameters, extra):
        function, config = driver._get(handle, "function"), driver._read_config(address)
        context, name = function.context, function.name
        if handle not in seen:
            with open(os.environ["STANDIN_LOG"], "a") as log:
                print(name, context.device, os.getpid(), os.getppid(), context.capability, file=log)
        if "crash" in name:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in name:
            time.sleep(600)
        if "fault" in name:
            context.fault = "the kernel read outside its tensors"
        # Pairs of blocks gain a fifth, for a search of the schedule to find.
        ms = int(re.search(r"us(\d+)", name + "us250")[1]) / (
            1000 if config.cluster[:2] == (1, 1) else 1250
        )
        # In a worker, every run but the first is only timed, so it is not simulated.
        if handle not in seen or "tilegen.compiler" in sys.modules:
            launch(address, handle, parameters, extra)
        seen.add(handle)
        driver._queue(config.stream).append(lambda: setattr(context, "clock", context.clock + ms))

    def cuMemsetD8Async(destination, byte, size, stream):
        # Only the flush of L2 is this large, and no one reads it.
        fill(destination, byte, size if size < 1 << 26 else 1, stream)

    driver.LAUNCH_MS = 0
    driver.cuLaunchKernelEx, driver.cuMemsetD8Async = cuLaunchKernelEx, cuMemsetD8Async


class Finder:
    def find_spec(self, name, path, target=None):
        if name != DRIVER:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), extend(module))
        return spec


sys.meta_path.insert(0, Finder())
