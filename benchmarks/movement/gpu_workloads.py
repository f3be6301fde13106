"""For each family of `gpu_cases`: its inputs, its float32 reference and its peers in PyTorch."""

from __future__ import annotations

from functools import partial
from itertools import pairwise

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cases import OPS
from benchmarks.movement.gpu_cases import GROUP, MODS, PAGE, TAPS, lengths, shuffled, starts
from benchmarks.serving.attention import flex
from benchmarks.workloads import Problem, normal, ready
from tilegen import ops

FP8 = torch.float8_e4m3fn


def half(*shape: int, scale: float = 1.0) -> torch.Tensor:
    """Float16 values that bfloat16 holds too, for the peers that take only that."""
    return normal(*shape, scale=scale).half()


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False):
    """Of one sequence, [position, head, dim], a head at a time."""
    out = torch.empty(q.shape)
    for head in range(q.shape[1]):
        scores = q[:, head].float() @ k[:, head].float().T * q.shape[2] ** -0.5
        if causal:
            scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        out[:, head] = scores.softmax(1) @ v[:, head].float()
    return out


def _sdpa(backend: SDPBackend, *tensors: torch.Tensor, **options: bool) -> torch.Tensor:
    """Of tensors [batch, position, head, dim]."""
    with sdpa_kernel(backend):
        by_head = (tensor.transpose(1, 2) for tensor in tensors)
        return functional.scaled_dot_product_attention(*by_head, **options).transpose(1, 2)


