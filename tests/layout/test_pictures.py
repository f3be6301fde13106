"""Pictures say where elements are, stay small and well-formed, and the atlas is current."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tilegen import atlas
from tilegen.errors import ArgumentError
from tilegen.hardware import SwizzleMode
from tilegen.layout import Layout, fragments, tmem
from tilegen.layout.picture import draw
from tilegen.layout.shared import swizzled_tile

ATLAS = Path(__file__).parents[2] / "layouts"
SVG = "{http://www.w3.org/2000/svg}"


def cells(layout):
    """Each cell's label by its row's and its column's, as a reader finds them."""
    groups = {g.get("text-anchor"): g for g in ElementTree.fromstring(draw(layout)).iter(f"{SVG}g")}
    rows = {text.get("y"): text.text for text in groups["end"]}
    columns = {text.get("x"): text.text for text in groups["middle"] if text.get("y") not in rows}
    inner = [text for text in groups["middle"] if text.get("y") in rows]
    return {(rows[text.get("y")], columns[text.get("x")]): text.text for text in inner}


def test_every_cell_of_a_fragment_names_its_lane_and_registers():
    assert cells(fragments.mma_c()) == {
        (str(g + 8 * half), f"{2 * q}-{2 * q + 1}"): f"t{4 * g + q} r{2 * half}-{2 * half + 1}"
        for half in range(2)
        for g in range(8)
        for q in range(4)
    }


@pytest.mark.parametrize(
    "layout, row, column, label",
    [
        (fragments.wgmma_accumulator(176), "63", "174-175", "w3 t31 r86-87"),
        (swizzled_tile((8, 64), 16, SwizzleMode.B128), "1", "0-7", "72-79"),
        (swizzled_tile((3, 8, 64), 16, SwizzleMode.B128), "2,7", "56-63", "1472-1479"),
        (swizzled_tile((100, 40), 16, SwizzleMode.B128), "99", "32-39", "6392-6399"),
        (swizzled_tile((100, 40), 16, SwizzleMode.B128), "100", "0-7", "pad"),
        (swizzled_tile((100, 40), 16, SwizzleMode.B128), "0", "40-47", "pad"),
        (tmem.tmem_accumulator(64, 256), "16", "255", "L32 c255"),
        (Layout([[(4, 2, "block")]]), None, "3", "block=6"),
        (Layout([]), None, "0", "0"),
    ],
)
def test_cells(layout, row, column, label):
    assert cells(layout)[row, column] == label


@pytest.mark.parametrize(
    "layout",
    [
        Layout.dense((10**9, 10**9)),
        Layout.dense((2,) * 24),
        Layout([[(2, 3**i, "reg") for i in range(30)]] * 2),
        swizzled_tile((4, 256, 256), 16, SwizzleMode.B64),
    ],
)
def test_large_layouts_stay_small(layout):
    picture = draw(layout)
    assert len(picture) < 60_000
    assert "left out" in picture


def test_names_are_escaped():
    name = "<script>alert('&\")</script>]]>"
    layout = Layout([[(2, 1, name)]], replicas=[(2, 2, name)])
    root = ElementTree.fromstring(draw(layout, title=f"{name}\x00", names=[name]))
    assert {node.tag.removeprefix(SVG) for node in root.iter()} == {
        "svg",
        "rect",
        "path",
        "g",
        "text",
    }
    assert next(root.iter(f"{SVG}text")).text.startswith(name)


def test_the_committed_atlas_is_current_and_small():
    assert atlas.main(ATLAS, check=True) == 0
    assert sum(path.stat().st_size for path in ATLAS.rglob("*.*")) < 2_000_000


def test_the_atlas_links_every_picture_and_nothing_else():
    linked = {
        (page.parent / target).resolve()
        for page in ATLAS.rglob("*.md")
        for target in re.findall(r"\]\(([^)#]+)", page.read_text())
    }
    assert all(path.exists() for path in linked)
    assert {path.resolve() for path in ATLAS.rglob("*.svg")} <= linked


def test_the_atlas_repairs_its_own_files_and_leaves_others_alone(tmp_path, capsys):
    assert atlas.main(tmp_path) == 0
    edited, missing, *_ = sorted(tmp_path.glob("wgmma/*.svg"))
    orphan, notes = edited.with_name("old.svg"), edited.with_name("notes.md")
    edited.write_text(edited.read_text() + " ")
    missing.rename(orphan)
    notes.write_text("mine")
    assert atlas.main(tmp_path, check=True) == 1
    assert capsys.readouterr().out.count("out of date") == 3
    assert orphan.exists()
    assert atlas.main(tmp_path) == 0
    assert (missing.exists(), orphan.exists(), notes.read_text()) == (True, False, "mine")
    assert edited.read_text() == (ATLAS / "wgmma" / edited.name).read_text()


def test_the_atlas_refuses_to_overwrite_a_stranger(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(ArgumentError, match="would be overwritten"):
        atlas.main(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(ArgumentError, match="can write to"):
        atlas.main(tmp_path / "README.md")
