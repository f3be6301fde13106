"""Workers on a Ray cluster. Each is an actor that holds an ordinary worker process.

So a candidate that crashes or hangs is dealt with where it ran, and the death of an actor is
never a candidate's fault: its job goes to a new actor.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from typing import Any, NamedTuple

from tilegen.errors import ArgumentError
from tilegen.hardware.targets import Target, find_target
from tilegen.runtime.backend import target_of
from tilegen.runtime.cuda.driver import survey
from tilegen.tune.bench import name_of
from tilegen.tune.machines import MOST_COMPILERS, Machines, machine_for
from tilegen.tune.settings import Settings
from tilegen.tune.trials import CRASHED, TuningError
from tilegen.tune.workers import START_SECONDS, Duty, Failure, Process, WorkerLostError

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise ArgumentError(
        "tuning on a cluster needs Ray\nInstall it with `pip install 'tilegen[ray]'`."
    ) from error

#: A job that loses this many actors is taken to be the cause.
_ATTEMPTS = 3


class _Node(NamedTuple):
    identity: str
    gpus: int
    name: str
    target: str
    sms: int


_SURVEYED: dict[str, _Node | None] = {}


def machines(target: object, settings: Settings) -> Machines:
    """The cluster's most numerous model of GPU that suits, and its CPUs to compile on."""
    address = str(settings.cluster)
    if not ray.is_initialized():
        try:
            ray.init(address=address, log_to_driver=False, logging_level="WARNING")
        except (ConnectionError, ValueError) as error:
            raise ArgumentError(f"cannot join the Ray cluster at {address}\n{error}") from error
    wanted: Target | None = None if target in (None, "auto", "cuda") else find_target(target)
    every = _survey()
    suitable = [
        node
        for node in every
        if (settings.gpu or "").lower() in node.name.lower()
        and (wanted is None or wanted.runs_on(find_target(node.target).capability))
    ]
    if not suitable:
        raise ArgumentError(
            f"the Ray cluster at {address} has no {settings.gpu or 'GPU'} for "
            f"{wanted or 'tilegen'}\nIts GPUs: {'; '.join({n.name for n in every}) or 'none'}."
        )
    ((name, _),) = Counter(n.name for n in suitable for _ in range(n.gpus)).most_common(1)
    nodes = [node for node in suitable if node.name == name]
    homes = [node.identity for node in nodes for _ in range(node.gpus)]
    cores = int(ray.cluster_resources().get("CPU", 1))
    count = settings.workers or min(cores, 8 * MOST_COMPILERS)
    wanted = wanted or find_target(nodes[0].target)
    return Machines(
        wanted,
        name,
        machine_for(wanted, name, nodes[0].sms),
        lambda jobs: [Remote(None) for _ in range(count)],
        lambda: list(map(Remote, homes)),
    )


def _alive() -> dict[str, int]:
    """The GPUs of each node."""
    return {n["NodeID"]: int(n["Resources"].get("GPU", 0)) for n in ray.nodes() if n["Alive"]}


def _on(node: str) -> dict[str, Any]:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return {"num_cpus": 0, "num_gpus": 1, "scheduling_strategy": strategy}


def _first_gpu() -> tuple[str, str, int] | None:
    gpu = next(iter(survey().gpus), None)
    return (name_of(gpu), target.name, gpu.sms) if gpu and (target := target_of(gpu)) else None


def _survey() -> list[_Node]:
    """The nodes with GPUs. Those whose GPUs stay taken, or that die, are left out."""
    nodes = {node: count for node, count in _alive().items() if count}
    probe = ray.remote(_first_gpu)
    probes = {node: probe.options(**_on(node)).remote() for node in nodes if node not in _SURVEYED}
    if probes:
        ray.wait(list(probes.values()), num_returns=len(probes), timeout=START_SECONDS)
    for node, answer in probes.items():
        try:
            found = ray.get(answer, timeout=0)
            _SURVEYED[node] = _Node(node, nodes[node], *found) if found else None
        except ray.exceptions.RayTaskError as error:
            raise TuningError(f"a Ray node cannot run tilegen\n{error}") from error
        except ray.exceptions.RayError:
            # A request that is still waiting must not take a GPU long afterwards.
            ray.cancel(answer)
    return list(filter(None, map(_SURVEYED.get, nodes)))


class Host:
    """The actor."""

    def __init__(self) -> None:
        self._process = Process()
        self._duty: Duty | None = None

    def call(self, duty: Duty | None, job: object, seconds: float) -> Any:
        self._duty = duty or self._duty
        assert self._duty is not None
        try:
            return self._process.call(self._duty, job, seconds)
        except WorkerLostError as error:
            return error


class Remote:
    """A worker that times on a GPU of the node `home`; with no home, it compiles anywhere."""

    def __init__(self, home: str | None) -> None:
        self._home = home
        self._lock = threading.Lock()
        self._actor: Any = None
        self._key: str | None = None
        self._closed = False

    def call(self, duty: Duty, job: object, seconds: float) -> Any:
        for _ in range(_ATTEMPTS):
            actor = self._start()
            try:
                answer = actor.call.remote(None if self._key == duty.key else duty, job, seconds)
                result = ray.get(answer, timeout=seconds + START_SECONDS)
            except ray.exceptions.GetTimeoutError:
                self._stop()
                raise WorkerLostError("the cluster has no room for it, or it hangs") from None
            except ray.exceptions.RayError as error:
                cause = str(error).splitlines()[0]
                self._stop()
                continue
            if isinstance(result, WorkerLostError):
                raise result
            self._key = duty.key
            return result
        return Failure(CRASHED, f"{_ATTEMPTS} Ray workers were lost while they ran it: {cause}")

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _start(self) -> Any:
        with self._lock:
            if self._closed:
                raise TuningError("the search was stopped")
            if self._actor is None:
                if self._home and self._home not in _alive():
                    raise WorkerLostError("its node has left the cluster")
                needs = _on(self._home) if self._home else {"num_cpus": 1}
                self._actor = ray.remote(Host).options(**needs).remote()
            return self._actor

    def _stop(self) -> None:
        with self._lock, contextlib.suppress(ray.exceptions.RayError):
            actor, self._actor, self._key = self._actor, None, None
            if actor is not None:
                ray.kill(actor)
