"""The rates that the model reckons with, for one typical card of each generation."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilegen.hardware.targets import Target


@dataclass(frozen=True)
class Card:
    """Rates are for one multiprocessor and one cycle, unless their names say otherwise.

    Sizes and peak rates are NVIDIA's data sheets'. The L2 rates are round figures. Hopper's is
    what a 128 x 256 tile draws at the tensor cores' peak, since multicast is reported to gain only
    4% there (github.com/pranjalssh/fast.cu).
    """

    sms: int
    gigahertz: float
    #: Dense 16-bit multiply-adds, with float32 sums.
    tensor_fmas: int
    #: Whether 8-bit floats run at twice that rate, and 4-bit floats at four times.
    narrowest_float_bits: int
    fmas: int
    double_fmas: int
    dram_bytes_per_ns: int
    l2_bytes: int
    l2_rate: int
    resident_threads: int


_MIB = 1 << 20
_CARDS = {
    80: Card(108, 1.41, 1024, 16, 64, 64, 2039, 40 * _MIB, 32, 2048),  # A100 SXM
    86: Card(84, 1.74, 512, 16, 128, 2, 696, 6 * _MIB, 20, 1536),  # A40
    89: Card(142, 2.52, 512, 8, 128, 2, 864, 96 * _MIB, 16, 1536),  # L40S
    90: Card(132, 1.83, 2048, 8, 128, 128, 3350, 50 * _MIB, 48, 2048),  # H100 SXM
    100: Card(148, 1.86, 4096, 4, 128, 64, 7700, 126 * _MIB, 56, 2048),  # B200
    103: Card(148, 1.86, 4096, 4, 128, 2, 7700, 126 * _MIB, 56, 2048),  # B300
    120: Card(188, 2.62, 512, 4, 128, 2, 1792, 128 * _MIB, 18, 1536),  # RTX PRO 6000
}


def card_for(target: Target, sms: int | None = None) -> Card:
    card = _CARDS[target.capability]
    return replace(card, sms=sms or card.sms)
