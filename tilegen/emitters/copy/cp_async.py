"""Copies from global to shared memory by `cp.async`, of 4 to 16 bytes for each thread."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tilegen.emitters.asm import Address
from tilegen.emitters.builder import Builder
from tilegen.emitters.storage import Memory
from tilegen.ir.expr import Expr, const, constant


def copy_async(
    out: Builder,
    address: Expr,
    source: Memory,
    indices: Sequence[Expr],
    count: int,
    wanted: Expr,
    origin: Expr | None = None,
) -> None:
    """cp.async of `count` elements, which are zeros unless they exist and are `wanted`."""
    size_bytes = count * source.bits // 8
    source.rely_on_alignment(size_bytes)
    operands = [
        Address(address),
        Address(source.address(indices) if origin is None else origin),
        size_bytes,
    ]
    present = tirx.all(wanted, source.guard(indices))
    if constant(present) != 1:
        operands.append(tirx.Select(present, const(size_bytes), const(0)))
    hint, policy = source.hint
    out.ptx(
        f"cp.async.{'cg' if size_bytes == 16 else 'ca'}.shared.global{hint}", *operands, *policy
    )
