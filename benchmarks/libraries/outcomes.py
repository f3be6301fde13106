"""What can become of a case, the journal that keeps it, and the table that counts it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

RIGHT = "right"
#: A kernel ran, and then one of the case's assertions failed.
WRONG = "wrong"
#: A `CompileError` or an `ArgumentError`.
REFUSED = "refused"
#: A `KernelError`: a race, a stray access or a deadlock.
FINDING = "finding"
#: Any other exception, or the end of the process.
CRASHED = "crashed"
TOO_SLOW = "too slow"
#: The case was skipped, or needs a package, an operator or a card that is not here.
NEEDS_MORE = "needs more"
#: It passed without running a kernel, so it says nothing of tilegen.
NO_KERNEL = "no kernel"
#: It was tried in a search for new kernels, and led to none. The table leaves it out.
REPEAT = "repeat"
OUTCOMES = (RIGHT, WRONG, REFUSED, FINDING, CRASHED, TOO_SLOW, NEEDS_MORE, NO_KERNEL)
#: These count towards the share that is right.
JUDGED = OUTCOMES[:-2]


@dataclass
class Result:
    outcome: str
    #: The error's message, and for a crash its traceback.
    detail: str = ""
    #: CPU seconds in all, and those spent compiling and running kernels.
    seconds: float = 0.0
    compile_seconds: float = 0.0
    run_seconds: float = 0.0
    #: `file:line` of each kernel function that was compiled, with the bytes that it spills.
    kernels: dict[str, int] = field(default_factory=dict)
    calls: int = 0
    #: Whatever else the case wants kept, as JSON.
    notes: dict[str, Any] = field(default_factory=dict)

    def line(self, case: str) -> str:
        headline = self.detail.strip().partition("\n")[0][:160]
        if "unchecked" in self.notes:
            headline += f" (unchecked: {self.notes['unchecked']})"
        return f"{self.outcome:10} {self.seconds:5.1f} s  {case}  {headline}".rstrip()


class Journal:
    """The latest result of each case, kept as lines of JSON so that a rerun can skip it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)

    def read(self) -> dict[str, Result]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        entries = map(json.loads, lines)
        return {entry["case"]: Result(**entry["result"]) for entry in entries}

    def write(self, case: str, result: Result) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"version": 1, "case": case, "result": asdict(result)}) + "\n")


def table(groups: Mapping[str, Mapping[str, Result]]) -> str:
    """A Markdown table with a row for each group of cases."""
    rows = [["", *OUTCOMES, "share right"], ["---"] * (len(OUTCOMES) + 2)]
    for name, results in groups.items():
        counts = Counter(result.outcome for result in results.values())
        judged = sum(counts[outcome] for outcome in JUDGED)
        share = f"{counts[RIGHT] / judged:.1%} of {judged}" if judged else ""
        rows.append([name, *(str(counts[outcome]) for outcome in OUTCOMES), share])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
