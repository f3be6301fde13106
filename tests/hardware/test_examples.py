"""The examples in the docs and docstrings of the hardware facts give what they show."""

import doctest
from pathlib import Path

import pytest

from tilegen import mx
from tilegen.hardware import descriptors
from tilegen.layout import core, fragments, shared


@pytest.mark.parametrize("page", ["layouts.md", "descriptors.md"])
def test_pages(page):
    path = Path(__file__).parents[2] / "docs" / page
    failed, attempted = doctest.testfile(str(path), module_relative=False)
    assert attempted and not failed


@pytest.mark.parametrize("module", [core, descriptors, fragments, mx, shared])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
