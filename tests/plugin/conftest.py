import pytest

from tests.plugin.helpers import Project


@pytest.fixture
def project(request):
    return Project(request)
