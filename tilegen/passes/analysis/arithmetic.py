"""Rough cycles of element-wise work, from a count of its operations and the pipes' widths."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from tvm import ir, tirx

from tilegen.emitters.mma.registry import is_built_in
from tilegen.emitters.thread.float_pairs import POLYNOMIAL_PERIOD, POLYNOMIAL_STEPS, is_shared_exp2
from tilegen.emitters.thread.two_wide import PackedLoop
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.machine import SCHEDULERS, Machine
from tilegen.hardware.targets import WARP_THREADS, Threads
from tilegen.ir.expr import DIVISIONS, Expr, Var, called, constant, dtype_of, nodes_in
from tilegen.ir.intrinsics import FLOAT_FUNCTIONS
from tilegen.ir.nodes import Stmt
from tilegen.layout.core import REG
from tilegen.passes.analysis.sampling import DATA, VARIABLES, Sampler
from tilegen.passes.nodes import Fold, Mma, Rearrange, Transfer
from tilegen.passes.program import TileProgram

#: Instructions of one thread, by the row of `Machine` that has their pipe's width.
Instructions = dict[str, float]
FMA, INTEGER, PACK = "fma_lanes", "integer_lanes", "pack_lanes"
MUFU, DOUBLE = "mufu_lanes", "double_lanes"

_LITERALS = (tirx.IntImm, tirx.FloatImm)
_LEAVES = (*_LITERALS, ir.Var)
_RING = (tirx.Add, tirx.Sub, tirx.Mul)
_LOGIC = {tirx.Min, tirx.Max, tirx.Select, tirx.LShift, tirx.RShift, tirx.BitwiseAnd}
_LOGIC |= {tirx.BitwiseOr, tirx.BitwiseXor, tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE}
_OPERATIONS = {*_RING, *_LOGIC, *DIVISIONS, tirx.Cast, ir.Call}
#: In a larger expression, nothing is looked for that iterations could share.
_MOST_NODES = 128
#: About how many instructions surround the MUFU of an exact division or function, and divide an
#: integer by a constant and by a variable.
_EXACT, _BY_CONSTANT, _BY_VARIABLE = 8, 3, 16
_ROUNDING_FLAGS = "fmad", "ftz", "prec-div"


class Context(NamedTuple):
    """The loops around an expression, which decide how much of it iterations share."""

    #: How many values a thread takes of each variable of a parallel loop, and of them in a vector.
    iterations: Mapping[object, int]
    vector: int
    #: In thread-level code, the counter of the innermost loop.
    counter: Var | None
    #: If the parallel loop is computed two-wide. The expression is then its store's value.
    packed: PackedLoop | None = None


def count_instructions(expr: Expr, sampler: Sampler, at: Context, *, fast: bool) -> Instructions:
    """For one iteration.

    What does not depend on a variable is worked out once for all its values, and an address once
    for each vector. Sums and products of integers are taken to fold into addresses, and a float
    sum to fuse with a product.
    """
    found: Instructions = dict.fromkeys((FMA, INTEGER, PACK, MUFU, DOUBLE), 0.0)
    fusing: dict[tuple[str, bool], float] = defaultdict(float)
    nodes = [] if type(expr) in _LEAVES else [n for n in nodes_in(expr) if type(n) in _OPERATIONS]
    pairs = dict(at.packed.two_wide_steps(expr)) if at.packed else {}
    for node in nodes:
        kind, dtype = type(node), dtype_of(node)
        pipe, is_float = DOUBLE if dtype == "float64" else FMA, "float" in dtype
        if kind in _RING and not is_float:
            continue
        share, is_address = 1.0, False
        if len(nodes) <= _MOST_NODES:
            sources = sampler.sources(node)
            share /= prod(count for var, count in at.iterations.items() if var not in sources)
            is_address = not is_float and DATA not in sources
            if is_address and at.counter is not None and not sources & {at.counter, VARIABLES}:
                continue
        if steps_of_a_pair := pairs.get(node.__chandle__()):
            found[INTEGER] += share * steps_of_a_pair[0] / 2
            found[FMA] += share * steps_of_a_pair[1] / 2
        elif kind is tirx.Cast:
            pipe, steps = _conversion(node)
            found[pipe] += share * steps
        elif kind in _RING:
            fusing[pipe, kind is tirx.Mul] += share
        elif kind is ir.Call and called(node)[0] == "fma":
            found[pipe] += share
        elif kind is ir.Call and called(node)[0] not in FLOAT_FUNCTIONS:
            found[INTEGER] += share * (called(node)[0] != "reinterpret")
        elif is_shared_exp2(node):
            part = 2 / POLYNOMIAL_PERIOD
            found[MUFU] += share * (1 - part)
            for name, steps in zip((FMA, INTEGER), POLYNOMIAL_STEPS, strict=True):
                found[name] += share * part * steps
        elif is_float and kind not in _LOGIC:
            found[MUFU] += share
            found[pipe] += 0 if fast else share * _EXACT
        else:
            found[INTEGER] += _integer_steps(node) * min(share, 1 / at.vector if is_address else 1)
    for pipe in (FMA, DOUBLE):
        found[pipe] += max(fusing[pipe, True], fusing[pipe, False])
    return found


def _conversion(cast: Expr) -> tuple[str, float]:
    """The pipe of a cast, and its instructions for each element."""
    source, result = dtype_of(cast.value), dtype_of(cast)
    if type(cast.value) in _LITERALS or "bool" in (source, result):
        return PACK, 0
    return (
        (MUFU, 1) if ("float" in source) != ("float" in result) else (PACK, ("float" in source) / 2)
    )


def _integer_steps(node: Expr) -> int:
    if not isinstance(node, DIVISIONS):
        return 1
    divisor = constant(node.b)
    return _BY_VARIABLE if divisor is None else _BY_CONSTANT if divisor & (divisor - 1) else 1


def has_float_pairs(program: TileProgram) -> bool:
    """NVRTC's flags do not reach inline PTX, so it must not override one that the author gave."""
    options = program.options
    is_authors = any(word in flag for flag in options.nvrtc_flags for word in _ROUNDING_FLAGS)
    return not is_authors and options.float_pairs is not False and program.target.has_tcgen05


