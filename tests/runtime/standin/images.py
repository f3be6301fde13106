"""The stand-in's CUDA arrays, textures and surfaces."""

import ctypes
import itertools
import struct

import numpy as np

import tilegen
from tests.runtime.standin import driver
from tests.runtime.standin.driver import INVALID_VALUE, _context, _get, _new, _put, need

FORMATS = {1: "u1", 2: "u2", 3: "u4", 8: "i1", 9: "i2", 10: "i4", 16: "f2", 32: "f4"}
DEVICE, ARRAY, SURFACE_LDST, READ_AS_INTEGER, NORMALIZED = 2, 3, 2, 1, 2
#: Unlike any integer that a kernel might be passed.
_handles = itertools.count(0x7E7 << 48)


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
            sides.append(driver.memory(address, np.prod(extent))[: np.prod(extent)])
    context, arrays = _context(), [words[n + 7] for n in (0, 11) if words[n + 4] == ARRAY]

    def copy():
        np.copyto(sides[1], sides[0])
        if any(handle not in driver.objects for handle in arrays):
            context.fault = "a copy used an array that had been destroyed"

    driver._submit(stream, "memcpy", copy)


def array_of(resource):
    kind, handle = fields("<I4xQ", resource)
    need(kind == 0, INVALID_VALUE, "only arrays are modelled")
    return _get(handle, "array")


def cuSurfObjectCreate(result, resource):
    array = array_of(resource)
    need(array.flags & SURFACE_LDST, INVALID_VALUE, "the array is not for surfaces")
    image = tilegen.Surface(array.data, array.channels)
    _put(result, _new("image", next(_handles), context=_context(), image=image))


def cuTexObjectCreate(result, resource, sampler, view):
    array, (*modes, linear, flags) = array_of(resource), fields("<5I", sampler)
    exact = array.data.dtype.kind == "f" or flags & READ_AS_INTEGER
    need(exact and len(set(modes)) == 1 and not view, INVALID_VALUE, "not modelled")
    how = ("point", "linear")[linear], ("wrap", "clamp", "mirror", "border")[modes[0]]
    image = tilegen.Texture(array.data, array.channels, *how, bool(flags & NORMALIZED))
    _put(result, _new("image", next(_handles), context=_context(), image=image))


def cuArrayDestroy(handle):
    data = _get(handle, "array").data
    users = [found for found in driver.objects.values() if found.kind == "image"]
    need(all(user.image.array is not data for user in users), INVALID_VALUE, "an object uses it")
    # cuda.h does not say that this waits, so work that is still queued finds the array useless.
    data[...] = 77
    driver._destroy(handle, "array")


def cuTexObjectDestroy(handle):
    driver._destroy(handle, "image")


cuSurfObjectDestroy = cuTexObjectDestroy
