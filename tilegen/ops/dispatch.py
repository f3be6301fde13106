"""`gemm` for every library: PyTorch's tensors go by way of its operators.

`torch.compile` traces these functions, so they ask only what it can answer.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tilegen.errors import ArgumentError
from tilegen.ops import matmul
from tilegen.runtime.kernel import recorder


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    bias: Any = None,
    activation: str | Callable[[Any], Any] | None = None,
    out_dtype: Any = None,
    tune: bool = False,
) -> Any:
    """A new array that holds `activation(alpha * a @ b + beta * c + bias)`.

    Leading axes are batches, and broadcast as in NumPy; `c` and `bias` broadcast to the result.
    With `beta=0`, `c` is not read.
    """
    tensors = [a, b, *(term for term in (c, bias) if term is not None)]
    if _is_for_pytorch(tensors) and activation in (None, "relu", "gelu") and _numbers(alpha, beta):
        from tilegen.ops import pytorch

        dtype = pytorch.dtype_of(out_dtype)
        return pytorch.gemm(a, b, c, bias, alpha, beta, activation, dtype, bool(tune))
    result = matmul.gemm(a, b, c, bias, alpha, beta, activation, out_dtype, tune)
    _refuse_gradients("gemm", tensors, ', Python numbers, and "relu", "gelu" or no activation')
    return result


def _numbers(*values: object) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _is_for_pytorch(tensors: Sequence[Any]) -> bool:
    if not all(hasattr(each, "requires_grad") for each in tensors) or "torch" not in sys.modules:
        return False
    import torch

    # Within an operator, a graph's capture would not see PyTorch's copies and so not refuse them.
    capturing = not torch.compiler.is_compiling() and recorder.get() is not None
    return not capturing and all(isinstance(tensor, torch.Tensor) for tensor in tensors)


def _refuse_gradients(name: str, tensors: Sequence[Any], others: str) -> None:
    wanted = any(getattr(tensor, "requires_grad", False) for tensor in tensors)
    if wanted and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"an argument requires a gradient, but this call of {name} has none\n"
            f"For one, pass only PyTorch tensors{others}, outside graph.capture(). "
            "Otherwise use torch.no_grad()."
        )
