"""What an author can switch in the compiler."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    #: Approximate division and transcendental functions, and flush denormals.
    fast_math: bool = False
    #: Let a float32 GEMM round its inputs to tf32 and use tensor cores.
    tf32: bool = False
    #: Let the compiler add a producer role to the block.
    warp_roles: bool = True
    tma: bool = True
    #: Insert block barriers where one statement needs another's shared or global accesses.
    barriers: bool = True
    #: Names of emitters that are never chosen unless the author forces them.
    disabled_emitters: tuple[str, ...] = ()
    nvrtc_flags: tuple[str, ...] = ()
