"""Fixtures for every folder that tests on a virtual board; its conftest.py imports them."""

import pytest

import hil
from hil.backends.pyocd import PyocdDevice
from tests.boards.helpers import Bare, running_board, target_on


@pytest.fixture(scope="module")
def board():
    with running_board() as board:
        yield board


@pytest.fixture
def backend(board):
    """The pyocd backend on the module's board."""
    board.repair()
    with PyocdDevice(target_on(board)) as backend:
        yield backend


@pytest.fixture
def bare(backend):
    return Bare(backend)


@pytest.fixture
def bench(board):
    """A `Device` on the module's board."""
    board.repair()
    with hil.connect(target_on(board)) as device:
        yield device
