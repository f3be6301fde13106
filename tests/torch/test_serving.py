"""The serving ops under torch.compile, and the grouped GEMM's gradients against PyTorch's."""

import pytest

from tests.torch.test_ops import agree
from tilegen import ArgumentError, ops

pytestmark = [pytest.mark.torch, pytest.mark.numeric]


def test_gradients_of_a_compiled_expert_layer(torch, device):
    """Token 3 is gathered thrice and token 0 never. The last two rows are in no group."""
    sizes, gather, scatter = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in ([2, 0, 3], [3, 1, 3, 2, 3, 4, 1], [6, 0, 5, 1, 4, 2, 3])
    )

    @torch.compile(fullgraph=True, backend="aot_eager")
    def ours(a, b):
        return ops.grouped_gemm(a, b.mT, sizes, gather=gather, scatter=scatter)

    def theirs(a, b):
        rows = a[gather]
        product = torch.cat([rows[:2] @ b[0].T, rows[2:5] @ b[2].T, 0 * rows[5:] @ b[1].T])
        return product[scatter.argsort()]

    agree(torch, device, ours, theirs, [(5, 24), (3, 24, 24)])


def test_the_others_trace_whole_and_never_drop_a_gradient(torch):
    def layer(x, codes, scales, cache, lengths):
        q = ops.quantized_gemm(x, codes, scales).view(-1, 4, 1, 16)
        return ops.mla_decode(q, cache, key_lengths=lengths, value_dim=8)

    x = torch.ones(3, 32, dtype=torch.bfloat16)
    weights = ops.quantize_weights(x.new_ones(64, 32), group=None)
    inputs = [t.to("meta") for t in (x, *weights, x.new_ones(3, 9, 16), x[:, 0].int())]
    out = torch.compile(layer, fullgraph=True, backend="eager")(*inputs)
    assert (out.shape, out.dtype, weights[1].dtype) == ((3, 4, 1, 8), x.dtype, x.dtype)
    with pytest.raises(ArgumentError, match="quantized_gemm has none"):
        ops.quantized_gemm(x.requires_grad_(), *weights)
