"""Reads SASS: instructions, the loops they form, and the tensor-core work in those."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*?)\s*;")
_LABEL = re.compile(r"(\.L\w+):(?=[^/]*/\*([0-9a-f]+)\*/)")
MMA = r"[HQI]G?MMA|UTC[HQIO]MMA"


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    opcode: str
    operands: str

    def __str__(self) -> str:
        return f"{self.opcode} {self.operands}".strip()

    def matches(self, pattern: str) -> bool:
        """Whether the instruction, without its guard, starts with the regular expression."""
        return re.match(pattern, str(self)) is not None

    def flops(self, tcgen05_columns: int) -> int:
        """One warp's share of an MMA. A tcgen05 MMA's shape is in a register, so it is given."""
        if shape := re.match(r"[HQI]GMMA\.64x(\d+)x(\d+)", self.opcode):
            return 2 * 16 * int(shape[1]) * int(shape[2])
        if shape := re.match(r"[HQI]MMA\.168(\d+)", self.opcode):
            return 2 * 16 * 8 * int(shape[1])
        if self.matches("UTCHMMA"):
            return 2 * (256 if ".2CTA" in self.opcode else 128) * tcgen05_columns * 16
        return 0


@dataclass(frozen=True)
class Code:
    """Instructions in the order of their addresses."""

    instructions: tuple[Instruction, ...]

    def __len__(self) -> int:
        return len(self.instructions)

    def __str__(self) -> str:
        return "\n".join(f"{i.address:04x} {i.guard:6}{i}" for i in self.instructions)

    def find(self, pattern: str) -> list[Instruction]:
        return [each for each in self.instructions if each.matches(pattern)]

    def count(self, pattern: str) -> int:
        return len(self.find(pattern))

    def between(self, first: Instruction, last: Instruction) -> Code:
        """What a loop runs after `first` and before `last`, which may be in the next trip."""
        start = self.instructions.index(first) + 1
        turned = self.instructions[start:] + self.instructions[:start]
        return Code(turned[: turned.index(last)])

    def per_megaflop(self, tcgen05_columns: int = 0) -> float:
        """Warp instructions for each million operations of the tensor cores."""
        return 1e6 * len(self) / sum(each.flops(tcgen05_columns) for each in self.instructions)


class Function(Code):
    @cached_property
    def _successors(self) -> list[list[int]]:
        index = {each.address: n for n, each in enumerate(self.instructions)}
        found = []
        for n, each in enumerate(self.instructions):
            jumps = each.matches(r"BRA\b")
            targets = [index[int(each.operands.rpartition("0x")[2], 16)]] if jumps else []
            conditional = each.guard or (jumps and "," in each.operands)
            if (conditional or not each.matches(r"(BRA|EXIT|RET)\b")) and n + 1 < len(self):
                targets.append(n + 1)
            found.append(targets)
        return found

    def _loop(self, head: int, tail: int, predecessors: list[list[int]]) -> set[int]:
        """What reaches `tail` without passing `head`; nothing if the function's entry does."""
        body, pending = {head}, [tail]
        while pending:
            if (n := pending.pop()) not in body:
                if n == 0:
                    return set()
                body.add(n)
                pending += predecessors[n]
        return body

    @cached_property
    def loops(self) -> list[Code]:
        """The natural loops of the backward branches, shortest first.

        ptxas puts the retries of a barrier wait after the function's end. Their branches back close
        no loop, and they are left out of the loop that waits.
        """
        predecessors: list[list[int]] = [[] for _ in self.instructions]
        for n, targets in enumerate(self._successors):
            for target in targets:
                predecessors[target].append(n)
        bodies: dict[int, set[int]] = {}
        for head, sources in enumerate(predecessors):
            for tail in (source for source in sources if source > head):
                if body := self._loop(head, tail, predecessors):
                    bodies.setdefault(head, set()).update(n for n in body if n <= tail)
        loops = (Code(tuple(self.instructions[n] for n in sorted(b))) for b in bodies.values())
        return sorted(loops, key=len)

    def loops_with(self, pattern: str) -> list[Code]:
        """The loops that hold such an instruction, but no other loop that does."""
        holding = [(loop, set(loop.instructions)) for loop in self.loops if loop.count(pattern)]
        return [loop for loop, own in holding if not any(other < own for _, other in holding)]

    def main_loop(self) -> Code:
        """The innermost loop of MMAs. Of several, the leanest: the others are its edges."""
        return min(self.loops_with(MMA), key=lambda loop: loop.per_megaflop(1))

    def role(self, pattern: str) -> Code:
        """The outermost loop that holds such an instruction: in a persistent kernel, its role."""
        return [loop for loop in self.loops if loop.count(pattern)][-1]


def _function(text: str) -> Function:
    labels = dict(_LABEL.findall(text))
    text = re.sub(r"`\((\S+)\)", lambda use: f"0x{labels.get(use[1], 0)}", text)
    lines = _LINE.findall(text)
    return Function(
        tuple(Instruction(int(at, 16), guard.strip(), *rest) for at, guard, *rest in lines)
    )


def read(text: str) -> Function:
    """Of the functions that cuobjdump or nvdisasm lists, the first with the most MMAs."""
    functions = map(_function, re.split(r"Function :|\n\.text\.", text)[1:])
    return max(functions, key=lambda function: function.count(MMA))
