"""The loop over tiles of a kernel that only streams."""

import pytest

from tests.kernels.test_streaming import centred
from tests.passes.harness import around, outline
from tilegen.passes.grid.streaming import stream_tiles


def test_stream_tiles_loops_over_tiles_if_few_blocks_fit():
    _, after = around(stream_tiles, centred(16384, 1, 128))
    (loop,) = after.body
    assert loop.stages == 2 and outline(loop.body).count("Copy") == 1 and after.workers is not None


@pytest.mark.parametrize(
    ("columns", "options"), [(2048, {}), (16383, {}), (65536, {}), (16384, {"persistent": False})]
)
def test_stream_tiles_leaves_short_unaligned_and_huge_rows(columns, options):
    before, after = around(stream_tiles, centred(columns, 1, 128), **options)
    assert after.body == before.body and after.workers is None
