"""How long each tile of an uneven grid is, and whether a fixed deal shares them out well."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from tilegen.ir.evaluate import NotStaticError, evaluate
from tilegen.ir.expr import SIGNED, Expr, Var, const, constant, dtype_of, map_loads, variable
from tilegen.ir.nodes import Block, For, If, Let
from tilegen.ir.walk import blocks, contains
from tilegen.passes.analysis.sampling import TYPICAL_SIZE, Array
from tilegen.passes.analysis.statements import jumps_out, loaded_bytes, split_roles
from tilegen.passes.grid.tile_order import deal
from tilegen.passes.nodes import AsyncLoop, BulkCopy
from tilegen.passes.plans import GridPlan
from tilegen.passes.program import TileProgram

#: What run-time sizes are tried at, and how many columns of tiles a run-time grid then has.
_SIZES, _COLUMNS = (1500, 4096, 20000, TYPICAL_SIZE), 32
#: Of a larger grid, only a corner is tried.
_MOST_TILES = 1 << 16
#: The trips of a loop that stand for all, where they differ.
_SAMPLED_TRIPS = 8


def lengths_at(program: TileProgram, values: Mapping[Var, Any], guess: int | None = None) -> Array:
    """The bytes that the load role fetches for the tiles with these block indices and sizes.

    Where that depends on data, lengths are taken to be `guess`, or else `NotStaticError` is raised.
    """
    roles, _ = split_roles(program.body)
    return _loaded(roles[0].body, dict(values), guess)


def _guessed(expr: Expr, values: Mapping[Var, Any], guess: int | None) -> Any:
    """`lengths[s]` is taken to be `guess`, and so is `starts[s + 1] - starts[s]`."""

    def entry(load: Expr) -> Expr:
        if guess is None or dtype_of(load) not in SIGNED:
            return load
        is_next = evaluate(load.indices[-1], {}, 0) > 0
        return const(guess * (1 + int(is_next)), dtype_of(load))

    return evaluate(map_loads(expr, entry), values, guess)


def _loaded(block: Block, values: dict[Var, Any], guess: int | None) -> Array:
    total: Array = np.float64(0)
    for stmt in block:
        if isinstance(stmt, Let):
            with suppress(NotStaticError):
                values[stmt.var] = _guessed(stmt.value, values, guess)
        elif isinstance(stmt, BulkCopy | AsyncLoop):
            total = total + loaded_bytes(stmt)
        elif isinstance(stmt, If) and contains([stmt], BulkCopy, AsyncLoop):
            sides = (_loaded(side, values, guess) for side in (stmt.then, stmt.otherwise))
            total = total + np.where(_guessed(stmt.condition, values, guess), *sides)
        elif isinstance(stmt, For) and contains([stmt], BulkCopy, AsyncLoop):
            if guess is None and jumps_out(stmt.body):
                raise NotStaticError
            trips = np.maximum(_guessed(stmt.extent, values, guess), 0)
            count = _SAMPLED_TRIPS if contains(stmt.body, If) else 1
            for n in range(count):
                at = {stmt.var: trips * (2 * n + 1) // (2 * count)}
                total = total + _loaded(stmt.body, values | at, guess) * trips / count
        else:
            total = total + sum(_loaded(inner, values, guess) for inner in blocks(stmt))
    return total


def trial_sizes(program: TileProgram) -> Iterator[dict[Var, Any]]:
    """A few values for the run-time sizes, the most typical last."""
    for size in _SIZES if program.symbols else _SIZES[:1]:
        known = {symbol: program.facts.bounds(symbol) for symbol in program.symbols}
        yield {symbol: np.int64(min(max(size, low), high)) for symbol, (low, high) in known.items()}


def are_lengths_known(program: TileProgram) -> bool:
    """Whether they follow from block indices and sizes alone."""
    indices = dict.fromkeys(program.kernel.blocks, np.int64(0))
    try:
        lengths_at(program, next(trial_sizes(program)) | indices)
    except NotStaticError:
        return False
    return True


def is_dealt_well(program: TileProgram, plan: GridPlan) -> bool:
    """Whether persistent blocks would end sooner than blocks that the hardware deals out.

    Those end together, but each waits for its launch, its first load and its last store.
    Lengths that come from data are unknown, and so are left to a queue.
    """
    machine = program.target.machine
    workers = machine.multiprocessors // prod(plan.cluster)
    bytes_per_cycle = machine.l2_bytes_per_ns / machine.multiprocessors / machine.cycles(1)
    latency = machine.cycles(machine.dram_latency_ns) + machine.tma_latency
    saved = (machine.block_launch_cycles + 2 * latency) * bytes_per_cycle
    for sizes in trial_sizes(program):
        try:
            lengths, taken = _dealt(program, plan, sizes, workers)
        except NotStaticError:
            return False
        fixed = (lengths * taken).sum(axis=0).max()
        each = lengths[taken] + saved
        if fixed >= max(each.sum() / workers + each.min() / 2, each.max()):
            return False
    return True


def _dealt(
    program: TileProgram, plan: GridPlan, sizes: dict[Var, Any], workers: int
) -> tuple[Array, Array]:
    """For each wave and worker, the length of its tile and whether it has one."""
    kernel, extents = program.kernel, [1, 1, 1]
    guessed = [axis != plan.along and constant(kernel.grid[axis]) is None for axis in range(3)]
    for axis in sorted(range(3), key=lambda axis: (axis != plan.along, guessed[axis])):
        lacking = _COLUMNS * extents[plan.along] // prod(extents)
        extent = lacking if guessed[axis] else int(evaluate(kernel.grid[axis], sizes))
        extents[axis] = max(min(-(-extent // plan.cluster[axis]), _MOST_TILES // prod(extents)), 1)
    worker, wave, workers = variable("worker"), variable("wave"), min(workers, prod(extents))
    share = deal(plan, [const(extent) for extent in extents], worker, const(workers), wave)
    values = {worker: np.arange(workers), wave: np.arange(prod(extents) // workers + 1)[:, None]}
    for var, value in share.names.items():
        values[var] = evaluate(value, values)
    taken = values[wave] < evaluate(share.waves, values)
    places = zip(kernel.blocks, share.places, plan.cluster, strict=True)
    indices = {var: evaluate(place, values) * count for var, place, count in places}
    lengths = lengths_at(program, sizes | indices | {plan.rank: np.int64(0)})
    return np.broadcast_to(lengths, taken.shape), taken
