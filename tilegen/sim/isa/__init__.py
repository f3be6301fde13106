"""The semantics of the instructions, one family to a module. Importing them registers them."""

from tilegen.sim.isa import (  # noqa: F401
    access,
    atomics,
    barriers,
    bits,
    control,
    convert,
    copies,
    floating,
    images,
    integer,
    launch_control,
    matrices,
    mbarrier,
    mma,
    tcgen05,
    tmem,
    warp,
    wgmma,
)
