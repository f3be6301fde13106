"""Loads a tile of a convolution's patch matrix by TMA in im2col mode (PTX ISA 5.5.4).

One instruction takes one tap of the filter: some channels, at a run of output pixels. TMA walks on
from the first pixel through rows and images, and gives zeros in the padding.
"""

from __future__ import annotations

from math import gcd
from typing import TYPE_CHECKING

from tilegen.emitters import (
    Builder,
    BulkOperands,
    CopyEmitter,
    CopyRequest,
    Declined,
    Expr,
    Target,
    as_expr,
    cast,
    conjunction,
    const,
    constant,
    equal,
    select,
)
from tilegen.emitters import tensor_maps as tma

if TYPE_CHECKING:
    from tilegen.ir.facts import Facts
    from tilegen.ir.nodes import Filter, Region

#: A map's dimensions, innermost first: C, W, H and N.
_DIMS = (3, 2, 1, 0)
#: The limit of cuTensorMapEncodeIm2col.
_LONGEST_STRIDE = 8


def channel_run(patches: Region, facts: Facts) -> int:
    """So many columns in a row belong to one tap, if run-time channels are a multiple of it."""
    assert patches.buffer.patches
    channels = facts.value(patches.buffer.patches[0].shape[3]) or 0
    return gcd(channels, patches.extents[1], facts.divisor(patches.starts[1]))


def _why_out_of_range(window: Filter) -> str:
    half = 1 << tma.IM2COL_BITS[len(_DIMS)] - 1
    corners = -window.pad, window.pad - (window.reach - 1)
    if window.stride > _LONGEST_STRIDE:
        return f"im2col takes a stride of up to {_LONGEST_STRIDE}, not {window.stride}"
    if window.reach > 2 * half or not all(-half <= corner < half for corner in corners):
        return f"the filter or its padding reaches more than im2col's {half} pixels"
    return ""


class Im2colTma(CopyEmitter):
    name = "im2col"

    def plan(self, copy: CopyRequest, target: Target) -> tma.TmaPlan | Declined:
        patches, facts = copy.tensor, copy.facts
        if not (target.has_tma and patches.buffer.patches):
            return Declined("it is no load of patches on a target with TMA", absent=True)
        image, window = patches.buffer.patches
        if why := _why_out_of_range(window):
            return Declined(why)
        if len(patches.shape) < 2 or copy.bits < 8:
            return Declined("im2col takes several pixels and channels, of a byte or more each")
        condition = tma.addressable(image, _DIMS, patches.starts[1], facts)
        if isinstance(condition, Declined):
            return condition
        cut = tma.cut_into_boxes(copy, run := channel_run(patches, facts))
        if isinstance(cut, Declined):
            return Declined(f"the channels of {image.name} come {run} at a time, so {cut.reason}")
        pixels, channels = (cut.box[dim] for dim in tma.moving_dims(copy.tile))
        count, *sides, depth = map(as_expr, image.shape)
        needs = [
            count > 0,
            depth > 0,
            *(side > max(window.reach - 2 * window.pad - 1, 0) for side in sides),
        ]
        needs.append(equal(depth % channels, 0))
        condition = conjunction([condition, *(need for need in needs if not facts.proves(need))])
        if constant(condition) == 0:
            return Declined(f"{image.name} is empty")
        recipe = tma.TensorMapRecipe(image, _DIMS, (channels, pixels), cut.swizzle, window)
        dims = tma.moving_dims(copy.tile)
        boxes = tuple((tuple(corner[dim] for dim in dims), corner) for corner in cut.corners)
        return tma.planned(self, "im2col TMA", recipe, boxes, condition, target)

    def emit(self, plan: tma.TmaPlan, operands: BulkOperands, out: Builder) -> None:
        patches, facts = operands.tensor, out.facts
        assert patches.buffer.patches
        image, window = patches.buffer.patches
        for in_tensor, in_tile in plan.boxes:
            row, column = (
                out.let(tma.exact(start + step, facts), "at")
                for start, step in zip(patches.starts, in_tensor, strict=True)
            )
            n, y, x = window.corner(image.shape, row)
            dy, dx, channel = window.tap(image.shape, column)
            exists = window.element(image.shape, row, column)[1]
            exists = conjunction(test for test in exists if not facts.proves(test))
            if constant(exists) != 1:
                # Beyond the last tap, a box reads channels that the image does not have.
                channel = _either(exists, channel, as_expr(image.shape[3]))
                dy, dx = (_either(exists, offset, const(0)) for offset in (dy, dx))
            n = tma.coordinate(n, plan.recipe.box[1], facts)
            offsets = [cast(offset, "uint16") for offset in (dx, dy)]
            tma.issue(out, plan, operands, [channel, x, y, n], in_tile, ".im2col", offsets)


def _either(condition: Expr, first: Expr, second: Expr) -> Expr:
    return select(condition, cast(first, "int32"), cast(second, "int32"))
