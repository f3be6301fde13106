"""An `Estimate`'s timeline, as an SVG picture and as a trace that Perfetto opens.

Both have a lane for each role and each unit. Work that overlaps within a lane, such as several TMA
loads in flight, is dealt to several tracks of that lane.
"""

from __future__ import annotations

import json
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from tilegen.errors import Span, printable
from tilegen.sim.timing.table import headline, shorten, source_text

if TYPE_CHECKING:
    from tilegen.sim.timing.estimate import Estimate, Interval

#: What a bar shows: a source line, and what is waited for there, if anything.
_Kind = tuple[Span | None, str]

#: In pixels.
_WIDTH, _MARGIN, _LABELS, _PLOT, _LANE, _GAP, _LINE = 1100, 12, 190, 890, 24, 6, 17
#: About the width of a character.
_LETTER = 6.2
#: These bound the picture's size. The trace leaves nothing out.
_MOST_LANES, _MOST_TRACKS, _MOST_BARS = 24, 4, 3000
#: Work is strong, in colours that the colour-blind can tell apart (Okabe and Ito's, and two more).
#: Waits are pale and thin. What comes after the last colour of either list shares that one.
_LINE_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7"),
    *("#56b4e9", "#5d3a9b", "#8c6d31", "#444444"),
)
_WAIT_COLOURS = ("#c9dcf0", "#f8dfb0", "#c5e8d5", "#f6c9c4", "#e0d2ee", "#f1eea9", "#dddddd")


def _lanes(timeline: Iterable[Interval]) -> dict[str, list[list[Interval]]]:
    """Each lane's bars in order of time, on as few tracks as keep them from overlapping."""
    bars: dict[str, list[Interval]] = defaultdict(list)
    for bar in timeline:
        bars[bar.lane] += [bar] if bar.stop > bar.start else []
    lanes = {}
    for lane, own in bars.items():
        tracks: list[list[Interval]] = [[]]
        for bar in sorted(own, key=lambda bar: (bar.start, bar.stop)):
            # Sums of fractions of cycles leave neighbours overlapping by a rounding error.
            free = (track for track in tracks if not track or track[-1].stop <= bar.start + 1e-6)
            if (track := next(free, None)) is None:
                tracks.append(track := [])
            track.append(bar)
        lanes[lane] = tracks
    return lanes


def _line_name(span: Span | None) -> str:
    return f"{span}: {source_text(span)}".removesuffix(": ") if span else "(no line)"


# The trace


def trace(estimate: Estimate) -> str:
    """JSON in Chrome's trace event format, with a process for each launch."""
    events: list[dict[str, Any]] = []
    for process, launch in enumerate(estimate.launches or (estimate,), 1):
        events += _events(launch, process)
    about = {"estimate": headline(estimate), "limit": printable(estimate.limit)}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about})


def _events(launch: Estimate, process: int) -> Iterator[dict[str, Any]]:
    def metadata(kind: str, thread: int, **args: object) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": args}

    yield metadata("process_name", 0, name=headline(launch))
    tracks = [
        (printable(lane) + f" ({number})" * (number > 1), track)
        for lane, own in _lanes(launch.timeline).items()
        for number, track in enumerate(own, 1)
    ]
    nanoseconds = 1000 / (launch.clock_mhz or 1000)
    # Perfetto takes a thread's number to be unique in the whole trace.
    for thread, (name, track) in enumerate(tracks, 10000 * process):
        yield metadata("thread_name", thread, name=name)
        yield metadata("thread_sort_index", thread, sort_index=thread)
        for bar, start, length in _in_microseconds(track, nanoseconds):
            line = _line_name(bar.span)
            yield {
                "ph": "X",
                "name": f"waits for {printable(bar.waiting)}" if bar.waiting else shorten(line, 80),
                "cat": "waits" if bar.waiting else "runs",
                "pid": process,
                "tid": thread,
                "ts": start,
                "dur": length,
                "args": {"line": line, "cycles": round(bar.stop - bar.start, 2)},
            }


def _in_microseconds(
    track: Sequence[Interval], cycle_ns: float
) -> Iterator[tuple[Interval, float, float]]:
    """Starts and lengths in whole nanoseconds, since Perfetto's own rounding would overlap them."""
    end = 0.0
    for bar in track:
        start, stop = (round(cycle * cycle_ns) / 1000 for cycle in (bar.start, bar.stop))
        start = max(start, end)
        if stop > start:
            length, end = round(stop - start, 3), stop
            while start + length > stop:
                length = math.nextafter(length, 0)
            yield bar, start, length


