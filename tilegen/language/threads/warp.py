"""Shuffles, votes, reductions and `ldmatrix`, in which the lanes of a warp take part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.constructs.buffers import as_box
from tilegen.language.threads.inline_ptx import Place, instruction, intrinsic, one_of, place, since
from tilegen.language.tiles.reductions import COMBINERS, reduce_kind
from tilegen.language.tracing.bits import reinterpret
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import cooperative, current_kernel, refuse
from tilegen.language.tracing.values import Value, convert, expression, named, scalar, type_of
from tilegen.language.tracing.vectors import lanewise

_ALL_LANES = 2**WARP_THREADS - 1
_MEMBER_MASK = hex(_ALL_LANES)
_MATRIX_ROW_BITS = 128


def _members(mask: Any) -> Value | None:
    """The lanes that take part, as a uint32; None for all of them."""
    lanes = _ALL_LANES if mask is None else integer(mask, "the mask of lanes")
    if isinstance(lanes, int) and not lanes & _ALL_LANES:
        refuse("the mask names no lane", "Set bit n for each lane n that takes part.")
    is_whole = isinstance(lanes, int) and lanes & _ALL_LANES == _ALL_LANES
    return None if is_whole else convert(lanes, "uint32")


def _among(what: str, code: str, mask: Any, *operands: Any, returns: Sequence[str] = ()) -> Any:
    """Issue `code`, with the mask of the lanes that take part as its last operand."""
    if (members := _members(mask)) is None:
        results = by_warp(what, f"{code} {_MEMBER_MASK}", *operands, returns=returns)
    else:
        cooperative(what)
        code = f"{code} ${len(returns) + len(operands)}"
        results = instruction(what, code, *operands, members, returns=returns)
    return results[0] if results else None


def _shuffle_among(mode: str, value: Value, lane: Value, width: int, mask: Any) -> Any:
    """A shuffle by some of the lanes, a word at a time."""
    clamp = (WARP_THREADS - width) << 8 | (0 if mode == "up" else WARP_THREADS - 1)
    code = f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp},"

    @lanewise
    def move(word: Any) -> Any:
        return _among("a shuffle", code, mask, word, lane, returns=["uint32"])

    if value.dtype.bits == 64:
        return reinterpret(move(reinterpret(value, "uint32x2")), value.dtype)
    if value.dtype.bits <= 8:
        wide = "float32" if is_float(value.type) else "int32"
        return convert(_shuffle_among(mode, convert(value, wide), lane, width, mask), value.dtype)
    bits = f"uint{value.dtype.bits}"
    return reinterpret(
        convert(move(convert(reinterpret(value, bits), "uint32")), bits), value.dtype
    )


def _shuffle(mode: str) -> Callable[..., Any]:
    @lanewise
    def function(value: Any, lane: Any, width: Any = WARP_THREADS, mask: Any = _ALL_LANES) -> Any:
        tracer, lanes = cooperative("a shuffle"), static(width, "a shuffle's width", 1)
        if WARP_THREADS % lanes:
            refuse(f"a shuffle's width is {lanes}", "Use a power of two up to 32.")
        other = convert(integer(lane, "a lane"), "int32")
        if _members(mask) is not None:
            return _shuffle_among(mode, convert(value, type_of(scalar(value))), other, lanes, mask)
        data = expression(value)
        result = ex.variable(tracer.target_name("shuffled"), ex.dtype_of(data))
        tracer.emit(ir.Intrinsic("shuffle", (mode, data, other.use(), ex.const(lanes)), result))
        return Value(result, tracer.frames[-1])

    @functools.wraps(function)
    def with_cudas_names(*arguments: Any, **keywords: Any) -> Any:
        renamed = {"lane" if key in ("srcLane", "delta") else key: v for key, v in keywords.items()}
        return function(*arguments, **renamed)

    return with_cudas_names


shfl_sync, shfl_xor, shfl_up, shfl_down = map(_shuffle, ("idx", "bfly", "up", "down"))


def tvm_warp_shuffle(mask: Any, value: Any, warp_id: Any, width: Any, warp_size: Any) -> Any:
    return shfl_sync(value, warp_id, width, mask)


def _warp_reduction(name: str) -> Callable[..., Any]:
    @lanewise
    def function(value: Any, width: Any = WARP_THREADS, mask: Any = _ALL_LANES) -> Any:
        """The reduction over each group of `width` lanes, in all of them."""
        value, lanes = scalar(value), static(width, "a reduction's width", 1)
        combine = COMBINERS[reduce_kind(name, type_of(value))]
        for step in reversed(range((lanes - 1).bit_length())):
            value = named("partial", value) if isinstance(value, Value) else value
            value = combine(value, shfl_xor(value, 1 << step, lanes, mask))
        return value

    return function


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warp_reduction, ("sum", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor = map(_warp_reduction, ("and", "or"))


def sync_warp(mask: Any = None) -> None:
    if _members(mask) is None:
        intrinsic("sync_warp")
    else:
        _among("T.sync_warp", "bar.warp.sync", mask)


def by_warp(what: str, code: str, *operands: Any, **options: Any) -> list[Value]:
    """`instruction`, for one that needs every lane."""
    cooperative(what)
    if (threads := prod(current_kernel(what).threads)) % WARP_THREADS:
        refuse(f"{what} needs whole warps, not {threads} threads", "Launch a multiple of 32.")
    return instruction(what, code, *operands, **options)


def _vote(name: str, mode: str, dtype: str) -> Callable[..., Any]:
    def function(predicate: Any, mask: Any = _ALL_LANES) -> Any:
        code = f"vote.sync.{mode} $0, $1,"
        return _among(f"T.{name}", code, mask, convert(predicate, "bool"), returns=[dtype])

    return function


any_sync = _vote("any_sync", "any.pred", "bool")
all_sync = _vote("all_sync", "all.pred", "bool")
uniform_sync = _vote("uniform_sync", "uni.pred", "bool")
ballot_sync = _vote("ballot_sync", "ballot.b32", "uint32")


def _match(mode: str, value: Any, mask: Any) -> Any:
    what, value = f"T.match_{mode}_sync", convert(value, type_of(scalar(value)))
    bits = one_of(value.dtype.bits, (32, 64), f"the width of {what}")
    return _among(what, f"match.{mode}.sync.b{bits} $0, $1,", mask, value, returns=["uint32"])


def match_any_sync(value: Any, mask: Any = _ALL_LANES) -> Any:
    """The mask of the lanes that hold the same bits as this one."""
    return _match("any", value, mask)


def match_all_sync(value: Any, mask: Any = _ALL_LANES) -> Any:
    """`mask` if all its lanes hold the same bits, else 0."""
    return _match("all", value, mask)


def elect_sync() -> Any:
    """True in one lane of the warp, always the same."""
    code = f"elect.sync _|$0, {_MEMBER_MASK}"
    return by_warp("T.elect_sync", code, returns=["bool"], targets=since(90))[0]


def redux(operation: str, value: Any) -> Any:
    """The reduction of a 32-bit value over the warp, in one instruction."""
    one_of(operation, ("add", "min", "max", "and", "or", "xor"), "the operation of T.redux")
    types = {"int32": "s32", "uint32": "u32"}
    if operation in ("min", "max"):
        types["float32"] = "f32"
    dtype = one_of(type_of(scalar(value)), types, f"the type of T.redux with {operation}")
    kind = "b32" if operation in ("and", "or", "xor") else types[dtype]
    targets = ("sm_100a", "sm_103a") if kind == "f32" else since(80)
    code = f"redux.sync.{operation}.{kind} $0, $1, {_MEMBER_MASK}"
    what = f"T.redux of {dtype}"
    return by_warp(what, code, convert(value, dtype), returns=[dtype], targets=targets)[0]


def _matrix_row(start: Any, role: str, what: str) -> Place:
    box = as_box(start, f"the row of {what}")
    return place(box.row(_MATRIX_ROW_BITS // box.dtype.bits), role, f"the row of {what}", "shared")


def _matrix_shape(count: Any, trans: bool, what: str) -> str:
    one_of(count, (1, 2, 4), f"the number of matrices of {what}")
    return f"sync.aligned.m8n8.x{count}{'.trans' * bool(trans)}.shared.b16"


# Other lanes touch the row that a lane names, which the compiler's barriers do not foresee.
_MEET = f"bar.warp.sync {_MEMBER_MASK}"


def ldmatrix(row: Any, count: int = 4, trans: bool = False) -> list[Any]:
    """A uint32 of each of `count` 8 x 8 matrices. Lane 8m + r names the start of m's row r."""
    shape = _matrix_shape(count, trans, "T.ldmatrix")
    results = ", ".join(f"${n}" for n in range(count))
    code = f"{_MEET}; ldmatrix.{shape} {{{results}}}, [${count}]; {_MEET}"
    start = _matrix_row(row, "r", "T.ldmatrix")
    return by_warp("T.ldmatrix", code, start, returns=["uint32"] * count)


def stmatrix(row: Any, words: list[Any], trans: bool = False) -> None:
    """The reverse of `ldmatrix`."""
    code = f"{_MEET}; stmatrix.{_matrix_shape(len(words), trans, 'T.stmatrix')} [$0], $1; {_MEET}"
    for word in words:
        one_of(type_of(scalar(word)), ("uint32", "int32"), "the type of a word of T.stmatrix")
    start, data = _matrix_row(row, "w", "T.stmatrix"), [convert(word, "uint32") for word in words]
    by_warp("T.stmatrix", code, start, data, targets=since(90))
