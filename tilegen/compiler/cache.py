"""The disk cache: one saved-kernel file for each key. Nothing that goes wrong here is fatal."""

from __future__ import annotations

import hashlib
import os
import warnings
from pathlib import Path

from tilegen.errors import ArgumentError, PerformanceWarning
from tilegen.runtime import storage
from tilegen.runtime.program import Program


def directory() -> Path | None:
    """Where entries live, or None if the cache is off."""
    if os.environ.get("TILEGEN_DISABLE_CACHE", "").lower() not in ("", "0", "false", "no", "off"):
        return None
    if chosen := os.environ.get("TILEGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilegen")


def fetch(key: str) -> Program | None:
    """The program stored under `key`. A damaged entry is a miss, and `store` then replaces it."""
    path = _entry(key)
    try:
        return storage.read(path)[0][0] if path else None
    except (OSError, ArgumentError):
        return None


def store(key: str, program: Program) -> None:
    if (path := _entry(key)) is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write(path, [program], {})
    except OSError as error:
        warnings.warn(
            f"tilegen cannot write its cache in {path.parent} ({error.strerror}), so every process "
            "will compile anew. Set TILEGEN_CACHE_DIR, or TILEGEN_DISABLE_CACHE=1.",
            PerformanceWarning,
            stacklevel=2,
        )


def _entry(key: str) -> Path | None:
    # With the version in the name, releases that share a directory never evict each other.
    name = f"{hashlib.sha256(key.encode()).hexdigest()}.v{storage.VERSION}.tgk"
    return folder / name if (folder := directory()) else None
