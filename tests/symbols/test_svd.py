"""SVD files with mistakes in them. tests/cli/test_peripherals.py has the good ones."""

import pytest

from hil.errors import TargetError
from hil.symbols.svd import read_svd


def registers(text):
    peripheral = f"<name>P</name><baseAddress>16</baseAddress><registers>{text}</registers>"
    return read_svd(
        f"<device><peripherals><peripheral>{peripheral}</peripheral></peripherals></device>", "a.svd"
    )


def element(tag, name, inside="", offset=0):
    return f"<{tag}><name>{name}</name><addressOffset>{offset}</addressOffset>{inside}</{tag}>"


def test_a_field_with_no_bits_in_its_register_spares_the_others():
    ranges = {"GOOD": "[3:2]", "REVERSED": "[7:8]", "OUTSIDE": "[16:16]", "OVERHANGING": "[31:12]"}
    fields = "".join(element("field", name, f"<bitRange>{bits}</bitRange>") for name, bits in ranges.items())
    (register,) = registers(element("register", "R", f"<size>16</size><fields>{fields}</fields>")).values()
    assert {name: field.mask for name, field in register.fields.items()} == {
        "GOOD": 0xC,
        "OVERHANGING": 0xF000,
    }


def array(count):
    return f"<dim>{count}</dim><dimIncrement>4</dimIncrement>"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (element("register", "R", "<size>0x800000000</size>"), "bits"),
        (element("register", "R", offset=-32), "no valid address"),
        (element("register", "R%s", array(10**9)), "it has over"),
        (element("cluster", "A%s", array(1000) + element("cluster", "B%s", array(600_000))), "it has over"),
    ],
    ids=["size", "address", "array", "empty clusters"],
)
def test_impossible_numbers_are_refused(text, reason):
    with pytest.raises(TargetError, match=reason):
        registers(text)
