"""Links one kernel: resolves names to register slots, lays out variables and inlines calls."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from tilegen.errors import ArgumentError, KernelError, Span
from tilegen.sim import memory
from tilegen.sim.decode import Instruction, Pointer, UnsupportedError, decode, nothing
from tilegen.sim.lanes import FULL, Array, storage
from tilegen.sim.parser import (
    TYPE_BITS,
    Address,
    Function,
    Module,
    Position,
    Scope,
    Statement,
    Variable,
    integer,
    malformed,
    parse,
)
from tilegen.sim.special_registers import SPECIAL_REGISTERS

_Value = TypeVar("_Value", int, str)
MAX_INSTRUCTIONS = 2_000_000
MAX_DEPTH = 100
MAX_LOCAL_BYTES = 512 << 10  # Per thread, as in CUDA.
_FLOAT_CODES = {"f16": "e", "f32": "f", "f64": "d"}


class Symbol(NamedTuple):
    space: str
    address: int


class Label:
    """A place in the code; `index` is known once the linker has passed it."""

    index = -1


def literal_bits(text: str, kind: str) -> int:
    """The bit pattern of a literal of type `kind` (PTX ISA 4.5); raises ValueError."""
    bits = TYPE_BITS[kind]
    if text[:2] in ("0f", "0F", "0d", "0D"):
        pattern, single = int(text[2:], 16), text[1] in "fF"
        if bits == (32 if single else 64):
            return pattern % (1 << bits)
        (value,) = struct.unpack(">f" if single else ">d", bytes.fromhex(text[2:]))
    elif kind in _FLOAT_CODES and not text.startswith("0x"):
        value = float(text)
    else:
        number = 32 if text == "WARP_SZ" else integer(text)
        return int(number != 0) if bits == 1 else number % (1 << bits)
    return int.from_bytes(struct.pack("<" + _FLOAT_CODES[f"f{bits}"], value), "little")


def _plain_name(symbol: str) -> str:
    """`tile` for `_ZZ6kernelE4tile`, which is how C++ names a function's variable."""
    match = re.fullmatch(r"_ZZ\w*?E(\d+)(\w+)", symbol)
    return match[2] if match and len(match[2]) == int(match[1]) else symbol


def _align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


