"""The disk cache: one saved-kernel file for each key. Nothing that goes wrong here is fatal.

Processes share it without locks, so none can be left held. An entry appears whole, by a rename, and
its modification time is when it was last used.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from tilegen.errors import ArgumentError, PerformanceWarning
from tilegen.runtime import storage
from tilegen.runtime.program import Program

_DEFAULT_MIB = 1024
#: Only files with these names are ever removed, since the folder may be anyone's.
_ENTRY = re.compile(r"[0-9a-f]{64}\.v\d+\.tgk")
#: An unfinished file of this age was left by a process that was killed.
_ABANDONED_SECONDS = 3600


class Entry(NamedTuple):
    used: float
    size: int
    path: Path


def location() -> Path:
    if chosen := os.environ.get("TILEGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilegen")


def directory() -> Path | None:
    """Where entries live, or None if the cache is off."""
    if os.environ.get("TILEGEN_DISABLE_CACHE", "").lower() not in ("", "0", "false", "no", "off"):
        return None
    return location()


def capacity_bytes() -> int:
    text = os.environ.get("TILEGEN_CACHE_MIB") or str(_DEFAULT_MIB)
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
        message = f"TILEGEN_CACHE_MIB is {text!r}, not a number, so the cap is {_DEFAULT_MIB} MiB."
        warnings.warn(message, stacklevel=2)
        text = str(_DEFAULT_MIB)
    return int(float(text) * (1 << 20))


def read(path: Path) -> Program | None:
    try:
        return storage.read(path)[0][0]
    except (OSError, ArgumentError):
        return None


def fetch(key: str) -> Program | None:
    """The program stored under `key`. A damaged entry is a miss, and `store` then replaces it."""
    if (path := _entry(key)) is None or (program := read(path)) is None:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return program


def store(key: str, program: Program) -> None:
    if (path := _entry(key)) is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write(path, [program], {})
        trim(path.parent, capacity_bytes())
    except OSError as error:
        warnings.warn(
            f"tilegen cannot write its cache in {path.parent} ({error.strerror}), so every process "
            "will compile anew. Set TILEGEN_CACHE_DIR, or TILEGEN_DISABLE_CACHE=1.",
            PerformanceWarning,
            stacklevel=2,
        )


def entries(folder: Path, names: re.Pattern[str] = _ENTRY) -> list[Entry]:
    """The least recently used first."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as listing:
        for item in listing:
            # Another process may remove it at any moment.
            with contextlib.suppress(FileNotFoundError):
                if names.fullmatch(item.name) and item.is_file():
                    found.append(Entry(item.stat().st_mtime, item.stat().st_size, Path(item.path)))
    return sorted(found)


def trim(folder: Path, capacity: int) -> list[Entry]:
    """Remove the least recently used entries until the others fit, and return the removed."""
    for partial in entries(folder, storage.PARTIAL_NAME):
        if time.time() - partial.used > _ABANDONED_SECONDS:
            partial.path.unlink(missing_ok=True)
    held, removed = entries(folder), []
    excess = sum(entry.size for entry in held) - capacity
    for entry in held:
        if excess <= 0 and capacity:
            break
        entry.path.unlink(missing_ok=True)
        excess -= entry.size
        removed.append(entry)
    return removed


def _entry(key: str) -> Path | None:
    # With the version in the name, releases that share a directory never overwrite each other.
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    name = f"{digest}.v{storage.VERSION}.tgk"
    return folder / name if (folder := directory()) else None
