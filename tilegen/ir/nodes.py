"""Tile IR: immutable statements over TVM's scalar expressions.

A kernel's body means what it would mean if the block ran its statements one after another, each
finished by all threads before the next begins. Tile operations (`Parallel`, `Copy`, `Gemm`,
`Reduce`) run once per block, or once per thread range under a condition on the thread index that
selects whole warps. Other statements run once per thread, except that a `Store` whose place,
value and enclosing conditions are the same in all threads happens once.

Loads outside a global tensor give zero, and stores and atomics there are dropped.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, TypeAlias

from tvm import tirx

from tilegen.errors import Span
from tilegen.ir.expr import Expr, Var, as_expr, conjunction, const, constant, widened
from tilegen.layout import Layout
from tilegen.schedule import Schedule

#: A `local` buffer is private to each thread; a mutable scalar is one of shape (1,).
Scope: TypeAlias = Literal["global", "shared", "fragment", "local", "tmem", "barrier"]
Size: TypeAlias = int | Expr

#: The name of the pass that is running. Each new statement records it, for dumps.
MAKER: ContextVar[str] = ContextVar("maker", default="")

_BUFFERS: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Filter:
    """A square filter that slides over an NHWC image. Its methods take any kind of integer."""

    size: int
    stride: int
    dilation: int
    pad: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def outputs(self, pixels: Any) -> Any:
        """In how many places it fits along a side of the image."""
        return (pixels + (2 * self.pad - self.reach)) // self.stride + 1

    def patches(self, image: Buffer) -> Buffer:
        """The patch matrix, as a view of the image."""
        count, *sides, channels = (n if isinstance(n, int) else widened(n) for n in image.shape)
        shape = count * prod(map(self.outputs, sides)), self.size * self.size * channels
        view = replace(image, name=f"{image.name}_patches", strides=None, base=image.root)
        return replace(view, shape=shape, patches=(image, self))

    def corner(self, shape: Sequence[Any], row: Any) -> tuple[Any, Any, Any]:
        """The (n, y, x) of the first tap, for a row of the patch matrix."""
        down, across = map(self.outputs, shape[1:3])
        line = row // across
        y, x = (at * self.stride - self.pad for at in (line % down, row % across))
        return line // down, y, x

    def tap(self, shape: Sequence[Any], column: Any) -> tuple[Any, Any, Any]:
        """The (dy, dx, channel) of a column of the patch matrix."""
        number = column // shape[3]
        dy, dx = (at * self.dilation for at in (number // self.size, number % self.size))
        return dy, dx, column % shape[3]

    def element(self, shape: Sequence[Any], row: Any, column: Any) -> tuple[list[Any], list[Any]]:
        """The image's indices for an element of the patch matrix, and when the column exists."""
        (n, y, x), (dy, dx, channel) = self.corner(shape, row), self.tap(shape, column)
        exists = [column >= 0, column < self.size * self.size * shape[3]]
        return [n, y + dy, x + dx, channel], exists


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor, a tile or an array of mbarriers. Only global buffers have run-time shapes."""

    name: str
    shape: tuple[Size, ...]
    dtype: str
    scope: Scope
    span: Span | None = None
    #: Global buffers: the step of each dimension in elements, or None if dense and row-major.
    strides: tuple[Size, ...] | None = None
    #: A view: the buffer (never a view itself) whose row-major bits this one reads anew.
    base: Buffer | None = None
    #: A global buffer over an address computed on the device: a uint64 variable.
    address: Var | None = None
    #: Barriers: the arrivals that end a phase, for each element.
    arrivals: tuple[int, ...] = ()
    #: Barriers: the bytes of bulk loads count in the first block of the pair.
    cluster: bool = False
    #: A parameter that describes an array. ("TensorMap", its swizzle in bytes), whose shape is its
    #: box; or ("Texture" or "Surface", its channels), whose shape gives only the rank.
    descriptor: tuple[str, int] | None = None
    #: A read-only view that is the patch matrix of this image under this filter: a row for each
    #: output pixel, and a column for each tap and channel. Only a `Copy` names it.
    patches: tuple[Buffer, Filter] | None = None
    #: A view of a tensor whose accesses give L2 this hint: "evict_first", for one.
    eviction: str | None = None
    #: In a tensor, 6-bit elements take 6 bits and not a byte. In a shared tile, each 16 elements of
    #: 4 or 6 bits lie together at the start of 16 bytes; see `layout.shared.padded_tile`.
    packed: bool = False
    #: What expressions refer to this buffer by; see `buffer_of`.
    handle: Expr = field(init=False, repr=False)

    def __post_init__(self) -> None:
        rank = (1,) * len(self.shape)
        handle = tirx.decl_buffer(rank, self.dtype, self.name, scope="local", layout=None)
        object.__setattr__(self, "handle", handle)
        _BUFFERS[handle.__chandle__()] = self

    @property
    def size(self) -> int:
        """The number of elements of a buffer with a fixed shape."""
        return prod(int(extent) for extent in self.shape)

    @property
    def root(self) -> Buffer:
        """The buffer that owns the storage: itself, or the base of a view."""
        return self.base or self

    @property
    def is_reshaped(self) -> bool:
        """Whether its indices may mean other elements than its root's do."""
        root = self.root
        return bool(self.patches) or self.shape is not root.shape or self.dtype != root.dtype

    def load(self, indices: Sequence[Size]) -> Expr:
        if self.patches:
            image, window = self.patches
            at, exists = window.element(image.shape, *map(as_expr, indices))
            return tirx.Select(conjunction(exists), image.load(at), const(0, self.dtype))
        return tirx.BufferLoad(self.handle, [as_expr(index) for index in indices])

    def whole(self) -> Region:
        return Region(self, (const(0),) * len(self.shape), tuple(map(int, self.shape)))


