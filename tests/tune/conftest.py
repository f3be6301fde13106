import pytest


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """Each test has tuning records of its own."""
    monkeypatch.setenv("TILEGEN_RECORDS", str(tmp_path / "records"))
    return tmp_path / "records"
