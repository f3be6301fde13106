"""A run's results as JSON data, and that data as a table and as a plot."""

from __future__ import annotations

import itertools
import statistics
from html import escape
from typing import Any

import tilegen
from benchmarks.cases import GOALS, OPS, OURS, Case
from benchmarks.journal import Entry, Journal

VERSION = 1
Data = dict[str, Any]

_COLOURS = {
    OURS: "#0b6bcb",
    OPS: "#56b4e9",
    "Triton": "#e69f00",
    "flash": "#b07aa1",
    "copy": "#bbbbbb",
}
_LIBRARY_COLOUR = "#777777"
#: In pixels.
_LABELS, _LONGEST_BAR, _BAR, _WIDTH = 230, 400, 11, 780


def _estimates(journal: Journal, case: Case, ours: Data) -> Data:
    """The model's figures for each variant that was tried, and its error on the chosen one."""
    found = {each: journal.estimate(Entry(case.name, OURS, each)) for each in ours["trials"]}
    estimate = dict(found[ours["variant"]] or {"failure": "it was not finished in time"})
    if milliseconds := estimate.get("milliseconds"):
        estimate["rate"] = case.rate(milliseconds)
        if "median" in ours:
            estimate["error"] = milliseconds / ours["median"] - 1
    trials = {variant: (each or {}).get("milliseconds") for variant, each in found.items()}
    return {"estimate": estimate, "estimated_trials": trials}


def _estimate_of(row: Data) -> Data:
    return row["columns"].get(OURS, {}).get("estimate", {})


def _accuracy(rows: list[Data]) -> Data:
    """Of the estimated times, over the cases that have a measured time too."""
    errors = [each["error"] for each in map(_estimate_of, rows) if "error" in each]
    if not errors:
        return {"cases": 0}
    mean, bias = statistics.fmean(map(abs, errors)), statistics.fmean(errors)
    return {"cases": len(errors), "mean_error": mean, "bias": bias, "worst": max(errors, key=abs)}


def _row(journal: Journal, case: Case) -> Data:
    columns = journal.result(case.name) or {}
    row = {"name": case.name, "family": case.family, "sizes": case.sizes, "unit": case.unit}
    row["columns"] = columns
    if not columns:
        row["failure"] = journal.failure(Entry(case.name)) or "not reached"
    for column in columns.values():
        if times := column.get("milliseconds"):
            median = statistics.median(times)
            spread = (max(times) - min(times)) / median
            column.update(median=median, spread=spread, rate=case.rate(median))
    ours = columns.get(OURS, {})
    if "variant" in ours:
        kernel = tilegen.load(journal.kernel_path(Entry(case.name, OURS, ours["variant"])))
        ours.update(explanation=kernel.explain(), spill_bytes=kernel.resources.spill_bytes)
        ours.update(_estimates(journal, case, ours))
    rivals = [columns.get(name, {}).get("rate") for name in GOALS[case.family].rivals]
    if "rate" in ours and any(rivals):
        row.update(ratio=ours["rate"] / max(filter(None, rivals)), every_rival=all(rivals))
    return row


def _verdict(family: str, rows: list[Data]) -> Data:
    """A goal is met only if every case was timed, beside every rival."""
    goal, ratios = GOALS[family], [row["ratio"] for row in rows if "ratio" in row]
    if not ratios:
        return {"goal": goal._asdict(), "verdict": "not measured"}
    mean, least = statistics.geometric_mean(ratios), min(ratios)
    verdict = "met" if all(row.get("every_rival") for row in rows) else "incomplete"
    if mean < goal.geometric_mean or least < goal.least:
        verdict = "missed"
    return {"goal": goal._asdict(), "verdict": verdict, "geometric_mean": mean, "least": least}


def _families(rows: list[Data]) -> list[tuple[str, list[Data]]]:
    return [(key, list(group)) for key, group in itertools.groupby(rows, lambda row: row["family"])]


def collect(journal: Journal, machine: Data) -> Data:
    rows = [_row(journal, case) for case in journal.cases().values()]
    goals = {family: _verdict(family, own) for family, own in _families(rows)}
    found = {"cases": rows, "goals": goals, "model": _accuracy(rows)}
    return {"version": VERSION, "machine": machine, **found}


def is_sound(data: Data) -> bool:
    """Whether every kernel of ours ran and was right. Speed and the peers do not count."""
    ours = [row["columns"].get(OURS) for row in data["cases"]]
    ours += [row["columns"][OPS] for row in data["cases"] if OPS in row["columns"]]
    return all(column and not column["failures"] for column in ours)


