import pytest

import hil
from tests.boards.helpers import running_board, target_on


@pytest.fixture(scope="module")
def board():
    with running_board() as board:
        yield board


@pytest.fixture
def bench(board):
    """A `Device` on the module's board."""
    board.repair()
    with hil.connect(target_on(board)) as device:
        yield device
