"""Inputs and references for the examples that bring none. A recipe knows this module as `ours`."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from benchmarks.libraries.examples.stand_ins import attention

#: The kernels that searches have chosen in this process.
tuned: list[Any] = []


def distance(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over that of `expected`; infinite unless the same are finite."""
    actual, expected = actual.detach().double(), expected.detach().double()
    finite = expected.isfinite()
    if not ((actual == expected) | actual.isnan() & expected.isnan())[~finite].all():
        return torch.inf
    error = (actual - expected)[finite].norm().nan_to_num(torch.inf)
    return float(error / expected[finite].norm()) if error else 0.0


def assert_near(actual: Tensor, expected: Tensor, limit: float) -> None:
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    found = distance(actual, expected)
    print(f"relative error {found:.2g}")
    assert found <= limit, f"the relative error is {found:.2g}, over {limit}"


def cosine(a: Tensor, b: Tensor) -> Tensor:
    return torch.cosine_similarity(a.double().flatten(), b.double().flatten(), dim=0)


def chunk_states(factory: Any, reference: Any) -> None:
    """The file's reference, but in float64, since in float16 it is further off than the kernel."""
    shapes = (1, 512, 1, 128), (1, 512, 2, 64), (1, 2, 2, 256), (1, 2, 2, 256)
    inputs = [torch.randn(shape).half() for shape in shapes]
    exact = reference(*(x.double() for x in inputs))
    actual = factory(*inputs, block_M=64, block_N=128, block_K=64, num_stages=4, threads=128)
    assert_near(actual, exact, min(1e-3, distance(reference(*inputs), exact)))


def gemm_by_transpose(kernel: Callable[..., Tensor], size: int) -> None:
    a, b = torch.randn(2, size, size).half()
    assert_near(kernel(a, b, 128, 128, 32, 3, 128, True), a.float() @ b.float().T, 1e-3)


def check_tuned_gemms() -> None:
    """Each search's winner multiplies its first argument by the transpose of its second."""
    assert tuned
    for kernel in tuned:
        a, b = kernel.get_profiler().make_inputs()
        assert_near(kernel(a, b), a.float() @ b.float().t(), 5e-3)


def convolution(kernel: Callable[..., Tensor]) -> None:
    images, filters = torch.randn(2, 8, 8, 64).half(), torch.randn(3, 3, 64, 128).half()
    expected = torch.conv2d(
        images.float().permute(0, 3, 1, 2), filters.float().permute(3, 2, 0, 1), padding=1
    )
    actual = kernel(images, filters, 1, 1, 1, 64, 128, 32, 3, 256)
    assert_near(actual, expected.permute(0, 2, 3, 1), 1e-3)


def compression(by_kernel: Any, by_torch: Any, make: Any) -> None:
    for dtype in torch.float16, torch.float32:
        matrix = make(32, 256, dtype)
        torch.testing.assert_close(by_kernel(matrix), by_torch(matrix), rtol=0, atol=0)


def indexer_scores(q: Tensor, weights: Tensor, k: Tensor, chosen: Tensor, scores: Tensor) -> None:
    """The indexer's softmax over its best keys, with the kernel's one rounding: the scaled `q`."""
    scaled = (q.float() * q.shape[-1] ** -0.5).to(q.dtype).double()
    products = torch.einsum("qhd,kd->qhk", scaled, k.double()).relu()
    logits = (products * weights.double()[..., None]).sum(1)
    hidden = torch.ones_like(logits, dtype=torch.bool).triu(1)
    best, indices = logits.masked_fill(hidden, -torch.inf).topk(chosen.shape[1])
    assert torch.equal(chosen.long(), indices.masked_fill(best.isinf(), -1))
    assert_near(scores, best.softmax(-1), 1e-5)


