"""Stands in for the packages that the examples import for references, and that need a card.

The few functions that make inputs or serve as a reference are written here in PyTorch. Any other
name is `ABSENT`, which can be called and unpacked, and fails when it is used as a tensor.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_PACKAGES = ("fla", "FLA_KDA", "flash_attn", "scipy", "triton")


class _Absent:
    def __call__(self, *args: Any, **kwargs: Any) -> _Absent:
        return self

    def __getattr__(self, name: str) -> _Absent:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, index: Any) -> _Absent:
        return self

    def __iter__(self) -> Iterator[_Absent]:
        """As many as the statement that is unpacking it wants."""
        frame = sys._getframe(1)
        now = next(i for i in dis.get_instructions(frame.f_code) if i.offset == frame.f_lasti)
        return iter([self] * (now.argval if now.opname == "UNPACK_SEQUENCE" else 0))


ABSENT = _Absent()


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """In float32, of `[..., tokens, heads, dim]`. `visible` is queries by keys."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], -2).float() for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("...hqk,...khd->...qhd", weights, v)


def _packed_attention(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, *_: Any, causal: bool
) -> Tensor:
    parts = []
    for (a, b), (c, d) in zip(
        pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True
    ):
        visible = torch.ones(b - a, d - c, dtype=torch.bool)
        visible = visible.tril((d - c) - (b - a)) if causal else visible
        parts.append(attention(q[a:b], k[c:d], v[c:d], visible))
    return torch.cat(parts).to(q.dtype)


def _token_indices(starts: Tensor) -> Tensor:
    lengths = starts.diff().tolist()
    return torch.tensor([(n, t) for n, size in enumerate(lengths) for t in range(size)]).to(starts)


def _sums_within_chunks(g: Tensor, chunk_size: int, **_: Any) -> Tensor:
    return g.float().unflatten(1, (-1, chunk_size)).cumsum(2).flatten(1, 2)


def _unit_rows(x: Tensor) -> tuple[Tensor, None]:
    return torch.nn.functional.normalize(x.detach().float(), dim=-1).to(x.dtype), None


def _hadamard(size: int, dtype: type) -> Any:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.numpy().astype(dtype)


_WORKING: dict[str, Any] = {
    "__version__": "1.0",
    "__file__": __file__,
    "chunk_local_cumsum": _sums_within_chunks,
    "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda n: 1 << (n - 1).bit_length(),
    "flash_attn_varlen_func": _packed_attention,
    "l2norm_fwd": _unit_rows,
    "linalg": SimpleNamespace(hadamard=_hadamard),
    "prepare_token_indices": _token_indices,
    **dict.fromkeys(("autocast_custom_bwd", "autocast_custom_fwd", "contiguous"), lambda f: f),
}


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_WORKING, __getattr__=ABSENT.__getattr__)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
