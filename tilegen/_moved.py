"""Keeps every module importable under the path at which it was released.

`import tilegen.math` gives the very module object `tilegen.compat.math`, so the two paths share
their classes and their state, and a pickle that names the old path still loads. Nothing is imported
until a program asks for it. When you move a released module, add a line to `MOVED`.

What only TileLang's programs need is in `tilegen.compat`, which nothing imports. The hooks at the
end of this file lead there when a module, a name or a member is not found.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

#: Old path -> present path, both below `tilegen`.
MOVED = {
    # TileLang's paths.
    "autotuner": "compat.autotuner",
    "carver": "compat.carver",
    "carver.arch": "compat.carver.arch",
    "carver.arch.driver": "compat.carver.arch.driver",
    "contrib": "compat.contrib",
    "contrib.nvcc": "compat.contrib.nvcc",
    "cuda": "compat.cuda",
    "cuda.intrinsics": "compat.cuda.intrinsics",
    "cuda.intrinsics.layout": "compat.cuda.intrinsics",
    "cuda.intrinsics.layout.mma_layout": "compat.cuda.intrinsics.mma_layout",
    "cuda.intrinsics.layout.utils": "compat.cuda.intrinsics.mma_layout",
    "cuda.intrinsics.macro": "compat.cuda.intrinsics",
    "cuda.intrinsics.sparse_layout": "compat.cuda.intrinsics.sparse_layout",
    "cuda.language": "compat.cuda.language",
    "cuda.language.intrinsics": "compat.cuda.language",
    "intrinsics": "compat.intrinsics",
    "intrinsics.mma_layout": "compat.intrinsics",
    "intrinsics.utils": "compat.intrinsics",
    "language.dtypes": "compat.dtypes",
    "utils": "compat.utils",
    "utils.language": "compat.utils",
    **{
        f"{package}.{family}_macro_generator": f"compat.cuda.intrinsics.{family}_macro_generator"
        for package in ("cuda.intrinsics.macro", "intrinsics")
        for family in ("mma", "mma_sp", "wgmma", "tcgen05")
    },
    "math": "compat.math",
    "profiler": "compat.profiler",
    "transform": "compat.transform",
    "tvm": "compat.tvm",
    # Our own.
    "codegen.nvrtc": "toolkit.nvrtc",
    "emitters.assembly": "emitters.thread.inline_ptx",
    "emitters.atomics": "emitters.thread.atomics",
    "emitters.exchange": "emitters.thread.shuffles",
    "emitters.explicit": "emitters.copy.bulk",
    "emitters.fma": "emitters.mma.fma",
    "emitters.grid": "emitters.mma.warp_grid",
    "emitters.inline": "emitters.asm",
    "emitters.intrinsics": "emitters.thread.intrinsics",
    "emitters.mma_sync": "emitters.mma.mma_sync",
    "emitters.operands": "emitters.mma.operands",
    "emitters.parallel": "emitters.thread.parallel",
    "emitters.protocol": "emitters.mma.protocol",
    "emitters.registry": "emitters.mma.registry",
    "emitters.statements": "emitters.thread.statements",
    "emitters.tcgen05": "emitters.mma.tcgen05",
    "emitters.tma": "emitters.copy.tma",
    "emitters.tmem": "emitters.copy.tmem",
    "emitters.vector": "emitters.thread.vectorize",
    "emitters.wgmma": "emitters.mma.wgmma",
    "language.allocation": "language.constructs.allocation",
    "language.assembly": "language.threads.inline_ptx",
    "language.atomics": "language.tiles.atomics",
    "language.buffers": "language.constructs.buffers",
    "language.bulk": "language.threads.async_copies",
    "language.control": "language.rewriting.control_flow",
    "language.copies": "language.tiles.copies",
    "language.debugging": "language.tiles.debugging",
    "language.descriptors": "language.threads.descriptors",
    "language.extern": "language.threads.extern",
    "language.hardware": "language.threads.barriers",
    "language.kernel": "language.constructs.kernel",
    "language.layouts": "language.constructs.layouts",
    "language.loops": "language.constructs.loops",
    "language.matmul": "language.tiles.gemm",
    "language.names": "language.rewriting.names",
    "language.native_atomics": "language.threads.ptx_atomics",
    "language.primitives": "language.threads.cluster",
    "language.reducers": "language.tiles.reducers",
    "language.reductions": "language.tiles.reductions",
    "language.rewrite": "language.rewriting.transformer",
    "language.scalars": "language.tracing.scalars",
    "language.scheduler": "language.constructs.tile_scheduler",
    "language.source": "language.rewriting.source",
    "language.tracer": "language.tracing.tracer",
    "language.values": "language.tracing.values",
    "language.warps": "language.threads.warp",
    "ops.attention_bwd": "ops.flash.backward",
    "ops.attention_common": "ops.flash.problem",
    "ops.attention_fwd": "ops.flash.forward",
    "ops.backward": "ops.flash.backward",
    "ops.forward": "ops.flash.forward",
    "ops.softmax": "ops.flash.softmax",
    "ops.tiles": "ops.gemm_tiles",
    "runtime.arrays": "runtime.call.arrays",
    "runtime.cuda_graph": "runtime.graph.cuda_graph",
    "runtime.descriptors": "runtime.call.descriptors",
    "runtime.dlpack": "dlpack",
    "runtime.driver": "runtime.cuda.driver",
    "runtime.graphs": "runtime.graph.api",
    "runtime.images": "runtime.call.textures",
    "runtime.listing": "runtime.host_source",
    "runtime.operations": "runtime.graph.nodes",
    "runtime.packets": "runtime.cuda.launcher",
    "runtime.plan": "runtime.call.plan",
    "runtime.shortcuts": "runtime.fast_path",
    "runtime.signature": "runtime.call.signature",
    "runtime.torch_guard": "runtime.graph.torch_guard",
    "sim.check.order": "sim.check.happens_before",
    "sim.check.tensor": "sim.check.tmem",
    "sim.check.uninitialised": "sim.uninitialised",
    "sim.isa.access": "sim.isa.load_store",
    "sim.isa.images": "sim.isa.textures",
    "sim.isa.matrices": "sim.isa.ldmatrix",
    "sim.program": "sim.linker",
    "sim.special": "sim.special_registers",
    "sim.straight": "sim.straight_line",
    "sim.syntax": "sim.parser",
    "tune.cards": "hardware.machine",
    "tune.cluster": "tune.ray_cluster",
    "tune.estimate": "tune.solving",
    "tune.model": "tune.bounds",
}


class MovedModules:
    """The finder and loader of the old paths, for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "tilegen" or old not in MOVED:
            return None
        return ModuleSpec(name, self, loader_state=f"tilegen.{MOVED[old]}")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever `sys.modules` holds once the loader has run.
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def _lookup() -> Any:
    return importlib.import_module("tilegen.compat.lookup")


class TileLangModules:
    """The finder of TileLang's other paths below `tilegen`. It comes last in `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return _lookup().spec_of(rest) if package == "tilegen" and rest else None


def tilelang_names(path: str, module: str = "") -> Callable[[str], Any]:
    """The `__getattr__` of our module at TileLang's `path`, whose name is `module`."""
    module = module or f"tilegen.{path}".strip(".")

    def find(name: str) -> Any:
        if name == "__path__":  # TileLang has a package here.
            return []
        # `from package import submodule` asks for the name before it imports it.
        folders = vars(sys.modules[module]).get("__path__", [])
        if name.endswith("__") or PathFinder.find_spec(name, folders):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        value = _lookup().name_in(path, name, module)
        setattr(sys.modules[module], name, value)
        return value

    return find


def tilelang_members(kind: str) -> Callable[[Any, str], Any]:
    """The `__getattr__` of a class that has more members in TileLang; see `compat.members`."""

    def find(self: Any, name: str) -> Any:
        members = {} if name.endswith("__") else _lookup().members_of(kind)
        if name not in members:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        member = members[name]
        return member.__get__(self) if hasattr(type(member), "__get__") else member

    return find
