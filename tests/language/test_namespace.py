"""Importing a module of the language makes it an attribute of `T`, beside the functions."""

import pkgutil

import tilegen.language as T


def test_no_module_hides_a_public_name():
    modules = {module.name for module in pkgutil.iter_modules(T.__path__)}
    assert "tiles" in modules and not modules & set(T.__all__)
