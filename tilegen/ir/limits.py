"""The sizes past which a kernel is refused. docs/limits.md gives them beside real kernels'."""

from __future__ import annotations

from math import prod

from tilegen.errors import CompileError, Span
from tilegen.hardware.dtypes import DTYPES
from tilegen.ir.effects import touched
from tilegen.ir.expr import constant
from tilegen.ir.nodes import Block, For, Kernel, Parallel, Stmt
from tilegen.ir.walk import blocks

MOST_TRACED_STATEMENTS = 20_000
MOST_UNROLLED_STATEMENTS = 100_000
#: Passes recurse five calls deep for each level, and Python allows a thousand.
MOST_NESTED_BLOCKS = 160
MOST_CUDA_BYTES = 8 << 20
#: Of one buffer, for each thread. A thread has 1020 bytes of registers.
_MOST_THREAD_BYTES = {"fragment": 8 << 10, "local": 256 << 10}
_MOST_TILE_BYTES = 16 << 20
_ROLL_UP = "Write a loop with range() or T.serial, which is not unrolled."


def check_trace(statements: int, depth: int, span: Span | None) -> None:
    if statements > MOST_TRACED_STATEMENTS:
        raise CompileError(
            f"this function has traced more than {MOST_TRACED_STATEMENTS} statements\n"
            f"A loop over a list, and every call of a macro, repeats its body.\n{_ROLL_UP}",
            span,
        )
    if depth > MOST_NESTED_BLOCKS:
        raise CompileError(
            f"run-time loops and branches are nested more than {MOST_NESTED_BLOCKS} deep\n"
            "Each `elif` is one level, and a recursive macro must stop on a Python value.",
            span,
        )


def check_kernel(kernel: Kernel, body: Block) -> None:
    for buffer in touched(*body):
        if buffer.scope != "global":
            size = buffer.size * DTYPES[buffer.dtype].bytes
            each = size // kernel.threads if buffer.scope == "fragment" else size
            most = _MOST_THREAD_BYTES.get(buffer.scope, _MOST_TILE_BYTES)
            if each > most:
                whose = " in each thread" * (buffer.scope in _MOST_THREAD_BYTES)
                raise CompileError(
                    f"{buffer.name} takes {each} bytes{whose}, and the limit is {most}\n"
                    f"Make this {buffer.scope} buffer smaller, and loop over pieces of the data.",
                    buffer.span,
                )
    _unrolled_size(body, kernel.threads)


def _copies(stmt: Stmt, threads: int) -> int:
    if isinstance(stmt, For) and stmt.kind != "serial":
        return max(constant(stmt.extent) or 1, 1)
    if isinstance(stmt, Parallel) and any(b.scope == "fragment" for b in touched(stmt)):
        return -(-prod(stmt.extents) // threads)
    return 1


def _unrolled_size(block: Block, threads: int) -> int:
    total = 0
    for stmt in block:
        inner = sum(_unrolled_size(body, threads) for body in blocks(stmt))
        total += max(_copies(stmt, threads) * inner, 1)
        if total > MOST_UNROLLED_STATEMENTS:
            raise CompileError(
                f"unrolled, this makes {total} statements, and the limit is "
                f"{MOST_UNROLLED_STATEMENTS}\n{_ROLL_UP}",
                stmt.span,
            )
    return total


def check_cuda(size_bytes: int, span: Span | None) -> None:
    if size_bytes > MOST_CUDA_BYTES:
        raise CompileError(
            f"this function makes about {size_bytes} bytes of CUDA, and the limit is "
            f"{MOST_CUDA_BYTES}\n"
            "Use smaller tiles, unroll less, or split it into several functions.",
            span,
        )


def check_source(source: str, span: Span | None) -> None:
    """For what the estimate before the passes has missed by far."""
    if len(source) > 2 * MOST_CUDA_BYTES:
        check_cuda(len(source), span)
