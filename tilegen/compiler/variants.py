"""Compiles one launch: a fast variant for aligned rows, and others for the rest if need be."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

from tvm import tirx

from tilegen.codegen.tir import DeviceCode, write_tir
from tilegen.compiler.padding import Padding, is_unaligned, padded, unaligned_operands
from tilegen.emitters.storage import VECTOR_BITS
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.hardware.targets import Target
from tilegen.ir.effects import accesses
from tilegen.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Var,
    as_expr,
    cast,
    conjunction,
    const,
    constant,
    dtype_of,
    variables_in,
)
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Buffer, For, Function, Intrinsic, Kernel
from tilegen.ir.printer import show
from tilegen.ir.walk import find, rewrite
from tilegen.passes.analysis.packing import OutOfSharedMemory
from tilegen.passes.driver import Log, run_passes
from tilegen.passes.options import Options
from tilegen.passes.program import SLOW, Draft, TileProgram

#: The options to turn off when shared memory runs out, the cheapest loss first.
_ECONOMIES = (
    ((), ""),
    (("staged_stores", "ping_pong"), "stores are not staged"),
    (("persistent",), "blocks are not persistent"),
    (("persistent", "staged_stores"), "blocks are not persistent, and stores are not staged"),
    (("warp_roles", "staged_stores"), "there is no producer role"),
)
#: Then the emitters to do without: those that read descriptors, and the last that copies operands.
_FRUGAL_EMITTERS = (("tcgen05", "wgmma"), ("mma.sync",))


@dataclass(frozen=True)
class Variant:
    code: DeviceCode
    #: When it runs.
    condition: Expr = TRUE
    #: Whether it is a launch's first variant, and not one behind it or one that pads its operands.
    is_fast: bool = False
    #: The padded operands that it reads.
    copies: tuple[Buffer, ...] = ()

    @property
    def program(self) -> TileProgram:
        return self.code.program


class _Chain:
    """The variants of one launch so far, and when one of them runs."""

    def __init__(self, requirements: list[tuple[Expr, str]]) -> None:
        self._requirements = requirements
        self.variants: list[Variant] = []
        self.taken: Expr = FALSE
        self.is_open = True

    def add(self, variant: Variant, *tests: Expr, before: Iterable[Variant] = ()) -> None:
        own = conjunction([*tests, *variant.program.conditions])
        condition = conjunction([tirx.Not(self.taken), own]) if self.variants else own
        known = {why for v in self.variants if v.is_fast for _, why in v.program.requirements}
        self._requirements += [
            (test if each.is_fast else tirx.Or(tirx.Not(condition), test), why)
            for each in (*before, variant)
            for test, why in each.program.requirements
            if why not in known
        ]
        self.taken = tirx.Or(self.taken, own) if self.variants else own
        self.variants += (replace(each, condition=condition) for each in (*before, variant))
        self.is_open = constant(own) != 1


@dataclass(frozen=True)
class Symbols:
    """The integers and floats that the host knows: sizes and strides, and scalar parameters."""

    sizes: list[Var]
    scalars: list[Var]


def symbols_of(function: Function) -> Symbols:
    tensors = [param for param in function.params if isinstance(param, Buffer)]
    scalars = [param for param in function.params if not isinstance(param, Buffer)]
    sizes: dict[Var, None] = {}
    for tensor in tensors:
        for size in (*tensor.shape, *(tensor.strides or ())):
            sizes |= dict.fromkeys(sorted(variables_in(as_expr(size)), key=lambda var: var.name))
    return Symbols(list(sizes), scalars)


def _is_multiple(var: Var, factor: int) -> Expr:
    return tirx.EQ(var % factor, const(0, dtype_of(var)))


class LaunchCompiler:
    """Takes the launches of one function through the passes, and writes their TIR."""

    def __init__(
        self,
        function: Function,
        target: Target,
        options: Options,
        log: Log | None = None,
        general: Options | None = None,
    ) -> None:
        """`general` has the options of the general variants, if they differ."""
        self._general_options = general or options
        self._target, self._options, self._log = target, options, log or Log()
        self._symbols = symbols_of(function)
        #: The CUDA functions that the module needs: each one's text, and its name.
        self.functions: dict[str, str] = {}
        #: What must hold at every launch, and why.
        self.requirements: list[tuple[Expr, str]] = []

    def compile(self, kernel: Kernel) -> list[Variant]:
        """Each variant runs if it can and none before it does."""
        assumed = self._assumptions(kernel)
        wished, ones = _wishes(kernel)
        wished = {v: f for v, f in wished.items() if assumed.get(v, 1) % f and v not in ones}
        both = {var: lcm(wished.get(var, 1), assumed.get(var, 1)) for var in wished | assumed}
        unaligned = unaligned_operands(kernel, self._facts(assumed, []))
        # Rows of an odd fixed length are no better for any wish.
        is_hopeless = any(is_unaligned(tensor, self._facts(both, ones)) for tensor in unaligned)
        chain = _Chain(self.requirements)
        if is_hopeless:
            self._with_padding(chain, padded(kernel, unaligned), assumed)
        if chain.is_open:
            kind = {"speculative": True, "has_other": bool(wished or ones)}
            fast = self._variant(kernel, both, ones, is_fast=not chain.variants, **kind)
            tests = [_is_multiple(var, factor) for var, factor in wished.items()]
            chain.add(fast, *tests, *(tirx.EQ(var, const(1, dtype_of(var))) for var in ones))
        if chain.is_open and unaligned and not is_hopeless:
            self._with_padding(chain, padded(kernel, unaligned), assumed)
        if chain.is_open:
            try:
                chain.add(self._general(kernel, assumed))
            except CompileError as error:
                self.requirements.append((chain.taken, error.message.partition("\n")[0]))
        return chain.variants

    def _with_padding(self, chain: _Chain, padding: Padding, assumed: dict[Var, int]) -> None:
        if self._facts(assumed, []).value(cast(padding.condition, "int32")) == 0:
            return
        kind = {"speculative": True, "has_other": True, "is_fast": not chain.variants}
        try:
            variant = self._variant(padding.kernel, assumed, [], **kind)
        except CompileError:
            return  # An author's schedule may name what only the fast variant has.
        fills = [
            self._variant(fill, assumed, [], speculative=False) for fill in padding.fills.values()
        ]
        chain.add(replace(variant, copies=tuple(padding.fills)), padding.condition, before=fills)

    def _general(self, kernel: Kernel, assumed: dict[Var, int]) -> Variant:
        """An author's schedule is for the fast variant, and may name a role that this one lacks."""
        try:
            return self._variant(kernel, assumed, [], speculative=False)
        except CompileError:
            if not any(loop.schedule for loop in find(kernel.body, For)):
                raise
        body = rewrite(kernel.body, lambda s: [replace(s, schedule=None) if type(s) is For else s])
        return self._variant(replace(kernel, body=body), assumed, [], speculative=False)

    def _assumptions(self, kernel: Kernel) -> dict[Var, int]:
        """`T.assume(n % 8 == 0)` of a size is used, and so is checked at each launch."""
        found: dict[Var, int] = {}
        for stmt in kernel.body:
            test = stmt.args[0] if isinstance(stmt, Intrinsic) and stmt.name == "assume" else None
            if isinstance(test, tirx.EQ) and isinstance(test.a, tirx.FloorMod):
                var, factor = test.a.a, constant(test.a.b)
                known = {*self._symbols.sizes, *self._symbols.scalars}
                if constant(test.b) == 0 and factor and factor > 0 and var in known:
                    found[var] = lcm(found.get(var, 1), factor)
                    self.requirements.append((test, f"{stmt.span} assumes a multiple of {factor}"))
        return found

    def _variant(
        self,
        kernel: Kernel,
        multiples: dict[Var, int],
        ones: list[Var],
        *,
        speculative: bool,
        has_other: bool = False,
        is_fast: bool = False,
    ) -> Variant:
        """The first schedule that fits shared memory, from the fastest to the most frugal."""
        symbols = list(dict.fromkeys([*self._symbols.scalars, *self._symbols.sizes]))
        facts, failures = self._facts(multiples, ones), list[OutOfSharedMemory]()
        variant = {"symbols": symbols, "speculative": speculative, "has_other_variant": has_other}
        first = self._options if is_fast else self._general_options
        for options, loss in _economies(first, failures):
            traced = TileProgram.traced(kernel, self._target, options, facts, **variant)
            try:
                draft = Draft.of(run_passes(traced, self._log))
            except OutOfSharedMemory as error:
                failures.append(error)
                continue
            if loss:
                draft.note(SLOW, f"to fit shared memory, {loss}", kernel.span)
            with self._log.timing("writing TIR"):
                return Variant(write_tir(draft, self.functions), is_fast=is_fast)
        failure = failures[len(_ECONOMIES)]
        raise CompileError(failure.message, failure.span)

    def _facts(self, multiples: dict[Var, int], ones: list[Var]) -> Facts:
        facts, sizes = Facts(), set(self._symbols.sizes)
        for var in ones:
            facts.define(var, const(1, dtype_of(var)))
        for var in [*self._symbols.sizes, *multiples]:
            facts.multiple(var, multiples.get(var, 1), size=var in sizes)
        return facts


