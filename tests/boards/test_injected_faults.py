"""Whatever goes wrong on the wire, a test gets the right values or a HilError, and the next one works."""

import collections
import random

import numpy as np

import hil
from hil.virtual.protocol import TROUBLES
from tests.boards.helpers import FIXTURES, counting

POINTS = 200


def load(device, version):
    device._begin_test()
    return device.load(FIXTURES / "kernels.c", defines={"VERSION": version})


def exercise(device, fw, version, seed):
    """Every value depends on the seed, so that one left over from an earlier run is wrong."""
    a = np.arange(seed, seed + 24, dtype=np.int32)
    total = np.zeros_like(a)
    assert fw.version() == version
    fw.set_pins(seed + 1)
    assert fw.accumulate(seed) == 100 + seed
    buffer = device.put(3 * a)
    fw.vector_add(a, buffer, total, len(a))
    assert total.tolist() == (4 * a).tolist()
    assert fw.add.map(a, 1).tolist() == (a + 1).tolist()
    with fw.accumulate.start(5) as run:
        assert run.finish() == 105 + seed
    assert buffer.read().tolist() == (3 * a).tolist()
    assert device.read32(0x50000504) == fw.pins() == seed + 1


def test_a_fault_at_each_of_200_points(bench, board):
    for version in (1, 2):
        exercise(bench, load(bench, version), version, 0)
    with counting(board) as booting:
        fw = load(bench, 2)
    with counting(board) as calling:
        exercise(bench, fw, 2, 0)
    with counting(board) as flashing:
        load(bench, 1)

    rng, version, failures = random.Random(6), 1, collections.Counter()
    for point in range(POINTS):
        trouble, packets = TROUBLES[point % len(TROUBLES)], booting["packets"] + calling["packets"]
        if point % 5 == 0:  # these runs change the image
            version, packets = 3 - version, flashing["packets"]
        board.inject(trouble, rng.randrange(packets))
        try:
            while board.status()["injections"]:  # once, unless this run is shorter than the one measured
                exercise(bench, load(bench, version), version, point)
        except hil.HilError:
            failures[trouble] += 1
        assert board.status()["injections"] == 0, "the error came before the fault"
        board.repair()
        fw = load(bench, version)
        assert (fw.version(), fw.accumulate(point), fw.pins()) == (version, 100 + point, 0)
    assert all(failures[trouble] for trouble in TROUBLES)
    assert board.status()["mass_erases"] == 0
