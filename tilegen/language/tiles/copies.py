"""Moving and filling tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod
from typing import Any

from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir import nodes as ir
from tilegen.language.constructs.allocation import allocate
from tilegen.language.constructs.annotations import annotated
from tilegen.language.constructs.buffers import Box, Buffer, Element, as_box, one_barrier
from tilegen.language.constructs.loops import laid_out, nested
from tilegen.language.tracing.indices import Index, integer, static
from tilegen.language.tracing.scalars import all_of
from tilegen.language.tracing.tracer import cooperative, current_kernel, guarded, on_device, refuse
from tilegen.language.tracing.values import Value, expression, is_scalar, scalar, select

_EVICTION_POLICIES = ("evict_normal", "evict_first", "evict_last")


def _cornered(corner: Element, other: Box) -> Box:
    """The box that starts at `corner` and has the other side's extents in its last dimensions."""
    rank, extents = len(corner.indices), list(other.extents)
    if other.dims and len(extents) - other.dims[0] > rank:
        extents = other.sizes
    if len(other.dims) > rank:
        refuse(
            f"{corner} has {rank} dimensions, too few for {other}",
            "An element stands for the corner of a box with the other side's extents.",
        )
    extents = ([1] * rank + extents)[len(extents) :]
    return Box(corner.buffer, corner.indices, tuple(extents), tuple(range(rank)))


def _matched(box: Box, other: Box) -> Box:
    """A dimension of extent 1 pairs with one of run-time extent that stands in the same place."""
    pairs = zip(box.sliced[::-1], other.shape[::-1], strict=False)
    return replace(box, kept=tuple(dim for dim, size in pairs if isinstance(size, Value)))


def paired(src: Any, dst: Any, what: str) -> tuple[Box, Box]:
    """Both sides as boxes of one shape. An element, as in `T.copy(A[r, c], tile)`, is a corner."""
    source, target = as_box(src, f"the source of {what}"), as_box(dst, f"the target of {what}")
    if isinstance(src, Element):
        source = _cornered(src, target)
    elif isinstance(dst, Element):
        target = _cornered(dst, source)
    if len(source.dims) != len(target.dims):
        source, target = _matched(source, target), _matched(target, source)
    if len(source.dims) != len(target.dims) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(source.sizes, target.sizes, strict=True)
    ):
        refuse(
            f"{what} from {source} to {target}: the shapes differ",
            "Dimensions of extent 1 are skipped, and the rest must be equal, in order.",
            "Slice both sides to one shape; a slice of a global tensor may pass its edge.",
        )
    source.check_bounds()
    target.check_bounds()
    return source, target


@contextmanager
def each_element(
    what: str, extents: Sequence[Index], *boxes: Box, loop_layout: Any = None
) -> Iterator[list[Value]]:
    """Trace a parallel loop over `extents`; or an unrolled one, if a box is a private array."""
    if any(box.buffer.node.scope == "local" for box in boxes):
        if loop_layout is not None:
            refuse(f"{what} of a private array is not shared out", "Leave `loop_layout` out.")
        with nested(extents, (), kind="unroll") as offsets:
            yield offsets
    elif extents:
        cooperative(what)
        tiles = [b for b in boxes if b.buffer.scope() != "global" and len(b.dims) == len(extents)]
        likely = {n: int(b.buffer.shape[dim]) for b in tiles for n, dim in enumerate(b.dims)}
        with laid_out(extents, (), loop_layout, likely) as offsets:
            yield offsets
    else:
        yield []


@contextmanager
def each_pair(
    what: str, source: Box, target: Box, pad: bool = True, loop_layout: Any = None
) -> Iterator[tuple[Value, list[Index]]]:
    """Trace a loop that yields each source element and the target indices that it goes to.

    Indices past a run-time extent of the target are skipped. Those past a run-time extent of the
    source give zero with `pad`, and are skipped without it.
    """
    sizes = list(zip(source.sizes, target.sizes, strict=True))
    extents = [a if isinstance(a, int) else b for a, b in sizes]
    loop = each_element(what, extents, source, target, loop_layout=loop_layout)
    with loop as offsets, ExitStack() as stack:
        readable, writable = [], []
        for offset, extent, (a, b) in zip(offsets, extents, sizes, strict=True):
            readable += [offset < a] if isinstance(a, Value) and a is not extent else []
            writable += [offset < b] if isinstance(b, Value) and b is not extent else []
        if not pad:
            readable, writable = [], readable + writable
        if writable:
            stack.enter_context(guarded(all_of(writable).use()))
        value = source.buffer.load(source.indices(offsets))
        yield select(all_of(readable), value, source.dtype(0)), target.indices(offsets)


