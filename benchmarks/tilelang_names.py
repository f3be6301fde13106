"""Counts the names of TileLang's public API that work, are refused with advice, or are missing.

    python -m benchmarks.tilelang_names PATH/TO/tilelang [--list]

The folder is TileLang's Python package. It is only parsed, and never imported. A name *works* if it
is there and is no refusal; the tests say whether it is right. A keyword works if our function of
that name takes it.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

#: The modules that a kernel's author imports, on NVIDIA targets.
MODULES = """
. autotuner autotuner.tuner autotuner.capture autotuner.param backend.target cache contrib
contrib.nvcc cuda.language cuda.target dtypes engine engine.callback engine.param env jit
jit.kernel language language.allocate language.annotations language.atomic language.builtin
language.common language.copy_op language.customize language.dtypes language.eager
language.fill_op language.fp8 language.gemm_op language.kernel language.logical language.loop
language.math_intrinsics language.meta language.proxy language.reduce_op language.scan_op
language.symbolics language.tile_schedule language.utils language.warp_specialize layout
layout.fragment layout.layout layout.swizzle math profiler profiler.bench testing tileop.base
tools transform transform.pass_config utils utils.device utils.language utils.tensor
"""
#: Classes whose members count too.
CLASSES = """
autotuner.tuner:AutoTuner autotuner.param:AutotuneResult jit:JITImpl jit.kernel:JITKernel
layout.fragment:Fragment layout.layout:Layout profiler:Profiler tileop.base:GemmWarpPolicy
transform.pass_config:PassConfigKey utils.tensor:TensorSupplyType env:Environment
language.tile_schedule:PersistentTileScheduler
"""
Definition = ast.stmt | None


class Package:
    """The names that the modules of a package define, found by reading their source."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._found: dict[str, dict[str, Definition]] = {}

    def file(self, module: str) -> Path | None:
        stem = self.folder.joinpath(*filter(None, module.split(".")))
        return next(
            (f for f in (stem / "__init__.py", stem.with_suffix(".py")) if f.is_file()), None
        )

    def statements(self, module: str) -> Iterator[ast.stmt]:
        """Those at the top level, and in its `if`, `with` and `try` blocks."""
        file = self.file(module)
        pending = ast.parse(file.read_text()).body if file else []
        while pending:
            match pending.pop(0):
                case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=body):
                    pending[:0] = body
                case ast.If(body=body, orelse=rest):
                    pending[:0] = body + rest
                case ast.With(body=body) | ast.Try(body=body):
                    pending[:0] = body
                case statement:
                    yield statement

    def origin(self, module: str, statement: ast.ImportFrom) -> str | None:
        """The module of this package that an import reads, if it is one."""
        parts = (statement.module or "").split(".")
        if statement.level:
            is_package = self.file(module).name == "__init__.py"
            base = module.split(".")[: -(statement.level - is_package) or None]
            return ".".join(filter(None, base + parts))
        return ".".join(parts[1:]) if parts[0] == "tilelang" else None

    def names(self, module: str) -> dict[str, Definition]:
        """What a module defines and, if it gathers other modules' names, what it imports."""
        if module not in self._found:
            self._found[module] = {}  # What a circular import sees.
            self._found[module] = self._read(module)
        return self._found[module]

    def _read(self, module: str) -> dict[str, Definition]:
        file, found = self.file(module), {}
        gathers = file and (file.name == "__init__.py" or file.stem in ("common", "intrinsics"))
        for statement in self.statements(module):
            match statement:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    found[name] = statement
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name(id=other)):
                    found[name] = found.get(other)
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(ast.Name(id=name)):
                    found[name] = None
                case ast.ImportFrom(names=aliases):
                    origin = self.origin(module, statement)
                    known = self.names(origin) if origin else {}
                    if aliases[0].name == "*":
                        found |= {n: known.get(n) for n in self.exported(origin)} if known else {}
                    elif gathers and (origin is not None or statement.module.startswith("tvm")):
                        found |= {a.asname or a.name: known.get(a.name) for a in aliases}
        return {name: definition for name, definition in found.items() if _is_public(name)}

    def tvm_names(self) -> list[str]:
        """What `T` takes over from the TVM that TileLang bundles."""
        file = self.folder / "3rdparty/tvm/python/tvm/tirx/script/builder/ir.py"
        listed = file.read_text().partition("\n__all__")[2] if file.is_file() else ""
        return re.findall(r'"(\w+)"', listed)

    def exported(self, module: str) -> list[str]:
        """The names of `import *`. An `__all__` that is computed is taken to hold them all."""
        for statement in self.statements(module):
            match statement:
                case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)) if all(
                    isinstance(item, ast.Constant) for item in items
                ):
                    return [item.value for item in items]
        return list(self.names(module))


