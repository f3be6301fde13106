"""Describes a function's parameters and launches to the runtime, without TVM."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tvm import tirx

from tilegen.compiler.in_place import replaceable
from tilegen.compiler.variants import Symbols, Variant
from tilegen.emitters.builder import TensorMapRecipe
from tilegen.emitters.storage import strides_of
from tilegen.errors import CompileError
from tilegen.hardware.dtypes import packed_bits
from tilegen.ir.expr import Expr, Var, as_expr, constant, dtype_of, nodes_in, variables_in
from tilegen.ir.inline import is_dependent
from tilegen.ir.nodes import Buffer, Function
from tilegen.ir.printer import show
from tilegen.launch import DataType, L2Promotion
from tilegen.passes.analysis.occupancy import is_streamed, residency_limits
from tilegen.passes.plans import MULTIPROCESSORS
from tilegen.runtime.program import (
    SM_COUNT,
    Argument,
    Formula,
    Im2colMapArgument,
    PointerArgument,
    ScalarArgument,
    ScalarParameter,
    Step,
    TensorMapArgument,
    TensorParameter,
)

_OPERATORS = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.FloorDiv: "//",
    tirx.FloorMod: "%",
    tirx.Min: "min",
    tirx.Max: "max",
    tirx.LShift: "<<",
    tirx.RShift: ">>",
    tirx.BitwiseAnd: "&",
    tirx.BitwiseOr: "|",
    tirx.BitwiseXor: "^",
    tirx.LT: "<",
    tirx.LE: "<=",
    tirx.GT: ">",
    tirx.GE: ">=",
    tirx.EQ: "==",
    tirx.NE: "!=",
    tirx.And: "and",
    tirx.Or: "or",
}
#: TMA only needs to know the size of what it copies, but the type of what it adds.
_MAP_TYPES = {
    "float16": DataType.FLOAT16,
    "bfloat16": DataType.BFLOAT16,
    "float32": DataType.FLOAT32,
    "int32": DataType.INT32,
    4: DataType.UINT8,
    8: DataType.UINT8,
    16: DataType.UINT16,
    32: DataType.UINT32,
    64: DataType.UINT64,
}
_PADDED_TYPES: dict[object, DataType] = {4: DataType.U4_ALIGN16B, 6: DataType.U6_ALIGN16B}


class Recipe:
    def __init__(self, function: Function, symbols: Symbols, variants: Iterable[Variant]) -> None:
        self._function = function
        self._names: dict[Buffer | Var, str] = {MULTIPROCESSORS: SM_COUNT}
        self._values = {k: v for each in variants for k, v in each.program.host_values.items()}
        for named in (*function.params, *symbols.sizes, *function.workspaces):
            self.name(named)

    def name(self, named: Buffer | Var) -> str:
        if named not in self._names:
            name = named.name
            while name in self._names.values():
                name += "_"
            self._names[named] = name
        return self._names[named]

    def formula(self, size: Expr) -> Formula:
        if (known := constant(size)) is not None:
            return known
        if isinstance(size, tirx.Var) and size in self._names:
            return self._names[size]
        if isinstance(size, tirx.Var) and size in self._values:
            return self.formula(self._values[size])
        if "float" not in dtype_of(size):
            if operator := _OPERATORS.get(type(size)):
                return operator, self.formula(size.a), self.formula(size.b)
            if isinstance(size, tirx.Cast):
                return self.formula(size.value)
            if isinstance(size, tirx.Not):
                return "not", self.formula(size.a)
            if isinstance(size, tirx.Select):
                return "select", *map(
                    self.formula, (size.condition, size.true_value, size.false_value)
                )
        raise CompileError(
            f"the host cannot work out {show(size)} before the launch\n"
            "A grid or a shape is integer arithmetic on sizes of tensor arguments and on scalar "
            "parameters.",
            self._function.span,
        )

    def tensor(
        self, buffer: Buffer, variants: Iterable[Variant], *, zeroed: bool = False
    ) -> TensorParameter:
        variants = list(variants)
        needs = [v.code.tensors[buffer][1] for v in variants if buffer in v.code.tensors]
        return TensorParameter(
            self.name(buffer),
            buffer.dtype,
            tuple(map(self.formula, buffer.shape)),
            buffer.strides and tuple(map(self.formula, buffer.strides)),
            written=any(buffer in variant.program.written for variant in variants),
            alignment_bytes=max(needs, default=1),
            zeroed=zeroed,
            descriptor=buffer.descriptor,
        )

    def parameters(self, variants: list[Variant]) -> tuple[TensorParameter | ScalarParameter, ...]:
        sharing = {t: tuple(map(self.name, by)) for t, by in replaceable(self._function).items()}
        return tuple(
            replace(self.tensor(param, variants), replaces=sharing.get(param, ()))
            if isinstance(param, Buffer)
            else ScalarParameter(self.name(param), dtype_of(param))
            for param in self._function.params
        )

    def workspaces(self, variants: list[Variant]) -> tuple[TensorParameter, ...]:
        added = [pair for variant in variants for pair in variant.program.workspaces]
        return (
            *(self.tensor(buffer, variants) for buffer in self._function.workspaces),
            *(self.tensor(buffer, variants, zeroed=zeroed) for buffer, zeroed in added),
            *(self._copy(buffer, each, variants) for each in variants for buffer in each.copies),
        )

    def _copy(self, buffer: Buffer, reader: Variant, variants: list[Variant]) -> TensorParameter:
        """It is empty in a call that runs another variant."""
        tensor = self.tensor(buffer, variants)
        rows = "select", self.formula(reader.condition), tensor.shape[0], 0
        return replace(tensor, shape=(rows, *tensor.shape[1:]))

    def _tensor_map(self, recipe: TensorMapRecipe) -> TensorMapArgument:
        """Four-bit elements move as bytes, unless they are padded."""
        tensor, strides = recipe.tensor, strides_of(recipe.tensor)
        bits = 6 if tensor.packed else packed_bits(tensor.dtype)
        types = _PADDED_TYPES if recipe.padded else _MAP_TYPES
        per_element = 2 if bits == 4 and not recipe.padded else 1
        sizes = [self.formula(tensor.shape[dim]) for dim in recipe.dims]
        plain = TensorMapArgument(
            self.name(tensor.base or tensor),
            int(types.get(tensor.dtype, types[bits])),
            (sizes[0] if per_element == 1 else ("//", sizes[0], 2), *sizes[1:]),
            tuple(("//", ("*", self.formula(strides[dim]), bits), 8) for dim in recipe.dims[1:]),
            (recipe.box[0] // per_element, *recipe.box[1:]),
            recipe.swizzle.tensor_map_code,
            int(L2Promotion.L2_128B),
        )
        if not (window := recipe.filter):
            return plain
        return Im2colMapArgument(
            **vars(plain),
            lower_corner=(-window.pad,) * 2,
            upper_corner=(window.pad - (window.reach - 1),) * 2,
            element_strides=(1, window.stride, window.stride, 1),
        )

    def _scalar(self, var: Var) -> Formula:
        return self.formula(var) if var in self._values else self.name(var)

    def _unused_sizes(self, variant: Variant) -> set[Var]:
        """Sizes that a launch never reads, of tensors that it is not given and that may be None."""
        code, params = variant.code, self._function.params
        others = [p for p in params if isinstance(p, Buffer) and p not in code.tensors]
        sizes = (as_expr(size) for p in others for size in (*p.shape, *(p.strides or ())))
        idle = {var for size in sizes for var in variables_in(size)}
        used = set(nodes_in(code.body, tirx.Var)) if idle else set()
        return {var for var in idle if code.scalars.get(var) not in used}

    def step(self, entry: str, variant: Variant, registers: int) -> Step:
        """`registers` are those that ptxas gave each thread."""
        code, kernel = variant.code, variant.program.kernel
        arguments: list[Argument] = [PointerArgument(self.name(tensor)) for tensor in code.tensors]
        arguments += map(self._tensor_map, code.tensor_maps)
        unused = self._unused_sizes(variant)
        arguments += [
            ScalarArgument(0 if var in unused else self._scalar(var), dtype_of(var))
            for var in code.scalars
        ]
        x, y, z = map(self.formula, kernel.grid)
        arena = variant.code.arena
        if (workers := variant.program.workers) is not None and workers in self._values:
            x = self.formula(workers * kernel.cluster[0])
        elif workers is not None:
            resident, blocks = code.roles.resident_blocks(variant.program, arena), kernel.cluster[0]
            if is_streamed(variant.program):
                resident = min(residency_limits(variant.program, registers).values())
            x = "min", x, ("*", ("max", ("//", ("*", SM_COUNT, resident), blocks), 1), blocks)
        sizes = {b: arena.sizes.get(b, 8 * b.size) for b in arena.starts if b.scope != "tmem"}
        return Step(
            entry,
            self.formula(variant.condition),
            (x, y, z),
            code.roles.threads,
            kernel.cluster,
            variant.code.arena.shared_bytes,
            cooperative=code.cooperative,
            programmatic=is_dependent(variant.program.source.body),
            shared_buffers=tuple(
                (b.name, arena.starts[b], arena.starts[b] + size) for b, size in sizes.items()
            ),
            arguments=tuple(arguments),
        )
