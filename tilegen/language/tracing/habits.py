"""Mistakes that TileLang takes. A file that imports it gets a warning for them, not an error."""

from __future__ import annotations

import linecache
import logging
import re

from tilegen.errors import Span

_IMPORTS_TILELANG = re.compile(r"\s*(import|from) tilelang\b")


def is_excused(span: Span | None, meaning: str) -> bool:
    """Whether the line is written for TileLang. If so, its author is told what it means there."""
    if not (span and any(map(_IMPORTS_TILELANG.match, linecache.getlines(span.file)))):
        return False
    logging.getLogger("tilegen").warning("tilegen: %s: as in TileLang, %s", span, meaning)
    return True
