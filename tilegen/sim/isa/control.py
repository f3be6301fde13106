"""Moves, exits, traps, hints, and the runtime's printf and assert (PTX ISA 9.7.9 and 9.7.12)."""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilegen.sim import memory
from tilegen.sim.decode import Decoder, Run, UnsupportedError, decodes, nothing
from tilegen.sim.in_flight import InFlight
from tilegen.sim.lanes import Array, Registers, first_lane, interleave, storage
from tilegen.sim.machine import Warp
from tilegen.sim.memory import FaultError
from tilegen.sim.parser import TYPE_BITS, Address
from tilegen.sim.special_registers import CLOCKS

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z)?([diuoxXcspfFeEgGaA%])")


@decodes("mov")
def _move(d: Decoder) -> Run:
    kind = d.type()
    targets, origins = d.vector(0), d.vector(1)
    if len(targets) > 1 or len(origins) > 1:
        return _regroup(d, kind, len(origins), len(targets))
    result = d.result(0, kind)
    if origins[0] in CLOCKS:
        return _clock(result, storage(TYPE_BITS[kind]))
    source, d.site.pure = d.source(1, kind), True

    def run(warp: Warp, r: Registers) -> None:
        r[result] = r[source]

    return run


def _clock(result: int, dtype: np.dtype[Any]) -> Run:
    """Time is the warp's count of instructions."""

    def run(warp: Warp, r: Registers) -> None:
        warp.steps += 1
        r[result] = warp.filled(warp.steps, int).astype(dtype)

    return run


def _regroup(d: Decoder, kind: str, inputs: int, outputs: int) -> Run:
    """Packs or unpacks a vector, also of accumulators that a wgmma has yet to produce."""
    bits = TYPE_BITS[kind]
    sources = d.sources(1, None, f"b{bits // inputs}")
    results = d.results(0, None, f"b{bits // outputs}")
    dtype = storage(bits // outputs)

    def regroup(*values: Array) -> Array:
        if outputs == 1:
            return interleave(values).view(dtype)[None]
        joined = values[0] if inputs == 1 else interleave(values)
        return np.ascontiguousarray(joined.view(dtype).reshape(-1, outputs).T)

    d.widen(regroup, sources)

    def run(warp: Warp, r: Registers) -> None:
        values = [r[slot] for slot in sources]
        parts: Any
        if InFlight in map(type, values):
            parts = InFlight.derive(values, regroup, outputs)
        else:
            parts = regroup(*values)
        for n, slot in enumerate(results):
            r[slot] = parts[n]

    return run


@decodes("ret", "exit")
def _exit(d: Decoder) -> Run:
    d.take("uni")
    d.site.plain = False
    return lambda warp, r: []


@decodes("brx.idx")
def _indexed_branch(d: Decoder) -> Run:
    d.take("uni")
    d.site.plain = False
    index = d.source(0)
    labels = [d.names.label(name) for name in d.names.branch_targets[d.scalar(1)]]

    def run(warp: Warp, r: Registers) -> list[tuple[int, int]]:
        choices = warp.groups(index)
        if choices[-1][0] >= len(labels):
            raise FaultError(f"the branch index is {choices[-1][0]}, of {len(labels)} targets")
        return [(labels[choice].index, mask) for choice, mask in choices]

    return run


@decodes("trap", "brkpt")
def _trap(d: Decoder) -> Run:
    def run(warp: Warp, r: Registers) -> None:
        raise FaultError("the kernel trapped")

    return run


@decodes("nanosleep", "pmevent", "griddepcontrol.launch_dependents", "applypriority", "discard")
@decodes("prefetch", "prefetchu", "cp.async.bulk.prefetch", "cp.async.bulk.prefetch.tensor")
def _hint(d: Decoder) -> Run:
    d.ignore("")
    return nothing


@decodes("createpolicy")
def _policy(d: Decoder) -> Run:
    d.ignore("")
    result = d.result(0, "b64")
    return lambda warp, r: warp.write(result, warp.filled(0, np.uint64))


def _bytes_at(warp: Warp, lane: int, address: int) -> memoryview:
    """Memory from a generic address to the end of its variable."""
    if address >> memory.WINDOW_BITS == memory.WINDOWS["local"]:
        return warp.local.data.reshape(32 * warp.batch, -1)[lane, address & 0xFFFFFFFF :].data
    region, offset = memory.global_offset(warp, address, lane)
    region.require(offset, offset + 1, lane)
    return region.data[offset : region.end].data


def _string(warp: Warp, lane: int, address: int) -> str:
    return bytes(_bytes_at(warp, lane, address)[:65536]).split(b"\0")[0].decode(errors="replace")


def _format(warp: Warp, lane: int, template: int, arguments: int) -> str:
    """C's printf; each argument lies at its natural alignment."""
    data, at = _bytes_at(warp, lane, arguments) if arguments else b"", 0

    def convert(match: re.Match[str]) -> str:
        nonlocal at
        flags, size, letter = match.groups()
        if letter == "%":
            return "%"
        code = "Q" if letter in "sp" or size in ("l", "ll", "z") else "I"
        code = "d" if letter in "fFeEgGaA" else code.lower() if letter in "di" else code
        at += -at % struct.calcsize(code) + struct.calcsize(code)
        if at > len(data):
            raise FaultError("printf has fewer arguments than its format asks for", lane)
        (value,) = struct.unpack_from(code, data, at - struct.calcsize(code))
        if letter in "aAp":
            return str(hex(value) if letter == "p" else value.hex())
        if letter in "cs":
            value = chr(value & 0xFF) if letter == "c" else _string(warp, lane, value)
        return str(f"%{flags}{letter}" % value)

    return _CONVERSION.sub(convert, _string(warp, lane, template))


@decodes("call")
def _external_call(d: Decoder) -> Run:
    """The linker has inlined every function that has a body."""
    d.take("uni")
    name = next((operand for operand in d.operands if isinstance(operand, str)), "")
    if name not in ("vprintf", "__assertfail"):
        raise UnsupportedError(f"it does not have the function {name}, nor indirect calls")
    if name == "vprintf":
        d.alone()
    names = d.vector(d.operands[-1], 2 if name == "vprintf" else 5)
    pointers = [d.names.pointer(Address(name, 0, ()), "param") for name in names]

    def reader(n: int, size: int = 8) -> Callable[[Warp, int], int]:
        return lambda w, lane: int(memory.load(w, d.site, pointers[n], size, 1 << lane)[lane])

    first, second, line = reader(0), reader(1), reader(2, 4)

    def vprintf(warp: Warp, r: Registers) -> None:
        for lane in warp.each_lane():
            if warp.grid.options.prints:
                sys.stdout.write(_format(warp, lane, first(warp, lane), second(warp, lane)))

    def assert_fail(warp: Warp, r: Registers) -> None:
        lane = first_lane(warp.mask)
        message, file = (_string(warp, lane, read(warp, lane)) for read in (first, second))
        raise FaultError(f"assertion failed: {message}\nThe source is {file}:{line(warp, lane)}.")

    return vprintf if name == "vprintf" else assert_fail
