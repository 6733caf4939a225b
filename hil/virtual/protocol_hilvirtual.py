"""pyserial's handler for `hilvirtual://NAME`, a virtual board's UART. pyserial finds it by this name."""

from __future__ import annotations

import serial

from hil.errors import HilError
from hil.virtual.client import find_board, last_private_board
from hil.virtual.protocol import PRIVATE


def serial_class_for_url(url: str) -> tuple[str, type[serial.Serial]]:
    name = url.partition("://")[2]
    try:
        board = last_private_board() if name == PRIVATE else find_board(name)
        return board.serial_port, serial.Serial
    except HilError as error:
        raise serial.SerialException(str(error)) from error
