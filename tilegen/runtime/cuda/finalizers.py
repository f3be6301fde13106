"""Gives things back to the driver when their owners die, without disturbing a graph capture.

The garbage collector runs at any time and on any thread, and cuda.h restricts what may be called
while a stream is being captured:

- Freeing and waiting break a capture in the default mode, even another thread's, unless the calling
  thread is in the relaxed mode. So every release runs in that mode.
- Nothing from outside a capture may be freed on its stream. Such a release is tried again later.
- Waiting for the whole context breaks every capture in it, whatever the modes, and no call says
  whether there is one. So no finalizer does that: see `Releases.when_idle`.

A graph's host function may not call the driver at all.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

from tilegen.errors import KernelError
from tilegen.runtime.call.arrays import torch_stream
from tilegen.runtime.cuda.bindings import api, call, failure

#: Makes some driver calls and returns True, or returns False if that has to wait.
Release = Callable[[], bool]
#: How much may be waiting for an idle GPU before a call stops to wait for one.
_MOST_HELD, _MOST_HELD_BYTES = 16, 64 << 20

#: Whether this thread is in a graph's host function.
host_node = ContextVar("host_node", default=False)


@cache
def _relaxed_mode() -> Any:
    return api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class relaxed:
    """Exempts this thread's calls from the ban on those that a capture would not record."""

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = call("cuThreadExchangeStreamCaptureMode", _relaxed_mode())

    def __exit__(self, *exception: object) -> None:
        call("cuThreadExchangeStreamCaptureMode", self._mode)


def is_capturing(stream: int) -> bool:
    """Whether work on the stream would join a capture or, on the default stream, break one."""
    status, state = api().cuStreamIsCapturing(stream)
    if status and status != api().CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        raise failure("cuStreamIsCapturing", status)
    return bool(status or state)


class Releases:
    """The queue of one GPU's objects that are to be freed.

    A finalizer never waits for the lock: it adds to the queue, and whoever holds the lock runs it.
    """

    def __init__(
        self, ordinal: int, current: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._ordinal, self._current = ordinal, current
        self._lock = threading.Lock()
        self._new: deque[Release] = deque()
        self._deferred: deque[Release] = deque()
        self._held: deque[tuple[Release, int]] = deque()

    def after(self, owner: object, action: Callable[[], object], at_exit: bool = False) -> None:
        """Run `action` once `owner` is gone. At exit the driver frees everything anyway."""

        def release() -> bool:
            # The relaxed mode allows it, but a free may stall every stream, so not if we can tell.
            if self._sees_capture():
                return False
            action()
            return True

        weakref.finalize(owner, self.attempt, release).atexit = at_exit

    def attempt(self, release: Release) -> None:
        self._new.append(release)
        self._run()

    def when_idle(self, release: Release, size_bytes: int) -> None:
        """Hold a release until `catch_up` has waited for all the GPU's streams."""
        self._held.append((release, size_bytes))

    def catch_up(self, stream: int = 0, everything: bool = False) -> None:
        """Do what has been put off. Only the program's own calls come here, never the collector."""
        if held := self._held and self._held.copy():
            many = len(held) >= _MOST_HELD or sum(size for _, size in held) >= _MOST_HELD_BYTES
            if (many or everything) and self._lock.acquire(blocking=False):
                try:
                    self._wait_for_gpu(stream)
                finally:
                    self._lock.release()
        if self._new or self._deferred:
            self._run()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a capture of our own: no thread releases anything within."""
        try:
            with self._lock:
                yield
        finally:
            self._run()

    def _wait_for_gpu(self, stream: int) -> None:
        with self._current():
            if not self._sees_capture(stream):
                # What dies during the wait may have been used after it began.
                count = len(self._held)
                call("cuCtxSynchronize")
                for _ in range(count):
                    self._new.append(self._held.popleft()[0])

    def _run(self) -> None:
        while not host_node.get() and self._lock.acquire(blocking=False):
            try:
                with self._current(), relaxed():
                    while self._deferred and _done(self._deferred[0]):
                        self._deferred.popleft()
                    while self._new:
                        if not _done(release := self._new.popleft()):
                            self._deferred.append(release)
            except KernelError:
                return
            finally:
                self._lock.release()
            if not self._new:
                return

    def _sees_capture(self, stream: int = 0) -> bool:
        """On that stream, on PyTorch's current one, or where `torch.cuda.graph` goes by default."""
        streams = {0, stream}
        cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda and cuda.is_initialized():
            streams.add(torch_stream(self._ordinal)())
            if default := getattr(getattr(cuda, "graph", None), "default_capture_stream", None):
                streams.add(default.cuda_stream)
        return any(map(is_capturing, streams))


def _done(release: Release) -> bool:
    try:
        return release()
    except KernelError:
        # This happens only in a context that a kernel has broken, which other calls report.
        return True
