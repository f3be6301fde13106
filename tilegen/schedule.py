"""`Schedule`: who runs each operation of a pipelined loop, and when.

A schedule is plain, frozen data. It prints as the Python that makes it, so an author can paste one
from `kernel.schedules`, edit it, and give it to `T.Pipelined(schedule=)`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

from tilegen.errors import ArgumentError

#: One thread issues the TMA loads.
LOAD = "load"
#: One thread issues the tcgen05 MMAs.
MMA = "mma"
#: The threads that the author asked for.
COMPUTE = "compute"
#: A further warpgroup, for element-wise passes over tensor memory: a rescale, or a sum's way out.
ASSIST = "assist"
#: One thread issues the TMA additions whose tiles a loop of wgmmas has staged.
STORE = "store"
ROLES = (COMPUTE, ASSIST, LOAD, MMA, STORE)

_NOT_LISTS = (str, bytes, Mapping, set, frozenset)


class Role(NamedTuple):
    """Some of a block's warps, and the registers that each of their threads may use."""

    name: str
    warps: int
    registers: int


class Operation(NamedTuple):
    """A load, a product or a piece of element-wise work, named after what it writes.

    While its role works on trip `t` in stage 0, an operation of stage 1 works on trip `t - 1`.
    """

    name: str
    role: str
    stage: int = 0


@dataclass(frozen=True, repr=False)
class Schedule:
    """The roles and the pipeline of one loop. The compiler derives every barrier from it."""

    #: Each role runs its own in this order.
    operations: tuple[Operation, ...]
    #: If empty, the compiler shares out the registers.
    roles: tuple[Role, ...] = ()
    #: How many versions of a tile its ring holds. A loaded tile that is left out has the loop's
    #: `num_stages`, and any other has one.
    depths: tuple[tuple[str, int], ...] = ()
    #: Tiles that have the same address in shared or tensor memory, in the order in which a trip
    #: uses them.
    aliases: tuple[tuple[str, ...], ...] = ()
    #: Into how many slices of rows the tile is split. Each has a warpgroup of the compute role, and
    #: they take turns at the tensor cores.
    slices: int = 1
    #: Whether `mma.sync` takes its operands through registers, one step of K ahead.
    prefetch: bool = False
    #: Where the loop is, and then each operation, as `file:line`. They are only for the reader.
    lines: tuple[str, ...] = field(default=(), compare=False, repr=False)

    Role = Role
    Operation = Operation

    def __post_init__(self) -> None:
        """Lists and dictionaries will do for the tuples."""
        depths = self.depths.items() if isinstance(self.depths, Mapping) else self.depths
        parts: dict[str, Any] = {
            "operations": tuple(map(_operation, _items(self.operations, "operations"))),
            "roles": tuple(map(_role, _items(self.roles, "roles"))),
            "depths": tuple(sorted(dict(map(_depth, _items(depths, "depths"))).items())),
            "aliases": tuple(
                tuple(map(_text, _items(group, "a group of aliases")))
                for group in _items(self.aliases, "aliases")
            ),
            "slices": _count(self.slices, "slices", 1),
            "lines": tuple(map(_text, _items(self.lines, "lines"))),
        }
        if type(self.prefetch) is not bool:
            raise ArgumentError(f"prefetch is {self.prefetch!r}\nUse True or False.")
        if len({role.name for role in parts["roles"]}) < len(parts["roles"]):
            raise ArgumentError(f"a role is listed twice in {self.roles}\nList each once.")
        for name, value in parts.items():
            object.__setattr__(self, name, value)

    def moved(
        self,
        name: str,
        *,
        role: str | None = None,
        stage: int | None = None,
        before: str | None = None,
        after: str | None = None,
    ) -> Schedule:
        """A copy in which one operation has another role, stage or place in the order."""
        if before is not None and after is not None:
            raise ArgumentError("an operation has one place\nPass `before` or `after`, not both.")
        old, neighbour = self.operations[self._position(name)], before or after
        place = self._position(neighbour or name) + (after is not None)
        new = Operation(name, role or old.role, old.stage if stage is None else stage)
        operations = (*self.operations[:place], new, *self.operations[place:])
        kept = tuple(each for each in operations if each is not old)
        roles = self.roles if {op.role for op in kept} == self._working_roles else ()
        return replace(self, operations=kept, roles=roles, lines=())

    @property
    def _working_roles(self) -> set[str]:
        return {operation.role for operation in self.operations}

    def _position(self, name: str) -> int:
        names = [operation.name for operation in self.operations]
        if name not in names:
            raise ArgumentError(f"there is no operation {name!r}\nUse one of {', '.join(names)}.")
        return names.index(name)

    def __repr__(self) -> str:
        def comment(number: int) -> str:
            place = self.lines[number] if len(self.lines) == len(self.operations) + 1 else ""
            return f"  # {ascii(place)[1:-1]}" if place else ""

        rows = [repr(tuple(operation)) + "," for operation in self.operations]
        width = max(map(len, rows), default=0)
        lines = [f"Schedule({comment(0)}", "    operations=[  # name, role, stage"]
        lines += [f"        {row:<{width}}{comment(n)}".rstrip() for n, row in enumerate(rows, 1)]
        lines += ["    ],", f"    roles={list(map(tuple, self.roles))},  # name, warps, registers"]
        lines += [f"    depths={dict(self.depths)},", f"    aliases={list(self.aliases)},"]
        lines += [f"    slices={self.slices},", *["    prefetch=True,"] * self.prefetch]
        return "\n".join([*lines, ")"])


def _items(given: Any, what: str, *sizes: int) -> tuple[Any, ...]:
    """A list as a tuple. Text would fall apart into its letters, and a set has no order."""
    is_list = isinstance(given, Iterable) and not isinstance(given, _NOT_LISTS)
    items = tuple(given) if is_list else ()
    if not is_list or (sizes and len(items) not in sizes):
        raise ArgumentError(
            f"{given!r} cannot be {what}\nStart from one of `kernel.schedules`, and keep its form."
        )
    return items


def _text(given: Any) -> str:
    if not isinstance(given, str):
        raise ArgumentError(f"{given!r} cannot be a name in a schedule\nUse a string.")
    return str(given)


def _count(given: Any, what: str, least: int) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < least:
        raise ArgumentError(f"{what} is {given!r}\nUse a whole number from {least} up.")
    return int(given)


def _role_name(given: Any) -> str:
    if not isinstance(given, str) or given not in ROLES:
        raise ArgumentError(f"there is no role {given!r}\nUse one of {', '.join(ROLES)}.")
    return str(given)


def _operation(given: Any) -> Operation:
    name, role, stage = Operation(*_items(given, "an operation's name, role and stage", 2, 3))
    return Operation(_text(name), _role_name(role), _count(stage, f"the stage of {name!r}", 0))


def _role(given: Any) -> Role:
    name, warps, registers = _items(given, "a role's name, warps and registers", 3)
    return Role(
        _role_name(name),
        _count(warps, f"the number of warps of {name!r}", 1),
        _count(registers, f"the number of registers of {name!r}", 1),
    )


def _depth(given: Any) -> tuple[str, int]:
    tile, depth = _items(given, "a tile's name and depth", 2)
    return _text(tile), _count(depth, f"the depth of {tile!r}", 1)
