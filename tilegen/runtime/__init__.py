"""Runs compiled kernels, on a GPU or in the simulator. Needs neither TVM nor NVRTC."""

from tilegen.runtime.backend import default_target, encode_tensor_map
from tilegen.runtime.kernel import Kernel, load

__all__ = ["Kernel", "default_target", "encode_tensor_map", "load"]
