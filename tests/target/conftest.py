import pytest

from hil.target.lookup import find_target


@pytest.fixture
def load(tmp_path):
    """Saves text or bytes as board.yaml, and finds it."""

    def load(content):
        path = tmp_path / "board.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return find_target(path, tmp_path)

    return load
