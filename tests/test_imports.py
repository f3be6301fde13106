"""The one kind of import cycle that import-linter's contract on siblings does not see."""

import pytest


def test_no_module_imports_a_package_that_imports_it():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("tilegen", exclude_type_checking_imports=True, cache_dir=None)
    cycles = [
        (package, module)
        for package in filter(graph.find_children, graph.modules)
        for module in graph.find_upstream_modules(package) & graph.find_downstream_modules(package)
    ]
    assert cycles == []
