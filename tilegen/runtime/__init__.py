"""Runs compiled kernels, on a GPU or in the simulator. It needs neither TVM nor NVRTC.

The compiler's product is a `program`, which `storage` saves and `kernel` wraps for the user. A call
goes through `runner`: `call` binds the arguments, `backend` picks a GPU or the simulator, `pools`
or the caller's library allocates, and `cuda` launches. `fast_path` repeats a call with none of that
work. `graph` records many calls, and `profiler` and `timing` check and time them.
"""

from tilegen.runtime.backend import default_target, encode_tensor_map
from tilegen.runtime.kernel import Kernel, load
from tilegen.runtime.pools import DeviceArray, Pool, default_pool

__all__ = [
    "DeviceArray",
    "Kernel",
    "Pool",
    "default_pool",
    "default_target",
    "encode_tensor_map",
    "load",
]