class Program:
    """A kernel ready to run. Registers, literals and symbols' addresses all live in slots."""

    def __init__(self, module: Module, entry: Function) -> None:
        self.module, self.entry = module, entry
        self.code: list[Instruction] = []
        self.statements: list[tuple[Statement, Names]] = []
        """What each site was decoded from."""
        self.bits: list[int] = []
        self.constants: dict[tuple[int, int], int] = {}
        self.specials: dict[tuple[str, int], int] = {}
        self.shared_slots: dict[tuple[int, int], int] = {}
        """Slots that hold a shared address, to which each block adds its rank."""
        self.shared: dict[str, range] = {}
        """The addresses of the static shared variables."""
        self.static_end = self.dynamic_start = memory.SHARED_START
        self.parameters: list[tuple[int, Variable]] = []
        self.globals: dict[str, tuple[int, Variable]] = {}
        self.local_bytes = 0
        self.register_requests: list[int] = []
        """The operands of every setmaxnreg.inc."""
        self.lockstep = True
        """False if an instruction needs each cluster to run by itself, and only once."""
        self.tensor_memory = False
        self.carry = self.new_slot(1)

    def new_slot(self, bits: int) -> int:
        self.bits.append(bits)
        return len(self.bits) - 1

    def slot_for(self, table: dict[tuple[_Value, int], int], value: _Value, bits: int) -> int:
        if (value, bits) not in table:
            table[value, bits] = self.new_slot(bits)
        return table[value, bits]

    def global_address(self, variable: Variable) -> int:
        """Gives a module's variable a window on first use."""
        window = memory.FIRST_VARIABLE + len(self.globals)
        return self.globals.setdefault(variable.name, (memory.origin(window), variable))[0]

    def initial_registers(self, lanes: int) -> list[Array]:
        """Poison in every register, and the literals in their slots."""
        poison = {
            bits: np.full(lanes * max(bits // 8, 1), 1 if bits == 1 else 0xFF, np.uint8).view(
                storage(bits)
            )
            for bits in set(self.bits)
        }
        registers: list[Array] = [poison[bits] for bits in self.bits]
        for (value, bits), slot in self.constants.items():
            data = value.to_bytes(max(bits // 8, 1), "little")
            registers[slot] = np.frombuffer(data * lanes, storage(bits))
        return registers

    def span(self, position: Position | None, sources: Mapping[str, str]) -> Span | None:
        if position is None or position[0] not in self.module.files:
            return None
        file = self.module.files[position[0]]
        return Span(sources.get(os.path.basename(file), file), position[1])


class Names:
    """The names visible in one scope of one inlined function."""

    def __init__(self, program: Program, parent: Names | None) -> None:
        self.program, self.parent = program, parent
        self.known: dict[str, int | Symbol | Label] = {}
        self.families: dict[str, Variable] = {}
        self.branch_targets: dict[str, list[str]] = parent.branch_targets if parent else {}

    def find(self, name: str) -> int | Symbol | Label | None:
        found = self.known.get(name)
        if found is not None:
            return found
        stem = name.rstrip("0123456789")
        family = self.families.get(stem)
        if family and stem != name and int(name[len(stem) :]) < (family.count_ or 0):
            found = self.known[name] = self.program.new_slot(TYPE_BITS[family.type])
            return found
        if self.parent:
            return self.parent.find(name)
        variable = self.program.module.variables.get(name)
        return Symbol("global", self.program.global_address(variable)) if variable else None

    def declare(self, variable: Variable) -> None:
        program = self.program
        if variable.numbered:
            self.families[variable.name] = variable
        elif variable.space == "reg":
            self.known[variable.name] = program.new_slot(TYPE_BITS[variable.type])
        elif variable.space in ("local", "param"):
            start = _align(program.local_bytes, variable.align)
            program.local_bytes = start + variable.size_bytes
            self.known[variable.name] = Symbol("local", start)
        elif variable.space != "shared":
            self.known[variable.name] = Symbol("global", program.global_address(variable))

    def _fit(self, name: str, slot: int, bits: int, wider: bool) -> int:
        actual = self.program.bits[slot]
        if actual != bits and not (wider and actual > bits > 1):
            raise ValueError(f"{name} has {actual} bits where {bits} are needed")
        return slot

    def source(self, name: str, kind: str, wider: bool) -> int:
        program, bits = self.program, TYPE_BITS[kind]
        if name[:1].isdigit() or name[:1] == "-" or name == "WARP_SZ":
            return program.slot_for(program.constants, literal_bits(name, kind), bits)
        found = self.find(name)
        if isinstance(found, int):
            return self._fit(name, found, bits, wider)
        if name in SPECIAL_REGISTERS:
            return program.slot_for(program.specials, name, bits)
        base, _, offset = name.partition("+")
        symbol = self.find(base)
        if not isinstance(symbol, Symbol) or bits < 32:
            raise ValueError(f"{name} is not a declared register or variable")
        table = program.shared_slots if symbol.space == "shared" else program.constants
        return program.slot_for(table, (symbol.address + integer(offset or "0")) % 2**bits, bits)

    def result(self, name: str, kind: str, wider: bool) -> int:
        if name == "_":
            return self.program.new_slot(TYPE_BITS[kind])
        found = self.find(name)
        if not isinstance(found, int):
            raise ValueError(f"{name} is not a declared register")
        return self._fit(name, found, TYPE_BITS[kind], wider)

    def label(self, name: str) -> Label:
        found = self.find(name)
        if not isinstance(found, Label):
            raise ValueError(f"{name} is not a label")
        return found

    def pointer(self, address: Address, space: str) -> Pointer:
        found = self.find(address.base)
        if isinstance(found, int):
            return Pointer(self.source(address.base, "b32", True), address.offset, space)
        if isinstance(found, Symbol) and space in ("generic", "param"):
            space = found.space
        return Pointer(self.source(address.base, "b64", False), address.offset, space)


class _Linker:
    def __init__(self, program: Program, sources: Mapping[str, str]) -> None:
        self.program, self.sources = program, sources
        self.branches: list[tuple[Instruction, Label]] = []
        self.calls: list[str] = []
        self.top = Names(program, None)

    def link(self) -> None:
        program = self.program
        self._lay_out_shared()
        names, offset = Names(program, self.top), 0
        for variable in program.entry.parameters:
            offset = _align(offset, variable.align)
            program.parameters.append((offset, variable))
            names.known[variable.name] = Symbol("param", offset)
            offset += variable.size_bytes
        self._scope(program.entry.body, names, None, None, 0)
        line = program.entry.first_line
        self._statement(Statement(None, "exit", [], "exit", line, None), names, None, None, 0)
        for site, label in self.branches:
            site.target = label.index
        if program.local_bytes > MAX_LOCAL_BYTES:
            raise malformed(line, f"a thread needs {program.local_bytes} bytes of local memory")

    def _lay_out_shared(self) -> None:
        """Static variables come first, then the dynamic block at its declared alignment."""
        program = self.program
        reached = [program.entry]
        for function in reached:
            callees = (f for f in program.module.functions.values() if not f.is_entry)
            reached += [f for f in callees if f not in reached and f.name in function.text]
        variables = [
            variable
            for variable in program.module.variables.values()
            if variable.space == "shared" and any(variable.name in f.text for f in reached)
        ]
        scopes = [function.body for function in reached]
        for scope in scopes:
            variables += [variable for variable in scope.variables if variable.space == "shared"]
            scopes += [item for item in scope.items if isinstance(item, Scope)]
        dynamic_align = max([16, *(v.align for v in variables if not v.size_bytes)])
        for variable in sorted(variables, key=lambda v: not v.size_bytes):
            start = _align(
                program.static_end, variable.align if variable.size_bytes else dynamic_align
            )
            if variable.size_bytes:
                program.static_end = start + variable.size_bytes
                program.shared[_plain_name(variable.name)] = range(start, program.static_end)
            self.top.known[variable.name] = Symbol("shared", start)
        program.dynamic_start = _align(program.static_end, dynamic_align)

    def _scope(
        self, scope: Scope, parent: Names, end: Label | None, caller: Position | None, depth: int
    ) -> None:
        if depth > MAX_DEPTH:
            raise malformed(self.program.entry.first_line, f"scopes nest over {MAX_DEPTH} deep")
        names = Names(self.program, parent)
        names.branch_targets = {**names.branch_targets, **scope.branch_targets}
        for variable in scope.variables:
            names.declare(variable)
        names.known.update((item, Label()) for item in scope.items if isinstance(item, str))
        for item in scope.items:
            if isinstance(item, Statement):
                self._statement(item, names, end, caller, depth)
            elif isinstance(item, Scope):
                self._scope(item, names, end, caller, depth + 1)
            else:
                names.label(item).index = len(self.program.code)

    def _statement(
        self, item: Statement, names: Names, end: Label | None, caller: Position | None, depth: int
    ) -> None:
        code = self.program.code
        if len(code) > MAX_INSTRUCTIONS:
            raise malformed(item.line, f"the kernel has over {MAX_INSTRUCTIONS:,} instructions")
        site = Instruction(len(code), item.text, item.line, caller or item.position)
        code.append(site)
        self.program.statements.append((item, names))
        try:
            if item.guard:
                site.guard = names.source(item.guard.lstrip("!"), "pred", False)
                site.flip = FULL if item.guard[0] == "!" else 0
            if item.opcode in ("bra", "bra.uni"):
                (target,) = item.operands
                self._branch(site, names.label(str(target)))
            elif end and item.opcode in ("ret", "ret.uni"):
                self._branch(site, end)
            elif item.opcode in ("call", "call.uni") and (callee := self._callee(item)):
                self._inline(callee, item, site, names, depth)
            else:
                site.run = decode(item, site, names)
        except UnsupportedError as problem:
            raise KernelError(
                f"the simulator cannot run `{site}`: {problem}\nIt is at PTX line {site.line}. "
                "If the instruction exists, define it with tilegen.sim.instruction.",
                self.program.span(site.position, self.sources),
            ) from None
        except (ValueError, KeyError, OverflowError, struct.error) as problem:
            raise malformed(item.line, f"{site}: {problem}") from None

    def _branch(self, site: Instruction, label: Label) -> None:
        site.run, site.plain = nothing, False
        self.branches.append((site, label))

    def _callee(self, item: Statement) -> Function | None:
        name = next((operand for operand in item.operands if isinstance(operand, str)), "")
        return self.program.module.functions.get(name)

    def _inline(
        self, callee: Function, item: Statement, site: Instruction, names: Names, depth: int
    ) -> None:
        if callee.name in self.calls or callee.is_entry:
            raise UnsupportedError("it does not run recursive calls")
        inner, end = Names(self.program, self.top), Label()
        actuals = [name for group in item.operands if isinstance(group, tuple) for name in group]
        for formal, actual in zip(callee.results + callee.parameters, actuals, strict=True):
            found = names.find(str(actual))
            inner.known[formal.name] = (
                names.source(str(actual), formal.type, False) if found is None else found
            )
        site.run = nothing
        if site.guard is not None:
            site.flip ^= FULL
            self._branch(site, end)
        self.calls.append(callee.name)
        self._scope(callee.body, inner, end, site.position, depth + 1)
        self.calls.pop()
        end.index = len(self.program.code)


@lru_cache(maxsize=16)
def link(ptx: str, entry: str, sources: tuple[tuple[str, str], ...]) -> Program:
    module = parse(ptx)
    function = module.functions.get(entry)
    if function is None or not function.is_entry:
        kernels = ", ".join(f.name for f in module.functions.values() if f.is_entry)
        raise ArgumentError(f"the PTX has no kernel named {entry!r}\nIt has: {kernels or 'none'}.")
    program = Program(module, function)
    _Linker(program, dict(sources)).link()
    return program


def initial_bytes(program: Program, variable: Variable) -> bytes:
    """A module variable's initialiser, which may hold other variables' addresses."""
    size, data = max(TYPE_BITS[variable.type] // 8, 1), bytearray()
    try:
        for text in variable.values:
            match = re.fullmatch(
                r"(?:(0x\w+)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(\+\d+)?\)?", text
            )
            if match is None:
                value = literal_bits(text, variable.type)
            else:
                target = program.module.variables[match[2]]
                value = program.global_address(target) + int(match[3] or 0)
                if match[1]:  # A mask selects one byte of the address.
                    value = value >> int(match[1], 16).bit_length() - 8 & 0xFF
            data += value.to_bytes(size, "little")
    except (ValueError, KeyError, OverflowError, struct.error) as problem:
        raise malformed(1, f"cannot read the initialiser of {variable.name}: {problem}") from None
    return bytes(data[: variable.size_bytes])
