"""GEMM and attention in Triton, each with pointer loads and with TMA. Tiles must divide the sizes.

Its compiler needs neither PyTorch nor a GPU, so this module imports PyTorch only to launch.
"""

import math

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _place(tile, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """A tile's first row and column. Tiles go down panels of 8 rows, to share operands in L2."""
    panel, inside = tile // (8 * (N // BN)), tile % (8 * (N // BN))
    height = tl.minimum(M // BM - 8 * panel, 8)
    return (8 * panel + inside % height) * BM, inside // height * BN


@triton.jit
def _finish(total, bias, column, BN: tl.constexpr, GELU: tl.constexpr):
    if GELU:
        x = total + tl.load(bias + column + tl.arange(0, BN)).to(tl.float32)[None, :]
        # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), in base 2.
        total = tl.fdiv(x, 1 + tl.exp2(-2.302208198 * x * (1 + 0.044715 * x * x)))
    return total


@triton.jit
def gemm_pointers(
    a, b, bias, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GELU: tl.constexpr
):
    row, column = _place(tl.program_id(0), M, N, BM, BN)
    rows, columns = row + tl.arange(0, BM)[:, None], column + tl.arange(0, BN)[None, :]
    a_tile = a + rows * K + tl.arange(0, BK)[None, :]
    b_tile = b + tl.arange(0, BK)[:, None] * N + columns
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(K // BK):
        total = tl.dot(tl.load(a_tile), tl.load(b_tile), total)
        a_tile += BK
        b_tile += BK * N
    total = _finish(total, bias, column, BN, GELU)
    tl.store(c + rows * N + columns, total.to(c.dtype.element_ty))


@triton.jit
def gemm_tma(
    a, b, bias, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GELU: tl.constexpr
):
    tiles = (M // BM) * (N // BN)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = _place(tile, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(K // BK):
            total = tl.dot(a.load([row, k * BK]), b.load([k * BK, column]), total)
        c.store([row, column], _finish(total, bias, column, BN, GELU).to(c.dtype))


@triton.jit
def _load(tensor, row, column, width, ROWS: tl.constexpr, DIM: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        tile = tensor.load([row, column])
    else:
        corner = tensor + row * width + column
        tile = tl.load(corner + tl.arange(0, ROWS)[:, None] * width + tl.arange(0, DIM)[None, :])
    return tile


@triton.jit
def _attend(
    out, peak, total, queries, k, v, first, start, end, base, column, width, scale,
    BM: tl.constexpr, BN: tl.constexpr, DIM: tl.constexpr, MASK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    for key in range(start, end, BN):
        scores = tl.dot(queries, _load(k, base + key, column, width, BN, DIM, TMA).T)
        if MASK:
            seen = key + tl.arange(0, BN)[None, :] <= first + tl.arange(0, BM)[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        grown = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - grown[:, None]), tl.exp2(peak - grown)
        total, peak = total * shrink + tl.sum(weights, 1), grown
        values = _load(v, base + key, column, width, BN, DIM, TMA)
        out = tl.dot(weights.to(values.dtype), values, out * shrink[:, None])
    return out, peak, total


@triton.jit
def attention_forward(
    q, k, v, result, tokens, width, scale,
    BM: tl.constexpr, BN: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Tensors are [batch * tokens, heads * dim]. The longest causal tiles go first."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    column, base = tl.program_id(1) * DIM, tl.program_id(2) * tokens
    queries = _load(q, base + first, column, width, BM, DIM, TMA)
    out, total = tl.zeros((BM, DIM), tl.float32), tl.zeros((BM,), tl.float32)
    peak = tl.full((BM,), -float("inf"), tl.float32)
    edge = tokens
    if CAUSAL:
        edge = first // BN * BN
    out, peak, total = _attend(
        out, peak, total, queries, k, v, first, 0, edge, base, column, width, scale,
        BM, BN, DIM, False, TMA,
    )  # fmt: skip
    if CAUSAL:
        out, peak, total = _attend(
            out, peak, total, queries, k, v, first, edge, first + BM, base, column, width, scale,
            BM, BN, DIM, True, TMA,
        )  # fmt: skip
    rows = base + first + tl.arange(0, BM)[:, None]
    places = result + rows * width + column + tl.arange(0, DIM)[None, :]
    tl.store(places, (out / total[:, None]).to(result.dtype.element_ty))


def _launcher(kernel, grid, arguments, stages, warps, out):
    def call():
        kernel[grid](*arguments, num_stages=stages, num_warps=warps)
        return out

    return call


def gemm(out, a, b, bias, BM, BN, BK, stages, warps, tma):
    """A call that computes a @ b, or with a bias gelu(a @ b + bias), and returns `out`."""
    import torch

    (M, K), N, c = a.shape, b.shape[1], out
    blocks = (M // BM) * (N // BN)
    if tma:
        if out.is_cuda:
            blocks = min(blocks, torch.cuda.get_device_properties(out.device).multi_processor_count)
        boxes = [(a, [BM, BK]), (b, [BK, BN]), (out, [BM, BN])]
        a, b, c = (TensorDescriptor.from_tensor(tensor, box) for tensor, box in boxes)
    arguments = (a, b, bias, c, M, N, K, BM, BN, BK, bias is not None)
    return _launcher(gemm_tma if tma else gemm_pointers, (blocks,), arguments, stages, warps, out)


def attention(out, q, k, v, causal, BM, BN, stages, warps, tma):
    batch, tokens, heads, dim = q.shape
    if tma:
        q, k, v = (
            TensorDescriptor.from_tensor(tensor.view(-1, heads * dim), [rows, dim])
            for tensor, rows in [(q, BM), (k, BN), (v, BN)]
        )
    scale = math.log2(math.e) / math.sqrt(dim)
    arguments = (q, k, v, out, tokens, heads * dim, scale, BM, BN, dim, causal, tma)
    return _launcher(attention_forward, (tokens // BM, heads, batch), arguments, stages, warps, out)
