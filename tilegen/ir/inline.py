"""A statement of PTX text, which the author's inline PTX and most primitives trace to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilegen.ir.effects import Access, operands
from tilegen.ir.nodes import Block, Intrinsic, Region
from tilegen.ir.walk import walk


@dataclass(frozen=True, eq=False, kw_only=True)
class InlinePtx(Intrinsic):
    """`$n` in `code` is argument n. `name` says how the passes must treat it.

    An expression is a register. So is an element of a private array; any other region is its first
    element's address. It does not run if an atomic operand lies outside its tensor.
    """

    code: str
    #: A letter of `Signature.roles` for each argument.
    roles: str
    #: What the author called it, and the targets that have it, lowest first.
    what: str
    targets: tuple[str, ...]


@operands.register
def _(stmt: InlinePtx) -> Iterator[Access]:
    for arg, role in zip(stmt.args, stmt.roles, strict=True):
        if isinstance(arg, Region) and role != "b":
            yield Access(arg, role != "w", role != "r", atomic=role == "a")


def is_dependent(body: Block) -> bool:
    """Whether the kernel waits for earlier grids itself, and so may be launched early."""
    return any(isinstance(s, InlinePtx) and "griddepcontrol.wait" in s.code for s in walk(body))