def _cell(column: Data | None) -> str:
    if column and "rate" in column:
        return f"{column['rate']:.0f} ±{column['spread'] / 2:.1%}"
    return "-" if not column else "right" if "variant" in column else "FAILED"


def _failures(rows: list[Data]) -> list[str]:
    """One line for each reason, since a missing library fails in every case."""
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if "failure" in row:
            places.setdefault(("all", row["failure"]), []).append(row["name"])
        if reason := _estimate_of(row).get("failure"):
            places.setdefault(("no estimate", reason), []).append(row["name"])
        for name, column in row["columns"].items():
            for variant, reason in column["failures"].items():
                places.setdefault((name, reason), []).append(f"{row['name']} ({variant})")
    return [
        f"{name}, {first}{f' and {len(rest)} more' * bool(rest)}: {reason}"
        for (name, reason), (first, *rest) in places.items()
    ]


def _estimate_cells(row: Data) -> str:
    estimate = _estimate_of(row)
    rate = f"{estimate['rate']:.0f}" if "rate" in estimate else "-"
    error = f"{estimate['error']:+.1%}" if "error" in estimate else "-"
    return f"{rate:>10}{error:>8}"


def _accuracy_line(model: Data) -> str:
    if not model["cases"]:
        return "The timing model's mean error: no case has both an estimate and a measured time"
    return (
        f"The timing model's mean error in time, over {model['cases']} cases: "
        f"{model['mean_error']:.1%}; bias {model['bias']:+.1%}; worst {model['worst']:+.1%}"
    )


def table(data: Data) -> str:
    lines = [*_failures(data["cases"]), ""]
    for family, rows in _families(data["cases"]):
        names = list(dict.fromkeys(name for row in rows for name in row["columns"]))
        heads = "".join(f"{name:>13}" for name in names)
        lines.append(f"{rows[0]['unit']:27}{'estimate':>10}{'error':>8}{heads}  ratio")
        for row in rows:
            cells = "".join(f"{_cell(row['columns'].get(name)):>13}" for name in names)
            ratio = f"{row['ratio']:.2f}" if "ratio" in row else "-"
            ours = row["columns"].get(OURS, {})
            tile = ours.get("variant", "") + " SPILLS" * bool(ours.get("spill_bytes"))
            lines.append(f"{row['name']:27}{_estimate_cells(row)}{cells}{ratio:>7}  {tile}")
        found, goal = data["goals"][family], GOALS[family]
        verdict = found["verdict"]
        if "least" in found:
            verdict += f", with {found['geometric_mean']:.3f} and {found['least']:.3f}"
        lines.append(
            f"Goal beside {', '.join(goal.rivals)}: geometric mean {goal.geometric_mean}, "
            f"least {goal.least}: {verdict}\n"
        )
    lines.append(_accuracy_line(data["model"]))
    return "\n".join([*lines, ", ".join(f"{k} {v}" for k, v in data["machine"].items())])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def plot(data: Data) -> str:
    """An SVG with a bar for every timed column. Each family has its own scale, from zero."""
    parts, y = [_text(10, 20, data["machine"]["gpu"], 'font-size="14"')], 30
    for family, rows in _families(data["cases"]):
        timed = {
            row["name"]: {name: c["rate"] for name, c in row["columns"].items() if "rate" in c}
            for row in rows
        }
        most = max((rate for rates in timed.values() for rate in rates.values()), default=0)
        parts.append(_text(10, y + 18, f"{family}, {rows[0]['unit']}", 'font-weight="bold"'))
        y += 26
        for case, rates in timed.items():
            parts.append(_text(_LABELS - 8, y + _BAR - 2, case, 'text-anchor="end"'))
            for name, rate in rates.items():
                length, fill = _LONGEST_BAR * rate / most, _COLOURS.get(name, _LIBRARY_COLOUR)
                box = f'x="{_LABELS}" y="{y}" width="{length:.1f}" height="{_BAR - 1}"'
                parts.append(f'<rect {box} fill="{fill}"/>')
                parts.append(_text(_LABELS + length + 4, y + _BAR - 2, f"{rate:.0f} {name}"))
                y += _BAR
            y += 6 if rates else _BAR + 6
    head = f'viewBox="0 0 {_WIDTH} {y + 10}" font-family="sans-serif" font-size="10"'
    ground = f'<path d="M0 0H{_WIDTH}V{y + 10}H0z" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', ground, *parts, "</svg>"])
