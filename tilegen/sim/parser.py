"""Parses PTX text into functions, declarations and statements (PTX ISA 4, 5 and 11)."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tilegen.errors import ArgumentError

Position: TypeAlias = tuple[int, int]
"""A `.file` number and a line of that file."""

TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    "pred": 1,
    "b128": 128,
    "f16": 16,
    "bf16": 16,
    "f32": 32,
    "tf32": 32,
    "f64": 64,
    "f16x2": 32,
    "bf16x2": 32,
    "u16x2": 32,
    "s16x2": 32,
    "f32x2": 64,
}
_MOST_PTX_BYTES = 32 << 20
_SPACES = ("reg", "param", "local", "shared", "global", "const")


class Address(NamedTuple):
    """`[base + offset]`, or `[base, {coordinates}]`."""

    base: str
    offset: int
    coordinates: tuple[str, ...]


Operand: TypeAlias = str | tuple[str, ...] | Address


class Statement(NamedTuple):
    """An instruction."""

    guard: str | None
    opcode: str
    operands: list[Operand]
    text: str
    line: int
    position: Position | None


class Variable(NamedTuple):
    """A declared name. `count` is its number of elements, or of registers for `%r<count>`."""

    space: str
    type: str
    name: str
    count_: int | None
    align: int
    values: tuple[str, ...]
    numbered: bool

    @property
    def size_bytes(self) -> int:
        return max(TYPE_BITS[self.type] // 8, 1) * (1 if self.count_ is None else self.count_)


@dataclass
class Scope:
    """A pair of braces. In `items`, a string is a label."""

    items: list[Statement | Scope | str] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    branch_targets: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]
    text: str
    first_line: int
    parsed: Scope | None = None

    @property
    def body(self) -> Scope:
        """Parsed on first use, since a module may hold many kernels."""
        if self.parsed is None:
            self.parsed = _parse_body(self.text, self.first_line)
        return self.parsed


@dataclass
class Module:
    target: str = ""
    files: dict[int, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)


def malformed(line: int, problem: str) -> ArgumentError:
    return ArgumentError(
        f"malformed PTX at line {line}: {problem[:300]}\nptxas gives a fuller diagnosis."
    )


def integer(text: str) -> int:
    """An integer literal; raises ValueError."""
    digits = text.replace(" ", "").rstrip("U")
    value = int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    if abs(value) >> 64:
        raise ValueError(f"{text} has more than 64 bits")
    return value


_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
_TOP = re.compile(
    r"""\s*(?:
      \.file\s+(?P<number>\d{1,9})\s+"(?P<file>[^"\n]*)"[^\n]*
    | \.target\s+(?P<target>\w+)[^\n]*
    | \.(?:version|address_size)\s+[\d.]+
    | \.section\s[^{}]*\{[^{}]*\}
    | \.pragma\s[^;]*;
    | (?:\.(?:visible|extern|weak|common)\s+)*
      (?:\.(?P<kind>entry|func)\b(?P<header>[^{;]*)(?P<end>[{;])
        |(?P<variable>\.(?:global|const|shared)\s[^;]*);)
    )""",
    re.X,
)
_HEADER = re.compile(r"\s*(?:\(([^()]*)\))?\s*([\w$]+)\s*(?:\(([^()]*)\))?([^()]*)")
_DECLARATOR = re.compile(r"\s*([\w$%]+)\s*(?:<(\d{1,9})>|((?:\[\d{0,12}\])+))?\s*")
_QUALIFIERS = re.compile(r"\s*(?:\.align\s+\d{1,6}\s*|\.\w+\s*)+")
_ITEM = re.compile(
    r"""(\s*)(?:
      \.loc\s+(\d{1,9})\s+(\d{1,9})\s+(\d+)(?:,[^\n]*?inlined_at\s+(\d{1,9})\s+(\d{1,9})\s+(\d+))?
    | ([{}])
    | ([\w$%]+)\s*:(?!:)
    | ([^;]*);
    )""",
    re.X,
)
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([a-z]\w*(?:\s*\.[\w:]+)*)(.*)", re.S)
_OPERAND = re.compile(
    r"\s*(\[[^\[\]]*\]|\{[^{}]*\}(?:\|[\w%]+)?|\([^()]*\)|[^,\[\]{}()]+)\s*(?:,|$)"
)


@lru_cache(maxsize=16)
def parse(ptx: str) -> Module:
    if len(ptx) > _MOST_PTX_BYTES:
        raise ArgumentError(
            f"the PTX has {len(ptx)} bytes, and the simulator's limit is {_MOST_PTX_BYTES}\n"
            "Unroll less, or compile fewer kernels into one module."
        )
    text = _COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), ptx).rstrip("\0 \t\r\n")
    module, at, line = Module(), 0, 1
    while at < len(text):
        match = _TOP.match(text, at)
        if match is None:
            rest = text[at:].lstrip()
            line += text.count("\n", at, len(text) - len(rest))
            raise malformed(line, f"expected a directive, not {rest[:60].splitlines()[0]!r}")
        end = match.end()
        line += text.count("\n", at, end)
        if match["file"] is not None:
            module.files[int(match["number"])] = match["file"]
        elif match["target"]:
            module.target = match["target"]
        elif match["variable"]:
            module.variables.update((v.name, v) for v in _variables(match["variable"], line))
        elif match["end"] == "{":
            close = _closing_brace(text, end, line)
            function = _function(match["kind"], match["header"], text[end:close], line)
            module.functions[function.name] = function
            line += function.text.count("\n")
            end = close + 1
        at = end
    if not module.target:
        raise malformed(1, "there is no .target directive")
    return module


def _closing_brace(text: str, start: int, line: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise malformed(line, "this function has no closing brace")


def _function(kind: str, header: str, body: str, line: int) -> Function:
    match = _HEADER.fullmatch(header)
    if match is None:
        raise malformed(line, f"cannot read the header {header.strip()!r}")
    results, parameters = (
        [v for part in (group or "").split(",") if part.strip() for v in _variables(part, line)]
        for group in (match[1], match[3])
    )
    directives = {
        name: tuple(int(n) for n in re.findall(r"\d{1,9}", numbers))
        for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", match[4])
    }
    return Function(match[2], kind == "entry", results, parameters, directives, body, line)


def _variables(text: str, line: int) -> list[Variable]:
    head, _, initial = text.partition("=")
    qualifiers = _QUALIFIERS.match(head)
    words = qualifiers[0].replace(".", " ").split() if qualifiers else [""]
    types = [word for word in words if word in TYPE_BITS]
    if qualifiers is None or words[0] not in _SPACES or len(types) != 1:
        raise malformed(line, f"cannot read the declaration {text.strip()!r}")
    width = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    # After .ptr, .align describes what is pointed at.
    own = words[: words.index("ptr")] if "ptr" in words else words
    align = max([TYPE_BITS[types[0]] // 8 * width, 1, *(int(w) for w in own if w.isdigit())])
    values = tuple(re.findall(r"[^\s,{}]+", initial))
    variables = []
    for part in head[qualifiers.end() :].split(","):
        match = _DECLARATOR.fullmatch(part)
        if match is None:
            raise malformed(line, f"cannot read the declaration {text.strip()!r}")
        count = int(match[2]) if match[2] else width if width > 1 else None
        for extent in re.findall(r"\[(\d*)\]", match[3] or ""):
            count = (1 if count is None else count) * int(extent or len(values))
        variables.append(
            Variable(words[0], types[0], match[1], count, align, values, bool(match[2]))
        )
    return variables


def _parse_body(text: str, line: int) -> Scope:
    scopes = [Scope()]
    position: Position | None = None
    outermost: dict[tuple[str, ...], tuple[str, ...]] = {}
    at, text = 0, text.rstrip()
    while at < len(text):
        match = _ITEM.match(text, at)
        if match is None:
            raise malformed(line, f"a semicolon is missing after {text[at:].strip()[:60]!r}")
        at, scope = match.end(), scopes[-1]
        line += match[1].count("\n")
        if match[2]:
            here, caller = match.group(2, 3, 4), match.group(5, 6, 7)
            outer = outermost[here] = outermost.get(caller, caller) if caller[0] else here
            if int(outer[1]):  # Line 0 marks code that belongs to no line.
                position = int(outer[0]), int(outer[1])
        elif match[8] == "{":
            scopes.append(Scope())
            scope.items.append(scopes[-1])
        elif match[8]:
            if len(scopes) == 1:
                raise malformed(line, "this brace closes nothing")
            scopes.pop()
        elif match[9]:
            scope.items.append(match[9])
        elif match[10]:
            _parse_statement(match[10], scope, line, position)
            line += match[10].count("\n")
    return scopes[0]


def _parse_statement(text: str, scope: Scope, line: int, position: Position | None) -> None:
    if text.startswith(".branchtargets") and scope.items and isinstance(scope.items[-1], str):
        scope.branch_targets[scope.items[-1]] = text.replace(",", " ").split()[1:]
    elif text[0] == ".":
        if not text.startswith((".pragma", ".callprototype", ".calltargets")):
            scope.variables += _variables(text, line)
    else:
        match = _INSTRUCTION.match(text)
        try:
            if match is None:
                raise ValueError(text)
            operands = _operands(match[3].strip())
        except ValueError:
            raise malformed(line, f"cannot read {' '.join(text.split())!r}") from None
        opcode = "".join(match[2].split())
        scope.items.append(Statement(match[1], opcode, operands, text, line, position))


def _operands(text: str) -> list[Operand]:
    operands: list[Operand] = []
    if "[" not in text and "{" not in text and "(" not in text:
        return [*_names(text)]
    at = 0
    while at < len(text):
        match = _OPERAND.match(text, at)
        if match is None:
            raise ValueError(text)
        at, part = match.end(), match[1]
        if part[0] == "[":
            head, _, coordinates = part[1:-1].partition(",")
            base, _, offset = head.partition("+")
            names = _names(coordinates.strip().strip("{}"))
            operands.append(Address(base.strip(), integer(offset.strip() or "0"), names))
        else:
            operands.append(_names(part[1:-1]) if part[0] in "{(" else part.strip())
    return operands


def _names(text: str) -> tuple[str, ...]:
    compact = "".join(text.split())
    return tuple(compact.split(",")) if compact else ()
