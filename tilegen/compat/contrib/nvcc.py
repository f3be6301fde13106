"""The compute capability that kernels are compiled for. tilegen itself never runs nvcc."""

from __future__ import annotations

from tilegen.hardware.targets import find_target
from tilegen.runtime import default_target

__all__ = ["get_target_compute_version", "parse_compute_version"]


def get_target_compute_version(target: object = None) -> str:
    """Such as "9.0", for `target` or else the default one."""
    major, minor = divmod((find_target(target) if target else default_target()).capability, 10)
    return f"{major}.{minor}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor, *_ = compute_version.split(".")
    return int(major), int(minor)
