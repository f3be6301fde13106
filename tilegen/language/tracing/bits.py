"""The bits of values: reading them as another type, and rounding floats stochastically."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

import ml_dtypes

from tilegen.hardware.dtypes import DTYPES
from tilegen.ir import expr as ex
from tilegen.language.tracing.dtypes import is_float
from tilegen.language.tracing.indices import integer
from tilegen.language.tracing.tracer import refuse
from tilegen.language.tracing.values import (
    DType,
    Value,
    apply,
    binary,
    convert,
    derived,
    expression,
    named,
    scalar,
    select,
    type_of,
)
from tilegen.language.tracing.vectors import Vector, lanes_of, lanewise

_MANTISSA_BITS = 23
#: How many random bits decide a rounding: all that are dropped, up to this many.
_MOST_RANDOM_BITS = 16


def _same_bits(value: Any, dtype: str) -> Value:
    source = type_of(value)
    if source == dtype or not (is_float(source) or is_float(dtype)):
        return convert(value, dtype)
    return derived(ex.call("reinterpret", dtype, expression(value)), value)


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width. The type may also come first.

    Either may be a vector, whose first lane has the lowest bits.
    """
    if isinstance(value, str):
        value, dtype = dtype, value
    lanes, wanted = [scalar(lane) for lane in lanes_of(value)], DType(dtype)
    source = DType(type_of(lanes[0])).with_lanes(len(lanes))
    old, new = source.bits, wanted.bits
    if old * source.lanes != new * wanted.lanes:
        refuse(
            f"T.reinterpret from {source} ({old * source.lanes} bits) to {wanted} "
            f"({new * wanted.lanes} bits)",
            "The widths must agree. T.cast the value to a type of that width first.",
        )
    if old != new:
        words = [convert(_same_bits(lane, f"uint{old}"), f"uint{max(old, new)}") for lane in lanes]
        if old < new:
            starts = range(0, len(words), per := new // old)
            parts = [reduce(or_, (words[s + n] << n * old for n in range(per))) for s in starts]
        else:
            parts = [word >> shift for word in words for shift in range(0, old, new)]
        lanes = [convert(part, f"uint{new}") for part in parts]
    results = [_same_bits(lane, wanted.element) for lane in lanes]
    return Vector(results) if wanted.lanes > 1 else results[0]


def round_stochastically(value: Any, dtype: str, random: Any, saturate: bool) -> Any:
    """`value` as `dtype`, rounded away from zero with the probability of its dropped fraction.

    The lanes of a vector share one word, each turned by its own amount: 0, 16, 8, 24, 4... bits.
    """
    if not is_float(dtype) or DTYPES[dtype].bits > 16 or dtype == "float8_e8m0fnu":
        refuse(f"{dtype} cannot be rounded to stochastically", "Use a float of 4 to 16 bits.")
    if isinstance(value, Vector) and not isinstance(random, Vector):
        word = named("random", convert(integer(random, "`rbits`"), "uint32"))
        turns = (int(f"{lane % 32:05b}"[::-1], 2) for lane in range(len(value)))
        random = Vector(word >> turn | word << 32 - turn if turn else word for turn in turns)
    return _round_lane(value, dtype, random, saturate)


@lanewise
def _round_lane(value: Any, dtype: str, random: Any, saturate: bool) -> Value:
    """Adds random bits below the last one kept, and truncates, as `cvt.rs` does."""
    limits = ml_dtypes.finfo(DTYPES[dtype].numpy)
    dropped = _MANTISSA_BITS - int(limits.nmant)
    count = min(dropped, _MOST_RANDOM_BITS)
    noise = convert(integer(random, "`rbits`"), "uint32") & (1 << count) - 1
    wide = named("wide", convert(value, "float32"))
    size = reinterpret(abs(wide), "uint32") + (noise << dropped - count)
    size = reinterpret(size >> dropped << dropped, "float32")
    if dtype != "bfloat16":  # Its subnormals are float32's.
        step = float(limits.smallest_subnormal)
        steps = (convert(abs(wide) * (2**count / step), "uint32") + noise) >> count
        is_subnormal = abs(wide) < float(limits.smallest_normal)
        size = select(is_subnormal, convert(steps, "float32") * step, size)
    if saturate:
        size = binary("min", size, float(limits.max))
    return convert(select(wide == wide, apply("copysign", "float32", size, wide), wide), dtype)
