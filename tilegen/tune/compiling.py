"""Compiling a candidate, and estimating its time, in a worker.

A worker gets the traced IR, never the author's code. So it needs none of the author's modules,
and kernels from notebooks and closures travel like any other.
"""

from __future__ import annotations

import io
import pickle
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import tvm_ffi

from tilegen.compiler import api
from tilegen.compiler.pipeline import compiler_version
from tilegen.emitters.mma.registry import plug_in_fingerprint
from tilegen.errors import PerformanceWarning
from tilegen.hardware.targets import Target
from tilegen.ir.expr import map_loads
from tilegen.ir.nodes import Buffer, Function
from tilegen.passes.options import Options
from tilegen.runtime import Kernel
from tilegen.tune.estimating import Question
from tilegen.tune.trials import NOT_COMPILED, TOO_LARGE, digest
from tilegen.tune.workers import Failure, reason_of

_WARNING_FILTERS = threading.Lock()


def compiler_digest() -> str:
    return digest([compiler_version(), plug_in_fingerprint()])


class Built(NamedTuple):
    kernel: Kernel
    #: None if the model was not asked, or if it failed; `fault` then says how.
    estimate_ms: float | None = None
    fault: str = ""


class Build(NamedTuple):
    function: Function
    outputs: tuple[int, ...]
    target: Target
    options: Options

    def run(self) -> Kernel | Failure:
        # Only the winner's warnings matter, and they are repeated when it is loaded.
        with _WARNING_FILTERS, warnings.catch_warnings():
            warnings.simplefilter("ignore", PerformanceWarning)
            try:
                return api.build(self.function, self.outputs, self.target, self.options)
            except Exception as error:
                too_large = "of shared memory" in str(error) or "of tensor memory" in str(error)
                return Failure(TOO_LARGE if too_large else NOT_COMPILED, reason_of(error))

    def estimated(self, question: Question | None) -> Built | Failure:
        if isinstance(kernel := self.run(), Failure):
            return kernel
        try:
            return Built(kernel, question.milliseconds(kernel) if question else None)
        except Exception as error:
            return Built(kernel, fault=reason_of(error).partition("\n")[0])

    def pack(self) -> bytes:
        """TVM's nodes go in one array, so that a variable stays the same one in all of them."""
        stream = io.BytesIO()
        packer = _Packer(stream)
        packer.dump((self.function.buffers, self))
        return pickle.dumps((tvm_ffi.Array(packer.nodes), stream.getvalue()))


@dataclass(frozen=True)
class Compiler:
    """The `Duty` of a worker that compiles. A job is a packed `Build` and a `Question`."""

    key: str

    def begin(self, device: int | None) -> Callable[[Any], Built | Failure | None]:
        """The answer is None from a worker whose tilegen or emitter plug-ins are not ours."""
        same = compiler_digest() == self.key
        return lambda job: unpack(job[0]).estimated(job[1]) if same else None


def unpack(packed: bytes) -> Build:
    build: Build = _Unpacker(*pickle.loads(packed)).load()[1]
    return build


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.nodes: list[Any] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, tvm_ffi.Object):
            return None
        self.nodes.append(value)
        return len(self.nodes) - 1

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Buffer):
            return NotImplemented
        given = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
        return _Unpacker.buffer, (value.handle, given)


class _Unpacker(pickle.Unpickler):
    """Each buffer is made anew, and comes before the expressions that load from it."""

    def __init__(self, nodes: Any, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._nodes = list(nodes)
        self._buffers: dict[Any, Buffer] = {}

    def find_class(self, module: str, name: str) -> Any:
        return self.buffer if name == "_Unpacker.buffer" else super().find_class(module, name)

    def buffer(self, handle: Any, given: dict[str, Any]) -> Buffer:
        self._buffers[handle] = Buffer(**given)
        return self._buffers[handle]

    def persistent_load(self, index: int) -> Any:
        return map_loads(
            self._nodes[index], lambda x: self._buffers[x.source].load(list(x.indices))
        )
