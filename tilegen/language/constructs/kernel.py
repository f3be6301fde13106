"""Launches, and what a kernel's statements can ask about the block that runs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import prod
from typing import Any

from tilegen._moved import tilelang_names
from tilegen.hardware.targets import MAX_BLOCK_THREADS, WARP_THREADS, WARPGROUP_THREADS
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.early_exit import without_returns
from tilegen.language.tracing.indices import as_list, integer, static
from tilegen.language.tracing.scalars import Or
from tilegen.language.tracing.tracer import KernelState, current_kernel, guarded, refuse, tracing
from tilegen.language.tracing.values import Value, expression

#: The largest grid in each dimension, and the largest cluster (CUDA Programming Guide, limits).
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_MAX_CLUSTER_BLOCKS = 16


class _OnlyIndex(Value):
    """An index that is also a sequence of one, so that `as bx` and `as (bx,)` both take it."""

    def __iter__(self) -> Iterator[Value]:
        yield self

    def __getitem__(self, dim: int) -> Value:
        return [self][dim]


def _triple(sizes: Any, what: str) -> tuple[int, int, int]:
    items = as_list(sizes)
    if not 1 <= len(items) <= 3:
        refuse(f"{what} has {len(items)} extents, but takes at most 3")
    x, y, z = (static(size, what, 1) for size in [*items, 1, 1][:3])
    return x, y, z


def _check_launch(grid: Sequence[Any], threads: int, cluster: Sequence[int]) -> None:
    if threads > MAX_BLOCK_THREADS:
        refuse(f"the block has {threads} threads, but the limit is {MAX_BLOCK_THREADS}")
    if prod(cluster) > _MAX_CLUSTER_BLOCKS:
        refuse(f"the cluster has {prod(cluster)} blocks, but the limit is {_MAX_CLUSTER_BLOCKS}")
    for axis, size, limit, blocks in zip("xyz", grid, _GRID_LIMITS, cluster, strict=True):
        if isinstance(size, int) and not 0 <= size <= limit:
            refuse(
                f"the grid has {size} blocks along {axis}, outside the range 0 to {limit}",
                "Put the longest extent first.",
            )
        if isinstance(size, int) and size % blocks:
            refuse(
                f"the grid's {size} blocks along {axis} do not make clusters of {blocks}",
                f"Round the extent up to a multiple of {blocks}.",
            )


def Kernel(
    *blocks: Any,
    threads: Any = None,
    prelude: str | None = None,
    cluster_dims: Any = None,
    name: str | None = None,
) -> AbstractContextManager[Any]:
    """One launch of a grid of up to 3 extents, x first. Yields the block's indices."""
    tracer = tracing("T.Kernel")
    if tracer.kernel:
        refuse(f"T.Kernel is inside the one of {tracer.kernel.frame.span}", "Put it after that.")
    if tracer.call:
        tracer.call.check_constants()
    if len(blocks) > 3:
        refuse(f"T.Kernel has {len(blocks)} grid extents, but takes 1 to 3")
    grid = [integer(size, "a grid extent") for size in [*blocks, 1, 1, 1][:3]]
    shape = _triple(128 if threads is None else threads, "`threads`")
    cluster = _triple(1 if cluster_dims is None else cluster_dims, "`cluster_dims`")
    _check_launch(grid, prod(shape), cluster)
    if len(tracer.targets) > 1 and len(tracer.targets) != len(blocks):
        refuse(f"the grid has {len(blocks)} extents, but {len(tracer.targets)} indices are named")
    bx, by, bz = (ex.variable(tracer.target_name(f"b{a}", i)) for i, a in enumerate("xyz"))

    @contextmanager
    def launch() -> Iterator[Any]:
        x, y, z = map(expression, grid)
        frame = tracer.open("kernel")
        thread, sources = ex.variable("thread"), [*tracer.sources, *filter(None, [prelude])]
        state = KernelState(frame, (bx, by, bz), tuple(grid), thread, shape, cluster, sources)
        tracer.kernel, state.rank = state, len(blocks)
        frame.body += tracer.pending
        indices = [Value(var, frame) for var in state.blocks[: len(blocks)]]
        yield _OnlyIndex(bx, frame) if len(blocks) == 1 else tuple(indices)
        for reducer, span in state.unfinished.items():
            refuse(f"{reducer.name} is never finalised", "Call T.finalize_reducer.", span=span)
        count = len(tracer.kernels)
        kernel = ir.Kernel(
            name or f"{tracer.name}_kernel{f'_{count}' if count else ''}",
            (x, y, z),
            state.blocks,
            prod(shape),
            thread,
            without_returns(tracer, tracer.close(frame)),
            cluster,
            tuple(state.layouts.items()),
            state.panel,
            state.rebalance_registers,
            "\n".join(dict.fromkeys(state.prelude)),
            frame.span,
        )
        tracer.kernels.append(kernel)
        tracer.kernel = None

    return launch()


