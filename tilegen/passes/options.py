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
    #: Let the author's shared tiles share memory where their lifetimes do not meet.
    shared_reuse: bool = True
    #: Let the compiler keep in shared memory, for speed alone, what the author does not: side
    #: loads, and the tile that holds a sum's first value.
    extra_tiles: bool = True
    #: The deepest that any ring may be, where shared memory cannot hold the author's stages.
    most_stages: int | None = None
    #: Names of emitters that are never chosen unless the author forces them.
    disabled_emitters: tuple[str, ...] = ()
    nvrtc_flags: tuple[str, ...] = ()

    # The schedule. None leaves the choice to the compiler. None of these changes a result, except
    # that splitting or promoting a sum, or a polynomial, changes its rounding.

    #: Launch one block for each multiprocessor, and loop over the grid's tiles.
    persistent: bool | None = None
    #: Visit tiles in panels this many wide, for L2; 0 keeps the grid's order.
    panel: int | None = None
    #: 2 pairs blocks up, to multicast the tiles that both load or to share one tcgen05 MMA.
    cluster: int | None = None
    #: Let two consumer warpgroups take turns at the tensor cores.
    ping_pong: bool | None = None
    #: Rotate a loop so that its last MMA runs under the next trip's other work.
    overlap: bool | None = None
    #: Take the schedule that the search ranks this far behind its best, or else its last.
    schedule_rank: int | None = None
    #: False takes the search's runner-up, if it is nearly as good. Only ptxas's warnings do that.
    best_schedule: bool | None = None
    #: Store fragments to global memory through shared memory, in wide pieces or by TMA.
    staged_stores: bool | None = None
    #: Split loops so that only the trips at a mask's edge test it.
    split_masks: bool | None = None
    #: On Blackwell, do float32 arithmetic two at a time. Only a spill turns it off.
    float_pairs: bool | None = None
    #: Only a spill turns either off: the first gives a busy producer thread the fewest registers,
    #: and the second gives a producer more than it usually needs.
    roomy_producer: bool | None = None
    lean_producer: bool | None = None
    #: Keep to the registers with which two blocks fit a multiprocessor. Only a spill turns it off.
    two_blocks: bool | None = None
    #: Work a thread's addresses out once for all of a block's tiles. Only a spill turns it off.
    held_addresses: bool | None = None
    #: The same, for the rows that a load role copies in every trip.
    held_rows: bool | None = None
    #: Unroll a thread's short loop over a tensor, so that several loads are in flight. Likewise.
    unrolled_loads: bool | None = None
    #: Keep a streaming kernel's shared tiles in registers even if they take many. Likewise.
    held_tiles: bool | None = None
    #: On Blackwell, let TMA load some of the rows that an index picks. Likewise.
    gather4: bool | None = None
    #: Share each tile's accumulating loop among this many blocks.
    split_k: int | None = None
    #: Share the trips of the last waves' tiles out evenly among persistent blocks.
    stream_k: bool | None = None
    #: On Ada and Hopper, add FP8 products to a float32 sum at least every 128 of K.
    promote: bool | None = None
    #: On Blackwell under fast math, work a quarter of a loop's exponentials out by a polynomial.
    polynomials: bool | None = None


def wanted(choice: bool | None, pays: bool) -> bool:
    """The author's choice; or if there is none, whether the compiler thinks that it pays."""
    return pays if choice is None else choice
