import pytest

from tests.requests.tracking import Tracked


@pytest.fixture
def tracked():
    return Tracked()
