"""TileLang's markers for the IKET profiler. A kernel that has them runs, and records nothing."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from tilegen._moved import tilelang_names

_Folder = str | os.PathLike[str] | None
#: The profiler's command sets this for the program that it runs.
_FOLDER_VARIABLE = "TL_IKET_OUTPUT_DIR"


def mark(name: str | None = None, payload: Any = None) -> None:
    pass


range_push = range_pop = range_start = range_end = mark


def range(name: str, payload: Any = None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def payload(expr: Any, dtype: str | None = None) -> Any:
    return expr


def session(**options: Any) -> contextlib.nullcontext[None]:
    logging.getLogger("tilegen").warning(
        "tilegen: IKET's markers record nothing here. kernel.estimate() draws a timeline by line."
    )
    return contextlib.nullcontext()


def event_table() -> list[Any]:
    return []


def is_enabled() -> bool:
    return False


runtime_payloads_enabled = is_enabled


def output_dir(default: _Folder = None) -> Path:
    return Path(os.environ.get(_FOLDER_VARIABLE) or default or ".")


def output_path(name: str, *, directory: _Folder = None) -> Path:
    folder = output_dir(directory)
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def trace_files(*, directory: _Folder = None) -> list[Path]:
    return []


__getattr__ = tilelang_names("tools.cuda.iket", __name__)