def pipe_cycles(instructions: Instructions, warps: float, machine: Machine) -> float:
    """The cycles of the busiest pipe, or of the issue slots, if `warps` each run these."""
    pipes = (count / getattr(machine, pipe) for pipe, count in instructions.items())
    issue = sum(instructions.values()) / (SCHEDULERS * WARP_THREADS)
    return warps * WARP_THREADS * max([issue, *pipes])


def peak_cycles(mma: Mma, machine: Machine) -> float:
    """What a product would take at the peak rate of the tensor cores."""
    row_bits = mma.a.extents[mma.dims[0][1]] * packed_bits(mma.plan.a.dtype)
    return prod(mma.c.extents) * row_bits / 16 / machine.tensor_fmas


def tensor_cycles(mma: Mma, machine: Machine) -> float:
    """What it does take of them. A plug-in's cost need only rank it among the others."""
    return mma.plan.cycles or (mma.plan.cost if is_built_in(mma.by) else peak_cycles(mma, machine))


def tile_cycles(stmt: Stmt, threads: Threads, program: TileProgram) -> float:
    """Of a reduction, a shuffle of a fragment, or a move to or from tensor memory; else 0."""
    machine = program.target.machine
    if isinstance(stmt, Transfer):
        rate = machine.tmem_read_bytes if stmt.load else machine.tmem_write_bytes
        return stmt.fragment.size * packed_bits(stmt.fragment.dtype) / 8 / rate
    if not isinstance(stmt, Fold | Rearrange):
        return 0
    elements = program.layouts[stmt.src].extent(REG)
    if isinstance(stmt, Rearrange):
        return elements * threads.warps * WARP_THREADS * 4 / machine.shared_bytes_per_cycle
    return pipe_cycles({FMA if stmt.kind == "sum" else INTEGER: elements}, threads.warps, machine)