def buffer_of(load: Expr) -> Buffer:
    """The buffer that a load reads. Its `Function` keeps it alive."""
    return _BUFFERS[load.source.__chandle__()]


@dataclass(frozen=True, eq=False)
class Region:
    """A box in a buffer, with one start and one fixed extent for each of its dimensions."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents other than 1, which are the ones that pair up between regions."""
        return tuple(extent for extent in self.extents if extent != 1)

    @property
    def is_whole(self) -> bool:
        return all(
            constant(start) == 0 and constant(size) == extent
            for start, size, extent in zip(
                self.starts, self.buffer.shape, self.extents, strict=True
            )
        )


@dataclass(frozen=True, eq=False)
class Stmt:
    span: Span | None = field(default=None, kw_only=True)
    #: The pass that added the statement; empty if the author wrote it.
    made_by: str = field(default_factory=MAKER.get, kw_only=True)


Block: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Evaluates `value` once. `var` is bound nowhere else, and lasts to the end of the block."""

    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """`value` already has the buffer's dtype."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, eq=False)
class Intrinsic(Stmt):
    """A thread-level operation with an effect; `tilegen.ir.intrinsics` lists them."""

    name: str
    args: tuple[Expr | Region | str, ...] = ()
    #: Bound like a `Let`'s variable.
    result: Var | None = None


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Block
    otherwise: Block = ()
    #: The threads that skip `then` have returned, so a block barrier in it does not wait for them.
    after_return: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """`var` counts from 0 to `extent`, which is evaluated once and may be zero or negative."""

    var: Var
    extent: Expr
    body: Block
    kind: Literal["serial", "unroll", "vectorized"] = "serial"
    #: How many versions of a tile may be loaded ahead; 0 for a loop that is not pipelined.
    stages: int = 0
    #: The author's schedule: for each statement of the body but `Let`s, its place and its lag.
    order: tuple[int, ...] | None = None
    stage: tuple[int, ...] | None = None
    #: The author's own schedule, which the compiler only validates.
    schedule: Schedule | None = None


@dataclass(frozen=True, eq=False)
class While(Stmt):
    """`condition` is evaluated anew before each trip."""

    condition: Expr
    body: Block


@dataclass(frozen=True, eq=False)
class Break(Stmt):
    pass


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    pass


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Independent iterations, spread over the threads. The body holds no tile operation."""

    vars: tuple[Var, ...]
    extents: tuple[int, ...]
    body: Block
    #: Which thread runs which iteration; inferred if None.
    layout: Layout | None = None
    #: The author gave a layout that is not made of digits, so it is inferred all the same.
    unfitted: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Copy(Stmt):
    """Copies between regions of equal `shape`, converting to the destination's dtype."""

    src: Region
    dst: Region
    #: Add atomically instead of overwriting.
    add: bool = False
    allow_tma: bool = True
    #: An explicit bulk copy that one elected thread issues and nobody waits for. A load adds its
    #: bytes to `barrier` without arriving; a store commits a bulk group.
    asynchronous: bool = False
    barrier: Region | None = None
    #: The cluster ranks that a load is multicast to, as a bit mask.
    multicast: Expr | None = None
    #: If not 0, the first of every so many threads issues a copy, with corners of its own.
    leaders: int = 0
    #: A shared tile with, for each row of the copy, its row in the tensor, which has two
    #: dimensions. Only the passes set this, and no entry is negative.
    rows: Region | None = None


