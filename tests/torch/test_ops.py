"""Gradients of tilegen.ops against PyTorch's in float64, and the ops under torch.compile."""

import runpy
from pathlib import Path

import pytest

from tilegen import ArgumentError, ops

pytestmark = [pytest.mark.torch, pytest.mark.numeric]

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_transformer.py"


def agree(torch, device, ours, theirs, shapes):
    """The results, and all gradients, to within a few roundings to float16."""
    random = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=random).half().to(device) for shape in shapes]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    result, expected = ours(*(tensor.requires_grad_() for tensor in inputs)), theirs(*exact)
    weights = torch.randn(result.shape, generator=random).to(result)
    actual = [result, *torch.autograd.grad(result, inputs, weights)]
    wanted = [expected, *torch.autograd.grad(expected, exact, weights.double())]
    for found, reference in zip(actual, wanted, strict=True):
        assert (found.dtype, found.shape) == (torch.float16, reference.shape)
        assert (found - reference).abs().max() <= 3e-3 * reference.abs().max()


@pytest.mark.parametrize(
    ("activation", "shapes"),
    [
        ("relu", [(2, 24, 40), (40, 16), (24, 16), (16,)]),
        ("gelu", [(1, 16, 16), (2, 16, 16), (2, 16, 16), (16, 1)]),
    ],
)
def test_gemm_gradients_with_broadcasting(torch, device, activation, shapes):
    def ours(a, b, c, bias):
        return ops.gemm(a, b, c, alpha=0.25, beta=-2, bias=bias, activation=activation)

    def theirs(a, b, c, bias):
        return getattr(torch.nn.functional, activation)(0.25 * a @ b - 2 * c + bias)

    agree(torch, device, ours, theirs, shapes)


def test_compiled_attention_gradients_with_grouped_heads_and_a_window(torch, device):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def ours(q, k, v):
        return ops.attention(q, k, v, causal=True, scale=0.2, window=20)

    def theirs(q, k, v):
        distance = torch.arange(16, 56, device=device)[:, None] - torch.arange(56, device=device)
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, (distance >= 0) & (distance < 20), scale=0.2, enable_gqa=True
        )

    agree(torch, device, ours, theirs, [(1, 2, 40, 32), (1, 1, 56, 32), (1, 1, 56, 32)])


def test_gemm_compiles_and_exports(torch, device):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return ops.gemm(x, weight.T)

    compiled = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    agree(torch, device, compiled, lambda x, weight: x @ weight.T, [(64, 64)] * 2)
    x = torch.ones(64, 64, dtype=torch.half, device=device)
    shapes = [{0: torch.export.Dim("rows")}, None]
    exported = torch.export.export(Layer(), (x[:8].clone(), x), dynamic_shapes=shapes)
    assert "tilegen.gemm" in str(exported)
    assert (exported.module()(x, x) == 64).all()


@pytest.mark.parametrize(
    ("dtype", "options", "result"),
    [
        ("bfloat16", {}, "bfloat16"),
        ("bfloat16", {"out_dtype": "float32"}, "float32"),
        ("int8", {}, "int32"),
        ("int8", {"alpha": 0.5}, "float32"),
    ],
)
def test_traced_results_have_the_real_type_and_shape(torch, dtype, options, result):
    a, b = (
        torch.empty(s, dtype=getattr(torch, dtype), device="meta")
        for s in [(5, 1, 3, 4), (2, 4, 7)]
    )
    traced = ops.gemm(a, b, **options)
    assert (traced.shape, traced.dtype) == ((5, 2, 3, 7), getattr(torch, result))


def test_a_gradient_is_never_dropped_silently(torch):
    x = torch.ones(16, 16, dtype=torch.half, requires_grad=True)
    with pytest.raises(ArgumentError, match="requires a gradient"):
        ops.gemm(x, x, activation=lambda value: -value)
    with torch.no_grad():
        assert (ops.gemm(x, x, activation=lambda value: -value) == -16).all()


def test_the_training_example(torch, capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "agree with PyTorch's" in capsys.readouterr().out
