"""Each family's inputs, its float32 reference and its peers, through PyTorch."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilegen
from benchmarks.cases import LATENT, OPS, OURS, ROPE, Case, describe
from benchmarks.journal import Entry, Journal
from benchmarks.measure import Call
from tilegen import ops

#: Of an element's size plus its row's root mean square. Rounding to bfloat16 costs up to 0.004, and
#: a contender may round twice; a single lost tile of K costs 0.09 at K = 8192.
TOLERANCE = 0.02
#: block_M, block_N, block_K, stages, warps, and whether it is the persistent kernel that uses TMA.
TRITON_GEMMS = [
    (128, 256, 64, 3, 8, True),
    (128, 128, 64, 4, 4, True),
    (128, 64, 128, 4, 4, True),
    (128, 256, 64, 3, 8, False),
    (128, 128, 32, 4, 4, False),
]
#: By head dimension: block_M, block_N, stages, warps, and whether it loads by TMA.
TRITON_ATTENTIONS = {
    64: [(128, 64, 3, 8, False), (128, 128, 3, 8, True), (64, 128, 2, 4, True)],
    128: [(128, 64, 3, 8, False), (128, 128, 3, 8, True), (64, 64, 2, 4, True)],
    256: [(128, 64, 2, 8, False), (128, 64, 2, 8, True), (64, 32, 2, 4, False)],
}


class Problem(NamedTuple):
    #: Our kernel's arguments, with `out` among them.
    arguments: list[torch.Tensor]
    out: torch.Tensor | tuple[torch.Tensor, ...]
    #: Of several results, their rows side by side.
    expected: torch.Tensor
    peers: dict[tuple[str, str], Callable[[], Call]]
    #: What the peer called "copy" copies, if that is not the first argument.
    copied: torch.Tensor | None = None


def require_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} cannot use the GPU; install a build for CUDA.")


def normal(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def ready(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[], Call]:
    return lambda: partial(function, *args, **kwargs)


def triton_peers(name: str, tiles: list[tuple], out: torch.Tensor, *inputs: Any) -> dict:
    def prepare(tile: tuple) -> Call:
        arguments = [out, *inputs]
        if not out.is_cuda:
            # Triton's interpreter multiplies the bits of a bfloat16 as if they were an integer.
            out.fill_(torch.nan)
            arguments = [x.half() if torch.is_tensor(x) else x for x in arguments]
        return getattr(importlib.import_module("benchmarks.triton_peers"), name)(*arguments, *tile)

    return {
        ("Triton", " ".join(map(str, tile[:-1])) + " TMA" * tile[-1]): partial(prepare, tile)
        for tile in tiles
    }


def gemm(M: int, N: int, K: int) -> Problem:
    a, b, out = normal(M, K), normal(K, N), normal(M, N)
    peers = {("cuBLAS", "mm"): ready(torch.mm, a, b, out=out)}
    peers |= triton_peers("gemm", TRITON_GEMMS, out, a, b, None)
    return Problem([a, b, out], out, a.float() @ b.float(), peers)


def gemm_gelu(M: int, N: int, K: int) -> Problem:
    # Sums of unit variance, or the bias and the bend in GELU would vanish in the tolerance.
    a, b, bias, out = normal(M, K), normal(K, N, scale=K**-0.5), normal(N), normal(M, N)
    gelu = partial(functional.gelu, approximate="tanh")
    peers = {
        ("PyTorch", "fused"): ready(lambda: torch._addmm_activation(bias, a, b, use_gelu=True)),
        ("PyTorch", "two kernels"): ready(lambda: gelu(torch.addmm(bias, a, b))),
    }
    peers |= triton_peers("gemm", TRITON_GEMMS, out, a, b, bias)
    return Problem([a, b, bias, out], out, gelu(a.float() @ b.float() + bias), peers)


def gemm_fp8(M: int, N: int, K: int) -> Problem:
    a, b = (normal(rows, K, dtype=torch.float8_e4m3fn) for rows in (M, N))
    scales, out = [torch.full((1, 1), scale) for scale in (0.5, 0.25)], normal(M, N)
    peer = ready(lambda: torch._scaled_mm(a, b.T, *scales, out_dtype=out.dtype))
    expected = a.float() @ b.float().T * scales[0] * scales[1]
    return Problem([a, b, *scales, out], out, expected, {("scaled_mm", "tensor scales"): peer})


def attention(batch: int, heads: int, tokens: int, dim: int, causal: bool) -> Problem:
    q, k, v, out = (normal(batch, tokens, heads, dim) for _ in range(4))
    expected = torch.empty(out.shape)
    later = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
    for b in range(batch):
        for head in range(heads):
            scores = q[b, :, head].float() @ k[b, :, head].float().T * dim**-0.5
            if causal:
                scores.masked_fill_(later, -torch.inf)
            expected[b, :, head] = scores.softmax(1) @ v[b, :, head].float()
    by_head = [tensor.transpose(1, 2) for tensor in (q, k, v)]

    def sdpa(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            result = functional.scaled_dot_product_attention(*by_head, is_causal=causal)
        return result.transpose(1, 2)

    peers = {
        ("cuDNN", "sdpa"): ready(sdpa, SDPBackend.CUDNN_ATTENTION),
        ("flash", "sdpa"): ready(sdpa, SDPBackend.FLASH_ATTENTION),
    }
    peers |= triton_peers("attention", TRITON_ATTENTIONS[dim], out, q, k, v, causal)
    return Problem([q, k, v, out, torch.empty(batch, heads, tokens)], out, expected, peers)


def backward(batch: int, heads: int, tokens: int, dim: int, causal: bool) -> Problem:
    """Our dQ stays in float32, while the peers' times include rounding theirs."""
    q, k, v, d_out, out, dk, dv = (normal(batch, tokens, heads, dim) for _ in range(7))
    dq, log_sum = torch.empty(q.shape), torch.empty(batch, heads, tokens)
    expected = torch.empty(batch, tokens, heads, 3 * dim)
    later = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
    for b, head in product(range(batch), range(heads)):
        query, key, value = leaves = [x[b, :, head].float().requires_grad_() for x in (q, k, v)]
        scores = query @ key.T * dim**-0.5
        if causal:
            scores = scores.masked_fill(later, -torch.inf)
        result = scores.softmax(1) @ value
        out[b, :, head], log_sum[b, head] = result.detach(), scores.detach().logsumexp(1)
        gradients = torch.autograd.grad(result, leaves, d_out[b, :, head].float())
        expected[b, :, head] = torch.cat(gradients, 1)

    def prepare(backend: SDPBackend) -> Call:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        with sdpa_kernel(backend):
            by_head = (x.transpose(1, 2) for x in leaves)
            result = functional.scaled_dot_product_attention(*by_head, is_causal=causal)
        return partial(
            torch.autograd.grad, result, leaves, d_out.transpose(1, 2), retain_graph=True
        )

    peers = {
        ("cuDNN", "sdpa"): partial(prepare, SDPBackend.CUDNN_ATTENTION),
        ("flash", "sdpa"): partial(prepare, SDPBackend.FLASH_ATTENTION),
    }
    return Problem([q, k, v, out, log_sum, d_out, dq, dk, dv], (dq, dk, dv), expected, peers)


