"""Gives a block twice its threads, if they have too much to hold or to do, and it cannot tell."""

from __future__ import annotations

from dataclasses import replace

from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import MAX_THREAD_REGISTERS, WARPGROUP_THREADS
from tilegen.ir.effects import touched, writes
from tilegen.ir.nodes import For, Function, Gemm, Intrinsic, Kernel, Parallel, Stmt
from tilegen.ir.walk import contains, find, free_variables, walk


def widened(function: Function, launches: list[Kernel]) -> Function | None:
    """The function with twice the threads in those launches, if any can have them."""
    wider = {
        kernel: replace(kernel, threads=2 * kernel.threads)
        for kernel in launches
        if _is_crowded(kernel) and not _knows_its_threads(kernel)
    }
    kernels = tuple(wider.get(kernel, kernel) for kernel in function.kernels)
    return replace(function, kernels=kernels) if wider else None


def _is_crowded(kernel: Kernel) -> bool:
    """One warpgroup can use only half of a multiprocessor's registers, and two can use them all.

    A fragment that is too large by itself is left for its author to hear of.
    """
    sizes = (b.size * packed_bits(b.dtype) for b in touched(*kernel.body) if b.scope == "fragment")
    fits = max(sizes, default=0) <= 32 * MAX_THREAD_REGISTERS * kernel.threads
    return kernel.threads == WARPGROUP_THREADS and fits and contains(kernel.body, Gemm)


def _knows_its_threads(kernel: Kernel) -> bool:
    loops = find(kernel.body, Parallel)
    each_element = set(walk(loops))
    return (
        kernel.thread in free_variables(kernel.body)
        or any(buffer.scope != "shared" for buffer, _ in kernel.layouts)
        or any(buffer.scope == "local" for buffer in writes(*loops))
        or any(_is_by_threads(stmt, stmt in each_element) for stmt in walk(kernel.body))
    )


def _is_by_threads(stmt: Stmt, is_for_each_element: bool) -> bool:
    if isinstance(stmt, Intrinsic):
        is_addition = stmt.name == "atomic" and is_for_each_element
        is_meeting = stmt.name == "sync_threads" and not stmt.args
        return not (is_addition or is_meeting or stmt.name == "assume")
    if isinstance(stmt, Gemm):
        return stmt.asynchronous or isinstance(stmt.policy, tuple)
    return bool(
        (isinstance(stmt, Parallel) and stmt.layout) or (isinstance(stmt, For) and stmt.schedule)
    )
