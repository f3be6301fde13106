from xml.etree import ElementTree

import pytest

import tilegen
from examples import gemm
from tilegen.layout import Layout
from tilegen.testing import inferred_layouts


def test_a_kernels_layouts_draw_themselves():
    layouts = inferred_layouts(gemm.matmul.get_tir(256, 256, 256), "sm_100a")
    assert layouts["total in tensor memory"].locate(70, 9) == {"tmem_lane": 70, "tmem_column": 9}
    assert layouts["total in registers"].locate(70, 9) == {"warp": 2, "lane": 6, "reg": 9}
    assert layouts["a in shared memory"].locate(1, 0) == {"offset": 72}
    for layout in layouts.values():
        assert ElementTree.fromstring(layout._repr_svg_()).tag.endswith("svg")
    layouts["<script>"] = Layout.dense((2, 2))
    page = layouts._repr_html_()
    assert page.count("<svg") == len(layouts) and "<script>" not in page


def test_a_compiled_kernel_is_not_a_function():
    with pytest.raises(tilegen.ArgumentError, match="get_tir"):
        inferred_layouts(gemm.matmul)


def test_tiling_keeps_padding():
    padded = Layout([[(8, 4, "offset")], [(4, 1, "offset")]], shape=(6, 3))
    assert padded.tile("offset", (1, 2)).shape == (6, 7)
