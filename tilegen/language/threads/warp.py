"""Exchanges between the lanes of a warp, all of which must take part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegen.hardware.targets import WARP_THREADS
from tilegen.ir import expr as ex
from tilegen.ir import nodes as ir
from tilegen.language.tiles.reductions import COMBINERS, reduce_kind
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import cooperative, refuse
from tilegen.language.tracing.values import Value, expression, named, scalar, type_of

_ALL_LANES = 2**WARP_THREADS - 1


def _shuffle(mode: str) -> Callable[..., Value]:
    def function(value: Any, lane: Any, width: Any = WARP_THREADS, mask: Any = _ALL_LANES) -> Value:
        tracer, lanes = cooperative("a shuffle"), static(width, "a shuffle's width", 1)
        if WARP_THREADS % lanes:
            refuse(f"a shuffle's width is {lanes}", "Use a power of two up to 32.")
        if static(mask, "a shuffle's mask", -1) & _ALL_LANES != _ALL_LANES:
            refuse("a shuffle's mask must name all 32 lanes", "Use `width` for smaller groups.")
        data, other = expression(value), expression(integer(lane, "a lane"), "int32")
        result = ex.variable(tracer.target_name("shuffled"), ex.dtype_of(data))
        tracer.emit(ir.Intrinsic("shuffle", (mode, data, other, ex.const(lanes)), result))
        return Value(result, tracer.frames[-1])

    return function


shfl_sync, shfl_xor, shfl_up, shfl_down = map(_shuffle, ("idx", "bfly", "up", "down"))


def tvm_warp_shuffle(mask: Any, value: Any, warp_id: Any, width: Any, warp_size: Any) -> Value:
    return shfl_sync(value, warp_id, width, mask)


def _warp_reduction(name: str) -> Callable[[Any], Any]:
    def function(value: Any) -> Any:
        value = scalar(value)
        combine = COMBINERS[reduce_kind(name, type_of(value))]
        for distance in (16, 8, 4, 2, 1):
            value = named("partial", value) if isinstance(value, Value) else value
            value = combine(value, shfl_xor(value, distance))
        return value

    return function


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warp_reduction, ("sum", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor = map(_warp_reduction, ("and", "or"))
