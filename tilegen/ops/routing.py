"""Whether a call goes by way of PyTorch's operators. `torch.compile` traces these functions."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.runtime.kernel import recorder


def are_numbers(*values: object) -> bool:
    return all(isinstance(value, int | float) for value in values)


def is_for_pytorch(tensors: Sequence[Any]) -> bool:
    if not all(hasattr(each, "requires_grad") for each in tensors) or "torch" not in sys.modules:
        return False
    import torch

    # Within an operator, a graph's capture would not see PyTorch's copies and so not refuse them.
    capturing = not torch.compiler.is_compiling() and recorder.get() is not None
    return not capturing and all(isinstance(tensor, torch.Tensor) for tensor in tensors)


def refuse_gradients(name: str, tensors: Sequence[Any], others: str) -> None:
    wanted = any(getattr(tensor, "requires_grad", False) for tensor in tensors)
    if wanted and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"an argument requires a gradient, but this call of {name} has none\n"
            f"For one, pass only PyTorch tensors{others}, outside graph.capture(). "
            "Otherwise use torch.no_grad()."
        )
