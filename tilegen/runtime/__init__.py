"""Runs compiled kernels, on a GPU or in the simulator. Needs neither TVM nor NVRTC."""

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
