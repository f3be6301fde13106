"""The one table of rates and latencies, with a column for each card.

The emitters' costs, the passes' choices, the tuner's bounds and the timing model all read it. Rates
are for one multiprocessor and one of its cycles, unless a name says otherwise. Each row says where
its figures come from, and which of them are guesses; `benchmarks/microbenchmarks` measures those.
Only a measurement or a source changes a figure, never a target that some kernel misses.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any

from tilegen.errors import ArgumentError

CARDS = ("A100", "H100", "H200", "B200")
#: The warp schedulers of a multiprocessor. Each has its own registers, pipes and tensor core.
SCHEDULERS = 4
#: Global memory moves in sectors, and is cached in lines. A line is also a row of shared banks.
SECTOR_BYTES, LINE_BYTES = 32, 128
#: The width of one bank of shared memory (the CUDA programming guide).
BANK_BYTES = 4

_SHEET = "NVIDIA's data sheets, and the CUDA programming guide's tables"
_TILESIGHT = "tile-ai/TileSight, tilesight/arch"
_FLASHGPU = "FlashGPU-Sim, configs/SM90_H100_SASS_FRONTEND, which is calibrated on an H100"
_LUO = "Luo et al., arXiv 2402.13499, on an A100 and an H800"
_BLACKWELL = "SemiAnalysisAI/microbench-blackwell"
_ONE_BLOCK = f"the fitting rows of {_BLACKWELL}'s cutlass_gemm_mainloop"
_PTXAS = "the stall counts that ptxas 13 writes between such instructions"
_MIB = 1 << 20


def _row(*figures: float, source: str, guessed: str = "") -> Any:
    """A figure for each of `CARDS`. `guessed` names the cards whose figure nobody has measured."""
    by_card = dict(zip(CARDS, figures, strict=True))
    guesses = CARDS if guessed == "all" else tuple(guessed.split())
    return field(metadata={"figures": by_card, "source": source, "guessed": guesses})


@dataclass(frozen=True)
class Machine:
    name: str
    #: The compute capability, times ten.
    capability: int = _row(80, 90, 90, 100, source=_SHEET)

    # The whole card

    multiprocessors: int = _row(108, 132, 132, 148, source=_SHEET)
    #: Under a load of MMAs on random data, where the power limit sets it.
    clock_mhz: float = _row(
        *(1387, 1600, 1600, 1290),
        source=f"{_TILESIGHT}; deepseek-ai/FlashMLA's notes on an H800; the clock at which a "
        "B200's peak is the best that Triton's Gluon tutorials report of cuBLAS",
        guessed="H200 B200",
    )
    #: Bandwidths that a kernel can reach, in bytes for each nanosecond, which is GB/s.
    dram_bytes_per_ns: float = _row(
        *(1650, 3000, 4300, 7200),
        source=f"{_TILESIGHT}; a device-to-device copy on an H200; {_BLACKWELL}, tma2d_throughput",
    )
    l2_bytes_per_ns: float = _row(
        *(3750, 9800, 9800, 20000),
        source=f"{_TILESIGHT}; for the A100, fitted: the least that explains "
        "gau-nernst/learn-cuda's 240 TFLOP/s with tiles of 128x128x64",
        guessed="H200",
    )
    l2_bytes: int = _row(40 * _MIB, 50 * _MIB, 60 * _MIB, 126 * _MIB, source=_SHEET)
    #: From a launch to its first instruction, and from its last to the event that follows it.
    launch_ns: float = _row(3700, 3700, 3700, 3700, source=_FLASHGPU, guessed="A100 H200 B200")
    #: From one block's end to the first instruction of the block that takes its place.
    block_launch_cycles: float = _row(400, 400, 400, 400, source="", guessed="all")
    #: From a request to cancel a cluster's launch to the answer.
    cancel_latency: float = _row(0, 0, 0, 290, source="FlashGPU-Sim, its notes on the B200")

    # What is resident on a multiprocessor

    resident_warps: int = _row(64, 64, 64, 64, source=_SHEET)
    resident_blocks: int = _row(32, 32, 32, 32, source=_SHEET)
    shared_bytes: int = _row(164 << 10, 228 << 10, 228 << 10, 228 << 10, source=_SHEET)

    # Tensor cores

    #: Dense multiply-adds of 16-bit operands, by the card's best instruction. An instruction on
    #: other types takes as long for each 32 bytes of K.
    tensor_fmas: float = _row(1024, 2048, 2048, 4096, source=f"{_SHEET}; {_BLACKWELL}")
    #: The same by `mma.sync`.
    mma_sync_fmas: float = _row(1024, 4096 / 3, 4096 / 3, 1024, source=f"{_PTXAS}; {_FLASHGPU}")
    mma_sync_latency: float = _row(25, 22, 22, 25, source=_FLASHGPU, guessed="A100 H200 B200")
    tensor_double_fmas: float = _row(64, 128, 128, 64, source=_SHEET)
    #: The bits of the narrowest float that the tensor cores multiply.
    narrowest_float_bits: int = _row(16, 8, 8, 4, source=_SHEET)
    #: From the end of a wgmma's or a tcgen05.mma's work to the end of a wait for it.
    async_mma_latency: float = _row(0, 66, 66, 104, source=f"{_FLASHGPU}; {_BLACKWELL}")
    #: What a pair of blocks adds to that.
    pair_latency: float = _row(0, 0, 0, 34, source=f"{_BLACKWELL}, umma_latency")
    #: How many of those may wait for the tensor core before the next one holds its warp up.
    async_mma_queue: int = _row(0, 6, 6, 8, source=_FLASHGPU, guessed="B200")
    #: The share of a scheduler's register reads that is lost while a wgmma runs. Reading its
    #: accumulator takes half. The rest stands for whatever else holds arithmetic up meanwhile.
    wgmma_register_share: float = _row(
        *(0, 0.65, 0.65, 0),
        source="fitted: FlashAttention-3's own SASS on FlashGPU-Sim's four rows of 4096 tokens",
    )
    tmem_read_bytes: float = _row(0, 0, 0, 466, source=_TILESIGHT)
    tmem_write_bytes: float = _row(0, 0, 0, 1024, source=_TILESIGHT)
    tmem_latency: float = _row(0, 0, 0, 43, source="FlashGPU-Sim, its notes on the B200")

    # The other pipes, in lanes

    fma_lanes: float = _row(64, 128, 128, 128, source=_SHEET)
    #: Integers, compares, selects, and the minimum and maximum of floats.
    integer_lanes: float = _row(64, 64, 64, 64, source=_SHEET)
    #: Two floats to a pair of 16-bit ones.
    pack_lanes: float = _row(64, 64, 64, 64, source=_PTXAS)
    double_lanes: float = _row(32, 64, 64, 64, source=_SHEET)
    #: Exponentials, reciprocals and the like, and conversions between floats and integers.
    mufu_lanes: float = _row(16, 16, 16, 16, source=_SHEET)
    mufu_latency: float = _row(19, 19, 19, 19, source=_FLASHGPU, guessed="A100 B200")
    #: What a taken branch adds to its stall count.
    branch_latency: float = _row(12, 12, 12, 12, source=_FLASHGPU, guessed="A100 B200")

    # Shared memory and barriers

    shared_bytes_per_cycle: float = _row(128, 128, 128, 128, source=_TILESIGHT)
    shared_latency: float = _row(29, 29, 29, 29, source=_LUO, guessed="B200")
    #: From a named barrier's last arrival to the next instruction of those that wait.
    barrier_latency: float = _row(30, 30, 30, 30, source=_FLASHGPU, guessed="A100 B200")
    #: From an arrival that ends an mbarrier's phase to the end of a wait for it.
    mbarrier_latency: float = _row(52, 52, 52, 52, source=_FLASHGPU, guessed="A100 B200")
    #: What a wait takes whose phase is over already.
    mbarrier_test_latency: float = _row(36, 36, 36, 36, source=_FLASHGPU, guessed="A100 B200")
    #: What reaching another block of the cluster adds.
    cluster_latency: float = _row(0, 180, 180, 180, source="", guessed="H100 H200 B200")

    # Global memory

    #: Between one multiprocessor and L2.
    port_bytes: float = _row(
        *(64, 64, 64, 120),
        source=f"{_FLASHGPU}; for the B200, fitted: {_ONE_BLOCK} with 128 or more bytes of K",
        guessed="A100",
    )
    l1_latency: float = _row(38, 39, 39, 39, source=f"{_LUO}; {_FLASHGPU}", guessed="B200")
    #: Of a load. L2 and DRAM have clocks of their own, so these are times.
    l2_latency_ns: float = _row(142, 150, 150, 150, source=_LUO, guessed="B200")
    dram_latency_ns: float = _row(
        *(330, 273, 273, 340),
        source=f"{_LUO}; for the B200, fitted: {_BLACKWELL}, "
        "tma2d_throughput's row of one 512-byte box",
        guessed="H200",
    )
    #: What TMA adds to a load's latency, and the least time between two of its instructions.
    tma_latency: float = _row(
        *(0, 125, 125, 125), source=f"fitted: {_ONE_BLOCK} with 2 to 4 stages", guessed="H100 H200"
    )
    tma_issue_cycles: float = _row(
        *(0, 32, 32, 16), source=f"{_FLASHGPU}; for the B200, fitted: {_ONE_BLOCK} with N = 16"
    )
    #: TMA moves one row of a box, of up to this many bytes, in a cycle.
    tma_row_bytes: int = _row(0, 128, 128, 128, source=_BLACKWELL, guessed="H100 H200")

    def cycles(self, nanoseconds: float) -> float:
        return nanoseconds * self.clock_mhz / 1000

    @property
    def peak_flops(self) -> float:
        """Of the whole card, for dense 16-bit operands."""
        return 2 * self.tensor_fmas * self.multiprocessors * self.clock_mhz * 1e6


_ROWS = {row.name: row.metadata for row in fields(Machine) if row.metadata}
MACHINES = {
    card: Machine(card, **{name: row["figures"][card] for name, row in _ROWS.items()})
    for card in CARDS
}


def _variant(like: str, name: str, **figures: Any) -> Machine:
    return replace(MACHINES[like], name=name, **figures)


#: What the cards that are built on a graphics chip have in common.
_GRAPHICS: dict[str, Any] = {"resident_warps": 48, "resident_blocks": 16, "shared_bytes": 100 << 10}
_GRAPHICS |= {"tensor_fmas": 512, "mma_sync_fmas": 512, "tensor_double_fmas": 2}
_GRAPHICS |= {"fma_lanes": 128, "double_lanes": 2}

#: A card for each compute capability. Beyond `CARDS`, the sizes and peaks are the data sheets',
#: and every other figure is a guess that is borrowed from the nearest card.
_USUAL = {
    **{machine.capability: machine for machine in reversed(MACHINES.values())},
    86: _variant(
        "A100",
        "A40",
        **_GRAPHICS | {"capability": 86, "multiprocessors": 84, "clock_mhz": 1740},
        dram_bytes_per_ns=696,
        l2_bytes_per_ns=2900,
        l2_bytes=6 * _MIB,
    ),
    89: _variant(
        "A100",
        "L40S",
        **_GRAPHICS | {"capability": 89, "multiprocessors": 142, "clock_mhz": 2520},
        dram_bytes_per_ns=864,
        l2_bytes_per_ns=5700,
        l2_bytes=96 * _MIB,
        narrowest_float_bits=8,
    ),
    103: _variant("B200", "B300", capability=103, tensor_double_fmas=2, double_lanes=2),
    120: _variant(
        "H100",
        "RTX PRO 6000",
        **_GRAPHICS | {"capability": 120, "multiprocessors": 188, "clock_mhz": 2620},
        dram_bytes_per_ns=1792,
        l2_bytes_per_ns=8900,
        l2_bytes=128 * _MIB,
        narrowest_float_bits=4,
    ),
}


def usual_machine(capability: int) -> Machine:
    """The card that code for a compute capability is most often run on."""
    return _USUAL[max((known for known in _USUAL if known <= capability), default=80)]


def find_machine(gpu: object) -> Machine:
    """The machine for `"H100"` and the like, in either case. A `Machine` stands for itself."""
    if isinstance(gpu, Machine):
        return gpu
    known = {machine.name.upper(): machine for machine in (*MACHINES.values(), *_USUAL.values())}
    if not isinstance(gpu, str) or gpu.strip().upper() not in known:
        raise ArgumentError(f"there is no model of the GPU {gpu!r}\nUse one of {', '.join(CARDS)}.")
    return known[gpu.strip().upper()]


def source_of(row: str) -> str:
    return str(_ROWS[row]["source"])


def guesses(card: str) -> list[str]:
    """The rows whose figure for one of `CARDS` is a guess."""
    return [name for name, row in _ROWS.items() if card in row["guessed"]]
