"""`try` and `with` around run-time code.

The device has no exceptions, and its `break` and `continue` run no clean-up. So a handler or a
clean-up that Python would run on some paths only is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegen.errors import Span
from tilegen.language.rewriting.mutation import is_inert
from tilegen.language.tiles.copies import assign_slice
from tilegen.language.tracing.tracer import ACTIVE, FloatDivisionError, Tracer, forbid, here

#: Nearly any kernel could raise these, so `except Exception` is not taken to be meant for them.
_ONLY_BY_NAME = (IndexError, FloatDivisionError)
_CAUSES = {
    ZeroDivisionError: "a run-time division",
    FloatDivisionError: "a run-time division",
    AssertionError: "a run-time assertion",
    IndexError: "an access to a tensor",
}


class Exit:
    """The checks on one `try` or `with` statement. Rewritten code calls a method at each part."""

    def __init__(self) -> None:
        # A macro may be called outside any trace, where there is nothing to check.
        self.tracer = ACTIVE.get() or Tracer("", assign_slice)
        self.open = tuple(self.tracer.frames)
        self.jumps = [frame.jump for frame in self.open]
        self.risks = dict(self.tracer.risks)
        self.span = here()

    def tried(self, *handlers: Callable[[], Any]) -> None:
        """After the body: refuse a handler for an exception that only run-time values raise."""
        risks = [kind for kind, n in self.tracer.risks.items() if n != self.risks.get(kind)]
        for handler in handlers if risks else ():
            caught = handler()
            for wanted in caught if isinstance(caught, tuple) else [caught]:
                for risk in risks:
                    is_broad = wanted in (Exception, BaseException)
                    if issubclass(risk, wanted) and not (is_broad and risk in _ONLY_BY_NAME):
                        forbid(
                            f"this would catch the exception of {_CAUSES[risk]}",
                            "The device raises no exceptions. Test for the case with `if`.",
                            span=self.span,
                        )

    def caught(self) -> None:
        if len(self.tracer.frames) > len(self.open):
            forbid(
                f"an exception leaves the block of {self.tracer.frames[-1].span}, and is caught",
                "The device decides whether that block runs. Catch the exception inside it.",
                span=self.span,
            )

    def cleaning(self) -> None:
        self.effects = self.tracer.effects

    def cleaned(self, jumps_itself: bool = False) -> None:
        jumps: list[Span | None] = [
            frame.jump[1]
            for frame, before in zip(self.open, self.jumps, strict=True)
            if frame.jump != before
        ]
        if jumps and (jumps_itself or self.tracer.effects != self.effects):
            forbid(
                f"this jump in a run-time loop would skip the clean-up of {self.span}",
                "Put the rest of the body under `if`, or repeat the clean-up before the jump.",
                span=jumps[-1],
            )


def _mutations() -> Any:
    return getattr(ACTIVE.get(), "objects", None)


class Managed:
    """A context manager whose exit is checked."""

    def __init__(self, manager: Any) -> None:
        if not hasattr(type(manager), "__enter__") or not hasattr(type(manager), "__exit__"):
            raise TypeError(f"{type(manager).__name__!r} object is not a context manager")
        self.manager, self.exit = manager, Exit()

    def __enter__(self) -> Any:
        self.mentions = getattr(_mutations(), "count", 0)
        return type(self.manager).__enter__(self.manager)

    def __exit__(self, *exception: Any) -> Any:
        self.exit.cleaning()
        if _mutations() and not is_inert(self.manager):
            _mutations().settle(self.mentions)
        suppressed = type(self.manager).__exit__(self.manager, *exception)
        if exception[0] is None:
            self.exit.cleaned()
        elif suppressed:
            self.exit.caught()
        # This is how `contextlib.suppress` keeps its arguments.
        self.exit.tried(lambda: getattr(self.manager, "__dict__", {}).get("_exceptions", ()))
        return suppressed
