import pytest

from tilegen.compiler import api
from tilegen.ops import choice, matmul


@pytest.fixture
def builds(monkeypatch):
    """The distinct programs that are compiled from now on, with no kernel remembered."""
    seen, build = {}, api.build

    def counting(*args):
        kernel = build(*args)
        seen[kernel.ptx] = kernel
        return kernel

    monkeypatch.setattr(api, "build", counting)
    monkeypatch.setattr(choice, "_KERNELS", {})
    monkeypatch.setattr(matmul, "_FIXED_ROWS", {})
    return seen
