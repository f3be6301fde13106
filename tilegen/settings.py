"""Switches for the whole process."""

from __future__ import annotations

import logging
import os

from tilegen.errors import ArgumentError


def disable_cache() -> None:
    """Neither read nor write the disk cache, in this process and those that it starts."""
    os.environ["TILEGEN_DISABLE_CACHE"] = "1"


def enable_cache() -> None:
    os.environ.pop("TILEGEN_DISABLE_CACHE", None)


def set_log_level(level: int | str) -> None:
    """Set the level of the logger "tilegen", by `logging`'s number or name."""
    try:
        logging.getLogger("tilegen").setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise ArgumentError(f'unknown log level {level!r}\nUse "INFO" or the like.') from None
