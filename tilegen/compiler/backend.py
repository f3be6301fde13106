"""From a traced function to a `Program`: the passes, TVM's printer, and NVRTC."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tilegen.codegen.cuda import Entry, module_source
from tilegen.compiler.explain import explain, spilling
from tilegen.compiler.recipe import Recipe
from tilegen.compiler.size import check_size
from tilegen.compiler.variants import LaunchCompiler, Variant, symbols_of, tir_text
from tilegen.compiler.widening import widened
from tilegen.emitters.builder import c_name
from tilegen.errors import CompileError
from tilegen.hardware.targets import Target
from tilegen.ir.limits import check_source
from tilegen.ir.nodes import Function, Intrinsic
from tilegen.ir.printer import file_labels
from tilegen.ir.walk import walk
from tilegen.passes.driver import Log
from tilegen.passes.options import Options
from tilegen.passes.program import SLOW
from tilegen.runtime.program import Program, Resources
from tilegen.toolkit import nvrtc

#: Choices that cost registers, the least useful first. A kernel that is short of only a few may do
#: without them.
_MINOR = ("two_blocks", "float_pairs", "stream_k", "persistent")
_MAJOR = ("split_masks", "overlap")
#: These cost little time, so they go first; but each may only move the spill elsewhere.
_HARMLESS: tuple[str, ...] = ("gather4", "held_rows", "roomy_producer", "lean_producer")
_HARMLESS += ("held_addresses", "polynomials", "unrolled_loads", "held_tiles")
_FEW_SPILLED_BYTES = 512


def compile_program(
    function: Function,
    target: Target,
    options: Options,
    outputs: tuple[int, ...],
    log: Log | None = None,
) -> Program:
    log = log or Log()
    # A sample of the function need not be a valid program.
    check_size(function, lambda part: _to_cuda(part, target, options, Log(is_verified=False))[0])
    first, short = _compile(function, target, options, outputs, log)
    spilled, is_fast = first.resources.spill_bytes, any(variant.is_fast for variant in short)

    def retry(note: str, build: Callable[[Log], Program], most_spilled: int = 0) -> Program | None:
        again = replace(log, programs={}, texts={})
        try:
            program = build(again)
        except CompileError:
            return None  # The tiles fit only as they were.
        if program.warnings and not 0 < program.resources.spill_bytes <= most_spilled:
            return None
        log.programs, log.texts = again.programs, again.texts
        return replace(program, explanation=f"{program.explanation}{note}\n")

    def note(kind: str, choices: tuple[str, ...]) -> str:
        off = f"{' and '.join(choices)} {'are' if choices[1:] else 'is'} off"
        off += " for unaligned sizes" * (not is_fast)
        return f"{kind}: {function.span}: {off}, since registers would run out"

    def without(choices: tuple[str, ...], again: Log) -> Program:
        changes: dict[str, Any] = dict.fromkeys(choices, False)
        general = replace(options, **changes)
        fast = general if is_fast else options
        return _compile(function, target, fast, outputs, again, general)[0]

    is_far = spilled > _FEW_SPILLED_BYTES
    few = [v.program.source for v in short if v.is_fast and (is_far or _wants_threads(v))]
    if (wider := widened(function, few)) and options.warp_roles:
        why = "yours would spill" if is_far else "one warpgroup could not keep the MMAs fed"
        text = f"schedule: {function.span}: a block has twice the threads, since {why}"
        build = partial(compile_program, wider, target, options, outputs)
        if (program := retry(text, build, most_spilled=spilled - 1)) or is_far:
            return program or first
    if first.warnings:
        made = {c for v in short for c in v.program.applied if getattr(options, c) is None}
        helped: tuple[str, ...] = ()
        for choice in (each for each in _HARMLESS if spilled and each in made):
            choices, fewer = (*helped, choice), first.resources.spill_bytes - 1
            if program := retry(note("schedule", choices), partial(without, choices), fewer):
                first, helped = program, choices
                if not program.warnings:
                    return program
        for more in () if is_far else _retreats(made, has_spilled=bool(spilled)):
            choices = (*helped, *more)
            if program := retry(note(SLOW, choices), partial(without, choices)):
                return program
    return first


def _wants_threads(variant: Variant) -> bool:
    return variant.program.grid is not None and variant.program.grid.wants_threads


def _retreats(made: set[str], *, has_spilled: bool) -> list[tuple[str, ...]]:
    """The choices to do without in each further try."""
    minor, major = (tuple(c for c in group if c in made) for group in (_MINOR, _MAJOR))
    # With no spill, it is only the order of the wgmmas that ptxas objects to.
    order = minor + major if has_spilled else (minor + major)[::-1]
    tries = [order[: count + 1] for count in range(len(order))]
    if "best_schedule" in made:
        tries.insert(len(minor) * has_spilled, ("best_schedule",))
    return tries


def _to_cuda(
    function: Function, target: Target, options: Options, log: Log, general: Options | None = None
) -> tuple[str, dict[str, Variant], LaunchCompiler]:
    compiler = LaunchCompiler(function, target, options, log, general)
    variants: dict[str, Variant] = {}
    for kernel in function.kernels:
        for variant in compiler.compile(kernel):
            stem = variant.program.source.name
            is_general = stem == kernel.name and not variant.program.speculative
            suffix = "_padded" if variant.copies else "_general" * is_general
            name = f"{c_name(stem).removesuffix('kernel_')}kernel{suffix}"
            variants[f"{name}_{len(variants)}" if name in variants else name] = variant
    entries = [_entry(name, variant) for name, variant in variants.items()]
    texts, labels = _authors_text(function), file_labels(function)
    if log.is_kept:
        log.texts["tir"] = tir_text(variants.values())
    with log.timing("printing CUDA"):
        source = log.texts["cu"] = module_source(entries, target, compiler.functions, texts, labels)
    return source, variants, compiler


def _compile(
    function: Function,
    target: Target,
    options: Options,
    outputs: tuple[int, ...],
    log: Log,
    general: Options | None = None,
) -> tuple[Program, list[Variant]]:
    """The program, and the variants that may be short of registers or of threads."""
    source, variants, compiler = _to_cuda(function, target, options, log, general)
    check_source(source, function.span)
    flags = [*options.nvrtc_flags, *(["--use_fast_math"] if options.fast_math else [])]
    # It saves NVRTC a tenth of its time. An author's own CUDA may want what it leaves out.
    flags += [] if _authors_text(function) else ["--minimal"]
    with log.timing("NVRTC and ptxas"):
        assembly = nvrtc.assemble(source, target, flags)
    log.texts["ptx"] = assembly.ptx
    usages = [assembly.entries[name] for name in variants]
    for variant, usage in zip(variants.values(), usages, strict=True):
        _check_registers(variant, usage, assembly)

    every = list(variants.values())
    recipe = Recipe(function, symbols_of(function), every)
    lines = (line for n, v in variants.items() for line in explain(n, v, assembly.entries[n]))
    program = Program(
        function.name,
        target.name,
        recipe.parameters(every),
        outputs,
        recipe.workspaces(every),
        tuple((recipe.formula(test), why) for test, why in compiler.requirements),
        tuple(recipe.step(n, v, assembly.entries[n].registers) for n, v in variants.items()),
        source,
        assembly.ptx,
        assembly.cubin,
        Resources(
            max((usage.registers for usage in usages), default=0),
            max((usage.spill_bytes for usage in usages), default=0),
            max((variant.code.arena.shared_bytes for variant in every), default=0),
            max((variant.code.arena.tmem_columns for variant in every), default=0),
            max((variant.code.roles.threads for variant in every), default=0),
        ),
        "\n".join(lines) + "".join(f"{SLOW}: {function.span}: {n}\n" for n in assembly.notes),
        tuple(_warnings(function, variants, assembly)),
        tuple(each for v in every if v.is_fast for each in v.program.schedules),
        tuple(tuple(sorted(map(recipe.name, v.program.written))) for v in every),
    )
    pairs = zip(every, usages, strict=True)
    return program, [
        v for v, use in pairs if assembly.notes or use.spill_bytes or _wants_threads(v)
    ]


def _entry(name: str, variant: Variant) -> Entry:
    code = variant.code
    pointers = (pointer for pointer, _ in code.tensors.values())
    parameters = [*pointers, *code.tensor_maps.values(), *code.scalars.values()]
    return Entry(name, parameters, code.body, code.roles.register_blocks)


def _authors_text(function: Function) -> list[str]:
    """The preludes; an empty one if the author calls CUDA functions without giving any."""
    statements = (stmt for kernel in function.kernels for stmt in walk(kernel.body))
    calls = any(isinstance(stmt, Intrinsic) and stmt.name == "extern" for stmt in statements)
    return list(dict.fromkeys(k.prelude for k in function.kernels if k.prelude or calls))


def _check_registers(variant: Variant, usage: nvrtc.Usage, assembly: nvrtc.Assembly) -> None:
    """`setmaxnreg.inc` waits for ever if the block was launched with too few registers."""
    roles = variant.code.roles
    ignored = any("setmaxnreg" in note for note in assembly.notes)
    if roles.registers and not ignored and usage.registers < roles.entry_registers:
        raise CompileError(
            f"ptxas gave each thread {usage.registers} registers, and the warp roles need "
            f"{roles.entry_registers}\nRemove any flag that limits registers, or call "
            "T.disable_warp_group_reg_alloc().",
            variant.program.kernel.span,
        )


def _warnings(
    function: Function, variants: dict[str, Variant], assembly: nvrtc.Assembly
) -> Iterator[str]:
    for name, variant in variants.items():
        if (usage := assembly.entries[name]).spill_bytes:
            yield f"{variant.program.kernel.span}: {spilling(name, usage)}"
    yield from (f"{function.span}: {note}" for note in assembly.notes)
