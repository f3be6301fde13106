import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    """Two multiprocessors, so that a small grid is several waves; and repeatable inputs."""
    monkeypatch.setenv("TILEGEN_SIM_SMS", "2")
    np.random.seed(0)