def mla(batch: int, heads: int, tokens: int) -> Problem:
    """The peers take a sequence's heads as the queries of one head, so they read the cache once
    for each product. Heads this wide are beyond SDPA's flash backend."""
    q, keys = normal(batch, heads, LATENT + ROPE), normal(batch, tokens, LATENT + ROPE)
    values, out, scale = keys[..., :LATENT], normal(batch, heads, LATENT), (LATENT + ROPE) ** -0.5
    expected = (q.float() @ keys.float().mT * scale).softmax(2) @ values.float()

    def products() -> torch.Tensor:
        # Scores rounded to bfloat16 would be outside the tolerance. A CPU lacks `out_dtype`.
        if q.is_cuda:
            scores = torch.bmm(q, keys.mT, out_dtype=torch.float32)
        else:
            scores = q.float() @ keys.float().mT
        return scores.mul_(scale).softmax(2).to(q.dtype) @ values

    def sdpa() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            one_head = (x.unsqueeze(1) for x in (q, keys, values))
            return functional.scaled_dot_product_attention(*one_head).squeeze(1)

    parts = [part.contiguous() for x in (q, keys) for part in x.split([LATENT, ROPE], 2)]
    peers = {("PyTorch", "bmm"): ready(products), ("efficient", "sdpa"): ready(sdpa)}
    pages = keys.view(-1, 64, LATENT + ROPE)
    order = torch.randperm(len(pages))
    tables = {"block_table": order.argsort().int().view(batch, -1)}
    tables["key_lengths"] = torch.full((batch,), tokens, dtype=torch.int32)
    peers[OPS, "mla_decode, pages of 64"] = ready(ops.mla_decode, q, pages[order], **tables)
    return Problem([*parts, out], out, expected, peers)


