"""The semantics of the instructions, one family to a module. Importing them registers them."""

from tilegen.sim.isa import (  # noqa: F401
    atomics,
    barriers,
    bits,
    control,
    convert,
    copies,
    floating,
    integer,
    launch_control,
    ldmatrix,
    load_store,
    mbarrier,
    mma,
    tcgen05,
    textures,
    tmem,
    warp,
    wgmma,
)
