"""How a tile is cut into TMA boxes, and why some copies cannot use TMA."""

import pytest

from tilegen.emitters.copy.protocol import CopyRequest
from tilegen.emitters.copy.registry import cheapest
from tilegen.hardware import SwizzleMode
from tilegen.hardware.targets import TARGETS
from tilegen.ir.expr import const
from tilegen.ir.facts import Facts
from tilegen.ir.nodes import Buffer, Region
from tilegen.layout.shared import swizzled_tile


def plan(shape, mode=SwizzleMode.B128, row_length=1024, first_column=0, ways=("bulk",)):
    tensor = Buffer("A", (1024, row_length), "float16", "global")
    tile = Buffer("a", shape, "float16", "shared")
    source = Region(tensor, (const(0), const(first_column)), shape)
    request = CopyRequest(source, tile.whole(), swizzled_tile(shape, 16, mode), Facts())
    found, reasons = cheapest(request, TARGETS["sm_90a"], ways)
    return found or reasons


@pytest.mark.parametrize(
    ("shape", "mode", "box", "corners"),
    [
        ((128, 64), SwizzleMode.B128, (64, 128), [(0, 0)]),
        ((64, 128), SwizzleMode.B128, (64, 64), [(0, 0), (0, 64)]),
        ((64, 64), SwizzleMode.B64, (32, 64), [(0, 0), (0, 32)]),
        ((512, 64), SwizzleMode.B128, (64, 256), [(0, 0), (256, 0)]),
    ],
)
def test_a_box_is_as_wide_as_the_swizzle_and_at_most_256_rows_tall(shape, mode, box, corners):
    found = plan(shape, mode)
    assert (found.recipe.box, found.recipe.swizzle) == (box, mode)
    assert [in_tile for _, in_tile in found.boxes] == corners
    assert found.size_bytes == 2 * shape[0] * shape[1]


def test_what_is_not_aligned_to_16_bytes_is_declined():
    assert "16 bytes apart" in plan((64, 64), row_length=1020)
    assert "start at a multiple of 16 bytes" in plan((64, 64), first_column=4)


def test_threads_use_cp_async_unless_rows_are_aligned_to_less_than_4_bytes():
    plans = [plan((64, 64), row_length=n, ways=("group", "none")) for n in (1024, 1022, 1023)]
    assert [each.completion for each in plans] == ["group", "group", "none"]
    assert plans[0].cost <= plans[1].cost < plans[2].cost
