"""The compute capability that kernels are compiled for. tilegen itself never runs nvcc."""

from __future__ import annotations

from typing import Any

from tilegen._moved import tilelang_names
from tilegen.hardware.targets import find_target
from tilegen.runtime import default_target
from tilegen.toolkit import nvrtc

__all__ = ["get_target_compute_version", "parse_compute_version"]


def get_target_compute_version(target: object = None) -> str:
    """Such as "9.0", for `target` or else the default one."""
    arch = getattr(target, "attrs", {"arch": target}).get("arch")  # TVM's targets have `attrs`.
    is_named = arch not in (None, "auto", "cuda", "sm_50")
    major, minor = divmod((find_target(arch) if is_named else default_target()).capability, 10)
    return f"{major}.{minor}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor, *_ = compute_version.split(".")
    return int(major), int(minor)


def get_target_arch(compute_version: Any) -> str:
    """Such as "90a"."""
    is_text = isinstance(compute_version, str)
    major, minor = parse_compute_version(compute_version) if is_text else compute_version
    return f"{major}{minor}{'a' * (major >= 9)}"


def get_cuda_version(cuda_path: object = None) -> tuple[int, ...]:
    return *nvrtc.version(), 0


def have_fp8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 9)


def have_tma(target: object = None) -> bool:
    return parse_compute_version(get_target_compute_version(target)) >= (9, 0)


def is_hopper(target: object = None) -> bool:
    return get_target_compute_version(target) == "9.0"


def have_fp16(*arguments: Any, **keywords: Any) -> bool:
    """Every target has it."""
    return True


have_int8 = have_bf16 = have_tensorcore = have_cudagraph = have_mbarrier = have_fp16
have_pdl = have_tma

__getattr__ = tilelang_names("contrib.nvcc", __name__)
