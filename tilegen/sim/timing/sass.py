"""Reads one kernel's SASS from a cubin: its instructions, their control bits and its registers."""

from __future__ import annotations

import re
import struct
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilegen.errors import ArgumentError
from tilegen.toolkit import nvrtc

NO_SCOREBOARD = 7
_ITEM = re.compile(
    r"""^(?P<label>[\w.$]+):
    | \#\#\ File\ "\.nv_debug_ptx_txt[^"]*",\ line\ (?P<line>\d+)
    | /\*[0-9a-f]+\*/\s+(?P<guard>@!?\w+\s+)?(?P<opcode>[\w.]+)(?P<operands>[^;]*);
      \s*/\*\ 0x\w+\ \*/\s*/\*\ 0x(?P<control>\w+)""",
    re.X | re.M,
)
_LABEL = re.compile(r"(?<=`\()[\w.$]+|\.L_x_\d+")
#: Opens the attribute of `.nv.info` that holds a symbol's index and its count of registers.
_REGISTER_COUNT = b"\x04\x2f\x08\x00"


class Instruction(NamedTuple):
    #: Such as "LDS", and "LDS.128".
    name: str
    opcode: str
    operands: str
    predicated: bool
    #: The line of PTX that it comes from.
    line: int
    #: The least number of cycles before its warp's next instruction.
    stall: int
    #: The scoreboards that it holds until its result is written, and its sources are read.
    write_scoreboard: int
    read_scoreboard: int
    #: A bit for each scoreboard that must be clear before it issues.
    waits: int


@dataclass(frozen=True, eq=False)
class Sass:
    code: list[Instruction]
    #: Where control may go after each branch, call, return and exit. `len(code)` is the end.
    successors: dict[int, list[int]]
    registers: int


@lru_cache(maxsize=8)
def of_ptx(ptx: str, entry: str, target: str) -> Sass:
    return of_cubin(nvrtc.assemble_ptx(ptx, target), entry, ptx)


@lru_cache(maxsize=8)
def of_cubin(cubin: bytes, entry: str, ptx: str) -> Sass:
    _, found, text = _listing(cubin).partition(f"\n.text.{entry}:")
    if not found:
        raise ArgumentError(f"the cubin has no kernel named {entry!r}")
    code: list[Instruction] = []
    labels, line, lines = {}, 0, _lines_of_ptx(cubin, ptx)
    for item in _ITEM.finditer(text.partition("\n//-----")[0]):
        if item["label"]:
            labels[item["label"]] = len(code)
        elif item["line"]:
            line = lines.get(int(item["line"]), 0)
        else:
            opcode, bits = item["opcode"], int(item["control"], 16) >> 41
            head = opcode.partition(".")[0], opcode, item["operands"].strip(), bool(item["guard"])
            control = bits & 15, bits >> 5 & 7, bits >> 8 & 7, bits >> 11 & 63
            code.append(Instruction(*head, line, *control))
    return Sass(code, dict(_successors(code, labels)), _registers(cubin, entry))


@lru_cache(maxsize=2)
def _listing(cubin: bytes) -> str:
    return nvrtc.disassemble_with_lines(cubin)


def _successors(code: list[Instruction], labels: dict[str, int]) -> Iterator[tuple[int, list[int]]]:
    after_calls = [n + 1 for n, instruction in enumerate(code) if instruction.name == "CALL"]
    for n, (name, opcode, operands, predicated, *_) in enumerate(code):
        targets = [labels[label] for label in _LABEL.findall(operands) if label in labels]
        onward = [n + 1] if predicated else []
        if name == "BRA":
            # BRA.DIV leads to code for a diverged warp. Others may have a predicate as an operand.
            targets = [] if "DIV" in opcode else targets
            yield n, targets + (onward if operands.startswith("`") else [n + 1])
        elif name in ("BRX", "JMX", "BRXU"):
            yield n, (targets or sorted(set(labels.values()))) + onward
        elif name == "CALL":
            yield n, [*targets, n + 1]
        elif name == "RET":
            yield n, after_calls + onward
        elif name == "EXIT":
            yield n, [len(code), *onward]
        elif name == "BPT":
            yield n, onward


def _sections(cubin: bytes) -> dict[str, bytes]:
    """Those of an ELF file, by name."""
    (table,) = struct.unpack_from("<Q", cubin, 40)
    size, count, names_index = struct.unpack_from("<HHH", cubin, 58)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + n * size) for n in range(count)]
    names = headers[names_index][1]
    return {
        cubin[names + name : cubin.index(0, names + name)].decode(): cubin[start : start + length]
        for name, start, length in headers
    }


def _lines_of_ptx(cubin: bytes, ptx: str) -> dict[int, int]:
    """From the lines of the cubin's own copy of the PTX, which may have more, to the PTX's."""
    copy = _sections(cubin).get(".nv_debug_ptx_txt")
    if copy is None:
        raise ArgumentError("the cubin has no line information\nGive ptxas -lineinfo.")
    places = defaultdict(list)
    for number, line in enumerate(ptx.split("\n"), 1):
        places[line.strip()].append(number)
    lines, last = {}, 0
    for number, line in enumerate(copy.decode(errors="replace").split("\0"), 1):
        same = places.get(line.strip(), [])
        if re.search(r"\w.*[;,]", line) and (at := bisect(same, last)) < len(same):
            lines[number] = last = same[at]
    return lines


def _registers(cubin: bytes, entry: str) -> int:
    sections = _sections(cubin)
    for index, (name,) in enumerate(struct.iter_unpack("<I20x", sections[".symtab"])):
        at = sections[".nv.info"].find(_REGISTER_COUNT + struct.pack("<I", index))
        if at >= 0 and sections[".strtab"].startswith(entry.encode() + b"\0", name):
            return int(struct.unpack_from("<I", sections[".nv.info"], at + 8)[0])
    raise ArgumentError(f"the cubin does not say how many registers {entry} needs")
