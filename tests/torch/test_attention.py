"""Attention's lengths and mods under torch.compile and autograd."""

import pytest

import tilegen.language as T
from tilegen import ArgumentError, ops

pytestmark = [pytest.mark.torch, pytest.mark.numeric]


def test_a_mod_that_compiled_code_makes_has_gradients(torch, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("TILEGEN_TARGET", "sm_80")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def ours(q, k, v, lengths, slopes):
        halves = slopes / 2

        def score_mod(score, batch, head, query, key):
            return T.tanh(score) + halves[head] * key

        mods = {"score_mod": score_mod, "mask_mod": lambda batch, head, query, key: key >= 2}
        return ops.attention(q, k, v, key_lengths=lengths, **mods)

    torch.manual_seed(0)
    q, k, v = exact = torch.randn(3, 1, 1, 10, 16, device=device).half().double().requires_grad_()
    narrow, lengths = exact.detach().half().requires_grad_(), torch.tensor([7], device=device).int()
    for slope in (0.5, -0.25):
        scores = (q @ k.mT / 4).tanh() + slope / 2 * torch.arange(10, device=device)
        expected = scores[..., 2:7].softmax(3) @ v[:, :, 2:7]
        result = ours(*narrow, lengths, torch.tensor([slope], device=device))
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=3e-3)
    (found,) = torch.autograd.grad(result.sum(), narrow)
    (wanted,) = torch.autograd.grad(expected.sum(), exact)
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=5e-3)


def test_a_captured_tensor_never_loses_its_gradient_silently(torch):
    q, bias = torch.ones(1, 1, 9, 16).half(), torch.ones(1, requires_grad=True)
    with pytest.raises(ArgumentError, match="score_mod captures requires a gradient"):
        ops.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + bias[h])
