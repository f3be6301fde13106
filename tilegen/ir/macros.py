"""The steps of a hand-written MMA loop, which each warp takes by itself on its private arrays."""

from __future__ import annotations

from dataclasses import dataclass

from tilegen.ir.nodes import Intrinsic
from tilegen.layout import Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpCopy(Intrinsic):
    """Copies its second argument to its first, converting. Its name is "warp_copy".

    One is a run of a private array. The other is a box in memory, the same for the whole warp.
    """

    #: For each element of the box, the lane that holds it and its place in the run.
    layout: Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class WarpMma(Intrinsic):
    """`c += a @ b`, each a run of a private array. Its name is "warp_mma".

    Any extras of the emitter follow C. All but C are taken as bits, so bytes may hold narrower
    elements.
    """

    emitter: str
    #: For each argument. The layouts are over (m, k), (n, k) and (m, n).
    dtypes: tuple[str, ...]
    layouts: tuple[Layout, ...]
