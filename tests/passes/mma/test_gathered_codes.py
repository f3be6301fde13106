"""Gathers of bytes that become an operand of wider floats."""

import pytest

from tests.kernels.test_gathers import pages_in_one_loop, scaled_by_their_page, summed
from tests.passes.harness import around
from tilegen.ir.effects import reads, writes
from tilegen.ir.nodes import For
from tilegen.ir.walk import find
from tilegen.passes.mma.gathered_codes import separate_gathered_codes


@pytest.mark.parametrize("load", [pages_in_one_loop, scaled_by_their_page])
def test_separate_gathered_codes_leaves_only_bytes_to_the_loads(load):
    _, after = around(separate_gathered_codes, summed(load, 32, dtype="float8_e4m3fn"))
    loads = [s for s in find(after.body, For)[0].body if {"A", "B"} & {b.name for b in reads(s)}]
    assert {tile.dtype for tile in writes(*loads)} == {"float8_e4m3fn"}


def test_separate_gathered_codes_leaves_pages_that_need_no_conversion():
    before, after = around(separate_gathered_codes, summed(pages_in_one_loop, 32))
    assert after.body == before.body
