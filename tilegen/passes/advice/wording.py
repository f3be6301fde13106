"""How a finding becomes a note."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tilegen.errors import Span
from tilegen.passes.program import SLOW, Note, TileProgram

_MOST_NAMED = 4


class Finding(NamedTuple):
    span: Span | None
    #: Of the findings about one subject at one line, as in the pieces of a split loop, only the
    #: one that loses the most is kept.
    subject: str
    lost_cycles: float
    text: str


def with_findings(program: TileProgram, findings: Iterable[Finding]) -> TileProgram:
    """Add a note for each. One that quotes an earlier pass's note at its line replaces that."""
    worst: dict[tuple[Span | None, str], Finding] = {}
    for finding in findings:
        key = finding.span, finding.subject
        worst[key] = max(worst.get(key, finding), finding, key=lambda each: each.lost_cycles)
    if not worst:
        return program
    said: dict[Span | None, str] = defaultdict(str)
    for finding in worst.values():
        said[finding.span] += finding.text
    kept = [n for n in program.notes if n.topic != SLOW or n.text not in said.get(n.span, "")]
    added = [Note(SLOW, finding.text, finding.span) for finding in worst.values()]
    return replace(program, notes=dict.fromkeys([*kept, *added]))


def listed(things: Iterable[object]) -> str:
    """Such as `a, b and c`, each once. A long list is cut short."""
    names = list(dict.fromkeys(str(thing) for thing in things if thing is not None))
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def lines(spans: Iterable[Span | None], here: Span | None) -> str:
    """Such as `lines 7 and 9`, for a note at `here`. Lines of other files are spelled out."""
    known = list(dict.fromkeys(filter(None, spans)))
    if not here or any(span.file != here.file for span in known):
        return listed(known)
    return f"line{'s' * (len(known) > 1)} {listed(span.line for span in known)}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def rounded(cycles: float) -> str:
    """To two digits, since it is only an estimate."""
    return f"{float(f'{cycles:.2g}'):,.0f}"
