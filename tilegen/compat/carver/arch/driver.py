"""What the GPU offers or, where kernels are simulated, what the simulator does."""

from __future__ import annotations

from tilegen.runtime import backend

__all__ = ["get_max_dynamic_shared_size_bytes", "get_num_sms"]


def get_num_sms(device_id: int = 0) -> int:
    return backend.sm_count(device_id)


def get_max_dynamic_shared_size_bytes(device_id: int = 0) -> int:
    """The most shared memory that one block of the default target may use."""
    return backend.default_target().shared_bytes


def get_shared_memory_per_block(device_id: int = 0) -> int:
    """What a block may use without asking for more."""
    return 48 * 1024


def get_registers_per_block(device_id: int = 0) -> int:
    return 64 * 1024


def get_device_name(device_id: int = 0) -> str:
    target = backend.default_target()
    gpu = backend.gpu_for(target)
    return str(gpu) if gpu else f"simulated {target}"
