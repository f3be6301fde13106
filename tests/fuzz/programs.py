"""A random program as a tree of steps, its text, and how to make a failing one smaller."""

import re
from dataclasses import dataclass, replace

HEADER = """\
import tilegen.language as T
from tests.fuzz.comparison import compare


@T.prim_func
def program(
{parameters}
):
    with T.Kernel({blocks}, threads={threads}) as bx:
        tx = T.get_thread_binding()
{body}


TENSORS = {tensors}
SETTINGS = {settings}
if __name__ == "__main__":
    compare(program, TENSORS, **SETTINGS)
"""


@dataclass(frozen=True)
class Step:
    """Lines that stand or fall together. Without them a program stays valid, or fails to trace."""

    lines: tuple[str, ...]
    #: The body of the last line, if that opens a block; then that of its `else`.
    body: tuple["Step", ...] | None = None
    otherwise: tuple["Step", ...] = ()
    #: Lines for the top of the kernel.
    allocations: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    dynamic: bool = False

    def declaration(self):
        sizes = [f'T.dynamic("{self.name}_{axis}")' for axis in range(len(self.shape))]
        shape = f"[{', '.join(sizes)}]" if self.dynamic else self.shape
        return f'    {self.name}: T.Tensor({shape}, "{self.dtype}"),'


@dataclass(frozen=True)
class Program:
    blocks: int
    threads: int
    tensors: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    #: The keywords of `compare`.
    settings: dict

    def __repr__(self):
        return f"<a program for {self.settings['target']}>"

    def source(self):
        body = "\n".join(_indent([*_allocations(self.steps), *render(self.steps)], 2))
        used = set(re.findall(r"\w+", body)) | {"Table"}
        tensors = [tensor for tensor in self.tensors if tensor.name in used]
        return HEADER.format(
            parameters="\n".join(tensor.declaration() for tensor in tensors),
            blocks=self.blocks,
            threads=self.threads,
            body=body,
            tensors={tensor.name: (tensor.shape, tensor.dtype) for tensor in tensors},
            settings=self.settings,
        )

    def smallest(self, still_fails):
        """Drops steps, last first, for as long as `still_fails(program)` holds."""
        program, position = self, 0
        while position < len(options := list(_removals(program.steps))):
            candidate = replace(program, steps=options[position])
            if still_fails(candidate):
                program = candidate
            else:
                position += 1
        return program


def _indent(lines, levels=1):
    return ["    " * levels + line for line in lines]


def render(steps):
    for step in steps:
        yield from step.lines
        if step.body is not None:
            yield from _indent(list(render(step.body)) or ["pass"])
        if step.otherwise:
            yield "else:"
            yield from _indent(render(step.otherwise))


def _allocations(steps):
    for step in steps:
        yield from step.allocations
        yield from _allocations((*(step.body or ()), *step.otherwise))


def _removals(steps):
    """Every tuple of steps that lacks one step of these, at any depth."""
    for index, step in reversed(list(enumerate(steps))):
        before, after = steps[:index], steps[index + 1 :]
        yield (*before, *after)
        for part in ("otherwise", "body"):
            for rest in _removals(getattr(step, part) or ()):
                yield (*before, replace(step, **{part: rest}), *after)
