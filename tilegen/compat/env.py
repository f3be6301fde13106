"""`tilelang.env`. A name in capitals is that variable of the environment, or None."""

from __future__ import annotations

import os
import sys
from typing import Any

from tilegen.compat.host import determine_target, is_cache_enabled
from tilegen.compat.refusals import Refused
from tilegen.compiler import cache
from tilegen.settings import disable_cache, enable_cache

__all__ = ["disable_cache", "enable_cache", "env", "is_cache_enabled"]

env = Environment = CacheState = sys.modules[__name__]
get_default_target = determine_target


def get_cache_write_dir() -> str:
    return str(cache.location())


def is_cache_globally_disabled() -> bool:
    return not is_cache_enabled()


def __getattr__(name: str) -> Any:
    if name.startswith(("_", "pytest")):
        raise AttributeError(name)
    if name == "TILELANG_CACHE_DIR":
        return get_cache_write_dir()
    if name.isupper():
        return os.environ.get(name)
    return Refused.make(
        f"env.{name}", "Its settings are the TILEGEN_* variables of the environment."
    )
