"""TileLang's comparison of tensors."""

import pytest

from tilegen.testing import torch_assert_close

pytestmark = pytest.mark.torch


def test_only_a_share_of_the_elements_may_differ():
    torch = pytest.importorskip("torch")
    expected = torch.ones(10, 100, dtype=torch.float16)
    actual = expected * 1.005
    actual[3, 7] = 2
    assert torch_assert_close(actual, expected)
    actual[5, 1] = torch.nan
    with pytest.raises(AssertionError, match=r"2 of 1000 .* \(3, 7\)"):
        torch_assert_close(actual, expected)
    with pytest.raises(AssertionError, match="dtypes"):
        torch_assert_close(expected.float(), expected)