def sparse_gradients(backward: Any, reference: Any) -> None:
    """The file's own test, by its measure and limit, but with fewer tokens than it allows."""
    tokens, heads, kept = 6, 64, 64
    q, kv = torch.randn(tokens, heads, 576).bfloat16(), torch.randn(tokens, 1, 576).bfloat16()
    d_out = torch.randn(tokens, heads, 512).bfloat16()
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    indices = torch.full((tokens, 1, kept), tokens, dtype=torch.int32)
    for token in range(tokens):
        indices[token, 0, : token + 1] = torch.randperm(token + 1)
    out, lse = import_module("sparse_mla_fwd").sparse_mla_fwd_interface(q, kv, indices, starts)
    actual = backward(q, kv, out, d_out, indices, lse, starts)
    for pair in zip(actual, reference(q, kv, None, d_out, indices, None, starts), strict=True):
        import_module("utils").assert_tensors_similar(*pair, eps=1e-4)


def philox_words(seed: int, count: int) -> list[int]:
    """Philox4x32-10 of the counters from 0 up, which is what Triton's `randint4x` computes."""
    words = []
    for counter in range(count // 4):
        a, b, c, d = counter, 0, 0, 0
        for n in range(10):
            first, second = (seed + n * 0x9E3779B9) % 2**32, n * 0xBB67AE85 % 2**32
            (high_a, low_a), (high_c, low_c) = (
                divmod(product, 2**32) for product in (a * 0xD2511F53, c * 0xCD9E8D57)
            )
            a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        words += [a, b, c, d]
    return words


def quantised_layers(quantise: Any, gemm: Any, index: Any) -> None:
    x = torch.randn(40, 256).bfloat16()
    a, a_scales = quantise(x)
    groups = x.float().unflatten(1, (-1, 128))
    assert_near(a_scales, groups.abs().amax(-1) / 448, 1e-6)
    assert_near(a, (groups / a_scales[..., None]).flatten(1).to(a.dtype), 1e-3)

    b, b_scales = torch.randn(256, 256).to(a.dtype), torch.rand(2, 2)
    wide_a = a.float() * a_scales.repeat_interleave(128, 1)
    wide_b = b.float() * b_scales.kron(torch.ones(128, 128))
    torch.set_default_dtype(torch.bfloat16)
    product = gemm(a, a_scales, b, b_scales)
    torch.set_default_dtype(torch.float32)
    assert_near(product, wide_a @ wide_b.T, 5e-3)

    q, k = torch.randn(1, 3, 64, 128).to(a.dtype), torch.randn(1, 600, 128).to(a.dtype)
    q_scales, k_scales = torch.rand(1, 3, 64), torch.rand(1, 600)
    logits = torch.einsum("bmhd,bnd->bmhn", q.float(), k.float()).relu() * q_scales[..., None]
    assert_near(index(q, q_scales, k, k_scales), logits.sum(2) * k_scales, 1e-3)


def blocks_and_columns(factory: Any) -> None:
    """Causal attention where each 64 queries see some blocks of 64 keys, and some single keys."""
    size, most_columns, most_blocks = 384, 200, 4
    q, k, v = torch.randn(3, 1, 1, size, 64).half()
    rows = size // 64
    counts = torch.zeros(2, 1, 1, rows, dtype=torch.int32)
    offsets = torch.zeros(1, 1, rows, most_blocks, dtype=torch.int32)
    columns = torch.zeros(1, 1, rows, most_columns, dtype=torch.int32)
    visible = torch.zeros(rows, size, dtype=torch.bool)
    for row in range(rows):
        starts = torch.tensor(sorted({0, row // 2, row})) * 64
        for start in starts:
            visible[row, start : start + 64] = True
        singles = (~visible[row, : row * 64]).nonzero()[:, 0]
        singles = singles[torch.rand(len(singles)) < 0.8]
        visible[row, singles] = True
        offsets[0, 0, row, : len(starts)], columns[0, 0, row, : len(singles)] = starts, singles
        counts[:, 0, 0, row] = torch.tensor([len(starts), len(singles)])
    kernel = factory(1, 1, size, 64, most_columns, most_blocks)
    actual = kernel(q, k, v, counts[0].clone(), offsets, counts[1].clone(), columns)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    expected = attention(q, k, v, visible.repeat_interleave(64, 0).tril())
    assert_near(actual.transpose(1, 2), expected, 2e-3)
