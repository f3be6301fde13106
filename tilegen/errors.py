"""The exceptions and warnings that tilegen raises, and the source positions that they name."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass

__all__ = ["ArgumentError", "CompileError", "Error", "KernelError", "PerformanceWarning", "Span"]


def printable(text: str) -> str:
    """`text` on one line that UTF-8 and XML can hold: other characters become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Span:
    """A line of the author's source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{printable(os.path.basename(self.file))}:{self.line}"

    @property
    def text(self) -> str:
        """The line itself, or nothing if its file cannot be read."""
        return linecache.getline(self.file, self.line).strip()


class Error(Exception):
    """The base of every error that tilegen raises on purpose.

    The first line of `message` states the fault; later lines give values, rules and a remedy.
    With a `span`, the author's line is quoted between them.
    """

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message, span)
        self.message = message
        self.span = span

    def __str__(self) -> str:
        headline, *details = self.message.split("\n")
        lines = [f"{self.span}: {headline}" if self.span else headline]
        if self.span and self.span.text:
            lines.append(f"    {self.span.text}")
        return "\n".join([*lines, *(f"  {detail}" for detail in details)])


class CompileError(Error):
    """The program cannot be compiled as written."""


class ArgumentError(Error):
    """An argument is not what the kernel or function takes. Nothing has been written."""


class KernelError(Error):
    """A fault found while a kernel ran."""


class PerformanceWarning(UserWarning):
    """The kernel is right, but slower than its author would expect."""
