"""Descriptors on the CUDA back end. It runs in a process whose libcuda is the stand-in.

The stand-in's CUDA arrays, textures and surfaces are here, written from cuda.h.
"""

import ctypes
import struct

import numpy as np
import pytest

import tilegen
from tests.kernels.harness import assert_equal, blank, integers
from tests.primitives import test_copies, test_images
from tests.runtime.standin import driver as standin
from tests.runtime.standin.driver import INVALID_VALUE, _context, _get, _new, _put, need

FORMATS = {1: "u1", 2: "u2", 3: "u4", 8: "i1", 9: "i2", 10: "i4", 16: "f2", 32: "f4"}
DEVICE, ARRAY, SURFACE_LDST, READ_AS_INTEGER, NORMALIZED = 2, 3, 2, 1, 2


def fields(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def cuArray3DCreate(result, description):
    *sizes, code, channels, flags = fields("<3Q3I", description)
    need(sizes[0] and (sizes[1] or not sizes[2]) and channels in (1, 2, 4), INVALID_VALUE, "shape")
    shape = [size for size in sizes[::-1] if size] + [channels] * (channels > 1)
    data = np.full(shape, 77, FORMATS[code])
    extent = (sizes[0] * channels * data.itemsize, sizes[1] or 1, sizes[2] or 1)
    facts = {"data": data, "channels": channels, "flags": flags, "extent": extent}
    _put(result, _new("array", context=_context(), **facts))


def cuMemcpy3DAsync(description, stream):
    words, sides = fields("<" + "4QI4x6Q" * 2 + "3Q", description), []
    extent = words[22:]
    for *corner, kind, _, address, handle, _, pitch, height in (words[:11], words[11:22]):
        need(not any(corner) and kind in (DEVICE, ARRAY), INVALID_VALUE, "not modelled")
        if kind == ARRAY:
            need(_get(handle, "array").extent == extent, INVALID_VALUE, "not the whole array")
            sides.append(_get(handle, "array").data.reshape(-1).view(np.uint8))
        else:
            need((pitch, height) == extent[:2], INVALID_VALUE, "only dense memory is modelled")
            sides.append(standin.memory(address, np.prod(extent))[: np.prod(extent)])
    standin._queue(stream).append(lambda: np.copyto(sides[1], sides[0]))


def array_of(resource):
    kind, handle = fields("<I4xQ", resource)
    need(kind == 0, INVALID_VALUE, "only arrays are modelled")
    return _get(handle, "array")


def cuSurfObjectCreate(result, resource):
    array = array_of(resource)
    need(array.flags & SURFACE_LDST, INVALID_VALUE, "the array is not for surfaces")
    image = tilegen.Surface(array.data, array.channels)
    _put(result, _new("image", context=_context(), image=image))


def cuTexObjectCreate(result, resource, sampler, view):
    array, (*modes, linear, flags) = array_of(resource), fields("<5I", sampler)
    exact = array.data.dtype.kind == "f" or flags & READ_AS_INTEGER
    need(exact and len(set(modes)) == 1 and not view, INVALID_VALUE, "not modelled")
    how = ("point", "linear")[linear], ("wrap", "clamp", "mirror", "border")[modes[0]]
    image = tilegen.Texture(array.data, array.channels, *how, bool(flags & NORMALIZED))
    _put(result, _new("image", context=_context(), image=image))


def destroyer(kind):
    def destroy(handle):
        _get(handle, kind)
        need(not _context().queue, INVALID_VALUE, "queued work may still use it")
        del standin.objects[handle]

    return destroy


def argument(raw, plain=standin._argument):
    found = standin.objects.get(int.from_bytes(raw, "little")) if len(raw) == 8 else None
    return found.image if found and found.kind == "image" else plain(raw)


vars(standin).update(
    {name: value for name, value in globals().items() if name.startswith("cu")},
    cuArrayDestroy=destroyer("array"),
    cuTexObjectDestroy=destroyer("image"),
    cuSurfObjectDestroy=destroyer("image"),
    _argument=argument,
)


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setenv("TILEGEN_BACKEND", "cuda")


def test_textures():
    test_images.check_textures(test_images.sampler())
    assert standin.calls["cuTexObjectCreate"] == 3 * len(standin.launches) == 24


def test_surfaces():
    test_images.check_surfaces(test_images.painter())
    assert standin.calls["cuMemcpy3DAsync"] == 3 + 2


def test_a_map_over_a_host_array_follows_it_to_the_gpu():
    a, b = integers((16, 16), "float32"), np.zeros((16, 16), np.float32)
    maps = [tilegen.TensorMap(array, box_dim=(8, 8)) for array in (a, b)]
    test_copies.through_shared((8, 8), (8, 0))(*maps, blank((8, 8)))
    assert_equal(b, np.pad(a[8:, :8] + 1, [(8, 0), (0, 8)]))
    assert standin.calls["cuTensorMapEncodeTiled"] == 2


def test_a_dependent_kernel_has_the_launch_attribute():
    tilegen.compile(test_copies.dependent_gemm(True))(integers((64, 128)), blank((64, 64)))
    assert standin.launches[-1].programmatic
