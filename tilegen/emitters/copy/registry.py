"""Which copy emitters exist, and the choice among their plans."""

from __future__ import annotations

from collections.abc import Container
from functools import cache
from importlib import import_module

from tilegen.emitters.copy.protocol import Completion, CopyEmitter, CopyPlan, CopyRequest
from tilegen.emitters.declined import Declined
from tilegen.hardware.targets import Target

#: Each one's module and class. They import `tilegen.emitters` as any plug-in does, so they load
#: when they are first needed.
_BUILT_IN = (
    ("tma", "TiledTma"),
    ("padded", "PaddedTma"),
    ("im2col", "Im2colTma"),
    ("picked_rows", "PickedRows"),
    ("loops", "CpAsync"),
    ("loops", "ThroughRegisters"),
)


@cache
def copy_emitters() -> list[CopyEmitter]:
    """The built-in ones."""
    return [getattr(import_module(f"{__package__}.{name}"), kind)() for name, kind in _BUILT_IN]


def cheapest(
    copy: CopyRequest, target: Target, completions: Container[Completion]
) -> tuple[CopyPlan | None, str]:
    """The cheapest plan that the caller can wait for, and why the other emitters declined."""
    asked = (each for each in copy_emitters() if each.completion in completions)
    answers = [each.plan(copy, target) for each in asked]
    plans = [answer for answer in answers if isinstance(answer, CopyPlan)]
    declined = [answer for answer in answers if isinstance(answer, Declined)]
    reasons = [each.reason for each in declined if not each.absent]
    if not plans and not reasons:
        reasons = [each.reason for each in declined[:1]]
    return min(plans, key=lambda plan: plan.cost, default=None), "; ".join(reasons)
