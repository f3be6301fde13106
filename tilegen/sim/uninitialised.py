"""Decides whether reads of uninitialised shared or tensor memory changed a kernel's results.

Padding is often read and then masked away, which is harmless. So the launch is undone and run
again with other bytes in fresh memory: it is a fault only if the arrays come out differently.
"""

from __future__ import annotations

from dataclasses import replace

from tilegen.errors import KernelError
from tilegen.sim.check.record import Record
from tilegen.sim.grid import Grid
from tilegen.sim.memory import Journal, undo
from tilegen.sim.scheduler import Scheduler

_OTHER_POISON = 0x47  # A moderate positive number in every floating-point type.


def _to_arrays(grid: Grid) -> Journal:
    """The writes to the caller's arrays. Each run has its own module variables."""
    arrays = {id(region.data) for region in grid.regions.values() if region.array is not None}
    return [entry for entry in grid.journal if id(entry[0].base) in arrays]


def _contents(journal: Journal) -> Journal:
    """What is now where the journal's writes went."""
    return [(view, index, view.take(index)) for view, index, _ in journal]


def _still_there(contents: Journal) -> bool:
    return all(view.take(index).tobytes() == values.tobytes() for view, index, values in contents)


def _results_change(first: Grid) -> bool:
    """Leaves the first run's results, and a journal that undoes them."""
    writes = _to_arrays(first)
    results = _contents(writes)
    undo(writes)
    options = replace(first.options, poison=_OTHER_POISON, prints=False, lockstep=first.batched)
    second = Grid(first.launch, first.program, options)
    second.keep_journal(True)
    try:
        Scheduler(second).run()
        same, others = _still_there(results), _contents(_to_arrays(second))
    except KernelError:
        same, others = False, []
    finally:
        undo(second.journal)
        undo(results)
    return not (same and _still_there(others))


def judge(record: Record) -> None:
    """Raises if the uninitialised reads in `record` matter, and warns of them otherwise."""
    reads, grid = list(record.uninitialised.items()), record.grid
    if reads and _results_change(grid):
        record.doubtful = True  # Other batches would add floats atomically in another order.
        site, where = reads[0]
        lines = [
            f"uninitialised data is read from {where}, and the results depend on it",
            f"Write or clear it first. The read is at PTX line {site.line}: {site}",
        ]
        others = {other.position: other for other, _ in reads if other.position != site.position}
        lines += [f"The cause may also be {grid.cite(other)}" for other in others.values()][:3]
        raise KernelError("\n".join(lines), grid.span(site))
    for site, where in reads:
        record.warn("uninitialised", site, f"{where} is read uninitialised, with no effect")