def is_plain(source: Box, target: Box) -> bool:
    """Whether a copy can be one `ir.Copy`. Otherwise it is traced as a loop over elements."""
    return bool(target.dims) and all(
        box.is_static
        and prod(box.extents) > 0
        and box.buffer.node.scope != "local"
        and not box.buffer.is_reordered
        for box in (source, target)
    )


def _hinted(box: Box, policy: Any) -> Box:
    """The same slice of a tensor, through a view whose accesses give L2 an eviction policy."""
    if isinstance(policy, int) and policy in range(len(_EVICTION_POLICIES)):
        policy = _EVICTION_POLICIES[policy]
    if policy not in (None, *_EVICTION_POLICIES):
        refuse(f"the eviction policy is {policy!r}", f"Use one of {_EVICTION_POLICIES}.")
    tensor = box.buffer
    if policy in (None, "evict_normal") or tensor.scope() != "global" or tensor.is_reordered:
        return box
    node = tensor.access()
    view = Buffer(replace(node, base=node.root, eviction=policy))
    view.address = tensor.address
    return replace(box, buffer=view)


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    loop_layout: Any = None,
    annotations: Any = None,
) -> None:
    """Copy a tile, converting its type. An element stands for the corner of a box."""
    on_device("T.copy")
    disable_tma, eviction_policy, prefer_instruction, loop_layout = annotated(
        annotations,
        "T.copy",
        disable_tma=disable_tma,
        eviction_policy=eviction_policy,
        prefer_instruction=prefer_instruction,
        parallel_loop_layout=loop_layout,
    )
    source, target = (_hinted(box, eviction_policy) for box in paired(src, dst, "T.copy"))
    if "barrier" in (source.buffer.scope(), target.buffer.scope()):
        refuse("barriers cannot be copied")
    if is_plain(source, target) and loop_layout is None:
        allow_tma = not disable_tma and prefer_instruction in (None, "tma")
        regions = source.as_region("T.copy"), target.as_region("T.copy")
        cooperative("T.copy").emit(ir.Copy(*regions, allow_tma=allow_tma))
        if source.buffer.safe_value is not None:
            _pad(source, target)
        return
    source.buffer.check_addressable()
    storage = {box.buffer.node.root for box in (source, target)}
    if is_plain(source, target) and len(storage) == 1:
        # All the source is read before any of the target is written.
        between = allocate(source.sizes, source.dtype, "local.fragment", source.buffer.name)
        copy(source, between, loop_layout=loop_layout)
        copy(between, target, loop_layout=loop_layout)
        return
    with each_pair("T.copy", source, target, loop_layout=loop_layout) as (value, indices):
        target.buffer.store(indices, value)


