import pytest


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """The indexes of these throwaway files stay out of the user's cache."""
    monkeypatch.setenv("HIL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "symbols-cache"))
