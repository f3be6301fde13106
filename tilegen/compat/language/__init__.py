"""The names of `T` that only TileLang's programs need. `tilegen.language` finds them on demand.

| Module | Holds |
|---|---|
| `expressions` | Types, TVM's expression nodes, vectors, and CUDA's rounded and fast arithmetic |
| `statements` | TVM's control flow, memory accesses of a set width, barriers, and hints |
"""

from __future__ import annotations

from tilegen.compat.language.expressions import *  # noqa: F403
from tilegen.compat.language.expressions import DOUBLE_UNDERSCORED, vector  # noqa: F401
from tilegen.compat.language.statements import *  # noqa: F403

globals().update(DOUBLE_UNDERSCORED)
