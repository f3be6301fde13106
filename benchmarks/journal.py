"""A run's progress, kept in a folder so that it outlives a process that a kernel brings down."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import Case

_LONGEST_REASON = 200


class Entry(NamedTuple):
    """One way to compute a case. With no column, it stands for the case's inputs and reference."""

    case: str
    column: str = ""
    variant: str = ""


@dataclass(frozen=True)
class Journal:
    folder: Path

    def _write(self, name: str, value: Any) -> None:
        partial = self.folder / f"{name}.partial"
        partial.write_text(json.dumps(value))
        partial.replace(self.folder / f"{name}.json")

    def _read(self, name: str) -> Any:
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def begin(self, cases: list[Case]) -> None:
        self._write("cases", list(map(asdict, cases)))

    def cases(self) -> dict[str, Case]:
        return {case.name: case for case in (Case(**fields) for fields in self._read("cases"))}

    def kernel_path(self, entry: Entry) -> Path:
        return self.folder / f"{' '.join(entry)}.tgk"

    def fail(self, entry: Entry, reason: object) -> None:
        if isinstance(reason, Exception):
            reason = f"{type(reason).__name__}: {reason}"
        self._write(f"failure {' '.join(entry)}", " ".join(str(reason).split())[:_LONGEST_REASON])

    def failure(self, entry: Entry) -> str | None:
        return self._read(f"failure {' '.join(entry)}")

    def keep_estimate(self, entry: Entry, found: dict[str, Any]) -> None:
        self._write(f"estimate {' '.join(entry)}", found)

    def estimate(self, entry: Entry) -> dict[str, Any] | None:
        """The timing model's `milliseconds` and `limit` for a kernel, or its `failure`."""
        return self._read(f"estimate {' '.join(entry)}")

    def enter(self, entry: Entry | None) -> None:
        """Say what is to blame if the process ends now."""
        self._write("running", entry)

    def running(self) -> Entry | None:
        return Entry(*fields) if (fields := self._read("running")) else None

    def finish(self, case: str, columns: dict[str, Any]) -> None:
        self._write(f"result {case}", columns)

    def result(self, case: str) -> dict[str, Any] | None:
        return self._read(f"result {case}")
