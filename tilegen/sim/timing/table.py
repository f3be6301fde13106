"""An `Estimate` as text: its figures, its limit, and a table by role and source line."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from tilegen.errors import Span, printable

if TYPE_CHECKING:
    from tilegen.sim.timing.estimate import Estimate, Row

WIDTH = 110
#: A line or a wait that takes less of its role's time than this is folded into the others.
_LEAST_SHARE = 0.01
#: The widest that these columns get. What a line waits for takes the rest of the width.
_PLACE_WIDTH, _SOURCE_WIDTH, _OPCODES_WIDTH = 20, 36, 18


def describe(estimate: Estimate) -> str:
    """The summary and the table. A call of several launches has its summary, then each of them."""
    if len(estimate.launches) < 2:
        return "\n".join([*_summary(estimate), *_table(estimate.rows)])
    count = len(estimate.launches)
    lines = _summary(estimate)
    for number, launch in enumerate(estimate.launches, 1):
        lines += ["", *_summary(launch, f"Launch {number} of {count}, "), *_table(launch.rows)]
    return "\n".join(lines)


def headline(estimate: Estimate) -> str:
    """Such as "gemm on H100 at 1600 MHz: an estimate of 171 us"."""
    card = f" on {estimate.gpu}" if estimate.gpu else ""
    clock = f" at {estimate.clock_mhz:g} MHz" if estimate.clock_mhz else ""
    subject = shorten(printable(f"{estimate.name or 'the kernel'}"), 48)
    return f"{subject}{printable(card)}{clock}: an estimate of {duration(estimate.seconds)}"


def duration(seconds: float) -> str:
    """In the largest unit that leaves a digit before the point, to at least three digits."""
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{_digits(seconds * scale)} {unit}"


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def source_text(span: Span | None) -> str:
    """The author's line with single spaces and no control characters, or nothing."""
    return printable(" ".join(span.text.split())) if span else ""


def _digits(value: float) -> str:
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"


def _share(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def labelled(label: str, text: str) -> list[str]:
    """One entry of the summary, wrapped under its label."""
    first, rest = f"  {label:9}", " " * 11
    return textwrap.wrap(printable(text), WIDTH, initial_indent=first, subsequent_indent=rest)


def _summary(estimate: Estimate, prefix: str = "") -> list[str]:
    work = f"{estimate.cycles:,.0f} cycles"
    if len(estimate.launches) > 1:
        work += f" in {len(estimate.launches)} launches"
    elif estimate.blocks:
        work += f" for {estimate.blocks:,} block{'s' * (estimate.blocks != 1)}"
        work += f"; a multiprocessor holds {estimate.resident_blocks} at a time"
    per_second = 1 / estimate.seconds if estimate.seconds else 0
    peak = (
        f"{_digits(estimate.flops * per_second / 1e12)} TFLOP/s, "
        f"{_share(estimate.tensor_use)} of the tensor cores' peak; "
    )
    peak = peak * bool(estimate.flops or estimate.tensor_use)
    peak += f"{_digits(estimate.dram_bytes * per_second / 1e9)} GB/s"
    if "DRAM" in estimate.usage:
        peak += f", {_share(estimate.usage['DRAM'])} of DRAM's bandwidth"
    units = Counter(estimate.usage).most_common()
    busy = [(unit, share) for unit, share in units if share >= _LEAST_SHARE]
    return [
        prefix + headline(estimate),
        *labelled("time", work),
        *labelled("rates", peak),
        *labelled("busy", ", ".join(f"{unit} {_share(share)}" for unit, share in busy)),
        *labelled("limit", " ".join(estimate.limit.split())),
    ]


def _place(span: Span | None) -> str:
    """The file and the line. A long name loses its end, and the line's number stays."""
    if span is None:
        return "(no line)"
    name, _, line = str(span).rpartition(":")
    return f"{shorten(name, _PLACE_WIDTH - len(line) - 1)}:{line}"


def _opcodes(opcodes: Sequence[str]) -> str:
    """As many whole names as fit their column."""
    text = ""
    for opcode in map(printable, opcodes):
        if text and len(text) + 1 + len(opcode) > _OPCODES_WIDTH:
            break
        text = f"{text} {opcode}".lstrip()
    return shorten(text, _OPCODES_WIDTH)


def _waits(waiting: Mapping[str, float]) -> list[str]:
    """The longest first, with those too short to name as one."""
    waits = Counter(waiting).most_common()
    named = [(cause, share) for cause, share in waits if share >= _LEAST_SHARE]
    if (rest := sum(share for _, share in waits[len(named) :])) >= _LEAST_SHARE:
        named.append(("other things" if named else "various things", rest))
    return [f"{_share(share):>4} {printable(cause)}" for cause, share in named]


def _cells(rows: Sequence[Row]) -> list[tuple[str, str, str, list[str]]]:
    """One role's rows: the place, the source, what runs, and each thing that it waits for."""
    small = [row for row in rows if row.running + sum(row.waiting.values()) < _LEAST_SHARE]
    folded = small if len(small) > 1 else []
    cells = [
        (
            _place(row.span),
            shorten(source_text(row.span), _SOURCE_WIDTH),
            f"{_share(row.running):>4} {_opcodes(row.opcodes)}",
            _waits(row.waiting),
        )
        for row in rows
        if row not in folded
    ]
    if folded:
        waiting: Counter[str] = Counter()
        for row in folded:
            waiting.update(row.waiting)
        running = _share(sum(row.running for row in folded))
        cells.append((f"{len(folded)} other lines", "", f"{running:>4}", _waits(waiting)))
    return cells


def _table(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    roles = {
        role: _cells([row for row in rows if row.role == role])
        for role in dict.fromkeys(row.role for row in rows)
    }
    heading = ("line", "source", "runs", ["waits for"])
    every = [heading, *(cell for cells in roles.values() for cell in cells)]
    widths = [max(len(cell[column]) for cell in every) for column in range(3)]

    def lines_of(cell: tuple[str, str, str, list[str]]) -> list[str]:
        left = "  " + "".join(
            f"{text:{width}}  " for text, width in zip(cell[:3], widths, strict=True)
        )
        waits = [
            part
            for wait in cell[3]
            for part in textwrap.wrap(wait, WIDTH - len(left), subsequent_indent=" " * 5)
        ]
        pairs = zip_longest([left], waits, fillvalue="")
        return [f"{start:{len(left)}}{wait}".rstrip() for start, wait in pairs]

    lines = ["", "Where each role's time goes", *lines_of(heading)]
    for role, cells in roles.items():
        lines.append(shorten(printable(role), WIDTH))
        lines += [line for cell in cells for line in lines_of(cell)]
    return lines