# The picture


class _Bar(NamedTuple):
    """In pixels from the start of the axis."""

    left: float
    right: float
    kind: _Kind


def _coarsened(track: Sequence[Interval], scale: float, grain: float) -> list[_Bar]:
    """A track's bars, with each run that is finer than `grain` pixels as its main kind."""
    bars: list[_Bar] = []
    run: dict[_Kind, float] = defaultdict(float)
    left = 0.0
    for bar, following in zip(track, [*track[1:], None], strict=False):
        left = left if run else bar.start * scale
        run[bar.span, bar.waiting] += (bar.stop - bar.start) * scale
        if following is None or following.stop * scale - left > grain:
            kind, right = max(run, key=run.__getitem__), bar.stop * scale
            # The run keeps its filled width, or a unit that is mostly idle would look busy.
            right = min(right, left + sum(run.values()))
            if bars and bars[-1].kind == kind and left - bars[-1].right < 0.05:
                left = bars.pop().left
            bars.append(_Bar(left, right, kind))
            run.clear()
    return bars


def _fitted(timeline: Sequence[Interval], scale: float) -> dict[str, list[list[_Bar]]]:
    """The lanes that are drawn, at the finest grain that keeps to `_MOST_BARS`."""
    lanes = list(_lanes(timeline).items())
    if len(lanes) > _MOST_LANES:
        # The units come last, and say more than yet another role.
        del lanes[_MOST_LANES // 2 : -_MOST_LANES // 2]
    grain = 0.5
    while True:
        fitted = {
            lane: [_coarsened(track, scale, grain) for track in tracks[:_MOST_TRACKS]]
            for lane, tracks in lanes
        }
        if sum(map(len, chain(*fitted.values()))) <= _MOST_BARS:
            return fitted
        grain *= 2


class _Palette:
    """The longest-running source lines and the longest waits each get a colour of their own."""

    def __init__(self, timeline: Iterable[Interval]) -> None:
        lines: dict[Span | None, float] = defaultdict(float)
        waits: dict[str, float] = defaultdict(float)
        for bar in timeline:
            if bar.waiting:
                waits[bar.waiting] += bar.stop - bar.start
            else:
                lines[bar.span] += bar.stop - bar.start
        self._more = len(lines) >= len(_LINE_COLOURS), len(waits) >= len(_WAIT_COLOURS)
        self._lines = dict(zip(_longest_first(lines), _LINE_COLOURS[:-1], strict=False))
        self._waits = dict(zip(_longest_first(waits), _WAIT_COLOURS[:-1], strict=False))

    def colour(self, kind: _Kind) -> str:
        span, waiting = kind
        if waiting:
            return self._waits.get(waiting, _WAIT_COLOURS[-1])
        return self._lines.get(span, _LINE_COLOURS[-1])

    def legend(self, y: float) -> tuple[list[str], float]:
        """The lines on the left and the waits on the right, and where the legend ends."""
        spans = sorted(self._lines, key=lambda span: (span.file, span.line) if span else ("", 0))
        lines = [(self._lines[span], shorten(_line_name(span), 90)) for span in spans]
        lines += [(_LINE_COLOURS[-1], "other lines")] * self._more[0]
        waits = [(fill, shorten(printable(cause), 44)) for cause, fill in self._waits.items()]
        waits += [(_WAIT_COLOURS[-1], "other things")] * self._more[1]
        parts = []
        for x, title, entries in ((_LABELS, "Runs", lines), (_LABELS + 600, "Waits for", waits)):
            parts += [_text(x, y, title, 'font-weight="bold"')] * bool(entries)
            for row, (fill, words) in enumerate(entries, 1):
                parts.append(_rect(x, y + row * _LINE - 10, 18, 11, f'fill="{fill}"'))
                parts.append(_text(x + 24, y + row * _LINE, words))
        return parts, y + max(len(lines), len(waits)) * _LINE


def _longest_first(cycles: dict[Any, float]) -> list[Any]:
    return [key for key, _ in Counter(cycles).most_common()]


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(printable(words))}</text>'


