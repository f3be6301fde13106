"""Stream-K's deal: an equal run of the first tiles' trips for each worker, and then whole waves.

Three workers get four tiles of three trips so, by the tile's letter and the trip's number:

    worker 0    b0 | a0 a1 a2
    worker 1    c0 c1 | b1 b2
    worker 2    d0 d1 d2 | c2

Each takes its run's last tile first. A piece that another will add to is thus written early, and
the workers are at nearly the same trip of their tiles, so that they still share their loads in L2.
"""

from __future__ import annotations

from tvm import tirx

from tilegen.ir.expr import Expr, Var, cast, ceildiv, const, variable
from tilegen.passes.analysis.waves import Streaming
from tilegen.passes.plans import Piece, Stream


class StreamDeal:
    """One worker's pieces of a grid's `tiles`."""

    def __init__(
        self, stream: Stream, tiles: Expr, shared: Streaming, worker: Expr, wave: Expr
    ) -> None:
        self._stream, self._shared, self._worker = stream, shared, worker
        self._trips = tirx.max(cast(stream.trips, "int32"), 0)
        (workers, streamed), trips = shared, tirx.max(self._trips, 1)
        begin, end, runs = variable("begin"), variable("end"), variable("runs")
        #: What does not change from wave to wave.
        self.constants: dict[Var, Expr] = {
            begin: worker * (streamed * trips) // workers,
            end: (worker + 1) * (streamed * trips) // workers,
            runs: ceildiv(end, trips) - begin // trips,
        }
        left = tirx.Max(tiles - streamed - worker + workers - 1, const(0))
        self.waves = runs + left // workers
        #: The number of a wave's tile.
        self.tile = tile = variable("tile")
        is_run, start = wave < runs, variable("start")
        whole = streamed + worker + (wave - runs) * workers
        self.names: dict[Var, Expr] = {
            tile: tirx.Select(is_run, ceildiv(end, trips) - 1 - wave, whole),
            start: tirx.Select(is_run, tile, const(0)) * trips,
            stream.first: tirx.Select(is_run, tirx.Max(begin - start, const(0)), const(0)),
            stream.count: tirx.Select(is_run, tirx.Min(end - start, trips), self._trips)
            - stream.first,
        }

    def _owner(self, trip: Expr) -> Expr:
        """The worker that takes a trip of the wave's tile."""
        after, (workers, streamed) = self.tile * self._trips + trip + 1, self._shared
        return (after * workers - 1) // (streamed * self._trips)

    def piece(self, blocks: int, rank: Expr, slots: Expr) -> Piece:
        """The piece with a tile's last trips is the first in order, and the last to be ready.

        A worker has one such piece at most, and one other. So each of the `slots` blocks has a
        count, and room for two sums.
        """
        last, nth = self._owner(self._trips - 1), variable("nth")
        pieces, counter = last - self._owner(const(0)) + 1, last * blocks + rank
        slot = tirx.Select(nth > 0, counter - nth * blocks, slots + counter)
        is_part = self._stream.count < self._trips
        return Piece(
            pieces, last - self._worker, counter, slots, nth, slot, 2 * slots, is_part, peeks=True
        )