def _is_public(name: str) -> bool:
    """CUDA's own names, such as `__exp`, are. `Any` and the tables of exports are by accident."""
    return not re.fullmatch(r"_[^_].*|__.*_.*|Any|\w+_EXPORTS", name)


def members(definition: ast.ClassDef) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for statement in definition.body:
        match statement:
            case ast.FunctionDef(name=name):
                found[name] = statement
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(ast.Name(id=name)):
                found[name] = None
    return {name: node for name, node in found.items() if not name.startswith("_")}


def outcomes(owner: Any, path: str, names: dict[str, Definition]) -> Iterator[tuple[str, str]]:
    """Each name and keyword, with "works", "refused" or "missing"."""
    from tilegen.compat.refusals import Refused

    for name, definition in names.items():
        try:
            ours = getattr(owner, name)
        except AttributeError:
            yield f"{path}.{name}", "missing"
            continue
        yield f"{path}.{name}", "refused" if isinstance(ours, Refused) else "works"
        is_function = inspect.isfunction(ours) or inspect.ismethod(ours)
        if isinstance(definition, ast.FunctionDef) and is_function:
            taken = inspect.signature(ours).parameters
            is_open = any(each.kind is each.VAR_KEYWORD for each in taken.values())
            arguments = definition.args
            optional = arguments.args[len(arguments.args) - len(arguments.defaults) :]
            for keyword in (each.arg for each in optional + arguments.kwonlyargs):
                if not keyword.startswith("_") and keyword != "span":  # TVM's parser passes that.
                    is_taken = is_open or keyword in taken
                    yield f"{path}.{name}({keyword}=)", "works" if is_taken else "missing"


def survey(folder: Path) -> dict[str, str]:
    """The outcome of each name. `import tilelang` must already give tilegen."""
    package, found, instances = Package(folder), {}, _instances()
    seen = set()
    for module in sorted((name.strip(".") for name in MODULES.split()), key=len):
        path = f"tilelang.{module}".strip(".")
        names = {name: package.names(module).get(name) for name in package.exported(module)}
        if module == "language":
            names = dict.fromkeys(package.tvm_names()) | names
        for name, outcome in outcomes(importlib.import_module(path), path, names):
            # Many modules export one name, which counts once unless it fares differently.
            if (short := (name.rpartition(".")[2], outcome)) not in seen:
                seen.add(short)
                found[name] = outcome
    for module, name in (each.split(":") for each in CLASSES.split()):
        if isinstance(definition := package.names(module).get(name), ast.ClassDef):
            ours = getattr(importlib.import_module(f"tilelang.{module}"), name)
            found |= outcomes(instances.get(name, ours), name, members(definition))
    return found


def _instances() -> dict[str, Any]:
    """An object of each class whose members can be found only through one."""
    import tilegen
    import tilegen.language as T

    @tilegen.jit(out_idx=0)
    def make():
        @T.prim_func
        def fill(Y: T.Tensor((32,), "int32")):
            with T.Kernel(1, threads=32):
                T.clear(Y)

        return fill

    kernel = make()
    return {
        "AutoTuner": tilegen.autotuner.AutoTuner(make, []),
        "AutotuneResult": tilegen.autotuner.AutotuneResult(
            "fill", kernel, {}, [SimpleNamespace(ms=1)], None
        ),
        "Fragment": T.Fragment((32,), lambda i: (i, 0)),
        "GemmWarpPolicy": T.GemmWarpPolicy.Square,
        "JITImpl": make,
        "JITKernel": kernel,
        "Layout": T.Layout((32,), lambda i: i),
        "Profiler": kernel.get_profiler(),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="TileLang's Python package")
    parser.add_argument("--list", action="store_true", help="also name those that are refused")
    options = parser.parse_args()
    if not (options.folder / "language" / "__init__.py").is_file():
        print(f"skipped: {options.folder} is not TileLang's package")
        return 0
    importlib.import_module("tilegen.compat").install()
    found = survey(options.folder)
    for name, outcome in found.items():
        if outcome == "missing" or (options.list and outcome == "refused"):
            print(f"{outcome:8}{name}")
    counts = Counter(found.values())
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("works", "refused", "missing")))
    return 1 if counts["missing"] else 0


if __name__ == "__main__":
    sys.exit(main())
