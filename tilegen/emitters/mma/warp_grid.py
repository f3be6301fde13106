"""Sharing a GEMM's output among warps or warpgroups, and the fragment layouts that follow."""

from __future__ import annotations

from dataclasses import dataclass

from tilegen.emitters.mma.protocol import GemmRequest
from tilegen.layout.core import REG, WARP, Layout


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class WarpGrid:
    """How C is tiled over warps, as by the atom layout of a CuTe `TiledMMA`.

    `rows` x `columns` units each own an `m` x `n` piece. If the tile is too small for all the
    warps, `spare` such grids repeat the same work.
    """

    gemm: GemmRequest
    rows: int
    columns: int
    spare: int
    m: int
    n: int
    #: The warps in a unit: 1, or 4 for an instruction that a warpgroup issues.
    unit: int = 1

    @classmethod
    def choose(
        cls, gemm: GemmRequest, m_step: int, n_step: int, *, unit: int = 1, pad: bool = True
    ) -> WarpGrid | None:
        """The split with the least work for each unit, and among those the policy's favourite."""
        units, grids = gemm.warps // unit, []
        for rows in _divisors(units):
            for columns in _divisors(units // rows):
                m, n = round_up(-(-gemm.m // rows), m_step), round_up(-(-gemm.n // columns), n_step)
                grid = cls(gemm, rows, columns, units // rows // columns, m, n, unit)
                if pad or not grid.is_padded:
                    grids.append(grid)

        def rank(grid: WarpGrid) -> tuple[int, ...]:
            rules = {"square": grid.m + grid.n, "full_row": grid.m, "full_col": grid.n}
            policy = gemm.policy
            liking = (
                rules[policy] if isinstance(policy, str) else policy != (grid.rows, grid.columns)
            )
            return grid.m * grid.n, -grid.spare, liking, grid.m

        return min(grids, key=rank, default=None)

    @property
    def is_padded(self) -> bool:
        return (self.rows * self.m, self.columns * self.n) != (self.gemm.m, self.gemm.n)

    @property
    def work(self) -> int:
        """Multiply-adds for each step of K, with padding and repeats."""
        return self.m * self.n * self.rows * self.columns * self.spare

    @property
    def waste(self) -> str:
        """What to tell the author about padding and idle warps, if anything."""
        gemm = self.gemm
        if self.is_padded:
            padded = f"{self.rows * self.m} x {self.columns * self.n}"
            return f"the {gemm.m} x {gemm.n} tile is padded to {padded}"
        if self.spare > 1:
            return f"a {gemm.m} x {gemm.n} tile has work for 1/{self.spare} of {gemm.warps} warps"
        return ""

    def _spread(self, atom: Layout, own: tuple[int, int], dims: str, k: int = 0) -> Layout:
        digits = {
            "m": (self.rows, self.unit, WARP),
            "n": (self.columns, self.unit * self.rows, WARP),
            "spare": (self.spare, self.unit * self.rows * self.columns, WARP),
        }
        tiled = atom.tile(REG, [size // step for size, step in zip(own, atom.shape, strict=True)])
        outer = [[digits.pop(name)] if name in digits else [] for name in dims]
        sizes = {"m": self.gemm.m, "n": self.gemm.n, "k": k}
        return Layout(
            [[*high, *low] for high, low in zip(outer, tiled.dims, strict=True)],
            [*atom.replicas, *digits.values()],
            shape=[sizes[name] for name in dims],
        )

    def a(self, atom: Layout, k: int) -> Layout:
        """`k` columns of A, from one instruction's fragment."""
        return self._spread(atom, (self.m, round_up(k, atom.shape[1])), "mk", k)

    def b(self, atom: Layout, k: int) -> Layout:
        return self._spread(atom, (self.n, round_up(k, atom.shape[1])), "nk", k)

    def c(self, atom: Layout) -> Layout:
        return self._spread(atom, (self.m, self.n), "mn")


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
