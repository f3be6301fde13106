"""`activation(alpha * a @ b + beta * c + bias)`, for any sizes, views and batches."""

# An eager kernel declares its tensors by annotating its parameters again.
# mypy: disable-error-code="no-redef, valid-type"

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, no_type_check

import numpy as np

import tilegen
import tilegen.language as T
from tilegen.errors import ArgumentError
from tilegen.hardware.dtypes import DTYPES
from tilegen.ops import choice, gemm_tiles
from tilegen.ops.arrays import Tensor
from tilegen.ops.epilogue import Activation, dtype_named
from tilegen.runtime import Kernel

#: The operands' types that may meet, the accumulator's, and the result's unless it is theirs.
_FAMILIES = (
    (("float16",), "float32", None),
    (("bfloat16",), "float32", None),
    (("float32",), "float32", None),
    (("float64",), "float64", None),
    (("float8_e4m3fn", "float8_e5m2"), "float32", "bfloat16"),
    (("int8", "uint8"), "int32", "int32"),
)
_MOST_GRID_Z = 65535
#: In a shape, in place of a number of rows that is read at each launch.
_ANY_ROWS = -1
#: The numbers of rows that are compiled in, for problems that differ in nothing else.
_FIXED_ROWS: dict[Problem, set[int]] = {}
_MOST_FIXED_ROWS = 2


