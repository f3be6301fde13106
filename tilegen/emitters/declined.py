"""What any kind of emitter answers when it has no plan."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Declined:
    """Why an emitter cannot run an operation, with the nearest choice that it could."""

    reason: str
    #: The target lacks the instruction, or it is for another kind of operation, so that no other
    #: choice of the author's would help.
    absent: bool = False