_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def paged(batch: int, heads: int, tokens: int, dim: int) -> Problem:
    q, out = (half(batch, tokens, heads, dim) for _ in range(2))
    caches = [half(batch * tokens // PAGE, PAGE, heads, dim) for _ in range(2)]
    table = torch.tensor(shuffled(batch, tokens // PAGE))
    k, v = (cache[table].flatten(1, 2) for cache in caches)
    peers = {(name, "dense"): ready(_sdpa, each, q, k, v) for name, each in _BACKENDS.items()}
    seen = torch.full((batch,), tokens, dtype=torch.int32)
    pages = {"key_lengths": seen, "block_table": table}
    peers[OPS, "attention"] = ready(flex.by_position, ops.attention, q, *caches, **pages)
    return Problem(
        [q, *caches, table, seen, out], out, torch.stack([*map(_attend, q, k, v)]), peers
    )


def gathered(M: int, N: int, K: int) -> Problem:
    a, b, rows, out = half(M, K), half(N, K), torch.tensor(shuffled(M)), half(M, N)
    peer = ready(lambda: torch.mm(a.index_select(0, rows), b.T, out=out))
    expected = a[rows].float() @ b.float().T
    return Problem([a, b, rows, out], out, expected, {("PyTorch", "two kernels"): peer})


def scattered(M: int, N: int, K: int) -> Problem:
    """The peer is spared the weighting of the rows, which it gets in A."""
    a, b, index, out = half(M, K), half(K, N), torch.tensor(shuffled(M)), half(M, N)
    weight = 0.5 + torch.rand(M)
    weighted, rows = (a * weight[:, None]).half(), index.long()
    peer = ready(lambda: out.index_copy_(0, rows, weighted @ b))
    expected = torch.empty(M, N).index_copy_(0, rows, a.float() @ b.float() * weight[:, None])
    return Problem([a, b, index, weight, out], out, expected, {("PyTorch", "two kernels"): peer})


def gemm(M: int, N: int, K: int) -> Problem:
    a, b, out = half(M, K), half(K, N), half(M, N)
    peers = {("cuBLAS", "mm"): ready(torch.mm, a, b, out=out)}
    return Problem([a, b, out], out, a.float() @ b.float(), peers)


def conv(batch: int, side: int, channels: int, N: int) -> Problem:
    image, weights = half(batch, side, side, channels), half(TAPS, TAPS, channels, N)
    out, planes = half(batch * side**2, N), image.permute(0, 3, 1, 2)
    filters = weights.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def convolve(planes: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
        result = functional.conv2d(planes, filters, padding=TAPS // 2)
        return result.permute(0, 2, 3, 1).reshape(-1, N)

    expected = convolve(planes.float(), filters.float())
    torch.backends.cudnn.benchmark = True  # Its first call then picks the fastest algorithm.
    peers = {("cuDNN", "conv2d"): ready(convolve, planes, filters)}
    return Problem([image, weights.view(-1, N), out], out, expected, peers)


def int4(M: int, N: int, K: int) -> Problem:
    """cuBLAS gets the weights already expanded."""
    a, codes, out = half(M, K), torch.randint(16, (N, K), dtype=torch.uint8), half(M, N)
    scales = (0.01 + 0.03 * torch.rand(N, K // GROUP)).bfloat16().half()
    weights = (codes.half() - 8) * scales.repeat_interleave(GROUP, 1)

    def prepare() -> partial[torch.Tensor]:
        if a.is_cuda:
            packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        else:
            packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        multiply = torch._weight_int4pack_mm if a.is_cuda else torch._weight_int4pack_mm_for_cpu
        with_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).bfloat16()
        return partial(multiply, a.bfloat16(), packed, GROUP, with_zeros.contiguous())

    peers = {
        ("int4pack_mm", "bfloat16"): prepare,
        ("cuBLAS", "float16"): ready(torch.mm, a, weights.T, out=out),
    }
    arguments = [a, codes[:, ::2] | codes[:, 1::2] << 4, scales, out]
    peers[OPS, "quantized_gemm"] = ready(ops.quantized_gemm, *arguments[:3])
    return Problem(arguments, out, a.float() @ weights.float().T, peers)


def block_scaled(is_fp4: bool, M: int, N: int, K: int) -> Problem:
    block, scale_dtype = (16, FP8) if is_fp4 else (32, torch.float8_e8m0fnu)
    magnitudes, operands, scales, values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), [], [], []
    for rows in (M, N):
        codes = torch.randint(16, (rows, K), dtype=torch.uint8)
        elements = torch.cat([magnitudes, -magnitudes])[codes.int()]
        factors = torch.randint(-2, 3, (rows, K // block)).float().exp2()
        chunks = factors.view(rows // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).contiguous()
        operands.append(codes[:, ::2] | codes[:, 1::2] << 4 if is_fp4 else elements.to(FP8))
        scales.append(chunks.to(scale_dtype))
        values.append(elements * factors.repeat_interleave(block, 1))
    out = normal(M, N)

    def multiply() -> torch.Tensor:
        a, b = (each.view(torch.float4_e2m1fn_x2) if is_fp4 else each for each in operands)
        return torch._scaled_mm(a, b.T, *(each.flatten() for each in scales), out_dtype=out.dtype)

    peers = {("scaled_mm", "block scales"): ready(multiply)}
    return Problem([*operands, *scales, out], out, values[0] @ values[1].T, peers)


def grouped(M: int, N: int, K: int, groups: int) -> Problem:
    a, b, first, out = half(M, K), half(groups, K, N), torch.tensor(starts(M, groups)), half(M, N)
    parts = list(zip(a.split(lengths(M, groups)), b, out.split(lengths(M, groups)), strict=True))

    def one_by_one() -> torch.Tensor:
        for rows, matrix, result in parts:
            torch.mm(rows, matrix, out=result)
        return out

    together = ready(functional.grouped_mm, a.bfloat16(), b.bfloat16(), offs=first[1:].clone())
    peers = {("PyTorch", "grouped_mm"): together, ("PyTorch", "mm for each"): ready(one_by_one)}
    peers[OPS, "grouped_gemm"] = ready(ops.grouped_gemm, a, b, first.diff())
    expected = torch.cat([rows.float() @ matrix.float() for rows, matrix, _ in parts])
    return Problem([a, b, first, out], out, expected, peers)


def varlen(tokens: int, groups: int, heads: int, dim: int) -> Problem:
    q, k, v, out = (half(tokens, heads, dim) for _ in range(4))
    first, most = torch.tensor(starts(tokens, groups)), max(lengths(tokens, groups))
    spans = [slice(*ends) for ends in pairwise(first.tolist())]
    expected = torch.cat([_attend(q[s], k[s], v[s], causal=True) for s in spans])

    def flash() -> torch.Tensor:
        forward = torch.ops.aten._flash_attention_forward
        return forward(q, k, v, first, first, most, most, 0.0, True, False)[0]

    packed = {"cu_seqlens_q": first, "cu_seqlens_k": first, "causal": True}
    peers = {("flash", "varlen"): ready(flash)}
    peers[OPS, "attention"] = ready(ops.attention, q, k, v, **packed)
    return Problem([q, k, v, first, out], out, expected, peers)


def decoding(batch: int, heads: int, group: int, tokens: int, dim: int) -> Problem:
    """The peers may take a group as one head's queries, or as heads that share their keys."""
    q, out = (half(batch, heads, group, dim) for _ in range(2))
    k, v = (half(batch, tokens, heads, dim) for _ in range(2))
    rows = q.transpose(1, 2)
    expected = torch.stack([*map(_attend, rows, k, v)]).transpose(1, 2)

    def as_rows(backend: SDPBackend) -> torch.Tensor:
        return _sdpa(backend, rows, k, v).transpose(1, 2)

    def as_heads(backend: SDPBackend) -> torch.Tensor:
        return _sdpa(backend, q.view(batch, 1, -1, dim), k, v, enable_gqa=True).reshape(q.shape)

    peers = {
        (name, way.__name__.replace("_", " ")): ready(way, backend)
        for name, backend in _BACKENDS.items()
        for way in (as_rows, as_heads)
    }
    seen = torch.full((batch,), tokens, dtype=torch.int32)
    order = torch.randperm(batch * tokens // PAGE)
    caches = [x.view(-1, PAGE, heads, dim)[order].transpose(1, 2) for x in (k, v)]
    pages = {"key_lengths": seen, "block_table": order.argsort().int().view(batch, -1)}
    peers[OPS, "attention, pages of 16"] = ready(
        lambda: ops.attention(q.view(batch, -1, 1, dim), *caches, **pages).view(q.shape)
    )
    return Problem([q, k, v, seen, out], out, expected, peers)


def quantise(M: int, N: int) -> Problem:
    """FP8 holds each scaled value exactly, since its rounding would be outside the tolerance."""
    values = normal(M, N, scale=4, dtype=FP8).float()
    values[torch.arange(M), torch.randint(N, (M,))] = -448
    scales = torch.randint(5, 8, (M, 1)).float().exp2()
    x, y, scale = (values * scales).half(), torch.empty(M, N, dtype=FP8), torch.empty(M, 1)

    def eager() -> tuple[torch.Tensor, ...]:
        found = x.abs().amax(1, keepdim=True).float() / 448
        return (x / found).to(FP8), found

    copied = x[: 3 * M // 4]  # As many bytes as the kernel moves.
    peers = {
        ("copy", "copy_"): ready(torch.empty_like(copied).copy_, copied),
        ("PyTorch", "eager"): ready(eager),
    }
    return Problem([x, y, scale], (y, scale), torch.cat([values, scales], 1), peers, copied)


def transpose(M: int, N: int) -> Problem:
    x, out = half(M, N), half(N, M)
    peers = {
        ("copy", "copy_"): ready(out.view(M, N).copy_, x),
        ("PyTorch", "copy_"): ready(out.copy_, x.T),
    }
    return Problem([x, out], out, x.float().T, peers)


PROBLEMS = {
    **{f.__name__: f for f in (paged, gathered, scattered, conv, int4, grouped, varlen, decoding)},
    **{f.__name__: f for f in (quantise, transpose)},
    **dict.fromkeys(("unaligned", "waves"), gemm),
    **{name: partial(flex.problem, name) for name in MODS},
    "mxfp8": partial(block_scaled, False),
    "nvfp4": partial(block_scaled, True),
}
