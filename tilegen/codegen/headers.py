"""The files that an author's CUDA text may include, so that caches notice when one changes.

Every `#include` counts, whatever `#if` it stands under, and so does every place where it is looked
for: a new file there could hide the one that was found.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilegen.toolkit import nvrtc

_GAP = rb"(?:[ \t\f\v]|/\*(?s:.*?)\*/)*"
_INCLUDE = re.compile(
    rb"(?:(?:^|\xef\xbb\xbf|\*/|\r)[ \t\f\v]*(?:#|%:)" + _GAP + rb"(?:include(?:_next)?|embed)\b"
    rb"|__has_include(?:_next)?" + _GAP + rb"\()" + _GAP + rb'(?:"([^"\n]*)"|<([^>\n]*)>)?',
    re.MULTILINE,
)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class Headers:
    #: Each place where a header may be, with what is there.
    files: tuple[tuple[str, bytes | None], ...] = ()
    #: Headers of NVIDIA's packages, with their sizes. They change only with those packages.
    installed: tuple[tuple[str, int], ...] = ()
    #: False if a macro gives a header's name. Then nothing may be reused.
    are_known: bool = True

    def are_current(self) -> bool:
        return self.are_known and all(_read(path) == text for path, text in self.files)

    def digest(self) -> str:
        found = [(path, text) for path, text in self.files if text is not None]
        return hashlib.sha256(ascii((found, self.installed)).encode()).hexdigest()


def _values(flags: Sequence[str], short: str, long: str) -> Iterator[str]:
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        if flag in (short, long):
            yield following
        elif found := re.match(rf"(?:{long}=|{short}=?)(.+)", flag, re.DOTALL):
            yield found[1]


def _included(text: bytes) -> list[str | None]:
    joined = re.sub(rb"\\\r?\n", b"", text)
    return [os.fsdecode(quoted or angled) or None for quoted, angled in _INCLUDE.findall(joined)]


def headers_of(texts: Iterable[str], flags: Sequence[str]) -> Headers:
    """What NVRTC may read for these texts. Relative paths are left so, and follow a `chdir`."""
    named = [name for text in texts for name in _included(text.encode(errors="surrogatepass"))]
    pending = [(name, "") for name in (*named, *_values(flags, "-include", "--pre-include"))]
    if not pending:
        return Headers()
    folders, packaged = list(_values(flags, "-I", "--include-path")), nvrtc.include_folders()
    files: dict[str, bytes | None] = {}
    installed: dict[str, int] = {}
    followed, are_known = set(), True
    while pending:
        name, beside = pending.pop()
        if name is None:
            are_known = False
            continue
        for path in (os.path.join(folder, name) for folder in (beside, "", *folders)):
            if path not in files:
                text = files[path] = _read(path)
                place = os.path.split(path)
                if text and (real := (os.path.realpath(place[0]), place[1])) not in followed:
                    followed.add(real)
                    pending += [(inner, place[0]) for inner in _included(text)]
        for folder in () if os.path.isabs(name) else packaged:
            if os.path.isfile(folder / name):
                installed[name] = os.path.getsize(folder / name)
    return Headers(tuple(files.items()), tuple(installed.items()), are_known)
