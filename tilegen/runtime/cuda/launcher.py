"""Turns a call's plan into driver calls with their arguments bound, which are cheap to repeat."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilegen.runtime.call.descriptors import Described
from tilegen.runtime.call.plan import Call, Map, Plan, Slot
from tilegen.runtime.cuda.driver import MAP_BYTES, Gpu, api, failure
from tilegen.runtime.cuda.textures import CudaImage
from tilegen.runtime.memo import Memo
from tilegen.runtime.program import Program


class Packet(NamedTuple):
    """One driver call with all its arguments. It never changes, so threads may share it."""

    send: Callable[[], tuple[int]]
    #: For the error message.
    action: str
    #: What `send`'s pointers point into.
    memory: object = None


class Launcher:
    """Makes the packets of one plan on one GPU. `maps` holds the kernel's encoded tensor maps."""

    def __init__(self, program: Program, plan: Plan, gpu: Gpu, maps: Memo[bytes]) -> None:
        self.plan, self.gpu = plan, gpu
        self._functions = [gpu.function(program, call.step) for call in plan.calls]
        slots = [slot for call in plan.calls for slot in call.slots]
        self.has_images = any(isinstance(slot, Described) and slot.is_image for slot in slots)
        self._maps = maps
        self._configs: Memo[list[Any]] = Memo()
        self._current_context = api().cuCtxGetCurrent
        self._context = int(gpu.context)

    def pack(
        self,
        addresses: Sequence[int],
        floats: Sequence[np.generic],
        stream: int,
        priority: int = 0,
        image_for: Callable[[Described], CudaImage] | None = None,
    ) -> list[Packet]:
        """Without `image_for`, the packets own the CUDA arrays of their textures and surfaces."""
        plan, cuda = self.plan, api()
        configs = self._configs.get((stream, priority)) or self._configs.keep(
            (stream, priority), [_config(call, stream, priority) for call in plan.calls]
        )
        packets = [
            Packet(partial(cuda.cuMemsetD8Async, addresses[i], 0, plan.spans[i], stream), "zeroing")
            for i in range(plan.passed, len(plan.tensors))
            if plan.tensors[i].zeroed and plan.spans[i]
        ]
        for call, config, function in zip(plan.calls, configs, self._functions, strict=True):
            values, copies_out = [], []
            for slot in call.slots:
                if not (isinstance(slot, Described) and slot.is_image):
                    values.append(self._bytes(slot, addresses, floats))
                    continue
                image = image_for(slot) if image_for else CudaImage(self.gpu, slot)
                copy = partial(image.transfer, addresses[slot.tensor], stream)
                values.append(image.parameter)
                packets.append(Packet(copy(inwards=True), "filling a texture", image))
                if slot.written:
                    copies_out.append(Packet(copy(inwards=False), "reading a surface"))
            memory, table = _lay_out(values)
            send = partial(cuda.cuLaunchKernelEx, config, function, table, 0)
            packets += [Packet(send, f"launching {call.step.entry}", memory), *copies_out]
        return packets

    def _bytes(self, slot: Slot, addresses: Sequence[int], floats: Sequence[np.generic]) -> bytes:
        if isinstance(slot, Described):
            return self.gpu.encode(slot.at(self.gpu.ordinal, addresses[slot.tensor]))
        if not isinstance(slot, Map):
            return slot.pack(addresses, floats)
        key = (self.gpu, slot, address := addresses[slot.tensor])
        return self._maps.get(key) or self._maps.keep(key, self.gpu.encode(slot.at(address)))

    def send(self, packets: Sequence[Packet]) -> None:
        status, context = self._current_context()
        if status or int(context) != self._context:
            with self.gpu.current():
                return self.send(packets)
        for send, action, _ in packets:
            (status,) = send()
            if status:
                raise failure(action, status)


def _lay_out(values: Sequence[bytes]) -> tuple[object, int]:
    """Memory that holds the values, and the address in it of the table of pointers to them."""
    if not values:
        return None, 0
    # Each value gets a tensor map's size and alignment, and the table comes last.
    size = MAP_BYTES * len(values)
    memory = ctypes.create_string_buffer(size + 8 * len(values) + MAP_BYTES)
    start = ctypes.addressof(memory)
    start += -start % MAP_BYTES
    parts = [value.ljust(MAP_BYTES, b"\0") for value in values]
    parts += [address.to_bytes(8, "little") for address in range(start, start + size, MAP_BYTES)]
    data = b"".join(parts)
    ctypes.memmove(start, data, len(data))
    return memory, start + size


def _config(call: Call, stream: int, priority: int) -> Any:
    cuda, step = api(), call.step
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = call.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = step.block
    config.sharedMemBytes = step.shared_bytes
    config.hStream = cuda.CUstream(stream)
    attributes = []

    def attribute(name: str) -> Any:
        attributes.append(added := cuda.CUlaunchAttribute())
        added.id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return added.value

    if step.cluster != (1, 1, 1):
        sizes = attribute("CLUSTER_DIMENSION").clusterDim
        sizes.x, sizes.y, sizes.z = step.cluster
    if step.cooperative:
        attribute("COOPERATIVE").cooperative = 1
    if step.programmatic:
        attribute("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if priority:
        attribute("PRIORITY").priority = priority
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