@dataclass(frozen=True, eq=False)
class Scales:
    """Block scales: each covers a run of `block` elements along K of one row of A or B.

    Portable scales are plain [rows, K / block] tiles in shared memory or fragments. Scales in
    tensor memory are already in the hardware's layout, and `k_start` picks their byte.
    """

    a: Region
    b: Region
    block_a: int
    block_b: int
    k_start: Expr | None = None


@dataclass(frozen=True, eq=False)
class Extra:
    """A further operand of a GEMM, to which the emitter gives its meaning."""

    name: str
    region: Region
    #: The dimensions of the buffer that hold its rows and its columns.
    dims: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Gemm(Stmt):
    """`c = (0 if clear else c) + a @ b`, with c being m x n.

    `dims` names, for a, b and c in turn, the two dimensions of the buffer that hold the matrix;
    every other dimension of the region has extent 1. Those of a are (m, k), or (k, m) if
    transposed; those of b are (k, n), or (n, k).
    """

    a: Region
    b: Region
    c: Region
    dims: tuple[tuple[int, int], tuple[int, int], tuple[int, int]]
    clear: Expr
    transpose_a: bool = False
    transpose_b: bool = False
    #: How C is split among warps: by a rule, or into so many rows and columns.
    policy: Literal["square", "full_row", "full_col"] | tuple[int, int] = "square"
    negate_a: bool = False
    negate_b: bool = False
    scales: Scales | None = None
    #: The name of the emitter that must run it.
    emitter: str | None = None
    #: Return after issuing. The author waits, with `wgmma_wait` or on `barrier`.
    asynchronous: bool = False
    #: Gets one arrival when the product is complete.
    barrier: Region | None = None
    #: Two blocks share the MMA: each holds its own m rows of a and c, and half of b's n.
    pair: bool = False
    #: In the order of their names. With these, a or b may be compressed or packed, and so have a
    #: fraction of k. With "metadata" alone, a is half of a sparse matrix; see `tilegen.sparse`.
    extras: tuple[Extra, ...] = ()

    @property
    def factors(self) -> tuple[Region, ...]:
        """A, B and the extras."""
        return self.a, self.b, *(extra.region for extra in self.extras)


ReduceKind: TypeAlias = Literal["sum", "max", "min", "and", "or", "xor"]


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Reduces dimension `dim` of `src`, in the dtype of `dst`, whose `shape` is what is left."""

    src: Region
    dst: Region
    dim: int
    kind: ReduceKind
    #: If False, the old value of `dst` takes part, once.
    clear: bool = True
    #: Reduce magnitudes.
    absolute: bool = False
    #: By default `max` and `min` skip NaN.
    propagate_nan: bool = False


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. The extents of `grid` depend on sizes and scalar parameters alone."""

    name: str
    grid: tuple[Expr, Expr, Expr]
    blocks: tuple[Var, Var, Var]
    threads: int
    #: The thread's index in its block, flattened.
    thread: Var
    body: Block
    cluster: tuple[int, int, int] = (1, 1, 1)
    #: The author's layouts for shared tiles and fragments.
    layouts: tuple[tuple[Buffer, Layout], ...] = ()
    #: Visit blocks in panels of this many rows or columns of the grid.
    panel: tuple[int, Literal["row", "column"]] | None = None
    #: Whether the compiler may rebalance registers between warp roles.
    rebalance_registers: bool = True
    #: CUDA text that precedes the kernel.
    prelude: str = ""
    span: Span | None = None


@dataclass(frozen=True, eq=False)
class Function:
    """Launches in order. Any other free variable is a size, read from a parameter's shape."""

    name: str
    params: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    #: Global buffers that the runtime allocates for each call.
    workspaces: tuple[Buffer, ...] = ()
    #: Every buffer that the function mentions.
    buffers: tuple[Buffer, ...] = ()
    span: Span | None = None
