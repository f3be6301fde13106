"""SVG pictures of layouts: a grid of the tile's elements, each labelled with where it lives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from itertools import islice, product
from math import gcd, prod

from tilegen.layout.core import LANE, OFFSET, REG, TMEM_COLUMN, TMEM_LANE, WARP, Digit, Layout

__all__ = ["draw", "formula"]

#: A picture has about this many cells at most, whatever the size of the tile.
_MAX_ROWS, _MAX_COLUMNS = 32, 16
#: Pixels: a character of the 11-pixel monospace font (rounded up), a line, an elision, the margin.
_CHARACTER, _LINE, _GAP, _MARGIN = 7, 18, 6, 10
_PREFIXES = {WARP: "w", LANE: "t", REG: "r", TMEM_LANE: "L", TMEM_COLUMN: "c", OFFSET: ""}
_COLOURS = ("#bcd9f5", "#fcd5ae", "#c4e8bc", "#f7c1c6", "#dbcdf0", "#f7efab", "#b5e8e2", "#e6d2c2")
_PADDING = "#eee"


def formula(layout: Layout, names: Sequence[str] | None = None) -> list[str]:
    """A layout as lines of text: each dimension's digits, then its replicas and its swizzle."""
    names = names or [f"dim {dim}" for dim in range(len(layout.dims))]
    lines = list(zip(names, layout.dims, strict=True))
    if layout.replicas:
        lines.append(("replicas", layout.replicas))
    width = max((len(name) for name, _ in lines), default=0)
    text = [f"{name:{width}} = {'  '.join(map(str, digits)) or '1'}" for name, digits in lines]
    if swizzle := layout.swizzle:
        mask = (1 << swizzle.bits) - 1 << swizzle.base
        text.append(f"offset ^= (offset >> {swizzle.shift}) & {mask:#b}")
    return text


def draw(layout: Layout, title: str = "", names: Sequence[str] | None = None) -> str:
    """An SVG picture of `layout`, whose dimensions are called `names`.

    The last dimension runs across and all others down. Elements that lie side by side share a
    cell, and a large tile shows the first values and the last of each digit.
    """
    rank = len(layout.dims)
    run, run_axis = _run(layout)
    rows = _shown(layout, range(rank - 1), _MAX_ROWS, 1)
    columns = _shown(layout, range(rank)[-1:], _MAX_COLUMNS, run)
    cells = {
        (row, column): _cell(layout, (*rows[row], *columns[column]), run, run_axis)
        for row, column in product(rows, columns)
    }
    row_labels = {row: ",".join(map(str, index)) for row, index in rows.items()}
    column_labels = {column: _span(sum(index), run) for column, index in columns.items()}
    labels = [*column_labels.values(), *(label for label, _ in cells.values())]
    cell_width = (_CHARACTER * max(map(len, labels)) + 9) // 2 * 2
    shape = " x ".join(map(str, layout.shape)) or "scalar"
    heading = [f"{title} ({shape})" if title else shape, *formula(layout, names)]
    left = _MARGIN + _CHARACTER * max(map(len, row_labels.values())) + 4
    top = _MARGIN + _LINE * (len(heading) + 1) + _GAP
    xs, right = _place(list(columns), left, cell_width)
    ys, bottom = _place(list(rows), top, _LINE)
    elided = len(rows) * len(columns) * run < prod(layout.padded_shape)
    notes = _legend(layout, elided)

    boxes: dict[str, str] = defaultdict(str)
    middle = cell_width // 2
    centred = [_text(xs[column] + middle, top - _LINE, t) for column, t in column_labels.items()]
    for (row, column), (label, colour) in cells.items():
        boxes[colour] += f"M{xs[column]} {ys[row]}h{cell_width}v{_LINE}h-{cell_width}z"
        centred.append(_text(xs[column] + middle, ys[row], label))
    captions = [_text(_MARGIN, _MARGIN + _LINE * i, line) for i, line in enumerate(heading)]
    captions += [_text(_MARGIN, bottom + _GAP + _LINE * i, line) for i, line in enumerate(notes)]
    width = _MARGIN + max(right, *(_MARGIN + _CHARACTER * len(line) for line in heading + notes))
    height = bottom + _GAP + _LINE * len(notes) + _MARGIN
    # Attributes and no style sheet: a notebook would apply a sheet to its whole page.
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="monospace" font-size="11" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        *(f'<path fill="{colour}" stroke="#fff" d="{path}"/>' for colour, path in boxes.items()),
        f'<g font-weight="bold">{captions[0]}</g>',
        f'<g xml:space="preserve">{"".join(captions[1:])}</g>',
        f'<g text-anchor="middle">{"".join(centred)}</g>',
        f'<g text-anchor="end">{"".join(_text(left - 4, ys[r], row_labels[r]) for r in rows)}</g>',
        "</svg>\n",
    ]
    return "\n".join(parts)


