"""Synchronisation by hand: block and grid barriers, mbarriers, fences and dependent launch."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from tilegen.hardware.targets import WARP_THREADS
from tilegen.language.constructs.allocation import MAX_ARRIVALS
from tilegen.language.constructs.buffers import one_barrier
from tilegen.language.threads.inline_ptx import (
    barrier,
    handshake,
    instruction,
    intrinsic,
    one_of,
    s32,
    scope_targets,
    since,
)
from tilegen.language.tracing.habits import is_excused
from tilegen.language.tracing.indices import integer, static
from tilegen.language.tracing.tracer import cooperative, current_kernel, here, refuse

#: PTX ISA, "bar".
_NAMED_BARRIERS = 16
#: PTX ISA, "membar/fence".
_PROXY_FENCES = {
    "async": "fence.proxy.async",
    "async.global": "fence.proxy.async.global",
    "async.shared": "fence.proxy.async.shared::cta",
    "mbarrier_init": "fence.mbarrier_init.release.cluster",
}


def _in_hardware(number: int) -> int:
    """TileLang takes any number. One past the last barrier is a name for one that is free."""
    given, every = current_kernel("a barrier").barriers, range(_NAMED_BARRIERS)
    if number not in given:
        free = [each for each in every if each not in given.values()]
        is_name = number > every[-1] and any(free) and is_excused(here(), f"{number} is a barrier")
        if not is_name and number not in free:
            problem = "another barrier has the number" if number in every else "there is no barrier"
            refuse(f"{problem} {number}", f"Use only numbers from 0 to {every[-1]}.")
        given[number] = free[-1] if is_name else number
    return given[number]


def _named_barrier(barrier_id: Any, count: Any) -> list[Any]:
    number = integer(barrier_id, "a barrier's number")
    number = _in_hardware(number) if isinstance(number, int) else number
    if count is None:
        return [number]
    threads, most = integer(count, "a barrier's count"), prod(current_kernel("a barrier").threads)
    if isinstance(threads, int) and (threads % WARP_THREADS or not 0 < threads <= most):
        refuse(
            f"a barrier for {threads} threads", f"Count whole warps of the block's {most} threads."
        )
    return [number, threads]


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Wait for the block's threads, or for those of the enclosing thread range."""
    cooperative("T.sync_threads")
    if barrier_id is None and arrive_count is not None:
        refuse("T.sync_threads with `arrive_count` needs a `barrier_id`")
    named = [] if barrier_id is None else _named_barrier(barrier_id, arrive_count)
    intrinsic("sync_threads", *named)


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    intrinsic("named_arrive", *_named_barrier(barrier_id, integer(thread_count, "thread_count")))


def sync_grid() -> None:
    """Wait for every thread of the launch, whose blocks must all be resident."""
    cooperative("T.sync_grid")
    intrinsic("sync_grid")