def ClusterKernel(*blocks: Any, cluster_dims: Any, **options: Any) -> AbstractContextManager[Any]:
    """`T.Kernel` in clusters. The grid still counts blocks."""
    return Kernel(*blocks, cluster_dims=cluster_dims, **options)


def _axis(dim: Any) -> int:
    if static(dim, "the dimension") > 2:
        refuse(f"there is no dimension {dim}", "Use 0, 1 or 2 for x, y or z.")
    return int(dim)


def flat_thread() -> Value:
    kernel = current_kernel("the thread index")
    return Value(kernel.thread, kernel.frame)


def get_thread_binding(dim: int = 0) -> Any:
    """The thread's index in its block."""
    threads, dim = current_kernel("T.get_thread_binding").threads, _axis(dim)
    index = flat_thread() // prod(threads[:dim])
    return index % threads[dim] if prod(threads[dim + 1 :]) > 1 else index


def get_thread_bindings() -> list[Value]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    return current_kernel("T.get_thread_extent").threads[_axis(dim)]


def get_block_binding(dim: int = 0) -> Value:
    """The block's index in the grid."""
    kernel = current_kernel("T.get_block_binding")
    return Value(kernel.blocks[_axis(dim)], kernel.frame)


def get_block_bindings() -> list[Value]:
    return [get_block_binding(dim) for dim in range(3)]


def get_block_extent(dim: int = 0) -> Any:
    return current_kernel("T.get_block_extent").grid[_axis(dim)]


def get_lane_idx(warp_size: Any = None) -> Any:
    return flat_thread() % (warp_size or WARP_THREADS)


def get_warp_idx(warp_size: Any = None) -> Any:
    return flat_thread() // (warp_size or WARP_THREADS)


def get_warp_group_idx(warp_size: Any = None, warps_per_group: Any = None) -> Any:
    warps = warps_per_group or WARPGROUP_THREADS // WARP_THREADS
    return flat_thread() // ((warp_size or WARP_THREADS) * warps)


def thread_binding(
    start: Any, stop: Any = None, thread: str | None = None, annotations: Any = None
) -> Any:
    """A hardware index such as "threadIdx.x", as a value or as the index of a `for`."""
    if isinstance(stop, str):
        stop, thread = None, stop
    start, stop = (0, start) if stop is None else (start, stop)
    kind, _, axis = str(thread).partition(".")
    if kind not in ("threadIdx", "blockIdx") or axis not in ("x", "y", "z"):
        refuse(
            f"{thread!r} is not a hardware index", 'Use "threadIdx.x", "blockIdx.y" or the like.'
        )
    dim = "xyz".index(axis)
    if kind == "threadIdx":
        index, size = get_thread_binding(dim), get_thread_extent(dim)
    else:
        index, size = get_block_binding(dim), get_block_extent(dim)
    extent = integer(stop - start, "the extent")
    if isinstance(extent, int) and isinstance(size, int) and extent != size:
        refuse(f"{thread} runs over {size} values in this launch, not {extent}")
    index = index + start
    return _OnlyIndex(index.use(), index.frame)


def ws(*warp_group_idx: int) -> AbstractContextManager[None]:
    """Warp specialisation: a `with` block that only the listed warpgroups run."""
    threads = prod(current_kernel("T.ws").threads)
    groups = sorted({static(group, "a warp group") for group in warp_group_idx})
    if not groups or groups[-1] * WARPGROUP_THREADS >= threads:
        refuse(
            f"T.ws names the groups {groups}, but the block has {threads} threads",
            f"Group g is threads {WARPGROUP_THREADS} * g and up. Raise `threads` in T.Kernel.",
        )
    thread, ranges = flat_thread(), []
    for first in (group for group in groups if group - 1 not in groups):
        end = next(group for group in range(first, groups[-1] + 2) if group not in groups)
        ranges.append((thread >= first * WARPGROUP_THREADS) & (thread < end * WARPGROUP_THREADS))
    return guarded(Or(*ranges).use())


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Rasterise the grid in panels, so that blocks that run together share their loads in L2."""
    if order not in ("row", "column", "col"):
        refuse(f"unknown order {order!r}", 'Use "row" or "column".')
    if enable and (size := static(panel_size, "panel_size")):
        current_kernel("T.use_swizzle").panel = (size, "row" if order == "row" else "column")


def disable_warp_group_reg_alloc() -> None:
    """Keep the compiler from moving registers between warp roles."""
    current_kernel("T.disable_warp_group_reg_alloc").rebalance_registers = False


def hint(*arguments: Any, **keywords: Any) -> None:
    """A hint for TileLang's compiler that changes no result and that tilegen does not need."""


__getattr__ = tilelang_names("language.kernel", __name__)
