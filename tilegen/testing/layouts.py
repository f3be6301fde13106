"""The layouts that the compiler gives a function's tiles."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count
from typing import Any

from tilegen.compiler.api import resolve_target
from tilegen.compiler.configs import options_from
from tilegen.compiler.variants import LaunchCompiler
from tilegen.errors import ArgumentError
from tilegen.ir.nodes import Function
from tilegen.layout import Layout
from tilegen.layout.picture import draw

_PLACES = {"fragment": "registers", "shared": "shared memory", "tmem": "tensor memory"}


class Layouts(dict[str, Layout]):
    """Layouts by name, all of which Jupyter draws."""

    def _repr_html_(self) -> str:
        return "\n".join(f"<div>{draw(layout, name)}</div>" for name, layout in self.items())


def inferred_layouts(
    func: Function, target: object = None, pass_configs: Mapping[Any, Any] | None = None
) -> Layouts:
    """The layout of each tile in each place that holds it, by keys such as "total in registers".

    A tile with several layouts in one place has further keys that end in " (2)" and so on.
    """
    if not isinstance(func, Function):
        raise ArgumentError(
            f"{func!r} is not a kernel function\n"
            "Pass a @T.prim_func, or what get_tir() of a @tilegen.jit function returns."
        )
    options = options_from(pass_configs, None)
    compiler = LaunchCompiler(func, resolve_target(target), options)
    found = Layouts()
    for kernel in func.kernels:
        fast = next(variant for variant in compiler.compile(kernel) if variant.is_fast)
        for tile, layout in fast.program.layouts.items():
            if tile.scope in _PLACES:
                name = f"{tile.name} in {_PLACES[tile.scope]}"
                keys = (f"{name} ({number})" if number > 1 else name for number in count(1))
                found[next(key for key in keys if found.get(key, layout) == layout)] = layout
    return found
