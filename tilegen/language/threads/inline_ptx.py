"""Inline PTX with typed operands, on which the other primitives are built."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tilegen.hardware.targets import TARGETS, find_target
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.ir.inline import InlinePtx
from tilegen.language.constructs.allocation import allocate
from tilegen.language.constructs.buffers import Box, Buffer, Pointer, one_barrier, region_in
from tilegen.language.threads.extern import pointed_at
from tilegen.language.tracing.indices import as_list, integer
from tilegen.language.tracing.tracer import current_kernel, on_device, refuse
from tilegen.language.tracing.values import Value, convert, expression, named
from tilegen.layout import Layout

_SCOPES = ("cta", "cluster", "gpu", "sys")
_NUMBERED = re.compile(r"\$(\d+)")


@dataclass(frozen=True, eq=False)
class Place:
    """An operand that is memory rather than a value. `role` says whether it is read or written."""

    region: ir.Region
    #: "r" read, "w" written, "x" both, "a" atomic, "b" an mbarrier; see `Signature.roles`.
    role: str


def since(capability: int) -> tuple[str, ...]:
    """The targets from a compute capability on: `since(90)` is Hopper and later."""
    return tuple(name for name, target in TARGETS.items() if target.capability >= capability)


def one_of(choice: Any, options: Collection[Any], what: str) -> Any:
    if isinstance(choice, Value | list) or choice not in options:
        refuse(f"{what} cannot be {choice!r}", f"Use one of {', '.join(map(str, options))}.")
    return choice


def scope_targets(scope: str, what: str) -> tuple[str, ...]:
    return since(90 if one_of(scope, _SCOPES, f"the scope of {what}") == "cluster" else 80)


def s32(value: Any, what: str) -> Value:
    """An integer argument as a 32-bit operand."""
    return convert(integer(value, what), "int32")


def place(operand: Any, role: str, what: str, *scopes: str) -> Place:
    """A memory operand. A shared tile whose address is taken is row-major, unless annotated."""
    operand = pointed_at(operand, what)
    if operand.buffer.scope() == "barrier" and not scopes:
        return barrier(operand, what)
    region = region_in(operand, what, *(scopes or ("global", "shared", "local")))
    tile = region.buffer.root
    if tile.scope == "shared" and (role != "a" or region.shape):
        current_kernel(what).layouts.setdefault(tile, Layout.dense(tile.whole().extents))
    return Place(region, role)


def barrier(operand: Any, what: str) -> Place:
    return Place(one_barrier(operand, what), "b")


def ptx_in(operand: Any) -> Place:
    """Memory that inline PTX reads, passed as its first element's address."""
    return place(operand, "r", "the argument of T.ptx_in")


def ptx_out(operand: Any) -> Place:
    """Memory that inline PTX writes; or registers, if it is part of a private array."""
    return place(operand, "w", "the argument of T.ptx_out")


def ptx_inout(operand: Any) -> Place:
    """Memory, or registers, that inline PTX reads and writes."""
    return place(operand, "x", "the argument of T.ptx_inout")


class _Operands:
    """The statement's arguments, and the text that stands for each of the author's operands."""

    def __init__(self) -> None:
        self.args: list[ex.Expr | ir.Region] = []
        self.roles = ""

    def _add(self, arg: ex.Expr | ir.Region, role: str) -> str:
        self.args.append(arg)
        self.roles += role
        return f"${len(self.args) - 1}"

    def text(self, operand: Any) -> str:
        if type(operand) is int:
            return str(operand)
        if isinstance(operand, list | tuple):
            return f"{{{', '.join(map(self.text, operand))}}}"
        if isinstance(operand, Buffer | Box | Pointer):
            operand = place(operand, "x", "an operand of inline PTX")
        if not isinstance(operand, Place):
            return self._add(expression(operand), "e")
        if operand.region.buffer.scope != "local":
            return self._add(operand.region, operand.role)
        return self._registers(operand.region, operand.role)

    def _registers(self, region: ir.Region, role: str) -> str:
        names = []
        for offsets in product(*map(range, region.extents)):
            at = tuple(start + offset for start, offset in zip(region.starts, offsets, strict=True))
            one = ir.Region(region.buffer, at, (1,) * len(at))
            read = role == "r"
            names.append(self._add(region.buffer.load(at) if read else one, "e" if read else role))
        return f"{{{', '.join(names)}}}" if region.shape else names[0]


def instruction(
    what: str,
    code: str,
    *operands: Any,
    returns: Sequence[object] = (),
    kind: str = "instruction",
    targets: tuple[str, ...] = since(0),
) -> list[Value]:
    """Emit `code`, in which `$0`, `$1`... are the results and then the operands."""
    tracer, collected = on_device(what), _Operands()
    results = [allocate((1,), dtype, "local", "result") for dtype in returns]
    texts = [collected.text(each) for each in (*(ptx_out(r[0]) for r in results), *operands)]

    if (last := max(map(int, _NUMBERED.findall(code)), default=-1)) >= len(texts):
        refuse(
            f"{what} names ${last}, but has {len(texts)} results and operands",
            "They count from $0, and the results come first.",
        )
    code = _NUMBERED.sub(lambda number: texts[int(number[1])], code)
    args, roles = tuple(collected.args), collected.roles
    tracer.emit(InlinePtx(kind, args, code=code, roles=roles, what=what, targets=targets))
    return [named("result", result.load([0])) for result in results]


def handshake(what: str, code: str, *operands: Any, lowest: int = 90, **options: Any) -> Any:
    """An instruction that signals or waits for other threads, as `T.ptx(signals=True)`."""
    values = instruction(what, code, *operands, kind="handshake", targets=since(lowest), **options)
    return values[0] if values else None


def intrinsic(name: str, *arguments: Any, result: str | None = None) -> Any:
    """Emit an `ir.Intrinsic`, an operation that the passes understand. `result` is a dtype."""
    tracer = on_device(name.replace("_", " "))
    operands = tuple(a if isinstance(a, ir.Region | str) else expression(a) for a in arguments)
    var = ex.variable(tracer.target_name(name), result) if result else None
    tracer.emit(ir.Intrinsic(name, operands, var))
    return Value(var, tracer.frames[-1]) if result else None


def ptx(
    code: str, *operands: Any, returns: Any = None, target: Any = None, signals: bool = False
) -> Any:
    """Run PTX text in each thread. It gives a value of the dtype `returns`, or a list of them.

    `target` is the lowest one that has the instructions, or a list of all that do. Pass `signals`
    if the text signals or waits for other threads: the compiler then keeps your schedule as it is.
    """
    if not isinstance(code, str):
        refuse(f"T.ptx takes PTX text, not {code!r}", 'Write T.ptx("brev.b32 $0, $1", x, ...).')
    text = " ".join(re.sub(r"//.*|/\*(?s:.*?)\*/", " ", code).split()).rstrip("; ")
    if not text or re.search(r'[^ -~]|["\\]', text) or text.count("{") != text.count("}"):
        refuse(
            f"T.ptx cannot take the text {code!r:.60}",
            "It is ASCII, with balanced braces and no quotes or backslashes.",
        )
    if isinstance(target, list | tuple) and target:
        chosen = {find_target(each).name for each in target}
        targets = tuple(name for name in TARGETS if name in chosen)
    else:
        targets = since(find_target(target).capability if target else 0)
    kind = "bulk" if ".async.bulk" in text else "handshake" if signals else "ptx"
    types = [] if returns is None else as_list(returns)
    values = instruction(
        "this inline PTX", text, *operands, returns=types, kind=kind, targets=targets
    )
    return values if isinstance(returns, list | tuple) else values[0] if values else None
