"""What the tuner reads from a traced function's signature: its tensors and its sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilegen.ir import nodes as ir
from tilegen.ir.effects import accesses, own_accesses, reads, writes
from tilegen.ir.expr import constant, dtype_of, variables_in
from tilegen.ir.printer import show
from tilegen.ir.walk import bound_by, expressions, find, walk

#: An argument, its axis unless it is a scalar, and the name of the size that it gives.
Axis = tuple[int, int | None, str]
_WORK = (ir.Gemm, ir.Copy, ir.Reduce, ir.Parallel)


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
        """What only a caller knows: sizes, scalars, and tensors of lengths, indices or codes."""
        blind = [self._passed[index].name for index in self.overwritten()]
        needed = [p.name for p in self._passed if not isinstance(p, ir.Buffer)]
        for size in (size for tensor in self._tensors for size in tensor.shape):
            needed += [] if isinstance(size, int) else sorted(v.name for v in variables_in(size))
        codes = {t for t in _sources_of_extras(self._function) if "int" in t.dtype}
        integers = [t.name for t in self._tensors if t.dtype in ("int32", "int64") or t in codes]
        missing = [name for name in needed if name not in sizes]
        return list(dict.fromkeys([*missing, *(name for name in integers if name not in blind)]))


def _sources_of_extras(function: ir.Function) -> set[ir.Buffer]:
    """The buffers whose values reach a product's further operands, such as sparse metadata."""
    every = [stmt for kernel in function.kernels for stmt in walk(kernel.body)]
    flows: dict[object, set[object]] = defaultdict(set)
    for stmt in every:
        own = list(own_accesses(stmt))
        sources: set[object] = {access.buffer.root for access in own if access.reads}
        sources.update(*map(variables_in, expressions(stmt)))
        for result in (*bound_by(stmt), *(access.buffer.root for access in own if access.writes)):
            flows[result] |= sources
    news: list[object] = [
        extra.region.buffer.root for s in every if isinstance(s, ir.Gemm) for extra in s.extras
    ]
    found: set[object] = set()
    while news:
        if (node := news.pop()) not in found:
            found.add(node)
            news += flows[node]
    return {node for node in found if isinstance(node, ir.Buffer)}


def pipelined_products(function: ir.Function) -> int:
    """The most products in any one pipelined loop that loads from global memory."""
    statements = (stmt for kernel in function.kernels for stmt in walk(kernel.body))
    loops = [stmt for stmt in statements if isinstance(stmt, ir.For) and stmt.stages]
    loading = [loop for loop in loops if any(a.buffer.scope == "global" for a in accesses(loop))]
    return max((sum(isinstance(s, ir.Gemm) for s in walk(x.body)) for x in loading), default=0)


def has_several_orders(function: ir.Function) -> bool:
    """Whether a pipelined loop holds a product and other work than loads, to order and overlap."""
    for loop in (each for kernel in function.kernels for each in find(kernel.body, ir.For)):
        work = [s for s in walk(loop.body) if isinstance(s, _WORK) and not _is_load(s)]
        is_open = loop.stages and loop.schedule is None
        if is_open and len(work) > 1 and any(isinstance(stmt, ir.Gemm) for stmt in work):
            return True
    return False


def _is_load(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Copy) and stmt.src.buffer.scope == "global"
