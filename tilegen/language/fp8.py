"""The names of the 8-bit floats, for programs that also run on other vendors' GPUs."""

from __future__ import annotations

from tilegen._moved import tilelang_names
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import dtype

__all__ = ["determine_fp8_type"]


def determine_fp8_type(fp8_format: str = "e4m3", device: object = None) -> dtype:
    if fp8_format not in ("e4m3", "e5m2"):
        refuse(f"unknown 8-bit format {fp8_format!r}", 'Use "e4m3" or "e5m2".')
    return dtype(f"float8_{fp8_format}")


__getattr__ = tilelang_names("language.fp8", __name__)
