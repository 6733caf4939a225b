import pytest

from tests.abi.helpers import COMPILERS, FIXTURES, link, types_in


@pytest.fixture(scope="session")
def c(tmp_path_factory):
    """The types of fixtures/calls/structs.c on a Cortex-M, by their C spelling."""
    output = tmp_path_factory.mktemp("abi") / "structs.elf"
    return types_in(link(COMPILERS["arm"], [FIXTURES / "structs.c"], output))