def _economies(
    options: Options, failures: list[OutOfSharedMemory]
) -> Iterator[tuple[Options, str]]:
    """The options to try in turn, with what each loses. `failures` grows as they are tried.

    The first to go are the tiles that the author never asked for, which is no loss to report.
    Barriers, padding and an MMA's copies of its operands are the compiler's own. If only they are
    too much, it gives up stages, and then the instructions that need them.
    """
    losses: list[str] = []
    frugal = list(_FRUGAL_EMITTERS)
    yield options, ""
    options = replace(options, extra_tiles=False)
    while True:
        for given_up, loss in _ECONOMIES:
            if given_up and set(given_up) <= set(failures[-1].untouched):
                failures.append(failures[-1])
                continue
            changes: dict[str, Any] = dict.fromkeys(given_up, False)
            yield replace(options, **changes), ", and ".join(filter(None, [*losses, loss]))
        stages = failures[-1].stages
        if stages is None or not (stages or frugal):
            return
        if stages:
            options = replace(options, most_stages=stages)
            losses = [f"loads have at most {stages} stage{'s' * (stages > 1)}"]
        else:
            disabled = (*options.disabled_emitters, *frugal.pop(0))
            options = replace(options, disabled_emitters=disabled)
            losses = [*losses[: bool(options.most_stages)], f"{', '.join(disabled)} are not used"]


