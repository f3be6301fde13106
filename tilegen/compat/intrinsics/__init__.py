"""`tilegen.cuda.intrinsics` as TileLang first spelled it, with its `mma_layout` and `utils`."""

from __future__ import annotations

import sys
from typing import Any

from tilegen.compat.cuda.intrinsics import *  # noqa: F403
from tilegen.compat.cuda.intrinsics import mma_layout as _layouts
from tilegen.compat.cuda.intrinsics.mma_layout import *  # noqa: F403

mma_layout = utils = sys.modules[__name__]


def get_swizzle_layout(  # type: ignore[no-redef]
    row_idx: Any, col_idx: Any, row_size: int, dtype: object, swizzle_bytes: int | None = None
) -> tuple[Any, Any]:
    """The row and the column at which a swizzled tile keeps an element. Rows stay whole."""
    box, row, column = _layouts.get_swizzle_layout(row_idx, col_idx, row_size, dtype, swizzle_bytes)
    return row, box * _layouts.swizzle_width(row_size, dtype, swizzle_bytes) + column