def _rect(x: float, y: float, width: float, height: float, style: str = "") -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {style}/>'


def _track(bars: Sequence[_Bar], y: float, height: float, palette: _Palette) -> Iterator[str]:
    """The bars of one kind are a group with one tooltip. A wait that is wide enough is named."""
    kinds: dict[_Kind, list[_Bar]] = defaultdict(list)
    for bar in bars:
        kinds[bar.kind].append(bar)
    # Waits go first, so that no sliver of work is hidden under one.
    for (span, waiting), own in sorted(kinds.items(), key=lambda item: not item[0][1]):
        tip = shorten(_line_name(span), 160) + f"\nwaits for {printable(waiting)}" * bool(waiting)
        inset = 0.2 * height if waiting else 0
        yield f'<g fill="{palette.colour((span, waiting))}"><title>{escape(tip)}</title>'
        for left, right, _ in own:
            yield _rect(_LABELS + left, y + inset, max(right - left, 0.4), height - 2 * inset)
            if waiting and height == _LANE and right - left > _LETTER * len(waiting):
                style = 'fill="#333333" font-size="10" text-anchor="middle"'
                yield _text(_LABELS + (left + right) / 2, y + height / 2 + 3, waiting, style)
        yield "</g>"


def _axis(cycles: float, top: float, bottom: float) -> Iterator[str]:
    """Grid lines at about ten round numbers of cycles."""
    power = 10 ** math.floor(math.log10(max(cycles / 10, 1)))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 10 >= cycles)
    for tick in range(0, int(cycles) + 1, step):
        x = _LABELS + _PLOT * tick / cycles
        yield f'<path d="M{x:.1f} {top}V{bottom + 4}" stroke="#cccccc" stroke-width="0.6"/>'
        yield _text(x, bottom + 16, f"{tick:,}", 'text-anchor="middle"')
    yield _text(_LABELS - 24, bottom + 16, "estimated cycles", 'text-anchor="end"')


def _plot(timeline: Sequence[Interval], top: float) -> tuple[list[str], float]:
    """The lanes, the axis and the legend, and where they end."""
    cycles = max(bar.stop for bar in timeline)
    palette, lanes = _Palette(timeline), _fitted(timeline, _PLOT / cycles)
    bottom = top + len(lanes) * (_LANE + _GAP)
    parts = list(_axis(cycles, top, bottom))
    for number, (lane, tracks) in enumerate(lanes.items()):
        y, height = top + _GAP / 2 + number * (_LANE + _GAP), _LANE / len(tracks)
        label = shorten(printable(lane), int(_LABELS / _LETTER) - 2)
        parts.append(_text(_LABELS - 8, y + _LANE / 2 + 4, label, 'text-anchor="end"'))
        parts.append(_rect(_LABELS, y, _PLOT, _LANE, 'fill="black" fill-opacity="0.03"'))
        for index, track in enumerate(tracks):
            parts += _track(track, y + index * height, height - (len(tracks) > 1), palette)
    if hidden := len({bar.lane for bar in timeline}) - len(lanes):
        parts.append(_text(_MARGIN, bottom + 42, f"The trace has {hidden} more lanes."))
    legend, end = palette.legend(bottom + 42)
    return parts + legend, end


def svg(estimate: Estimate) -> str:
    """The picture. For a call of several launches, it shows the longest."""
    parts = [_text(_MARGIN, 22, headline(estimate), 'font-size="15" font-weight="bold"')]
    notes = textwrap.wrap(estimate.limit, 160, max_lines=4)
    drawn = any(bar.stop > max(bar.start, 0) for bar in estimate.timeline)
    if not drawn:
        notes.append("There is no timeline, since nothing runs.")
    elif len(estimate.launches) > 1:
        longest = shorten(max(estimate.launches, key=lambda launch: launch.seconds).name, 48)
        notes.append(f"One multiprocessor, during a stretch of the longest launch, {longest}:")
    else:
        notes.append("One multiprocessor, during a stretch of the launch:")
    y: float = 24
    for note in notes:
        parts.append(_text(_MARGIN, y := y + _LINE, note, 'font-size="12"'))
    if drawn:
        plot, y = _plot(estimate.timeline, y + _MARGIN)
        parts += plot
    height = round(y + _MARGIN)
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, _rect(0, 0, _WIDTH, height, 'fill="white"'), *parts, "</svg>"])
