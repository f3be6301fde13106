"""What the compiler hands to the runtime: a binary, its signature, and a recipe for launching it.

All of it is plain data, so that it can be stored and run where the compiler is not installed.
Sequences are tuples. Dtypes and targets go by their names in `tilegen.hardware`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from tilegen._moved import tilelang_members
from tilegen.runtime.formula import SM_COUNT, Formula
from tilegen.schedule import Schedule

__all__ = [
    "SM_COUNT",
    "Argument",
    "Formula",
    "Im2colMapArgument",
    "PointerArgument",
    "Program",
    "Resources",
    "ScalarArgument",
    "ScalarParameter",
    "Step",
    "TensorMapArgument",
    "TensorParameter",
]


@dataclass(frozen=True)
class TensorParameter:
    """A tensor that the caller passes, or that the runtime allocates.

    A size or stride that is a bare symbol takes its value from the argument, as does the one
    unknown of `n + 1` or `2 * n`; every formula is then checked. A symbol that only strides over
    axes of size 1 or over empty tensors gets 0, or 1 on the last axis, so that an odd stride which
    is never used cannot cost a fast path. Strides are never negative.

    Sizes and strides count elements, also for the 4-bit types, whose arguments hold two elements in
    a byte, low nibble first, and so have half the last dimension.
    """

    name: str
    dtype: str
    shape: tuple[Formula, ...]
    #: None means contiguous and row-major.
    strides: tuple[Formula, ...] | None = None
    written: bool = False
    #: What the address of the first element must be a multiple of; at most 256.
    alignment_bytes: int = 16
    #: For workspaces and outputs: filled with zeros before the first step.
    zeroed: bool = False
    #: The caller passes a description of an array: ("TensorMap", its swizzle in bytes), with
    #: `shape` for its box; or ("Texture" or "Surface", its channels), with `shape` for its rank.
    descriptor: tuple[str, int] | None = None
    #: For a written tensor: the inputs that may be the same array. A call then reads a copy.
    replaces: tuple[str, ...] = ()

    __getattr__ = tilelang_members("Parameter")


@dataclass(frozen=True)
class ScalarParameter:
    """A number that the caller passes. Its name is a symbol; only integers enter formulas."""

    name: str
    dtype: str

    __getattr__ = tilelang_members("Parameter")


@dataclass(frozen=True)
class PointerArgument:
    """The address of a parameter's or a workspace's first element."""

    tensor: str


@dataclass(frozen=True)
class ScalarArgument:
    """A formula's value, which must fit `dtype`; or a float parameter, as a bare symbol."""

    value: Formula
    dtype: str


@dataclass(frozen=True)
class TensorMapArgument:
    """A tensor map from a tensor's first element, innermost dimension first, filling with zeros.

    The driver refuses empty tensors, so one gets a map over a private zeroed scratch with sizes of
    1. The stride of a dimension of size 1 is replaced with a legal one.
    """

    tensor: str
    #: The codes are those of `tilegen.launch`.
    data_type: int
    dims: tuple[Formula, ...]
    #: For dimensions 1 and up.
    strides_bytes: tuple[Formula, ...]
    box: tuple[int, ...]
    swizzle: int = 0
    l2_promotion: int = 0


@dataclass(frozen=True, kw_only=True)
class Im2colMapArgument(TensorMapArgument):
    """The same for `TensorMap.im2col`. Its `box` is (channels, pixels)."""

    lower_corner: tuple[int, ...]
    upper_corner: tuple[int, ...]
    element_strides: tuple[int, ...]


Argument: TypeAlias = PointerArgument | ScalarArgument | TensorMapArgument


@dataclass(frozen=True)
class Step:
    """One launch, made if `condition` holds and no size of `grid` is 0 or less."""

    entry: str
    condition: Formula = 1
    #: In blocks; a multiple of `cluster`.
    grid: tuple[Formula, Formula, Formula] = (1, 1, 1)
    #: The block's size: a count along x, or all three sizes.
    threads: int | tuple[int, int, int] = 128
    cluster: tuple[int, int, int] = (1, 1, 1)
    #: The dynamic part.
    shared_bytes: int = 0
    cooperative: bool = False
    #: In the order of the entry's parameters.
    arguments: tuple[Argument, ...] = ()
    #: May start before the stream's previous kernel ends, so it must run `griddepcontrol.wait`
    #: before it touches global memory.
    programmatic: bool = False
    #: For the simulator's messages: name, first byte and end byte in dynamic shared memory.
    shared_buffers: tuple[tuple[str, int, int], ...] = ()

    @property
    def block(self) -> tuple[int, int, int]:
        return (self.threads, 1, 1) if isinstance(self.threads, int) else self.threads


@dataclass(frozen=True)
class Resources:
    """What one block needs; with several launches, the most that any of them needs."""

    #: For each thread.
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    tmem_columns: int = 0
    threads: int = 0


@dataclass(frozen=True)
class Program:
    """A function compiled for one target."""

    name: str
    target: str
    parameters: tuple[TensorParameter | ScalarParameter, ...] = ()
    #: Indices of the parameters that the runtime allocates and returns, in that order.
    outputs: tuple[int, ...] = ()
    #: Allocated for each call.
    workspaces: tuple[TensorParameter, ...] = ()
    #: Each must hold before anything is launched; the error is its message and its symbols' values.
    requirements: tuple[tuple[Formula, str], ...] = ()
    steps: tuple[Step, ...] = ()
    cuda_source: str = field(default="", repr=False)
    ptx: str = field(default="", repr=False)
    cubin: bytes = field(default=b"", repr=False)
    resources: Resources = Resources()
    explanation: str = field(default="", repr=False)
    #: For the compiler to repeat on a cache hit; the runtime only stores them.
    warnings: tuple[str, ...] = ()
    #: For the author to read: those of each launch's fast variant, in program order.
    schedules: tuple[Schedule, ...] = field(default=(), repr=False)
    #: For each step, the names of the tensors that it writes. Files of early releases do not say.
    writes: tuple[tuple[str, ...], ...] = field(default=(), repr=False)

    @property
    def passed_parameters(self) -> list[TensorParameter | ScalarParameter]:
        """Those that the caller passes: all but the outputs."""
        return [p for index, p in enumerate(self.parameters) if index not in self.outputs]

    @property
    def output_parameters(self) -> list[TensorParameter]:
        chosen = [self.parameters[index] for index in self.outputs]
        return [parameter for parameter in chosen if isinstance(parameter, TensorParameter)]
