"""The requirements of the two encoders, in the order in which cuda.h 13.0 lists them."""

import ctypes

BITS = [8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6]
FLOATS = range(6, 13)
U4_8B, U4_16B, U6_16B = 13, 14, 15


def read(data_type, rank, address, dims, strides, box, steps, interleave, swizzle, l2, fill):
    """The C arguments as TensorMap's keywords, and the first requirement that they break."""
    if not 1 <= rank <= 5 or not (dims and strides and box and steps):
        return None, "the rank is 1 to 5, and no array is NULL"
    fields = {
        "data_type": data_type,
        "global_dim": (ctypes.c_uint64 * rank).from_address(dims)[:],
        "global_strides": (ctypes.c_uint64 * (rank - 1)).from_address(strides)[:],
        "box_dim": (ctypes.c_uint32 * rank).from_address(box)[:],
        "element_strides": (ctypes.c_uint32 * rank).from_address(steps)[:],
        "interleave": interleave,
        "swizzle": swizzle,
        "l2_promotion": l2,
        "oob_fill": fill,
    }
    return fields, first_broken(address, *fields.values())


def read_im2col(data_type, rank, address, dims, strides, lower, upper, channels, pixels, *rest):
    if not 3 <= rank <= 5 or not (lower and upper):
        return None, "the rank is 3 to 5, and no array is NULL"
    box = (ctypes.c_uint32 * rank)(channels, *[1] * (rank - 1))
    fields, broken = read(data_type, rank, address, dims, strides, ctypes.addressof(box), *rest)
    if broken:
        return None, broken
    lower, upper = ((ctypes.c_int * (rank - 2)).from_address(at)[:] for at in (lower, upper))
    del fields["box_dim"]
    fields |= {"pixel_box_lower_corner": lower, "pixel_box_upper_corner": upper}
    fields |= {"channels_per_pixel": channels, "pixels_per_column": pixels}
    return fields, first_broken_in_pixel_box(fields["global_dim"], lower, upper, pixels)


def first_broken_in_pixel_box(dims, lower, upper, pixels):
    least, most = {3: (-32768, 32767), 4: (-128, 127), 5: (-16, 15)}[len(dims)]
    rules = {
        "globalDim": max(dims) <= 2**31,
        "corners": all(least <= offset <= most for offset in (*lower, *upper)),
        "area": all(n - 1 + b >= a for n, a, b in zip(dims[1:], lower, upper, strict=False)),
        "pixelsPerColumn": 0 < pixels <= 1024,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def first_broken(address, data_type, dims, strides, box, steps, interleave, swizzle, l2, fill):
    if data_type > 15 or interleave > 2 or swizzle > 6 or l2 > 3 or fill > 1:
        return "enumerations"
    padded = data_type in (U4_16B, U6_16B)
    multiple = 32 if padded or interleave == 2 else 16
    inner_bytes = box[0] * BITS[data_type] / 8
    rules = {
        "rank": 1 <= len(dims) <= 5 and (not interleave or len(dims) >= 3),
        "address": address % multiple == 0,
        "globalDim": all(0 < size <= 2**32 for size in dims),
        "packed globalDim": dims[0] % (128 if padded else 2 if data_type == U4_8B else 1) == 0,
        "globalStrides": all(stride % multiple == 0 and stride < 2**40 for stride in strides),
        "boxDim": all(0 < size <= 256 for size in box),
        "inner boxDim": interleave or inner_bytes % 16 == 0,
        "packed boxDim": not padded or box[0] == 128,
        "elementStrides": all(0 < step <= 8 for step in steps),
        "swizzle span": interleave or not swizzle or inner_bytes <= min(16 << swizzle, 128),
        "6-bit interleave": data_type != U6_16B or not interleave,
        "interleaved swizzle": interleave != 2 or swizzle == 1,
        "6-bit swizzle": data_type != U6_16B or swizzle in (0, 3, 4, 6),
        "4-bit swizzle": data_type != U4_16B or swizzle in (0, 3, 4),
        "oobFill": not fill or data_type in FLOATS,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)
