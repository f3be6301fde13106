"""What the arguments of `T.Pipelined` say about a loop's schedule.

TileLang's `order` and `stage` give a place and a stage to each statement of the body, or with
`group` to each list of statements. -1 in both marks a copy that the producer warps make.

    order=[-1, 1, 0], stage=[-1, 0, 1], group=[[0], [1, 2], [3]]
    =>  order=(-1, 1, 2, 0), stage=(-1, 0, 0, 1)
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from tilegen.errors import CompileError
from tilegen.ir import nodes as ir
from tilegen.language.tracing.indices import static
from tilegen.language.tracing.tracer import refuse
from tilegen.schedule import Schedule

#: Completes a loop once its body is traced.
Finish: TypeAlias = Callable[[ir.For], ir.For]
_PRODUCER = -1


def pipelining(stages: int, schedule: Any, order: Any, stage: Any, group: Any) -> Finish:
    """Checks the arguments, and gives what records them on the traced loop."""
    if schedule is not None:
        _check_alone(schedule, {"order": order, "stage": stage, "group": group})
        deepest = max((depth for _, depth in schedule.depths), default=1)
        return partial(replace, stages=stages or deepest, schedule=schedule)
    if bool(order) != bool(stage):
        refuse("T.Pipelined needs both `order` and `stage`, or neither")
    if not order:
        return partial(replace, stages=stages)
    if group or min(*order, *stage) < 0:
        # With a producer, TileLang takes the depth of the rings from `num_stages` alone.
        return lambda loop: _by_group(replace(loop, stages=stages), order, stage, group)
    places = tuple(static(place, "a place in `order`") for place in order)
    lags = tuple(static(lag, "a stage") for lag in stage)
    return lambda loop: _by_statement(loop, places, lags)


def _check_alone(schedule: Any, others: dict[str, Any]) -> None:
    if not isinstance(schedule, Schedule):
        refuse(
            f"`schedule` must be a tilegen.Schedule, not a {type(schedule).__name__}",
            "Pass one item of `kernel.schedules`, which has one for each pipelined loop.",
        )
    if given := [f"`{name}`" for name, value in others.items() if value]:
        refuse(
            f"T.Pipelined has both `schedule` and {', '.join(given)}",
            "A schedule already gives each operation its place and stage, so keep only one.",
        )


def _count(loop: ir.For) -> int:
    return sum(not isinstance(statement, ir.Let) for statement in loop.body)


def _by_statement(loop: ir.For, order: tuple[int, ...], stage: tuple[int, ...]) -> ir.For:
    count = _count(loop)
    if len(order) != count or len(stage) != count or len(set(order)) != count:
        refuse(
            f"order={list(order)} and stage={list(stage)} do not fit a body of {count} statements",
            "Give each statement one stage and a place of its own; plain assignments take none.",
            span=loop.span,
        )
    return replace(loop, stages=max(stage) + 1, order=order, stage=stage)


def _by_group(loop: ir.For, order: Any, stage: Any, group: Any) -> ir.For:
    """A form that does not fit is left out: TileLang may count the statements in another way."""
    count = _count(loop)
    try:
        rows = [
            (operator.index(place), operator.index(lag), sorted(map(operator.index, members)))
            for place, lag, members in zip(
                order, stage, group or [[n] for n in range(count)], strict=True
            )
        ]
    except (TypeError, ValueError, CompileError):
        return loop
    placed = sorted(row for row in rows if row[:2] != (_PRODUCER, _PRODUCER))
    if (
        sorted(n for *_, members in rows for n in members) != list(range(count))
        or len({place for place, *_ in placed}) != len(placed)
        or any(place < 0 or lag < 0 for place, lag, _ in placed)
    ):
        return loop
    places, lags = [_PRODUCER] * count, [_PRODUCER] * count
    in_order = [(n, lag) for _, lag, members in placed for n in members]
    for place, (n, lag) in enumerate(in_order):
        places[n], lags[n] = place, lag
    return replace(loop, order=tuple(places), stage=tuple(lags))
