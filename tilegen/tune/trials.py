"""What is known about one candidate, and how the candidates of a search are ordered."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from typing import Any

from tilegen.errors import Error, printable

#: Ran on a GPU and gave the right answer; ran in the simulator; was compiled and no more.
TIMED, SIMULATED, COMPILED = "timed", "simulated", "compiled"
#: It was ranked too low or time ran out; another candidate has the very same binary.
UNTRIED, DUPLICATE = "untried", "duplicate"
TOO_LARGE, NOT_COMPILED, WRONG = "does not fit", "does not compile", "wrong"
FAULTED, CRASHED, TIMED_OUT = "faulted", "crashed", "timed out"
GOOD = (TIMED, SIMULATED, COMPILED)
FAILURES = (WRONG, FAULTED, CRASHED, TIMED_OUT, NOT_COMPILED, TOO_LARGE)
STATUSES = (*GOOD, UNTRIED, DUPLICATE, *FAILURES)


@dataclass(frozen=True)
class Trial:
    """One candidate's outcome. Every field is plain JSON, so that it can be recorded."""

    config: dict[str, Any]
    status: str
    #: The schedule's options that the search added to `config`.
    schedule: dict[str, Any] = field(default_factory=dict)
    reason: str = ""
    #: The timing model's estimate; or `bound_ms`, if the model gave none.
    estimate_ms: float | None = None
    #: One time for each round of halving that it took part in.
    times_ms: tuple[float, ...] = ()
    #: Tells apart trials that ran on other arguments, and so cannot be compared.
    signature: str = field(default="", repr=False)
    #: Elements of the results that are NaN, infinite or were never written.
    holes: int = field(default=0, repr=False)
    #: For each result, a few numbers whose distance to another's follows that of the results.
    sketches: tuple[tuple[float, ...], ...] = field(default=(), repr=False)
    #: The first cut's lower bound. It is quickly worked out again, and so is not recorded.
    bound_ms: float | None = field(default=None, compare=False)

    @property
    def ms(self) -> float | None:
        """The most careful measurement, if there is one."""
        return self.times_ms[-1] if self.times_ms else None

    @property
    def label(self) -> str:
        items = {**self.config, **self.config.get("pass_configs", {}), **self.schedule}
        items.pop("pass_configs", None)
        text = " ".join(f"{name}={value}" for name, value in items.items())
        return printable(text) or "(defaults)"

    @property
    def rank(self) -> tuple[float, ...]:
        estimate = math.inf if self.estimate_ms is None else self.estimate_ms
        return STATUSES.index(self.status), -len(self.times_ms), self.ms or 0, estimate


class TuningError(Error):
    """No candidate works. `trials` holds each one's cause."""

    trials: Sequence[Trial] = ()


def all_failed(name: str, trials: Iterable[Trial]) -> TuningError:
    failures = sorted((t for t in trials if t.status in FAILURES), key=lambda trial: trial.rank)
    causes: dict[str, list[str]] = {}
    for trial in failures:
        causes.setdefault(f"{trial.status}: {trial.reason}", []).append(trial.label)
    lines = [f"none of the {len(failures)} candidates for {name} works"]
    for cause, labels in causes.items():
        lines += [*labels, *(f"    {line}" for line in cause.splitlines())]
    error = TuningError("\n".join(lines))
    error.trials = failures
    return error


def vote(trials: Mapping[str, Trial], rtol: float, atol: float) -> dict[str, Trial]:
    """Without a reference, mark as wrong the candidates that disagree with the others.

    Those are the ones that leave more holes than another, or differ from a majority's result.
    """
    judged = dict(trials)
    for signature in {trial.signature for trial in trials.values() if trial.sketches}:
        peers = {k: t for k, t in trials.items() if t.sketches and t.signature == signature}
        fewest = min(trial.holes for trial in peers.values())
        whole = [trial for trial in peers.values() if trial.holes == fewest]
        camps = [[other for other in whole if _agree(one, other, rtol, atol)] for one in whole]
        camp = max(camps, key=len)
        for key, trial in peers.items():
            if trial.holes > fewest:
                reason = (
                    f"it leaves {trial.holes} elements unwritten or not finite, and another "
                    f"candidate {fewest}"
                )
            elif 2 * len(camp) > len(whole) and trial not in camp:
                reason = f"its result is not the one that {len(camp)} other candidates agree on"
            else:
                continue
            judged[key] = replace(trial, status=WRONG, reason=reason, times_ms=())
    return judged


def _agree(one: Trial, other: Trial, rtol: float, atol: float) -> bool:
    return len(one.sketches) == len(other.sketches) and all(
        math.dist(a, b) <= atol + rtol * math.hypot(*a)
        for a, b in zip(one.sketches, other.sketches, strict=True)
    )


def describe(value: Any) -> Any:
    """A value as JSON that is the same in every process: no addresses, and no order of a set."""
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(describe, value))
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=repr)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return describe(value.item())
    if isinstance(value, str):
        return str(value)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if is_dataclass(value):
        return {f.name: describe(getattr(value, f.name)) for f in fields(value) if f.repr}
    return type(value).__qualname__ if " at 0x" in (text := str(value)) else text


def digest(value: Any) -> str:
    """Of JSON, whatever its spacing, its order of keys, and its spelling of 1.0."""
    plain = json.loads(json.dumps(value), parse_float=_number)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:24]


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