def _wishes(kernel: Kernel) -> tuple[dict[Var, int], list[Var]]:
    """What would align every row to 16 bytes: factors for some symbols, and others being 1."""
    factors: dict[Var, int] = {}
    ones: dict[Var, None] = {}
    named = (access.region.buffer for access in accesses(*kernel.body))
    for buffer in dict.fromkeys(each.patches[0] if each.patches else each for each in named):
        if buffer.scope != "global" or buffer.address is not None:
            continue
        steps = buffer.shape[1:][-1:] if buffer.strides is None else buffer.strides[:-1]
        if buffer.strides is not None and isinstance(buffer.strides[-1], tirx.Var):
            ones[buffer.strides[-1]] = None
        factor = VECTOR_BITS // packed_bits(buffer.dtype)
        for step in map(as_expr, steps):
            if not Facts().divides(factor, step):
                # A row of one-byte scales, `K // 32`, need only be whole words.
                block = constant(step.b) if isinstance(step, tirx.FloorDiv) else None
                words = 4 * block if block and packed_bits(buffer.dtype) == 8 and block > 8 else 1
                for var in sorted(variables_in(step), key=lambda var: var.name):
                    factors[var] = lcm(factors.get(var, 1), factor, words)
    return factors, list(ones)


def tir_text(variants: Iterable[Variant]) -> str:
    lines = []
    for variant in variants:
        lines.append(f"# {variant.program.kernel.name}, launched if {show(variant.condition)}")
        lines.append(variant.code.body.script())
    return "\n".join(lines)
