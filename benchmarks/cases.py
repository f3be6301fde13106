"""What `make bench` times: the shapes, the tiles tried on each, and the speed each must reach."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from benchmarks.movement import gpu_cases
from tilegen.hardware.targets import Target

OURS = "tilegen"
#: The column of `tilegen.ops`, which is called as a peer is.
OPS = "ops"
#: Arguments of a kernel's factory. Keys that start with "tilegen." go to `pass_configs` instead.
Candidate = dict[str, Any]


class Goal(NamedTuple):
    """Bounds on our speed over that of the fastest of `rivals`, across a family's cases."""

    rivals: tuple[str, ...]
    geometric_mean: float
    least: float


GOALS = {
    "gemm": Goal(("cuBLAS",), 1.0, 0.9),
    "gemm_gelu": Goal(("PyTorch", "Triton"), 1.05, 0.9),
    "gemm_fp8": Goal(("scaled_mm",), 1.0, 1.0),
    "attention": Goal(("cuDNN", "flash", "Triton"), 1.0, 1.0),
    "backward": Goal(("cuDNN", "flash"), 1.0, 0.9),
    "mla": Goal(("PyTorch", "efficient"), 1.0, 1.0),
    "softmax": Goal(("copy",), 0.9, 0.9),
    "rms_norm": Goal(("copy",), 0.9, 0.9),
    **{
        name: Goal(each.rivals, each.least, each.least) for name, each in gpu_cases.FAMILIES.items()
    },
}
GEMM_SHAPES = [
    *((size,) * 3 for size in (2048, 4096, 8192)),
    (8192, 8192, 512),
    (4096, 14336, 4096),
    (128, 7168, 7168),
]
#: As in FlashAttention-3's paper, batch x tokens and heads x dim are the same in every case.
ALL_TOKENS, HIDDEN = 16384, 2048
#: Of a trip of attention's forward pass and of its backward pass.
PRODUCTS = {"attention": 2, "backward": 5}
#: MLA's keys have both parts, and its values only the first.
LATENT, ROPE = 512, 64


@dataclass(frozen=True)
class Case:
    family: str
    sizes: dict[str, int]
    candidates: list[Candidate]

    @property
    def name(self) -> str:
        if self.family in PRODUCTS:
            tail = "{dim}-{tokens}".format(**self.sizes) + "-causal" * self.sizes["causal"]
        else:
            tail = "x".join(map(str, self.sizes.values()))
        return f"{self.family}-{tail}"

    @property
    def unit(self) -> str:
        if self.family in gpu_cases.FAMILIES:
            return gpu_cases.FAMILIES[self.family].unit
        return "GB/s" if GOALS[self.family].rivals == ("copy",) else "TFLOP/s"

    def rate(self, milliseconds: float) -> float:
        """In `unit`s. Bytes are those read plus those written; causal attention counts half."""
        s = self.sizes
        if family := gpu_cases.FAMILIES.get(self.family):
            return family.work(**s) / milliseconds / (1e6 if self.unit == "GB/s" else 1e9)
        if self.unit == "GB/s":
            return 2 * 2 * s["M"] * s["N"] / milliseconds / 1e6
        if self.family in PRODUCTS:
            scores = s["batch"] * s["heads"] * s["tokens"] ** 2 / (1 + s["causal"])
            flops = 2 * PRODUCTS[self.family] * scores * s["dim"]
        elif self.family == "mla":
            flops = 2 * s["batch"] * s["heads"] * s["tokens"] * (2 * LATENT + ROPE)
        else:
            flops = 2 * s["M"] * s["N"] * s["K"]
        return flops / milliseconds / 1e9

    @property
    def tables(self) -> dict[str, Any]:
        """The arguments that an estimate must not take to be zeros, by their names."""
        family = gpu_cases.FAMILIES.get(self.family)
        return family.tables(**self.sizes) if family else {}

    def shrunk(self) -> Case:
        """The same work with its first candidate, at a size that a CPU gets through in seconds."""
        most = {"M": 128, "N": 256, "K": 256, "tokens": 256, "batch": 1, "heads": 2}
        most |= {"side": 8, "channels": 64, "groups": 3}
        sizes = {name: min(size, most.get(name, size)) for name, size in self.sizes.items()}
        if "K" in sizes:
            sizes["K"] -= -self.sizes["K"] % 8  # Unaligned rows stay so.
        return replace(self, sizes=sizes, candidates=self.candidates[:1])


def describe(candidate: Candidate) -> str:
    tile = "x".join(str(size) for key, size in candidate.items() if key.startswith("block_"))
    rest = (f"{key}={value}" for key, value in candidate.items() if not key.startswith("block_"))
    return " ".join([tile, *rest]).replace("tilegen.", "")


def _candidate(tile: Candidate, schedule: dict[str, Any]) -> Candidate:
    return tile | {f"tilegen.{field}": value for field, value in schedule.items()}


def _gemm_tile(m: int, n: int, k: int, stages: int, threads: int, **schedule: Any) -> Candidate:
    tile = {"block_M": m, "block_N": n, "block_K": k, "stages": stages, "threads": threads}
    return _candidate(tile, schedule)


