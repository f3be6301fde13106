"""TileLang's module paths and spellings, as thin layers over the rest of tilegen.

After `install()`, `import tilelang` gives tilegen. Programs import the modules here without the
word `compat`, as `tilelang.autotuner` or `tilegen.cuda.intrinsics`. Nothing else in tilegen imports
this package; the hooks of `tilegen._moved` lead here.

| Module | Holds |
|---|---|
| `lookup` | Which module has the names of each of TileLang's paths |
| `refusals` | The names that have no meaning here, each with what to write instead |
| `language` | The functions of `T` that only TileLang's programs need |
| `host`, `env`, `members` | Functions, settings and classes' members for the host |
| `cpu_torch` | PyTorch's CPU, standing in for a GPU |
| `iket` | A profiler's markers, which do nothing |
| `tvm` | The few names of TVM that kernels use |
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

import tilegen
from tilegen._moved import MovedModules
from tilegen.errors import Error

__all__ = ["install"]


class _AsTileLang(MovedModules):
    """Finds `tilelang.x`, which is the very module `tilegen.x`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        ours = f"tilegen{dot}{rest}"
        if package != "tilelang" or not (ours in sys.modules or importlib.util.find_spec(ours)):
            return None
        return ModuleSpec(name, self, loader_state=ours)  # type: ignore[arg-type]


def install(*, cuda_on_cpu: bool = False) -> None:
    """Make `import tilelang` and its submodules give tilegen, in this process.

    Call it before the code that imports them. A second call does nothing.

    With `cuda_on_cpu`, and no GPU, PyTorch's `device="cuda"` gives host tensors that claim to be on
    a card of the default target, so that a script for a GPU runs in the simulator.
    """
    if cuda_on_cpu:
        importlib.import_module("tilegen.compat.cpu_torch").install()
    found = sys.modules.get("tilelang")
    if found is tilegen:
        return
    if found is not None:
        raise Error(
            f"TileLang is already imported, from {getattr(found, '__file__', None)}\n"
            "The two cannot share a process, since each loads its own TVM. Call "
            "tilegen.compat.install() before anything imports tilelang."
        )
    importlib.import_module("tilegen.compat.tvm").install()
    sys.meta_path.insert(0, _AsTileLang())
    sys.modules["tilelang"] = tilegen
