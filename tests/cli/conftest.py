import pytest

from hil.cli import main
from tests.boards.helpers import running_board


@pytest.fixture
def hil_command(capfd):
    """Run the command in this process. Gives (exit code, stdout, stderr)."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def board(tmp_path, monkeypatch):
    """A blank virtual board that keeps its state, as HIL_TARGET."""
    with running_board() as board:
        target = tmp_path / "bench.yaml"
        target.write_text(
            f"extends: virtual-nrf52840\npyocd: {{probe: '{board.probe_id}'}}\n"
            f"serial: {{port: 'hilvirtual://{board.name}'}}\n"
        )
        monkeypatch.setenv("HIL_TARGET", str(target))
        yield board
