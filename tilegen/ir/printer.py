"""The IR as text: for people, and as the key under which a compiled function is cached.

So it is complete. Fields are found by reflection, and one is left out only if it has its default
value; floats are exact; two things of one name get different suffixes, in order of appearance.
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections import Counter
from typing import Any

from tvm import tirx

from tilegen.errors import Span
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.walk import walk
from tilegen.layout import Layout
from tilegen.schedule import Schedule

#: Each operator with its precedence, which is Python's.
_INFIX = {
    tirx.Or: ("or", 1),
    tirx.And: ("and", 2),
    tirx.EQ: ("==", 4),
    tirx.NE: ("!=", 4),
    tirx.LT: ("<", 4),
    tirx.LE: ("<=", 4),
    tirx.GT: (">", 4),
    tirx.GE: (">=", 4),
    tirx.BitwiseOr: ("|", 5),
    tirx.BitwiseXor: ("^", 6),
    tirx.BitwiseAnd: ("&", 7),
    tirx.LShift: ("<<", 8),
    tirx.RShift: (">>", 8),
    tirx.Add: ("+", 9),
    tirx.Sub: ("-", 9),
    tirx.Mul: ("*", 10),
    tirx.Div: ("/", 10),
    tirx.FloorDiv: ("//", 10),
    tirx.FloorMod: ("%", 10),
}
_PREFIX = {
    tirx.Min: ("min", "a", "b"),
    tirx.Max: ("max", "a", "b"),
    tirx.Mod: ("truncmod", "a", "b"),
    tirx.Not: ("not", "a"),
    tirx.BitwiseNot: ("invert", "a"),
    tirx.Select: ("select", "condition", "true_value", "false_value"),
}


def _fields(node: Any) -> list[tuple[str, Any]]:
    """The names of a dataclass's fields with their defaults."""
    fields = dataclasses.fields(node)
    return [(f.name, f.default) for f in fields if f.init and f.name not in ("span", "made_by")]


def _is_block(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], ir.Stmt | ir.Kernel)


def file_label(file: str) -> str:
    """A file's name in the characters that C and PTX take between quotes as they are."""
    return re.sub(r'[^ -~]|["\\?*]', "_", os.path.basename(file)) or "_"


def file_labels(function: ir.Function) -> dict[str, str]:
    """What line information calls each of a function's files. No two have one label."""
    nodes: list[Any] = [
        node for kernel in function.kernels for node in (kernel, *walk(kernel.body))
    ]
    labels: dict[str, str] = {}
    for node in (*nodes, function, *function.buffers):
        if node.span and node.span.file not in labels:
            label = file_label(node.span.file)
            while label in labels.values():
                label += "'"
            labels[node.span.file] = label
    return labels


