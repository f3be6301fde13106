"""The text of `kernel.explain()`."""

from __future__ import annotations

from collections.abc import Iterator

from tilegen.compiler.variants import Variant
from tilegen.ir.expr import constant
from tilegen.ir.printer import show
from tilegen.passes.program import SLOW
from tilegen.toolkit.nvrtc import Usage

_TOPICS = ("gemm", "schedule", "layout")


def explain(entry: str, variant: Variant, usage: Usage) -> Iterator[str]:
    program, arena = variant.program, variant.code.arena
    yield f"{entry} for {program.target}"
    if constant(variant.condition) != 1:
        yield f"runs if: {show(variant.condition)}"
    tensor = f", {arena.tmem_columns} columns of tensor memory" if arena.tmem_columns else ""
    yield (
        f"resources: {variant.code.roles.threads} threads, {usage.registers} registers at entry, "
        f"{arena.shared_bytes} bytes of shared memory{tensor}"
    )
    if registers := variant.code.roles.registers:
        yield "roles: a producer warpgroup with {} registers a thread; consumers have {}".format(
            *registers
        )
    for topic in _TOPICS:
        yield from (f"{topic}: {n.span}: {n.text}" for n in program.notes if n.topic == topic)
    for tile, size in arena.sizes.items():
        space = "bytes of shared memory" if tile.scope == "shared" else "columns of tensor memory"
        yield f"memory: {tile.name}: {size} {space} from {arena.starts[tile]}"
    yield from (f"{SLOW}: {n.span}: {n.text}" for n in program.notes if n.topic == SLOW)
    if usage.spill_bytes:
        yield f"{SLOW}: {program.kernel.span}: {spilling(entry, usage)}"
    yield from map(repr, program.schedules)
    yield ""


def spilling(entry: str, usage: Usage) -> str:
    return (
        f"{entry} spills {usage.spill_bytes} bytes of registers in each thread. "
        "Use smaller tiles or more threads."
    )
