"""Turns a published GEMM's tile, depth and list of techniques into a kernel of ours.

The rules read only the row's description, never its speed. Only the published code is a reason to
change one. Where our kernel differs from the published one, the rule's comment says so.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import tilegen
from benchmarks.timing import programs
from benchmarks.timing.harness import build
from benchmarks.timing.programs import Gemm, Walk
from examples import gemm_tcgen05
from tilegen.hardware.machine import find_machine

#: A row that names only a generation is taken to be from that generation's usual card.
CARDS = {"A100": "A100", "H100": "H100", "Hopper": "H100", "B200": "B200", "Blackwell": "B200"}
TARGETS = {"A100": "sm_80", "H100": "sm_90a", "B200": "sm_100a"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
#: A phrase of a row's kernel or techniques, and why such a row is left out.
UNREPRODUCIBLE = {
    "vendor library": "a vendor's library, whose code is not published",
    "TILE NOT PUBLISHED": "the tile is not published",
    "TILE UNCERTAIN": "the source contradicts itself on the tile",
    "block-scaled": "neither block-scaled example has this tile or these ways to load scales",
    "alternating 128-row halves": "no option alternates two halves of a tile",
    "loads through registers": "our copies to shared memory always use cp.async",
    "cannot explain the drop": "its author cannot explain its speed",
}


class UnreproducibleError(Exception):
    """No kernel of ours stands for the row."""


class Recipe(NamedTuple):
    """Equal recipes give the same kernel."""

    gpu: str
    gemm: Gemm
    options: tuple[tuple[str, Any], ...] = ()
    #: For the GEMM without roles.
    walk: Walk | None = None
    #: For the example with three roles and two accumulators: its persistent blocks.
    pair_blocks: int = 0

    def function(self) -> Any:
        gemm = self.gemm
        if self.walk:
            return programs.without_roles(gemm, self.walk, tcgen05=self.gpu == "B200")
        if self.pair_blocks:
            return gemm_tcgen05.matmul.func(
                *gemm.shape, True, self.pair_blocks, *gemm.tile[1:], gemm.stages, gemm.dtype
            )
        return programs.plain(gemm)

    def kernel(self) -> tilegen.Kernel:
        return build(self.function(), TARGETS[self.gpu], dict(self.options))


def _number(pattern: str, text: str, otherwise: int = 0) -> int:
    found = re.search(pattern, text)
    return int(found[1]) if found else otherwise


def _gemm(row: dict[str, str]) -> Gemm:
    text = row["techniques"]
    m, n, k = map(int, row["tile"].split("x"))
    warpgroups = _number(r"(\d) (?:consumer )?warpgroup", text)
    layouts = {"no padding": "rows", "padded": "padded rows", "unswizzled": "16-byte columns"}
    return Gemm(
        shape=tuple(map(int, re.findall(r"\d+", row["shape"]))),
        tile=(m // 2 if "tile is per pair" in text else m, n, k),
        stages=int(row["stages"]),
        threads=128 * warpgroups or 32 * _number(r"; (\d) warps", text, 4),
        dtype=DTYPES[row["dtype"]],
        b_k_major="gluon" not in row["source"],
        layout=next((layout for phrase, layout in layouts.items() if phrase in text), ""),
    )


def _walk(text: str, stages: int, gpu: str) -> Walk:
    ahead = stages - 2 if "stages-2 ahead" in text else stages - 1 if "pipelined" in text else 0
    return Walk(
        ahead,
        blocks=find_machine(gpu).multiprocessors if "persistent" in text else 0,
        group=_number(r"tile groups of (\d+)", text),
        prefetch="next tile's loads" in text,
        in_runs="plain order" in text,
    )


def _options(text: str) -> dict[str, Any]:
    """For the plain GEMM. Every choice is forced, so that a row has only its own techniques.

    Ours is persistent on all the multiprocessors, not on 128; it has panels for groups of tiles and
    for a Hilbert curve; and its barriers are always mbarriers with a parity.
    """
    options = {
        "tilegen.persistent": "persistent" in text,
        "tilegen.panel": 8 if re.search("tile groups|Hilbert", text) else 0,
        "tilegen.cluster": 2 if re.search("multicast|CTA-pair", text) else 1,
        "tilegen.staged_stores": "TMA store" in text,
        "tilegen.ping_pong": False,
        "tilegen.split_k": 1,
    }
    if "mma.sync" in text:
        options |= {"tilegen.disabled_emitters": ("tcgen05", "wgmma"), "tilegen.overlap": False}
        options |= {"tl.disable_tma_lower": True, "tl.disable_warp_specialized": True}
    return options


def recipe(row: dict[str, str]) -> Recipe:
    text = row["techniques"]
    for phrase, reason in UNREPRODUCIBLE.items():
        if phrase in f"{row['kernel']} {text}":
            raise UnreproducibleError(reason)
    gpu, gemm = CARDS[row["gpu"].split()[0]], _gemm(row)
    if re.search("no roles|no overlap", text):
        # Gluon stages C in the ring's memory, and ours beside it. So ours stores C from registers
        # where there is no room, and where a row depends on how many blocks are resident.
        staged = not re.search("direct stores|sized for|resident CTAs", text)
        options = (("tilegen.staged_stores", staged),)
        return Recipe(gpu, gemm, options, _walk(text, gemm.stages, gpu))
    if blocks := _number(r"2 TMEM accumulators; persistent on (\d+) CTAs", text):
        # The example's B is N-major.
        return Recipe(gpu, gemm, (("tilegen.staged_stores", False),), pair_blocks=blocks)
    return Recipe(gpu, gemm, tuple(_options(text).items()))