class Operand(NamedTuple):
    """A tensor as it lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    transposed: bool = False

    def declared(self) -> Any:
        if self.strides is None:
            return T.Tensor(self.sizes(), self.dtype)
        return T.StridedTensor(self.sizes(), self.strides, self.dtype)

    def sizes(self) -> tuple[Any, ...]:
        return tuple(T.dynamic("M") if size == _ANY_ROWS else size for size in self.shape)

    def tile(self, rows: int, columns: int) -> Any:
        return T.alloc_shared((columns, rows) if self.transposed else (rows, columns), self.dtype)

    def corner(self, batch: list[Any], row: Any, column: Any) -> tuple[Any, ...]:
        sizes = self.shape[:-2]
        own = zip(sizes, batch[len(batch) - len(sizes) :], strict=True)
        matrix = (column, row) if self.transposed else (row, column)
        return *(index if size > 1 else 0 for size, index in own), *matrix


class Problem(NamedTuple):
    a: Operand
    b: Operand
    out: Operand
    depth: int
    accum_dtype: str
    #: The type that the epilogue computes in.
    math_dtype: str
    scaled: bool = False
    c: Operand | None = None
    bias: Operand | None = None
    activation: Activation | None = None
    tensor_cores: bool = True


@tilegen.jit
@no_type_check
def product(A, B, alpha, C, beta, Bias, problem, block_M, block_N, block_K, warp_M, warp_N, stages):
    p, (*batch, M, N) = problem, problem.out.sizes()
    A: p.a.declared()
    B: p.b.declared()
    if p.scaled:
        alpha: T.dtype(p.math_dtype)
    if p.c:
        C: p.c.declared()
        beta: T.dtype(p.math_dtype)
    if p.bias:
        Bias: p.bias.declared()
    Out = T.empty(p.out.sizes(), p.out.dtype)

    threads, policy = gemm_tiles.warps(block_M, block_N, warp_M, warp_N)
    emitter = None if p.tensor_cores else "fma"
    name = (
        f"gemm_{p.a.dtype}_block{block_M}x{block_N}x{block_K}_warp{warp_M}x{warp_N}_stages{stages}"
        f"_accum_{p.accum_dtype}_{emitter or 'tensor_cores'}_kernel"
    )
    grid = T.ceildiv(N, block_N), T.ceildiv(M, block_M), math.prod(batch)
    with T.Kernel(*grid, threads=threads, name=name) as (bx, by, bz):
        a, b = p.a.tile(block_M, block_K), p.b.tile(block_K, block_N)
        total = T.alloc_fragment((block_M, block_N), p.accum_dtype)
        result = T.alloc_fragment((block_M, block_N), p.out.dtype)
        at = list(T.index_to_coordinates(bz, [max(size, 1) for size in batch])) if batch else []

        T.clear(total)
        for k in T.Pipelined(T.ceildiv(p.depth, block_K), num_stages=stages):
            T.copy(A[p.a.corner(at, by * block_M, k * block_K)], a)
            T.copy(B[p.b.corner(at, k * block_K, bx * block_N)], b)
            T.gemm(a, b, total, p.a.transposed, p.b.transposed, policy, emitter=emitter)

        for i, j in T.Parallel(block_M, block_N):
            place = (*at, by * block_M + i, bx * block_N + j)
            x = T.cast(total[i, j], p.math_dtype)
            if p.scaled:
                x = alpha * x
            if p.c:
                x = x + beta * T.cast(C[place], p.math_dtype)
            if p.bias:
                x = x + T.cast(Bias[place], p.math_dtype)
            result[i, j] = p.activation.function(x) if p.activation else x
        T.copy(result, Out[p.out.corner(at, by * block_M, bx * block_N)])
    return Out


def gemm(
    a: Any, b: Any, c: Any, bias: Any, alpha: Any, beta: Any, activation: Any, dtype: Any, tune: Any
) -> Any:
    """`ops.gemm` without gradients. The arguments are in the order of the PyTorch operator's."""
    left, right = Tensor.of("a", a), Tensor.of("b", b)
    shape = _result_shape(left.shape, right.shape)
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not isinstance(factor, Real):
            raise ArgumentError(f"{name} is {factor!r}\nPass a number.")
    if beta and c is None:
        raise ArgumentError(f"beta is {beta}, but there is no c\nPass c, or leave beta out.")
    addend = Tensor.of("c", c).broadcast("c", shape) if beta else None
    offset = None if bias is None else Tensor.of("bias", bias).broadcast("bias", shape)
    terms = [term.dtype for term in (addend, offset) if term]
    *types, default = call_types(left.dtype, right.dtype, terms, alpha, beta, activation)
    dtype = dtype_named("out_dtype", dtype, default)

    # Batches that share b are one tall matrix, whose tiles are full even if each has one row.
    tall = [term and term.folded() for term in (left, addend, offset)] if len(shape) > 2 else []
    folds = len(right.shape) == 2 and sum(map(bool, tall)) == 1 + len(terms)
    if folds and tall[0]:
        left, addend, offset = tall[0], tall[1], tall[2]
    (left, a_form), (right, b_form) = as_matrix(left), as_matrix(right)
    problem = Problem(
        a_form,
        b_form,
        Operand((math.prod(shape[:-1]), shape[-1]) if folds else shape, None, dtype),
        a_form.shape[-2 if a_form.transposed else -1],
        accum_dtype=types[0],
        math_dtype=types[1],
        scaled=alpha != 1,
        c=_form(addend) if addend else None,
        bias=_form(offset) if offset else None,
        activation=Activation.of(activation),
    )
    inputs = [left.value, right.value, *([alpha] if problem.scaled else [])]
    inputs += [*([addend.value, beta] if addend else []), *([offset.value] if offset else [])]
    out = _run(problem, inputs, tune)
    return Tensor.of("out", out).reshaped(shape, like=Tensor.of("a", a)) if folds else out


def _run(problem: Problem, inputs: list[Any], tune: bool) -> Any:
    """Where the number of rows keeps changing, as in serving, each power of two has one kernel."""
    (*batch, M, N), sizes = problem.out.shape, None
    if not batch and not problem.a.transposed:
        forms = {name: getattr(problem, name) for name in ("a", "out", "c", "bias")}
        loose = {k: f._replace(shape=(_ANY_ROWS, f.shape[1])) for k, f in forms.items() if f}
        fixed = _FIXED_ROWS.setdefault(general := problem._replace(**loose), set())
        if M in fixed or len(fixed) < _MOST_FIXED_ROWS:
            fixed.add(M)
        else:
            M = tilegen.next_power_of_2(max(M, 1))
            problem, sizes = general, {"M": M}

    def space(problem: Problem, target: object) -> list[dict[str, int]]:
        return gemm_tiles.space(math.prod(batch), M, N, problem.depth, DTYPES[problem.a.dtype].bits)

    return choice.run(product, problem, space, inputs, tune=tune, sizes=sizes)


