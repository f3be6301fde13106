"""When it pays to share a tile's sum among blocks, and among how many.

The same arithmetic serves the compiler, for sizes that it knows, and the host at each launch.
"""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from tvm import tirx

from tilegen.hardware.targets import Target
from tilegen.ir.expr import TRUE, Expr, ceildiv, conjunction, const
from tilegen.passes.plans import StreamCosts

#: The block that joins a sum adds all its parts by itself.
_MOST_PARTS = 8
#: Of a usual tile, 128 x 128 x 64: the bytes that a trip loads, and those of its sum.
_TRIP_BYTES, _SUM_BYTES = 2 * 128 * 64 * 2, 128 * 128 * 4
#: Stream-K must save one part in so many of the time. Blocks that keep in step share more in L2.
_LEAST_GAIN = 20


def _fewest_trips(target: Target) -> int:
    """A part's loads must take as long as it takes to join two: a write, a count and two reads."""
    machine = target.machine
    joining = 3 * (_SUM_BYTES / machine.port_bytes + machine.cycles(machine.l2_latency_ns))
    return ceil(joining / (_TRIP_BYTES / machine.port_bytes))


def default_parts(tiles: int, trips: int, target: Target, together: int = 1) -> int:
    """Among how many blocks each tile's sum is split, unless the author says; 1 for no split.

    There must be a place for each part. It takes `together` blocks to fill a multiprocessor.
    """
    idle = target.multiprocessors * together // max(tiles, 1)
    parts = max(min(idle, trips // (fewest := _fewest_trips(target)), _MOST_PARTS), 1)
    # Clearing the counts, and reading sums that have left L2, cost about as much again.
    return parts if trips - trips // parts >= 2 * fewest else 1


def has_thin_wave(tiles: int, places: int) -> bool:
    """Whether enough of the card is idle for stream-K to be considered."""
    return -tiles % places * _LEAST_GAIN > tiles + -tiles % places


def joining_trips(sum_bytes: int, trip_cycles: float, target: Target) -> int:
    """What stream-K costs each block, in trips: a sum's write and read, and clearing the counts.

    All the blocks read at once, and by then the loop's loads may have pushed the sums out of L2.
    """
    machine = target.machine
    latencies = machine.cycles(3 * machine.l2_latency_ns + machine.launch_ns / 2)
    reading = machine.cycles(sum_bytes * machine.multiprocessors / machine.dram_bytes_per_ns)
    return ceil((sum_bytes / machine.port_bytes + reading + latencies) / trip_cycles)


class Streaming(NamedTuple):
    """So many `workers` share out the trips of so many `tiles`. The others make whole waves."""

    workers: Expr
    tiles: Expr


def streaming(
    tiles: Expr, trips: Expr, places: Expr, resident: Expr, costs: StreamCosts, target: Target
) -> Streaming:
    """It takes `places` workers to fill the card, and `resident` fit. Each is a block or a cluster.

    Tiles that fill half the card or less are cut in equal parts. Otherwise a full wave is shared
    along with the thin one, so that no worker has many pieces to join.
    """
    joining, crowded_percent = costs
    fewest = _fewest_trips(target) if joining else 1
    parts = tirx.Min(tirx.Min(places // tirx.Max(tiles, const(1)), trips // fewest), _MOST_PARTS)
    slots, is_few = ceildiv(tiles, places) * places, tiles * 2 <= places
    saved = slots - tiles * crowded_percent // 100
    gains = saved * _LEAST_GAIN > slots if joining else TRUE
    # With less than a tile for each worker, most sums have a third piece.
    cost = places * tirx.Select(tiles < places, const(joining * 7 // 4), const(joining))
    pays = conjunction([gains, saved * trips > cost, trips > resident // places])
    # Each worker's number, times the trips that are shared, must fit 32 bits.
    fits = conjunction([tiles > 0, trips < 2**30 // (resident * resident)])
    shares = tirx.And(fits, tirx.Select(is_few, parts > 1, pays))
    workers = tirx.Select(is_few, tiles * parts, tirx.Select(tiles < places, places, resident))
    streamed = tirx.Select(tiles < resident, tiles, resident + tiles % resident)
    return Streaming(
        tirx.Select(shares, workers, tirx.Min(tiles, resident)),
        tirx.Select(shares, streamed, const(0)),
    )