def _pad(source: Box, target: Box) -> None:
    """Replace the zeros from outside a tensor by its safe value. Inner tiles skip this."""
    tensor, last = source.buffer, source.indices([size - 1 for size in source.sizes])
    is_inner = tensor.contains(source.starts) & tensor.contains(last)
    with (
        guarded((~is_inner).use()),
        each_element("T.copy", source.sizes, target) as offsets,
        guarded((~tensor.contains(source.indices(offsets))).use()),
    ):
        target.buffer.store(target.indices(offsets), tensor.dtype(tensor.safe_value))


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: Any = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Start a bulk copy. A load adds its bytes to `barrier`; a store commits a bulk group."""
    tracer = cooperative("T.tma_copy")
    barrier, cluster_mask, leader_scope_threads, eviction_policy, paired_up = annotated(
        annotations,
        "T.tma_copy",
        barrier=barrier,
        cluster_mask=cluster_mask,
        leader_scope_threads=leader_scope_threads,
        eviction_policy=eviction_policy,
        use_2cta=False,
    )
    source, target = (_hinted(box, eviction_policy) for box in paired(src, dst, "T.tma_copy"))
    scopes = source.buffer.scope(), target.buffer.scope()
    if scopes not in (("global", "shared"), ("shared", "global")) or source.dtype != target.dtype:
        refuse(
            f"T.tma_copy from {source} in {scopes[0]} memory to {target} in {scopes[1]} memory",
            "A bulk copy moves one type between global and shared memory. Use T.copy.",
        )
    is_load = scopes[0] == "global"
    if source.buffer.safe_value is not None:
        refuse(f"TMA cannot give the safe value of {source.buffer.name}", "Use T.copy.")
    if is_load and barrier is None:
        refuse("a T.tma_copy load needs a `barrier`", "Pass the one that its readers wait on.")
    if cluster_mask is not None and not is_load:
        refuse("only a load can be multicast", "Leave `cluster_mask` out.")
    statement = ir.Copy(
        source.as_region("T.tma_copy"),
        target.as_region("T.tma_copy"),
        asynchronous=True,
        barrier=one_barrier(barrier, "T.tma_copy") if is_load else None,
        multicast=None if cluster_mask is None else expression(integer(cluster_mask, "the mask")),
        leaders=_leaders(leader_scope_threads),
    )
    if paired_up and statement.barrier and not statement.barrier.buffer.cluster:
        refuse("a load for a pair counts on a barrier of both", "Use T.alloc_cluster_barrier.")
    tracer.emit(statement)


def _leaders(scope_threads: Any) -> int:
    count = 0 if scope_threads is None else static(scope_threads, "leader_scope_threads", 1)
    if count % WARP_THREADS:
        refuse(f"leader_scope_threads is {count}", f"Use a multiple of {WARP_THREADS}.")
    return count if count < prod(current_kernel("T.tma_copy").threads) else 0


def fill(buffer: Any, value: Any, *, annotations: Any = None) -> None:
    """Set every element of a buffer or slice."""
    on_device("T.fill")
    box, value = as_box(buffer, "the target of T.fill"), scalar(value)
    box.check_bounds()
    if box.buffer.scope() == "tmem":
        staged = allocate(box.sizes, box.dtype, "local.fragment", f"{box.buffer.name}_fill")
        fill(staged, value)
        copy(staged, box)
        return
    with each_element("T.fill", box.sizes, box) as offsets:
        box.buffer.store(box.indices(offsets), value)


def clear(buffer: Any, annotations: Any = None) -> None:
    fill(buffer, 0)


def assign_slice(target: Box, value: Any) -> None:
    """`A[a:b] = value`, which fills with a scalar and copies a tile."""
    fill(target, value) if is_scalar(value) else copy(value, target)


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """Copy a tile with its last two dimensions swapped."""
    source, target = as_box(src, "the source"), as_box(dst, "the target")
    order = [*source.sliced[:-2], *source.sliced[:-3:-1]]
    sizes = [static(source.extents[dim], "an extent") for dim in order]
    if len(order) < 2 or sizes != [static(size, "an extent") for size in target.shape]:
        refuse(f"{target} is not the transpose of {source}")
    with each_element("T.transpose", sizes, source, target) as offsets:
        value = source.buffer.load(source.indices(offsets, order))
        target.buffer.store(target.indices(offsets, target.sliced), value)


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Load one tile of the patch matrix of an NHWC image, for a square filter.

    Its rows are output pixels, and its columns run over the filter's rows, columns and channels.
    """
    image, tile = as_box(img, "the image").buffer, as_box(col, "the tile")
    if len(image.shape) != 4 or len(tile.shape) != 2 or image.scope() != "global":
        refuse(f"T.im2col takes a global NHWC image and a 2-D tile, not {image} and {tile}")
    sizes: list[Any] = [integer(size, "a size of T.im2col") for size in (kernel, stride, dilation)]
    if any(isinstance(size, int) and size < 1 for size in sizes):
        refuse(f"T.im2col's kernel, stride and dilation are {sizes}", "Each must be at least 1.")
    sizes.append(integer(pad, "the padding"))
    image, window = _hinted(as_box(image, "the image"), eviction_policy).buffer, ir.Filter(*sizes)
    row, column = (
        integer(step, "a step of T.im2col") * extent
        for step, extent in zip((nhw_step, c_step), tile.shape, strict=True)
    )
    is_fixed = all(isinstance(size, int) for size in sizes) and image.address is None
    if is_fixed and not image.is_reordered and image.safe_value is None:
        matrix = Buffer(_patch_matrix(image.access(), window))
        copy(Box(matrix, (row, column), tile.shape, (0, 1)), tile)
        return
    with each_element("T.im2col", tile.shape, tile) as (i, j):
        at, exists = window.element(image.shape, row + i, column + j)
        value = select(all_of(exists), image.load(at), 0)
        tile.buffer.store(tile.indices([i, j], tile.sliced), value)


def _patch_matrix(image: ir.Buffer, window: ir.Filter) -> ir.Buffer:
    if any(isinstance(side, int) and window.outputs(side) < 1 for side in image.shape[1:3]):
        refuse(
            f"the filter spans {window.reach} pixels, more than the padded sides of {image.name}",
            "Use a smaller kernel or dilation, or more padding.",
        )
    return window.patches(image)
