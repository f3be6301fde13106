"""The thread-level operations that an `Intrinsic` can name, and the pure functions of `call`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Signature:
    """`roles` has a letter for each argument; a final `*` repeats the letter before it.

    e  an expression         t  text          b  one mbarrier
    r  a region read         w  one written   x  one read and written
    a  one element, accessed atomically       v  an expression, or a region read and written
    """

    roles: str = ""
    #: It hands data to or from other threads, so the author is scheduling by hand.
    signals: bool = False
    #: The least compute capability, times ten.
    capability: int = 80
    #: It may wait for, or signal, other blocks in ways that no pass can see.
    opaque: bool = False

    def role(self, position: int) -> str:
        letters = self.roles.rstrip("*")
        return letters[min(position, len(letters) - 1)]


INTRINSICS = {
    # operation (add, min, max, and, or, xor, exch), memory order, place, value -> the old value
    "atomic": Signature("ttae"),
    "atomic_load": Signature("ta"),
    "atomic_store": Signature("tae"),
    # A printf format and its values; a message and the condition that must hold.
    "print": Signature("te*"),
    "assert": Signature("te"),
    "assume": Signature("e"),
    # The name of a CUDA function and its arguments; a region passes its first element's address.
    "extern": Signature("tv*", opaque=True),
    # mode (idx, bfly, up, down), value, lane or distance, width -> the other lane's value
    "shuffle": Signature("teee"),
    # No arguments for the enclosing threads; else a barrier number, and perhaps a thread count.
    # Roles that meet a different number of times add whether they have finished.
    "sync_threads": Signature("e*"),
    "named_arrive": Signature("ee", signals=True),
    "sync_warp": Signature(),
    "sync_grid": Signature(),
    "sync_cluster": Signature(capability=90),
    "cluster_rank": Signature(capability=90),
    # The barrier, and perhaps the rank of the block whose copy is meant.
    "mbarrier_arrive": Signature("be", signals=True),
    "mbarrier_arrive_expect": Signature("be", signals=True, capability=90),
    "mbarrier_expect": Signature("be", signals=True, capability=90),
    "mbarrier_wait": Signature("be", signals=True),
    "fence_proxy_async": Signature(capability=90),
    # destination, source, bytes, predicate (zeros if false)
    "cp_async": Signature("wree"),
    "cp_async_commit": Signature(),
    "cp_async_wait": Signature("e"),
    "cp_async_arrive": Signature("b", signals=True),
    # groups that may stay pending, whether only their reads are waited for
    "bulk_wait": Signature("ee", capability=90),
    "wgmma_wait": Signature("e", capability=90),
    # registers, whether that is an increase
    "set_max_nreg": Signature("ee", capability=90),
    # barrier, whether both blocks of the pair get the arrival
    "tcgen05_commit": Signature("be", signals=True, capability=100),
    # shared words, the tensor-memory tile, its first column, whether for a pair
    "tcgen05_copy_scales": Signature("rwee", capability=100),
    # Reorders each run of 128 shared words for `tcgen05_copy_scales`.
    "transpose_scales": Signature("x", capability=100),
    # Cluster launch control: the 16 shared bytes of the answer, and its barrier.
    "clc_try_cancel": Signature("wb", signals=True, capability=100),
    "clc_is_canceled": Signature("r", capability=100),
    "clc_first_block": Signature("r", capability=100),
    # The compiler's own. Where a sum that blocks share is over, until its join takes that place.
    "end_of_sum": Signature(),
    # A fragment, and a row of a workspace that holds its threads' registers in their own order.
    "store_registers": Signature("rw"),
    # The same, and a private array that may hold the first registers of that row already.
    "add_registers": Signature("xrr"),
    # Fills such an array from a row if a condition holds, and else with zeros.
    "load_registers": Signature("wre"),
    # A slot of the queue of tiles, its two barriers and its lap's parity; then the counter, or for
    # a reader whether the slot holds an answer of cluster launch control -> the number in it.
    "request_tile": Signature("wbbea", capability=90),
    "receive_tile": Signature("rbbee", capability=90),
    # The statements of `tilegen.ir.macros`.
    "warp_copy": Signature("wr"),
    "warp_mma": Signature("rrxr*"),
    # A store to a private array that outlasts its iteration, in a loop whose layout is fixed.
    "set_private": Signature("we"),
    # A macro's thread index less the block's, and how many threads it is for. It is only checked.
    "same_threads": Signature("ee"),
    # The kinds of `tilegen.ir.inline.InlinePtx`, which has its own roles and targets: one that does
    # only what it declares, one that acquires or releases, the author's text, a step of a schedule
    # by hand, and a copy in the asynchronous proxy.
    "instruction": Signature(),
    "atomic_ordering": Signature(),
    "ptx": Signature(opaque=True),
    "handshake": Signature(signals=True, opaque=True),
    "bulk": Signature(signals=True, opaque=True),
}

#: The compiler's name for an `exp2` that some iterations of a loop may work out by a polynomial.
SHARED_EXP2 = "shared_exp2"
#: Functions of floats, with the meaning of their C namesakes. All arguments have one dtype.
FLOAT_FUNCTIONS = frozenset(
    {"exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "erf"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"}
    | {"floor", "ceil", "trunc", "round", "nearbyint", "copysign", "fmod", "fma"}
    | {"asinh", "acosh", "atanh", "expm1", "hypot", SHARED_EXP2}
)
#: Other pure functions: `abs` of any number, `isnan`, `isinf`, `popcount`, `clz`, `reinterpret`
#: to a dtype of the same width, `dp4a(a, b, c)` of two words of four signed bytes, and
#: `philox(seed, sequence, n)` of three uint64: word n of that stream of Philox4x32-10.
FUNCTIONS = FLOAT_FUNCTIONS | {
    *("abs", "isnan", "isinf", "popcount", "clz", "reinterpret", "dp4a", "philox")
}
