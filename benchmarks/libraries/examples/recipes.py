"""The table of how each example is run, and the running of one file by a recipe."""

from __future__ import annotations

import ast
import shlex
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """One run of a file. By default it runs as a script, and its own comparisons judge it."""

    #: Its command line.
    args: str = ""
    #: Statements to run after importing it, in place of its `__main__` block. `ours` is the module
    #: `references`.
    call: str = ""
    #: New values for the host code's variables and keywords, by name; or for a number, wherever the
    #: host code writes it. Functions that hold a kernel are never changed.
    sizes: Mapping[str, Any] = field(default_factory=dict)
    #: For a file that only prints its error: statements that judge it afterwards. They see the
    #: variables of the functions that called the kernels.
    check: str = ""
    #: Whether each call is also compared with TileLang's own PTX.
    peer: bool = False
    #: If not, TileLang compiles `T.Pipelined` as a serial loop, which means the same.
    peer_pipelines: bool = True
    #: Stop after this many calls of kernels, since the rest needs a reference that cannot run here.
    calls: int | None = None
    #: For a file that is at fault, a run that overlooks it, to test the rest: "findings" turns the
    #: simulator's checker off, and "uninitialised" makes a kernel's new outputs start as zeros.
    #: Any other text names a case that the run avoids.
    despite: str = ""
    target: str = "sm_90a"
    #: Persistent kernels get few, so that a block takes several tiles.
    multiprocessors: int = 132


def load() -> dict[str, list[Recipe]]:
    """The runs of each file, by its path within the examples."""
    found = {}
    for folder, files in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items():
        shared = files.pop("_", {})
        for name, runs in files.items():
            listed = runs if isinstance(runs, list) else [runs]
            found[f"{PurePosixPath(folder, name)}.py"] = [Recipe(**shared | run) for run in listed]
    return found


def kernel_lines(tree: ast.AST) -> set[int]:
    """Where the code opens a kernel."""
    return {
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in ("Kernel", "ClusterKernel")
    }


class _Resized(ast.NodeTransformer):
    def __init__(self, sizes: Mapping[str, Any]) -> None:
        self.sizes = sizes

    def _value(self, name: object, node: Any) -> Any:
        if name in self.sizes:
            return ast.copy_location(ast.Constant(self.sizes[str(name)]), node)
        return self.visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node if kernel_lines(node) else self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if type(node.value) is int:
            node.value = self.sizes.get(str(node.value), node.value)
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.value = self._value(node.arg, node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        target, value = node.targets[0], node.value
        if isinstance(value, ast.Tuple) and len(getattr(target, "elts", ())) == len(value.elts):
            pairs = zip(target.elts, value.elts, strict=True)
            value.elts = [self._value(getattr(name, "id", None), each) for name, each in pairs]
        else:
            node.value = self._value(getattr(target, "id", None), value)
        return node


def execute(path: Path, recipe: Recipe, names: dict[str, Any]) -> dict[str, Any]:
    """Run the file, and then the recipe's call with `names` in sight. Gives the file's globals."""
    module = ModuleType(path.stem if recipe.call else "__main__")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path), *shlex.split(recipe.args)]
    tree = _Resized(recipe.sizes).visit(ast.parse(path.read_text()))
    exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
    vars(module).update(names)
    exec(recipe.call, vars(module))
    return vars(module)
