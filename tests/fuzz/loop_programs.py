"""The text of a program whose pipelined loops take their schedules from an argument."""

import re
import textwrap
from dataclasses import dataclass

from tests.fuzz.programs import Program, Step, render

TEMPLATE = """\
import tilegen.language as T

TENSORS = {tensors}
SETTINGS = {settings}


def build(schedules):
    @T.prim_func
    def program(
{parameters}
        trips: T.int32,
    ):
        with T.Kernel({blocks}, threads={threads}) as bx:
{body}

    return program
"""


@dataclass(frozen=True)
class Tile:
    name: str
    shape: tuple[int, ...]
    scope: str
    dtype: str

    def __str__(self):
        return self.name

    def allocation(self):
        return f'{self} = T.alloc_{self.scope}({self.shape}, "{self.dtype}")'


@dataclass(frozen=True)
class Statement(Step):
    #: The tile that it writes whole without reading it, if any.
    defines: str = ""


@dataclass(frozen=True, repr=False)
class LoopProgram(Program):
    """Its statements may be dropped or moved: a tile that could be read unwritten is filled."""

    tiles: tuple[Tile, ...] = ()

    def source(self):
        lines = list(render(self.steps))
        used, unwritten = _words(lines), set(_read_first(self.steps, set()))
        tiles = [tile for tile in self.tiles if tile.name in used]
        top = [tile.allocation() for tile in tiles]
        top += ['count = T.alloc_var("int32", init=1)'] * ("count" in used)
        top += [f"T.fill({tile}, 1)" for tile in tiles if tile.name in unwritten]
        tensors = [tensor for tensor in self.tensors if tensor.name in used]
        return TEMPLATE.format(
            parameters="\n".join(f"    {tensor.declaration()}" for tensor in tensors),
            blocks=self.blocks,
            threads=self.threads,
            body=textwrap.indent("\n".join([*top, *lines] or ["pass"]), " " * 12),
            tensors={tensor.name: (tensor.shape, tensor.dtype) for tensor in tensors},
            settings=self.settings,
        )


def _words(lines):
    return set(re.findall(r"\w+", " ".join(lines)))


def _read_first(steps, written):
    """The names that some path may read before it writes them."""
    for step in steps:
        written = written | {getattr(step, "defines", "")}
        yield from _words(step.lines) - written
        yield from _read_first(step.body or (), written)
        yield from _read_first(step.otherwise, written)
