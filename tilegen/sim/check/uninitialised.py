"""Decides whether reads of uninitialised shared or tensor memory changed a kernel's results.

Padding is often read and then masked away, which is harmless. So the launch is undone and run
again with other bytes in fresh memory: it is a fault only if the arrays come out differently.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilegen.errors import KernelError
from tilegen.sim.check.record import Record, keep_journal
from tilegen.sim.grid import Grid
from tilegen.sim.lanes import Array
from tilegen.sim.scheduler import Scheduler

_OTHER_POISON = 0x47  # A moderate positive number in every floating-point type.


def _undo(journal: list[tuple[Array, Any, Array]]) -> None:
    for view, index, old in reversed(journal):
        view[index] = old


def _results_change(record: Record) -> bool:
    first, journal = record.grid, list[tuple[Array, Any, Array]]()
    results = [(view, index, view[index].copy()) for view, index, _ in record.journal]
    _undo(record.journal)
    second = Grid(
        first.launch, first.program, replace(first.options, poison=_OTHER_POISON, prints=False)
    )
    keep_journal(second, journal)
    try:
        Scheduler(second).run()
        same = (view[index].tobytes() == values.tobytes() for view, index, values in results)
        return len(journal) != len(results) or not all(same)
    except KernelError:
        return True
    finally:
        _undo(journal)
        _undo(results)


def judge(record: Record) -> None:
    """Raises if the uninitialised reads in `record` matter, and warns of them otherwise."""
    reads, grid = list(record.uninitialised.items()), record.grid
    if reads and _results_change(record):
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
