import pytest

from tests.runtime import standin
from tilegen.runtime import default_target


@pytest.fixture(scope="session")
def standin_environment(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def native():
    """The target of this machine's GPU, or the simulator's default."""
    return default_target().name
