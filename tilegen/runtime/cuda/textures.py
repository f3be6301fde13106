"""Textures and surfaces on a GPU.

Texture units read a CUDA array, which is an opaque tiled copy. So each launch copies its tensor in
first, and out afterwards if it is written, and between launches the CUDA array holds nothing of
value: any call with a tensor of the same format can borrow it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilegen.hardware.dtypes import DTYPES
from tilegen.runtime.call.descriptors import Described
from tilegen.runtime.call.textures import BOUNDARIES, FILTERS, Surface, Texture
from tilegen.runtime.cuda.driver import Gpu, api, call
from tilegen.runtime.cuda.finalizers import is_capturing, relaxed

_TEXEL_FORMATS = {
    **{f"int{bits}": f"SIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{f"uint{bits}": f"UNSIGNED_INT{bits}" for bits in (8, 16, 32)},
    "float16": "HALF",
    "float32": "FLOAT",
}
#: What is kept for later calls, unless the last call alone took more.
_MOST_SPARES, _MOST_SPARE_BYTES = 16, 256 << 20


class CudaImage:
    """A CUDA array, and the texture or surface object over it."""

    def __init__(self, gpu: Gpu, slot: Described) -> None:
        cuda, image, form = api(), slot.at(gpu.ordinal, 0), slot.form
        sizes = form.shape[: len(form.shape) - (image.channels > 1)][::-1]
        self._extent = (sizes[0] * image.channels * form.itemsize, *sizes[1:], 1, 1)[:3]
        shape, resource = cuda.CUDA_ARRAY3D_DESCRIPTOR(), cuda.CUDA_RESOURCE_DESC()
        shape.Width, shape.Height, shape.Depth = (*sizes, 0, 0)[:3]
        shape.Format = getattr(cuda.CUarray_format, f"CU_AD_FORMAT_{_TEXEL_FORMATS[form.dtype]}")
        shape.NumChannels = image.channels
        shape.Flags = cuda.CUDA_ARRAY3D_SURFACE_LDST if isinstance(image, Surface) else 0
        resource.resType = cuda.CUresourcetype.CU_RESOURCE_TYPE_ARRAY
        undo = contextlib.ExitStack()
        gpu.releases.after(self, undo.close)
        with gpu.current(), relaxed():
            self._array = resource.res.array.hArray = call("cuArray3DCreate", shape)
            undo.callback(call, "cuArrayDestroy", self._array)
            if isinstance(image, Surface):
                kind, handle = "Surf", call("cuSurfObjectCreate", resource)
            else:
                kind, handle = "Tex", call("cuTexObjectCreate", resource, _sampler(image), None)
            undo.callback(call, f"cu{kind}ObjectDestroy", handle)
            #: The end of its last use outside a graph.
            self.event = call("cuEventCreate", cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            undo.callback(call, "cuEventDestroy", self.event)
            undo.callback(call, "cuEventSynchronize", self.event)
        self.parameter = int(handle).to_bytes(8, "little")

    def transfer(self, address: int, stream: int, inwards: bool) -> Callable[[], tuple[int]]:
        """The driver call that copies the tensor at `address` in, or out."""
        cuda, (linear, opaque) = api(), ("src", "dst") if inwards else ("dst", "src")
        copy, kinds = cuda.CUDA_MEMCPY3D(), cuda.CUmemorytype
        copy.WidthInBytes, copy.Height, copy.Depth = self._extent
        setattr(copy, f"{linear}MemoryType", kinds.CU_MEMORYTYPE_DEVICE)
        setattr(copy, f"{linear}Device", address)
        setattr(copy, f"{linear}Pitch", copy.WidthInBytes)
        setattr(copy, f"{linear}Height", copy.Height)
        setattr(copy, f"{opaque}MemoryType", kinds.CU_MEMORYTYPE_ARRAY)
        setattr(copy, f"{opaque}Array", self._array)
        return partial(cuda.cuMemcpy3DAsync, copy, stream)


#: The oldest first, each after the GPU, the stream and the slot that it last served.
_spares: list[tuple[tuple[Gpu, int, Described], CudaImage]] = []
_lock = threading.Lock()
#: Those in other libraries' graphs, which may be launched at any later time.
_captured: list[CudaImage] = []


@contextlib.contextmanager
def lend_images(gpu: Gpu, stream: int) -> Iterator[Callable[[Described], CudaImage]]:
    """Gives a function that borrows a CUDA array for each texture or surface launched within."""
    lent: list[tuple[tuple[Gpu, int, Described], CudaImage]] = []

    def take(slot: Described) -> CudaImage:
        key = gpu, stream, slot
        with _lock:
            index = next((n for n, spare in enumerate(_spares) if spare[0] == key), None)
            spare = None if index is None else _spares.pop(index)
        lent.append(spare or (key, CudaImage(gpu, slot)))
        # An equal handle may be another stream: each thread's own, or one made after this ended.
        call("cuStreamWaitEvent", stream, lent[-1][1].event, 0)
        return lent[-1][1]

    def keep(slot: Described) -> CudaImage:
        _captured.append(image := CudaImage(gpu, slot))
        return image

    with gpu.current():
        try:
            yield keep if is_capturing(stream) else take
        finally:
            for _, image in lent:
                call("cuEventRecord", image.event, stream)
            _give_back(lent)


def _give_back(lent: list[tuple[tuple[Gpu, int, Described], CudaImage]]) -> None:
    # Releasing one waits for its last launch, so these go only once the lock is free.
    dropped = []
    with _lock:
        _spares.extend(lent)
        while len(_spares) > len(lent) > 0 and (
            len(_spares) > _MOST_SPARES
            or sum(slot.form.span_bytes for (_, _, slot), _ in _spares) > _MOST_SPARE_BYTES
        ):
            dropped.append(_spares.pop(0))


def _sampler(texture: Texture) -> Any:
    cuda = api()
    sampler = cuda.CUDA_TEXTURE_DESC()
    sampler.addressMode = [cuda.CUaddress_mode(BOUNDARIES.index(texture.boundary))] * 3
    sampler.filterMode = cuda.CUfilter_mode(FILTERS.index(texture.filter))
    is_integer = DTYPES[texture.array.format.dtype].kind != "float"
    sampler.flags = (cuda.CU_TRSF_READ_AS_INTEGER if is_integer else 0) | (
        cuda.CU_TRSF_NORMALIZED_COORDINATES if texture.normalized else 0
    )
    return sampler