# mbarriers


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Each thread that runs this arrives once, on the copy of block `cta_id` if that is given."""
    rank = [] if cta_id is None else [integer(cta_id, "cta_id")]
    blocks = prod(current_kernel("T.mbarrier_arrive").cluster)
    if rank and isinstance(rank[0], int) and not 0 <= rank[0] < blocks:
        refuse(f"cta_id is {rank[0]}, but the cluster has {blocks} blocks", "Set cluster_dims.")
    intrinsic("mbarrier_arrive", one_barrier(mbarrier, "an arrival"), *rank)


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Arrive, and make the phase also wait for `tx` bytes."""
    intrinsic("mbarrier_arrive_expect", one_barrier(mbarrier, "an arrival"), integer(tx, "`tx`"))


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    intrinsic("mbarrier_expect", one_barrier(mbarrier, "T.mbarrier_expect_tx"), integer(tx, "`tx`"))


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Wait until the phase of that parity is over. On a new barrier, 1 passes at once."""
    phase = integer(parity, "a parity")
    if isinstance(phase, int) and phase not in (0, 1):
        refuse(f"a parity is 0 or 1, not {phase}", "Pass the phase's number % 2.")
    intrinsic("mbarrier_wait", one_barrier(mbarrier, "a wait"), phase)


def _mbarrier(name: str, code: str, mbarrier: Any, *operands: Any, **options: Any) -> Any:
    """An `mbarrier` instruction as inline PTX, in which `$0` is the result or else the barrier."""
    what = f"T.mbarrier_{name}"
    return handshake(what, f"mbarrier.{code}", barrier(mbarrier, what), *operands, **options)


def mbarrier_init(mbarrier: Any, count: Any) -> None:
    """Start a barrier anew, after `T.mbarrier_inval`. Allocation does the first initialisation."""
    if not 1 <= static(count, "`count`") <= MAX_ARRIVALS:
        refuse(f"a barrier cannot count {count} arrivals", "Give 1 to 2^20 - 1.")
    _mbarrier("init", f"init.shared::cta.b64 [$0], {int(count)}", mbarrier, lowest=80)


def mbarrier_inval(mbarrier: Any) -> None:
    _mbarrier("inval", "inval.shared::cta.b64 [$0]", mbarrier, lowest=80)


def mbarrier_arrive_drop(mbarrier: Any) -> None:
    """Arrive, and expect one arrival fewer in every later phase."""
    _mbarrier("arrive_drop", "arrive_drop.shared::cta.b64 _, [$0]", mbarrier, lowest=80)


def mbarrier_arrive_count(mbarrier: Any, count: Any) -> None:
    _mbarrier("arrive_count", "arrive.shared::cta.b64 _, [$0], $1", mbarrier, s32(count, "`count`"))


def mbarrier_complete_tx(mbarrier: Any, tx: Any) -> None:
    """Count `tx` bytes as landed, as a copy would."""
    _mbarrier("complete_tx", "complete_tx.shared::cta.b64 [$0], $1", mbarrier, s32(tx, "`tx`"))


def _poll(name: str, lowest: int) -> Callable[[Any, Any], Any]:
    def function(mbarrier: Any, parity: Any) -> Any:
        """Whether the phase of that parity is over."""
        code, phase = f"{name}.parity.shared::cta.b64 $0, [$1], $2", s32(parity, "a parity") % 2
        return _mbarrier(name, code, mbarrier, phase, lowest=lowest, returns=["bool"])

    return function


mbarrier_test_wait, mbarrier_try_wait = _poll("test_wait", 80), _poll("try_wait", 90)


# Fences, and programmatic dependent launch


def fence(scope: str = "gpu", order: str = "acq_rel") -> None:
    """Order this thread's accesses, as seen by the threads of `scope`."""
    targets = scope_targets(scope, "T.fence")
    code = f"fence.{one_of(order, ('acq_rel', 'sc'), 'the order of T.fence')}.{scope}"
    instruction(f"T.fence of a {scope}", code, kind="atomic_ordering", targets=targets)


def fence_proxy(kind: str = "async") -> None:
    """Order this thread's accesses with those of copy engines and tensor cores."""
    code = _PROXY_FENCES[one_of(kind, _PROXY_FENCES, "the kind of T.fence_proxy")]
    instruction("T.fence_proxy", code, kind="atomic_ordering", targets=since(90))


def fence_proxy_async() -> None:
    """Order ordinary shared accesses before those of bulk copies and tensor cores."""
    intrinsic("fence_proxy_async")


def pdl_trigger() -> None:
    """Let the stream's next kernel start, if it calls `T.pdl_sync`."""
    instruction("T.pdl_trigger", "griddepcontrol.launch_dependents", targets=since(90))


def pdl_sync() -> None:
    """Wait for the stream's earlier kernels. A kernel that calls this may start before they end."""
    instruction("T.pdl_sync", "griddepcontrol.wait", targets=since(90))
