"""A bounded cache that needs no lock, for values that never change."""

from __future__ import annotations

from typing import TypeVar

_Value = TypeVar("_Value")
#: Enough for one set of weights in every layer of a large model.
_ENTRIES = 1024


class Memo(dict[object, _Value]):
    """A dict that is emptied when full. Unlike an LRU cache, it does no work on a hit."""

    def keep(self, key: object, value: _Value) -> _Value:
        if len(self) >= _ENTRIES:
            self.clear()
        self[key] = value
        return value
