"""What the tuner reads from a traced function's signature: its tensors and its sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilegen.ir import nodes as ir
from tilegen.ir.effects import accesses, reads, writes
from tilegen.ir.expr import constant, dtype_of, variables_in
from tilegen.ir.printer import show
from tilegen.ir.walk import walk

#: An argument, its axis unless it is a scalar, and the name of the size that it gives.
Axis = tuple[int, int | None, str]


class Parameters:
    """What a call passes: all the parameters but `outputs`."""

    def __init__(self, function: ir.Function, outputs: Sequence[int]) -> None:
        self._function = function
        self._passed = [p for index, p in enumerate(function.params) if index not in outputs]
        self._tensors = [p for p in self._passed if isinstance(p, ir.Buffer)]
        self.names: list[str] = [parameter.name for parameter in self._passed]

    def describe(self) -> list[str]:
        return [
            f"{p.name}: {p.dtype}[{', '.join(map(show, p.shape))}]"
            if isinstance(p, ir.Buffer)
            else f"{p.name}: {dtype_of(p)}"
            for p in self._function.params
        ]

    def dynamic_axes(self) -> list[Axis]:
        """Where a call gives a run-time size: the argument, its axis if it has one, and a name."""
        found: list[Axis] = []
        for index, parameter in enumerate(self._passed):
            if isinstance(parameter, ir.Buffer):
                sizes = enumerate(parameter.shape)
                found += [(index, axis, show(n)) for axis, n in sizes if constant(n) is None]
            elif "float" not in dtype_of(parameter):
                found.append((index, None, parameter.name))
        return found

    def overwritten(self) -> tuple[int, ...]:
        """The arguments that the kernel writes and never reads."""
        body = [stmt for kernel in self._function.kernels for stmt in kernel.body]
        blind = writes(*body) - reads(*body)
        tensors = ((i, p) for i, p in enumerate(self._passed) if isinstance(p, ir.Buffer))
        return tuple(index for index, tensor in tensors if tensor in blind)

    def cannot_make_up(self, sizes: Mapping[str, float]) -> list[str]:
        """What only a caller knows: sizes, scalars, and tensors that may be lengths or indices."""
        blind = [self._passed[index].name for index in self.overwritten()]
        needed = [p.name for p in self._passed if not isinstance(p, ir.Buffer)]
        for size in (size for tensor in self._tensors for size in tensor.shape):
            needed += [] if isinstance(size, int) else sorted(v.name for v in variables_in(size))
        integers = [t.name for t in self._tensors if t.dtype in ("int32", "int64")]
        missing = [name for name in needed if name not in sizes]
        return list(dict.fromkeys([*missing, *(name for name in integers if name not in blind)]))


def pipelined_products(function: ir.Function) -> int:
    """The most products in any one pipelined loop that loads from global memory."""
    statements = (stmt for kernel in function.kernels for stmt in walk(kernel.body))
    loops = [stmt for stmt in statements if isinstance(stmt, ir.For) and stmt.stages]
    loading = [loop for loop in loops if any(a.buffer.scope == "global" for a in accesses(loop))]
    return max((sum(isinstance(s, ir.Gemm) for s in walk(x.body)) for x in loading), default=0)