class Printer:
    """`tilegen.passes.printer` extends this to the statements that the passes add."""

    def __init__(self, spans: bool, labels: dict[str, str]) -> None:
        self.spans, self.labels = spans, labels
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}
        self.uses: Counter[str] = Counter()
        self.undeclared: list[ir.Buffer] = []

    def name(self, thing: Any) -> str:
        """A variable shows its type where it first appears, unless that is int32."""
        if thing in self.names:
            return self.names[thing]
        name = str(thing.name)
        name = name if name.isidentifier() else repr(name)
        self.uses[name] += 1
        name = self.names[thing] = name + (f".{self.uses[name]}" if self.uses[name] > 1 else "")
        if isinstance(thing, ir.Buffer):
            self.undeclared.append(thing)
            return name
        return name if (dtype := ex.dtype_of(thing)) == "int32" else f"{name}:{dtype}"

    def expr(self, node: ex.Expr, outer: int = 0) -> str:
        kind = type(node)
        if kind in _INFIX:
            symbol, level = _INFIX[kind]
            text = (
                f"{self.expr(node.a, level + (level == 4))} {symbol} {self.expr(node.b, level + 1)}"
            )
            return f"({text})" if level < outer else text
        if isinstance(node, tirx.Var):
            return self.name(node)
        if kind in _PREFIX:
            name, *operands = _PREFIX[kind]
            return f"{name}({self.listed([getattr(node, operand) for operand in operands])})"
        if isinstance(node, ex.Load):
            return f"{self.name(ir.buffer_of(node))}[{self.listed(node.indices)}]"
        dtype = ex.dtype_of(node)
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            if dtype == "bool":
                return str(bool(node.value))
            text = repr(node.value)
            if text == "nan" and math.copysign(1, node.value) < 0:
                text = "-nan"
            plain = dtype in ("int32", "float32") and text[-1].isdigit()
            return text if plain else f"{dtype}({text})"
        if isinstance(node, tirx.Cast):
            return f"cast({self.expr(node.value)}, {dtype})"
        name, arguments = ex.called(node)
        return f"{name}.{dtype}({self.listed(arguments)})"

    def listed(self, values: Any) -> str:
        return ", ".join([self.value(value) for value in values])

    def region(self, region: ir.Region) -> str:
        if region.is_whole:
            return self.name(region.buffer)
        parts = [
            self.value(start) + (f" :+ {extent}" if extent != 1 else "")
            for start, extent in zip(region.starts, region.extents, strict=True)
        ]
        return f"{self.name(region.buffer)}[{', '.join(parts)}]"

    def value(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        if isinstance(value, ir.Buffer):
            return self.name(value)
        if isinstance(value, ir.Region):
            return self.region(value)
        if isinstance(value, tuple | list):
            return f"({self.listed(value)})"
        if isinstance(value, dict):
            return f"{{{self.listed(value.items())}}}"
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(self.value, value)))}}}"
        if isinstance(value, Layout):
            return f"<{value} over {value.shape}>"
        if isinstance(value, Schedule):
            return f"Schedule({self.fields(value, 'lines')})"
        if dataclasses.is_dataclass(value):
            return f"{type(value).__name__}({self.fields(value)})"
        return self.expr(value) if hasattr(value, "ty") else repr(value)

    def fields(self, node: Any, *shown: str) -> str:
        """The fields of a dataclass, but for defaults and those already `shown`."""
        parts = []
        for name, default in _fields(node):
            value = getattr(node, name)
            if name in shown:
                continue
            if default is dataclasses.MISSING:
                parts.append(f"{name}={self.value(value)}")
            elif (text := self.value(value)) != self.value(default):
                parts.append(f"{name}={text}")
        return ", ".join(parts)

    def head(self, node: Any) -> tuple[str, tuple[str, ...]]:
        """How a statement begins, and the fields which that shows."""
        kind = type(node)
        if kind is ir.Let:
            return f"let {self.name(node.var)} = {self.expr(node.value)}", ("var", "value")
        if kind is ir.Store:
            place = f"{self.name(node.buffer)}[{self.listed(node.indices)}]"
            return f"{place} = {self.expr(node.value)}", ("buffer", "indices", "value")
        if kind in (ir.If, ir.While):
            return f"{kind.__name__.lower()} {self.expr(node.condition)}", ("condition",)
        if kind is ir.For:
            return f"for {self.name(node.var)} < {self.value(node.extent)}", ("var", "extent")
        if kind is ir.Parallel:
            return f"parallel {self.listed(node.vars)} < {node.extents}", ("vars", "extents")
        if kind is ir.Intrinsic:
            return f"{node.name}({self.listed(node.args)})", ("name", "args")
        if kind is ir.Copy:
            return f"copy {self.region(node.src)} -> {self.region(node.dst)}", ("src", "dst")
        if isinstance(node, ir.Function):
            return f"function {node.name}{self.value(node.params)}", ("name", "params", "buffers")
        return kind.__name__.lower(), ()

    def comment(self, node: Any) -> str:
        """What follows a statement or a buffer's declaration on its line."""
        span: Span | None = node.span if self.spans else None
        if span and (label := self.labels.get(span.file)) and label != os.path.basename(span.file):
            return f"{span} as {label}"
        return str(span or "")

    def line(self, depth: int, text: str, node: Any = None) -> None:
        comment = node and self.comment(node)
        self.lines.append("  " * depth + text + (f"  # {comment}" if comment else ""))

    def declare(self, depth: int) -> None:
        while self.undeclared:
            buffer = self.undeclared.pop(0)
            text = (
                f"{buffer.scope} {self.names[buffer]}: {buffer.dtype}[{self.listed(buffer.shape)}]"
            )
            rest = self.fields(buffer, "name", "scope", "dtype", "shape")
            self.line(depth, f"{text} {rest}".rstrip(), buffer)

    def statement(self, node: Any, depth: int) -> None:
        head, shown = self.head(node)
        blocks = [n for n, _ in _fields(node) if n not in shown and _is_block(getattr(node, n))]
        text = f"{head} {self.fields(node, *shown, *blocks)}".rstrip()
        if not isinstance(node, ir.Function):
            self.declare(depth)
        self.line(depth, text, node)
        self.declare(depth + 1)
        for name in blocks:
            if name not in ("body", "then", "kernels"):
                self.line(depth, "else" if name == "otherwise" else name)
            for statement in getattr(node, name):
                self.statement(statement, depth + 1)


def show(node: Any, spans: bool = False) -> str:
    """The text of a function, kernel, statement, block, region or expression."""
    printer = Printer(spans, file_labels(node) if spans and isinstance(node, ir.Function) else {})
    statements = node if _is_block(node) else [node]
    if not isinstance(statements[0], ir.Function | ir.Kernel | ir.Stmt):
        return printer.value(node)
    for statement in statements:
        printer.statement(statement, 0)
    return "\n".join(printer.lines)