def softmax(M: int, N: int) -> Problem:
    x, out = normal(M, N), normal(M, N)
    peers = {("copy", "copy_"): ready(out.copy_, x), ("PyTorch", "softmax"): ready(x.softmax, 1)}
    return Problem([x, out], out, x.float().softmax(1), peers)


def rms_norm(M: int, N: int) -> Problem:
    x, weight, out = normal(M, N, scale=3), normal(N), normal(M, N)
    peers = {
        ("copy", "copy_"): ready(out.copy_, x),
        ("PyTorch", "rms_norm"): ready(functional.rms_norm, x, (N,), weight, 1e-6),
    }
    expected = x.float() * (x.float().square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight
    return Problem([x, weight, out], out, expected, peers)


PROBLEMS = {
    f.__name__: f for f in (gemm, gemm_gelu, gemm_fp8, attention, backward, mla, softmax, rms_norm)
}


class WrongResult(Exception):
    pass


def compare(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Every element must be right, and NaN never is."""
    if actual.shape != expected.shape:
        raise WrongResult(f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    bound = TOLERANCE * (expected.abs() + expected.square().mean(-1, keepdim=True).sqrt())
    wrong = ~((actual.float() - expected).abs() <= bound)
    if count := int(wrong.sum()):
        flat = wrong.flatten().byte().argmax()
        first = tuple(map(int, torch.unravel_index(flat, wrong.shape)))
        raise WrongResult(
            f"{count} of {wrong.numel()} elements; {first} is {float(actual[first]):.5g}, "
            f"not {float(expected[first]):.5g}"
        )


class TorchWorkload:
    def __init__(
        self, case: Case, journal: Journal, device: str, make: Callable[..., Problem]
    ) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            self._problem = make(**case.sizes)
        self._journal = journal
        ours = [Entry(case.name, OURS, describe(candidate)) for candidate in case.candidates]
        self.contenders = {(OURS, entry.variant): partial(self._load, entry) for entry in ours}
        self.contenders |= self._problem.peers

    def _load(self, entry: Entry) -> Call:
        kernel = tilegen.load(self._journal.kernel_path(entry))

        def call() -> torch.Tensor | tuple[torch.Tensor, ...]:
            kernel(*self._problem.arguments)
            return self._problem.out

        return call

    def check(self, column: str, call: Call) -> None:
        arguments, out, expected, _, copied = self._problem
        for each in out if isinstance(out, tuple) else [out]:
            each.fill_(torch.nan)
        if isinstance(actual := call(), tuple):
            # Alone, the first query's gradient under a causal mask is a row of rounding errors.
            actual = torch.cat([each.float() for each in actual], -1)
        if column == "copy":
            expected = (arguments[0] if copied is None else copied).float()
        compare(actual, expected)

    def synchronize(self) -> None:
        if self._problem.expected.is_cuda:
            torch.cuda.synchronize()
