import pytest

from tests.requests.tracking import Tracked


@pytest.fixture
def tracked():
    yield (tracked := Tracked())
    tracked.close()