def _gemm_candidates(rows: int, target: Target) -> list[Candidate]:
    tile = _gemm_tile
    if not (target.has_wgmma or target.has_tcgen05):
        return [tile(128, 128, 32, 4, 128), tile(128, 256, 32, 4, 256), tile(64, 64, 64, 4, 128)]
    if rows <= 128:
        return [
            tile(128, 64, 64, 8, 256),
            tile(64, 128, 64, 8, 128),
            tile(128, 128, 64, 6, 256),
            tile(128, 64, 128, 4, 128),
        ]
    return [
        tile(128, 256, 64, 4, 256),
        tile(128, 256, 64, 3, 256),
        # The other choice than the compiler's, which pairs blocks only beyond one wave.
        tile(128, 256, 64, 4, 256, cluster=2 if rows <= 2048 else 1),
        tile(256, 128, 64, 4, 256),
        tile(128, 128, 64, 5, 128),
    ]


def _fp8_candidates(target: Target) -> list[Candidate]:
    if not (target.has_wgmma or target.has_tcgen05):
        return [_gemm_tile(128, 128, 64, 4, 128), _gemm_tile(128, 128, 128, 3, 256)]
    if target.has_tcgen05:
        return [_gemm_tile(128, 256, 128, 4, 256), _gemm_tile(128, 128, 128, 6, 128)]
    # The peer promotes its sums to float32 too, since it is called without `use_fast_accum`.
    shapes = [(128, 128, 6), (128, 192, 4), (128, 160, 5)]
    return [_gemm_tile(m, n, 128, stages, 256, promote=True) for m, n, stages in shapes]


def _attention_tile(m: int, n: int, stages: int, **schedule: Any) -> Candidate:
    return _candidate({"block_M": m, "block_N": n, "stages": stages, "threads": 2 * m}, schedule)


def _attention_candidates(dim: int, causal: bool, target: Target) -> list[Candidate]:
    tile = _attention_tile
    if not target.has_wgmma:
        return [tile(128, 64, 2), tile(128, 32, 2)] if dim < 256 else [tile(64, 32, 2)]
    other = {"persistent": True} if causal else {"cluster": 1}
    if dim == 64:
        return [tile(128, 128, 3), tile(192, 128, 2), tile(128, 192, 2), tile(128, 128, 3, **other)]
    if dim == 128:
        wide = tile(128, 96, 3) if causal else tile(128, 176, 2)
        return [tile(128, 128, 2), wide, tile(128, 128, 2, **other)]
    return [tile(128, 80, 2), tile(128, 64, 2), tile(128, 64, 2, overlap=False)]


def _backward_candidates(dim: int, target: Target) -> list[Candidate]:
    """A trip takes `block_M` queries, and a block has `block_N` keys."""
    shapes = [(64, 128, 256), (32, 128, 256)]
    if not target.has_wgmma:
        queries = (4096 if target.shared_bytes >= 128 << 10 else 2048) // dim
        shapes = [(queries, 128, 256), (32, 64, 128)]
    return [{"block_M": m, "block_N": n, "stages": 2, "threads": t} for m, n, t in shapes]


def _mla_candidates(target: Target) -> list[Candidate]:
    """A block has `block_M` heads."""
    shapes = [(32, 16, 2, 128), (16, 32, 2, 128)]
    if target.has_wgmma or target.has_tcgen05:
        shapes = [(64, 64, 2, 256), (64, 32, 4, 256)][:: 1 if target.has_wgmma else -1]
    return [{"block_M": m, "block_N": n, "stages": s, "threads": t} for m, n, s, t in shapes]


def _attention_sizes(dim: int, causal: bool, tokens: int) -> dict[str, int]:
    sizes = {"batch": ALL_TOKENS // tokens, "heads": HIDDEN // dim, "tokens": tokens}
    return sizes | {"dim": dim, "causal": causal}


def every_case(target: Target) -> list[Case]:
    cases = [
        Case(family, {"M": m, "N": n, "K": k}, _gemm_candidates(m, target))
        for family, (m, n, k) in product(("gemm", "gemm_gelu"), GEMM_SHAPES)
    ]
    for size in (4096, 8192) if target.capability >= 89 else ():
        cases.append(Case("gemm_fp8", dict.fromkeys("MNK", size), _fp8_candidates(target)))
    for family, (m, n) in product(("softmax", "rms_norm"), [(32768, 4096), (16384, 8192)]):
        shares = [{"block_M": 1, "threads": n // elements} for elements in (32, 16, 64)]
        cases.append(Case(family, {"M": m, "N": n}, shares))
    for dim, causal, tokens in product((128, 64, 256), (False, True), (2048, 4096, 8192, 16384)):
        sizes = _attention_sizes(dim, causal, tokens)
        cases.append(Case("attention", sizes, _attention_candidates(dim, causal, target)))
    for dim, causal, tokens in product((128, 64), (False, True), (4096, 16384)):
        sizes = _attention_sizes(dim, causal, tokens)
        cases.append(Case("backward", sizes, _backward_candidates(dim, target)))
    for heads in (128, 16):
        sizes = {"batch": 128, "heads": heads, "tokens": 4096}
        cases.append(Case("mla", sizes, _mla_candidates(target)))
    return cases + [Case(*each) for each in gpu_cases.shapes(target)]
