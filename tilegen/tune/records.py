"""Tuning results on disk: versioned JSON, merged under a lock as each result arrives."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.tune.trials import COMPILED, GOOD, STATUSES, Trial, digest

FORMAT, VERSION = "tilegen tuning records", 1
#: In place of a GPU's name, in a record of what the model chose.
NO_GPU = ""


class RecordWarning(UserWarning):
    """Tuning records could not be read or written. The search goes on without them."""


@dataclass
class Record:
    """Everything known about one problem on one model of GPU."""

    #: The kernel, its arguments, shapes and dtypes, the target, the compiler and the checks.
    key: dict[str, Any]
    gpu: str
    #: By the digest of the candidate's traced program and options.
    trials: dict[str, Trial] = field(default_factory=dict)
    #: The trials of each finished search, with the winner's first, by the digest of its settings.
    searches: dict[str, list[str]] = field(default_factory=dict)
    reference_ms: float | None = None

    def absorb(self, other: Record) -> None:
        for name, trial in other.trials.items():
            ours = self.trials.get(name)
            # A verdict stays, and the more careful measurement; a new failure overrules one.
            if ours and ours.status != trial.status == COMPILED:
                continue
            if not ours or trial.status not in GOOD or len(trial.times_ms) >= len(ours.times_ms):
                self.trials[name] = trial
        self.searches.update(other.searches)
        self.reference_ms = other.reference_ms or self.reference_ms


class Records:
    """A directory of records, with one file for each problem.

    The default is `TILEGEN_RECORDS`, else `tuning` in the kernel cache. With neither, nothing is
    kept.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        chosen = directory or os.environ.get("TILEGEN_RECORDS")
        self.directory = Path(chosen).expanduser() if chosen else _in_cache()
        if self.directory and os.path.isfile(self.directory):
            raise ArgumentError(
                f"{self.directory} is a file, and tuning records are kept in a directory\n"
                f"Add an exported file to them with `tilegen tune import {self.directory}`."
            )

    def __iter__(self) -> Iterator[Record]:
        for path in sorted(self.directory.glob(f"*.v{VERSION}.json")) if self.directory else ():
            yield from self._load(path)

    def find(self, key: dict[str, Any]) -> list[Record]:
        """The records of one problem, for every GPU."""
        found = self._load(self._path(key)) if self.directory else []
        return [record for record in found if digest(record.key) == digest(key)]

    def add(self, record: Record) -> None:
        """Merge with what is stored, which other processes may be adding to."""
        try:
            self._add(record)
        except OSError as error:
            _warn(f"tuning records cannot be written in {self.directory} ({error.strerror})")

    def export(self, path: str | os.PathLike[str]) -> int:
        """Write every measured record to one file, and return how many there are."""
        measured = [record for record in self if record.gpu != NO_GPU]
        # Two names of one file must share a lock.
        file = Path(os.path.realpath(path))
        try:
            with _lock(file.with_name(f".{file.name[:100]}.lock")):
                # Exporting over an earlier export keeps what only that one holds.
                merged = _merged([*(read(path) if file.exists() else []), *measured])
                _write(file, merged)
        except OSError as error:
            raise ArgumentError(f"cannot write {path}: {error.strerror}") from error
        return len(merged)

    def merge(self, path: str | os.PathLike[str]) -> int:
        """Add the records of an exported file, all or none, and return how many there are."""
        records = read(path)
        if self.directory is None:
            raise ArgumentError("the cache is off, so records have no place\nSet TILEGEN_RECORDS.")
        try:
            for record in records:
                self._add(record)
        except OSError as error:
            raise ArgumentError(f"cannot write in {self.directory}: {error.strerror}") from error
        return len(records)

    def _path(self, key: dict[str, Any]) -> Path:
        assert self.directory
        name = re.sub(r"\W", "_", str(key.get("kernel")), flags=re.ASCII)[-60:]
        # With the version in the name, releases that share a directory leave each other's alone.
        return self.directory / f"{name}-{digest(key)}.v{VERSION}.json"

    def _add(self, record: Record) -> None:
        if self.directory is not None:
            with self._locked():
                path = self._path(record.key)
                _write(path, _merged([*_mend(path), record]))

    def _load(self, path: Path) -> list[Record]:
        try:
            records, fault = _parse(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            _warn(f"{path} cannot be read ({error.strerror})")
            return []
        if fault:
            try:
                with self._locked():
                    return _mend(path)
            except OSError:
                _warn(f"{path} {fault}")
        return records

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        assert self.directory
        self.directory.mkdir(parents=True, exist_ok=True)
        with open(self.directory / ".lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                # A process forked meanwhile would hold it until it ends.
                fcntl.flock(lock, fcntl.LOCK_UN)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """A lock that leaves no file in the user's folder."""
    while True:
        with open(path, "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(lock.fileno()), path.stat())
            except FileNotFoundError:
                continue
            # Otherwise the last holder removed this file, and others now wait for a new one.
            if is_current:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                    fcntl.flock(lock, fcntl.LOCK_UN)
                return


def _in_cache() -> Path | None:
    from tilegen.compiler import cache

    return folder / "tuning" if (folder := cache.directory()) else None


def _warn(message: str) -> None:
    warnings.warn(message, RecordWarning, stacklevel=3)


def _merged(records: Iterable[Record]) -> list[Record]:
    found: dict[tuple[str, str], Record] = {}
    for record in records:
        empty = Record(record.key, record.gpu)
        found.setdefault((digest(record.key), record.gpu), empty).absorb(record)
    return list(found.values())


def _mend(path: Path) -> list[Record]:
    """The sound records of a file. One with a fault is set aside whole, never overwritten."""
    if not path.exists():
        return []
    records, fault = _parse(path.read_bytes())
    if fault:
        kept = path.with_name(f"{path.name}.kept-{uuid.uuid4().hex[:8]}")
        # Readers take no lock, so the sound records must never be missing.
        shutil.copyfile(path, kept)
        if records:
            _write(path, records)
        else:
            path.unlink()
        _warn(f"{path} {fault}. It is kept as {kept.name}; what it lacks will be tuned again.")
    return records


def read(path: str | os.PathLike[str]) -> list[Record]:
    try:
        records, fault = _parse(Path(path).read_bytes())
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    if fault:
        raise ArgumentError(f"{path} {fault}\nNothing was changed. Export the records again.")
    return records


def _parse(data: bytes) -> tuple[list[Record], str]:
    """The records that are sound, and what is wrong with the file if anything is."""
    try:
        # Given bytes, `json` finds the encoding and skips a byte order mark.
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        return [], f"is damaged: it is not JSON ({error})"
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return [], "is not a file of tuning records"
    version, entries = document.get("version"), document.get("records")
    if type(version) is int and version > VERSION:
        return [], f"needs a newer tilegen: it has version {version}, and this one reads {VERSION}"
    if version != VERSION or not isinstance(entries, list):
        return [], "is damaged: its version or its list of records is missing"
    records, faults = [], []
    for number, entry in enumerate(entries, 1):
        try:
            records.append(_decode(entry))
        except (AttributeError, KeyError, TypeError, ValueError):
            faults.append(str(number))
    fault = f"is damaged or was edited: record {', '.join(faults)} does not match its checksum"
    return records, fault if faults else ""


def _decode(entry: Any) -> Record:
    fields = {name: value for name, value in entry.items() if name != "checksum"}
    if entry["checksum"] != digest(fields):
        raise ValueError
    record = Record(**fields)
    for name, trial in fields["trials"].items():
        tuples: dict[str, Any] = {
            "times_ms": tuple(map(float, trial["times_ms"])),
            "sketches": tuple(map(tuple, trial["sketches"])),
        }
        record.trials[name] = Trial(**trial | tuples)
        if trial["status"] not in STATUSES:
            raise ValueError
    return record


def _write(path: Path, records: list[Record]) -> None:
    entries = list(map(asdict, records))
    for entry in entries:
        for trial in entry["trials"].values():
            del trial["bound_ms"]
        entry["checksum"] = digest(entry)
    document = {"format": FORMAT, "version": VERSION, "records": entries}
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
