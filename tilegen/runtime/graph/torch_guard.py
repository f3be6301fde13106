"""Refuses the PyTorch work that a graph's capture would otherwise silently leave out."""

from __future__ import annotations

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from tilegen.errors import ArgumentError


class OnlyKernels(TorchDispatchMode):  # type: ignore[misc]
    """Lets through views, empty tensors, and operators that are not PyTorch's own."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        harmless = func.is_view or "empty" in name or name == "_unsafe_view"
        if func.namespace == "aten" and not harmless:
            raise ArgumentError(
                f"PyTorch's {name} would run now, and not when the graph is launched\n"
                "Move it out of graph.capture(), or capture both kinds with torch.cuda.graph."
            )
        return func(*args, **(kwargs or {}))
