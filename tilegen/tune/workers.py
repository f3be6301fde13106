"""Processes that run jobs under a deadline, so that a crash or a hang costs only its job."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tilegen.errors import Error
from tilegen.tune.trials import CRASHED, FAULTED, TIMED_OUT, TuningError

#: Starting, importing and taking in the arguments do not count against a candidate's deadline.
START_SECONDS = 300
_MAIN = "from tilegen.tune.workers import serve; serve()"


class Failure(NamedTuple):
    status: str
    reason: str


class WorkerLostError(Exception):
    """The worker cannot do any job, through no fault of this one."""


class Duty(Protocol):
    """The set-up that many jobs share. A worker is sent it once, and again when `key` changes."""

    @property
    def key(self) -> str: ...

    def begin(self, device: int | None) -> Callable[[Any], Any]: ...


class Worker(Protocol):
    def call(self, duty: Duty, job: object, seconds: float) -> Any:
        """The job's result, or a `Failure` that is the job's own fault."""

    def close(self) -> None:
        """Stop for good, even in the middle of another thread's call."""


def reason_of(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


class Process:
    """A worker on this machine. It starts when first needed, and anew after any failure."""

    def __init__(self, device: int | None = None) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._key: str | None = None
        self._closed = False

    def call(self, duty: Duty, job: object, seconds: float) -> Any:
        if self._child is None or self._child.poll() is not None:
            self._stop()
            self._start()
        if self._key != duty.key:
            if failure := self._exchange((duty, self._device), START_SECONDS):
                raise WorkerLostError(f"it cannot start: {failure.reason}")
            self._key = duty.key
        return self._exchange((None, job), seconds)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()
        if child := self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(10)

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise TuningError("the search was stopped")
            self._pipe, theirs = Pipe()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]
            # In a session of its own, Ctrl-C does not reach it and pass for a candidate's crash.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
                start_new_session=True,
            )
            theirs.close()

    def _exchange(self, message: object, seconds: float) -> Any:
        try:
            self._pipe.send(message)
            if not self._pipe.poll(seconds):
                self._stop()
                return Failure(TIMED_OUT, f"it had not finished after {seconds:g} s")
            result = self._pipe.recv()
        except (EOFError, OSError):
            return Failure(CRASHED, self._stop())
        if isinstance(result, Failure) and result.status == FAULTED:
            # A kernel's fault leaves the process's GPU context broken for good.
            self._stop()
        return result

    def _stop(self) -> str:
        """End the process, and say how it ended."""
        if (child := self._child) is None:
            return ""
        child.kill()
        self._child = self._key = None
        # A process that is stuck in the driver may outlive even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(30)
        with self._log, self._pipe:
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-3:]
        code = child.returncode or 0
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else "exited"
        return "\n".join([f"its process {how}" + (f" with {code}" if code > 0 else ""), *last])


def serve() -> None:
    """The main function of a worker's process."""
    pipe = Connection(int(sys.argv[1]))
    inbox: queue.SimpleQueue[tuple[Duty | None, Any]] = queue.SimpleQueue()

    def listen() -> None:
        # The pipe closes when the tuner dies, which must end even a job that never would.
        try:
            while True:
                inbox.put(pipe.recv())
        except Exception:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    run: Any = None
    while True:
        duty, argument = inbox.get()
        try:
            run, result = (duty.begin(argument), None) if duty else (run, run(argument))
        except Exception as error:
            result = Failure(FAULTED, reason_of(error))
        pipe.send(result)


class Pool:
    """Gives each job to a free worker, in the order that the jobs came."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        # The last one used is the likeliest to have started already. None means that all are lost.
        self._free: queue.LifoQueue[Worker | None] = queue.LifoQueue()
        for worker in reversed(workers):
            self._free.put(worker)
        self._losses: list[str] = []
        self._threads = ThreadPoolExecutor(len(workers), "tilegen-tune")

    def __len__(self) -> int:
        return len(self._workers)

    def submit(self, duty: Duty, job: object, seconds: float) -> Future[Any]:
        return self._threads.submit(self._run, duty, job, seconds)

    def _run(self, duty: Duty, job: object, seconds: float) -> Any:
        while (worker := self._free.get()) is not None:
            try:
                result = worker.call(duty, job, seconds)
            except WorkerLostError as error:
                self._losses.append(str(error))
                if len(self._losses) == len(self._workers):
                    break
            except BaseException:
                self._free.put(worker)
                raise
            else:
                self._free.put(worker)
                return result
        self._free.put(None)
        raise TuningError(
            f"the search has lost all its workers; the last because {self._losses[-1]}\n"
            "Its results so far are recorded, and running it again resumes it."
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