def gemm_kernel(
    M: int,
    N: int,
    K: int,
    dtype: Any = "float16",
    *,
    block_M: int = 128,
    block_N: int = 128,
    block_K: int = 32,
    warp_M: int = 64,
    warp_N: int = 64,
    stages: int = 3,
    accum_dtype: Any = None,
    out_dtype: Any = None,
    tensor_cores: bool = True,
    transpose_A: bool = False,
    transpose_B: bool = False,
    activation: str | Callable[[Any], Any] | None = None,
    target: object = None,
    pass_configs: dict[Any, Any] | None = None,
) -> Kernel:
    """The kernel of `activation(a @ b)` on dense matrices, with the tiles of your choice."""
    dtype = dtype_named("dtype", dtype)
    accum, math_dtype, out = call_types(dtype, dtype, (), 1, 0, activation)
    problem = Problem(
        Operand((K, M) if transpose_A else (M, K), None, dtype, transpose_A),
        Operand((N, K) if transpose_B else (K, N), None, dtype, transpose_B),
        Operand((M, N), None, dtype_named("out_dtype", out_dtype, out)),
        K,
        dtype_named("accum_dtype", accum_dtype, accum),
        math_dtype,
        activation=Activation.of(activation),
        tensor_cores=tensor_cores,
    )
    blocks = {"block_M": block_M, "block_N": block_N, "block_K": block_K}
    function = tilegen.jit(product.func, target=target, pass_configs=pass_configs)
    kernel: Kernel = function.compile(
        problem=problem, **blocks, warp_M=warp_M, warp_N=warp_N, stages=stages
    )
    return kernel


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        batch = None
    if min(len(a), len(b)) < 2 or a[-1] != b[-2] or batch is None:
        raise ArgumentError(
            f"a has shape {a} and b has shape {b}, which cannot be multiplied\n"
            "Pass [..., M, K] and [..., K, N], with leading sizes that are equal or 1."
        )
    if math.prod(batch) > _MOST_GRID_Z:
        raise ArgumentError(f"the batch is {batch}\nPass {_MOST_GRID_Z} matrices at most.")
    return *batch, a[-2], b[-1]


def call_types(
    a: str, b: str, terms: Sequence[str], alpha: object, beta: object, activation: object
) -> tuple[str, str, str]:
    """The types of the accumulator, of the epilogue's arithmetic, and by default of the result."""
    whole = isinstance(alpha, Integral) and (isinstance(beta, Integral) or not beta)
    whole &= all("int" in term for term in terms) and activation in (None, "relu")
    for members, accumulator, result in _FAMILIES:
        if a in members and b in members:
            if accumulator == "int32" and not whole:
                return accumulator, "float32", "float32"
            return accumulator, accumulator, result or a
    families = "; ".join(" or ".join(members) for members, *_ in _FAMILIES)
    raise ArgumentError(f"a is {a} and b is {b}\nTake both from one of: {families}.")


def _form(tensor: Tensor, *, transposed: bool = False) -> Operand:
    return Operand(tensor.shape, tensor.strides, tensor.dtype, transposed)


def as_matrix(tensor: Tensor) -> tuple[Tensor, Operand]:
    """A view whose last axis is contiguous: the tensor, its transpose, or else a copy."""
    *batch, rows, columns = tensor.shape
    *steps, down, across = tensor.strides
    # A batch that repeats one matrix is a batch of one.
    batch = [size if step else 1 for size, step in zip(batch, steps, strict=True)]
    if tensor.is_addressable and across == 1 and down >= columns:
        view = tensor.view((*batch, rows, columns), (*steps, down, 1))
        return view, _form(view)
    if tensor.is_addressable and down == 1 and across >= rows:
        view = tensor.view((*batch, columns, rows), (*steps, across, 1))
        return view, _form(view, transposed=True)
    return (copy := tensor.dense()), _form(copy)