def _run(layout: Layout) -> tuple[int, str]:
    """How many neighbours in the last dimension share a cell, and the axis that they run along."""
    if not layout.dims or not layout.dims[-1]:
        return 1, ""
    last = layout.dims[-1][-1]
    if last.stride != 1 or last.axis not in (REG, OFFSET, TMEM_COLUMN):
        return 1, ""
    most = last.extent if last.extent <= 16 else 1
    if layout.swizzle and last.axis == OFFSET:
        most = 1 << layout.swizzle.base
    strides = [d.stride for *_, d in layout.digits() if d.axis == last.axis and d is not last]
    return gcd(most, last.extent, layout.shape[-1], *strides), last.axis


def _shown(layout: Layout, dims: range, limit: int, run: int) -> dict[int, tuple[int, ...]]:
    """The cells to draw along `dims`: each one's rank among them all, and its first indices."""
    extents = [part for dim in dims for digit in layout.dims[dim] for part in _parts(digit)] or [1]
    extents[-1] //= run
    if prod(extents) > limit:
        limit = limit * 3 // 4
    counts = list(extents)
    for place in sorted(range(len(counts)), key=lambda place: -counts[place]):
        others = prod(counts) // counts[place]
        counts[place] = min(counts[place], max(limit // others, 3))
    values = [[*range(count - 1), last - 1] for count, last in zip(counts, extents, strict=True)]
    weights = [prod(extents[place + 1 :]) for place in range(len(extents))]
    ranks = {
        sum(value * weight for value, weight in zip(choice, weights, strict=True))
        for choice in islice(product(*values), limit)
    }
    padded = [layout.padded_shape[dim] for dim in dims]
    if dims and 0 < (edge := layout.shape[dims[-1]]) < padded[-1]:
        ranks |= {edge // run - 1, edge // run}
    return {
        rank: tuple(rank * run // prod(padded[i + 1 :]) % size for i, size in enumerate(padded))
        for rank in sorted(ranks)
    }


def _parts(digit: Digit) -> tuple[int, ...]:
    """A digit's extent, split so that each warp's 32 lanes of tensor memory are drawn."""
    if (digit.axis, digit.stride, digit.extent % 32) == (TMEM_LANE, 1, 0):
        return digit.extent // 32, 32
    return (digit.extent,)


def _cell(layout: Layout, index: Sequence[int], run: int, run_axis: str) -> tuple[str, str]:
    """The label and the colour of the cell that starts at `index`."""
    if any(i >= extent for i, extent in zip(index, layout.shape, strict=True)):
        return "pad", _PADDING
    where: Mapping[str, int] = layout.locate(*index)
    label = " ".join(
        _PREFIXES.get(axis, f"{axis}=") + _span(where.get(axis, 0), run if axis == run_axis else 1)
        for axis in _axes(layout)
    )
    axis, step, period = _colouring(layout)
    return label or "0", _COLOURS[where.get(axis, 0) // step % period]


def _axes(layout: Layout) -> list[str]:
    used = {d.axis for *_, d in layout.digits()} | {d.axis for d in layout.replicas}
    return [axis for axis in _PREFIXES if axis in used] + sorted(used - set(_PREFIXES))


def _colouring(layout: Layout) -> tuple[str, int, int]:
    """The axis, step and period that give a cell the colour `position // step % period`."""
    axes = _axes(layout)
    if layout.swizzle:
        # With the hardware's swizzles, cells of one colour are in the same banks.
        return OFFSET, 1 << layout.swizzle.base, min(1 << layout.swizzle.shift, len(_COLOURS))
    if TMEM_LANE in axes:
        return TMEM_LANE, 32, 4
    axis = LANE if LANE in axes else next(iter(axes), "")
    run, run_axis = _run(layout)
    return axis, run if axis == run_axis else 1, len(_COLOURS)


def _legend(layout: Layout, elided: bool) -> list[str]:
    axes = _axes(layout)
    key = [f"{_PREFIXES[axis] or 'number'}: {axis}" for axis in axes if axis in _PREFIXES]
    axis, step, period = _colouring(layout)
    if axis:
        key.append(f"colour: {axis}{f' // {step}' if step > 1 else ''} % {period}")
    notes = ["   ".join(key)]
    if layout.replicas:
        notes.append(f"The first of {prod(d.extent for d in layout.replicas)} replicas is shown.")
    if elided:
        notes.append("Some indices are left out.")
    return notes


def _place(ranks: Sequence[int], start: int, size: int) -> tuple[dict[int, int], int]:
    """Where each cell starts and where the last ends, with a gap wherever cells are left out."""
    places: dict[int, int] = {}
    for rank in ranks:
        places[rank] = start + (_GAP if places and rank - 1 not in places else 0)
        start = places[rank] + size
    return places, start


def _span(first: int, count: int) -> str:
    return f"{first}-{first + count - 1}" if count > 1 else str(first)


def _text(x: int, top: int, text: str) -> str:
    # XML has no way to write most control characters.
    printable = "".join(c if c.isprintable() else " " for c in text)
    return f'<text x="{x}" y="{top + 13}">{escape(printable)}</text>'
