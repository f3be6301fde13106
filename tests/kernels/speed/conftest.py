import pytest


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    """Two multiprocessors, so that a small grid is several waves."""
    monkeypatch.setenv("TILEGEN_SIM_SMS", "2")
