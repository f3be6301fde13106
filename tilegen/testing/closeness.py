"""TileLang's comparison of two PyTorch tensors, which its tests import from `testing`."""

from __future__ import annotations

from typing import Any


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """Fail if more than that share of the elements is outside `atol + rtol * abs(tensor_b)`."""
    alike = {
        "shapes": tensor_a.shape == tensor_b.shape,
        "devices": not check_device or tensor_a.device == tensor_b.device,
        "dtypes": not check_dtype or tensor_a.dtype == tensor_b.dtype,
        "layouts": not check_layout or tensor_a.layout == tensor_b.layout,
        "strides": not check_stride or tensor_a.stride() == tensor_b.stride(),
    }
    if differing := [name for name, same in alike.items() if not same]:
        raise AssertionError(f"{base_name} and {ref_name} have different {differing[0]}")
    a, b = (tensor.cpu().double() for tensor in (tensor_a, tensor_b))
    far = ~a.isclose(b, rtol, atol, equal_nan)
    if (count := int(far.sum())) > max_mismatched_ratio * far.numel():
        first = tuple(far.nonzero()[0].tolist())
        raise AssertionError(
            f"{count} of {far.numel()} elements differ: at {first}, "
            f"{base_name} is {a[first].item()} and {ref_name} is {b[first].item()}"
        )
    return True
